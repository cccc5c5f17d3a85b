//! One layer's KV pages, laid out as float panels so that attention is two matrix products.
//!
//! In a page, each head has its keys and then its values. A panel of keys has a token in each lane
//! and a column for each element. A panel of values has an element in each lane and a column for
//! each token, and the last one has only as many lanes as there are elements left. MLA's values are
//! a prefix of its keys, so they are transposed a panel at a time, as they are read.

use covey_backend::arithmetic::{PANEL_LANES, Side};
use covey_backend::{BackendError, KvFloat, KvShape, PAGE_TOKENS};
use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use crate::memory::reserve;

/// The pool has this much padding, because kernels read whole rows from a narrow panel and whole
/// squares from a short one, even at the end of the last page.
const SLACK_BYTES: usize = PANEL_LANES * PANEL_LANES * size_of::<f32>();

/// One layer's pool of KV pages.
#[derive(Debug)]
pub struct Pages {
    pub(crate) shape: KvShape,
    pages: usize,
    bytes: MmapMut,
    /// Scratch space for rounding one token's keys and values.
    halves: Vec<f16>,
}

impl Pages {
    pub(crate) fn new(shape: KvShape, pages: usize) -> Result<Self, BackendError> {
        let len =
            shape.page_bytes().saturating_mul(pages as u64).saturating_add(SLACK_BYTES as u64);
        Ok(Self { shape, pages, bytes: reserve(len)?, halves: Vec::new() })
    }

    /// Returns the offset at which a head's part of a page starts.
    #[inline]
    fn head_at(&self, page: u32, head: usize) -> usize {
        let KvShape { ty, heads, .. } = self.shape;
        assert!((page as usize) < self.pages, "the page is in the pool");
        (page as usize * heads + head) * self.shape.head_elements() * PAGE_TOKENS * ty.bytes()
    }

    /// The bytes of one head in a page.
    pub(crate) fn head_bytes(&self) -> usize {
        self.shape.head_elements() * PAGE_TOKENS * self.shape.ty.bytes()
    }

    /// Returns a head's keys, followed by its values. The slice runs on past their end, for kernels
    /// that read whole panels.
    pub(crate) fn head(&self, page: u32, head: usize) -> &[u8] {
        &self.bytes[self.head_at(page, head)..]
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
        let halves = &self.bytes[self.head_at(page, head)..];
        let halves: &[f16] =
            bytemuck::cast_slice(&halves[..self.shape.head_elements() * PAGE_TOKENS * 2]);
        for (row, values) in to.chunks_mut(side.lanes()).enumerate() {
            for (panel, values) in values.chunks_mut(PANEL_LANES).enumerate() {
                let start = if side.is_keys {
                    (panel * side.size + first + row) * PANEL_LANES
                } else {
                    (self.shape.key_size + first + panel * PANEL_LANES) * PAGE_TOKENS
                        + row * PANEL_LANES
                };
                halves[start..start + PANEL_LANES].convert_to_f32_slice(values);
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
        let shape = self.shape;
        for (token, row) in tokens.chunks_mut(page.len() / PAGE_TOKENS).enumerate() {
            let (keys, values) = row.split_at_mut(shape.heads * shape.key_size);
            TokenSlot { shape, token }.read(page, keys, values);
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
        let start = self.head_at(page, 0);
        let page = self.bytes[start..][..shape.page_bytes() as usize].as_chunks_mut().0;
        assert_eq!(tokens.len(), page.len(), "the bytes are a whole page");
        for (token, row) in tokens.chunks(page.len() / PAGE_TOKENS).enumerate() {
            let (keys, values) = row.split_at(shape.heads * shape.key_size);
            TokenSlot { shape, token }.write(page, keys, values);
        }
    }

    pub(crate) fn store(&mut self, pages: &[u32], position: usize, keys: &[f32], values: &[f32]) {
        let shape = self.shape;
        let values = if shape.values_in_keys { &[] } else { values };
        let lens = (shape.heads * shape.key_size, shape.heads * shape.head_elements());
        assert_eq!((keys.len(), keys.len() + values.len()), lens, "a row has every head");
        let start = self.head_at(pages[position / PAGE_TOKENS], 0);
        let page = &mut self.bytes[start..][..shape.page_bytes() as usize];
        let slot = TokenSlot { shape, token: position % PAGE_TOKENS };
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
    token: usize,
}

impl TokenSlot {
    /// Writes the token's keys and values into the page.
    fn write<T: Copy>(&self, page: &mut [T], keys: &[T], values: &[T]) {
        let Self { shape, token } = *self;
        let key_size = shape.key_size;
        let value_size = shape.head_elements() - shape.key_size;
        for (index, head) in page.chunks_mut(shape.head_elements() * PAGE_TOKENS).enumerate() {
            let key = &keys[index * key_size..][..key_size];
            let value = &values[index * value_size..][..value_size];
            let (keys, values) = head.split_at_mut(key_size * PAGE_TOKENS);
            let panel =
                &mut keys[token / PANEL_LANES * PANEL_LANES * key_size + token % PANEL_LANES..];
            for (column, &element) in key.iter().enumerate() {
                panel[column * PANEL_LANES] = element;
            }
            for (panel, run) in
                values.chunks_mut(PANEL_LANES * PAGE_TOKENS).zip(value.chunks(PANEL_LANES))
            {
                panel[token * run.len()..][..run.len()].copy_from_slice(run);
            }
        }
    }

    /// Reads the token's keys and values from the page.
    fn read<T: Copy>(&self, page: &[T], keys: &mut [T], values: &mut [T]) {
        let Self { shape, token } = *self;
        let key_size = shape.key_size;
        let value_size = shape.head_elements() - shape.key_size;
        for (index, head) in page.chunks(shape.head_elements() * PAGE_TOKENS).enumerate() {
            let (key_panels, value_panels) = head.split_at(key_size * PAGE_TOKENS);
            let panel = key_panels
                [token / PANEL_LANES * PANEL_LANES * key_size + token % PANEL_LANES..]
                .iter();
            let key = keys[index * key_size..][..key_size].iter_mut();
            for (to, from) in key.zip(panel.step_by(PANEL_LANES)) {
                *to = *from;
            }
            let runs = values[index * value_size..][..value_size].chunks_mut(PANEL_LANES);
            for (panel, run) in value_panels.chunks(PANEL_LANES * PAGE_TOKENS).zip(runs) {
                run.copy_from_slice(&panel[token * run.len()..][..run.len()]);
            }
        }
    }
}
