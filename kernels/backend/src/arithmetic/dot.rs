//! Int8 activations and the dot products. No sum runs across outputs, so a vector unit can give each
//! output a lane and follow the same order.

use super::{BLOCK, Scheme, WeightBlock};

/// A block of 32 activations quantized to int8, like ggml's Q8_0 but with an f32 scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InputBlock {
    /// The codes, from -127 to 127. Leaving out -128 lets a kernel negate any code.
    pub codes: [i8; BLOCK],
    /// The step between codes.
    pub scale: f32,
}

impl InputBlock {
    /// Rounds each value to the nearest of 255 even steps that span the largest magnitude.
    pub fn quantize(values: &[f32; BLOCK]) -> Self {
        let (scale, inverse) = Self::scale_and_inverse(Self::largest(values));
        let code =
            |value: f32| inverse.map_or(0, |inverse| (value * inverse).round_ties_even() as i8);
        Self { codes: values.map(code), scale }
    }

    /// Returns the largest magnitude. The values are compared as bits, so a NaN wins wherever it
    /// stands, and reaches the scale.
    pub fn largest(values: &[f32; BLOCK]) -> f32 {
        f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
    }

    /// Returns the scale for a block with this largest magnitude, and the multiplier that maps
    /// values to codes. If there is no finite multiplier, every code is zero.
    #[inline(always)]
    pub fn scale_and_inverse(largest: f32) -> (f32, Option<f32>) {
        (largest / 127.0, (1e-30..=f32::MAX).contains(&largest).then_some(127.0 / largest))
    }
}

/// Computes one output of a float weight, with a fused multiply-add for each column, in order.
pub fn dot_float(weights: &[f32], inputs: &[f32]) -> f32 {
    weights.iter().zip(inputs).fold(0.0, |sum, (weight, &input)| weight.mul_add(input, sum))
}

/// Computes one output of a quantized weight. Each group of codes gives an exact integer sum, and
/// then each group and each offset takes one fused multiply-add, in order.
pub fn dot_quantized(scheme: Scheme, weights: &[WeightBlock], inputs: &[InputBlock]) -> f32 {
    let group_len = BLOCK / scheme.groups;
    let mut sum = 0.0;
    for (weight, input) in weights.iter().zip(inputs) {
        let groups = weight.codes.chunks(group_len).zip(input.codes.chunks(group_len));
        for (group, (codes, input_codes)) in groups.enumerate() {
            let centred = codes.iter().map(|&code| i32::from(code) - scheme.zero_point);
            let exact: i32 = centred.zip(input_codes).map(|(w, &x)| w * i32::from(x)).sum();
            let scale = weight.scale * f32::from(weight.scale_factors[group]);
            sum = (exact as f32).mul_add(scale * input.scale, sum);
            if scheme.has_offset {
                let total: i32 = input_codes.iter().map(|&code| i32::from(code)).sum();
                let offset = weight.offset * f32::from(weight.offset_factors[group]);
                sum = offset.mul_add(total as f32 * input.scale, sum);
            }
        }
    }
    sum
}
