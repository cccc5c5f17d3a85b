//! The trait that every kind of device implements.

use std::sync::Arc;

use covey_backend::{KvType, WeightShape};
use covey_model::{Spec, Timing, spec::Layer};

use crate::{DeviceError, Footprint, ModelRunner, Unsupported, Waker};

/// A processor that can run some of a model's layers: a CPU, a GPU or an NPU.
///
/// A device says what it has kernels for and what a model would cost it, from the model's spec
/// alone, so that a plan can be made before any weight is fetched.
pub trait Device: Send + Sync {
    /// Returns the facts about the device that do not change while it is open.
    fn info(&self) -> &DeviceInfo;

    /// Returns how much memory all models together may take on the device now, if it has a limit
    /// of its own. A device may offer less than [`DeviceInfo::limit`] after its driver has refused
    /// an allocation.
    ///
    /// # Errors
    ///
    /// Fails if the device can no longer be used at all.
    fn usable_bytes(&self) -> Result<Option<u64>, DeviceError> {
        Ok(self.info().limit.map(|limit| limit.bytes))
    }

    /// Checks that the device has kernels for a layer's operations, with its KV stored as
    /// `kv_type`. The types of the layer's weights are left to
    /// [`supports_weight`](Self::supports_weight).
    ///
    /// # Errors
    ///
    /// Names the first thing that the device lacks.
    fn supports_layer(&self, layer: &Layer, kv_type: KvType) -> Result<(), Unsupported>;

    /// Checks that the device can multiply by a weight matrix.
    ///
    /// # Errors
    ///
    /// Names what the device lacks.
    fn supports_weight(&self, shape: WeightShape) -> Result<(), Unsupported>;

    /// Works out the memory that a model takes on the device, for steps of up to `max_rows`
    /// tokens. The sizes of parts that the device does not support are never read.
    ///
    /// # Errors
    ///
    /// Fails if the model is one that the device should run and cannot, such as a damaged one.
    fn footprint(&self, spec: &Spec, max_rows: usize) -> Result<Footprint, DeviceError>;

    /// Measures each layer of `spec` and its head, with at most `budget_bytes` of weights in memory
    /// at once. The call blocks, and no step runs on the device meanwhile.
    ///
    /// `spec` holds only layers that the device supports, but their routed experts and the head
    /// may have weights that it does not. Those parts may be timed on any similar weights.
    ///
    /// # Errors
    ///
    /// Fails if the budget is too small, or if the device faults.
    fn time(&self, spec: &Spec, kv_type: KvType, budget_bytes: u64) -> Result<Timing, DeviceError>;

    /// Returns the time that it takes to hand the device some work and read the result back. The
    /// call may block.
    ///
    /// # Errors
    ///
    /// Fails if the device faults.
    fn wait_us(&self) -> Result<f64, DeviceError> {
        Ok(0.0)
    }

    /// Returns the same device as it sizes and times weights in [`WeightLayout::Wide`], if it has that
    /// layout. A runner takes its layout from its [`ShardConfig`](crate::ShardConfig).
    ///
    /// [`WeightLayout::Wide`]: covey_backend::WeightLayout::Wide
    fn wide(&self) -> Option<Arc<dyn Device>> {
        None
    }

    /// Keeps the device ready to compute at once. The thread that drives it calls this every few
    /// microseconds while it polls for a peer's message.
    fn keep_awake(&self) {}

    /// Makes a runner that holds nothing yet. Each stage on the device has a runner of its own.
    fn new_runner(&self, waker: Waker) -> Box<dyn ModelRunner>;
}

/// The facts about a device that do not change while it is open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The lower-case word for this kind of device, such as `gpu`. Users name the device
    /// `NODE/gpu`, and a second one `NODE/gpu2`. The word is only ever shown, and nothing is decided by it.
    pub kind: &'static str,
    /// The name that status shows for a stage on the device.
    pub name: String,
    /// Everything but the model that the device's speed depends on, such as its driver. Measured
    /// times are stored under this text.
    pub fingerprint: String,
    /// The memory that the device's allocations come from.
    pub pool: MemoryPool,
    /// The most that models may take on the device. A dedicated pool must have a limit.
    pub limit: Option<MemoryLimit>,
    /// Whether the user wants the device to get every layer that it can run and hold, even where
    /// another device is faster.
    pub is_forced: bool,
    /// Whether a running stage's KV can move to or from the device. That needs room for the old
    /// and the new pages at once, so pages must take their memory only when they are written.
    pub can_migrate_kv: bool,
    /// Whether the device's results are only close to the reference arithmetic's, and not the same
    /// bits. The KV that such a device writes is never shared with a plan that has other stages.
    pub is_approximate: bool,
    /// Whether the device can be one rank of a tensor group. Its footprints then say how they split.
    pub can_be_rank: bool,
}

/// Where a device's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryPool {
    /// The machine's main memory. The CPU and all integrated devices share it, under one cap.
    Host,
    /// Memory that only this device uses.
    Dedicated,
}

/// A cap on the memory that all models together take on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The size of the cap.
    pub bytes: u64,
    /// The command-line flag that raises the cap, for messages to name.
    pub flag: &'static str,
}
