//! What the runtime asks of a device, whatever its kind.
//!
//! A [`Device`] says what it supports of a model and what that would cost it, and makes the
//! [`ModelRunner`] that loads layers and runs steps. The actors, the coordinator and the planner know
//! devices only through these two traits. There is no protobuf and no async code here.
//!
//! - `device`: the [`Device`] trait, and the facts that describe a device.
//! - `profile`: the profiler, which gathers a device's answers into a [`Profile`].
//! - `footprint`: a model's memory on a device, and the one sum that sizes a stage.
//! - `split`: how that memory, and a model's time and traffic, divide among a tensor group.
//! - `runner`: the [`ModelRunner`] trait, and its implementation for any backend of the executor.
//! - `cpu`: the CPU as a device. GPUs are in `covey-gpu`.
//! - `error`: what a device has no kernels for, and why it failed.
//!
//! A node profiles a model on each device before the model is placed:
//!
//! ```
//! use covey_backend::KvType;
//! use covey_cpu::{Cpu, Isa};
//! use covey_device::{CpuDevice, Device, Profile};
//! use covey_model::{Spec, Synthetic};
//!
//! let device: &dyn Device = &CpuDevice::new(Cpu::new(1, Isa::best())?);
//! let spec = Spec::from_header(&Synthetic::dense().header()?)?;
//!
//! let mut profile = Profile::new(device, &spec, KvType::F16, 256)?;
//! if let Some(supported) = profile.supported_layers(&spec) {
//!     profile.set_timing(&device.time(&supported, KvType::F16, 16 << 20)?);
//! }
//! assert!(profile.layers[0].time.decode_us > 0.0);
//!
//! // The planner counts this much for a stage of the first two layers, and the loader reserves it.
//! let stage_bytes = profile.footprint.stage_bytes(0..2, false, None);
//! assert!(stage_bytes > profile.footprint.scratch_bytes);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod cpu;
mod device;
mod error;
mod footprint;
mod profile;
mod runner;
mod split;

pub use cpu::{CpuDevice, cpu_brand};
pub use device::{Device, DeviceInfo, MemoryLimit, MemoryPool};
pub use error::{DeviceError, Unsupported};
pub use footprint::{Footprint, LayerFootprint, activation_bytes_per_token};
pub use profile::{LayerProfile, Profile};
pub use runner::{
    CallId, CallResults, DryStep, ExecutorRunner, ExpertChoice, ExpertHits, ExpertLayer,
    ExpertRequest, ExpertRunner, ExpertShape, ExpertShare, ExpertStore, Finished, ModelRunner,
    OnProgress, PassId, RunnerBackend, RunnerError, Selections, ShardConfig, Tier, TieredStore,
    Tiers, Waker,
};
pub use split::{GatherSize, LayerSplit, Split, SplitPart};
