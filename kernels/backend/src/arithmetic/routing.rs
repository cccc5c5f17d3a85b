//! Top-k routing for mixture-of-experts layers.

use super::{exp, sigmoid};
use crate::{Gating, Route, Router, RouterVectors};

/// Appends one token's experts and weights to `routes`, best first. `scores` is scratch space.
///
/// # Panics
///
/// Panics if the router's `top_k` is 0, or is more than the number of experts.
#[inline(always)]
pub fn select_experts(
    router: Router,
    vectors: RouterVectors<&[f32]>,
    logits: &[f32],
    scores: &mut Vec<f32>,
    routes: &mut Vec<Route>,
) {
    assert!((1..=logits.len()).contains(&router.top_k), "a router chooses some of its experts");
    scores.clear();
    scores.extend_from_slice(logits);
    if let Gating::Sigmoid { .. } = router.gating {
        for score in scores.iter_mut() {
            *score = sigmoid(*score);
        }
    }
    for (score, bias) in scores.iter_mut().zip(vectors.bias.unwrap_or_default()) {
        *score += bias;
    }
    if router.kept_groups < router.groups {
        mask_groups(router, scores, routes);
    }
    let selected = push_best(router.top_k, scores.iter().copied(), routes);

    let max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut sum = 0.0;
    for route in selected.iter_mut() {
        let logit = logits[route.expert as usize];
        let is_sigmoid = matches!(router.gating, Gating::Sigmoid { .. });
        route.weight = if is_sigmoid { sigmoid(logit) } else { exp(logit - max) };
        sum += route.weight;
    }
    match router.gating {
        Gating::SoftmaxOfTopK => {}
        Gating::Sigmoid { normalised } => sum = if normalised { sum + 1e-20 } else { 1.0 },
        Gating::Softmax => {
            sum = 0.0;
            for logit in logits {
                sum += exp(logit - max);
            }
        }
    }
    for route in selected {
        let expert_scale = vectors.scales.map_or(1.0, |scales| scales[route.expert as usize]);
        route.weight = route.weight / sum * router.scale * expert_scale;
    }
}

/// Masks the scores of all but the best groups. It uses the end of `routes` as scratch space, and
/// leaves it as it was.
fn mask_groups(router: Router, scores: &mut [f32], routes: &mut Vec<Route>) {
    let size = scores.len() / router.groups;
    let first = routes.len();
    let best_two = |group: &[f32]| {
        let keep =
            |(best, next): (f32, f32), &score: &f32| (best.max(score), next.max(best.min(score)));
        let (best, next) = group.iter().fold((f32::NEG_INFINITY, f32::NEG_INFINITY), keep);
        best + next
    };
    let kept = push_best(router.kept_groups, scores.chunks(size).map(best_two), routes);
    for (index, group) in (0..).zip(scores.chunks_mut(size)) {
        if kept.iter().all(|kept| kept.expert != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    routes.truncate(first);
}

/// Appends the `count` best of `scores` with their indices, and returns the new entries.
fn push_best(
    count: usize,
    scores: impl Iterator<Item = f32>,
    routes: &mut Vec<Route>,
) -> &mut [Route] {
    let first = routes.len();
    for (expert, weight) in (0..).zip(scores) {
        let beaten = routes[first..].iter().rev().take_while(|route| weight > route.weight).count();
        let place = routes.len() - beaten;
        if place < first + count {
            routes.truncate(first + count - 1);
            routes.insert(place, Route { expert, weight });
        }
    }
    &mut routes[first..]
}
