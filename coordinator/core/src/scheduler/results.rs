//! What a step's result means for its sequences.

use std::{collections::BTreeMap, time::Duration};

use covey_proto::{
    Failure, FailureKind,
    peer::{SpanResult, Step, StepResult, StepStats, Token, Tokens, Traffic, generated::Event},
};

use super::{
    Scheduler,
    sequence::{Sequence, SequenceId},
};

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
    checked: usize,
    generation: u32,
    /// Whether its first token was itself a draft.
    is_ahead: bool,
    /// Whether it had no rows but the newest token and drafts.
    is_window: bool,
}

impl IssuedStep {
    pub fn new(
        step: &Step,
        sequences: Vec<SequenceId>,
        running: &BTreeMap<SequenceId, Sequence>,
        now: Duration,
    ) -> Self {
        let spans = (step.spans.iter().zip(sequences))
            .map(|(span, sequence)| IssuedSpan {
                sequence,
                rows: span.tokens.len(),
                scored: span.scored.len(),
                pooled: span.pooled as usize,
                draw: span.draw,
                checked: span.checked as usize,
                generation: running[&sequence].generation,
                is_ahead: span.position as usize >= running[&sequence].tokens.len(),
                is_window: span.draw && span.tokens.len() == span.checked as usize + 1,
            })
            .collect();
        Self { id: step.id, issued_at: now, spans }
    }

    fn is_answered_by(&self, results: &[SpanResult], vocabulary_size: u32) -> bool {
        self.spans.len() == results.len()
            && self.spans.iter().zip(results).all(|(span, result)| {
                if result.failure.is_some() {
                    return true;
                }
                span.scored == result.scored.len()
                    && (span.pooled == 0) == result.pooled.is_empty()
                    && span.draw == result.drawn.is_some()
                    && result.agreed.len() <= span.checked
                    && result
                        .drawn
                        .iter()
                        .chain(&result.agreed)
                        .all(|token| token.id < vocabulary_size)
                    && result.drafts.iter().all(|&token| token < vocabulary_size)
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
        self.account(&step, result.stats.unwrap_or_default(), now);
        for (span, result) in step.spans.iter().zip(result.spans) {
            match result.failure {
                Some(failure) => self.record_failure(span, failure),
                None => self.record(span, result, now),
            }
        }
        Ok(())
    }

    /// A step's sequences share its bytes by their rows, and each waits for all of its transfers.
    fn account(&mut self, step: &IssuedStep, stats: StepStats, now: Duration) {
        let away_us = now.saturating_sub(step.issued_at).as_micros() as u64;
        let rows: usize = step.spans.iter().map(|span| span.rows).sum();
        if step.spans.iter().all(|span| span.is_window) {
            self.clock.note(rows, away_us, &stats);
            self.work.add_decode_step(away_us, &stats);
        }
        stats.hits.into_iter().for_each(|hits| self.stats.add_hits(hits));
        let Some(mut traffic) = stats.traffic.filter(|it| it.sent_bytes > 0) else { return };
        // Nodes share no clock, so a step was in transit for as long as no stage had it.
        traffic.add(Traffic {
            transfer_us: away_us.saturating_sub(stats.held_us),
            ..Traffic::default()
        });
        for span in &step.spans {
            let share = |bytes: u64| bytes.saturating_mul(span.rows as u64) / rows as u64;
            let sent_bytes = share(traffic.sent_bytes);
            let received_bytes = share(traffic.received_bytes);
            if let Some(sequence) = self.sequence_mut(span.sequence) {
                sequence.traffic.add(Traffic { sent_bytes, received_bytes, ..traffic });
            }
        }
    }

    /// A span that fails ends its own sequence, whose KV then leaves the cache.
    fn record_failure(&mut self, span: &IssuedSpan, failure: Failure) {
        let id = span.sequence;
        let Some(sequence) = self.sequence_mut(id) else { return };
        let has_drafts = span.checked > 0 || span.is_ahead;
        if span.draw && span.generation != sequence.generation {
            return;
        }
        // The fault may lie in a draft that would never have been drawn. Drafts must not change an
        // outcome, so the sequence goes on from its last token without them.
        if has_drafts && span.scored == 0 {
            sequence.draft_depth = Some(0);
            self.pre_empt(id);
            if let Some(sequence) = self.waiting.get_mut(&id) {
                sequence.speculation = None;
                sequence.rewind();
            }
        } else if let Some(sequence) = self.remove(id) {
            self.pool.discard(&sequence.tokens, sequence.cached_tokens());
            self.emit(sequence.origin, Event::Failed(failure));
        }
    }

    fn record(&mut self, span: &IssuedSpan, result: SpanResult, now: Duration) {
        // A cancelled sequence is gone. A pre-empted one still takes its tokens.
        let Some(sequence) = self.sequence_mut(span.sequence) else { return };
        let origin = sequence.origin;
        let counts = span.draw && span.generation == sequence.generation;
        sequence.record_pooled(span.pooled, &result.pooled);
        if !result.scored.is_empty() {
            let position = sequence.record_scores(result.scored.len());
            self.emit(origin, Event::Tokens(Tokens { position, tokens: result.scored }));
        }
        if counts {
            let is_whole = result.agreed.len() == span.checked;
            let stands =
                self.record_draws(span, result.agreed.into_iter().chain(result.drawn), now);
            self.end_window(span.sequence, stands && is_whole, &result.drafts);
        }
        self.finish_if_done(span.sequence, now);
    }

    /// Takes draws for as long as each follows from the right tokens and token mask, and says whether
    /// the drafts after the last one stand.
    fn record_draws(
        &mut self,
        span: &IssuedSpan,
        draws: impl Iterator<Item = Token>,
        now: Duration,
    ) -> bool {
        for (index, token) in draws.enumerate() {
            let was_steered = index == 0 && !span.is_ahead;
            let is_true = |it: &&mut Sequence| {
                it.outcome().is_none()
                    && (was_steered || it.constraint.admits(token.id, it.is_greedy()))
            };
            let Some(sequence) = self.sequence_mut(span.sequence).filter(is_true) else {
                return false;
            };
            let origin = sequence.origin;
            let position = sequence.tokens.len() as u32;
            let id = token.id;
            let stands = sequence.record_draw(id, now);
            self.work.output_tokens += 1;
            self.emit(origin, Event::Tokens(Tokens { position, tokens: vec![token] }));
            self.advance_constraint(span.sequence, Some(id));
            if !stands {
                return false;
            }
        }
        true
    }

    fn end_window(&mut self, id: SequenceId, stands: bool, drafts: &[u32]) {
        let Some(sequence) = self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id)) else {
            return;
        };
        sequence.draws -= 1;
        if !stands {
            Self::cancel_call(&mut self.draft_calls, sequence);
            sequence.speculation.iter_mut().for_each(|it| it.retract());
            sequence.rewind();
        }
        sequence.table.settle(sequence.tokens.len() - 1);
        self.pool.publish_full_pages(&mut sequence.table, &sequence.tokens);
        sequence
            .speculation
            .iter_mut()
            .for_each(|it| _ = it.extend(sequence.tokens.len(), drafts, false));
    }
}
