//! The inner loops, written once over [`Simd`]. Each does a piece of an operation on one thread.
//!
//! - `input`: activations, quantized to int8.
//! - `quantized`, `float`: the microkernels, which multiply a panel by a few rows.
//! - `grid`: the microkernel for IQ1 to IQ3, whose codes index a grid.
//! - `unpacked`, `batch`: a quantized panel that is unpacked once, and multiplied by many rows.
//! - `matmul`: a weight's product with any number of rows, into a tile of the output.
//! - `attention`, `queries`: the queries of one KV head, over its pages.
//! - `float_kv`, `packed_kv`, `softmax`: attention's work on one tile.
//! - `kv_panel`: attention's microkernel, which multiplies a panel of KV by some vectors.
//! - `kv_prefetch`: how that microkernel reads ahead.
//! - `delta`: one head's Gated DeltaNet recurrence.
//! - `probes`: loops that only read or only multiply, for the roofline.

/// Runs an expression compiled for an instruction set.
macro_rules! compiled {
    ($simd:expr, $work:expr) => {
        $simd.enter(
            #[inline(always)]
            || $work,
        )
    };
}

mod attention;
mod batch;
mod delta;
mod float;
mod float_kv;
mod grid;
mod input;
mod kv_panel;
mod kv_prefetch;
mod matmul;
mod packed_kv;
mod probes;
mod quantized;
mod queries;
mod softmax;
mod unpacked;

use std::ops::Range;

pub use attention::{Merging, PARTIAL_HEADER_LEN};
use covey_backend::arithmetic::{
    Side, activate, apply_rope, causal_conv, hadamard, pack_block, rms_norm, select_experts,
    soft_cap,
};
use covey_backend::{Activation, Combine, DeltaShape, Rope, Router, RouterVectors};
pub use delta::DeltaHead;
pub use input::{Operand, OperandId, Q8Block};
pub use probes::READ_PATTERNS;
pub use queries::{PackedTable, Queries};

use self::batch::Batching;
use crate::matrix::Aligned;
use crate::pool::Tile;
use crate::routes::Routes;
use crate::simd::Simd;
use crate::weight::Weight;

/// How far ahead of its reads a kernel prefetches, for each row in its registers. For one row, Zen 4
/// is fastest at 1 KiB and Zen 5 at 4. For eight, Zen 5 is twice as fast at 8 KiB as at 1.
const PREFETCH_BYTES: usize = 2048;

/// The scratch space that one thread's kernels reuse.
#[derive(Default)]
pub struct Scratch {
    pub batch: batch::Scratch,
    pub values: Aligned<f32>,
    pub attention: attention::Scratch,
}

/// The kernels of one instruction set, behind a trait object so that the rest of the crate is
/// compiled once.
pub trait Kernels: Send + Sync {
    /// The number of weight rows in a panel, which is two vectors' worth of lanes.
    fn lanes(&self) -> usize;

    /// Quantizes activations to int8 blocks.
    fn quantize(&self, values: &[f32], inputs: &mut [Q8Block]);

    /// Computes a tile of `input` times `weight`, whose columns are whole panels of the weight.
    fn multiply(
        &self,
        weight: &Weight,
        input: Operand<'_>,
        combine: Combine,
        tile: &mut Tile<'_, f32>,
        scratch: &mut Scratch,
    );

    /// Applies a gated activation. `gates` has one gate for each value, or one for all of them.
    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]);

    fn soft_cap(&self, cap: f32, values: &mut [f32]);

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&[f32]>,
        logits: &[f32],
        routes: &mut Routes,
    );

    fn causal_conv(
        &self,
        shape: DeltaShape,
        weights: &[f32],
        rows: &mut dyn Iterator<Item = &[f32]>,
        output: &mut [f32],
    );

    fn delta_rule(
        &self,
        work: &DeltaHead<'_>,
        state: &mut [f32],
        output: &mut Tile<'_, f32>,
        scratch: &mut Aligned<f32>,
    );

    fn combine(&self, combine: Combine, results: &[f32], outputs: &mut [f32]);

    fn rms_norm(&self, row: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]);

    fn apply_rope(&self, rope: &Rope, cos_sin: &[f32], row: &mut [f32]);

    fn hadamard(&self, size: usize, row: &mut [f32]);

    fn pack_block(&self, side: Side, matrix: &mut [f32], scratch: &mut [f32], block: &mut [u8]);

    /// Returns each query's partial result over these tiles: its softmax's maximum and sum in a
    /// header of [`PARTIAL_HEADER_LEN`] values, and then its weighted values.
    fn attend<'a>(
        &self,
        queries: &Queries<'_>,
        tiles: Range<usize>,
        merging: Merging,
        scratch: &'a mut attention::Scratch,
    ) -> &'a [f32];

    /// Merges one query's partial results in order, and normalises them.
    fn finish_attention(
        &self,
        partials: &mut dyn Iterator<Item = &[f32]>,
        sink: Option<f32>,
        output: &mut [f32],
    );

    /// Reads all of `bytes` in one of the [`READ_PATTERNS`] access patterns.
    fn read_memory(&self, bytes: &[u8], pattern: usize);

    /// Runs independent integer dot products on registers, and returns the number of operations.
    fn spin_dots(&self, rounds: usize) -> usize;

    /// Runs independent fused multiply-adds on registers, and returns the number of operations.
    fn spin_multiply_adds(&self, rounds: usize) -> usize;
}

