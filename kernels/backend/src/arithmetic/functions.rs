//! `exp`, activations, RMSNorm and RoPE.

use crate::{Activation, Rope, RopeStyle};

/// A long sum keeps this many partial sums: element `i` goes to lane `i % LANES`.
pub const LANES: usize = 16;

/// The constants of [`exp`], which its SIMD versions share.
pub mod exp_constants {
    /// Arguments are clamped to this magnitude, whose power of two still fits the exponent field.
    pub const LIMIT: f32 = 88.0;
    /// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent bias.
    pub const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// The two parts of -ln 2. The first has so few bits that its product with the power is exact.
    pub const MINUS_LN_2: [f32; 2] = [-355.0 / 512.0, 2.121_944_4e-4];
    /// The coefficients of the Taylor series, highest power first.
    pub const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
}

/// Computes `e^x` to within 3 parts in 10^7 from -87 to 88. The result is exactly 1 at 0 and
/// exactly 0 from -88 down, and stays at `e^88` above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    use exp_constants::{LIMIT, MINUS_LN_2, ROUNDER, SERIES};
    let x = x.clamp(-LIMIT, LIMIT);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(MINUS_LN_2[1], power.mul_add(MINUS_LN_2[0], x));
    let mut series = SERIES[0];
    for &coefficient in &SERIES[1..] {
        series = series.mul_add(rest, coefficient);
    }
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// Computes `1 / (1 + exp(-x))`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Computes `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap(cap: f32, x: f32) -> f32 {
    cap - 2.0 * cap / (exp(x * (2.0 / cap)) + 1.0)
}

/// Applies the activation to `gate`, and multiplies `value` by the result.
#[inline(always)]
pub fn activate(activation: Activation, gate: f32, value: f32) -> f32 {
    /// This is twice the square root of 2 / pi, since `(1 + tanh(x)) / 2` is `sigmoid(2 * x)`.
    const GELU_SLOPE: f32 = 1.595_769_2;
    match activation {
        Activation::Silu => gate / (1.0 + exp(-gate)) * value,
        Activation::Gelu => {
            let inner = GELU_SLOPE * gate * (gate * gate).mul_add(0.044_715, 1.0);
            gate / (1.0 + exp(-inner)) * value
        }
        Activation::Sigmoid => value / (1.0 + exp(-gate)),
        Activation::ClampedSwish { limit, alpha } => {
            let at_most = |x: f32| if x > limit { limit } else { x };
            let gate = at_most(gate);
            let value = -at_most(-at_most(value));
            gate / (1.0 + exp(-alpha * gate)) * (value + 1.0)
        }
    }
}

/// Adds the upper half of the lanes to the lower half until one lane is left.
#[inline(always)]
pub fn sum_lanes(mut lanes: [f32; LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// Divides `input` by its root mean square and multiplies it by `gain`.
#[inline(always)]
pub fn rms_norm(input: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) {
    let inverse = 1.0 / (sum_squares(input) / input.len() as f32 + epsilon).sqrt();
    for ((output, value), gain) in output.iter_mut().zip(input).zip(gain) {
        *output = value * inverse * gain;
    }
}

#[inline(always)]
pub(super) fn sum_squares(input: &[f32]) -> f32 {
    let mut squares = [0.0; LANES];
    let (whole, rest) = input.as_chunks::<LANES>();
    for chunk in whole {
        for (square, &value) in squares.iter_mut().zip(chunk) {
            *square = value.mul_add(value, *square);
        }
    }
    for (square, &value) in squares.iter_mut().zip(rest) {
        *square = value.mul_add(value, *square);
    }
    sum_lanes(squares)
}

/// Applies RoPE to each head of one row, given that row's [`Rope::cos_sin`].
#[inline(always)]
pub fn apply_rope(rope: &Rope, cos_sin: &[f32], row: &mut [f32]) {
    let (cosines, sines) = cos_sin.split_at(rope.frequencies.len());
    let rotate_pair = |x: &mut f32, y: &mut f32, (cosine, sine): (&f32, &f32)| {
        (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
    };
    for head in row.chunks_exact_mut(rope.head_size) {
        let cos_sin = cosines.iter().zip(sines);
        match rope.style {
            RopeStyle::Interleaved => {
                for ([x, y], angle) in head.as_chunks_mut().0.iter_mut().zip(cos_sin) {
                    rotate_pair(x, y, angle);
                }
            }
            RopeStyle::Neox => {
                let (first, second) = head.split_at_mut(cosines.len());
                for ((x, y), angle) in first.iter_mut().zip(second).zip(cos_sin) {
                    rotate_pair(x, y, angle);
                }
            }
        }
    }
}
