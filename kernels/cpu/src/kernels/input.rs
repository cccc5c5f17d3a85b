//! Activations as the kernels read them.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};
use covey_backend::arithmetic::{BLOCK, InputBlock};

use crate::matrix::Matrix;
use crate::simd::Simd;

/// An [`InputBlock`], together with the sums of its codes that a weight's zero points and offsets
/// multiply.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Q8Block {
    /// The codes, four to a word.
    pub quads: [i32; BLOCK / 4],
    pub scale: f32,
    /// The sum of the codes, times the scale.
    pub scaled_sum: f32,
    /// The sum of the codes, negated.
    pub minus_sum: i32,
    /// The sum of the first 16 codes, negated.
    pub minus_first_half: i32,
}

/// Does what [`InputBlock::quantize`] does to each block of a row. The steps are separate loops, so
/// that no block waits for its own division.
#[inline(always)]
pub(super) fn quantize(simd: impl Simd, values: &[f32], blocks: &mut [Q8Block]) {
    /// Adding this rounds a float to an integer, whose low bits are then those of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    let values = values.as_chunks::<BLOCK>().0;
    // Until the second loop, a block's scale is its largest magnitude.
    for (block, values) in blocks.iter_mut().zip(values) {
        block.scale = simd.largest_magnitude(values);
    }
    for (block, values) in blocks.iter_mut().zip(values) {
        let (scale, inverse) = InputBlock::scale_and_inverse(block.scale);
        let mut codes = [0; BLOCK];
        if let Some(inverse) = inverse {
            for index in 0..BLOCK {
                codes[index] = (values[index] * inverse + ROUNDER).to_bits() as u8;
            }
        }
        block.quads = bytemuck::cast(codes);
        block.scale = scale;
    }
    for block in blocks {
        let [first, second] = simd.sum_halves(bytemuck::cast_ref(&block.quads));
        block.scaled_sum = (first + second) as f32 * block.scale;
        block.minus_sum = -first - second;
        block.minus_first_half = -first;
    }
}

impl Q8Block {
    /// Returns the negated sum of the codes in one of a block's `groups`.
    #[inline(always)]
    pub(super) fn group_minus_sum(&self, groups: usize, group: usize) -> i32 {
        match (groups, group) {
            (1, _) => self.minus_sum,
            (_, 0) => self.minus_first_half,
            _ => self.minus_sum - self.minus_first_half,
        }
    }

    /// Returns the sum of the codes in one of a block's `groups`, times the scale.
    #[inline(always)]
    pub(super) fn group_scaled_sum(&self, groups: usize, group: usize) -> f32 {
        match groups {
            1 => self.scaled_sum,
            _ => -self.group_minus_sum(groups, group) as f32 * self.scale,
        }
    }
}

/// Tells an operand from all earlier ones, so that a thread can keep what it has derived from it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OperandId(u64);

impl OperandId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The rows that a weight multiplies.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    /// Operands with one id have the same values and the same `sources`.
    pub id: OperandId,
    pub floats: &'a Matrix,
    /// The same rows as int8 blocks. This is empty unless a weight is quantized.
    pub quantized: &'a [Q8Block],
    /// The input row behind each output row, if the rows are gathered.
    pub sources: Option<&'a [u32]>,
    /// The first of the columns that the weight multiplies.
    pub first_column: usize,
    /// The number of columns that the weight multiplies.
    pub columns: usize,
}

impl<'a> Operand<'a> {
    #[inline(always)]
    fn source(&self, row: usize) -> usize {
        self.sources.map_or(row, |sources| sources[row] as usize)
    }

    #[inline(always)]
    pub(super) fn float_row(&self, row: usize) -> &'a [f32] {
        &self.floats.row(self.source(row))[self.first_column..][..self.columns]
    }

    #[inline(always)]
    pub(super) fn quantized_row(&self, row: usize) -> &'a [Q8Block] {
        let first = self.source(row) * self.floats.columns + self.first_column;
        &self.quantized[first / BLOCK..][..self.columns / BLOCK]
    }
}
