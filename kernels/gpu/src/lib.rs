//! Kernels for GPUs, through wgpu. They follow [`covey_backend::Scalar`] within a tolerance.
//!
//! [`open_all`] lists a machine's GPUs, and makes a [`WgpuDevice`] of each that passes its check. Each
//! user of a device takes a [`Gpu`], which is a backend.
//!
//! - `adapter`, `free_memory`: the machine's GPUs.
//! - `device`: one that is open: its memory, its pipelines, and whether it is lost.
//! - `check`, `cases`: the comparison with the scalar reference that it must pass.
//! - `gpu`: the [`Gpu`] backend.
//! - `rows`, `products`, `experts`, `attention`: how its operations become dispatches.
//! - `prepared`: rows in the form that products read.
//! - `recorder`, `submission`, `bindings`: those dispatches, until something is read; and their way
//!   to the device.
//! - `kernel`: which files of `shaders/` make each kernel.
//! - `buffer`, `weight`, `format`, `kv`: how activations, weights and cached tokens lie in memory.
//! - `yardstick`, `profile`: the device's limits, and the time of each kernel.
//! - `error`: why a GPU cannot be used.

mod adapter;
mod attention;
mod bindings;
mod buffer;
mod cases;
mod check;
mod device;
mod error;
mod experts;
mod format;
mod free_memory;
mod gpu;
mod gpu_device;
mod kernel;
mod kv;
mod prepared;
mod products;
mod profile;
mod recorder;
mod rows;
mod runner;
mod submission;
#[cfg(test)]
mod tests;
mod weight;
mod yardstick;

pub use adapter::{Adapter, Features, Info, Kind, adapters, may_have_gpu};
pub use check::open_all;
pub use device::{Counts, Options, WgpuDevice};
pub use error::GpuError;
pub use experts::PendingRoutes;
pub use gpu::Gpu;
pub use gpu_device::GpuDevice;
pub use profile::KernelTime;
pub use recorder::Pending;
pub use yardstick::GpuRoofline;
