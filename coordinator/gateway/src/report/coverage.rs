//! The curve of a model's experts.

use std::iter;

use covey_placement::{Coverage, CoveragePoint, ExpertUse};
use covey_proto::admin::ExpertUsageResponse;
use serde_json::{Value, json};

/// The shares of the selections whose budgets are reported, in percent.
pub const BUDGETS: [u8; 3] = [70, 80, 90];

/// The shares of the experts whose selections are reported, in percent.
pub const TOPS: [u8; 3] = [1, 10, 30];

/// There is none until something has been selected.
pub fn of(response: &ExpertUsageResponse) -> Option<Coverage> {
    let usage = response.usage.as_ref()?;
    let sizes = response.layers.iter().flat_map(|it| iter::repeat_n(it.bytes, it.count as usize));
    let experts = (sizes.zip(&usage.first_half).zip(&usage.second_half))
        .map(|((bytes, &first), &second)| ExpertUse { bytes, selections: [first, second] });
    Coverage::new(&experts.collect::<Vec<_>>())
}

/// The curve has every `stride`th point, and the last.
pub fn json(name: &str, curve: &Coverage, stride: usize) -> Value {
    let point = |it: CoveragePoint| {
        json!({
            "experts": it.experts, "bytes": it.bytes, "coverage": it.coverage,
            "held_out": it.held_out,
        })
    };
    let points = curve.points[..curve.points.len() - 1].iter().copied().step_by(stride);
    let points = points.chain([curve.whole()]);
    let budgets = BUDGETS.map(|it| (it.to_string(), point(curve.budget_for(share(it)))));
    let tops = TOPS.map(|it| (it.to_string(), curve.top(share(it)).coverage));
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

/// A percentage as a share of 1.
pub fn share(percent: u8) -> f64 {
    f64::from(percent) / 100.0
}
