//! Gets each decoding sequence its next drafts, and calls the draft model for those that need it.
//!
//! The draft model has a scheduler of its own. A call is an ordinary request to that, whose prefix
//! cache has all but the newest tokens.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use covey_proto::{
    Body,
    peer::{Cancel, Generated, StepStats, generated::Event},
};

use super::{
    config::SchedulerConfig,
    sequence::{Sequence, SequenceId},
    speculation::{Bounds, Clock, Experience, Need, Speculation},
};

/// What a scheduler's sequences share when they draft.
pub(super) struct Drafting {
    clock: Clock,
    experience: Experience,
    calls: VecDeque<Body>,
    next_call: u64,
}

impl Drafting {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self {
            clock: Clock::new(config.drafts.step_us, config.stages),
            experience: Experience::new(&config.drafts),
            calls: VecDeque::new(),
            next_call: 0,
        }
    }

    /// The next `Submit` or `Cancel` for the draft model's scheduler.
    pub fn poll_call(&mut self) -> Option<Body> {
        self.calls.pop_front()
    }

    /// Takes an event of the draft model's scheduler. One for no open call is ignored.
    pub fn on_drafted<'a>(
        &mut self,
        sequences: impl Iterator<Item = &'a mut Sequence>,
        Generated { request, event }: Generated,
        config: &SchedulerConfig,
        now: Duration,
    ) {
        let mut all = sequences.filter_map(|sequence| sequence.decode.speculation.as_deref_mut());
        let Some(speculation) = all.find(|own| own.call.is_some_and(|call| call.id == request))
        else {
            return;
        };
        match event {
            Some(Event::Accepted(_) | Event::Started(_)) => {}
            Some(Event::Tokens(run))
                if run.tokens.iter().all(|token| token.id < config.vocabulary_size) =>
            {
                let drafts: Vec<_> = run.tokens.iter().map(|token| token.id).collect();
                if !speculation.extend(run.position as usize, &drafts, false) {
                    speculation.call = None;
                    self.calls.push_back(Cancel { request }.into());
                }
            }
            event => speculation.end_call(!matches!(event, Some(Event::Finished(_))), now),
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
        let has_others = running.len() > 1;
        let reach = config.cache.max_draft_rows();
        let sharers = decoding.div_ceil(config.pipeline_depth()).max(1);
        for sequence in running.values_mut().filter(|sequence| sequence.is_decoding()) {
            let depth = sequence.decode.draft_depth.or(config.drafts.depth);
            let depth = depth.map(|depth| depth as usize);
            sequence.decode.ready_drafts = (sequence.decode.samples_in_flight == 0).then_some(0);
            if config.drafts.depth == Some(0) || depth == Some(0) || !sequence.can_speculate() {
                continue;
            }
            let windows = config.drafts.windows.map(|count| (count as usize).clamp(1, reach));
            let bounds = Bounds { depth, windows, reach, sharers, is_crowded: has_others };
            let issued = (sequence.kv.len(), sequence.decode.samples_in_flight);
            let limit = sequence.row_limit(reach);
            let new = || Box::new(Speculation::new(&sequence.tokens, self.experience.clone()));
            let speculation = sequence.decode.speculation.get_or_insert_with(new);
            let overdue = speculation.expire_call(now);
            self.calls.extend(overdue.map(|request| Cancel { request }.into()));
            sequence.decode.ready_drafts =
                match speculation.need(issued, limit, &self.clock, bounds) {
                    Need::Window(drafts) => Some(drafts),
                    Need::Patience => None,
                    Need::Drafts(count) => {
                        self.next_call += 1;
                        let id = config.epoch.counter << 32 | self.next_call & u64::from(u32::MAX);
                        speculation.begin_call(id, count, now);
                        self.calls
                            .push_back(sequence.draft_request(id, String::new(), count).into());
                        None
                    }
                };
        }
    }

    /// Learns from the round trip of a step that had no prefill.
    pub fn note_decode_step(&mut self, rows: usize, round_trip_us: u64, stats: &StepStats) {
        self.clock.note(rows, round_trip_us, stats);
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
            self.experience = speculation.experience();
        }
    }

    fn cancel_call(&mut self, speculation: &mut Speculation) {
        self.calls.extend(speculation.call.take().map(|call| Cancel { request: call.id }.into()));
    }
}
