//! A rotary position embedding as a file describes it, and the frequencies that follow.

use covey_backend::{Rope, RopeStyle};
use covey_formats::TensorInfo;

/// A rotary position embedding.
#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// The leading elements of a head that turn; an even number.
    pub rotated_size: usize,
    /// Which elements turn together.
    pub style: RopeStyle,
    /// Pair `i` turns by `base^(-2i / rotated_size)` radians a position, before any scaling.
    pub base: f32,
    /// Applies to all pairs.
    pub scaling: RopeScaling,
    /// One more divisor for each pair, for a scaling that the file stores as its result.
    pub divisors: Option<TensorInfo>,
    /// Takes their place in a plan whose context is longer than this.
    pub long_divisors: Option<(u32, TensorInfo)>,
    /// Multiplies every cosine and sine.
    pub magnitude: f32,
}

/// How a model stretches positions beyond the length that it was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// It does not.
    None,
    /// Every frequency is divided by this.
    Linear(f32),
    /// Slow frequencies are divided, and fast ones kept.
    Yarn(Yarn),
}

/// The settings of YaRN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// Divides the slow frequencies.
    pub factor: f32,
    /// The length that the model was first trained on.
    pub original_context: f32,
    /// Pairs that turn at least this often over that length are kept.
    pub fast_turns: f32,
    /// Those that turn at most this often are divided in full.
    pub slow_turns: f32,
    /// Whether the ramp between the two starts and ends on whole pairs.
    pub truncate: bool,
}

impl RopeSpec {
    /// The divisors for a plan with this context.
    pub(crate) fn divisors_for(&self, context: u32) -> Option<&TensorInfo> {
        match &self.long_divisors {
            Some((beyond, long)) if context > *beyond => Some(long),
            _ => self.divisors.as_ref(),
        }
    }

    /// The backend's form, given the values of the divisors.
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

    /// How much of a pair's frequency is divided, from 0 to 1.
    fn ramp(&self, yarn: Yarn, pair: usize) -> f32 {
        let size = self.rotated_size as f64;
        let pair_with = |turns: f32| {
            let wavelength = f64::from(yarn.original_context) / f64::from(turns);
            size * libm::log(wavelength / std::f64::consts::TAU)
                / (2.0 * libm::log(self.base.into()))
        };
        let low = pair_with(yarn.fast_turns);
        let high = pair_with(yarn.slow_turns);
        let (low, high) = if yarn.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let low = low.max(0.0);
        let high = high.min(size - 1.0);
        ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0) as f32
    }
}
