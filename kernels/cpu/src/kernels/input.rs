//! Activations as the kernels read them.

use bytemuck::{Pod, Zeroable};
use covey_backend::arithmetic::{BLOCK, InputBlock};

use crate::matrix::Matrix;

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

impl Q8Block {
    /// Does what [`InputBlock::quantize`] does, in a form that compilers vectorise.
    #[inline(always)]
    pub(super) fn quantize(&mut self, values: &[f32; BLOCK]) {
        /// Adding this rounds a float to an integer, which is then the difference between the bits
        /// of the sum and of this constant.
        const ROUNDER: f32 = 12_582_912.0;
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let (scale, inverse) = InputBlock::scale_and_inverse(f32::from_bits(largest));
        *self = Self { scale, scaled_sum: 0.0 * scale, ..Self::zeroed() };
        let Some(inverse) = inverse else { return };
        let mut codes = [[0; BLOCK / 2]; 2];
        let mut sums = [0; 2];
        for (half, values) in values.as_chunks::<{ BLOCK / 2 }>().0.iter().enumerate() {
            for (code, value) in codes[half].iter_mut().zip(values) {
                let rounded = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
                *code = rounded as i8;
                sums[half] += rounded.cast_signed();
            }
        }
        self.quads = bytemuck::cast(codes);
        self.scaled_sum = (sums[0] + sums[1]) as f32 * scale;
        self.minus_sum = -sums[0] - sums[1];
        self.minus_first_half = -sums[0];
    }
}

/// The rows that a weight multiplies.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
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
