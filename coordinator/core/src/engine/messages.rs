//! What the leader and a model's engine tell each other.
//!
//! Each direction keeps its order, and nothing is lost. The two run at once, though, so what the leader
//! knows of a scheduler may be out of date, and every command must be safe whatever the scheduler is doing.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use covey_proto::{
    Epoch, Failure, NodeId, PipelineId,
    admin::{Activity, Work},
    peer::{ExpertHits, PrefixCache},
};

use crate::scheduler::{Scheduler, SchedulerConfig};

/// An order of the leader about one pipeline's scheduler.
pub struct Command {
    /// The pipeline, whose model names the engine.
    pub pipeline: PipelineId,
    /// The epoch under which the pipeline runs after this command.
    pub epoch: Epoch,
    /// What to do.
    pub kind: CommandKind,
}

/// What a [`Command`] asks for.
pub enum CommandKind {
    /// Take requests for the pipeline, but issue no step until [`Run`](Self::Run).
    Start {
        /// The pipeline's scheduler, which belongs to the engine from now on.
        scheduler: Box<Scheduler>,
        /// The nodes of stage 0's ranks.
        first_nodes: Vec<NodeId>,
        /// The digest of the header that requests must have been tokenized with.
        header_digest: Bytes,
    },
    /// Issue steps.
    Run,
    /// Issue no more tokens, export the KV, and then send [`EventKind::Drained`].
    Drain {
        /// Comes back in the event, so that the leader can ignore that of a drain which it called off.
        round: u64,
    },
    /// Carry a drained scheduler and its requests over to a plan that takes over its KV.
    Migrate {
        /// The scheduler's settings under the new plan.
        config: Box<SchedulerConfig>,
        /// The nodes of the ranks of the new plan's stage 0.
        first_nodes: Vec<NodeId>,
        /// The nodes that have given up their stages, and serve the KV of those until it has moved.
        donors: Vec<NodeId>,
    },
    /// End every request with this failure, and drop the scheduler.
    Stop(Failure),
    /// Stop likewise, and send [`EventKind::HandedOver`] for the next leader.
    HandOver(Failure),
}

/// News for the leader about the scheduler that runs under an epoch.
#[derive(Debug)]
pub struct Event {
    /// The epoch of the scheduler's plan.
    pub epoch: Epoch,
    /// What has happened.
    pub kind: EventKind,
}

/// What an [`Event`] says.
#[derive(Debug)]
pub enum EventKind {
    /// The scheduler's figures. They come at each tick, and when a request starts, is queued or ends.
    Report(Box<SchedulerReport>),
    /// A gateway has been sent tokens. This comes at most once between two reports.
    Answered,
    /// A step failed or was lost. The scheduler issues no more, and its requests wait for a stop.
    Failed {
        /// What went wrong.
        failure: Failure,
        /// The node of the rank that stopped answering its group, if that is the cause.
        stalled_node: Option<NodeId>,
    },
    /// No step is in flight, and the stages have exported their KV.
    Drained {
        /// That of the command.
        round: u64,
    },
    /// The scheduler has stopped. This is its prefix cache, unless it was at work.
    HandedOver(Option<PrefixCache>),
}

/// What the leader knows of a scheduler.
#[derive(Clone, Debug)]
pub struct SchedulerReport {
    /// The requests and pages that it has.
    pub activity: Activity,
    /// What it has done under its plan.
    pub work: Work,
    /// Where each device has found the experts that it computed.
    pub hits: Vec<ExpertHits>,
    /// When it last made progress, if it has steps in flight.
    pub waiting_since: Option<Duration>,
    /// The tokens that its running sequences would compute again without their KV.
    pub running_tokens: usize,
    /// How many KV pages were ever written. A migration moves at most so many.
    pub written_pages: u32,
    /// Whether it has yet to import all of the KV that its plan takes over.
    pub is_importing: bool,
    /// The nodes that it still imports KV from.
    pub donors: Vec<NodeId>,
}

impl SchedulerReport {
    pub(crate) fn of(scheduler: &Scheduler) -> Self {
        Self {
            activity: scheduler.activity(),
            work: scheduler.work().clone(),
            hits: scheduler.hits().to_vec(),
            waiting_since: scheduler.waiting_since(),
            running_tokens: scheduler.running_tokens(),
            written_pages: scheduler.written_pages(),
            is_importing: scheduler.is_importing(),
            donors: scheduler.donors().to_vec(),
        }
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.activity.running + self.activity.queued > 0
    }
}

impl Event {
    /// Whether the leader must act on the event now. Any other can wait for the leader's next input,
    /// so no token wakes the leader's thread.
    pub fn is_urgent(&self) -> bool {
        !matches!(self.kind, EventKind::Report(_) | EventKind::Answered)
    }
}

/// The events that the leader has yet to take.
///
/// An event that is not urgent replaces the last of its kind and epoch, and an urgent one comes at most
/// once for each command. The queue therefore stays short however long the leader is held up.
#[derive(Debug, Default)]
pub struct EventQueue(VecDeque<Event>);

impl EventQueue {
    /// Adds an event.
    pub fn push(&mut self, event: Event) {
        let is_outdated = |queued: &&mut Event| {
            !event.is_urgent()
                && queued.epoch == event.epoch
                && std::mem::discriminant(&queued.kind) == std::mem::discriminant(&event.kind)
        };
        match self.0.iter_mut().find(is_outdated) {
            Some(outdated) => *outdated = event,
            None => self.0.push_back(event),
        }
    }

    /// Takes the oldest event.
    pub fn pop(&mut self) -> Option<Event> {
        self.0.pop_front()
    }
}
