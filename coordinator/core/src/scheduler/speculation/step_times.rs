//! Learns how long a decode step takes for a given number of rows.

use covey_proto::peer::StepStats;

/// Each step multiplies the weight of all earlier ones by this.
const DECAY: f64 = 0.96;

/// The slope that was known before counts as if it came from rows with this sum of squares.
const PRIOR_SPREAD: f64 = 8.0;

/// A step counts as at most this many times what was expected, so that a hiccup changes little.
const MAX_SURPRISE: f64 = 2.0;

/// A step's time through the whole pipeline, and on its slowest stage.
#[derive(Clone, Debug)]
pub struct StepTimes {
    /// The time from a step's issue to its result, less the time that it waits behind other steps.
    pub latency: LinearFit,
    pub slowest_stage: LinearFit,
}

/// A line through recent steps' times against their rows, by weighted least squares.
#[derive(Clone, Copy, Debug)]
pub struct LinearFit {
    pub fixed_us: f64,
    pub row_us: f64,
    /// The sum of the steps' weights.
    weight: f64,
    mean_rows: f64,
    mean_us: f64,
    /// The weighted sum of squares of the rows about their mean.
    rows_spread: f64,
    /// The weighted sum of the products of the rows and the times about their means.
    joint_spread: f64,
    /// A slow average of the slope, which stands in for it while all steps have the same rows.
    prior_row_us: f64,
}

impl StepTimes {
    /// Starts from the planner's forecast for a step of one token, and for each further row.
    pub fn new(token_us: f64, row_us: f64, stages: usize) -> Self {
        // A forecast may have come from a peer, and may be NaN.
        let sane = |us: f64| if us >= 1.0 { us.min(1e12) } else { 1.0 };
        let token_us = sane(token_us);
        let row_us = sane(row_us);
        Self {
            latency: LinearFit::new(token_us, row_us),
            slowest_stage: LinearFit::new(token_us / stages as f64, row_us / stages as f64),
        }
    }

    /// Learns from a step that only decoded.
    pub fn record(&mut self, rows: usize, round_trip_us: u64, stats: &StepStats) {
        let queued_us = stats.held_us.saturating_sub(stats.work_us);
        let latency_us = round_trip_us.saturating_sub(queued_us);
        self.latency.record(rows as f64, latency_us as f64);
        self.slowest_stage.record(rows as f64, stats.longest_us.min(latency_us) as f64);
    }
}

impl LinearFit {
    fn new(token_us: f64, row_us: f64) -> Self {
        let row_us = row_us.min(token_us);
        Self {
            fixed_us: token_us - row_us,
            row_us,
            weight: 0.0,
            mean_rows: 0.0,
            mean_us: 0.0,
            rows_spread: 0.0,
            joint_spread: 0.0,
            prior_row_us: row_us,
        }
    }

    fn record(&mut self, rows: f64, us: f64) {
        // The first few steps are believed, since the forecast may be far off.
        let max_us = MAX_SURPRISE * (self.fixed_us + self.row_us * rows);
        let us = if self.weight > 3.0 { us.min(max_us) } else { us }.max(1.0);

        // This is Welford's update, with decay.
        self.weight = self.weight * DECAY + 1.0;
        let rows_offset = rows - self.mean_rows;
        self.mean_rows += rows_offset / self.weight;
        self.mean_us += (us - self.mean_us) / self.weight;
        self.rows_spread = self.rows_spread * DECAY + rows_offset * (rows - self.mean_rows);
        self.joint_spread = self.joint_spread * DECAY + rows_offset * (us - self.mean_us);

        let slope = (self.joint_spread + PRIOR_SPREAD * self.prior_row_us)
            / (self.rows_spread + PRIOR_SPREAD);
        // No row is free, and the fixed time is never negative.
        let steepest = self.mean_us / self.mean_rows;
        self.row_us = slope.max(steepest / 100.0).min(steepest);
        self.fixed_us = self.mean_us - self.row_us * self.mean_rows;
        self.prior_row_us += (self.row_us - self.prior_row_us) * (1.0 - DECAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_leaves_a_wrong_forecast_for_the_true_times_and_shrugs_off_a_hiccup() {
        let mut fit = LinearFit::new(1000.0, 900.0);
        for step in 0..100 {
            let rows = f64::from(1 + step % 8);
            fit.record(rows, if step == 60 { 1e7 } else { 20_000.0 + 500.0 * rows });
        }
        assert!((fit.fixed_us - 20_000.0).abs() < 1000.0, "{fit:?}");
        assert!((fit.row_us - 500.0).abs() < 100.0, "{fit:?}");
    }
}
