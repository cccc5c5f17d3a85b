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
use covey_formats::Header;
use covey_model::{Executor, Experts, Limits, LoadError, Spec, spec::Extent};
use covey_proto::{
    DeviceId, Epoch, Failure, FailureKind, MAX_STEP_ROWS, PipelineId,
    peer::{
        Plan, Progress,
        stage_report::{Ready, State},
    },
};
use tokio::sync::watch;

use super::{
    Reached, Shared, StageWorker,
    compute::crashed,
    engine::{Engine, Site},
    failures::{device_failure, load_failure},
    kv_migration,
    kv_types::parse_kv_type,
    orders::Assignment,
    profile_wire::text_bytes,
    runner::{StageContext, StageRunner},
    shard::{LoadedShard, Weights},
};
use crate::{
    experts::{Dispatcher, ExpertGroup, ExpertWorker, Layer, OwnExperts},
    kv::{KvLease, Lend},
    weights::AcquiredWeights,
};

/// Each change of a report is gossiped, so progress is reported no more often than this.
const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

/// What an order that only fetches reserves for its buffers, if so much is free.
const FETCH_BYTES: u64 = 64 << 20;

struct ShardLoader<B: Engine> {
    shared: Arc<Shared>,
    site: Arc<Site<B>>,
    orders: watch::Receiver<Option<Assignment>>,
    reporter: Arc<Reporter>,
    /// Whatever is in memory and not with the compute thread.
    weights: Option<Weights<B>>,
    /// The KV of the last order, and its epoch.
    kv: Option<(Epoch, KvLease<B>)>,
    /// That of the load under way, which knows whether a failure was the device's.
    backend: Option<Arc<B>>,
}

/// What a part takes.
struct Needs {
    /// Its memory without its KV pool, and the pool.
    bytes: u64,
    lend: Lend,
    /// What a GPU's stage takes of the node's memory.
    host_bytes: u64,
    reads: Reads,
}

type Reads = (Arc<Header>, Vec<Extent>);

/// Carries out each order in turn. It ends, with nothing left in memory, at a release.
pub(super) async fn hold<B: Engine>(
    shared: Arc<Shared>,
    site: Arc<Site<B>>,
    pipeline: PipelineId,
    orders: watch::Receiver<Option<Assignment>>,
    worker: Addr<StageWorker>,
) {
    let reporter = Arc::new(Reporter { pipeline, worker, last_progress: Mutex::new(None) });
    let mut holding =
        ShardLoader { shared, site, orders, reporter, weights: None, kv: None, backend: None };
    loop {
        let Some(order) = holding.orders.borrow_and_update().clone() else { return };
        holding.serve(order).await;
    }
}

