//! SIMD kernels and the compute thread pool. Every instruction set and thread count gives the bits
//! of [`covey_backend::Scalar`].
//!
//! - `cpu`: the [`Cpu`] backend.
//! - `matmul`, `feed_forward`, `attention`, `delta`: how its large operations are split among
//!   threads.
//! - `shard`: the operations that only a rank of a tensor group needs.
//! - `workers`, `pool`: the compute threads, and the kernels that they run.
//! - `kernels`: the inner loops, written once for all instruction sets.
//! - `simd`, `isa`: each instruction set's vectors, and its name.
//! - `weight`, `kv`, `packed`, `matrix`, `routes`: how weights, the KV cache, activations and
//!   expert choices lie in memory.
//! - `memory`: huge pages for weights.
//! - [`heap`]: the allocator settings that make freed memory leave the process.
//! - `roofline`: the machine's memory bandwidth and peak arithmetic rates.
//! - `thread_count`: how many threads are fastest.
//!
//! ```
//! use covey_backend::{Backend, Projection, WeightShape};
//! use covey_cpu::{Cpu, Isa};
//! use covey_formats::BlockType;
//!
//! let cpu = Cpu::new(2, Isa::best())?;
//!
//! // A weight is read in the file's format, and repacked for the instruction set.
//! let file: Vec<u8> = [1.0f32, 2.0, 3.0, 4.0].into_iter().flat_map(f32::to_le_bytes).collect();
//! let shape = WeightShape { ty: BlockType::F32, rows: 2, columns: 2 };
//! let weight = cpu.load_weight(shape, &mut |rows, bytes| {
//!     bytes.copy_from_slice(&file[rows.start * shape.row_bytes()..rows.end * shape.row_bytes()]);
//!     Ok(())
//! })?;
//!
//! let mut input = cpu.new_buffer();
//! let mut output = cpu.new_buffer();
//! cpu.upload(&[10.0, 1.0], 2, &mut input);
//! cpu.matmul(&input, &mut [Projection::new(&weight, &mut output)]);
//!
//! let mut values = Vec::new();
//! cpu.read(&output, &mut values);
//! assert_eq!(values, [12.0, 34.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

/// Repeats a block with `$index` bound to each constant, for loops that the compiler might not
/// unroll.
macro_rules! unrolled {
    ($index:ident in [$($value:literal),*] $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}

mod attention;
mod cpu;
mod delta;
mod feed_forward;
pub mod heap;
mod isa;
mod kernels;
mod kv;
mod matmul;
mod matrix;
mod memory;
mod packed;
mod pool;
mod roofline;
mod routes;
mod shard;
mod simd;
#[cfg(test)]
mod tests;
mod thread_count;
mod weight;
mod workers;

pub use cpu::{Cpu, CpuError};
pub use isa::{Isa, IsaError};
pub use roofline::Roofline;
pub use thread_count::{fastest_threads, usable_cores};
