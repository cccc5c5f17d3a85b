//! One tracked sequence: what its subscriber has been told, and which events a coordinator may send
//! next.

use std::time::Duration;

use covey_proto::{
    Failure, FailureKind,
    peer::{Accepted, Finished, Submit, Tokens, finished::Reason, generated::Event},
};

use super::{ANSWER_TIMEOUT, LOADING_TIMEOUT, RECOVERY_TIMEOUT, RETRY_PAUSE, SequenceId, Update};
use crate::error::{ApiError, ErrorKind};

#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    /// The sequence has been sent, and the coordinator must answer by `deadline`.
    Submitted {
        deadline: Duration,
    },
    /// A scheduler has accepted the sequence, and has put it in no step yet.
    Queued {
        since: Duration,
    },
    Running,
    /// The sequence has been cancelled, and its `Finished` must come by `deadline`.
    Stopping {
        deadline: Duration,
    },
    /// No coordinator has the sequence.
    Waiting {
        retry_at: Duration,
    },
}

#[derive(Debug)]
pub(super) struct TrackedSequence {
    pub phase: Phase,
    /// The latest request, with all output so far.
    pub submit: Submit,
    /// The sequence's place in this gateway's order of arrival.
    pub arrival: u64,
    /// How many attempts in a row started and then broke without giving a token.
    pub failed_attempts: u32,
    /// The outage lasts from an interruption until the sequence runs again.
    pub outage: Option<Outage>,
    arrived_at: Duration,
    /// The first position that the subscriber has not been given.
    next_position: u64,
    /// The settings under which a scheduler last accepted the sequence.
    accepted: Option<Accepted>,
    /// The longest context that the sequence has been accepted under.
    promised_context: u32,
}

/// A period in which a sequence is not being computed.
#[derive(Debug)]
pub(super) struct Outage {
    pub cause: ApiError,
    /// When the model was last seen loading.
    pub last_loading_at: Duration,
    /// Whether the sequence was last submitted only to learn why its model is unavailable.
    pub has_asked_why: bool,
    began: Duration,
}

impl Outage {
    pub fn is_over(&self, now: Duration) -> bool {
        now >= (self.last_loading_at + RECOVERY_TIMEOUT).min(self.began + LOADING_TIMEOUT)
    }
}

impl TrackedSequence {
    pub fn new(submit: Submit, arrival: u64, now: Duration) -> Self {
        Self {
            phase: Phase::Submitted { deadline: now + ANSWER_TIMEOUT },
            next_position: first_position(&submit),
            submit,
            arrival,
            failed_attempts: 0,
            outage: None,
            arrived_at: now,
            accepted: None,
            promised_context: 0,
        }
    }

    pub fn is_accepted(&self) -> bool {
        self.accepted.is_some()
    }

    /// Whether the sequence is submitted again after this failure. A request that was never
    /// accepted gets its HTTP status at once, and its client decides.
    pub fn should_retry(&self, failure: &Failure) -> bool {
        self.is_accepted()
            && matches!(failure.kind(), FailureKind::Unavailable | FailureKind::Overloaded)
    }

    /// Makes the sequence wait to be submitted again. Time in a scheduler's queue does not count
    /// towards an outage.
    pub fn wait(&mut self, cause: ApiError, now: Duration) {
        let mut retry_at = now;
        match &mut self.outage {
            Some(outage) => {
                if let Phase::Queued { since } = self.phase {
                    outage.began += now.saturating_sub(since);
                    outage.last_loading_at += now.saturating_sub(since);
                }
                outage.cause = cause;
                retry_at += RETRY_PAUSE;
            }
            None => {
                self.outage =
                    Some(Outage { cause, last_loading_at: now, has_asked_why: false, began: now });
            }
        }
        self.phase = Phase::Waiting { retry_at };
    }

    /// Gives the `Submit` of the next attempt.
    pub fn resubmit(&mut self, now: Duration) -> Submit {
        let attempt = self.submit.request.wrapping_add(1) & SequenceId::ATTEMPT_BITS;
        self.submit.request = SequenceId::of(self.submit.request).0 | attempt;
        self.submit.age_us = now.saturating_sub(self.arrived_at).as_micros() as u64;
        self.submit.is_resumed = self.is_accepted();
        self.phase = Phase::Submitted { deadline: now + ANSWER_TIMEOUT };
        self.submit.clone()
    }