impl<B: Engine> ShardLoader<B> {
    /// Returns once there is a newer order, and this one runs no more steps.
    async fn serve(&mut self, order: Assignment) {
        let key = order.key();
        let installed = self.install(&order).await;
        let backend = self.backend.take().filter(|_| installed.is_err());
        let fault = backend.and_then(|backend| backend.check().err());
        let state = match installed {
            // What has been loaded may serve the newer order.
            Err(_) if is_replaced(&self.orders) => return,
            Err(failure) => {
                let cause = fault.as_ref().unwrap_or(&failure);
                tracing::warn!("cannot load {}: {cause}", self.reporter.pipeline);
                self.weights = None;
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
        let Ok(Some(LoadedShard { weights, stage, .. })) = retired else { return };
        self.weights = Some(weights);
        self.kv = stage.map(|stage| (key.epoch, stage.into_kv()));
    }

    async fn install(&mut self, order: &Assignment) -> Result<(), Failure> {
        let is_inherited =
            |epoch| order.kv_migration.as_ref().is_some_and(|it| it.epoch == Some(epoch));
        let old = self.kv.take().filter(|(epoch, _)| is_inherited(*epoch)).map(|(_, kv)| kv);
        let Needs { bytes, mut lend, host_bytes, reads } = self.needs(order).await?;
        if order.plan.is_fetch_only {
            let _buffers = self.site.budget.reserve_up_to(FETCH_BYTES);
            return self.acquire(order, reads).await.map(drop);
        }
        self.site.budget.check(bytes.saturating_add(lend.bytes))?;
        let weights = self.open(order, bytes, reads).await?;
        self.backend = Some(Arc::clone(weights.executor.backend()));
        self.load(weights, order, bytes).await?;
        let mut transit = self.shared.cpu.budget.empty();
        transit.grow_to(host_bytes).await?;

        lend.bytes = lend.bytes.saturating_sub(old.as_ref().map_or(0, KvLease::bytes));
        let grant = self.site.kv.send(lend).await.map_err(|_| crashed())??;
        let weights = self.weights.take().ok_or_else(crashed)?;
        let Shared { cpu, mesh, .. } = &*self.shared;
        let epoch = order.epoch;
        let mut stage = None;
        if order.stage.is_some() {
            let (mut kv, new) = grant.open(&weights.executor, old).map_err(load_failure)?;
            if let Some(kv_migration) = &order.kv_migration {
                kv_migration::copy(
                    &self.shared,
                    kv_migration,
                    (&**weights.executor.backend(), &mut kv),
                    new,
                )
                .await?;
            }
            stage = Some(self.stage(order, &weights, kv));
        }
        let cpu = Arc::clone(&cpu.backend);
        let worker = ExpertWorker::new(cpu, mesh.clone(), epoch, &weights.executor);
        let mut part = LoadedShard { weights, stage, worker, _transit: transit };
        let warm_up = tokio::task::spawn_blocking(move || {
            let warmed_up = part.stage.as_mut().map(|runner| B::warm_up(runner, &part.weights));
            warmed_up.unwrap_or(Ok(())).map(|()| part)
        });
        let part = warm_up.await.map_err(|_| crashed())??;
        let key = order.key();
        self.site.compute.call(move |parts| drop(parts.insert(key, part))).await
    }

    fn stage(
        &self,
        order: &Assignment,
        Weights { executor, fingerprint, .. }: &Weights<B>,
        kv: KvLease<B>,
    ) -> StageRunner<B> {
        let Shared { mesh, histories, .. } = &*self.shared;
        let &Assignment { epoch, device, .. } = order;
        let experts = executor.spec().expert_counts().sum();
        let dispatcher = order.plan.experts.as_ref().map(|plan| {
            let expert_group = order.stage.and_then(|index| plan.expert_groups.get(index)).cloned();
            Dispatcher::new(
                ExpertGroup::new(plan, &expert_group.unwrap_or_default(), experts),
                mesh.clone(),
                epoch,
            )
        });
        let context = StageContext {
            backend: Arc::clone(executor.backend()),
            device,
            mesh: mesh.clone(),
            epoch,
            next: order.next.or(epoch.coordinator.map(DeviceId::cpu)).unwrap_or_default(),
            kv,
            layers: Layer::all(executor.spec()),
            tally: histories.of(&fingerprint.digest, experts),
            dispatcher,
        };
        StageRunner::new(
            context,
            if executor.allows_overlap() { order.concurrent_steps } else { 1 },
        )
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
        Ok(Needs { bytes, lend, host_bytes: footprint.host_bytes, reads: (header, extents) })
    }

    /// An executor on the plan's file, with `bytes` reserved: the one in memory if it is of that file.
    async fn open(
        &mut self,
        order: &Assignment,
        bytes: u64,
        reads: Reads,
    ) -> Result<Weights<B>, Failure> {
        let plan = &order.plan;
        let model_revision = plan.model_revision();
        self.weights.take_if(|weights| {
            weights.fingerprint.digest[..] != model_revision.header_digest
                || !B::can_keep(weights, order)
        });
        // What only the last order needed may make way for what this one needs.
        self.weights.iter_mut().for_each(|weights| weights.lease = None);
        let mut fresh = self.site.budget.empty();
        let reservation = self.weights.as_mut().map_or(&mut fresh, |it| &mut it.reservation);
        reservation.grow_to(bytes).await?;
        let AcquiredWeights { source, fingerprint, lease } = self.acquire(order, reads).await?;

        let experts = if plan.experts.is_some() { Experts::Outside } else { Experts::Inside };
        let limits =
            Limits { max_rows: order.max_step_rows, context: plan.context, experts, mtp: plan.mtp };
        let reservation = match self.weights.take() {
            Some(mut it) if it.fingerprint == fingerprint => {
                if it.executor.set_limits(limits) {
                    return Ok(Weights { lease, ..it });
                }
                it.reservation
            }
            Some(outdated) => outdated.reservation,
            None => fresh,
        };
        let executor =
            Executor::new(self.site.backend.for_model(), source, limits).map_err(load_failure)?;
        let store = |_| B::Experts::new(&executor, self.site.compute.waker());
        let experts = plan.experts.as_ref().map(store).transpose()?;
        Ok(Weights { executor, experts, fingerprint, lease, reservation })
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

    /// Loads on a thread of its own, so that other models' steps go on. A newer order stops it.
    async fn load(
        &mut self,
        mut weights: Weights<B>,
        order: &Assignment,
        bytes: u64,
    ) -> Result<(), Failure> {
        let order = order.clone();
        let orders = self.orders.clone();
        let reporter = Arc::clone(&self.reporter);
        let shared = Arc::clone(&self.shared);
        let load = tokio::task::spawn_blocking(move || {
            let progress = |activity: &str, done_bytes, total_bytes| {
                let activity = || activity.into();
                reporter.progress(&order, || Progress {
                    activity: activity(),
                    done_bytes,
                    total_bytes,
                });
                if is_replaced(&orders) {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            let loaded = weights.load(&order, bytes, &shared, progress);
            (weights, loaded)
        });
        let (weights, loaded) = load.await.map_err(|_| crashed())?;
        self.weights = Some(weights);
        loaded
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
