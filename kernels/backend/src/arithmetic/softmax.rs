//! The online softmax that merges attention tiles, as in FlashAttention.

use super::exp;

/// The state of a softmax over some of a query's scores.
///
/// Each tile's state and weighted values are computed from that tile alone, and merged in position
/// order. Tiles can therefore be computed on any thread, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OnlineSoftmax {
    /// The largest score.
    pub max: f32,
    /// The sum of `exp(score - max)`.
    pub sum: f32,
}

/// The factors that bring a running total and a new tile to their common maximum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rescale {
    /// The factor on the running total.
    pub total: f32,
    /// The factor on the tile.
    pub tile: f32,
}

impl OnlineSoftmax {
    /// Merges the next tile's state into this one, and returns the factors that merge their
    /// weighted values.
    #[inline(always)]
    pub fn merge(&mut self, tile: Self) -> Rescale {
        let shrink = exp(-(self.max - tile.max).abs());
        let (max, rescale) = if tile.max > self.max {
            (tile.max, Rescale { total: shrink, tile: 1.0 })
        } else {
            (self.max, Rescale { total: 1.0, tile: shrink })
        };
        *self = Self { max, sum: rescale.apply(self.sum, tile.sum) };
        rescale
    }

    /// Divides the merged weighted values by the softmax's sum, which gives the attention's output.
    /// An attention sink is one more score, whose value is zero.
    #[inline(always)]
    pub fn normalise(mut self, sink: Option<f32>, totals: &mut [f32]) {
        let mut share = 1.0;
        if let Some(max) = sink {
            share = self.merge(Self { max, sum: 1.0 }).total;
        }
        let inverse = share / self.sum;
        for total in totals {
            *total *= inverse;
        }
    }
}

impl Rescale {
    /// Returns the new running total.
    #[inline(always)]
    pub fn apply(self, total: f32, tile: f32) -> f32 {
        tile.mul_add(self.tile, total * self.total)
    }
}
