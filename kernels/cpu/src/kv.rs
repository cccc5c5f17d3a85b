//! One layer's KV pages, laid out as float panels so that attention is two matrix products.
//!
//! In a page, each head has its keys and then its values. A panel of keys has a token in each lane
//! and a column for each element. A panel of values has an element in each lane and a column for
//! each token, and the last one has only as many lanes as there are elements left. MLA's values are
//! a prefix of its keys, so they are transposed into panels a page at a time, as they are read.

use covey_backend::arithmetic::Side;
use covey_backend::{BackendError, KvFloat, KvShape, PAGE_TOKENS};
use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use crate::matrix::Aligned;
use crate::memory::reserve;
use crate::simd::MAX_WIDTH;

/// The pool has this much padding, because kernels read whole vectors from a narrow panel, even at
/// the end of the last page.
const SLACK_BYTES: usize = 2 * MAX_WIDTH * size_of::<f32>();

/// One layer's pool of KV pages.
#[derive(Debug)]
pub struct Pages {
    pub(crate) shape: KvShape,
    /// The number of lanes in a panel.
    lanes: usize,
    pages: usize,
    bytes: MmapMut,
    /// Scratch space for rounding one token's keys and values.
    halves: Vec<f16>,
}

impl Pages {
    pub(crate) fn new(shape: KvShape, pages: usize, lanes: usize) -> Result<Self, BackendError> {
        let len =
            shape.page_bytes().saturating_mul(pages as u64).saturating_add(SLACK_BYTES as u64);
        Ok(Self { shape, lanes, pages, bytes: reserve(len)?, halves: Vec::new() })
    }

    /// Returns the offset at which a head's part of a page starts.
    #[inline]
    fn head_at(&self, page: u32, head: usize) -> usize {
        let KvShape { ty, heads, .. } = self.shape;
        assert!((page as usize) < self.pages, "the page is in the pool");
        (page as usize * heads + head) * self.shape.head_elements() * PAGE_TOKENS * ty.bytes()
    }

    /// Returns a head's keys and its values. Each slice runs on past its end, for kernels that read
    /// whole vectors.
    pub(crate) fn head<'a>(
        &'a self,
        page: u32,
        head: usize,
        scratch: &'a mut Aligned<u8>,
    ) -> (&'a [u8], &'a [u8]) {
        let keys = &self.bytes[self.head_at(page, head)..];
        let shape = self.shape;
        let element_bytes = PAGE_TOKENS * shape.ty.bytes();
        if !shape.values_in_keys {
            return (keys, &keys[shape.key_size * element_bytes..]);
        }
        let values = scratch.reset(shape.value_size * element_bytes + SLACK_BYTES);
        match shape.ty {
            KvFloat::F16 => {
                self.transpose_values::<2>(keys.as_chunks().0, values.as_chunks_mut().0)
            }
            KvFloat::F32 => {
                self.transpose_values::<4>(keys.as_chunks().0, values.as_chunks_mut().0)
            }
        }
        (keys, values)
    }

    /// Makes value panels from the leading elements of the keys.
    fn transpose_values<const BYTES: usize>(
        &self,
        keys: &[[u8; BYTES]],
        values: &mut [[u8; BYTES]],
    ) {
        let lanes = self.lanes;
        let KvShape { key_size, value_size, .. } = self.shape;
        for first in (0..value_size).step_by(lanes) {
            let width = lanes.min(value_size - first);
            let columns = values[first * PAGE_TOKENS..].chunks_exact_mut(width).take(PAGE_TOKENS);
            for (token, column) in columns.enumerate() {
                let key = &keys[(token / lanes * key_size + first) * lanes + token % lanes..];
                for (to, from) in column.iter_mut().zip(key.iter().step_by(lanes)) {
                    *to = *from;
                }
            }
        }
    }

    /// Reads from an f16 page the matrix that one packed block is made from. The block starts at
    /// channel `first`.
    pub(crate) fn read_block(
        &self,
        page: u32,
        head: usize,
        side: Side,
        first: usize,
        to: &mut [f32],
    ) {
        let lanes = self.lanes;
        let halves = &self.bytes[self.head_at(page, head)..];
        let halves: &[f16] =
            bytemuck::cast_slice(&halves[..self.shape.head_elements() * PAGE_TOKENS * 2]);
        for (row, values) in to.chunks_mut(side.lanes()).enumerate() {
            for (panel, values) in values.chunks_mut(lanes).enumerate() {
                let start = if side.is_keys {
                    (panel * side.size + first + row) * lanes
                } else {
                    (self.shape.key_size + first + panel * lanes) * PAGE_TOKENS + row * lanes
                };
                halves[start..start + lanes].convert_to_f32_slice(values);
            }
        }
    }

    pub(crate) fn copy(&mut self, from: u32, to: u32) {
        let from = self.head_at(from, 0);
        let to = self.head_at(to, 0);
        self.bytes.copy_within(from..from + self.shape.page_bytes() as usize, to);
    }

    pub(crate) fn read(&self, page: u32, bytes: &mut Vec<u8>) {
        let len = self.shape.page_bytes() as usize;
        let start = bytes.len();
        bytes.resize(start + len, 0);
        let stored = &self.bytes[self.head_at(page, 0)..][..len];
        let out = &mut bytes[start..];
        match self.shape.ty {
            KvFloat::F16 => self.gather::<2>(stored.as_chunks().0, out.as_chunks_mut().0),
            KvFloat::F32 => self.gather::<4>(stored.as_chunks().0, out.as_chunks_mut().0),
        }
    }

    fn gather<const BYTES: usize>(&self, page: &[[u8; BYTES]], tokens: &mut [[u8; BYTES]]) {
        let Self { shape, lanes, .. } = *self;
        for (token, row) in tokens.chunks_mut(page.len() / PAGE_TOKENS).enumerate() {
            let (keys, values) = row.split_at_mut(shape.heads * shape.key_size);
            TokenSlot { shape, lanes, token }.read(page, keys, values);
        }
    }

    pub(crate) fn write(&mut self, page: u32, bytes: &[u8]) {
        match self.shape.ty {
            KvFloat::F16 => self.scatter::<2>(page, bytes.as_chunks().0),
            KvFloat::F32 => self.scatter::<4>(page, bytes.as_chunks().0),
        }
    }

    fn scatter<const BYTES: usize>(&mut self, page: u32, tokens: &[[u8; BYTES]]) {
        let shape = self.shape;
        let lanes = self.lanes;
        let start = self.head_at(page, 0);
        let page = self.bytes[start..][..shape.page_bytes() as usize].as_chunks_mut().0;
        assert_eq!(tokens.len(), page.len(), "the bytes are a whole page");
        for (token, row) in tokens.chunks(page.len() / PAGE_TOKENS).enumerate() {
            let (keys, values) = row.split_at(shape.heads * shape.key_size);
            TokenSlot { shape, lanes, token }.write(page, keys, values);
        }
    }

    pub(crate) fn store(&mut self, pages: &[u32], position: usize, keys: &[f32], values: &[f32]) {
        let Self { shape, lanes, .. } = *self;
        let values = if shape.values_in_keys { &[] } else { values };
        let lens = (shape.heads * shape.key_size, shape.heads * shape.head_elements());
        assert_eq!((keys.len(), keys.len() + values.len()), lens, "a row has every head");
        let start = self.head_at(pages[position / PAGE_TOKENS], 0);
        let page = &mut self.bytes[start..][..shape.page_bytes() as usize];
        let slot = TokenSlot { shape, lanes, token: position % PAGE_TOKENS };
        match shape.ty {
            KvFloat::F32 => slot.write(bytemuck::cast_slice_mut(page), keys, values),
            KvFloat::F16 => {
                self.halves.resize(keys.len() + values.len(), f16::ZERO);
                let (rounded_keys, rounded_values) = self.halves.split_at_mut(keys.len());
                rounded_keys.convert_from_f32_slice(keys);
                rounded_values.convert_from_f32_slice(values);
                slot.write(bytemuck::cast_slice_mut(page), rounded_keys, rounded_values);
            }
        }
    }
}

