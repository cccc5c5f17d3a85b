//! Gets each decoding sequence its next drafts, and calls the draft model for those that need it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use covey_proto::peer::StepStats;

use super::{
    config::SchedulerConfig,
    draft_calls::{DraftCall, DraftCallId, DraftReply, DraftRequest},
    sequence::{Sequence, SequenceId},
    speculation::{DraftLimits, DrafterStats, Issued, NextSpan, Speculation, StepTimes},
};

/// What a scheduler's sequences share when they draft.
pub(super) struct Drafting {
    step_times: StepTimes,
    /// What the last sequence that left had learned of the drafters. A new one starts from a copy.
    stats: DrafterStats,
    calls: VecDeque<DraftCall>,
    last_call_serial: u64,
}

impl Drafting {
    pub fn new(config: &SchedulerConfig) -> Self {
        let drafts = &config.drafts;
        Self {
            step_times: StepTimes::new(drafts.token_us, drafts.row_us, config.stages),
            stats: DrafterStats::new(drafts),
            calls: VecDeque::new(),
            last_call_serial: 0,
        }
    }

    /// The next message for the draft model's scheduler.
    pub fn poll_call(&mut self) -> Option<DraftCall> {
        self.calls.pop_front()
    }

    /// Takes a reply of the draft model's scheduler. One for a sequence that has ended is ignored.
    pub fn handle_reply<'a>(
        &mut self,
        sequences: impl Iterator<Item = &'a mut Sequence>,
        reply: DraftReply,
        config: &SchedulerConfig,
        now: Duration,
    ) {
        let (DraftReply::Tokens { id, .. } | DraftReply::Ended { id, .. }) = reply;
        let mut all = sequences.filter_map(|sequence| sequence.decode.speculation.as_deref_mut());
        let Some(speculation) = all.find(|speculation| speculation.made_call(id)) else { return };
        match reply {
            DraftReply::Ended { text, .. } => speculation.end_call(text, now),
            // The two vocabularies may differ in their special tokens.
            DraftReply::Tokens { tokens, .. }
                if tokens.iter().any(|&token| token >= config.vocabulary_size) =>
            {
                self.calls.extend(speculation.fail_call().map(DraftCall::Cancel));
            }
            DraftReply::Tokens { position, tokens, .. } => {
                if speculation.is_calling() && !speculation.extend_from_model(position, &tokens) {
                    self.cancel_call(speculation);
                }
            }
        }
    }

    /// Sets `ready_drafts` for each sequence that decodes.
    pub fn prepare(
        &mut self,
        running: &mut BTreeMap<SequenceId, Sequence>,
        config: &SchedulerConfig,
        now: Duration,
    ) {
        let decoding = running.values().filter(|sequence| sequence.is_decoding()).count();
        let max_rows = config.cache.max_draft_rows();
        let shared_limits = DraftLimits {
            depth: None,
            spans: config.drafts.spans_in_flight.map(|spans| (spans as usize).clamp(1, max_rows)),
            max_rows,
            sequences_per_step: decoding.div_ceil(config.pipeline_depth()).max(1),
            has_other_work: running.len() > 1,
        };
        for sequence in running.values_mut().filter(|sequence| sequence.is_decoding()) {
            let depth = sequence.decode.draft_depth.or(config.drafts.depth);
            let is_off = config.drafts.depth == Some(0) || depth == Some(0);
            sequence.decode.ready_drafts = if is_off || !sequence.can_speculate() {
                (sequence.decode.samples_in_flight == 0).then_some(0)
            } else {
                let limits =
                    DraftLimits { depth: depth.map(|depth| depth as usize), ..shared_limits };
                self.ready_drafts(sequence, limits, config, now)
            };
        }
    }

    /// Learns from the round trip of a step that had no prefill.
    pub fn note_decode_step(&mut self, rows: usize, round_trip_us: u64, stats: &StepStats) {
        self.step_times.record(rows, round_trip_us, stats);
    }

    /// Drops all of a sequence's drafts, because one of them was wrong.
    pub fn retract(&mut self, sequence: &mut Sequence) {
        if let Some(speculation) = &mut sequence.decode.speculation {
            self.cancel_call(speculation);
            speculation.retract();
        }
    }

    /// Keeps what a sequence that has ended or been pre-empted has learned of its drafters.
    pub fn release(&mut self, sequence: &mut Sequence) {
        if let Some(speculation) = &mut sequence.decode.speculation {
            self.cancel_call(speculation);
            self.stats = speculation.stats();
        }
    }

    /// How many drafts a sequence's next span would have, or `None` if that span must wait.
    fn ready_drafts(
        &mut self,
        sequence: &mut Sequence,
        limits: DraftLimits,
        config: &SchedulerConfig,
        now: Duration,
    ) -> Option<usize> {
        let issued = Issued { rows: sequence.kv.len(), spans: sequence.decode.samples_in_flight };
        let row_limit = sequence.row_limit(limits.max_rows);
        let start = || Box::new(Speculation::new(&sequence.tokens, self.stats.clone()));
        let speculation = sequence.decode.speculation.get_or_insert_with(start);
        if speculation.is_call_overdue(now) {
            self.calls.extend(speculation.fail_call().map(DraftCall::Cancel));
        }
        match speculation.next_span(issued, row_limit, &self.step_times, limits) {
            NextSpan::Ready { drafts } => Some(drafts),
            NextSpan::Wait => None,
            NextSpan::CallDraftModel { count } => {
                self.last_call_serial += 1;
                let id = DraftCallId {
                    epoch_counter: config.epoch.counter,
                    serial: self.last_call_serial,
                };
                let text = speculation.begin_call(id, count, now);
                let prompt_len = sequence.prompt_len();
                let sampling = sequence.draft_sampling();
                self.calls.push_back(DraftCall::Start(DraftRequest {
                    id,
                    text,
                    prompt_len,
                    count,
                    sampling,
                }));
                None
            }
        }
    }

    fn cancel_call(&mut self, speculation: &mut Speculation) {
        self.calls.extend(speculation.cancel_call().map(DraftCall::Cancel));
    }
}
