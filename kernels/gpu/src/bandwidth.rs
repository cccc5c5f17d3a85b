//! How fast a device reads its memory, which benchmarks compare speeds with, and how long a wait takes.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::buffer::Buffer;
use crate::format::QUAD_BYTES;
use crate::kernel::{Kernel, PROBE_ROUNDS, THREADS};
use crate::recorder::{Dispatch, Place, Recorder};
use crate::{Device, GpuError, Info, Kind, open_all};

/// Far more than any cache holds, in blocks that every adapter allows.
const BLOCKS: usize = 16;
const BLOCK_BYTES: usize = 32 << 20;
const RUNS: usize = 5;

/// The GPU that a benchmark runs on. It displays as that benchmark's heading.
pub struct Yardstick {
    /// Open and checked, with no cap on its memory.
    pub device: Arc<Device>,
    /// How fast it reads its memory.
    pub bytes_per_second: f64,
}

impl Yardstick {
    /// Opens the first adapter, which may be a software renderer, and measures it.
    ///
    /// # Errors
    ///
    /// Why it cannot, in words.
    pub fn of_first_gpu() -> Result<Self, String> {
        let (info, device) = open_all(true, |_| u64::MAX).into_iter().next().ok_or("no GPU")?;
        let device = device.map_err(|error| format!("{} is left out: {error}", info.name))?;
        let bytes_per_second = device.measure_bytes_per_second().map_err(|it| it.to_string())?;
        Ok(Self { device, bytes_per_second })
    }
}

impl fmt::Display for Yardstick {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Info { name, driver, kind, .. } = self.device.info();
        write!(f, "{name} ({driver}): {:.1} GB/s", self.bytes_per_second / 1e9)?;
        if *kind == Kind::Software {
            write!(f, "\nThis is a software renderer. Its times say nothing of any GPU's.")?;
        }
        Ok(())
    }
}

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
    fn measure_bytes_per_second(self: &Arc<Self>) -> Result<f64, GpuError> {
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
