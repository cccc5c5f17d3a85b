//! The stage worker, which profiles models on this node's devices, loads the shards that the node is
//! assigned, and runs their steps.
//!
//! The actor takes profile requests and assignments on a thread of its own. Steps bypass it: the mesh
//! puts them straight on a device's compute thread.
//!
//! A profile request passes through these modules:
//!
//! - `profiler`: reads the model's header, and has each device size and time the model.
//! - `timing_cache`: stores measured times under a fingerprint of model and device.
//! - `profile_wire`: turns the outcome into the message that the planner reads.
//! - `split_wire`: converts the part of that message which says how the model splits between ranks.
//! - `machine`: finds out what else uses the node's computer.
//! - `kv_types`: reads `--kv-type`, and says what a packed type does to a model.
//!
//! An assignment passes through these:
//!
//! - `assignments`: checks its epoch and keeps the node's reports, with no I/O and no clock.
//! - `loader`: reserves memory, fetches weights and loads them into a device's model runner.
//! - `resources`: the devices, with a budget and a compute thread for each.
//!
//! A step passes through these:
//!
//! - `message`: says which shard a step, a gather or an expert call is for, and who waits for its outcome.
//! - `compute`: the thread that drives a device's shards, with the mesh and the clock.
//! - `shard`: holds a model runner, with its stage runner and its expert worker.
//! - `runner`: keeps the order of a stage's steps. From here on there is no I/O and no clock.
//! - `in_flight`: takes one step through the stage.
//! - `context`: what the stage's steps share, and where its output goes.
//! - `group`: exchanges the parts of all-gathers with the stage's other ranks.
//! - `roll_call`: finds the rank that holds up the others.
//! - `step`: converts a step between its wire form and the model runner's.

mod assignments;
mod compute;
mod context;
mod group;
mod in_flight;
mod kv_types;
mod loader;
mod machine;
mod message;
mod profile_wire;
mod profiler;
mod resources;
mod roll_call;
mod runner;
mod shard;
mod split_wire;
mod step;
#[cfg(test)]
mod tests;
mod timing_cache;

pub use assignments::{Assignment, Change, HeldAssignments, ShardKey, ShardPosition};
pub use kv_types::kv_notes;
pub use message::{Transmit, Waiter};
pub use profile_wire::estimate_profile;
pub use shard::LoadedShard;
pub use split_wire::split_from_wire;

use std::{collections::HashMap, io, path::PathBuf, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, Arbiter, AsyncContext, Context, Handler, WrapFuture};
use covey_cpu::Cpu;
use covey_device::{CpuDevice, Device};
use covey_proto::{
    Body, Destination, Failure, FailureKind, NodeId, PipelineId,
    peer::{
        Assign, ProfileReply, ProfileRequest, StageReport, profile_reply::Outcome,
        stage_report::State,
    },
};
use tokio::sync::watch;

use crate::{
    budget::Budget,
    experts::Histories,
    kv::KvOwner,
    mesh::{Envelope, Mesh},
    weights::WeightStore,
};
use compute::StageDirectory;
use loader::{Reporter, ShardLoader, ShardStateChanged};
use profiler::Profiler;
use resources::{LocalDevice, Resources};

/// Profile requests beyond this many are refused until some finish.
const MAX_PROFILE_REQUESTS: usize = 64;

/// Expert caches are fitted to the machine's free memory this often.
const UPKEEP_PERIOD: Duration = Duration::from_millis(500);

/// The experts' usage is saved once in this many rounds of upkeep.
const UPKEEPS_PER_SAVE: u64 = 4;

/// What a stage worker may use.
pub struct StageConfig {
    /// The CPU, which is device 0 and runs whatever the other devices cannot.
    pub cpu: Cpu,
    /// The node's other devices, which are numbered from 1.
    pub accelerators: Vec<Arc<dyn Device>>,
    /// The main memory that all models together may take for weights, KV and scratch.
    pub budget: Budget,
    /// The folder under which measured layer times are kept.
    pub data_dir: PathBuf,
    /// The histories in which the selections of experts are counted.
    pub histories: Arc<Histories>,
    /// Returns how much more memory the machine can give before it runs short. The figure is negative
    /// when the machine is short already.
    pub headroom_bytes: Box<dyn Fn() -> i64 + Send + Sync>,
}

/// The actor that holds and runs this node's layers.
pub struct StageWorker {
    resources: Arc<Resources>,
    profiler: Arc<Profiler>,
    open_profile_requests: usize,
    assignments: HeldAssignments,
    directory: Arc<StageDirectory>,
    /// Gives each running loader its latest assignment. `None` releases the loader's position.
    loaders: HashMap<LoaderKey, watch::Sender<Option<Assignment>>>,
    reports: watch::Sender<Vec<StageReport>>,
}

/// Names the loader of one shard position.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LoaderKey {
    pipeline: PipelineId,
    position: ShardPosition,
}

