//! Gets each decoding sequence its next window, and calls the draft model for those that need it.
//!
//! The draft model has a scheduler of its own. A call is an ordinary request to that, whose prefix
//! cache has all but the newest tokens.

use std::{collections::VecDeque, time::Duration};

use covey_proto::{
    Body,
    peer::{Cancel, Generated, generated::Event},
};

use super::{
    Scheduler,
    sequence::Sequence,
    speculation::{Bounds, Need, Speculation},
};

/// The most rows in flight beyond a sequence's settled ones: what the pools of windows and tails
/// leave room for, and what a recurrent slot keeps the inputs of.
const REACH: usize = 128;
pub(super) const RECURRENT_REACH: usize = 16;

impl Scheduler {
    /// The next `Submit` or `Cancel` for the draft model's scheduler.
    pub fn poll_draft_call(&mut self) -> Option<Body> {
        self.draft_calls.pop_front()
    }

    /// Takes an event of the draft model's scheduler. One for no open call is ignored.
    pub fn on_drafted(&mut self, Generated { request, event }: Generated, now: Duration) {
        let all = self.running.values_mut().chain(self.waiting.values_mut());
        let mut all = all.filter_map(|sequence| sequence.speculation.as_deref_mut());
        let Some(speculation) = all.find(|it| it.call.is_some_and(|call| call.id == request))
        else {
            return;
        };
        match event {
            Some(Event::Accepted(_) | Event::Started(_)) => {}
            Some(Event::Tokens(it))
                if it.tokens.iter().all(|it| it.id < self.config.vocabulary_size) =>
            {
                let drafts: Vec<_> = it.tokens.iter().map(|token| token.id).collect();
                if !speculation.extend(it.position as usize, &drafts, false) {
                    speculation.call = None;
                    self.draft_calls.push_back(Cancel { request }.into());
                }
            }
            event => speculation.end_call(!matches!(event, Some(Event::Finished(_))), now),
        }
    }

    /// Sets the next window of each sequence that decodes.
    pub(super) fn plan_windows(&mut self, now: Duration) {
        let decoding = self.running.values().filter(|it| it.is_decoding()).count();
        let config = &self.config;
        let has_others = self.running.len() > 1;
        let reach = if config.state.slots > 0 { RECURRENT_REACH } else { REACH };
        let sharers = decoding.div_ceil(config.stages * config.open_steps).max(1);
        for sequence in self.running.values_mut().filter(|it| it.is_decoding()) {
            let depth = sequence.draft_depth.or(config.drafts.depth).map(|it| it as usize);
            sequence.next_window = (sequence.draws == 0).then_some(0);
            if config.drafts.depth == Some(0) || depth == Some(0) || !sequence.can_speculate() {
                continue;
            }
            let windows = config.drafts.windows.map(|it| (it as usize).clamp(1, reach));
            let bounds = Bounds { depth, windows, reach, sharers, is_crowded: has_others };
            let issued = (sequence.table.len(), sequence.draws);
            let limit = sequence.row_limit(reach);
            let new = || Box::new(Speculation::new(&sequence.tokens, self.experience.clone()));
            let speculation = sequence.speculation.get_or_insert_with(new);
            let overdue = speculation.expire_call(now);
            self.draft_calls.extend(overdue.map(|request| Cancel { request }.into()));
            sequence.next_window = match speculation.need(issued, limit, &self.clock, bounds) {
                Need::Window(drafts) => Some(drafts),
                Need::Patience => None,
                Need::Drafts(count) => {
                    self.next_call += 1;
                    let id = config.epoch.counter << 32 | self.next_call & u64::from(u32::MAX);
                    speculation.begin_call(id, count, now);
                    let model = config.drafts.model.clone().unwrap_or_default().0;
                    self.draft_calls.push_back(sequence.draft_request(id, model, count).into());
                    None
                }
            };
        }
    }

    /// Ends a sequence's call to the draft model, if it has one.
    pub(super) fn cancel_call(calls: &mut VecDeque<Body>, sequence: &mut Sequence) {
        let call = sequence.speculation.as_mut().and_then(|it| it.call.take());
        calls.extend(call.map(|call| Cancel { request: call.id }.into()));
    }
}
