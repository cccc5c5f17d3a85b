//! The gated delta rule for one head. Its state is panels with an element of the values in each lane
//! and a column for each element of a key.

use std::ops::Range;

use covey_backend::arithmetic::DeltaGates;
use covey_backend::{DeltaInputs, DeltaShape};

use super::PREFETCH_BYTES;
use crate::matrix::{LINE_BYTES, Matrix};
use crate::pool::Tile;
use crate::simd::{MAX_WIDTH, Simd};

/// One value head, over the rows of one span.
pub struct DeltaHead<'a> {
    pub shape: DeltaShape,
    pub inputs: &'a DeltaInputs<'a, Matrix>,
    /// The inputs after their convolution.
    pub convolved: &'a Matrix,
    pub rows: Range<usize>,
    pub head: usize,
}

/// The tile has the span's rows, from 0.
#[inline(always)]
pub fn run<S: Simd>(simd: S, work: &DeltaHead<'_>, state: &mut [f32], output: &mut Tile<'_, f32>) {
    let DeltaHead { shape, inputs, convolved, head, .. } = *work;
    let DeltaShape { key_heads, key_size, value_size, .. } = shape;
    let lanes = 2 * S::WIDTH;
    for (place, row) in work.rows.clone().enumerate() {
        let alpha = inputs.alphas.row(row)[head] + inputs.decay.row(1)[head];
        let gates = DeltaGates::new(inputs.decay.row(0)[head], alpha, inputs.betas.row(row)[head]);
        let mixed = convolved.row(row);
        let own = head % key_heads * key_size;
        let query = &mixed[own..][..key_size];
        let key = &mixed[key_heads * key_size + own..][..key_size];
        let values = &mixed[2 * key_heads * key_size + head * value_size..][..value_size];
        let runs = values.chunks(lanes).zip(output.row(place).chunks_mut(lanes));
        for (panel, (values, output)) in state.chunks_exact_mut(key_size * lanes).zip(runs) {
            let mut padded = [0.0; 2 * MAX_WIDTH];
            padded[..values.len()].copy_from_slice(values);
            update(simd, panel, query, key, gates, &mut padded);
            output.copy_from_slice(&padded[..values.len()]);
        }
    }
}

/// Replaces `values` with the panel's outputs.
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
        let missed = simd.mul_add(recalled[half], simd.splat(-gates.keep), values);
        changes[half] = simd.mul(missed, simd.splat(gates.write));
    });
    for ((column, &key), &query) in panel.chunks_exact_mut(2 * S::WIDTH).zip(key).zip(query) {
        unrolled!(half in [0, 1] {
            let place = &mut column[half * S::WIDTH..];
            let kept = simd.mul(simd.load(place), simd.splat(gates.keep));
            let weights = simd.mul_add(simd.splat(key), changes[half], kept);
            simd.store(weights, place);
            outputs[half] = simd.mul_add(weights, simd.splat(query), outputs[half]);
        });
    }
    simd.store(outputs[0], values);
    simd.store(outputs[1], &mut values[S::WIDTH..]);
}
