//! Makes a device's memory match the latest assignment of one shard position.
//!
//! A shard's whole size is reserved before its file is downloaded or converted, and that work then
//! stays within the reservation.
//!
//! - `decisions`: what an assignment takes and what it can reuse, with no I/O.
//! - `residency`: the model runner between assignments, and the reservations that pay for it.
//! - `reporter`: tells the stage worker how far a load has come.

mod decisions;
mod reporter;
mod residency;

use std::{ops::ControlFlow, sync::Arc};

use covey_formats::{Header, TensorSource};
use covey_model::LoadError;
use covey_proto::{
    Failure,
    peer::{
        Plan, Progress,
        stage_report::{Ready, State},
    },
};
use decisions::{Requirements, continues_download, inherits_kv, model_changed};
pub(super) use reporter::{Reporter, ShardStateChanged};
use residency::Residency;
use tokio::sync::watch;

use super::{
    assignments::Assignment,
    compute::crashed,
    resources::{LocalDevice, Resources},
    shard::LoadedShard,
};
use crate::{
    failures::{device_failure, load_failure},
    kv::{GrantPool, PoolReader},
    weights::{AcquiredWeights, Digest},
};

/// An assignment that only fetches weights reserves this much for its buffers, if so much is free.
const FETCH_BYTES: u64 = 64 << 20;

/// Loads the shards that are assigned to one position on one device, one after another.
pub(super) struct ShardLoader {
    resources: Arc<Resources>,
    local: Arc<LocalDevice>,
    /// The position's latest assignment. `None` releases the position.
    assignments: watch::Receiver<Option<Assignment>>,
    reporter: Arc<Reporter>,
    resident: Residency,
}

impl ShardLoader {
    pub fn new(
        resources: Arc<Resources>,
        local: Arc<LocalDevice>,
        assignments: watch::Receiver<Option<Assignment>>,
        reporter: Reporter,
    ) -> Self {
        let resident = Residency::new(Arc::clone(&local), &resources.host_budget);
        Self { resources, local, assignments, reporter: Arc::new(reporter), resident }
    }

    /// Carries out each assignment in turn. It returns at a release, with nothing left in memory.
    pub async fn run(mut self) {
        loop {
            let Some(assignment) = self.assignments.borrow_and_update().clone() else { return };
            self.serve(&assignment).await;
        }
    }

    /// Returns once there is a newer assignment, and this one's shard runs no more steps.
    async fn serve(&mut self, assignment: &Assignment) {
        let state = match self.install(assignment).await {
            Ok(()) => {
                self.log_ready(assignment);
                State::Ready(Ready {})
            }
            Err(failure) => {
                self.resident.free_kv();
                self.resident.host_memory.shrink_to(0);
                // The weights that were loaded so far may serve the newer assignment.
                if is_replaced(&self.assignments) {
                    return;
                }
                self.give_up(failure)
            }
        };
        self.reporter.report(assignment.epoch, state);
        if self.assignments.changed().await.is_err() {
            // The worker has gone, and this task is about to be dropped.
            std::future::pending::<()>().await;
        }
        let key = assignment.key();
        let retired = self.local.compute.call(move |shards| shards.remove(&key)).await;
        self.resident.take_back(retired.ok().flatten(), assignment.epoch);
    }

    fn log_ready(&self, assignment: &Assignment) {
        let pipeline = &self.reporter.pipeline;
        if assignment.plan.is_fetch_only {
            tracing::info!("fetched a part of {pipeline}");
            return;
        }
        let layers = assignment.stage.map(|_| tracing::field::debug(&assignment.layers));
        let experts = assignment.share().map(|(share, _)| share.experts.len());
        let Assignment { rank, .. } = assignment;
        let rank = (!rank.is_alone()).then(|| rank.index());
        let device = tracing::field::display(&self.local.label);
        tracing::info!(layers, rank, experts, device, "holding a part of {pipeline}");
    }

    /// Frees the weights of a failed load, and says whether the device or the node is to blame. The
    /// coordinator keeps a node whose device failed, and profiles it again.
    fn give_up(&mut self, failure: Failure) -> State {
        let fault = self.resident.runner().check().err().map(device_failure);
        let cause = fault.as_ref().unwrap_or(&failure);
        tracing::warn!("cannot load {}: {cause}", self.reporter.pipeline);
        self.resident.free_weights();
        fault.map_or(State::Failed(failure), State::DeviceFailed)
    }

    /// Loads an assignment's shard, and hands it to the device's compute thread.
    async fn install(&mut self, assignment: &Assignment) -> Result<(), Failure> {
        if !inherits_kv(assignment, self.resident.kv_epoch) {
            self.resident.free_kv();
        }
        let header = self.header(&assignment.plan).await?;
        let needs = Requirements::new(&*self.local.device, header, assignment)?;
        if assignment.plan.is_fetch_only {
            let _buffers = self.local.budget.reserve_up_to(FETCH_BYTES);
            return self.acquire_weights(assignment, &needs).await.map(drop);
        }
        self.local.budget.check(needs.device_bytes())?;
        let (source, digest) = self.open_weights(assignment, &needs).await?;
        self.load_weights(assignment, source, needs.resident_bytes).await?;
        self.resident.host_memory.grow_to(needs.host_bytes).await?;

        let mut passes = 0;
        if assignment.stage.is_some() {
            self.open_kv(assignment, &needs).await?;
            let max_passes = assignment.concurrent_steps;
            passes =
                self.resident.run_blocking(move |runner, _| runner.warm_up(max_passes)).await?;
        }
        let counts = self.resources.histories.of(&digest, needs.expert_count);
        let exports = self.resident.exports.take();
        let shard =
            LoadedShard::new(self.resident.take_runner(), assignment, exports, passes, counts);
        let key = assignment.key();
        self.local.compute.call(move |shards| drop(shards.insert(key, shard))).await
    }

