//! Activations, and scratch space that starts on a cache line.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use covey_backend::Combine;

pub const LINE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE_BYTES]);

/// A slice that starts on a cache line, and keeps its memory when it shrinks.
#[derive(Debug)]
pub struct Aligned<T> {
    lines: Vec<Line>,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Default for Aligned<T> {
    fn default() -> Self {
        Self { lines: Vec::new(), len: 0, element: PhantomData }
    }
}

impl<T: Pod> Aligned<T> {
    /// Sets the length, and leaves the contents unspecified.
    pub fn reset(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(LINE_BYTES);
        if lines > self.lines.len() {
            self.lines = Vec::new();
            self.lines.resize(lines, Line::zeroed());
        }
        self.len = len;
        self
    }
}

impl<T: Pod> Deref for Aligned<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let bytes: &[u8] = bytemuck::cast_slice(&self.lines);
        bytemuck::cast_slice(&bytes[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Aligned<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.lines);
        bytemuck::cast_slice_mut(&mut bytes[..self.len * size_of::<T>()])
    }
}

/// A matrix of activations, with one row for each token.
#[derive(Debug, Default)]
pub struct Matrix {
    pub(crate) values: Aligned<f32>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Matrix {
    /// Sets the shape, and leaves the contents unspecified.
    pub(crate) fn reset(&mut self, rows: usize, columns: usize) -> &mut [f32] {
        self.rows = rows;
        self.columns = columns;
        self.values.reset(rows * columns)
    }

    /// Prepares the matrix to take a result of this shape, which replaces its contents or is added
    /// to them.
    pub(crate) fn prepare(&mut self, combine: Combine, rows: usize, columns: usize) -> &mut [f32] {
        if combine == Combine::Replace {
            return self.reset(rows, columns);
        }
        assert_eq!((self.rows, self.columns), (rows, columns), "a result fits what it is added to");
        &mut self.values
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }
}
