//! Who waits, who runs, and who gives way when pages run out.
//!
//! Age decides. Sequences start in the order of arrival, and one is only ever pre-empted for an
//! older one. The oldest therefore keeps its pages, and since the pool holds a whole context it
//! always finishes: there is no livelock.

use std::collections::btree_map::Entry;

use covey_proto::{Failure, FailureKind, peer::Submit};

use super::{
    Scheduler,
    guidance::Guidance,
    sequence::{Sequence, SequenceId},
};

/// The queue's bounds. A request beyond either is refused as overloaded.
pub(super) const MAX_QUEUED_REQUESTS: usize = 1024;
const MAX_QUEUED_TOKENS: usize = 8 << 20;

/// A sequence starts only if it and all that run have pages for this many more tokens. Without the
/// margin, a pre-empted sequence would start again just in time to be pre-empted.
const HEADROOM_TOKENS: usize = 32;

impl Scheduler {
    pub(super) fn check_queue(&self, submit: &Submit) -> Result<(), Failure> {
        let requests = self.waiting.len();
        let tokens: usize = self.waiting.values().map(|sequence| sequence.tokens.len()).sum();
        let has_room = requests < MAX_QUEUED_REQUESTS
            && tokens + submit.prompt.len() + submit.output.len() <= MAX_QUEUED_TOKENS;
        if has_room || requests == 0 {
            return Ok(());
        }
        Err(Failure::new(
            FailureKind::Overloaded,
            format!("the queue is full ({requests} requests, {tokens} tokens); try again later"),
        ))
    }

    /// Starts waiting sequences, oldest first, until one does not fit. One that awaits its guide
    /// holds up no other.
    pub(super) fn admit(&mut self) {
        while self.running.len() < self.config.parallel as usize
            && let Some((&id, _)) =
                self.waiting.iter().find(|(_, it)| !matches!(it.guidance, Guidance::Awaited))
            && let Entry::Occupied(next) = self.waiting.entry(id)
        {
            let promised: usize = self.running.values().map(pages_lacking).sum();
            let candidate = next.get();
            let shared = self.pool.held_prefix(&candidate.tokens[..candidate.reusable_rows()]);
            if promised + pages_lacking(candidate) - shared > self.pool.available() {
                return;
            }
            let (id, mut sequence) = next.remove_entry();
            let reusable = &sequence.tokens[..sequence.reusable_rows()];
            self.pool.share_full_pages(&mut sequence.table, reusable);
            sequence.note_cache_hit();
            self.running.insert(id, sequence);
        }
    }

    /// Pre-empts the youngest sequences until `id` has pages for `rows` more tokens, or none that
    /// is younger is left. A victim keeps its tokens and any draw in flight, and recomputes
    /// whatever the cache no longer has when it starts again.
    pub(super) fn make_room(&mut self, id: SequenceId, rows: usize) {
        let Some(sequence) = self.running.get(&id) else { return };
        let lacking = sequence.table.pages_lacking(sequence.table.len() + rows);
        while self.pool.available() < lacking {
            // The step being built will write to its own sequences' pages, so those stay.
            let mut younger = self.running.range(SequenceId(id.0 + 1)..);
            let victim = younger.rfind(|(_, other)| other.last_step != self.next_step);
            let Some((&victim, _)) = victim else { return };
            if let Some(sequence) = self.remove(victim) {
                self.waiting.insert(victim, sequence);
            }
        }
    }
}

fn pages_lacking(sequence: &Sequence) -> usize {
    sequence.table.pages_lacking(sequence.rows_needed_after(HEADROOM_TOKENS))
}