/// The place of one token in a page's panels.
struct TokenSlot {
    shape: KvShape,
    lanes: usize,
    token: usize,
}

impl TokenSlot {
    /// Writes the token's keys and values into the page.
    fn write<T: Copy>(&self, page: &mut [T], keys: &[T], values: &[T]) {
        let Self { shape, lanes, token } = *self;
        let key_size = shape.key_size;
        let value_size = shape.head_elements() - shape.key_size;
        for (index, head) in page.chunks_mut(shape.head_elements() * PAGE_TOKENS).enumerate() {
            let key = &keys[index * key_size..][..key_size];
            let value = &values[index * value_size..][..value_size];
            let (keys, values) = head.split_at_mut(key_size * PAGE_TOKENS);
            let panel = &mut keys[token / lanes * lanes * key_size + token % lanes..];
            for (column, &element) in key.iter().enumerate() {
                panel[column * lanes] = element;
            }
            for (panel, run) in values.chunks_mut(lanes * PAGE_TOKENS).zip(value.chunks(lanes)) {
                panel[token * run.len()..][..run.len()].copy_from_slice(run);
            }
        }
    }

    /// Reads the token's keys and values from the page.
    fn read<T: Copy>(&self, page: &[T], keys: &mut [T], values: &mut [T]) {
        let Self { shape, lanes, token } = *self;
        let key_size = shape.key_size;
        let value_size = shape.head_elements() - shape.key_size;
        for (index, head) in page.chunks(shape.head_elements() * PAGE_TOKENS).enumerate() {
            let (key_panels, value_panels) = head.split_at(key_size * PAGE_TOKENS);
            let panel = key_panels[token / lanes * lanes * key_size + token % lanes..].iter();
            let key = keys[index * key_size..][..key_size].iter_mut();
            for (to, from) in key.zip(panel.step_by(lanes)) {
                *to = *from;
            }
            let runs = values[index * value_size..][..value_size].chunks_mut(lanes);
            for (panel, run) in value_panels.chunks(lanes * PAGE_TOKENS).zip(runs) {
                run.copy_from_slice(&panel[token * run.len()..][..run.len()]);
            }
        }
    }
}
