//! The steps that have been issued and not yet answered.

use std::{collections::VecDeque, time::Duration};

use covey_proto::{
    Failure, FailureKind,
    peer::{Span, SpanResult, StepResult},
};

use super::sequence::{Sequence, SequenceId};

/// The steps in flight, oldest first. Results come back in the same order.
#[derive(Default)]
pub(super) struct InFlight {
    steps: VecDeque<IssuedStep>,
    last_id: u64,
    /// When the last result came, or the idle pipeline was given work.
    last_progress: Duration,
}

/// What is remembered of a step in flight.
pub(super) struct IssuedStep {
    id: u64,
    pub issued_at: Duration,
    pub spans: Vec<IssuedSpan>,
}

/// What is remembered of a span in flight.
pub(super) struct IssuedSpan {
    pub sequence: SequenceId,
    pub rows: usize,
    pub scored_rows: usize,
    pub pooled_rows: usize,
    pub sample: Option<IssuedSample>,
}

/// What is remembered of a span's request for the next token.
#[derive(Clone, Copy)]
pub(super) struct IssuedSample {
    pub num_drafts: usize,
    /// Whether the span's first token was itself a draft, which an earlier span verifies.
    pub starts_with_draft: bool,
    /// The sequence's count of rewinds at the time. If that has risen, the sample no longer counts.
    pub rewinds: u32,
}

impl IssuedSpan {
    pub fn new(id: SequenceId, sequence: &Sequence, span: &Span) -> Self {
        let sample = span.sample().map(|sample| IssuedSample {
            num_drafts: sample.num_drafts as usize,
            starts_with_draft: span.position as usize >= sequence.tokens.len(),
            rewinds: sequence.decode.rewinds,
        });
        Self {
            sequence: id,
            rows: span.tokens.len(),
            scored_rows: span.scored().len(),
            pooled_rows: span.pooled_rows(),
            sample,
        }
    }

    /// Whether every row is sampled, so that the span has no prefill.
    pub fn is_decode(&self) -> bool {
        self.sample.is_some_and(|sample| self.rows == sample.num_drafts + 1)
    }

    fn is_answered_by(&self, result: &SpanResult, vocabulary_size: u32) -> bool {
        let sampled = result.sampled.iter().chain(&result.accepted).map(|token| token.id);
        let mut tokens = sampled.chain(result.drafts.iter().copied());
        result.failure.is_some()
            || (self.scored_rows == result.scored.len()
                && (self.pooled_rows == 0) == result.pooled.is_empty()
                && self.sample.is_some() == result.sampled.is_some()
                && result.accepted.len() <= self.sample.map_or(0, |sample| sample.num_drafts)
                && tokens.all(|token| token < vocabulary_size))
    }
}

impl InFlight {
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// The id of the next step to be issued. Ids start at 1.
    pub fn next_id(&self) -> u64 {
        self.last_id + 1
    }

    pub fn contains(&self, id: u64) -> bool {
        self.steps.iter().any(|step| step.id == id)
    }

    /// While steps are in flight: when the last result came, or the idle pipeline was given work.
    pub fn waiting_since(&self) -> Option<Duration> {
        (!self.is_empty()).then_some(self.last_progress)
    }

    /// Records that the step with the next id has been issued.
    pub fn push(&mut self, spans: Vec<IssuedSpan>, now: Duration) {
        if self.is_empty() {
            self.last_progress = now;
        }
        self.last_id += 1;
        self.steps.push_back(IssuedStep { id: self.last_id, issued_at: now, spans });
    }

    /// Takes out the step that a result answers. It must be the oldest, and the result must have
    /// exactly what the step asked for.
    pub fn complete(
        &mut self,
        result: &StepResult,
        vocabulary_size: u32,
        now: Duration,
    ) -> Result<IssuedStep, Failure> {
        if let Some(failure) = &result.failure {
            return Err(failure.clone());
        }
        let Some(step) = self.steps.pop_front_if(|step| step.id == result.id) else {
            let message = "a step was lost between two nodes; try again";
            return Err(Failure::new(FailureKind::Unavailable, message));
        };
        let mut pairs = step.spans.iter().zip(&result.spans);
        if step.spans.len() != result.spans.len()
            || !pairs.all(|(span, result)| span.is_answered_by(result, vocabulary_size))
        {
            let message = format!("the last stage's result does not match step {}", step.id);
            return Err(Failure::new(FailureKind::Internal, message));
        }
        self.last_progress = now;
        Ok(step)
    }

    /// Gives up on every step in flight.
    pub fn clear(&mut self) {
        self.steps.clear();
    }
}
