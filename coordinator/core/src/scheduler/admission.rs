//! Admits waiting sequences, and pre-empts running ones when pages run out.
//!
//! Age decides. Sequences start in the order of arrival, and one is only ever pre-empted for an
//! older one. The oldest therefore keeps its pages, and it either finishes or outgrows the
//! whole pool and fails: there is no livelock.

use std::{ops::Bound, time::Duration};

use covey_proto::{Failure, FailureKind, peer::Submit};

use super::{
    config::SchedulerConfig,
    constraint::ConstraintState,
    queues::Queues,
    sequence::{Sequence, SequenceId},
};

/// A request beyond either of these bounds on the queue is refused as overloaded.
pub(super) const MAX_QUEUED_REQUESTS: usize = 1024;
const MAX_QUEUED_TOKENS: usize = 8 << 20;

/// A sequence starts only if it and all that run have pages for this many more tokens. Without the
/// margin, a pre-empted sequence would start again just in time to be pre-empted.
const HEADROOM_TOKENS: usize = 32;

/// A request's sequences after its first count as arriving this much later, and may not take the
/// queue's last places. A request with many choices then keeps nobody else waiting.
const EXTRA_DELAY: Duration = Duration::from_secs(60);
const MAX_QUEUED_EXTRAS: usize = MAX_QUEUED_REQUESTS - 128;

/// The id of a new sequence, which is also its place in the queue.
pub(super) fn sequence_id(serial: u64, submit: &Submit, now: Duration) -> SequenceId {
    let delay = if submit.is_extra { EXTRA_DELAY } else { Duration::ZERO };
    SequenceId::new(serial, submit.age_us, now + delay)
}

/// Refuses a request for which the queue has no room.
pub(super) fn check_queue(queues: &Queues, submit: &Submit) -> Result<(), Failure> {
    let requests = queues.waiting.len();
    let tokens: usize = queues.waiting.values().map(|sequence| sequence.tokens.len()).sum();
    let max_requests = if submit.is_extra { MAX_QUEUED_EXTRAS } else { MAX_QUEUED_REQUESTS };
    let has_room = requests < max_requests
        && tokens + submit.prompt.len() + submit.output.len() <= MAX_QUEUED_TOKENS;
    if has_room || requests == 0 {
        return Ok(());
    }
    Err(Failure::new(
        FailureKind::Overloaded,
        format!("the queue is full ({requests} requests, {tokens} tokens); try again later"),
    ))
}

/// Starts waiting sequences, oldest first, until one does not fit.
///
/// A sequence whose constraint is still compiling holds up no other. If younger ones have overtaken a
/// sequence, then or on its way here after a failover, it pre-empts them.
pub(super) fn admit(queues: &mut Queues, config: &SchedulerConfig) {
    let is_ready =
        |sequence: &Sequence| !matches!(sequence.generation.constraint, ConstraintState::Compiling);
    while let Some((&id, next)) = queues.waiting.iter().find(|(_, sequence)| is_ready(sequence)) {
        if has_room_for(next, queues, config) {
            queues.start(id);
        } else if let Some(&youngest) = queues.running.keys().next_back()
            && youngest > id
        {
            queues.preempt(youngest);
        } else {
            return;
        }
    }
}

fn has_room_for(candidate: &Sequence, queues: &Queues, config: &SchedulerConfig) -> bool {
    if queues.running.len() >= config.parallel as usize {
        return false;
    }
    let pages_lacking = |sequence: &Sequence| {
        let rows = sequence.rows_needed_after(HEADROOM_TOKENS);
        sequence.kv.pages_lacking(rows.min(config.pool_tokens()))
    };
    let promised: usize = queues.running.values().map(pages_lacking).sum();
    let shared = queues.cache.held_prefix(&candidate.tokens[..candidate.reusable_rows()]);
    promised + pages_lacking(candidate) - shared <= queues.cache.available_pages()
}

/// Pre-empts the youngest sequences until there are pages for `rows` more tokens of the sequence
/// `id`, or none that is younger is left. Sequences that are already in the step `building` stay,
/// because that step will write to their pages.
pub(super) fn make_room(queues: &mut Queues, id: SequenceId, rows: usize, building: u64) {
    let Some(sequence) = queues.running.get(&id) else { return };
    let lacking = sequence.kv.pages_lacking(sequence.kv.len() + rows);
    while queues.cache.available_pages() < lacking {
        let mut younger = queues.running.range((Bound::Excluded(id), Bound::Unbounded));
        let victim = younger.rfind(|(_, other)| other.last_step != building);
        let Some((&victim, _)) = victim else { return };
        queues.preempt(victim);
    }
}
