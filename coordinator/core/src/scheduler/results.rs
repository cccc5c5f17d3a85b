//! What a step's result means for its sequences.

use std::time::Duration;

use covey_proto::{
    Failure,
    admin::Work,
    peer::{SpanResult, StepStats, Token, Tokens, Traffic, generated::Event},
};

use super::{
    config::SchedulerConfig,
    in_flight::{IssuedSample, IssuedSpan, IssuedStep},
    queues::{Ending, Queues},
    sequence::SequenceId,
};

/// Applies one step's result, which has been checked against the step.
pub(super) struct Recorder<'a> {
    pub queues: &'a mut Queues,
    pub work: &'a mut Work,
    pub config: &'a SchedulerConfig,
    pub now: Duration,
}

impl Recorder<'_> {
    pub fn record(&mut self, step: &IssuedStep, results: Vec<SpanResult>, stats: &StepStats) {
        self.record_costs(step, stats);
        for (span, result) in step.spans.iter().zip(results) {
            match result.failure {
                Some(failure) => self.record_failure(span, failure),
                None => self.record_span(span, result),
            }
        }
    }

    /// A step's sequences share its bytes by their rows, and each waits for all of its transfers.
    fn record_costs(&mut self, step: &IssuedStep, stats: &StepStats) {
        let round_trip_us = self.now.saturating_sub(step.issued_at).as_micros() as u64;
        let rows: usize = step.spans.iter().map(|span| span.rows).sum();
        if step.spans.iter().all(IssuedSpan::is_decode) {
            self.queues.drafting.note_decode_step(rows, round_trip_us, stats);
            self.work.add_decode_step(round_trip_us, stats);
        }
        let Some(mut traffic) = stats.traffic.filter(|traffic| traffic.sent_bytes > 0) else {
            return;
        };
        // Nodes share no clock, so a step was in transit for as long as no stage had it.
        let transfer_us = round_trip_us.saturating_sub(stats.held_us);
        traffic.add(Traffic { transfer_us, ..Traffic::default() });
        for span in &step.spans {
            let share = |bytes: u64| bytes.saturating_mul(span.rows as u64) / rows as u64;
            let sent_bytes = share(traffic.sent_bytes);
            let received_bytes = share(traffic.received_bytes);
            if let Some(sequence) = self.queues.get_mut(span.sequence) {
                sequence.stats.traffic.add(Traffic { sent_bytes, received_bytes, ..traffic });
            }
        }
    }

    /// A span that fails ends its own sequence, whose KV then leaves the cache.
    fn record_failure(&mut self, span: &IssuedSpan, failure: Failure) {
        let id = span.sequence;
        let Some(sequence) = self.queues.get_mut(id) else { return };
        if span.sample.is_some_and(|sample| sample.rewinds != sequence.decode.rewinds) {
            return;
        }
        let has_drafts =
            span.sample.is_some_and(|sample| sample.num_drafts > 0 || sample.starts_with_draft);
        if !has_drafts || span.scored_rows > 0 {
            return self.queues.end(id, Ending::Poisoned(failure));
        }
        // The fault may lie in a draft that would never have been sampled. Drafts must not change an
        // outcome, so the sequence goes on from its last token without them.
        self.queues.preempt(id);
        if let Some(sequence) = self.queues.waiting.get_mut(&id) {
            sequence.decode.draft_depth = Some(0);
            sequence.decode.speculation = None;
            sequence.rewind();
        }
    }

    fn record_span(&mut self, span: &IssuedSpan, result: SpanResult) {
        let id = span.sequence;
        // A cancelled sequence is gone. A pre-empted one still takes its tokens.
        let Some(sequence) = self.queues.get_mut(id) else { return };
        let origin = sequence.origin;
        let sample = span.sample.filter(|sample| sample.rewinds == sequence.decode.rewinds);
        sequence.prompt_readout.record_pooled(span.pooled_rows, &result.pooled);
        if !result.scored.is_empty() {
            let position = sequence.prompt_readout.record_scores(result.scored.len());
            self.queues
                .events
                .push(origin, Event::Tokens(Tokens { position, tokens: result.scored }));
        }
        if let Some(sample) = sample {
            let accepts_all = result.accepted.len() == sample.num_drafts;
            let tokens = result.accepted.into_iter().chain(result.sampled);
            let are_drafts_valid = self.append_tokens(id, sample, tokens) && accepts_all;
            self.end_sample(id, are_drafts_valid, &result.drafts);
        }
        self.queues.end_if_done(id, self.config, self.now);
    }

    /// Appends sampled tokens for as long as each follows from the right tokens and token mask, and
    /// says whether the drafts after the last one stand.
    fn append_tokens(
        &mut self,
        id: SequenceId,
        sample: IssuedSample,
        tokens: impl Iterator<Item = Token>,
    ) -> bool {
        for (index, token) in tokens.enumerate() {
            let Some(sequence) = self.queues.get_mut(id) else { return false };
            let token_id = token.id;
            let was_masked = index == 0 && !sample.starts_with_draft;
            let is_allowed =
                was_masked || sequence.generation.constraint.admits(token_id, sequence.is_greedy());
            if sequence.outcome().is_some() || !is_allowed {
                return false;
            }
            let origin = sequence.origin;
            let position = sequence.tokens.len() as u32;
            let are_drafts_valid = sequence.append(token_id, self.now);
            self.work.output_tokens += 1;
            self.queues
                .events
                .push(origin, Event::Tokens(Tokens { position, tokens: vec![token] }));
            self.queues.advance_constraint(id, Some(token_id));
            if !are_drafts_valid {
                return false;
            }
        }
        true
    }

    /// Commits what a sample has verified, undoes the rest, and takes the MTP head's new drafts.
    fn end_sample(&mut self, id: SequenceId, are_drafts_valid: bool, mtp_drafts: &[u32]) {
        let Queues { running, waiting, cache, drafting, .. } = &mut *self.queues;
        let Some(sequence) = running.get_mut(&id).or_else(|| waiting.get_mut(&id)) else { return };
        sequence.decode.samples_in_flight -= 1;
        if !are_drafts_valid {
            drafting.retract(sequence);
            sequence.rewind();
        }
        sequence.kv.commit(sequence.tokens.len() - 1);
        cache.publish_full_pages(&mut sequence.kv, &sequence.tokens);
        if let Some(speculation) = &mut sequence.decode.speculation {
            speculation.extend_from_model(sequence.tokens.len(), mtp_drafts);
        }
    }
}
