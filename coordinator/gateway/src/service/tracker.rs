//! The sequences that this node has submitted and not yet seen end.
//!
//! There is no I/O and no clock here: `handle_*` takes what happened, and [`Flights::poll`] gives
//! what to do. Whatever a coordinator sends or fails to send, a sequence's owner gets `Accepted`,
//! each position once and in order, and then exactly one `Finished` or `Failed`.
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

use self::sequence::{Flight, Phase};
use crate::error::{ApiError, ErrorKind};

mod sequence;
#[cfg(test)]
mod tests;

/// How long a coordinator may take over a `Submit` or a `Cancel`. Neither waits for compute.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// How long an interrupted sequence waits for a coordinator, or for a plan. Then it fails.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// How long it waits while its model loads.
const LOADING_TIMEOUT: Duration = Duration::from_secs(600);

/// Runs that broke before they gave a token, in a row. A request that itself brings nodes down must end.
const MAX_FRUITLESS_RUNS: u32 = 5;

/// A node that is cut off from a live coordinator for this long is not merely between two.
const ISOLATION_TIMEOUT: Duration = Duration::from_millis(1500);

/// The pause after a coordinator has turned a sequence away.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// The `request` of a sequence's first `Submit`. Later ones count up in its low bits, so that
/// nothing said of an earlier one is taken for theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

impl SequenceId {
    const ATTEMPT_BITS: u64 = 0xFFFF;

    /// The sequence that a request is an attempt at.
    pub fn of(request: u64) -> Self {
        Self(request & !Self::ATTEMPT_BITS)
    }

    /// Random ids stay apart from those that this node used before a restart.
    pub fn new_request() -> u64 {
        Self::of(rand::random()).0
    }
}

/// One term of one coordinator, over one connection. When any part changes, the coordinator may
/// have forgotten a sequence or a message may have been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upstream {
    /// The coordinator.
    pub coordinator: NodeId,
    /// The term in which it took office.
    pub term: u64,
    /// The connection's serial; absent when the coordinator is this node.
    pub link: Option<u64>,
}

/// What a sequence's owner is told.
#[derive(Debug, PartialEq)]
pub enum Update {
    /// A scheduler has taken it.
    Accepted,
    /// The next tokens: the prompt's from its second on, if it is scored, and then the output's.
    Tokens(Vec<Token>),
    /// It is complete.
    Finished(Finished),
    /// It never will be.
    Failed(ApiError),
}

impl Update {
    /// Whether nothing follows it.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Failed(_))
    }
}

/// What the driver does next.
#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "an action is taken at once")]
pub enum Action {
    /// Send this to the coordinator.
    Send(NodeId, Body),
    /// Give this to the sequence's owner.
    Tell(SequenceId, Update),
}

/// One gateway's sequences.
#[derive(Debug, Default)]
pub struct Flights {
    /// Where every flight that is not waiting was submitted.
    upstream: Option<Upstream>,
    isolated_since: Option<Duration>,
    flights: BTreeMap<SequenceId, Flight>,
    actions: VecDeque<Action>,
    /// How many sequences have been submitted.
    arrivals: u64,
}

impl Flights {
    /// Takes the coordinator that can be reached now. A change interrupts every flight.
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

    /// Takes why this node has no coordinator, which is empty if it has one or cannot tell. A
    /// sequence that has begun waits on; any other is refused, so that its client can go elsewhere.
    pub fn handle_isolation(&mut self, why: &str, now: Duration) {
        self.isolated_since = (!why.is_empty()).then(|| self.isolated_since.unwrap_or(now));
        if self.isolated_since.is_none_or(|since| now < since + ISOLATION_TIMEOUT) {
            return;
        }
        for id in self.ids() {
            let cause = ApiError::no_coordinator(why);
            match self.flights.get_mut(&id).filter(|flight| flight.is_accepted()) {
                Some(Flight { outage: Some(outage), .. }) => outage.cause = cause,
                _ => self.end(id, Update::Failed(cause)),
            }
        }
    }

    /// Starts a sequence. With no coordinator, it waits for one.
    pub fn submit(&mut self, submit: Submit, now: Duration) {
        let id = SequenceId::of(submit.request);
        self.arrivals += 1;
        let mut flight = Flight::new(submit, self.arrivals, now);
        match self.upstream {
            Some(upstream) => {
                let body = flight.submit.clone().into();
                self.actions.push_back(Action::Send(upstream.coordinator, body));
            }
            None => flight.wait(ApiError::no_coordinator(""), now),
        }
        self.flights.insert(id, flight);
    }

    /// The owner has all the text that it wants, and waits only for the accounts in `Finished`.
    pub fn stop(&mut self, id: SequenceId, now: Duration) {
        match self.flights.get_mut(&id) {
            Some(flight @ Flight { phase: Phase::Queued { .. } | Phase::Running, .. }) => {
                flight.phase = Phase::Stopping { deadline: now + ANSWER_TIMEOUT };
                self.send_cancel(id);
            }
            _ => self.end(id, Update::Finished(Finished::default())),
        }
    }

