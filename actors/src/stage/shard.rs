//! One device's loaded part of one plan: a stage, an expert worker, or both.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use covey_backend::{KvType, WeightLayout};
use covey_device::{ExpertShare, ModelRunner, ShardConfig};
use covey_proto::{Body, Failure, FailureKind, NodeId};

use super::{
    assignments::Assignment,
    message::{Transmit, Waiter},
    runner::StageRunner,
};
use crate::{
    budget::Budget,
    experts::{ExpertCounts, ExpertWorker},
    failures::runner_failure,
    kv::{self, BlockFetch, BlockQuery, ExportTable},
};

/// A model runner, with the state machines that feed it. It has no I/O and no clock.
///
/// Its driver gives it each message with [`handle_message`](Self::handle_message). After that, and
/// whenever the runner's waker has been called, the driver sends all that
/// [`poll_transmit`](Self::poll_transmit) gives and calls [`compute`](Self::compute), in turn, until
/// `compute` returns false. It then makes each fetch that [`poll_fetch`](Self::poll_fetch) gives, and
/// treats the outcome like a message, as it does the passing of [`next_deadline`](Self::next_deadline).
/// Every time is on one monotonic clock of the driver's.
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
            rank: self.rank.clone(),
            max_rows: self.max_step_rows,
            context: self.plan.context,
            mtp: self.plan.mtp,
            layout: if self.plan.is_wide_on(self.device) {
                WeightLayout::Wide
            } else {
                WeightLayout::Compact
            },
            experts: self.share().map(|(share, heat)| ExpertShare {
                experts: share.experts.clone(),
                cache_bytes: share.cache_bytes,
                heat: heat.into(),
            }),
        }
    }

    /// Copies the exported blocks that [`open_kv`](Self::open_kv) is about to drop from a runner's KV,
    /// if `budget` can pay for that. `exports` is the table of that KV.
    pub fn snapshot_exports(
        &self,
        runner: &dyn ModelRunner,
        exports: &mut ExportTable,
        budget: &Budget,
    ) {
        let is_last = self.stage.is_some_and(|stage| stage + 1 == self.plan.stages.len());
        // An MTP head counts as the layer after the last.
        let kept = self.layers.start..self.layers.end + usize::from(is_last && self.plan.mtp);
        exports.take_snapshot(runner, &self.rank, kept, budget);
    }

    /// Has a runner that has loaded this assignment's stage make its KV, and returns the table of that
    /// KV's exports. `previous` is the table of the KV that the runner still has, if it has any.
    ///
    /// # Errors
    ///
    /// Fails if the device refuses the memory, or if the plan counts on KV that the runner lacks.
    pub fn open_kv(
        &self,
        runner: &mut dyn ModelRunner,
        kv_type: KvType,
        previous: Option<ExportTable>,
    ) -> Result<ExportTable, Failure> {
        let layout = kv::wire::layout(&self.plan)?;
        let new_layers = runner.open_kv(kv_type, &layout).map_err(runner_failure)?;
        let must_keep_all = (self.kv_migration.as_ref())
            .is_some_and(|migration| migration.epoch.is_some() && !migration.has_imports);
        if must_keep_all && !new_layers.is_empty() {
            let message = "the KV of the last plan is no longer there";
            return Err(Failure::new(FailureKind::Unavailable, message));
        }
        Ok(ExportTable::new(layout, self.rank.clone(), new_layers, previous))
    }
}

impl LoadedShard {
    /// Takes a runner that has loaded an assignment. If that has a stage, `exports` is what
    /// [`Assignment::open_kv`] gave, the runner has made `passes` forward passes, and the stage adds its
    /// routers' choices to `counts`.
    pub fn new(
        mut runner: Box<dyn ModelRunner>,
        assignment: &Assignment,
        exports: Option<ExportTable>,
        passes: usize,
        counts: Arc<ExpertCounts>,
    ) -> Self {
        let stage = exports
            .map(|exports| StageRunner::new(assignment, &mut *runner, exports, passes, counts));
        let max_rows = assignment.max_step_rows;
        let worker = runner.experts().map(|experts| ExpertWorker::new(experts, max_rows));
        Self { node: assignment.device.node, runner, stage, worker, refusals: VecDeque::new() }
    }

