//! What `covey experts coverage` prints.

use std::iter;

use covey_placement::{Coverage, CoveragePoint, ExpertUse};
use covey_proto::admin::ExpertUsageResponse;
use serde_json::{Value, json};

use crate::terminal::{
    Table,
    text::{bytes, percent},
};

/// In percent: of the selections, and of the experts.
const BUDGETS: [u8; 3] = [70, 80, 90];
const TOPS: [u8; 3] = [1, 10, 30];

const PLOT_COLUMNS: usize = 60;
const PLOT_ROWS: usize = 10;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// There is none until something has been selected.
pub fn of(response: &ExpertUsageResponse) -> Option<Coverage> {
    let usage = response.usage.as_ref()?;
    let sizes = response.layers.iter().flat_map(|it| iter::repeat_n(it.bytes, it.count as usize));
    let experts = (sizes.zip(&usage.first_half).zip(&usage.second_half))
        .map(|((bytes, &first), &second)| ExpertUse { bytes, selections: [first, second] });
    Coverage::new(&experts.collect::<Vec<_>>())
}

pub fn json(name: &str, curve: &Coverage) -> Value {
    let point = |it: CoveragePoint| {
        json!({
            "experts": it.experts, "bytes": it.bytes, "coverage": it.coverage,
            "held_out": it.held_out,
        })
    };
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
        "curve": Value::from_iter(curve.points.iter().copied().map(point)),
    })
}

pub fn text(curve: &Coverage) -> String {
    let whole = curve.whole();
    let mut table = Table::new(&["BUDGET", "EXPERTS", "SIZE", "SERVES", "HELD OUT"]).figures(1..5);
    let budgets = BUDGETS.map(|it| (format!("for {it}%"), curve.budget_for(share(it))));
    for (name, point) in budgets.into_iter().chain([("the knee".into(), curve.knee())]) {
        let held_out = point.held_out.map_or("-".into(), percent);
        table.row(&[
            &name,
            &point.experts,
            &bytes(point.bytes),
            &percent(point.coverage),
            &held_out,
        ]);
    }
    let [one, ten, thirty] = TOPS.map(|it| percent(curve.top(share(it)).coverage));
    let held_out = match whole.held_out {
        Some(_) => "HELD OUT fills the budget from half of the requests, and scores the others.",
        None => "HELD OUT needs more requests.",
    };
    format!(
        "The share of {} selections that the hottest experts serve:\n\n{}\n{table}\n\
         The hottest 1%, 10% and 30% of {} experts take {one}, {ten} and {thirty} of the selections.\n\
         Gini {:.2}: as concentrated as {:.0} experts used alike.\n{held_out}\n",
        curve.selections,
        plot(curve),
        whole.experts,
        curve.gini,
        curve.effective_experts,
    )
}

fn plot(curve: &Coverage) -> String {
    let total = curve.whole().bytes;
    let eighths = |column: usize| {
        let budget = total as f64 * column as f64 / PLOT_COLUMNS as f64;
        let point = curve.points.iter().rfind(|point| point.bytes as f64 <= budget);
        (point.map_or(0.0, |point| point.coverage) * (8 * PLOT_ROWS) as f64).round() as usize
    };
    let heights: Vec<_> = (1..=PLOT_COLUMNS).map(eighths).collect();
    let row = |row: usize| {
        let bars = heights.iter().map(|height| EIGHTHS[height.saturating_sub(8 * row).min(8)]);
        format!("{:>3}% │{}\n", 100 * (row + 1) / PLOT_ROWS, String::from_iter(bars))
    };
    let (half, whole, width) = (bytes(total / 2), bytes(total), PLOT_COLUMNS / 2);
    let axis = format!("     └{}\n     0{half:>width$}{whole:>width$}\n", "─".repeat(PLOT_COLUMNS));
    (0..PLOT_ROWS).rev().map(row).chain([axis]).collect()
}

fn share(percent: u8) -> f64 {
    f64::from(percent) / 100.0
}
