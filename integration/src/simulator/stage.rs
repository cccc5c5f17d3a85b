//! One node's stage worker: the real epoch check, stage runner, expert dispatch and expert worker,
//! over the toy model. Only the loader is a stand-in.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use covey_actors::{
    Assignment, BlockFetch, BlockQuery, Budget, Change, ExpertCounts, ExportTable, HeldAssignments,
    LoadedShard, ShardKey, Transmit, Waiter,
};
use covey_backend::KvType;
use covey_device::ModelRunner;
use covey_proto::{
    Body, Epoch, Failure, FailureKind, NodeId, PipelineId,
    peer::{Assign, StageReport, stage_report},
};

use super::{
    model::{EXPERTS, NoWeights},
    runner::{Disk, ToyRunner},
};

/// Sends a message, or says why there is no way to its receiver.
pub type Outlet<'a> = dyn FnMut(Transmit) -> Result<(), Failure> + 'a;

/// One node's stage worker. The node has one device, which holds one shard of each pipeline.
pub struct Stage {
    me: NodeId,
    pub(super) orders: HeldAssignments,
    pub(super) disk: Arc<Disk>,
    /// Its compute thread does nothing before this time.
    pub(super) hung_until: Duration,
    /// The messages that wait for that thread, with their senders.
    backlog: Vec<(NodeId, Body)>,
    loading: BTreeMap<PipelineId, Load>,
    ready: BTreeMap<ShardKey, (PipelineId, LoadedShard)>,
    /// The latest epoch that has changed each pipeline. It is kept apart from `orders`, to check that.
    applied: BTreeMap<PipelineId, Option<Epoch>>,
}

/// A shard that has been assigned, and takes no messages yet.
pub struct Load {
    assignment: Assignment,
    runner: Box<dyn ModelRunner>,
    /// The exports of the KV that the runner has kept from the plan before.
    exports: Option<ExportTable>,
}

impl Stage {
    pub(super) fn new(me: NodeId) -> Self {
        Self {
            me,
            orders: HeldAssignments::new(me),
            disk: Arc::default(),
            hung_until: Duration::ZERO,
            backlog: Vec::new(),
            loading: BTreeMap::new(),
            ready: BTreeMap::new(),
            applied: BTreeMap::new(),
        }
    }

    /// What the node reports of the pipelines that it holds.
    pub fn reports(&self) -> Vec<StageReport> {
        self.orders.reports()
    }

    /// Takes an `Assign`, and says whether it has begun a load.
    pub(super) fn assign(&mut self, assign: Assign) -> Result<bool> {
        let pipeline = assign.pipeline.clone().unwrap_or_default();
        let epoch = assign.epoch;
        let change = self.orders.handle_assign(assign);
        if change == Change::Nothing {
            return Ok(false);
        }
        let last = self.applied.insert(pipeline.clone(), epoch).flatten();
        ensure!(last < epoch, "node {} applied the stale epoch {epoch:?} after {last:?}", self.me);
        self.loading.remove(&pipeline);
        let old = self.ready.extract_if(.., |_, (owner, _)| *owner == pipeline).next();
        let Change::Hold(shards) = change else { return Ok(false) };
        let [assignment] = shards.try_into().ok().context("a device was given several shards")?;

        let inherited = assignment.kv_migration.as_ref().and_then(|migration| migration.epoch);
        let (mut runner, exports) = match old {
            Some((key, (_, shard))) if Some(key.epoch) == inherited => shard.into_parts(),
            _ => (Box::new(ToyRunner::new(Arc::clone(&self.disk))) as Box<dyn ModelRunner>, None),
        };
        let mut progress = |_, _| std::ops::ControlFlow::Continue(());
        runner.load(Arc::new(NoWeights::default()), &assignment.shard_config(), &mut progress)?;
        self.loading.insert(pipeline, Load { assignment, runner, exports });
        Ok(true)
    }

    /// Takes a pipeline's load out, unless a later assignment has replaced it.
    pub(super) fn take_load(&mut self, pipeline: &PipelineId, epoch: Epoch) -> Option<Load> {
        self.loading.get(pipeline).filter(|load| load.assignment.epoch == epoch)?;
        self.loading.remove(pipeline)
    }

