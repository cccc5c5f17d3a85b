//! SIMD kernels and the compute thread pool.

mod cpu;
mod isa;

pub use cpu::{Cpu, CpuError};
pub use isa::{Isa, IsaError};

/// The physical cores that this process may use, given its affinity and its cgroup's quota.
pub fn default_threads() -> usize {
    num_cpus::get_physical().min(num_cpus::get())
}
