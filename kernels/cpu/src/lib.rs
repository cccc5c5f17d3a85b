//! SIMD kernels and the compute thread pool. Every instruction set and thread count gives the bits
//! of [`covey_backend::Scalar`].
//!
//! - `cpu`: the [`Cpu`] backend.
//! - `products`, `attention`, `delta`: how its large operations are shared among threads.
//! - `kernels`: the inner loops, written once for all instruction sets.
//! - `simd`, `isa`: each instruction set's vectors, and its name.
//! - `weight`, `kv`, `packed`, `matrix`: how weights, cached tokens and activations lie in memory.
//! - `memory`: huge pages for weights.
//! - [`heap`]: makes freed memory leave the process.
//! - `pool`: the compute threads.
//! - `limits`: the machine's memory bandwidth and int8 peak.

mod attention;
mod cpu;
mod delta;
pub mod heap;
mod isa;
mod kernels;
mod kv;
mod limits;
mod matrix;
mod memory;
mod packed;
mod pool;
mod products;
mod simd;
#[cfg(test)]
mod tests;
mod weight;

pub use cpu::{Cpu, CpuError};
pub use isa::{Isa, IsaError};
pub use limits::Roofline;

/// The physical cores that this process may use, given its affinity and its cgroup's quota.
pub fn default_threads() -> usize {
    num_cpus::get_physical().min(num_cpus::get())
}
