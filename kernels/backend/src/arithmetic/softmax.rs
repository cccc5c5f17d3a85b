//! Merging attention tiles, and choosing experts.

use super::exp;
use crate::{Gating, Route, Router};

/// The state of a softmax over some of a query's scores.
///
/// Each tile's state and weighted values are computed from that tile alone, and merged in position
/// order. Tiles can therefore be computed on any thread, in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Softmax {
    /// The largest score.
    pub max: f32,
    /// The sum of `exp(score - max)`.
    pub sum: f32,
}

/// The factors that bring a running total and a new tile to their common maximum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blend {
    /// Multiplies the running total.
    pub total: f32,
    /// Multiplies the tile.
    pub tile: f32,
}

impl Softmax {
    /// Takes in the next tile, and says how to merge the weighted values.
    #[inline(always)]
    pub fn merge(&mut self, tile: Self) -> Blend {
        let shrink = exp(-(self.max - tile.max).abs());
        let (max, blend) = if tile.max > self.max {
            (tile.max, Blend { total: shrink, tile: 1.0 })
        } else {
            (self.max, Blend { total: 1.0, tile: shrink })
        };
        *self = Self { max, sum: blend.apply(self.sum, tile.sum) };
        blend
    }

    /// Turns the merged weighted values into the attention's output.
    #[inline(always)]
    pub fn normalise(self, totals: &mut [f32]) {
        let inverse = 1.0 / self.sum;
        for total in totals {
            *total *= inverse;
        }
    }
}

impl Blend {
    /// The new running total.
    #[inline(always)]
    pub fn apply(self, total: f32, tile: f32) -> f32 {
        tile.mul_add(self.tile, total * self.total)
    }
}

/// Appends one row's choices to `routes`, best first.
///
/// # Panics
///
/// If the router chooses no experts, or more than there are.
pub fn choose_experts(router: Router, logits: &[f32], routes: &mut Vec<Route>) {
    assert!((1..=logits.len()).contains(&router.chosen), "a router chooses some of its experts");
    let first = routes.len();
    for (expert, &logit) in (0..).zip(logits) {
        let beaten = routes[first..].iter().rev().take_while(|route| logit > route.weight).count();
        let place = routes.len() - beaten;
        if place < first + router.chosen {
            routes.truncate(first + router.chosen - 1);
            routes.insert(place, Route { expert, weight: logit });
        }
    }
    let chosen = &mut routes[first..];
    match router.gating {
        Gating::SoftmaxOfChosen => {
            let (max, mut sum) = (chosen[0].weight, 0.0);
            for route in chosen.iter_mut() {
                route.weight = exp(route.weight - max);
                sum += route.weight;
            }
            chosen.iter_mut().for_each(|route| route.weight /= sum);
        }
    }
}
