//! The gated delta rule for one head. The head's state is stored as panels, with a lane for each
//! element of a value and a column for each element of a key.
//!
//! A panel goes through a run of tokens before the next panel starts, so it stays in the L1 cache.
//! The pass that updates it for one token also recalls the next token's key from it.

use std::ops::Range;

use covey_backend::arithmetic::DeltaGates;
use covey_backend::{DeltaInputs, DeltaShape};

use crate::matrix::{Aligned, LINE_BYTES, Matrix};
use crate::pool::Tile;
use crate::simd::Simd;

/// The number of tokens in a run, whose inputs stay in the L2 cache.
const RUN_TOKENS: usize = 64;

/// The work of one value head over the rows of one span.
pub struct DeltaHead<'a> {
    pub shape: DeltaShape,
    pub inputs: &'a DeltaInputs<'a, Matrix>,
    /// The inputs after their convolution.
    pub convolved: &'a Matrix,
    pub rows: Range<usize>,
    pub head: usize,
}

/// A value for each lane of a panel.
type Lanes<S> = [<S as Simd>::F; 2];

/// Advances the head's state through the rows. Row 0 of `output` is the first of those rows.
#[inline(always)]
pub fn run<S: Simd>(
    simd: S,
    work: &DeltaHead<'_>,
    state: &mut [f32],
    output: &mut Tile<'_, f32>,
    scratch: &mut Aligned<f32>,
) {
    let DeltaHead { shape, inputs, convolved, head, .. } = *work;
    let DeltaShape { key_heads, key_size, value_size, .. } = shape;
    let lanes = 2 * S::WIDTH;
    // These columns of a row have the head's query, its key and its values.
    let query_start = head % key_heads * key_size;
    let key_start = key_heads * key_size + query_start;
    let value_start = 2 * key_heads * key_size + head * value_size;
    let parts = [
        query_start..query_start + key_size,
        key_start..key_start + key_size,
        value_start..value_start + value_size,
    ];
    // A head's inputs are copied side by side, since the rows of the matrix share few cache sets.
    // Each token has its query, its key, and its values, which its outputs replace.
    let token_len = 2 * key_size + value_size.next_multiple_of(lanes);
    let mut gates = [DeltaGates { decay: 0.0, beta: 0.0 }; RUN_TOKENS];
    for first in work.rows.clone().step_by(RUN_TOKENS) {
        let rows = first..work.rows.end.min(first + RUN_TOKENS);
        let gates = &mut gates[..rows.len()];
        let tokens = scratch.reset(rows.len() * token_len);
        for ((row, token), gates) in rows.zip(tokens.chunks_mut(token_len)).zip(&mut *gates) {
            let alpha = inputs.alphas.row(row)[head] + inputs.decay.row(1)[head];
            *gates = DeltaGates::new(inputs.decay.row(0)[head], alpha, inputs.betas.row(row)[head]);
            for (index, part) in parts.iter().enumerate() {
                token[index * key_size..][..part.len()]
                    .copy_from_slice(&convolved.row(row)[part.clone()]);
            }
            token[2 * key_size + value_size..].fill(0.0);
        }
        for (index, panel) in state.chunks_exact_mut(key_size * lanes).enumerate() {
            let mut recalled = recall(simd, panel, &tokens[key_size..][..key_size]);
            for (token, &token_gates) in gates.iter().enumerate() {
                let start = token * token_len;
                let at = start + 2 * key_size + index * lanes;
                // The last token recalls its own key, and the result is not used.
                let next = (token + 1).min(gates.len() - 1) * token_len;
                let vectors = Vectors {
                    query: &tokens[start..][..key_size],
                    key: &tokens[start + key_size..][..key_size],
                    values: &tokens[at..][..lanes],
                    next_key: &tokens[next + key_size..][..key_size],
                };
                // The first panels each prefetch one of the inputs of the next run's token.
                let row = first + RUN_TOKENS + token;
                if let Some(part) = parts.get(index).filter(|_| row < work.rows.end) {
                    for line in
                        convolved.row(row)[part.clone()].chunks(LINE_BYTES / size_of::<f32>())
                    {
                        simd.prefetch(line.as_ptr().cast());
                    }
                }
                let outputs = update(simd, panel, vectors, token_gates, &mut recalled);
                simd.store(outputs[0], &mut tokens[at..]);
                simd.store(outputs[1], &mut tokens[at + S::WIDTH..]);
            }
        }
        for (row, token) in (first - work.rows.start..).zip(tokens.chunks(token_len)) {
            output.row(row).copy_from_slice(&token[2 * key_size..][..value_size]);
        }
    }
}

/// What one token's update of a panel reads.
struct Vectors<'a> {
    query: &'a [f32],
    key: &'a [f32],
    /// The values for the panel's lanes.
    values: &'a [f32],
    next_key: &'a [f32],
}

/// Returns the panel's product with a key.
#[inline(always)]
fn recall<S: Simd>(simd: S, panel: &[f32], key: &[f32]) -> Lanes<S> {
    let mut recalled = [simd.splat(0.0); 2];
    for (column, &key) in panel.chunks_exact(2 * S::WIDTH).zip(key) {
        unrolled!(half in [0, 1] {
            let weights = simd.load(&column[half * S::WIDTH..]);
            recalled[half] = simd.mul_add(weights, simd.splat(key), recalled[half]);
        });
    }
    recalled
}

/// Applies one token to a panel of the state, and returns the panel's outputs. `recalled` is the
/// old panel's product with the token's key, and becomes the new one's with the next key.
#[inline(always)]
fn update<S: Simd>(
    simd: S,
    panel: &mut [f32],
    Vectors { query, key, values, next_key }: Vectors<'_>,
    gates: DeltaGates,
    recalled: &mut Lanes<S>,
) -> Lanes<S> {
    let mut changes = *recalled;
    unrolled!(half in [0, 1] {
        let values = simd.load(&values[half * S::WIDTH..]);
        let delta = simd.mul_add(recalled[half], simd.splat(-gates.decay), values);
        changes[half] = simd.mul(delta, simd.splat(gates.beta));
    });
    let mut outputs = [simd.splat(0.0); 2];
    *recalled = outputs;
    // The next panel is prefetched meanwhile.
    let panel_bytes = size_of_val(panel);
    let columns = panel.chunks_exact_mut(2 * S::WIDTH).zip(key).zip(query).zip(next_key);
    for (((column, &key), &query), &next_key) in columns {
        for line in 0..size_of_val(column).div_ceil(LINE_BYTES) {
            simd.prefetch(
                column.as_ptr().cast::<u8>().wrapping_add(panel_bytes + line * LINE_BYTES),
            );
        }
        unrolled!(half in [0, 1] {
            let state = &mut column[half * S::WIDTH..];
            let kept = simd.mul(simd.load(state), simd.splat(gates.decay));
            let weights = simd.mul_add(simd.splat(key), changes[half], kept);
            simd.store(weights, state);
            outputs[half] = simd.mul_add(weights, simd.splat(query), outputs[half]);
            recalled[half] = simd.mul_add(weights, simd.splat(next_key), recalled[half]);
        });
    }
    outputs
}