impl<S: Batching> Kernels for S {
    fn lanes(&self) -> usize {
        2 * S::WIDTH
    }

    fn quantize(&self, values: &[f32], inputs: &mut [Q8Block]) {
        compiled!(self, input::quantize(*self, values, inputs));
    }

    fn multiply(
        &self,
        weight: &Weight,
        input: Operand<'_>,
        combine: Combine,
        tile: &mut Tile<'_, f32>,
        scratch: &mut Scratch,
    ) {
        matmul::multiply(*self, weight, input, combine, tile, scratch);
    }

    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]) {
        #[inline(always)]
        fn each(activation: Activation, gates: &[f32], values: &mut [f32]) {
            for (value, &gate) in values.iter_mut().zip(gates) {
                *value = activate(activation, gate, *value);
            }
        }
        // A loop is vectorised only if it has one kind of activation.
        compiled!(
            self,
            match (activation, gates) {
                (_, &[gate]) => {
                    for value in values {
                        *value = activate(activation, gate, *value);
                    }
                }
                (Activation::Silu, _) => each(Activation::Silu, gates, values),
                (Activation::Gelu, _) => each(Activation::Gelu, gates, values),
                (Activation::Sigmoid, _) => each(Activation::Sigmoid, gates, values),
                (Activation::ClampedSwish { .. }, _) => each(activation, gates, values),
            }
        );
    }

    fn soft_cap(&self, cap: f32, values: &mut [f32]) {
        compiled!(
            self,
            for value in values {
                *value = soft_cap(cap, *value);
            }
        );
    }

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&[f32]>,
        logits: &[f32],
        routes: &mut Routes,
    ) {
        compiled!(
            self,
            select_experts(router, rows, logits, &mut routes.scores, &mut routes.choices)
        );
    }

    fn causal_conv(
        &self,
        shape: DeltaShape,
        weights: &[f32],
        rows: &mut dyn Iterator<Item = &[f32]>,
        output: &mut [f32],
    ) {
        compiled!(self, causal_conv(shape, weights, rows, output));
    }

    fn delta_rule(
        &self,
        work: &DeltaHead<'_>,
        state: &mut [f32],
        output: &mut Tile<'_, f32>,
        scratch: &mut Aligned<f32>,
    ) {
        compiled!(self, delta::run(*self, work, state, output, scratch));
    }

    fn combine(&self, combine: Combine, results: &[f32], outputs: &mut [f32]) {
        compiled!(self, {
            for (output, &result) in outputs.iter_mut().zip(results) {
                *output = combine.apply(result, *output);
            }
        });
    }

    fn rms_norm(&self, row: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) {
        compiled!(self, {
            for (run, output) in row.chunks(gain.len()).zip(output.chunks_mut(gain.len())) {
                rms_norm(run, gain, epsilon, output);
            }
        });
    }

    fn apply_rope(&self, rope: &Rope, cos_sin: &[f32], row: &mut [f32]) {
        compiled!(self, apply_rope(rope, cos_sin, row));
    }

    fn hadamard(&self, size: usize, row: &mut [f32]) {
        compiled!(self, hadamard(size, row));
    }

    fn pack_block(&self, side: Side, matrix: &mut [f32], scratch: &mut [f32], block: &mut [u8]) {
        compiled!(self, pack_block(side, matrix, scratch, block));
    }

    fn attend<'a>(
        &self,
        queries: &Queries<'_>,
        tiles: Range<usize>,
        merging: Merging,
        scratch: &'a mut attention::Scratch,
    ) -> &'a [f32] {
        attention::attend(*self, queries, tiles, merging, scratch)
    }

    fn finish_attention(
        &self,
        partials: &mut dyn Iterator<Item = &[f32]>,
        sink: Option<f32>,
        output: &mut [f32],
    ) {
        compiled!(self, attention::finish(*self, partials, sink, output));
    }

    fn read_memory(&self, bytes: &[u8], pattern: usize) {
        probes::read(*self, bytes, pattern);
    }

    fn spin_dots(&self, rounds: usize) -> usize {
        probes::dots(*self, rounds)
    }

    fn spin_multiply_adds(&self, rounds: usize) -> usize {
        probes::multiply_adds(*self, rounds)
    }
}

/// A panel's sums for `T` rows of input.
type Sums<S, const T: usize> = [[<S as Simd>::F; 2]; T];

/// Work on `T` consecutive rows at once. It is compiled for each size of register tile.
trait RegisterTileWork {
    fn with<const T: usize>(&mut self, first: usize);
}

/// Covers `rows` with the largest register tiles that fit.
#[inline(always)]
fn in_register_tiles<S: Simd>(simd: S, mut rows: Range<usize>, work: &mut impl RegisterTileWork) {
    #[inline(always)]
    fn run<const T: usize>(
        simd: impl Simd,
        first: usize,
        work: &mut impl RegisterTileWork,
    ) -> usize {
        simd.enter(
            #[inline(always)]
            || work.with::<T>(first),
        );
        T
    }
    while !rows.is_empty() {
        rows.start += match rows.len() {
            8.. if const { S::TILE_ROWS >= 8 } => run::<8>(simd, rows.start, work),
            4.. if const { S::TILE_ROWS >= 4 } => run::<4>(simd, rows.start, work),
            3 if const { S::TILE_ROWS >= 3 } => run::<3>(simd, rows.start, work),
            2 if const { S::TILE_ROWS >= 2 } => run::<2>(simd, rows.start, work),
            _ => run::<1>(simd, rows.start, work),
        };
    }
}
