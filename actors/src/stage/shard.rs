//! One device's loaded part of one plan: a stage, an expert worker, or both.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use covey_device::{ExpertShare, ModelRunner, ShardConfig};
use covey_proto::{Body, Failure, FailureKind, NodeId};

use super::{
    message::{Transmit, Waiter},
    orders::Assignment,
    runner::StageRunner,
};
use crate::experts::{ExpertCounts, ExpertWorker};

/// A model runner, with the state machines that feed it. It has no I/O and no clock.
///
/// Its driver gives it each message with [`handle_message`](Self::handle_message). After that, and
/// whenever the runner's waker has been called, the driver sends all that
/// [`poll_transmit`](Self::poll_transmit) gives and calls [`compute`](Self::compute), in turn, until
/// `compute` returns false. Every time is on one monotonic clock of the driver's.
pub struct LoadedShard {
    node: NodeId,
    runner: Box<dyn ModelRunner>,
    stage: Option<StageRunner>,
    worker: Option<ExpertWorker>,
    /// The refusals that have yet to be sent. The driver takes them after each input.
    refusals: VecDeque<Transmit>,
}

impl Assignment {
    /// What the shard's model runner must load.
    pub fn shard_config(&self) -> ShardConfig {
        ShardConfig {
            layers: self.layers.clone(),
            max_rows: self.max_step_rows,
            context: self.plan.context,
            mtp: self.plan.mtp,
            experts: self.share().map(|(share, heat)| ExpertShare {
                experts: share.experts.clone(),
                cache_bytes: share.cache_bytes,
                heat: heat.into(),
            }),
        }
    }
}

impl LoadedShard {
    /// Takes a runner that has loaded an assignment. If that has a stage, the runner has also opened
    /// its KV and made `passes` forward passes, and the stage adds its routers' choices to `counts`.
    pub fn new(
        mut runner: Box<dyn ModelRunner>,
        assignment: &Assignment,
        passes: usize,
        counts: Arc<ExpertCounts>,
    ) -> Self {
        let has_stage = assignment.stage.is_some();
        let stage = has_stage.then(|| StageRunner::new(assignment, &mut *runner, passes, counts));
        let max_rows = assignment.max_step_rows;
        let worker = runner.experts().map(|experts| ExpertWorker::new(experts, max_rows));
        Self { node: assignment.device.node, runner, stage, worker, refusals: VecDeque::new() }
    }

    /// The runner, for reading its KV and fitting its memory between two steps.
    pub fn runner(&mut self) -> &mut dyn ModelRunner {
        &mut *self.runner
    }

    /// Drops the steps and calls in flight, and gives the runner back for the next plan.
    pub fn into_runner(self) -> Box<dyn ModelRunner> {
        self.runner
    }

    /// Takes a step, an expert call or an expert reply that arrived at `now`.
    pub fn handle_message(&mut self, from: NodeId, body: Body, now: Duration) {
        let waiter = Waiter::of(from, &body);
        if let Err(failure) = self.accept(from, body, now) {
            self.refusals.extend(waiter.refusal(failure));
        }
    }

    /// Takes the news that a message could not be sent to `to`. `waiter` is that message's.
    pub fn handle_send_failure(
        &mut self,
        to: NodeId,
        waiter: Waiter,
        failure: Failure,
        now: Duration,
    ) {
        match waiter.refusal(failure) {
            // A call that could not be sent ends as if its worker had refused it.
            Some(Transmit { body: reply @ Body::ExpertReply(_), .. }) => {
                self.handle_message(to, reply, now);
            }
            refusal => self.refusals.extend(refusal),
        }
    }

    /// Gives the next message to send, and its waiter. `now` is the time of sending.
    pub fn poll_transmit(&mut self, now: Duration) -> Option<(Transmit, Waiter)> {
        let transmit = self.next_transmit(now)?;
        let waiter = Waiter::of(self.node, &transmit.body);
        Some((transmit, waiter))
    }

    /// Computes until there is a message to send, and then returns true. It returns false once all
    /// remaining work waits for a message or for the disk.
    pub fn compute(&mut self, now: Duration) -> bool {
        // Calls go first, since another device waits for each.
        if let Some((worker, experts)) = self.worker.as_mut().zip(self.runner.experts())
            && worker.compute(experts)
        {
            return true;
        }
        self.stage.as_mut().is_some_and(|stage| stage.compute(&mut *self.runner, now))
    }

    fn accept(&mut self, from: NodeId, body: Body, now: Duration) -> Result<(), Failure> {
        match (body, &mut self.stage, self.worker.as_mut().zip(self.runner.experts())) {
            (Body::Step(step), Some(stage), _) => stage.handle_step(step, now),
            (Body::ExpertCall(call), _, Some((worker, experts))) => {
                worker.handle_call(experts, from, call, now)
            }
            (Body::ExpertReply(reply), Some(stage), Some((_, experts))) => {
                stage.handle_reply(experts, from, reply, now);
                Ok(())
            }
            _ => {
                Err(Failure::new(FailureKind::Internal, "a node was sent work that its plan lacks"))
            }
        }
    }

    fn next_transmit(&mut self, now: Duration) -> Option<Transmit> {
        if let Some(refusal) = self.refusals.pop_front() {
            return Some(refusal);
        }
        if let Some((to, reply)) = self.worker.as_mut().and_then(|worker| worker.poll_reply(now)) {
            return Some(Transmit { to, body: reply.into() });
        }
        self.stage.as_mut()?.poll_transmit(now)
    }
}
