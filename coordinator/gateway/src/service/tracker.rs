//! The sequences that this node has submitted and not yet seen end.
//!
//! There is no I/O and no clock here: `handle_*` takes what happened, and [`SequenceTracker::poll`]
//! gives what to do. Whatever a coordinator sends or fails to send, a sequence's subscriber gets
//! `Accepted`, each position once and in order, and then exactly one `Finished` or `Failed`.
//!
//! A sequence outlives its pipeline and its coordinator: it waits until the model is ready again,
//! and is then submitted anew with its output so far and its age. A new one waits through an
//! election or a move of its model in the same way.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use covey_proto::{
    Body, FailureKind, NodeId,
    peer::{Cancel, Finished, Generated, ModelState, Submit, Token, generated::Event},
};

use self::sequence::{Phase, TrackedSequence};
use crate::error::{ApiError, ErrorKind};

mod sequence;
#[cfg(test)]
mod tests;

/// How long a coordinator may take over a `Submit` or a `Cancel`. Neither waits for compute.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// How long an interrupted sequence waits for a coordinator, or for a plan. Then it fails.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// How long an interrupted sequence waits while its model loads.
const LOADING_TIMEOUT: Duration = Duration::from_secs(600);

/// How many attempts in a row may start and then break without giving a token. A request that
/// itself brings nodes down must end.
const MAX_FAILED_ATTEMPTS: u32 = 5;

/// A node that is cut off from a live coordinator for this long is not merely between two.
const ISOLATION_TIMEOUT: Duration = Duration::from_millis(1500);

/// The pause before a sequence that a coordinator has rejected is submitted again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A sequence's id, which is the `request` of its first `Submit`. Later attempts count up in the
/// low bits, so that an event of an earlier attempt is never taken for theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

impl SequenceId {
    const ATTEMPT_BITS: u64 = 0xFFFF;

    /// The sequence that a request is an attempt at.
    pub fn of(request: u64) -> Self {
        Self(request & !Self::ATTEMPT_BITS)
    }

    /// Makes the `request` of a new sequence. It is random, to differ from those that this node
    /// used before a restart.
    pub fn new_request() -> u64 {
        Self::of(rand::random()).0
    }
}

/// One term of one coordinator, over one connection. When any part changes, the coordinator may
/// have forgotten a sequence or a message may have been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upstream {
    /// The coordinator's node.
    pub coordinator: NodeId,
    /// The term in which it was elected.
    pub term: u64,
    /// The connection's serial number. It is absent when the coordinator is this node.
    pub link: Option<u64>,
}

/// What a sequence's subscriber is told.
#[derive(Debug, PartialEq)]
pub enum Update {
    /// A scheduler has accepted the sequence.
    Accepted,
    /// The next tokens have come. If the prompt is scored, its tokens from the second on come
    /// before the output's.
    Tokens(Vec<Token>),
    /// The sequence is complete.
    Finished(Finished),
    /// The sequence has failed, and is not retried.
    Failed(ApiError),
}

impl Update {
    /// Whether this is the sequence's last update.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Failed(_))
    }
}

/// What the driver does next.
#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "an action is taken at once")]
pub enum Action {
    /// Send this message to the coordinator.
    Send(NodeId, Body),
    /// Give this update to the sequence's subscriber.
    Notify(SequenceId, Update),
}

/// Decides when each of a gateway's sequences is submitted, resubmitted and failed.
#[derive(Debug, Default)]
pub struct SequenceTracker {
    /// The coordinator that holds every sequence that is not waiting.
    upstream: Option<Upstream>,
    isolated_since: Option<Duration>,
    sequences: BTreeMap<SequenceId, TrackedSequence>,
    actions: VecDeque<Action>,
    /// How many sequences have been submitted.
    arrivals: u64,
}

impl SequenceTracker {
    /// Takes the coordinator that can be reached now. A change interrupts every sequence.
    pub fn handle_upstream(&mut self, upstream: Option<Upstream>, now: Duration) {
        if upstream == self.upstream {
            return;
        }
        let message = "the cluster's coordinator was lost while the request ran; send it again";
        for id in self.ids() {
            self.interrupt(id, ApiError::new(ErrorKind::Unavailable, message), now);
        }
        self.upstream = upstream;
    }

    /// Takes the reason why this node has no coordinator, which is empty if it has one or cannot
    /// tell. A sequence that was accepted goes on waiting. Any other fails, so that its client can
    /// try another node.
    pub fn handle_isolation(&mut self, why: &str, now: Duration) {
        self.isolated_since = (!why.is_empty()).then(|| self.isolated_since.unwrap_or(now));
        if self.isolated_since.is_none_or(|since| now < since + ISOLATION_TIMEOUT) {
            return;
        }
        for id in self.ids() {
            let cause = ApiError::no_coordinator(why);
            match self.sequences.get_mut(&id).filter(|sequence| sequence.is_accepted()) {
                Some(TrackedSequence { outage: Some(outage), .. }) => outage.cause = cause,
                _ => self.end(id, Update::Failed(cause)),
            }
        }
    }

    /// Starts a sequence. With no coordinator, it waits for one.
    pub fn submit(&mut self, submit: Submit, now: Duration) {
        let id = SequenceId::of(submit.request);
        self.arrivals += 1;
        let mut sequence = TrackedSequence::new(submit, self.arrivals, now);
        match self.upstream {
            Some(upstream) => {
                let body = sequence.submit.clone().into();
                self.actions.push_back(Action::Send(upstream.coordinator, body));
            }
            None => sequence.wait(ApiError::no_coordinator(""), now),
        }
        self.sequences.insert(id, sequence);
    }

