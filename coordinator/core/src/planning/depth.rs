//! Predicts a plan's speeds late in a sequence. The plan is chosen for short sequences, so this only
//! adds the time of attention to its forecast.

use covey_placement::Plan;
use covey_proto::{admin::DepthForecast, peer::LayerCost};

use super::gathered::Gathered;

/// Speeds are given for this depth, or for the context if that is shorter.
const DEPTH_TOKENS: u32 = 8000;

/// A context that is no longer than this is about what the plan's own forecast covers.
const SHORT_CONTEXT: u32 = 1024;

/// The layers' own times are those of a token at about these depths.
const TIMED_DECODE_TOKENS: u32 = 64;
const TIMED_PREFILL_TOKENS: u32 = 256;

pub fn forecast(gathered: &Gathered, plan: &Plan) -> Option<DepthForecast> {
    if plan.context <= SHORT_CONTEXT {
        return None;
    }
    let tokens = plan.context.min(DEPTH_TOKENS);
    let further_tokens = |layer: usize, timed: u32| {
        let window = gathered.profile.layers[layer].window.unwrap_or(u32::MAX);
        f64::from(tokens.min(window).saturating_sub(timed))
    };
    let decode_us = compute_us(gathered, plan, |layer, cost| {
        cost.cached_token_decode_us * further_tokens(layer, TIMED_DECODE_TOKENS)
    });
    let prefill_us = compute_us(gathered, plan, |layer, cost| {
        cost.cached_token_prefill_us * further_tokens(layer, TIMED_PREFILL_TOKENS)
    });

    // A prompt's chunks overlap in a pipeline, and their attention overlaps as much as the rest.
    let shallow_prefill_us = 1e6 / plan.forecast.prefill_tokens_per_second;
    let waited_share = shallow_prefill_us / compute_us(gathered, plan, |_, cost| cost.prefill_us);
    Some(DepthForecast {
        tokens,
        predicted_tokens_per_second: 1e6 / (1e6 / plan.forecast.tokens_per_second() + decode_us),
        predicted_prefill_tokens_per_second: 1e6
            / (shallow_prefill_us + waited_share.min(1.0) * prefill_us),
    })
}

/// Adds a time up over the plan's layers. A stage takes as long as its slowest rank does for its share.
fn compute_us(
    gathered: &Gathered,
    plan: &Plan,
    of_layer: impl Fn(usize, &LayerCost) -> f64,
) -> f64 {
    let mut total_us = 0.0;
    for stage in &plan.stages {
        let all_shares: f64 = stage.ranks.iter().map(|rank| f64::from(rank.share)).sum();
        let ranks = stage.ranks.iter().filter_map(|rank| {
            let costs = &gathered.device(rank.device)?.layers;
            let whole_us: f64 =
                stage.layers.clone().map(|layer| of_layer(layer, &costs[layer])).sum();
            Some(whole_us * f64::from(rank.share) / all_shares)
        });
        total_us += ranks.fold(0.0, f64::max);
    }
    total_us
}
