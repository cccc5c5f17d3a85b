//! The order of the steps inside one rank of a stage. There is no I/O and no clock here.
//!
//! While one step waits for its experts or for a gather, the next one runs. It never enters a layer
//! before the step ahead of it has written that layer's KV, and steps leave in the order in which they came.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use covey_device::{ExpertRunner, ModelRunner, PassId};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{ExpertReply, Gather, Step},
};

use super::{
    assignments::Assignment,
    context::StageContext,
    in_flight::{InFlightStep, Turn},
    message::Transmit,
};
use crate::{
    experts::ExpertCounts,
    kv::{ExportTable, KvTransfers},
};

/// A scheduler keeps a few steps in flight. Beyond this many on one stage, a step fails.
const MAX_QUEUED_STEPS: usize = 256;

/// Takes one stage's steps through a [`ModelRunner`].
pub(super) struct StageRunner {
    context: StageContext,
    /// The exports and imports, which the step at the head of the queue does before it gets a pass.
    pub transfers: KvTransfers,
    /// The steps that wait for a pass, with their times of arrival.
    queued: VecDeque<(Step, Duration)>,
    /// The steps that have a pass, oldest first.
    in_flight: VecDeque<InFlightStep>,
    idle_passes: Vec<PassId>,
}

impl StageRunner {
    /// Makes the runner of an assignment's stage, whose model runner has this many passes.
    pub fn new(
        assignment: &Assignment,
        runner: &mut dyn ModelRunner,
        exports: ExportTable,
        passes: usize,
        counts: Arc<ExpertCounts>,
    ) -> Self {
        Self {
            context: StageContext::new(assignment, runner, counts),
            transfers: KvTransfers::new(exports),
            queued: VecDeque::new(),
            in_flight: VecDeque::new(),
            idle_passes: (0..passes).map(PassId).collect(),
        }
    }

    /// Queues a step that arrived at `now`, or else ends it on every rank.
    pub fn handle_step(&mut self, step: Step, now: Duration) {
        let admitted = if self.queued.len() < MAX_QUEUED_STEPS {
            self.context.group.admit(step.id)
        } else {
            Err(Failure::new(FailureKind::Overloaded, "a stage has too many steps"))
        };
        match admitted {
            Ok(()) => self.queued.push_back((step, now)),
            Err(failure) => {
                let abort = failure.into();
                self.context.group.abort(step.id, &abort);
                self.context.report_abort(step.id, abort);
            }
        }
    }

    /// Takes another rank's message.
    pub fn handle_gather(&mut self, from: NodeId, gather: Gather) {
        self.context.group.handle_gather(from, gather);
    }

    /// Takes a worker's reply that arrived at `now`. A reply that no step waits for is dropped.
    pub fn handle_reply(
        &mut self,
        experts: &mut dyn ExpertRunner,
        from: NodeId,
        reply: ExpertReply,
        now: Duration,
    ) {
        if let Some(step) = self.in_flight.iter_mut().find(|step| step.awaits(from, &reply)) {
            step.handle_reply(&mut self.context, experts, reply, now);
        }
    }

    /// Runs steps until [`poll_transmit`](Self::poll_transmit) is due, and says whether it is.
    pub fn compute(&mut self, runner: &mut dyn ModelRunner, now: Duration) -> bool {
        while !self.idle_passes.is_empty()
            && let Some((next, _)) = self.queued.front_mut()
            && self.transfers.prepare(next, runner, self.in_flight.is_empty())
            && let Some(pass) = self.idle_passes.pop()
            && let Some((step, arrived_at)) = self.queued.pop_front()
        {
            self.in_flight.push_back(InFlightStep::new(step, pass, arrived_at, now));
        }
        let mut turn = Turn { layer_limit: usize::MAX, is_oldest: true };
        for step in &mut self.in_flight {
            step.advance(&mut self.context, runner, turn, now);
            if (turn.is_oldest && step.has_ended())
                || step.has_unsent()
                || self.context.group.has_unsent()
            {
                return true;
            }
            let layer_limit = turn.layer_limit.min(step.frontier(runner));
            turn = Turn { layer_limit, is_oldest: false };
        }
        if self.in_flight.iter().any(InFlightStep::awaits_ranks) {
            self.context.group.note_waiting(now);
        }
        false
    }

    /// Gives the next expert call or message for another rank, or else the oldest step if it has ended.
    pub fn poll_transmit(&mut self, now: Duration) -> Option<Transmit> {
        if let Some(call) = self.in_flight.iter_mut().find_map(|step| step.poll_transmit(now)) {
            return Some(call);
        }
        loop {
            if let Some(transmit) = self.context.poll_transmit() {
                return Some(transmit);
            }
            let step = self.in_flight.pop_front_if(|step| step.has_ended())?;
            self.idle_passes.push(step.pass_id());
            step.depart(&mut self.context, now);
        }
    }

    /// Whether a step waits for a part of a gather, or for an expert worker.
    pub fn is_reply_due(&self) -> bool {
        self.in_flight.iter().any(InFlightStep::is_reply_due)
    }

    /// The pass of the oldest step that waits in a gather.
    pub fn gathering_pass(&self) -> Option<PassId> {
        self.in_flight.iter().find(|step| step.is_gathering()).map(InFlightStep::pass_id)
    }

    /// The time at which a wait for other ranks must be looked into.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.context.group.next_deadline()
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        let Some(stall) = self.context.group.handle_timeout(now) else { return };
        if self.in_flight.iter().any(InFlightStep::awaits_ranks) {
            self.context.group.fail(stall);
        } else if let Some(step) = self.context.group.last_ended_step() {
            // The first rank may have hung at the end of this step. If it did not, the engine has the
            // step's result already, and ignores this one.
            self.context.report_abort(step, stall);
        }
    }
}
