//! What `covey experts coverage` prints.

use covey_gateway::report::coverage::{BUDGETS, TOPS, share};
use covey_placement::Coverage;

use crate::terminal::{
    Table,
    text::{bytes, percent},
};

const PLOT_COLUMNS: usize = 60;
const PLOT_ROWS: usize = 10;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn text(curve: &Coverage) -> String {
    let whole = curve.whole();
    let mut table = Table::new(&["BUDGET", "EXPERTS", "SIZE", "SERVES", "HELD OUT"]).figures(1..5);
    let budgets = BUDGETS
        .map(|percentage| (format!("for {percentage}%"), curve.budget_for(share(percentage))));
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
    let [one, ten, thirty] = TOPS.map(|percentage| percent(curve.top(share(percentage)).coverage));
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
    let half = bytes(total / 2);
    let whole = bytes(total);
    let width = PLOT_COLUMNS / 2;
    let axis = format!("     └{}\n     0{half:>width$}{whole:>width$}\n", "─".repeat(PLOT_COLUMNS));
    (0..PLOT_ROWS).rev().map(row).chain([axis]).collect()
}
