//! How fast a device reads its memory, which benchmarks compare speeds with, and how long a wait takes.

use std::sync::Arc;
use std::time::Instant;

use crate::buffer::Buffer;
use crate::format::QUAD_BYTES;
use crate::kernel::{Kernel, PROBE_ROUNDS, THREADS};
use crate::recorder::{Dispatch, Place, Recorder};
use crate::{Device, GpuError};

/// Far more than any cache holds, in blocks that every adapter allows.
const BLOCKS: usize = 16;
const BLOCK_BYTES: usize = 32 << 20;
const RUNS: usize = 5;

impl Device {
    /// The median time to hand it a row, run a kernel on that and read it back.
    ///
    /// # Errors
    ///
    /// If the memory is refused, or the device is lost.
    pub fn measure_wait_us(self: &Arc<Self>) -> Result<f64, GpuError> {
        let (mut recorder, mut row) = (Recorder::new(Arc::clone(self)), Buffer::default());
        let mut times = [(); 3 * RUNS].map(|()| {
            let start = Instant::now();
            recorder.fill(&[1.0; THREADS], THREADS, &mut row);
            recorder.soft_cap(1.0, &row);
            recorder.request(&row);
            recorder.finish();
            start.elapsed()
        });
        times.sort_unstable();
        recorder.fault.map_or(Ok(times[times.len() / 2].as_secs_f64() * 1e6), Err)
    }

    /// The best of a few readings of 512 MiB.
    ///
    /// # Errors
    ///
    /// If the memory is refused, or the device is lost.
    pub fn measure_bytes_per_second(self: &Arc<Self>) -> Result<f64, GpuError> {
        let (mut recorder, output) = (Recorder::new(Arc::clone(self)), self.allocate(0)?);
        // Some devices compress memory that is regular.
        let noise: Vec<_> =
            (0..BLOCK_BYTES as u32 / 4).map(|at| at.wrapping_mul(0x9e37_79b9) >> 1).collect();
        let mut blocks = Vec::new();
        for _ in 0..BLOCKS {
            let block = self.allocate(BLOCK_BYTES as u64)?;
            recorder.upload([bytemuck::cast_slice(&noise)], Place::Block(Arc::clone(&block), 0));
            recorder.finish();
            blocks.push(block);
        }
        let stretch_bytes = THREADS * PROBE_ROUNDS * QUAD_BYTES;
        let read = |_| {
            for block in &blocks {
                recorder.dispatch(Dispatch {
                    kernel: Kernel::Probe,
                    inputs: &[Some(block)],
                    output: Some(&output),
                    params: &[],
                    workgroups: [1, BLOCK_BYTES / stretch_bytes, 1],
                    work: stretch_bytes,
                });
            }
            let start = Instant::now();
            recorder.finish();
            (BLOCKS * BLOCK_BYTES) as f64 / start.elapsed().as_secs_f64()
        };
        let best = (0..RUNS).map(read).fold(0.0, f64::max);
        recorder.fault.map_or(Ok(best), Err)
    }
}
