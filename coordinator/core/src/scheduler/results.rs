//! What a step's result means for its sequences.

use std::time::Duration;

use covey_proto::{
    Failure, FailureKind,
    peer::{Accounts, SpanResult, Step, StepResult, Tokens, Traffic, generated::Event},
};

use super::{Scheduler, sequence::SequenceId};

/// What is remembered of a step in flight.
pub(super) struct IssuedStep {
    id: u64,
    issued_at: Duration,
    spans: Vec<IssuedSpan>,
}

struct IssuedSpan {
    sequence: SequenceId,
    rows: usize,
    scored: usize,
    pooled: usize,
    draw: bool,
}

impl IssuedStep {
    pub fn new(step: &Step, sequences: Vec<SequenceId>, now: Duration) -> Self {
        let spans = (step.spans.iter().zip(sequences))
            .map(|(span, sequence)| IssuedSpan {
                sequence,
                rows: span.tokens.len(),
                scored: span.scored.len(),
                pooled: span.pooled as usize,
                draw: span.draw,
            })
            .collect();
        Self { id: step.id, issued_at: now, spans }
    }

    fn is_answered_by(&self, results: &[SpanResult], vocabulary_size: u32) -> bool {
        self.spans.len() == results.len()
            && self.spans.iter().zip(results).all(|(span, result)| {
                span.scored == result.scored.len()
                    && (span.pooled == 0) == result.pooled.is_empty()
                    && span.draw == result.drawn.is_some()
                    && result.drawn.iter().all(|token| token.id < vocabulary_size)
            })
    }
}

impl Scheduler {
    /// Records a step's result. One of another epoch, or for no step in flight, is ignored.
    ///
    /// # Errors
    ///
    /// The step failed, an earlier one was lost, or the result does not answer the step. The
    /// stages' KV is then unknown, and the caller must call [`Scheduler::fail_all`].
    pub fn on_result(&mut self, result: StepResult, now: Duration) -> Result<(), Failure> {
        let is_ours = result.epoch == Some(self.config.epoch)
            && self.in_flight.iter().any(|step| step.id == result.id);
        if !is_ours {
            return Ok(());
        }
        if let Some(failure) = result.failure {
            return Err(failure);
        }
        let Some(step) = self.in_flight.pop_front_if(|step| step.id == result.id) else {
            let message = "a step was lost between two nodes; try again";
            return Err(Failure::new(FailureKind::Unavailable, message));
        };
        if !step.is_answered_by(&result.spans, self.config.vocabulary_size) {
            let message = format!("the last stage's result does not match step {}", step.id);
            return Err(Failure::new(FailureKind::Internal, message));
        }
        self.last_progress = now;
        self.account(&step, result.accounts.unwrap_or_default(), now);
        for (span, result) in step.spans.iter().zip(result.spans) {
            self.record(span, result, now);
        }
        Ok(())
    }

    /// A step's sequences share its bytes by their rows, and each waits for all of its transfers.
    fn account(&mut self, step: &IssuedStep, accounts: Accounts, now: Duration) {
        accounts.hits.into_iter().for_each(|hits| self.accounts.add_hits(hits));
        let Some(mut traffic) = accounts.traffic.filter(|it| it.sent_bytes > 0) else { return };
        // Nodes share no clock, so a step was in transit for as long as no stage had it.
        let away_us = now.saturating_sub(step.issued_at).as_micros() as u64;
        traffic.add(Traffic {
            transfer_us: away_us.saturating_sub(accounts.held_us),
            ..Traffic::default()
        });
        let rows: usize = step.spans.iter().map(|span| span.rows).sum();
        for span in &step.spans {
            let share = |bytes: u64| bytes.saturating_mul(span.rows as u64) / rows as u64;
            let (sent_bytes, received_bytes) =
                (share(traffic.sent_bytes), share(traffic.received_bytes));
            if let Some(sequence) = self.sequence_mut(span.sequence) {
                sequence.traffic.add(Traffic { sent_bytes, received_bytes, ..traffic });
            }
        }
    }

    fn record(&mut self, span: &IssuedSpan, result: SpanResult, now: Duration) {
        let (id, drawn_id) = (span.sequence, result.drawn.as_ref().map(|token| token.id));
        // A cancelled sequence is gone. A pre-empted one still takes its tokens.
        let Some(sequence) = self.sequence_mut(id) else { return };
        let origin = sequence.origin;
        sequence.record_pooled(span.pooled, &result.pooled);
        let scored = (!result.scored.is_empty()).then(|| Tokens {
            position: sequence.record_scores(result.scored.len()),
            tokens: result.scored,
        });
        let drawn = result.drawn.map(|token| Tokens {
            position: sequence.record_draw(token.id, now),
            tokens: vec![token],
        });
        for tokens in scored.into_iter().chain(drawn) {
            self.emit(origin, Event::Tokens(tokens));
        }
        if drawn_id.is_some() {
            self.follow_guide(id, drawn_id);
        }
        self.finish_if_done(id, now);
    }
}
