//! A rotary position embedding as a file describes it, and the frequencies that follow.

use covey_backend::{Rope, RopeStyle};
use covey_formats::TensorInfo;

/// A rotary position embedding (RoPE), before its frequencies are computed.
#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// The number of leading elements of a head that are rotated (`rotary_dim`). It is even.
    pub rotated_size: usize,
    /// Which elements are rotated as a pair.
    pub style: RopeStyle,
    /// The base (`rope_theta`). Before any scaling, pair `i` rotates by `base^(-2i / rotated_size)`
    /// radians for each position.
    pub base: f32,
    /// The scaling that extends the context.
    pub scaling: RopeScaling,
    /// A further divisor of each pair's frequency (llama.cpp's `freq_factors`), for a scaling that
    /// the file stores as its result.
    pub divisors: Option<TensorInfo>,
    /// LongRoPE's other set of divisors.
    pub long_divisors: Option<LongDivisors>,
    /// The factor on every cosine and sine (YaRN's `mscale`).
    pub magnitude: f32,
}

/// The divisors that LongRoPE uses when a model is loaded with a long context.
#[derive(Clone, Debug)]
pub struct LongDivisors {
    /// The divisors apply to contexts that are longer than this.
    pub original_context: u32,
    /// One divisor for each pair.
    pub divisors: TensorInfo,
}

/// How a model stretches positions beyond the length that it was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// Positions are not scaled.
    None,
    /// Every frequency is divided by this.
    Linear(f32),
    /// YaRN divides the low frequencies, and keeps the high ones.
    Yarn(Yarn),
}

/// The settings of YaRN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// The divisor of the low frequencies.
    pub factor: f32,
    /// The length that the model was first trained on.
    pub original_context: f32,
    /// Pairs that make at least this many rotations over the original context keep their frequency.
    pub beta_fast: f32,
    /// Pairs that make at most this many rotations are divided by the whole factor.
    pub beta_slow: f32,
    /// Whether the ramp between the two starts and ends on whole pairs.
    pub truncate: bool,
}

impl RopeSpec {
    /// Returns the divisors for a model that is loaded with this context.
    pub(crate) fn divisors_for(&self, context: u32) -> Option<&TensorInfo> {
        match &self.long_divisors {
            Some(long) if context > long.original_context => Some(&long.divisors),
            _ => self.divisors.as_ref(),
        }
    }

    /// Computes the frequencies that the backend takes, given the values of the divisors.
    pub(crate) fn resolve(&self, head_size: usize, divisors: Option<&[f32]>) -> Rope {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / self.rotated_size as f32;
            let plain = libm::powf(self.base, exponent).recip();
            let scaled = match self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear(factor) => plain / factor,
                RopeScaling::Yarn(yarn) => {
                    let ramp = self.ramp(yarn, pair);
                    plain / yarn.factor * ramp + plain * (1.0 - ramp)
                }
            };
            divisors.map_or(scaled, |divisors| scaled / divisors[pair])
        };
        let frequencies = (0..self.rotated_size / 2).map(frequency).collect();
        Rope { head_size, style: self.style, frequencies, magnitude: self.magnitude }
    }

    /// Returns the share of a pair's frequency that YaRN divides, from 0 to 1.
    fn ramp(&self, yarn: Yarn, pair: usize) -> f32 {
        let size = self.rotated_size as f64;
        let pair_with = |rotations: f32| {
            let wavelength = f64::from(yarn.original_context) / f64::from(rotations);
            size * libm::log(wavelength / std::f64::consts::TAU)
                / (2.0 * libm::log(self.base.into()))
        };
        let low = pair_with(yarn.beta_fast);
        let high = pair_with(yarn.beta_slow);
        let (low, high) = if yarn.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let low = low.max(0.0);
        let high = high.min(size - 1.0);
        ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0) as f32
    }
}
