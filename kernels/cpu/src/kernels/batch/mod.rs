//! Multiplies a quantized panel by many rows. Each record is unpacked once, and then all the rows
//! stream past it, with their sums in the L1 cache. The arithmetic is that of
//! `arithmetic::dot_quantized`; only the way to its exact integers varies.
//!
//! - `method`: what a way to those integers provides, and the loops around it.
//! - `quads`: the way of any instruction set that sums four products into 32 bits.
//! - `avx2`: the ways of AVX2, which has no such instruction.
//! - `i8mm`: the way of ARM's matrix instruction.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod method;
mod quads;

use std::ops::Range;

use covey_backend::arithmetic::BLOCK;
use covey_formats::unpack::QuantType;

use self::method::{Chunk, Routines, TILE_ROWS};
use super::input::{Operand, OperandId};
use super::unpacked::Unpacked;
use crate::matrix::Aligned;
use crate::simd::Simd;

/// The number of records that are unpacked at once, which is a super-block of 256 columns.
const CHUNK_RECORDS: usize = 8;
/// How far ahead of the unpacking the weights are prefetched.
const PREFETCH_BYTES: usize = 4096;

/// The types whose codes index a grid go in batches from this many rows on, since they are slow to
/// unpack.
const MIN_GRID_ROWS: usize = 3;

/// An instruction set's choice of how to multiply batches.
pub trait Batching: Simd {
    /// Returns the routines for `rows` rows of input, unless it is faster to unpack weights of this
    /// type in registers.
    fn routines(ty: QuantType, rows: usize) -> Option<Routines<Self>>;
}

/// Unpacks a panel's records, from the given one on.
pub type Unpack<S> = fn(S, &[u8], usize, &mut [Unpacked<S>]);

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    /// The rows in the order in which they are read: a tile for each few rows, record by record.
    inputs: Aligned<i32>,
    /// What `inputs` holds. A thread's consecutive tiles mostly multiply the same rows.
    packed: Option<Packed>,
    sums: Aligned<f32>,
}

#[derive(PartialEq)]
struct Packed {
    operand: OperandId,
    rows: Range<usize>,
    columns: Range<usize>,
    ty: QuantType,
}

/// Some rows of input, which are ready to be multiplied by any panel of one weight.
pub struct Batch<'a, S: Simd> {
    simd: S,
    routines: Routines<S>,
    inputs: &'a [i32],
    /// The number of words that `inputs` has for each record.
    record_words: usize,
    records: usize,
    unpacked: [Unpacked<S>; CHUNK_RECORDS],
    sums: &'a mut [f32],
}

impl<'a, S: Batching> Batch<'a, S> {
    /// Packs the rows, unless [`Batching::routines`] finds that a batch does not pay.
    pub fn new(
        simd: S,
        ty: QuantType,
        input: Operand<'_>,
        rows: Range<usize>,
        scratch: &'a mut Scratch,
    ) -> Option<Self> {
        let routines = S::routines(ty, rows.len())?;
        let record_words = rows.len().div_ceil(TILE_ROWS) * routines.tile_words;
        let records = input.columns / BLOCK;
        let columns = input.first_column..input.first_column + input.columns;
        let packed = Some(Packed { operand: input.id, rows: rows.clone(), columns, ty });
        let sums = scratch.sums.reset(rows.len() * 2 * S::WIDTH);
        if scratch.packed != packed {
            let inputs = scratch.inputs.reset(records * record_words);
            (routines.pack)(simd, input, rows, inputs);
            scratch.packed = packed;
        }
        let unpacked = [Unpacked::zeroed(simd); CHUNK_RECORDS];
        Some(Self {
            simd,
            routines,
            inputs: &scratch.inputs,
            record_words,
            records,
            unpacked,
            sums,
        })
    }

    /// Returns the panel's sums for each row in turn.
    pub fn multiply(&mut self, panel: &[u8], unpack: Unpack<S>) -> &[f32] {
        let record_bytes = panel.len() / self.records;
        self.sums.fill(0.0);
        for first in (0..self.records).step_by(CHUNK_RECORDS) {
            let records = &mut self.unpacked[..CHUNK_RECORDS.min(self.records - first)];
            unpack(self.simd, panel, first, records);
            let tiles = &self.inputs[first * self.record_words..];
            let ahead = panel.as_ptr().wrapping_add(first * record_bytes + PREFETCH_BYTES);
            (self.routines.add)(
                self.simd,
                Chunk { records, tiles, ahead, record_bytes },
                self.sums,
            );
        }
        self.sums
    }
}