    /// Ends a load, and reports how it went.
    pub(super) fn finish_load(
        &mut self,
        pipeline: &PipelineId,
        Load { assignment, mut runner, mut exports }: Load,
        failure: Option<Failure>,
    ) -> Result<()> {
        if let Some(exports) = &mut exports {
            assignment.snapshot_exports(&*runner, exports, &Budget::new(u64::MAX));
        }
        let opened = match (failure, assignment.stage) {
            (Some(failure), _) => Err(failure),
            (None, Some(_)) => assignment.open_kv(&mut *runner, KvType::F16, exports).map(Some),
            (None, None) => Ok(None),
        };
        let state = match opened {
            Err(failure) => stage_report::State::Failed(failure),
            Ok(exports) => {
                let passes = runner.warm_up(assignment.concurrent_steps)?;
                let counts = Arc::new(ExpertCounts::new(EXPERTS));
                let shard = LoadedShard::new(runner, &assignment, exports, passes, counts);
                self.ready.insert(assignment.key(), (pipeline.clone(), shard));
                stage_report::State::Ready(stage_report::Ready {})
            }
        };
        self.orders.handle_state(pipeline, assignment.epoch, state);
        Ok(())
    }

    /// Takes the next fetch that any shard's imports wait for.
    pub(super) fn poll_fetch(&mut self) -> Option<(ShardKey, BlockFetch)> {
        self.ready.iter_mut().find_map(|(&key, (_, shard))| Some((key, shard.poll_fetch()?)))
    }

    /// Serves exported blocks, as the node's KV-cache owner does.
    pub(super) fn read_exported(&self, query: &BlockQuery) -> Option<Vec<Bytes>> {
        self.ready.values().find_map(|(_, shard)| shard.read_exported(query))
    }

    /// Gives a shard the outcome of its fetch, unless a later assignment has replaced the shard.
    pub(super) fn finish_fetch(
        &mut self,
        key: ShardKey,
        id: u64,
        outcome: Result<Vec<Bytes>, Failure>,
        now: Duration,
        send: &mut Outlet,
    ) {
        if let Some((_, shard)) = self.ready.get_mut(&key) {
            shard.handle_fetched(id, outcome);
            drive(shard, now, send);
        }
    }

    /// Queues a step, a gather, an expert call or an expert reply for the compute thread.
    pub(super) fn deliver(&mut self, from: NodeId, body: Body, now: Duration, send: &mut Outlet) {
        self.backlog.push((from, body));
        self.work(now, send);
    }

    /// Has the compute thread take its messages and look at its deadlines, unless it hangs.
    pub(super) fn work(&mut self, now: Duration, send: &mut Outlet) {
        if now < self.hung_until {
            return;
        }
        for (from, body) in std::mem::take(&mut self.backlog) {
            self.handle_message(from, body, now, send);
        }
        for (_, shard) in self.ready.values_mut() {
            if shard.next_deadline().is_some_and(|deadline| deadline <= now) {
                shard.handle_timeout(now);
                drive(shard, now, send);
            }
        }
    }

    fn handle_message(&mut self, from: NodeId, body: Body, now: Duration, send: &mut Outlet) {
        if let Some((_, (_, shard))) = self.ready.range_mut(ShardKey::of(&body).receivers()).next()
        {
            shard.handle_message(from, body, now);
            drive(shard, now, send);
        } else if let Some(refusal) = Waiter::of(from, &body).outdated() {
            send(refusal).ok();
        }
    }

    /// Ends the disk's reads, and lets the shards that waited for them go on.
    pub(super) fn finish_disk_reads(&mut self, now: Duration, send: &mut Outlet) {
        self.disk.finish_reads();
        for (_, shard) in self.ready.values_mut() {
            drive(shard, now, send);
        }
    }
}

fn drive(shard: &mut LoadedShard, now: Duration, send: &mut Outlet) {
    loop {
        while let Some((transmit, waiter)) = shard.poll_transmit(now) {
            let to = transmit.to;
            if let Err(failure) = send(transmit) {
                shard.handle_send_failure(to, waiter, failure, now);
            }
        }
        if !shard.compute(now) {
            return;
        }
    }
}

pub fn unavailable(message: &str) -> Failure {
    Failure::new(FailureKind::Unavailable, message)
}
