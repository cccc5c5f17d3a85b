//! A model's coverage curve: the share of expert selections that each amount of memory would serve.

use std::iter;

use covey_placement::{Coverage, CoveragePoint, ExpertUse};
use covey_proto::admin::ExpertUsageResponse;
use serde_json::{Value, json};

/// The shares of the selections whose budgets are reported, in percent.
pub const BUDGETS: [u8; 3] = [70, 80, 90];

/// The shares of the experts whose selections are reported, in percent.
pub const TOPS: [u8; 3] = [1, 10, 30];

/// Computes the curve. There is none until some expert has been selected.
pub fn of(response: &ExpertUsageResponse) -> Option<Coverage> {
    let usage = response.usage.as_ref()?;
    let sizes =
        response.layers.iter().flat_map(|layer| iter::repeat_n(layer.bytes, layer.count as usize));
    let experts = (sizes.zip(&usage.first_half).zip(&usage.second_half))
        .map(|((bytes, &first), &second)| ExpertUse { bytes, selections: [first, second] });
    Coverage::new(&experts.collect::<Vec<_>>())
}

/// Writes the curve as JSON, with every `stride`th point and the last.
pub fn json(name: &str, curve: &Coverage, stride: usize) -> Value {
    let point = |point: CoveragePoint| {
        json!({
            "experts": point.experts, "bytes": point.bytes, "coverage": point.coverage,
            "held_out": point.held_out,
        })
    };
    let points = curve.points[..curve.points.len() - 1].iter().copied().step_by(stride);
    let points = points.chain([curve.whole()]);
    let budgets =
        BUDGETS.map(|percent| (percent.to_string(), point(curve.budget_for(share(percent)))));
    let tops = TOPS.map(|percent| (percent.to_string(), curve.top(share(percent)).coverage));
    json!({
        "name": name,
        "experts": curve.whole().experts,
        "bytes": curve.whole().bytes,
        "selections": curve.selections as u64,
        "budgets": Value::from_iter(budgets),
        "knee": point(curve.knee()),
        "concentration": {
            "top_percent": Value::from_iter(tops),
            "gini": curve.gini,
            "effective_experts": curve.effective_experts,
        },
        "curve": Value::from_iter(points.map(point)),
    })
}

/// Converts a percentage to a share of 1.
pub fn share(percent: u8) -> f64 {
    f64::from(percent) / 100.0
}
