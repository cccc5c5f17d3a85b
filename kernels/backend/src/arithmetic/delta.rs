//! The convolution and the gates that feed a Gated DeltaNet's recurrence.

use super::functions::sum_squares;
use super::{activate, exp, sigmoid};
use crate::{Activation, DeltaShape};

/// Computes one token's queries, keys and values from the rows that its convolution spans, oldest
/// first. After the convolution and SiLU, each key head is scaled to length 1 and each query head
/// to `1 / sqrt(key_size)`.
#[inline(always)]
pub fn causal_conv<'a>(
    shape: DeltaShape,
    weights: &[f32],
    rows: impl Iterator<Item = &'a [f32]>,
    output: &mut [f32],
) {
    output.fill(0.0);
    for (row, weights) in rows.zip(weights.chunks(shape.channels())) {
        for ((sum, value), &weight) in output.iter_mut().zip(row).zip(weights) {
            *sum = value.mul_add(weight, *sum);
        }
    }
    for sum in output.iter_mut() {
        *sum = activate(Activation::Silu, *sum, 1.0);
    }
    for (index, head) in output.chunks_mut(shape.key_size).take(2 * shape.key_heads).enumerate() {
        let size = if index < shape.key_heads { shape.key_size as f32 } else { 1.0 };
        let inverse = 1.0 / ((sum_squares(head) + 1e-6) * size).sqrt();
        for value in head {
            *value *= inverse;
        }
    }
}

/// The gates with which one token updates one head's state.
#[derive(Clone, Copy, Debug)]
pub struct DeltaGates {
    /// The share of the old state that is kept.
    pub decay: f32,
    /// How far the state moves towards the token's value.
    pub beta: f32,
}

impl DeltaGates {
    /// Computes the gates from the head's negative decay rate, its biased alpha and its beta logit.
    #[inline(always)]
    pub fn new(rate: f32, alpha: f32, beta: f32) -> Self {
        let softplus = if alpha > 20.0 { alpha } else { libm::log1pf(exp(alpha)) };
        Self { decay: exp(rate * softplus), beta: sigmoid(beta) }
    }
}