    /// Applies a coordinator's event. It gives the update for the subscriber, or the reason why the
    /// sequence must be cancelled.
    pub fn advance(&mut self, event: Event, now: Duration) -> Result<Option<Update>, ApiError> {
        match (event, self.phase) {
            (Event::Failed(failure), _) => Ok(Some(Update::Failed(failure.into()))),
            (Event::Accepted(accepted), Phase::Submitted { .. }) => self.accept(accepted, now),
            (_, Phase::Submitted { .. }) => {
                Err(protocol_error("it answered a request that it had not accepted"))
            }
            (Event::Finished(finished), Phase::Stopping { .. }) => {
                Ok(Some(Update::Finished(finished)))
            }
            (Event::Accepted(_), _) | (_, Phase::Stopping { .. }) => Ok(None),
            (Event::Started(_), _) => {
                self.start();
                Ok(None)
            }
            (Event::Tokens(tokens), _) => {
                self.start();
                self.take_new(tokens)
            }
            (Event::Finished(finished), _) => self.finish(finished).map(Some),
        }
    }

    /// An answer that has begun goes on only under the settings that began it.
    fn accept(&mut self, accepted: Accepted, now: Duration) -> Result<Option<Update>, ApiError> {
        let has_begun = self.next_position > first_position(&self.submit);
        let differs = |earlier: &Accepted| earlier.settings_digest != accepted.settings_digest;
        if has_begun && self.accepted.as_ref().is_some_and(differs) {
            return Err(reloaded("other weights or settings"));
        }
        self.phase = Phase::Queued { since: now };
        self.promised_context = self.promised_context.max(accepted.context);
        Ok(self.accepted.replace(accepted).is_none().then_some(Update::Accepted))
    }

    fn start(&mut self) {
        self.phase = Phase::Running;
        self.outage = None;
    }

    fn finish(&self, finished: Finished) -> Result<Update, ApiError> {
        let context = self.accepted.as_ref().map_or(0, |accepted| accepted.context);
        let is_cut = finished.reason() == Reason::Length
            && self.submit.output.len() < self.submit.max_tokens as usize
            && (context..self.promised_context).contains(&(self.next_position as u32));
        if finished.reason() == Reason::Cancelled {
            Err(protocol_error("it cancelled a request that is still wanted"))
        } else if self.next_position < self.submit.prompt.len() as u64 {
            Err(protocol_error("it finished before the prompt was scored"))
        } else if is_cut {
            Ok(Update::Failed(reloaded("a shorter context")))
        } else {
            Ok(Update::Finished(finished))
        }
    }

    fn take_new(&mut self, batch: Tokens) -> Result<Option<Update>, ApiError> {
        let Tokens { position, mut tokens } = batch;
        let start = u64::from(position);
        let prompt_len = self.submit.prompt.len() as u64;
        let end = start + tokens.len() as u64;
        if start > self.next_position {
            return Err(protocol_error("it skipped tokens"));
        }
        if end > prompt_len + u64::from(self.submit.max_tokens) {
            return Err(protocol_error("it sent more tokens than were asked for"));
        }
        if end <= self.next_position {
            return Ok(None);
        }
        tokens.drain(..(self.next_position - start) as usize);
        let scored = prompt_len.saturating_sub(self.next_position) as usize;
        self.submit.output.extend(tokens.iter().skip(scored).map(|token| token.id));
        self.next_position = end;
        self.failed_attempts = 0;
        Ok(Some(Update::Tokens(tokens)))
    }
}

/// The position of the first token that the subscriber is given.
fn first_position(submit: &Submit) -> u64 {
    if submit.score_prompt { 1 } else { submit.prompt.len() as u64 }
}

pub(super) fn protocol_error(rule: &str) -> ApiError {
    ApiError::new(ErrorKind::Internal, format_args!("the coordinator broke the protocol: {rule}"))
}

fn reloaded(change: &str) -> ApiError {
    let message = format_args!(
        "the model was loaded again with {change} while it answered; send the request again"
    );
    ApiError::new(ErrorKind::Unavailable, message)
}
