//! Who waits, who runs, and who gives way when pages run out.
//!
//! Age decides. Sequences start in the order of arrival, and one is only ever pre-empted for an
//! older one. The oldest therefore keeps its pages, and it either finishes or outgrows the
//! whole pool and fails: there is no livelock.

use std::{ops::Bound, time::Duration};

use covey_proto::{Failure, FailureKind, peer::Submit};

use super::{
    Scheduler,
    constraint::ConstraintState,
    sequence::{Sequence, SequenceId},
};

/// The queue's bounds. A request beyond either is refused as overloaded.
pub(super) const MAX_QUEUED_REQUESTS: usize = 1024;
const MAX_QUEUED_TOKENS: usize = 8 << 20;

/// A sequence starts only if it and all that run have pages for this many more tokens. Without the
/// margin, a pre-empted sequence would start again just in time to be pre-empted.
const HEADROOM_TOKENS: usize = 32;

/// A request's sequences after its first count as arriving this much later, and may not take the
/// queue's last places. A request with many choices then keeps nobody else waiting.
const EXTRA_HANDICAP: Duration = Duration::from_secs(60);
const MAX_QUEUED_EXTRAS: usize = MAX_QUEUED_REQUESTS - 128;

pub(super) fn handicap(submit: &Submit) -> Duration {
    if submit.is_extra { EXTRA_HANDICAP } else { Duration::ZERO }
}

impl Scheduler {
    pub(super) fn check_queue(&self, submit: &Submit) -> Result<(), Failure> {
        let requests = self.waiting.len();
        let tokens: usize = self.waiting.values().map(|sequence| sequence.tokens.len()).sum();
        let most_requests = if submit.is_extra { MAX_QUEUED_EXTRAS } else { MAX_QUEUED_REQUESTS };
        let has_room = requests < most_requests
            && tokens + submit.prompt.len() + submit.output.len() <= MAX_QUEUED_TOKENS;
        if has_room || requests == 0 {
            return Ok(());
        }
        Err(Failure::new(
            FailureKind::Overloaded,
            format!("the queue is full ({requests} requests, {tokens} tokens); try again later"),
        ))
    }

    /// Starts waiting sequences, oldest first, until one does not fit. One that awaits its constraint
    /// holds up no other. One that has been overtaken, then or on its way here after a failover,
    /// takes its place back from the youngest.
    pub(super) fn admit(&mut self) {
        let is_ready =
            |sequence: &Sequence| !matches!(sequence.constraint, ConstraintState::Compiling);
        while let Some((&id, next)) = self.waiting.iter().find(|(_, sequence)| is_ready(sequence)) {
            if self.has_room_for(next) {
                self.start(id);
            } else if let Some(&youngest) = self.running.keys().next_back()
                && youngest > id
            {
                self.pre_empt(youngest);
            } else {
                return;
            }
        }
    }

    fn has_room_for(&self, candidate: &Sequence) -> bool {
        if self.running.len() >= self.config.parallel as usize {
            return false;
        }
        let pages_lacking = |sequence: &Sequence| {
            let rows = sequence.rows_needed_after(HEADROOM_TOKENS);
            sequence.table.pages_lacking(rows.min(self.config.pool_tokens()))
        };
        let promised: usize = self.running.values().map(pages_lacking).sum();
        let shared = self.pool.held_prefix(&candidate.tokens[..candidate.reusable_rows()]);
        promised + pages_lacking(candidate) - shared <= self.pool.available()
    }

    fn start(&mut self, id: SequenceId) {
        let Some(mut sequence) = self.waiting.remove(&id) else { return };
        let reusable = &sequence.tokens[..sequence.reusable_rows()];
        self.pool.share_full_pages(&mut sequence.table, reusable);
        sequence.note_cache_hit();
        self.running.insert(id, sequence);
    }

    /// Pre-empts the youngest sequences until `id` has pages for `rows` more tokens, or none that
    /// is younger is left. A victim keeps its tokens and any draw in flight, and recomputes
    /// whatever the cache no longer has when it starts again.
    pub(super) fn make_room(&mut self, id: SequenceId, rows: usize) {
        let Some(sequence) = self.running.get(&id) else { return };
        let lacking = sequence.table.pages_lacking(sequence.table.len() + rows);
        while self.pool.available() < lacking {
            // The step being built will write to its own sequences' pages, so those stay.
            let mut younger = self.running.range((Bound::Excluded(id), Bound::Unbounded));
            let victim = younger.rfind(|(_, other)| other.last_step != self.next_step);
            let Some((&victim, _)) = victim else { return };
            self.pre_empt(victim);
        }
    }

    /// Sends a sequence back to its place in the queue.
    pub(super) fn pre_empt(&mut self, id: SequenceId) {
        if let Some(sequence) = self.remove(id) {
            self.waiting.insert(id, sequence);
        }
    }
}