    /// Ends a sequence whose subscriber has all the text that it wants, and waits only for the
    /// counts in `Finished`.
    pub fn stop(&mut self, id: SequenceId, now: Duration) {
        match self.sequences.get_mut(&id) {
            Some(
                sequence @ TrackedSequence { phase: Phase::Queued { .. } | Phase::Running, .. },
            ) => {
                sequence.phase = Phase::Stopping { deadline: now + ANSWER_TIMEOUT };
                self.send_cancel(id);
            }
            _ => self.end(id, Update::Finished(Finished::default())),
        }
    }

    /// Cancels a sequence whose subscriber has gone, and is told nothing more.
    pub fn abandon(&mut self, id: SequenceId) {
        self.send_cancel(id);
        self.sequences.remove(&id);
    }

    /// Notes that a sequence is no longer being computed. If it cannot be resumed, `cause` is its
    /// error.
    pub fn interrupt(&mut self, id: SequenceId, cause: ApiError, now: Duration) {
        let Some(sequence) = self.sequences.get_mut(&id) else { return };
        sequence.failed_attempts += u32::from(matches!(sequence.phase, Phase::Running));
        self.suspend(id, cause, now);
    }

    /// Ends every sequence with `error`.
    pub(crate) fn fail_all(&mut self, error: &ApiError) {
        for id in self.ids() {
            self.end(id, Update::Failed(error.clone()));
        }
    }

    fn suspend(&mut self, id: SequenceId, cause: ApiError, now: Duration) {
        let Some(sequence) = self.sequences.get(&id) else { return };
        let is_stopping = matches!(sequence.phase, Phase::Stopping { .. });
        if is_stopping || sequence.failed_attempts > MAX_FAILED_ATTEMPTS {
            return self.end(id, Update::Failed(cause));
        }
        self.send_cancel(id);
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.wait(cause, now);
        }
    }

    /// Takes a coordinator's event.
    pub fn handle_generated(&mut self, from: NodeId, generated: Generated, now: Duration) {
        if self.upstream.is_none_or(|upstream| upstream.coordinator != from) {
            return;
        }
        let id = SequenceId::of(generated.request);
        let sequence = self
            .sequences
            .get_mut(&id)
            .filter(|sequence| sequence.submit.request == generated.request);
        let Some(sequence) = sequence else { return };
        let update = match generated.event {
            _ if matches!(sequence.phase, Phase::Waiting { .. }) => return,
            // A planned move is not the request's fault, so it does not count as a failed attempt.
            Some(Event::Failed(failure)) if failure.kind() == FailureKind::Moving => {
                return self.suspend(id, failure.into(), now);
            }
            Some(Event::Failed(failure)) if sequence.should_retry(&failure) => {
                return self.interrupt(id, failure.into(), now);
            }
            Some(event) => sequence.advance(event, now),
            None => Err(sequence::protocol_error("it sent an event that this node does not know")),
        };
        match update {
            Ok(None) => {}
            Ok(Some(update)) => {
                if update.is_last() {
                    self.sequences.remove(&id);
                }
                self.actions.push_back(Action::Notify(id, update));
            }
            Err(error) => self.end(id, Update::Failed(error)),
        }
    }

    /// Resubmits the sequences whose models can take them, and fails those that have waited too
    /// long. `state` gives a model's state, if the cluster has a model of that name.
    pub fn handle_time(&mut self, now: Duration, state: impl Fn(&str) -> Option<ModelState>) {
        for id in self.ids() {
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            match (sequence.phase, &mut sequence.outage) {
                (Phase::Submitted { deadline } | Phase::Stopping { deadline }, _)
                    if deadline <= now =>
                {
                    let message = "the coordinator did not answer; try again shortly";
                    self.end(id, Update::Failed(ApiError::new(ErrorKind::Unavailable, message)));
                }
                (Phase::Waiting { retry_at }, Some(outage)) => {
                    let state = state(&sequence.submit.model);
                    if state == Some(ModelState::Loading) {
                        outage.last_loading_at = now;
                    }
                    // For a model that is gone or unavailable, the coordinator's rejection is the
                    // best error. A sequence that was accepted asks for it once, and goes on
                    // waiting.
                    let is_unavailable = state == Some(ModelState::Unavailable);
                    let is_due = retry_at <= now
                        && state != Some(ModelState::Loading)
                        && !(is_unavailable && outage.has_asked_why);
                    if outage.is_over(now) {
                        let cause = outage.cause.clone();
                        self.end(id, Update::Failed(cause));
                    } else if is_due && let Some(upstream) = self.upstream {
                        outage.has_asked_why = is_unavailable;
                        let body = sequence.resubmit(now).into();
                        self.actions.push_back(Action::Send(upstream.coordinator, body));
                    }
                }
                _ => {}
            }
        }
    }

    /// Gives the next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Lists every sequence, in the order of arrival.
    fn ids(&self) -> Vec<SequenceId> {
        let mut ids: Vec<_> = self.sequences.keys().copied().collect();
        ids.sort_by_cached_key(|id| self.sequences[id].arrival);
        ids
    }

    /// Cancels a sequence, and gives its subscriber the last update.
    fn end(&mut self, id: SequenceId, update: Update) {
        self.send_cancel(id);
        if self.sequences.remove(&id).is_some() {
            self.actions.push_back(Action::Notify(id, update));
        }
    }

    fn send_cancel(&mut self, id: SequenceId) {
        let sequence = self
            .sequences
            .get(&id)
            .filter(|sequence| !matches!(sequence.phase, Phase::Waiting { .. }));
        if let Some((upstream, sequence)) = self.upstream.zip(sequence) {
            let cancel = Cancel { request: sequence.submit.request };
            self.actions.push_back(Action::Send(upstream.coordinator, cancel.into()));
        }
    }
}
