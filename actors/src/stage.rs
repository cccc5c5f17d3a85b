//! The stage worker: says what a model would cost this node, holds the layers that it is assigned,
//! and runs their steps.
//!
//! The actor takes profiles and orders on a thread of its own. Steps bypass it.
//!
//! - `orders`: the epoch check and the reports, with no I/O and no clock.
//! - `engine`: a device as stages use it.
//! - `gpu`: what differs on a GPU.
//! - `holding`: makes a device's memory match one model's latest order.
//! - `compute`: the thread that runs a device's steps.
//! - `message`: which shard a step or an expert call is for, and who waits for its outcome.
//! - `shard`: a device's stage and expert worker in one plan.
//! - `runner`: the steps inside one stage.
//! - `step`: a step on the wire.
//! - `kv_migration`: KV on its way from a stage that is given up.
//! - `profiler`: answers a profile request.
//! - `profile_wire`: a model's profile as a message.
//! - `timing_cache`: measured times, stored under a fingerprint of model and device.
//! - `kv_types`: what users are told of a KV type.

mod compute;
mod engine;
mod gpu;
mod kv_migration;
mod kv_types;
mod loader;
mod message;
mod orders;
mod profile_wire;
mod profiler;
mod runner;
mod shard;
mod step;
#[cfg(test)]
mod tests;
mod timing_cache;

pub use gpu::GpuConfig;
pub use kv_types::kv_notes;
pub use message::{Transmit, Waiter};
pub use orders::{Assignment, Assignments, Change, ShardKey, ShardSlot};
pub use profile_wire::estimate_profile;
pub use shard::LoadedShard;

use std::{collections::HashMap, io, path::PathBuf, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, Arbiter, AsyncContext, Context, Handler, WrapFuture};
use covey_cpu::Cpu;
use covey_device::CpuDevice;
use covey_gpu::GpuDevice;
use covey_proto::{
    Body, Destination, Epoch, Failure, FailureKind, NodeId, PipelineId,
    peer::{
        Assign, ProfileReply, ProfileRequest, StageReport, StateReply, profile_reply::Outcome,
        stage_report::State,
    },
};
use tokio::sync::{OnceCell, Semaphore, watch};

use crate::{
    budget::Budget,
    experts::Histories,
    mesh::{Envelope, Mesh, requests::PendingRequests},
    weights::WeightStore,
};
use compute::StageDirectory;
use engine::Site;

/// Surveys beyond this many are refused until some finish.
const MAX_PROFILE_REQUESTS: usize = 64;

/// How often expert caches are fitted to the machine's free memory, and how often usage is saved.
const UPKEEP_PERIOD: Duration = Duration::from_millis(500);
const UPKEEPS_PER_SAVE: u64 = 4;

/// What a stage worker may use.
pub struct StageConfig {
    /// Device 0.
    pub cpu: Cpu,
    /// The devices from 1 on.
    pub gpus: Vec<GpuConfig>,
    /// What all models together may keep resident: weights, KV and scratch.
    pub budget: Budget,
    /// Where measured layer times are kept.
    pub data_dir: PathBuf,
    /// Where selections of experts are counted.
    pub histories: Arc<Histories>,
    /// How much more memory the machine can give now before it runs short, or how much it lacks.
    pub headroom_bytes: Box<dyn Fn() -> i64 + Send + Sync>,
}

/// The actor that holds and runs this node's layers.
pub struct StageWorker {
    shared: Arc<Shared>,
    orders: Assignments,
    directory: Arc<StageDirectory>,
    /// The latest assignment of each slot whose loader still runs. `None` releases it.
    loaders: HashMap<(PipelineId, ShardSlot), watch::Sender<Option<Assignment>>>,
    profilings: usize,
    reports: watch::Sender<Vec<StageReport>>,
}