    /// Returns the header that was read for the profile, or reads it again after a restart.
    async fn header(&self, plan: &Plan) -> Result<Arc<Header>, Failure> {
        let store = &self.resources.store;
        match store.header(&plan.model_revision().header_digest, &[]).await {
            Ok(header) => Ok(header),
            Err(_) => Ok(store.describe(plan.model_revision(), drop).await?.header),
        }
    }

    /// Reserves the shard's memory, and then opens the plan's file. Weights that the shard cannot
    /// reuse are freed as soon as that is known.
    async fn open_weights(
        &mut self,
        assignment: &Assignment,
        needs: &Requirements,
    ) -> Result<(Arc<dyn TensorSource>, Digest), Failure> {
        let digest = &assignment.plan.model_revision().header_digest;
        let held = self.resident.fingerprint.as_ref();
        let is_same_model = held.is_some_and(|held| held.digest[..] == *digest);
        if !is_same_model || !self.resident.runner().can_keep(&assignment.shard_config()) {
            self.resident.free_weights();
        }
        // Pieces that only the last assignment read may make way on the disk for this one's.
        self.resident.lease = None;
        self.resident.weights_memory.grow_to(needs.resident_bytes).await?;
        let AcquiredWeights { source, fingerprint, lease } =
            self.acquire_weights(assignment, needs).await?;
        // Two files may have one header and different weights.
        if self.resident.fingerprint.as_ref() != Some(&fingerprint) {
            self.resident.runner().unload();
        }
        let digest = fingerprint.digest;
        self.resident.fingerprint = Some(fingerprint);
        self.resident.lease = lease;
        Ok((source, digest))
    }

    /// Downloads, converts or opens the weights that a shard reads. It stops early once the latest
    /// assignment has no use for them.
    async fn acquire_weights(
        &self,
        assignment: &Assignment,
        needs: &Requirements,
    ) -> Result<AcquiredWeights, Failure> {
        let model_revision = assignment.plan.model_revision();
        let reporter = Arc::clone(&self.reporter);
        let latest = self.assignments.clone();
        let on_progress = move |progress| {
            if let Some(latest) = &*latest.borrow() {
                reporter.report_progress(latest.epoch, || progress);
            }
        };
        let is_unwanted = |latest: &Option<Assignment>| {
            latest.as_ref().is_none_or(|latest| !continues_download(assignment, latest))
        };
        let header = Arc::clone(&needs.header);
        let extents = needs.extents.clone();
        let acquire = self.resources.store.acquire(model_revision, header, extents, on_progress);
        let mut assignments = self.assignments.clone();
        let acquired = tokio::select! {
            acquired = acquire => acquired?,
            _ = assignments.wait_for(is_unwanted) => return Err(load_failure(LoadError::Abandoned)),
        };
        if acquired.fingerprint.digest[..] != model_revision.header_digest {
            return Err(model_changed(&assignment.plan));
        }
        Ok(acquired)
    }

    /// Has the runner free the weights that it no longer needs, and load the rest into
    /// `resident_bytes`. A newer assignment stops the load.
    async fn load_weights(
        &mut self,
        assignment: &Assignment,
        source: Arc<dyn TensorSource>,
        resident_bytes: u64,
    ) -> Result<(), Failure> {
        let epoch = assignment.epoch;
        let config = assignment.shard_config();
        let assignments = self.assignments.clone();
        let reporter = Arc::clone(&self.reporter);
        let resources = Arc::clone(&self.resources);
        let on_progress = move |activity: &str, done_bytes, total_bytes| {
            let progress = || Progress { activity: activity.into(), done_bytes, total_bytes };
            reporter.report_progress(epoch, progress);
            if is_replaced(&assignments) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let load = self.resident.run_blocking(move |runner, memory| {
            runner.load(source, &config, &mut |done_bytes, total_bytes| {
                // The runner frees what it no longer needs before it reads anything.
                memory.shrink_to(resident_bytes);
                on_progress("loading", done_bytes, total_bytes)
            })?;
            memory.shrink_to(resident_bytes);
            let Some(experts) = runner.experts() else { return Ok(()) };
            experts.load((resources.headroom_bytes)(), &mut |done_bytes, total_bytes| {
                on_progress("loading experts", done_bytes, total_bytes)
            })
        });
        load.await
    }

    /// Has the KV-cache owner grant the stage's pool, and makes it.
    async fn open_kv(
        &mut self,
        assignment: &Assignment,
        needs: &Requirements,
    ) -> Result<(), Failure> {
        let local = Arc::clone(&self.local);
        let key = assignment.key();
        let reader: Arc<PoolReader> = Arc::new(move |query| {
            let local = Arc::clone(&local);
            Box::pin(async move {
                let read =
                    local.compute.call(move |shards| shards.get(&key)?.read_exported(&query));
                read.await.ok().flatten()
            })
        });
        let request = GrantPool {
            budget: self.local.budget.clone(),
            bytes: needs.kv_bytes.saturating_sub(self.resident.kv_bytes()),
            reader,
        };
        let lease = self.resources.kv_owner.send(request).await.map_err(|_| crashed())??;
        self.resident.snapshot_exports(assignment).await?;
        self.resident.open_kv(assignment, needs.kv_type, lease)
    }
}

fn is_replaced(assignments: &watch::Receiver<Option<Assignment>>) -> bool {
    assignments.has_changed().unwrap_or(true)
}
