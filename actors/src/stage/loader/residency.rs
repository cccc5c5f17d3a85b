//! What a loader keeps in its device's memory from one assignment to the next, with the reservations
//! that pay for it.

use std::sync::Arc;

use covey_device::{ModelRunner, RunnerError};
use covey_proto::{Epoch, Failure};

use crate::{
    budget::{Budget, Reservation},
    failures::runner_failure,
    kv::Grant,
    stage::{compute::crashed, resources::LocalDevice},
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
    pub weights_memory: Reservation,
    pub kv_memory: Reservation,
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
            kv_memory: local.budget.empty(),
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

    /// Takes back what the compute thread had under `epoch`. It has no runner to give if the shard was
    /// never installed, or was lost in a panic with all that it held.
    pub fn take_back(&mut self, runner: Option<Box<dyn ModelRunner>>, epoch: Epoch) {
        self.host_memory.shrink_to(0);
        if runner.is_some() {
            self.runner = runner;
            self.kv_epoch = Some(epoch);
        } else if self.runner.is_none() {
            self.free_kv();
            self.free_weights();
        }
    }

    /// Makes the KV that `grant` pays for, and returns the layers whose state is new.
    pub fn open_kv(&mut self, grant: Grant) -> Result<Vec<usize>, Failure> {
        let runner = self.runner.as_deref_mut().ok_or_else(crashed)?;
        grant.open(runner, &mut self.kv_memory).map_err(runner_failure)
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
        self.kv_memory.shrink_to(0);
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
