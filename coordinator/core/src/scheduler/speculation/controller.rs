//! Chooses the rows in a span, and the spans in flight, that give the most tokens a second. It goes by
//! measured times and acceptance rates.
//!
//! A *run* lasts from a span that starts at the known text until the first rejection. It waits a whole
//! step's latency for its first span, and for each later one only as long as the pipeline's slowest part
//! takes. After the rejection, the next run may have to wait for spans that are no longer of use.

use super::{
    drafters::{Estimate, MAX_DRAFTS},
    step_times::{LinearFit, StepTimes},
};

const MAX_SPAN_ROWS: usize = 32;
const MAX_SPANS: usize = 8;

/// Drafting, and each further span in flight, must gain this much. The times are not known any better.
const MIN_GAIN: f64 = 1.05;

/// How a sequence decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftShape {
    /// The rows of a span. The first span of a run has one known token among them.
    pub rows: usize,
    /// The spans in flight.
    pub spans: usize,
}

impl DraftShape {
    /// Decoding without drafts.
    pub const PLAIN: Self = Self { rows: 1, spans: 1 };
    /// One draft, which is the cheapest way to try a drafter.
    pub const PROBE: Self = Self { rows: 2, spans: 1 };
}

/// A shape, and how many times as fast as plain decoding it is expected to be.
#[derive(Clone, Copy)]
pub struct Rated {
    pub shape: DraftShape,
    pub speedup: f64,
}

/// What the user has fixed, and what else needs the pipeline.
#[derive(Clone, Copy, Debug)]
pub struct DraftLimits {
    /// The drafts in a span, if they are fixed.
    pub depth: Option<usize>,
    /// The spans in flight, if they are fixed.
    pub spans: Option<usize>,
    /// The most rows that a sequence may have in flight.
    pub max_rows: usize,
    /// How many sequences share a step, and with it the time to read the weights.
    pub sequences_per_step: usize,
    /// Whether other sequences already fill the stages.
    pub has_other_work: bool,
}

/// The best shape for a drafter's next drafts.
pub fn best_shape(estimate: &Estimate, step_times: &StepTimes, limits: DraftLimits) -> Rated {
    let model = RunModel::new(estimate, step_times, limits.sequences_per_step);
    let max_spans = if estimate.runs_ahead && !limits.has_other_work { MAX_SPANS } else { 1 };
    let span_counts = limits.spans.map_or(1..=max_spans, |fixed| fixed..=fixed);
    let row_counts = limits.depth.map_or(1..=MAX_SPAN_ROWS, |depth| depth + 1..=depth + 1);

    let plain_rate = model.tokens_per_us(DraftShape::PLAIN);
    let mut best = DraftShape::PLAIN;
    // A fixed depth is used whether or not it pays.
    let mut best_rate = if limits.depth.is_some() { 0.0 } else { plain_rate };
    for spans in span_counts {
        let shapes = row_counts
            .clone()
            .map(|rows| DraftShape { rows: rows.min(limits.max_rows / spans).max(1), spans });
        let rated = shapes.map(|shape| (shape, model.tokens_per_us(shape)));
        if let Some((shape, rate)) = rated.max_by(|(_, a), (_, b)| a.total_cmp(b))
            && rate > best_rate * MIN_GAIN
        {
            best = shape;
            best_rate = rate;
        }
    }
    Rated { shape: best, speedup: best_rate / plain_rate }
}

/// Predicts the tokens and the time of a run.
struct RunModel<'a> {
    /// The chance that a run reaches each of its rows.
    reached: [f64; MAX_DRAFTS + 1],
    /// The expected tokens of a run that only a rejection ends.
    run_tokens: f64,
    draft_us: f64,
    step_times: &'a StepTimes,
    sequences_per_step: f64,
}

impl<'a> RunModel<'a> {
    fn new(estimate: &Estimate, step_times: &'a StepTimes, sequences_per_step: usize) -> Self {
        let mut reached = [1.0; MAX_DRAFTS + 1];
        for (index, &chance) in estimate.acceptance.iter().enumerate() {
            reached[index + 1] = reached[index] * f64::from(chance);
        }
        Self {
            reached,
            run_tokens: reached.iter().sum(),
            draft_us: estimate.token_us,
            step_times,
            sequences_per_step: sequences_per_step as f64,
        }
    }

    fn tokens_per_us(&self, DraftShape { rows, spans }: DraftShape) -> f64 {
        let time_us =
            |fit: LinearFit| fit.fixed_us / self.sequences_per_step + fit.row_us * rows as f64;
        let latency_us = time_us(self.step_times.latency);
        let first_span_us = self.draft_us * (rows - 1) as f64 + latency_us;
        if spans == 1 {
            return self.reached[..rows].iter().sum::<f64>() / first_span_us;
        }
        let drafting_us = self.draft_us * rows as f64;
        // A draft model seldom has a node to itself, so it is taken to hold up a stage.
        let busy_us = time_us(self.step_times.slowest_stage) + drafting_us;
        let later_span_us = busy_us.max((latency_us + drafting_us) / spans as f64);
        let later_spans: f64 = self.reached.iter().step_by(rows).skip(1).sum();
        // The next run waits behind the spans that are of no more use, or the drafts for one more.
        let backlog_us = (spans as f64 * busy_us - latency_us).max(0.0);
        self.run_tokens / (first_span_us + later_spans * later_span_us + backlog_us)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FREE: DraftLimits = DraftLimits {
        depth: None,
        spans: None,
        max_rows: 128,
        sequences_per_step: 1,
        has_other_work: false,
    };

    fn shape(acceptance: f32, stages: usize, limits: DraftLimits) -> DraftShape {
        let estimate =
            Estimate { acceptance: [acceptance; MAX_DRAFTS], token_us: 0.0, runs_ahead: true };
        best_shape(&estimate, &StepTimes::new(20_000.0, 2000.0, stages), limits).shape
    }

    #[test]
    fn likelier_drafts_go_deeper_and_hopeless_ones_not_at_all() {
        let rows = [0.05, 0.5, 0.8, 0.99].map(|acceptance| shape(acceptance, 1, FREE).rows);
        assert!(rows[0] == 1 && rows.is_sorted_by(|a, b| a < b), "{rows:?}");
    }

    #[test]
    fn only_a_pipeline_with_idle_stages_gets_more_spans_in_flight() {
        assert_eq!(shape(0.98, 1, FREE).spans, 1);
        assert!(shape(0.98, 3, FREE).spans >= 3);
        assert_eq!(shape(0.98, 3, DraftLimits { has_other_work: true, ..FREE }).spans, 1);
    }

    #[test]
    fn a_full_batch_backs_off_unless_the_depth_is_fixed() {
        let busy = DraftLimits { sequences_per_step: 16, has_other_work: true, ..FREE };
        assert!(shape(0.6, 1, FREE).rows > 2 && shape(0.6, 1, busy) == DraftShape::PLAIN);
        let fixed = DraftLimits { depth: Some(4), spans: Some(2), ..busy };
        assert_eq!(shape(0.01, 1, fixed), DraftShape { rows: 5, spans: 2 });
    }
}
