//! The inner loops, written once over [`Simd`]. Each does a piece of an operation on one thread.
//!
//! - `input`: activations as int8.
//! - `quantized`, `float`: a panel times a few rows.
//! - `product`: a panel times any number of rows, into a tile.
//! - `attention`: some queries over the pages of one KV head.
//! - `codes`: a packed tile of keys or values times a few vectors.
//! - `delta`: one head's recurrence.
//! - `probes`: loops that only read, or only multiply.

/// Repeats a statement with `$index` as each constant, where a loop might be left rolled.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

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
mod codes;
mod delta;
mod float;
mod input;
mod probes;
mod product;
mod quantized;

use std::ops::Range;

use crate::products::Routes;
pub use attention::{PARTIAL_HEAD, Queries};
use covey_backend::arithmetic::{
    Side, activate, choose_experts, convolve, hadamard, pack_block, rms_norm, rotate, soft_cap,
};
use covey_backend::{Activation, Combine, DeltaShape, Rope, Router, RouterVectors};
pub use delta::DeltaHead;
pub use input::{Input, Operand};
pub use probes::READ_PATTERNS;

use crate::matrix::Aligned;
use crate::pool::Tile;
use crate::simd::Simd;
use crate::weight::Weight;

/// How far ahead of its reads a kernel prefetches, for each row in its registers. For one row, Zen 4
/// is fastest at 1 KiB and Zen 5 at 4. For eight, Zen 5 is twice as fast at 8 KiB as at 1.
const PREFETCH_BYTES: usize = 2048;

/// What a thread's kernels reuse.
#[derive(Default)]
pub struct Scratch {
    pub panel: Aligned<u8>,
    pub values: Aligned<f32>,
    pub attention: attention::Scratch,
}

/// One instruction set's kernels.
pub trait Kernels: Send + Sync {
    /// The rows of a panel.
    fn lanes(&self) -> usize;

    fn quantize(&self, values: &[f32], inputs: &mut [Input]);

    /// Computes a tile of `input` times `weight`, whose columns are whole panels of the weight.
    fn multiply(
        &self,
        weight: &Weight,
        input: Operand<'_>,
        combine: Combine,
        tile: &mut Tile<'_, f32>,
        scratch: &mut Aligned<u8>,
    );

    /// There is a gate for each value, or one for all.
    fn gate(&self, activation: Activation, gates: &[f32], values: &mut [f32]);

    fn soft_cap(&self, cap: f32, values: &mut [f32]);

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&[f32]>,
        logits: &[f32],
        routes: &mut Routes,
    );

    fn convolve(
        &self,
        shape: DeltaShape,
        weights: &[f32],
        rows: &mut dyn Iterator<Item = &[f32]>,
        output: &mut [f32],
    );

    fn delta_rule(&self, work: &DeltaHead<'_>, state: &mut [f32], output: &mut Tile<'_, f32>);

    fn combine(&self, combine: Combine, results: &[f32], outputs: &mut [f32]);

    fn rms_norm(&self, row: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]);

    fn rotate(&self, rope: &Rope, cos_sin: &[f32], row: &mut [f32]);

    fn hadamard(&self, size: usize, row: &mut [f32]);

    fn pack_block(&self, side: Side, matrix: &mut [f32], scratch: &mut [f32], block: &mut [u8]);

    /// Each query's partial result over these tiles: its softmax's maximum and sum, in a head of
    /// [`PARTIAL_HEAD`] values, and then its weighted values.
    fn attend<'a>(
        &self,
        queries: &Queries<'_>,
        tiles: Range<usize>,
        scratch: &'a mut attention::Scratch,
    ) -> &'a [f32];

    /// Merges one query's partial results in order, and normalises them.
    fn finish_attention(
        &self,
        partials: &mut dyn Iterator<Item = &[f32]>,
        sink: Option<f32>,
        output: &mut [f32],
    );

    /// Reads all of `bytes`, in the pattern of this index, below [`probes::READ_PATTERNS`].
    fn read_memory(&self, bytes: &[u8], pattern: usize);

    /// Runs independent integer dots on registers, and returns the operations done.
    fn spin_dots(&self, rounds: usize) -> usize;
}

impl<S: Simd> Kernels for S {
    fn lanes(&self) -> usize {
        2 * S::WIDTH
    }

    fn quantize(&self, values: &[f32], inputs: &mut [Input]) {
        compiled!(self, {
            for (input, values) in inputs.iter_mut().zip(values.as_chunks().0) {
                input.quantize(values);
            }
        });
    }

    fn multiply(
        &self,
        weight: &Weight,
        input: Operand<'_>,
        combine: Combine,
        tile: &mut Tile<'_, f32>,
        scratch: &mut Aligned<u8>,
    ) {
        product::multiply(*self, weight, input, combine, tile, scratch);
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
            choose_experts(router, rows, logits, &mut routes.scores, &mut routes.choices)
        );
    }

    fn convolve(
        &self,
        shape: DeltaShape,
        weights: &[f32],
        rows: &mut dyn Iterator<Item = &[f32]>,
        output: &mut [f32],
    ) {
        compiled!(self, convolve(shape, weights, rows, output));
    }

    fn delta_rule(&self, work: &DeltaHead<'_>, state: &mut [f32], output: &mut Tile<'_, f32>) {
        compiled!(self, delta::run(*self, work, state, output));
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

    fn rotate(&self, rope: &Rope, cos_sin: &[f32], row: &mut [f32]) {
        compiled!(self, rotate(rope, cos_sin, row));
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
        scratch: &'a mut attention::Scratch,
    ) -> &'a [f32] {
        attention::attend(*self, queries, tiles, scratch)
    }

    fn finish_attention(
        &self,
        partials: &mut dyn Iterator<Item = &[f32]>,
        sink: Option<f32>,
        output: &mut [f32],
    ) {
        compiled!(self, attention::finish(partials, sink, output));
    }

    fn read_memory(&self, bytes: &[u8], pattern: usize) {
        probes::read(*self, bytes, pattern);
    }

    fn spin_dots(&self, rounds: usize) -> usize {
        probes::dots(*self, rounds)
    }
}

/// A panel's sums for `T` rows of input.
type Sums<S, const T: usize> = [[<S as Simd>::F; 2]; T];

/// Work on `T` consecutive rows at once, which is compiled for each size of register tile.
trait PerRows {
    fn with<const T: usize>(&mut self, first: usize);
}

/// Covers `rows` with the largest register tiles that fit.
#[inline(always)]
fn in_register_tiles<S: Simd>(simd: S, mut rows: Range<usize>, work: &mut impl PerRows) {
    #[inline(always)]
    fn run<const T: usize>(simd: impl Simd, first: usize, work: &mut impl PerRows) -> usize {
        simd.enter(
            #[inline(always)]
            || work.with::<T>(first),
        );
        T
    }
    while !rows.is_empty() {
        rows.start += match rows.len() {
            8.. if const { S::TOKENS >= 8 } => run::<8>(simd, rows.start, work),
            4.. if const { S::TOKENS >= 4 } => run::<4>(simd, rows.start, work),
            3 if const { S::TOKENS >= 3 } => run::<3>(simd, rows.start, work),
            2 if const { S::TOKENS >= 2 } => run::<2>(simd, rows.start, work),
            _ => run::<1>(simd, rows.start, work),
        };
    }
}
