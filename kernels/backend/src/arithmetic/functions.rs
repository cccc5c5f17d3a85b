//! `exp`, activations, norms and rotations.

use crate::{Activation, Rope, RopeStyle};

/// A long sum keeps this many partial sums: element `i` goes to lane `i % LANES`.
pub const LANES: usize = 16;

/// The constants of [`exp`], for its vector twins.
pub mod exp_constants {
    /// Arguments are clamped to this magnitude, whose power of two still fits the exponent field.
    pub const LIMIT: f32 = 88.0;
    /// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent bias.
    pub const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// -ln 2 in two parts. The first is short enough that its product with the power is exact.
    pub const MINUS_LN_2: [f32; 2] = [-355.0 / 512.0, 2.121_944_4e-4];
    /// The Taylor series, highest power first.
    pub const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
}

/// `e^x` within 3 parts in 10^7 from -87 to 88. It is exactly 1 at 0, exactly 0 from -88 down, and
/// stays at `e^88` above.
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

/// `1 / (1 + exp(-x))`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap(cap: f32, x: f32) -> f32 {
    cap - 2.0 * cap / (exp(x * (2.0 / cap)) + 1.0)
}

/// A value after its gate has acted on it.
#[inline(always)]
pub fn activate(activation: Activation, gate: f32, value: f32) -> f32 {
    /// Twice the square root of 2 / pi, since `(1 + tanh(x)) / 2` is `sigmoid(2 * x)`.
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

/// Rotates each head of one row by that row's [`Rope::cos_sin`].
#[inline(always)]
pub fn rotate(rope: &Rope, cos_sin: &[f32], row: &mut [f32]) {
    let (cosines, sines) = cos_sin.split_at(rope.frequencies.len());
    let turn = |x: &mut f32, y: &mut f32, (cosine, sine): (&f32, &f32)| {
        (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
    };
    for head in row.chunks_exact_mut(rope.head_size) {
        let cos_sin = cosines.iter().zip(sines);
        match rope.style {
            RopeStyle::Interleaved => {
                for ([x, y], by) in head.as_chunks_mut().0.iter_mut().zip(cos_sin) {
                    turn(x, y, by);
                }
            }
            RopeStyle::Neox => {
                let (first, second) = head.split_at_mut(cosines.len());
                for ((x, y), by) in first.iter_mut().zip(second).zip(cos_sin) {
                    turn(x, y, by);
                }
            }
        }
    }
}