    /// The owner has gone, and is told nothing more.
    pub fn abandon(&mut self, id: SequenceId) {
        self.send_cancel(id);
        self.flights.remove(&id);
    }

    /// The sequence is no longer being computed. If it cannot be resumed, `cause` is its error.
    pub fn interrupt(&mut self, id: SequenceId, cause: ApiError, now: Duration) {
        let Some(flight) = self.flights.get_mut(&id) else { return };
        flight.fruitless_runs += u32::from(matches!(flight.phase, Phase::Running));
        self.suspend(id, cause, now);
    }

    /// Ends every sequence with `error`.
    pub(crate) fn fail_all(&mut self, error: &ApiError) {
        for id in self.ids() {
            self.end(id, Update::Failed(error.clone()));
        }
    }

    fn suspend(&mut self, id: SequenceId, cause: ApiError, now: Duration) {
        let Some(flight) = self.flights.get(&id) else { return };
        let is_stopping = matches!(flight.phase, Phase::Stopping { .. });
        if is_stopping || flight.fruitless_runs > MAX_FRUITLESS_RUNS {
            return self.end(id, Update::Failed(cause));
        }
        self.send_cancel(id);
        if let Some(flight) = self.flights.get_mut(&id) {
            flight.wait(cause, now);
        }
    }

    /// Takes a coordinator's event.
    pub fn handle_generated(&mut self, from: NodeId, generated: Generated, now: Duration) {
        if self.upstream.is_none_or(|upstream| upstream.coordinator != from) {
            return;
        }
        let id = SequenceId::of(generated.request);
        let flight = self.flights.get_mut(&id).filter(|it| it.submit.request == generated.request);
        let Some(flight) = flight else { return };
        let update = match generated.event {
            _ if matches!(flight.phase, Phase::Waiting { .. }) => return,
            // A planned move is no fault of the request's, so its run does not count against it.
            Some(Event::Failed(failure)) if failure.kind() == FailureKind::Moving => {
                return self.suspend(id, failure.into(), now);
            }
            Some(Event::Failed(failure)) if flight.outlives(&failure) => {
                return self.interrupt(id, failure.into(), now);
            }
            Some(event) => flight.advance(event, now),
            None => Err(sequence::broken("it sent an event that this node does not know")),
        };
        match update {
            Ok(None) => {}
            Ok(Some(update)) => {
                if update.is_last() {
                    self.flights.remove(&id);
                }
                self.actions.push_back(Action::Tell(id, update));
            }
            Err(error) => self.end(id, Update::Failed(error)),
        }
    }

    /// Submits again the flights whose models can take them, and ends those that have waited too
    /// long. `state` is a model's, if the cluster has one of that name.
    pub fn handle_time(&mut self, now: Duration, state: impl Fn(&str) -> Option<ModelState>) {
        for id in self.ids() {
            let Some(flight) = self.flights.get_mut(&id) else { continue };
            match (flight.phase, &mut flight.outage) {
                (Phase::Submitted { deadline } | Phase::Stopping { deadline }, _)
                    if deadline <= now =>
                {
                    let message = "the coordinator did not answer; try again shortly";
                    self.end(id, Update::Failed(ApiError::new(ErrorKind::Unavailable, message)));
                }
                (Phase::Waiting { retry_at }, Some(outage)) => {
                    let state = state(&flight.submit.model);
                    if state == Some(ModelState::Loading) {
                        outage.hope_at = now;
                    }
                    // For a model that is gone or given up on, the coordinator's refusal is the best
                    // error. A sequence that was accepted asks for it once, and waits on.
                    let is_unavailable = state == Some(ModelState::Unavailable);
                    let is_due = retry_at <= now
                        && state != Some(ModelState::Loading)
                        && !(is_unavailable && outage.has_asked_why);
                    if outage.is_over(now) {
                        let cause = outage.cause.clone();
                        self.end(id, Update::Failed(cause));
                    } else if let Some(upstream) = self.upstream.filter(|_| is_due) {
                        outage.has_asked_why = is_unavailable;
                        let body = flight.resubmit(now).into();
                        self.actions.push_back(Action::Send(upstream.coordinator, body));
                    }
                }
                _ => {}
            }
        }
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Every sequence, in the order of arrival.
    fn ids(&self) -> Vec<SequenceId> {
        let mut ids: Vec<_> = self.flights.keys().copied().collect();
        ids.sort_by_cached_key(|id| self.flights[id].arrival);
        ids
    }

    /// Cancels a sequence, and gives its owner the last update.
    fn end(&mut self, id: SequenceId, update: Update) {
        self.send_cancel(id);
        if self.flights.remove(&id).is_some() {
            self.actions.push_back(Action::Tell(id, update));
        }
    }

    fn send_cancel(&mut self, id: SequenceId) {
        let flight = self.flights.get(&id).filter(|it| !matches!(it.phase, Phase::Waiting { .. }));
        if let Some((upstream, flight)) = self.upstream.zip(flight) {
            let cancel = Cancel { request: flight.submit.request };
            self.actions.push_back(Action::Send(upstream.coordinator, cancel.into()));
        }
    }
}
