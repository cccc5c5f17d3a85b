//! The depth and windows that give the most tokens a second, from measured times and acceptance.
//!
//! A *run* lasts from a window that starts at the known text until the first miss. It waits for its
//! first window's whole way, and for each later one only as long as the pipeline's slowest part. After
//! its miss, the next run may have to wait for the windows that are no longer of use.

use super::{
    clock::{Clock, Line},
    drafters::{HORIZON, Outlook},
};

const MAX_ROWS: usize = 32;
const MAX_WINDOWS: usize = 8;

/// Drafting, and each further window, must gain this much. The times are not known any better.
const MIN_GAIN: f64 = 1.05;

/// How a sequence decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pace {
    /// Of a window. The first of a run has one known token among them.
    pub rows: usize,
    pub windows: usize,
}

impl Pace {
    pub const PLAIN: Self = Self { rows: 1, windows: 1 };
    pub const PROBE: Self = Self { rows: 2, windows: 1 };
}

/// What is fixed, and who else needs the pipeline.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub depth: Option<usize>,
    pub windows: Option<usize>,
    /// The most rows in flight.
    pub reach: usize,
    /// The sequences that share a step, and with it the time to read the weights.
    pub sharers: usize,
    /// Whether other work already fills the stages.
    pub is_crowded: bool,
}

/// The best pace, and how many times as fast as plain decoding it is.
pub fn best(outlook: &Outlook, clock: &Clock, bounds: Bounds) -> (Pace, f64) {
    // The chance of reaching each draft.
    let mut reached = [1.0; HORIZON + 1];
    for (index, &chance) in outlook.chances.iter().enumerate() {
        reached[index + 1] = reached[index] * f64::from(chance);
    }
    let all: f64 = reached.iter().sum();
    let rate = |Pace { rows, windows }| {
        let time = |line: Line| line.fixed_us / bounds.sharers as f64 + line.row_us * rows as f64;
        let way = time(clock.way);
        let stage = time(clock.slowest_stage);
        let first = outlook.token_us * (rows - 1) as f64 + way;
        if windows == 1 {
            return reached[..rows].iter().sum::<f64>() / first;
        }
        let drafting = outlook.token_us * rows as f64;
        // A draft model seldom has a node to itself, so it is taken to hold up a stage.
        let busy = stage + drafting;
        let beat = busy.max((way + drafting) / windows as f64);
        let later: f64 = reached.iter().step_by(rows).skip(1).sum();
        // What is in the way of the next run: stale windows, or the drafts for one more.
        let backlog = (windows as f64 * busy - way).max(0.0);
        all / (first + later * beat + backlog)
    };
    let can_overlap = outlook.runs_ahead && !bounds.is_crowded;
    let windows =
        bounds.windows.map_or(1..=if can_overlap { MAX_WINDOWS } else { 1 }, |it| it..=it);
    let rows = bounds.depth.map_or(1..=MAX_ROWS, |depth| depth + 1..=depth + 1);
    let plain = rate(Pace::PLAIN);
    let mut best = (Pace::PLAIN, if bounds.depth.is_some() { 0.0 } else { plain });
    for windows in windows {
        let paces = rows
            .clone()
            .map(|rows| Pace { rows: rows.min(bounds.reach / windows).max(1), windows });
        let own = paces.map(|pace| (pace, rate(pace))).max_by(|a, b| a.1.total_cmp(&b.1));
        best = own.filter(|own| own.1 > best.1 * MIN_GAIN).unwrap_or(best);
    }
    (best.0, best.1 / plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FREE: Bounds =
        Bounds { depth: None, windows: None, reach: 128, sharers: 1, is_crowded: false };

    fn pace(chance: f32, stages: usize, bounds: Bounds) -> Pace {
        let outlook = Outlook { chances: [chance; HORIZON], token_us: 0.0, runs_ahead: true };
        best(&outlook, &Clock::new((20_000.0, 2000.0), stages), bounds).0
    }

    #[test]
    fn likelier_drafts_go_deeper_and_hopeless_ones_not_at_all() {
        let rows = [0.05, 0.5, 0.8, 0.99].map(|chance| pace(chance, 1, FREE).rows);
        assert!(rows[0] == 1 && rows.is_sorted_by(|a, b| a < b), "{rows:?}");
    }

    #[test]
    fn only_a_pipeline_with_idle_stages_gets_more_windows() {
        assert_eq!(pace(0.98, 1, FREE).windows, 1);
        assert!(pace(0.98, 3, FREE).windows >= 3);
        assert_eq!(pace(0.98, 3, Bounds { is_crowded: true, ..FREE }).windows, 1);
    }

    #[test]
    fn a_full_batch_backs_off_unless_the_depth_is_fixed() {
        let busy = Bounds { sharers: 16, is_crowded: true, ..FREE };
        assert!(pace(0.6, 1, FREE).rows > 2 && pace(0.6, 1, busy) == Pace::PLAIN);
        let fixed = Bounds { depth: Some(4), windows: Some(2), ..busy };
        assert_eq!(pace(0.01, 1, fixed), Pace { rows: 5, windows: 2 });
    }
}