/// What the worker's tasks share.
struct Shared {
    cpu: Arc<Site>,
    gpus: Vec<Arc<Site>>,
    mesh: Mesh,
    store: WeightStore,
    states: PendingRequests<StateReply>,
    histories: Arc<Histories>,
    headroom_bytes: Box<dyn Fn() -> i64 + Send + Sync>,
    disk_bytes_per_second: OnceCell<f64>,
    /// A measurement takes all spare memory, so they take turns.
    timing_turn: Semaphore,
}

/// How far an order has come.
#[derive(actix::Message)]
#[rtype(result = "()")]
struct Reached {
    pipeline: PipelineId,
    epoch: Epoch,
    state: State,
}

impl StageWorker {
    /// Starts the worker and each device's KV-cache owner, which run until the actix system stops. The
    /// receiver has what belongs in this node's heartbeat.
    ///
    /// # Errors
    ///
    /// If the system gives no thread.
    pub fn launch(
        config: StageConfig,
        mesh: Mesh,
        store: WeightStore,
    ) -> io::Result<watch::Receiver<Vec<StageReport>>> {
        let thread = Arbiter::builder().name(|_, _| "covey-stage".to_owned()).try_build()?.handle();
        let budget = config.budget;
        let start_gpu = |own: GpuConfig| {
            let info = own.device.info();
            let budget = budget.of_gpu(own.memory_bytes, info.is_shared());
            let device = GpuDevice::new(Arc::clone(&own.device), own.memory_bytes, own.is_forced);
            // This is not an actor's name, since a panic in a driver must not end the node.
            Site::start("gpu-compute", Arc::new(device), budget, &config.data_dir, &mesh, &thread)
        };
        let cpu = CpuDevice::new(config.cpu);
        let shared = Shared {
            gpus: config.gpus.into_iter().map(start_gpu).collect::<io::Result<_>>()?,
            cpu: Site::start(
                "covey-compute",
                Arc::new(cpu),
                budget,
                &config.data_dir,
                &mesh,
                &thread,
            )?,
            mesh: mesh.clone(),
            states: PendingRequests::new(mesh.clone()),
            histories: config.histories,
            headroom_bytes: config.headroom_bytes,
            disk_bytes_per_second: OnceCell::new(),
            store,
            timing_turn: Semaphore::new(1),
        };
        let gpus = shared.gpus.iter().map(|gpu| gpu.compute.job_sender());
        let directory = Arc::<StageDirectory>::default();
        compute::connect(
            &mesh,
            Arc::clone(&directory),
            [shared.cpu.compute.job_sender()].into_iter().chain(gpus).collect(),
        );
        let (reports, reported) = watch::channel(Vec::new());
        let worker = Self {
            shared: Arc::new(shared),
            orders: Assignments::new(mesh.id()),
            directory,
            loaders: HashMap::new(),
            profilings: 0,
            reports,
        };
        mesh.register(Destination::Stage, Self::start_in_arbiter(&thread, |_| worker).recipient());
        Ok(reported)
    }

    fn assign(&mut self, assign: Assign, ctx: &mut Context<Self>) {
        let pipeline = assign.pipeline.clone().unwrap_or_default();
        let shards = match self.orders.handle_assign(assign) {
            Change::Nothing => return,
            Change::Release => Vec::new(),
            Change::Hold(shards) => shards,
        };
        self.directory.replace(&pipeline, &shards);
        for ((other, slot), loader) in &self.loaders {
            if *other == pipeline && shards.iter().all(|shard| shard.slot() != *slot) {
                loader.send_replace(None);
            }
        }
        for shard in shards {
            if shard.device.number as usize <= self.shared.gpus.len() {
                self.pass_on((pipeline.clone(), shard.slot()), Some(shard), ctx);
            } else {
                let failure = Failure::new(FailureKind::Unavailable, "a GPU of the plan has gone");
                self.orders.handle_state(&pipeline, shard.epoch, State::DeviceFailed(failure));
            }
        }
        self.report();
    }

