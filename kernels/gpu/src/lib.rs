//! GPU kernels, through wgpu. They follow [`covey_backend::Scalar`] within a tolerance.
//!
//! [`open_all`] lists a machine's GPUs, and makes a [`WgpuDevice`] of each that passes its check.
//! [`GpuDevice`] offers one to the rest of Covey as a [`covey_device::Device`]. Each user of a device
//! takes a [`Gpu`], which is a backend.
//!
//! - `adapter`, `free_memory`: the machine's GPUs.
//! - `device`: an open GPU: its memory, its pipelines, and whether it is lost.
//! - `check`, `cases`: the comparison with the scalar reference that a GPU must pass.
//! - `gpu_device`, `runner`: what a GPU supports and costs, and how it runs a stage.
//! - `gpu`: the [`Gpu`] backend.
//! - `rows`, `matmul`, `experts`, `attention`: how its operations become dispatches.
//! - `prepared`: rows in the form that matrix products read.
//! - `command`, `recorder`: those dispatches, which are recorded until something is read.
//! - `submission`, `bindings`: how recorded commands reach the device.
//! - `kernel`: which files of `shaders/` make each kernel.
//! - `buffer`, `weight`, `format`, `kv`: how activations, weights and the KV cache lie in memory.
//! - `roofline`, `profile`: the device's limits, and the time of each kernel.
//! - `error`: why a GPU cannot be used.
//!
//! ```no_run
//! use covey_backend::Backend;
//! use covey_gpu::{Gpu, adapters};
//!
//! let adapter = adapters().into_iter().next().ok_or("this machine has no GPU")?;
//! let gpu = Gpu::new(&adapter.open_checked(256 << 20)?);
//!
//! // Operations are only recorded. They run when a buffer is read.
//! let mut logits = gpu.new_buffer();
//! gpu.upload(&[1.0, 100.0], 2, &mut logits);
//! gpu.soft_cap(30.0, &mut logits);
//! let mut values = Vec::new();
//! gpu.read(&logits, &mut values);
//!
//! // After a fault, reads give NaNs, so a result counts only once this has succeeded.
//! gpu.finish()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod adapter;
mod attention;
mod bindings;
mod buffer;
mod cases;
mod check;
mod command;
mod device;
mod error;
mod experts;
mod format;
mod free_memory;
mod gpu;
mod gpu_device;
mod kernel;
mod kv;
mod matmul;
mod prepared;
mod profile;
mod recorder;
mod roofline;
mod rows;
mod runner;
mod submission;
#[cfg(test)]
mod tests;
mod weight;

pub use adapter::{Adapter, Features, Info, Kind, adapters, may_have_gpu};
pub use check::open_all;
pub use command::Pending;
pub use device::{Counts, Options, WgpuDevice};
pub use error::GpuError;
pub use experts::PendingRoutes;
pub use gpu::Gpu;
pub use gpu_device::GpuDevice;
pub use profile::KernelTime;
pub use roofline::GpuRoofline;