impl StageWorker {
    /// Starts the worker, which runs until the actix system stops. The receiver that it returns has
    /// the reports that belong in this node's heartbeat.
    ///
    /// # Errors
    ///
    /// Fails if the system gives no thread, or if a device with dedicated memory has no limit.
    pub fn launch(
        config: StageConfig,
        mesh: Mesh,
        store: WeightStore,
    ) -> io::Result<watch::Receiver<Vec<StageReport>>> {
        let StageConfig { cpu, accelerators, budget, data_dir, histories, headroom_bytes } = config;
        let arbiter =
            Arbiter::builder().name(|_, _| "covey-stage".to_owned()).try_build()?.handle();
        let threads = cpu.threads();
        let mut devices = accelerators;
        devices.insert(0, Arc::new(CpuDevice::new(cpu)));
        let kv_owner = KvOwner::launch(&mesh, &arbiter);
        let devices = LocalDevice::start_all(devices, &budget, &data_dir, &mesh, &kv_owner)?;
        let directory = Arc::<StageDirectory>::default();
        let job_senders = devices.iter().map(|local| local.compute.job_sender()).collect();
        compute::connect(&mesh, Arc::clone(&directory), job_senders);

        let resources = Arc::new(Resources {
            devices,
            host_budget: budget,
            mesh: mesh.clone(),
            store,
            kv_owner,
            histories,
            headroom_bytes,
        });
        let (reports, reported) = watch::channel(Vec::new());
        let worker = Self {
            profiler: Arc::new(Profiler::new(Arc::clone(&resources), threads)),
            resources,
            open_profile_requests: 0,
            assignments: HeldAssignments::new(mesh.id()),
            directory,
            loaders: HashMap::new(),
            reports,
        };
        mesh.register(Destination::Stage, Self::start_in_arbiter(&arbiter, |_| worker).recipient());
        Ok(reported)
    }

    fn handle_assign(&mut self, assign: Assign, ctx: &mut Context<Self>) {
        let pipeline = assign.pipeline.clone().unwrap_or_default();
        let shards = match self.assignments.handle_assign(assign) {
            Change::Nothing => return,
            Change::Release => Vec::new(),
            Change::Hold(shards) => shards,
        };
        self.directory.replace(&pipeline, &shards);
        for (key, loader) in &self.loaders {
            if key.pipeline == pipeline
                && shards.iter().all(|shard| shard.position() != key.position)
            {
                loader.send_replace(None);
            }
        }
        for shard in shards {
            self.load(
                LoaderKey { pipeline: pipeline.clone(), position: shard.position() },
                shard,
                ctx,
            );
        }
        self.publish_reports();
    }

    /// Gives an assignment to its position's loader. A position has one loader at a time, so that its old
    /// layers are gone before any new ones load.
    fn load(&mut self, key: LoaderKey, assignment: Assignment, ctx: &mut Context<Self>) {
        if let Some(loader) = self.loaders.get(&key) {
            loader.send_replace(Some(assignment));
            return;
        }
        let Some(local) = self.resources.devices.get(key.position.device as usize) else {
            let failure = Failure::new(FailureKind::Unavailable, "a device of the plan has gone");
            let state = State::DeviceFailed(failure);
            self.assignments.handle_state(&key.pipeline, assignment.epoch, state);
            return;
        };
        let (sender, assignments) = watch::channel(Some(assignment));
        let reporter = Reporter::new(key.pipeline.clone(), ctx.address().recipient());
        let resources = Arc::clone(&self.resources);
        let loader = ShardLoader::new(resources, Arc::clone(local), assignments, reporter);
        self.loaders.insert(key.clone(), sender);
        ctx.spawn(loader.run().into_actor(self).map(move |(), worker, ctx| {
            // Another assignment may have come after the loader saw its release.
            let latest = worker.loaders.remove(&key).and_then(|sender| sender.borrow().clone());
            if let Some(assignment) = latest {
                worker.load(key, assignment, ctx);
            }
        }));
    }

    fn handle_profile_request(
        &mut self,
        from: NodeId,
        request: ProfileRequest,
        ctx: &mut Context<Self>,
    ) {
        let id = request.id;
        let mesh = self.resources.mesh.clone();
        let reply = move |outcome| {
            // If the link has broken, the coordinator asks again on the next one.
            mesh.send(from, ProfileReply { id, outcome: Some(outcome) }).ok();
        };
        if self.open_profile_requests >= MAX_PROFILE_REQUESTS {
            let message = "a node is reading too many models at once; try again shortly";
            reply(Outcome::Failure(Failure::new(FailureKind::Overloaded, message)));
            return;
        }
        self.open_profile_requests += 1;
        let profiler = Arc::clone(&self.profiler);
        let send_progress = reply.clone();
        let on_progress = move |progress| send_progress(Outcome::Working(progress));
        let task = async move { profiler.profile(request, on_progress).await };
        ctx.spawn(task.into_actor(self).map(move |profiled, worker, _| {
            worker.open_profile_requests -= 1;
            reply(profiled.map_or_else(Outcome::Failure, Outcome::Profile));
        }));
    }

    fn publish_reports(&self) {
        let reports = self.assignments.reports();
        self.reports.send_if_modified(|old| std::mem::replace(old, reports) != *old);
    }
}

impl Actor for StageWorker {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(run_upkeep(Arc::clone(&self.resources)).into_actor(self));
    }
}

/// Keeps the expert caches within the machine's free memory, and saves the experts' usage.
async fn run_upkeep(resources: Arc<Resources>) {
    for round in 0.. {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        let shared = Arc::clone(&resources);
        let fit_caches = resources.cpu().compute.call(move |shards| {
            for experts in shards.values_mut().filter_map(|shard| shard.runner().experts()) {
                experts.fit_memory((shared.headroom_bytes)());
            }
        });
        fit_caches.await.ok();
        if round % UPKEEPS_PER_SAVE == 0 {
            let histories = Arc::clone(&resources.histories);
            tokio::task::spawn_blocking(move || histories.save()).await.ok();
        }
    }
}

impl Handler<Envelope> for StageWorker {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, ctx: &mut Context<Self>) {
        match body {
            Body::Assign(assign) => self.handle_assign(assign, ctx),
            Body::ProfileRequest(request) => self.handle_profile_request(from, request, ctx),
            _ => {}
        }
    }
}

impl Handler<ShardStateChanged> for StageWorker {
    type Result = ();

    fn handle(&mut self, change: ShardStateChanged, _: &mut Context<Self>) {
        self.assignments.handle_state(&change.pipeline, change.epoch, change.state);
        self.publish_reports();
    }
}