    /// A slot has one task at a time, so that its old layers are gone before any new
    /// ones load.
    fn pass_on(
        &mut self,
        key: (PipelineId, ShardSlot),
        order: Option<Assignment>,
        ctx: &mut Context<Self>,
    ) {
        if let Some(holding) = self.loaders.get(&key) {
            holding.send_replace(order);
        } else if order.is_some() {
            let (holding, orders) = watch::channel(order);
            self.loaders.insert(key.clone(), holding);
            let shared = Arc::clone(&self.shared);
            let pipeline = key.0.clone();
            let worker = ctx.address();
            let gpu = key.1.device.checked_sub(1).map(|at| &self.shared.gpus[at as usize]);
            let site = Arc::clone(gpu.unwrap_or(&self.shared.cpu));
            let task = loader::hold(shared, site, pipeline, orders, worker);
            ctx.spawn(task.into_actor(self).map(move |(), worker, ctx| {
                let latest = worker.loaders.remove(&key).and_then(|it| it.borrow().clone());
                worker.pass_on(key, latest, ctx);
            }));
        }
    }

    fn profiling(&mut self, from: NodeId, profiling: ProfileRequest, ctx: &mut Context<Self>) {
        let id = profiling.id;
        if self.profilings >= MAX_PROFILE_REQUESTS {
            let message = "a node is reading too many models at once; try again shortly";
            let failure = Failure::new(FailureKind::Overloaded, message);
            return self.answer(from, id, Outcome::Failure(failure));
        }
        self.profilings += 1;
        let mesh = self.shared.mesh.clone();
        let working = move |progress| {
            mesh.send(from, ProfileReply { id, outcome: Some(Outcome::Working(progress)) }).ok();
        };
        let task = profiler::profile(Arc::clone(&self.shared), profiling, working);
        ctx.spawn(task.into_actor(self).map(move |costs, worker, _| {
            worker.profilings -= 1;
            worker.answer(from, id, costs.map_or_else(Outcome::Failure, Outcome::Profile));
        }));
    }

    fn answer(&self, to: NodeId, id: u64, outcome: Outcome) {
        // The coordinator asks again on a new link.
        self.shared.mesh.send(to, ProfileReply { id, outcome: Some(outcome) }).ok();
    }

    fn report(&self) {
        let reports = self.orders.reports();
        self.reports.send_if_modified(|old| std::mem::replace(old, reports) != *old);
    }
}

impl Actor for StageWorker {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(keep_up(Arc::clone(&self.shared)).into_actor(self));
    }
}

async fn keep_up(shared: Arc<Shared>) {
    for round in 0.. {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        let own = Arc::clone(&shared);
        let adapt = shared.cpu.compute.call(move |parts| {
            for experts in parts.values_mut().filter_map(|shard| shard.runner().experts()) {
                experts.fit_memory((own.headroom_bytes)());
            }
        });
        adapt.await.ok();
        if round % UPKEEPS_PER_SAVE == 0 {
            let histories = Arc::clone(&shared.histories);
            tokio::task::spawn_blocking(move || histories.save()).await.ok();
        }
    }
}

impl Handler<Envelope> for StageWorker {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, ctx: &mut Context<Self>) {
        match body {
            Body::Assign(assign) => self.assign(assign, ctx),
            Body::ProfileRequest(profiling) => self.profiling(from, profiling, ctx),
            Body::StateReply(reply) => self.shared.states.handle_reply(from, reply.id, reply),
            // The mailbox waits meanwhile, which bounds the requests.
            Body::StateRequest(request) => {
                ctx.wait(
                    kv_migration::serve(Arc::clone(&self.shared), from, request).into_actor(self),
                );
            }
            _ => {}
        }
    }
}

impl Handler<Reached> for StageWorker {
    type Result = ();

    fn handle(&mut self, Reached { pipeline, epoch, state }: Reached, _: &mut Context<Self>) {
        self.orders.handle_state(&pipeline, epoch, state);
        self.report();
    }
}
