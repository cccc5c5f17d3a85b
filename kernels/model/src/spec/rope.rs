//! A rotary position embedding as a file describes it, and the frequencies that follow.

use covey_backend::{Pairing, Rope};
use covey_formats::TensorInfo;

/// A rotary position embedding.
#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// The leading elements of a head that turn; an even number.
    pub rotated_size: usize,
    /// Which elements turn together.
    pub pairing: Pairing,
    /// Pair `i` turns by `base^(-2i / rotated_size)` radians a position, before any scaling.
    pub base: f32,
    /// Applies to all pairs.
    pub scaling: RopeScaling,
    /// One more divisor for each pair, for a scaling that the file stores as its result.
    pub divisors: Option<TensorInfo>,
}

/// How a model stretches positions beyond the length that it was first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// It does not.
    None,
    /// Every frequency is divided by this.
    Linear(f32),
}

impl RopeSpec {
    /// The backend's form, given the values of [`divisors`](Self::divisors).
    pub(crate) fn resolve(&self, head_size: usize, divisors: Option<&[f32]>) -> Rope {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / self.rotated_size as f32;
            let plain = libm::powf(self.base, exponent).recip();
            let scaled = match self.scaling {
                RopeScaling::None => plain,
                RopeScaling::Linear(factor) => plain / factor,
            };
            divisors.map_or(scaled, |divisors| scaled / divisors[pair])
        };
        let frequencies = (0..self.rotated_size / 2).map(frequency).collect();
        Rope { head_size, pairing: self.pairing, frequencies, magnitude: 1.0 }
    }
}
