//! Makes a device's memory match one model's latest order.
//!
//! Bytes are reserved before they are allocated and returned after they are freed, and a stage's
//! whole size is reserved before its file is downloaded or converted, which then works within it.

use std::{
    ops::ControlFlow,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use actix::Addr;
use covey_device::{ModelRunner, RunnerError, ShardConfig};
use covey_formats::{Header, TensorSource};
use covey_model::{LoadError, Spec, spec::Extent};
use covey_proto::{
    Epoch, Failure, FailureKind, MAX_STEP_ROWS, PipelineId,
    peer::{
        Plan, Progress,
        stage_report::{Ready, State},
    },
};
use tokio::sync::watch;

use super::{
    Reached, Shared, StageWorker, compute::crashed, engine::Site, kv_migration,
    kv_types::parse_kv_type, orders::Assignment, profile_wire::text_bytes, shard::LoadedShard,
};
use crate::{
    budget::Reservation,
    failures::{device_failure, load_failure, runner_failure},
    kv::Lend,
    weights::{AcquiredWeights, PieceLease, WeightsFingerprint},
};

/// Each change of a report is gossiped, so progress is reported no more often than this.
const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

/// What an order that only fetches reserves for its buffers, if so much is free.
const FETCH_BYTES: u64 = 64 << 20;

struct ShardLoader {
    shared: Arc<Shared>,
    site: Arc<Site>,
    orders: watch::Receiver<Option<Assignment>>,
    reporter: Arc<Reporter>,
    /// This is absent while another thread has the runner. It is dropped before the reservations, so
    /// that memory is free before it is offered to anyone else.
    runner: Option<Box<dyn ModelRunner>>,
    /// The file that the runner's weights are of.
    fingerprint: Option<WeightsFingerprint>,
    /// This keeps the pieces that the runner reads, if it reads pieces.
    lease: Option<PieceLease>,
    weights_memory: Reservation,
    /// The epoch whose steps wrote the runner's KV.
    kv_epoch: Option<Epoch>,
    kv_memory: Reservation,
    /// What a stage on another device also takes of the node's memory.
    host_memory: Reservation,
}

/// What a part takes.
struct Needs {
    /// Its memory without its KV pool, and the pool.
    bytes: u64,
    lend: Lend,
    /// What a GPU's stage takes of the node's memory.
    host_bytes: u64,
    expert_count: usize,
    reads: Reads,
}

type Reads = (Arc<Header>, Vec<Extent>);

/// Carries out each order in turn. It ends, with nothing left in memory, at a release.
pub(super) async fn hold(
    shared: Arc<Shared>,
    site: Arc<Site>,
    pipeline: PipelineId,
    orders: watch::Receiver<Option<Assignment>>,
    worker: Addr<StageWorker>,
) {
    let reporter = Arc::new(Reporter { pipeline, worker, last_progress: Mutex::new(None) });
    let mut holding = ShardLoader {
        runner: None,
        fingerprint: None,
        lease: None,
        weights_memory: site.budget.empty(),
        kv_epoch: None,
        kv_memory: site.budget.empty(),
        host_memory: shared.cpu.budget.empty(),
        shared,
        site,
        orders,
        reporter,
    };
    loop {
        let Some(order) = holding.orders.borrow_and_update().clone() else { return };
        holding.serve(order).await;
    }
}

impl ShardLoader {
    /// Returns once there is a newer order, and this one runs no more steps.
    async fn serve(&mut self, order: Assignment) {
        let key = order.key();
        let installed = self.install(&order).await;
        if installed.is_err() {
            self.close_kv();
            self.host_memory.shrink_to(0);
        }
        let state = match installed {
            // What has been loaded may serve the newer order.
            Err(_) if is_replaced(&self.orders) => return,
            Err(failure) => {
                let fault = self.runner().check().err().map(device_failure);
                let cause = fault.as_ref().unwrap_or(&failure);
                tracing::warn!("cannot load {}: {cause}", self.reporter.pipeline);
                self.unload();
                fault.map_or(State::Failed(failure), State::DeviceFailed)
            }
            Ok(()) if order.plan.is_fetch_only => {
                tracing::info!("fetched a part of {}", self.reporter.pipeline);
                State::Ready(Ready {})
            }
            Ok(()) => {
                let experts = order.share().map(|(it, _)| it.experts.len());
                let layers = order.stage.map(|_| tracing::field::debug(&order.layers));
                let gpu = order.device.is_gpu().then_some(order.device.number);
                tracing::info!(
                    layers,
                    experts,
                    gpu,
                    "holding a part of {}",
                    self.reporter.pipeline
                );
                State::Ready(Ready {})
            }
        };
        self.reporter.tell(&order, state);
        if self.orders.changed().await.is_err() {
            // The worker has gone, and this task is about to be dropped.
            std::future::pending::<()>().await;
        }
        let retired = self.site.compute.call(move |parts| parts.remove(&key)).await;
        self.host_memory.shrink_to(0);
        if let Ok(Some(shard)) = retired {
            self.runner = Some(shard.into_runner());
            self.kv_epoch = Some(key.epoch);
        } else if self.runner.is_none() {
            // The runner was lost in a panic, with all that it held.
            self.close_kv();
            self.unload();
        }
    }

    fn runner(&mut self) -> &mut dyn ModelRunner {
        let Site { device, compute, .. } = &*self.site;
        &mut **self.runner.get_or_insert_with(|| device.new_runner(compute.waker()))
    }

    fn unload(&mut self) {
        self.runner().unload();
        self.fingerprint = None;
        self.lease = None;
        self.weights_memory.shrink_to(0);
    }

    fn close_kv(&mut self) {
        self.runner().close_kv();
        self.kv_epoch = None;
        self.kv_memory.shrink_to(0);
    }

    async fn install(&mut self, order: &Assignment) -> Result<(), Failure> {
        let inherited = order.kv_migration.as_ref().and_then(|migration| migration.epoch);
        if inherited != self.kv_epoch || order.stage.is_none() || order.plan.is_fetch_only {
            self.close_kv();
        }
        let Needs { bytes, mut lend, host_bytes, expert_count, reads } = self.needs(order).await?;
        if order.plan.is_fetch_only {
            let _buffers = self.site.budget.reserve_up_to(FETCH_BYTES);
            return self.acquire(order, reads).await.map(drop);
        }
        self.site.budget.check(bytes.saturating_add(lend.bytes))?;
        let config = order.shard_config();
        let source = self.open(order, &config, bytes, reads).await?;
        self.load(source, config, order, bytes).await?;
        self.host_memory.grow_to(host_bytes).await?;

        lend.bytes = lend.bytes.saturating_sub(self.kv_memory.bytes());
        let layout = lend.layout.clone();
        let grant = self.site.kv.send(lend).await.map_err(|_| crashed())??;
        let mut passes = 0;
        if order.stage.is_some() {
            let runner = self.runner.as_deref_mut().ok_or_else(crashed)?;
            let new = grant.open(runner, &mut self.kv_memory).map_err(runner_failure)?;
            if let Some(kv_migration) = &order.kv_migration {
                kv_migration::copy(&self.shared, kv_migration, runner, &layout, new).await?;
            }
            let max_passes = order.concurrent_steps;
            passes = self.block_on(move |runner, _| runner.warm_up(max_passes)).await?;
        }
        let digest = &self.fingerprint.as_ref().ok_or_else(crashed)?.digest;
        let counts = self.shared.histories.of(digest, expert_count);
        let runner = self.runner.take().ok_or_else(crashed)?;
        let shard = LoadedShard::new(runner, order, passes, counts);
        let key = order.key();
        self.site.compute.call(move |shards| drop(shards.insert(key, shard))).await
    }

    /// Lends the runner and its weights' reservation to a thread that may block, so that other models'
    /// steps go on.
    async fn block_on<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut dyn ModelRunner, &mut Reservation) -> Result<T, RunnerError>
        + Send
        + 'static,
    ) -> Result<T, Failure> {
        let mut runner = self.runner.take().ok_or_else(crashed)?;
        let mut memory = std::mem::replace(&mut self.weights_memory, self.site.budget.empty());
        let task = tokio::task::spawn_blocking(move || {
            let outcome = work(&mut *runner, &mut memory);
            (runner, memory, outcome)
        });
        let (runner, memory, outcome) = task.await.map_err(|_| crashed())?;
        self.runner = Some(runner);
        self.weights_memory = memory;
        outcome.map_err(runner_failure)
    }

    async fn needs(&self, order: &Assignment) -> Result<Needs, Failure> {
        let Assignment { plan, layers, .. } = order;
        let store = &self.shared.store;
        let header = match store.header(&plan.model_revision().header_digest, &[]).await {
            Ok(profiled) => profiled,
            Err(_) => store.describe(plan.model_revision(), drop).await?.header,
        };
        let spec = Spec::from_header(&header).map_err(load_failure)?;
        spec.layers.get(layers.clone()).ok_or_else(|| changed(plan))?;
        let ty = parse_kv_type(&plan.kv_type)?;
        let layout = crate::kv::wire::layout(plan)?;
        let states = spec
            .stage_states(layers.clone(), ty, plan.mtp)
            .map(|(_, state)| layout.bytes(state.size()));
        let kv_bytes = states.fold(0, u64::saturating_add);
        let lend = Lend { ty, layout, bytes: kv_bytes };
        let share = order.share().map(|(share, _)| share);
        let cache_bytes = share.map(|share| share.cache_bytes);
        if plan.experts.is_some() != cache_bytes.is_some() {
            return Err(Failure::new(
                FailureKind::Internal,
                "a plan leaves a stage without experts",
            ));
        }
        if plan.experts.is_some() && order.slot().ordinal > 0 {
            let message = "a plan that holds experts apart may give a device only one stage";
            return Err(Failure::new(FailureKind::Invalid, message));
        }
        let footprint =
            self.site.device.footprint(&spec, MAX_STEP_ROWS as usize).map_err(device_failure)?;
        let text_bytes = if order.device.number == 0 { text_bytes(&header, &spec) } else { 0 };
        let bytes =
            footprint.stage_bytes(layers.clone(), plan.mtp, cache_bytes).saturating_add(text_bytes);
        let extents = spec.shard_extents(&header, layers.clone(), share.map(|it| &it.experts[..]));
        Ok(Needs {
            bytes,
            lend,
            host_bytes: footprint.host_bytes,
            expert_count: spec.expert_counts().sum(),
            reads: (header, extents),
        })
    }

    /// Opens the plan's file, with `bytes` reserved. Weights of any other file are freed.
    async fn open(
        &mut self,
        order: &Assignment,
        config: &ShardConfig,
        bytes: u64,
        reads: Reads,
    ) -> Result<Arc<dyn TensorSource>, Failure> {
        let digest = &order.plan.model_revision().header_digest;
        let is_same_model =
            self.fingerprint.as_ref().is_some_and(|held| held.digest[..] == *digest);
        if !is_same_model || !self.runner().can_keep(config) {
            self.unload();
        }
        // What only the last order needed may make way for what this one needs.
        self.lease = None;
        self.weights_memory.grow_to(bytes).await?;
        let AcquiredWeights { source, fingerprint, lease } = self.acquire(order, reads).await?;
        if self.fingerprint.as_ref() != Some(&fingerprint) {
            self.runner().unload();
        }
        self.fingerprint = Some(fingerprint);
        self.lease = lease;
        Ok(source)
    }

    /// Downloads, converts or opens the weights that an order reads.
    async fn acquire(&self, order: &Assignment, reads: Reads) -> Result<AcquiredWeights, Failure> {
        let model_revision = order.plan.model_revision();
        let me = self.shared.mesh.id();
        // A download of the whole source goes on for as long as the orders need it, whatever the cut.
        let is_reader = |order: &Assignment| order.plan.model_revision().readers.contains(&me);
        let is_wanted = |newer: &Assignment| {
            newer.epoch == order.epoch
                || is_reader(newer)
                    && is_reader(order)
                    && newer.plan.model_revision().source == model_revision.source
        };
        let reporter = Arc::clone(&self.reporter);
        let latest = self.orders.clone();
        let progress = move |progress| {
            if let Some(order) = &*latest.borrow() {
                reporter.progress(order, || progress);
            }
        };
        let mut orders = self.orders.clone();
        let acquired = tokio::select! {
            opened = self.shared.store.acquire(model_revision, reads, progress) => opened?,
            _ = orders.wait_for(|order| !order.as_ref().is_some_and(is_wanted)) => {
                return Err(load_failure(LoadError::Abandoned));
            }
        };
        if acquired.fingerprint.digest[..] != model_revision.header_digest {
            return Err(changed(&order.plan));
        }
        Ok(acquired)
    }

    /// Frees what an order does not need, and loads the rest into `bytes`. A newer order stops it.
    async fn load(
        &mut self,
        source: Arc<dyn TensorSource>,
        config: ShardConfig,
        order: &Assignment,
        bytes: u64,
    ) -> Result<(), Failure> {
        let order = order.clone();
        let orders = self.orders.clone();
        let reporter = Arc::clone(&self.reporter);
        let shared = Arc::clone(&self.shared);
        let progress = move |activity: &str, done_bytes, total_bytes| {
            reporter.progress(&order, || Progress {
                activity: activity.into(),
                done_bytes,
                total_bytes,
            });
            if is_replaced(&orders) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.block_on(move |runner, memory| {
            runner.load(source, &config, &mut |done_bytes, total_bytes| {
                // The runner frees what it no longer needs before it reads anything.
                memory.shrink_to(bytes);
                progress("loading", done_bytes, total_bytes)
            })?;
            memory.shrink_to(bytes);
            let Some(experts) = runner.experts() else { return Ok(()) };
            experts.load((shared.headroom_bytes)(), &mut |done_bytes, total_bytes| {
                progress("loading experts", done_bytes, total_bytes)
            })
        })
        .await
    }
}

fn is_replaced(orders: &watch::Receiver<Option<Assignment>>) -> bool {
    orders.has_changed().unwrap_or(true)
}

fn changed(plan: &Plan) -> Failure {
    let source = plan.model_revision().source.clone().unwrap_or_default();
    let message = format!("the model at {source} has changed since it was planned; load it again");
    Failure::new(FailureKind::Invalid, message)
}

/// Tells the worker how one model's orders fare, from any thread.
struct Reporter {
    pipeline: PipelineId,
    worker: Addr<StageWorker>,
    last_progress: Mutex<Option<Instant>>,
}

impl Reporter {
    fn tell(&self, order: &Assignment, state: State) {
        self.worker.do_send(Reached { pipeline: self.pipeline.clone(), epoch: order.epoch, state });
    }

    fn progress(&self, order: &Assignment, progress: impl FnOnce() -> Progress) {
        let mut last = self.last_progress.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= PROGRESS_PERIOD) {
            *last = Some(Instant::now());
            self.tell(order, State::Loading(progress()));
        }
    }
}
