//! What the runtime asks of a device, whatever its kind.

#![forbid(unsafe_code)]

mod cpu;
mod device;
mod error;
mod footprint;
mod profile;
mod runner;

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
