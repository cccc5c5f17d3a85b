//! The gated delta rule for one head. The head's state is stored as panels, with a lane for each
//! element of a value and a column for each element of a key.

use std::ops::Range;

use covey_backend::arithmetic::DeltaGates;
use covey_backend::{DeltaInputs, DeltaShape};

use super::PREFETCH_BYTES;
use crate::matrix::{LINE_BYTES, Matrix};
use crate::pool::Tile;
use crate::simd::{MAX_WIDTH, Simd};

/// The work of one value head over the rows of one span.
pub struct DeltaHead<'a> {
    pub shape: DeltaShape,
    pub inputs: &'a DeltaInputs<'a, Matrix>,
    /// The inputs after their convolution.
    pub convolved: &'a Matrix,
    pub rows: Range<usize>,
    pub head: usize,
}

/// Advances the head's state through the rows. Row 0 of `output` is the first of those rows.
#[inline(always)]
pub fn run<S: Simd>(simd: S, work: &DeltaHead<'_>, state: &mut [f32], output: &mut Tile<'_, f32>) {
    let DeltaHead { shape, inputs, convolved, head, .. } = *work;
    let DeltaShape { key_heads, key_size, value_size, .. } = shape;
    let lanes = 2 * S::WIDTH;
    for (output_row, row) in work.rows.clone().enumerate() {
        let alpha = inputs.alphas.row(row)[head] + inputs.decay.row(1)[head];
        let gates = DeltaGates::new(inputs.decay.row(0)[head], alpha, inputs.betas.row(row)[head]);
        let qkv = convolved.row(row);
        let key_start = head % key_heads * key_size;
        let query = &qkv[key_start..][..key_size];
        let key = &qkv[key_heads * key_size + key_start..][..key_size];
        let values = &qkv[2 * key_heads * key_size + head * value_size..][..value_size];
        let runs = values.chunks(lanes).zip(output.row(output_row).chunks_mut(lanes));
        for (panel, (values, output)) in state.chunks_exact_mut(key_size * lanes).zip(runs) {
            let mut padded = [0.0; 2 * MAX_WIDTH];
            padded[..values.len()].copy_from_slice(values);
            update(simd, panel, query, key, gates, &mut padded);
            output.copy_from_slice(&padded[..values.len()]);
        }
    }
}

/// Applies one token to a panel of the state, and replaces `values` with the panel's outputs.
#[inline(always)]
fn update<S: Simd>(
    simd: S,
    panel: &mut [f32],
    query: &[f32],
    key: &[f32],
    gates: DeltaGates,
    values: &mut [f32],
) {
    let mut recalled = [simd.splat(0.0); 2];
    let mut outputs = [simd.splat(0.0); 2];
    for (column, &key) in panel.chunks_exact(2 * S::WIDTH).zip(key) {
        for line in 0..size_of_val(column).div_ceil(LINE_BYTES) {
            simd.prefetch(
                column.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + line * LINE_BYTES),
            );
        }
        unrolled!(half in [0, 1] {
            let weights = simd.load(&column[half * S::WIDTH..]);
            recalled[half] = simd.mul_add(weights, simd.splat(key), recalled[half]);
        });
    }
    let mut changes = recalled;
    unrolled!(half in [0, 1] {
        let values = simd.load(&values[half * S::WIDTH..]);
        let delta = simd.mul_add(recalled[half], simd.splat(-gates.decay), values);
        changes[half] = simd.mul(delta, simd.splat(gates.beta));
    });
    for ((column, &key), &query) in panel.chunks_exact_mut(2 * S::WIDTH).zip(key).zip(query) {
        unrolled!(half in [0, 1] {
                    let state = &mut column[half * S::WIDTH..];
        let kept = simd.mul(simd.load(state), simd.splat(gates.decay));
        let weights = simd.mul_add(simd.splat(key), changes[half], kept);
        simd.store(weights, state);
                    outputs[half] = simd.mul_add(weights, simd.splat(query), outputs[half]);
                });
    }
    simd.store(outputs[0], values);
    simd.store(outputs[1], &mut values[S::WIDTH..]);
}
