//! What a loader keeps in its device's memory from one assignment to the next, with the reservations
//! that pay for it.

use std::sync::Arc;

use covey_backend::KvType;
use covey_device::{ModelRunner, RunnerError};
use covey_proto::{Epoch, Failure};

use crate::{
    budget::{Budget, Reservation},
    failures::runner_failure,
    kv::{ExportTable, KvLease},
    stage::{
        assignments::Assignment, compute::crashed, resources::LocalDevice, shard::LoadedShard,
    },
    weights::{PieceLease, WeightsFingerprint},
};

/// A model runner, and the memory that is reserved for it.
///
/// Bytes are reserved before they are allocated, and given back only after they are freed.
pub(super) struct Residency {
    local: Arc<LocalDevice>,
    /// The runner is absent until it is first needed, and while another thread has it. It is declared
    /// before the reservations, so that it is dropped first.
    runner: Option<Box<dyn ModelRunner>>,
    /// The file that the runner's weights were read from.
    pub fingerprint: Option<WeightsFingerprint>,
    /// The lease keeps the cached pieces that the runner reads, if it reads pieces.
    pub lease: Option<PieceLease>,
    /// The epoch whose steps wrote the runner's KV.
    pub kv_epoch: Option<Epoch>,
    /// The table says which blocks of that KV hold which content keys. It goes to the compute thread
    /// with the runner.
    pub exports: Option<ExportTable>,
    pub weights_memory: Reservation,
    kv_lease: Option<KvLease>,
    pub host_memory: Reservation,
}

impl Residency {
    pub fn new(local: Arc<LocalDevice>, host_budget: &Budget) -> Self {
        Self {
            runner: None,
            fingerprint: None,
            lease: None,
            kv_epoch: None,
            weights_memory: local.budget.empty(),
            exports: None,
            kv_lease: None,
            host_memory: host_budget.empty(),
            local,
        }
    }

    /// Returns the runner, which is made now if there is none.
    pub fn runner(&mut self) -> &mut dyn ModelRunner {
        let runner = self.take_runner();
        &mut **self.runner.insert(runner)
    }

    /// Gives the runner away. Its memory stays reserved until [`take_back`](Self::take_back).
    pub fn take_runner(&mut self) -> Box<dyn ModelRunner> {
        let LocalDevice { device, compute, .. } = &*self.local;
        self.runner.take().unwrap_or_else(|| device.new_runner(compute.waker()))
    }

    /// Takes back what the compute thread had under `epoch`. It has no shard to give if that was
    /// never installed, or was lost in a panic with all that it held.
    pub fn take_back(&mut self, shard: Option<LoadedShard>, epoch: Epoch) {
        self.host_memory.shrink_to(0);
        if let Some((runner, exports)) = shard.map(LoadedShard::into_parts) {
            self.runner = Some(runner);
            self.exports = exports;
            self.kv_epoch = Some(epoch);
        } else if self.runner.is_none() {
            self.free_kv();
            self.free_weights();
        }
    }

    /// The bytes that are reserved for the runner's KV.
    pub fn kv_bytes(&self) -> u64 {
        self.kv_lease.as_ref().map_or(0, KvLease::bytes)
    }

    /// Copies the exported blocks that the next pool will not keep in place.
    pub async fn snapshot_exports(&mut self, assignment: &Assignment) -> Result<(), Failure> {
        let Some(mut exports) = self.exports.take() else { return Ok(()) };
        let assignment = assignment.clone();
        let budget = self.local.budget.clone();
        let copy = self.run_blocking(move |runner, _| {
            assignment.snapshot_exports(runner, &mut exports, &budget);
            Ok(exports)
        });
        self.exports = Some(copy.await?);
        Ok(())
    }

    /// Makes the KV of the loaded layers, with what the runner already has of them. `lease` pays for
    /// the rest.
    pub fn open_kv(
        &mut self,
        assignment: &Assignment,
        kv_type: KvType,
        mut lease: KvLease,
    ) -> Result<(), Failure> {
        if let Some(earlier) = self.kv_lease.take() {
            lease.absorb(earlier);
        }
        self.kv_lease = Some(lease);
        let runner = self.runner.as_deref_mut().ok_or_else(crashed)?;
        self.exports = Some(assignment.open_kv(runner, kv_type, self.exports.take())?);
        Ok(())
    }

    pub fn free_weights(&mut self) {
        self.runner().unload();
        self.fingerprint = None;
        self.lease = None;
        self.weights_memory.shrink_to(0);
    }

    pub fn free_kv(&mut self) {
        self.runner().close_kv();
        self.kv_epoch = None;
        self.exports = None;
        self.kv_lease = None;
    }

    /// Lends the runner and its weights' reservation to a thread that may block, so that the steps of
    /// other models go on meanwhile.
    pub async fn run_blocking<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut dyn ModelRunner, &mut Reservation) -> Result<T, RunnerError>
        + Send
        + 'static,
    ) -> Result<T, Failure> {
        let mut runner = self.take_runner();
        let mut memory = std::mem::replace(&mut self.weights_memory, self.local.budget.empty());
        let task = tokio::task::spawn_blocking(move || {
            let outcome = work(&mut *runner, &mut memory);
            (runner, memory, outcome)
        });
        let (runner, memory, outcome) = task.await.map_err(|_| crashed())?;
        self.runner = Some(runner);
        self.weights_memory = memory;
        outcome.map_err(runner_failure)
    }
}
