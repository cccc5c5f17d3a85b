//! The machine's memory bandwidth and peak arithmetic rates, with which benchmarks compare their speeds.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::Cpu;
use crate::kernels::READ_PATTERNS;
use crate::memory::Arena;

const READ_BYTES: usize = 1 << 30;
const PIECE_BYTES: usize = 8 << 20;
const DOT_PIECES: usize = 256;
const DOT_ROUNDS: usize = 50_000;

/// The best rates that a [`Cpu`]'s threads reach together.
#[derive(Clone, Copy, Debug)]
pub struct Roofline {
    /// The rate of the fastest of several ways to read 1 GiB, on huge pages where the system gives
    /// them.
    pub read_bytes_per_second: f64,
    /// The rate of independent integer dot products on registers. A multiply-add counts as two
    /// operations.
    pub int8_operations_per_second: f64,
    /// The same for fused multiply-adds of f32.
    pub f32_operations_per_second: f64,
}

impl Roofline {
    /// Measures the machine, which takes under a second.
    ///
    /// # Errors
    ///
    /// Fails if the system refuses the memory to read.
    pub fn measure(cpu: &Cpu) -> io::Result<Self> {
        let mut bytes = Arena::default().take(READ_BYTES)?;
        bytes.fill(1);
        let kernels = &*cpu.kernels;
        let pool = &mut cpu.state().pool;
        let mut rate = |items, work: &(dyn Fn(usize) -> usize + Sync)| {
            let start = Instant::now();
            let next = AtomicUsize::new(0);
            let done = AtomicUsize::new(0);
            pool.run(items, &|_, _| _ = done.fetch_add(work(next.fetch_add(1, Relaxed)), Relaxed));
            done.into_inner() as f64 / start.elapsed().as_secs_f64()
        };
        let int8 = rate(DOT_PIECES, &|_| kernels.spin_dots(DOT_ROUNDS));
        let float = rate(DOT_PIECES, &|_| kernels.spin_multiply_adds(DOT_ROUNDS));
        let read = (0..READ_PATTERNS).map(|pattern| {
            rate(READ_BYTES / PIECE_BYTES, &|piece| {
                kernels.read_memory(&bytes[piece * PIECE_BYTES..][..PIECE_BYTES], pattern);
                PIECE_BYTES
            })
        });
        let read = read.fold(0.0, f64::max);
        Ok(Self {
            read_bytes_per_second: read,
            int8_operations_per_second: int8,
            f32_operations_per_second: float,
        })
    }
}
