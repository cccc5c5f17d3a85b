//! A device's roofline, with which benchmarks compare their speeds, and the time that a wait for
//! the device takes.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::buffer::Buffer;
use crate::command::{Cost, Dispatch, Location, params};
use crate::format::QUAD_BYTES;
use crate::kernel::{Kernel, PEAK_ROUNDS, PROBE_ROUNDS, THREADS};
use crate::recorder::Recorder;
use crate::{GpuError, Info, Kind, WgpuDevice, open_all};

/// The bandwidth probe reads far more than any cache holds. Its memory is written in pieces, whose
/// size every adapter allows as a buffer.
const PROBE_BYTES: u64 = 512 << 20;
const PIECE_BYTES: u64 = 32 << 20;
/// The workgroups of a dispatch that measures arithmetic.
const PEAK_WORKGROUPS: usize = 1 << 14;
/// A reading is repeated until it takes this long, so that the wait for it hardly counts.
const MIN_READING: Duration = Duration::from_millis(30);
const RUNS: usize = 5;

/// The memory that a benchmark may take of a GPU whose driver does not report how much is free.
const ASSUMED_FREE_BYTES: u64 = 8 << 30;

/// The GPU that a benchmark runs on, with its measured limits. It displays as the benchmark's
/// heading.
pub struct GpuRoofline {
    /// The device, which is open and checked, with all of its free memory.
    pub device: Arc<WgpuDevice>,
    /// The memory bandwidth.
    pub bytes_per_second: f64,
    /// The peak rate of int8 dot products, outside any matrix units.
    pub int8_multiplications_per_second: f64,
    /// The peak rate of f32 multiplications.
    pub f32_multiplications_per_second: f64,
}

impl GpuRoofline {
    /// Opens the first adapter, which may be a software renderer, and measures it.
    ///
    /// # Errors
    ///
    /// Fails with the reason, in words.
    pub fn of_first_gpu() -> Result<Self, String> {
        let free_bytes = |info: &Info| info.free_bytes.unwrap_or(ASSUMED_FREE_BYTES);
        let (info, device) = open_all(true, free_bytes).into_iter().next().ok_or("no GPU")?;
        let device = device.map_err(|error| format!("{} is left out: {error}", info.name))?;
        Self::measure(device).map_err(|error| error.to_string())
    }

    fn measure(device: Arc<WgpuDevice>) -> Result<Self, GpuError> {
        Ok(Self {
            bytes_per_second: device.measure_bytes_per_second()?,
            int8_multiplications_per_second: device.measure_multiplications_per_second(true)?,
            f32_multiplications_per_second: device.measure_multiplications_per_second(false)?,
            device,
        })
    }
}

impl fmt::Display for GpuRoofline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Info { name, driver, kind, .. } = self.device.info();
        write!(
            f,
            "{name} ({driver}): {:.1} GB/s, {:.2} int8 TOP/s, {:.2} f32 TFLOP/s",
            self.bytes_per_second / 1e9,
            2.0 * self.int8_multiplications_per_second / 1e12,
            2.0 * self.f32_multiplications_per_second / 1e12,
        )?;
        if *kind == Kind::Software {
            write!(f, "\nThis is a software renderer. Its times say nothing of any GPU's.")?;
        }
        Ok(())
    }
}

impl WgpuDevice {
    /// Measures the median time to upload a row, run a kernel on it and read it back.
    ///
    /// # Errors
    ///
    /// Fails if the memory is refused, or if the device is lost.
    pub fn measure_wait_us(self: &Arc<Self>) -> Result<f64, GpuError> {
        let mut recorder = Recorder::new(Arc::clone(self));
        let mut row = Buffer::default();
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

    fn measure_bytes_per_second(self: &Arc<Self>) -> Result<f64, GpuError> {
        let mut recorder = Recorder::new(Arc::clone(self));
        let output = self.allocate(0)?;
        // Some devices compress memory that is regular.
        let noise: Vec<_> =
            (0..PIECE_BYTES as u32 / 4).map(|at| at.wrapping_mul(0x9e37_79b9) >> 1).collect();
        // The allocations are as large as they can be, since a fast device idles between two
        // dispatches.
        let allocation_bytes = PROBE_BYTES.min(1 << self.options.buffer_bytes.ilog2());
        let mut allocations = Vec::new();
        for _ in 0..PROBE_BYTES / allocation_bytes {
            let memory = self.allocate(allocation_bytes)?;
            for offset in (0..allocation_bytes).step_by(PIECE_BYTES as usize) {
                let place = Location::Device(Arc::clone(&memory), offset);
                recorder.upload([bytemuck::cast_slice(&noise)], place);
                recorder.finish();
            }
            allocations.push(memory);
        }
        let bytes = allocation_bytes as usize;
        let rate = best_rate(&mut recorder, |recorder| {
            for memory in &allocations {
                recorder.dispatch(Dispatch {
                    kernel: Kernel::Probe,
                    inputs: &[Some(memory)],
                    outputs: &[Some(&output)],
                    params: &[],
                    workgroups: [1, bytes / (THREADS * PROBE_ROUNDS * QUAD_BYTES), 1],
                    cost: Cost { bytes, multiplications: 0 },
                });
            }
        })?;
        Ok(rate * PROBE_BYTES as f64)
    }

    fn measure_multiplications_per_second(
        self: &Arc<Self>,
        is_int8: bool,
    ) -> Result<f64, GpuError> {
        let output = self.allocate(0)?;
        let per_operation = if is_int8 { 4 } else { 1 };
        let multiplications = PEAK_WORKGROUPS * THREADS * PEAK_ROUNDS * 16 * per_operation;
        let rate = best_rate(&mut Recorder::new(Arc::clone(self)), |recorder| {
            recorder.dispatch(Dispatch {
                kernel: Kernel::Peak { is_int8 },
                inputs: &[],
                outputs: &[Some(&output)],
                params: params![0.501],
                workgroups: [1, PEAK_WORKGROUPS, 1],
                cost: Cost { bytes: 0, multiplications },
            });
        })?;
        Ok(rate * multiplications as f64)
    }
}

/// Returns how many times a second the device runs what `record` records, in the best of a few
/// readings.
fn best_rate(recorder: &mut Recorder, record: impl Fn(&mut Recorder)) -> Result<f64, GpuError> {
    let mut best = 0.0;
    let mut repeats = 1;
    let mut readings = 0;
    while readings < RUNS {
        for _ in 0..repeats {
            record(recorder);
        }
        let start = Instant::now();
        recorder.finish();
        let elapsed = start.elapsed();
        recorder.fault.clone().map_or(Ok(()), Err)?;
        best = f64::max(best, f64::from(repeats) / elapsed.as_secs_f64());
        if elapsed < MIN_READING {
            repeats *= 2;
        } else {
            readings += 1;
        }
    }
    Ok(best)
}