    /// The runner, for fitting its memory between two steps.
    pub fn runner(&mut self) -> &mut dyn ModelRunner {
        &mut *self.runner
    }

    /// Drops the steps and calls in flight, and gives back the runner and the table of its KV's
    /// exports, for the next plan.
    pub fn into_parts(self) -> (Box<dyn ModelRunner>, Option<ExportTable>) {
        (self.runner, self.stage.map(|stage| stage.transfers.into_table()))
    }

    /// Gives the next request for blocks that a step's imports wait for.
    pub fn poll_fetch(&mut self) -> Option<BlockFetch> {
        self.stage.as_mut()?.transfers.poll_fetch()
    }

    /// Takes the outcome of the fetch with this id: a block for each of its keys, or a failure.
    pub fn handle_fetched(&mut self, id: u64, outcome: Result<Vec<Bytes>, Failure>) {
        if let Some(stage) = &mut self.stage {
            stage.transfers.handle_fetched(id, outcome, &mut *self.runner);
        }
    }

    /// Answers a query from the blocks that the stage has exported, if it can.
    pub fn read_exported(&self, query: &BlockQuery) -> Option<Vec<Bytes>> {
        self.stage.as_ref()?.transfers.read(query, &*self.runner)
    }

    /// Takes a step, a gather, an expert call or an expert reply that arrived at `now`.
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
            // A call or a part that could not be sent ends as if its receiver had refused it.
            Some(Transmit { body: reply @ (Body::ExpertReply(_) | Body::Gather(_)), .. }) => {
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

    /// Computes until [`poll_transmit`](Self::poll_transmit) is due, and then returns true. It returns
    /// false once all remaining work waits for a message or for the disk.
    pub fn compute(&mut self, now: Duration) -> bool {
        // Calls go first, since another device waits for each.
        if let Some((worker, experts)) = self.worker.as_mut().zip(self.runner.experts())
            && worker.compute(experts)
        {
            return true;
        }
        self.stage.as_mut().is_some_and(|stage| stage.compute(&mut *self.runner, now))
    }

    /// Whether a step waits for a part of a gather or for an expert worker's reply. Either is normally
    /// microseconds away, so the driver should poll for it and not sleep.
    pub fn is_reply_due(&self) -> bool {
        self.stage.as_ref().is_some_and(StageRunner::is_reply_due)
    }

    /// Spends a few microseconds on what a step will need after its gather, and says whether more of
    /// that is left.
    pub fn use_idle_time(&mut self) -> bool {
        let pass = self.stage.as_ref().and_then(StageRunner::gathering_pass);
        pass.is_some_and(|pass| self.runner.prefetch(pass))
    }

    /// The time at which [`handle_timeout`](Self::handle_timeout) is due, while this rank counts on others.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.stage.as_ref()?.next_deadline()
    }

    /// Looks for a rank that has stalled, if the deadline has passed. The driver must first hand over
    /// every message that has arrived, so that no peer is blamed for this thread's own delay.
    pub fn handle_timeout(&mut self, now: Duration) {
        if let Some(stage) = &mut self.stage {
            stage.handle_timeout(now);
        }
    }

    fn accept(&mut self, from: NodeId, body: Body, now: Duration) -> Result<(), Failure> {
        match (body, &mut self.stage, self.worker.as_mut().zip(self.runner.experts())) {
            (Body::Step(step), Some(stage), _) => {
                stage.handle_step(step, now);
                Ok(())
            }
            (Body::Gather(gather), Some(stage), _) => {
                stage.handle_gather(from, gather);
                Ok(())
            }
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
