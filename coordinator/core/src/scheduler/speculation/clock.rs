//! What a step of some rows takes: through the whole pipeline, and on its slowest stage.

use covey_proto::peer::StepStats;

/// What each step leaves of the weight of those before it.
const MEMORY: f64 = 0.96;

/// The slope that was known counts as this much spread of the rows.
const PRIOR_SPREAD: f64 = 8.0;

/// A step counts as at most this many times what was expected, so that a hiccup changes little.
const MAX_SURPRISE: f64 = 2.0;

/// A line through recent steps' times, by weighted least squares.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub fixed_us: f64,
    pub row_us: f64,
    weight: f64,
    mean: [f64; 2],
    /// The rows' sum of squares about their mean, and that of their products with the times.
    spread: [f64; 2],
    /// The slope to go by while all steps have the same rows.
    settled_us: f64,
}

impl Line {
    fn new(lone_us: f64, row_us: f64) -> Self {
        let row_us = row_us.min(lone_us);
        Self {
            fixed_us: lone_us - row_us,
            row_us,
            weight: 0.0,
            mean: [0.0; 2],
            spread: [0.0; 2],
            settled_us: row_us,
        }
    }

    fn note(&mut self, rows: f64, us: f64) {
        let most = MAX_SURPRISE * (self.fixed_us + self.row_us * rows);
        let us = if self.weight > 3.0 { us.min(most) } else { us }.max(1.0);
        self.weight = self.weight * MEMORY + 1.0;
        let off = rows - self.mean[0];
        for ((mean, spread), value) in self.mean.iter_mut().zip(&mut self.spread).zip([rows, us]) {
            *mean += (value - *mean) / self.weight;
            *spread = *spread * MEMORY + off * (value - *mean);
        }
        let slope =
            (self.spread[1] + PRIOR_SPREAD * self.settled_us) / (self.spread[0] + PRIOR_SPREAD);
        let steepest = self.mean[1] / self.mean[0];
        self.row_us = slope.max(steepest / 100.0).min(steepest);
        self.fixed_us = self.mean[1] - self.row_us * self.mean[0];
        self.settled_us += (self.row_us - self.settled_us) * (1.0 - MEMORY);
    }
}

#[derive(Clone, Debug)]
pub struct Clock {
    /// From a step's issue to its result, but for the time that it waits behind others.
    pub way: Line,
    pub slowest_stage: Line,
}

impl Clock {
    pub fn new((lone_us, row_us): (f64, f64), stages: usize) -> Self {
        let [lone_us, row_us] =
            [lone_us, row_us].map(|us| if us >= 1.0 { us.min(1e12) } else { 1.0 });
        let slowest_stage = Line::new(lone_us / stages as f64, row_us / stages as f64);
        Self { way: Line::new(lone_us, row_us), slowest_stage }
    }

    /// Takes a step that only decoded.
    pub fn note(&mut self, rows: usize, away_us: u64, stats: &StepStats) {
        let way_us = away_us.saturating_sub(stats.held_us.saturating_sub(stats.work_us));
        self.way.note(rows as f64, way_us as f64);
        self.slowest_stage.note(rows as f64, stats.longest_us.min(way_us) as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_leaves_a_wrong_guess_for_the_true_times_and_shrugs_off_a_hiccup() {
        let mut line = Line::new(1000.0, 900.0);
        for step in 0..100 {
            let rows = f64::from(1 + step % 8);
            line.note(rows, if step == 60 { 1e7 } else { 20_000.0 + 500.0 * rows });
        }
        assert!(
            (line.fixed_us - 20_000.0).abs() < 1000.0 && (line.row_us - 500.0).abs() < 100.0,
            "{line:?}"
        );
    }
}
