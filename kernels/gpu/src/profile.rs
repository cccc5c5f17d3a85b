//! The time of each kernel, by the device's own clock.

use covey_formats::BlockType;

use crate::command::Cost;
use crate::kernel::Kernel;
use crate::{GpuError, WgpuDevice};

/// A profile has two timestamps for each dispatch, and leaves out the dispatches beyond them.
const TIMESTAMPS: u32 = wgpu::QUERY_SET_MAX_QUERIES;

/// The total work and time of all the dispatches of one kernel.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelTime {
    /// What the kernel computes.
    pub name: String,
    /// The type of the kernel's weights, if it is a matrix product.
    pub weights: Option<BlockType>,
    /// The number of dispatches.
    pub dispatches: usize,
    /// The total time of the dispatches.
    pub seconds: f64,
    /// The fewest bytes that the dispatches had to read and write.
    pub bytes: usize,
    /// The number of multiplications that their results needed.
    pub multiplications: usize,
}

pub(crate) struct Profiler {
    queries: wgpu::QuerySet,
    timed: Vec<(Kernel, Cost)>,
}

impl Profiler {
    /// Returns `None` if the device has no clock that a compute pass can read.
    pub fn new(device: &WgpuDevice) -> Option<Self> {
        device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY).then(|| {
            let ty = wgpu::QueryType::Timestamp;
            let descriptor = wgpu::QuerySetDescriptor { label: None, ty, count: TIMESTAMPS };
            Self { queries: device.raw.create_query_set(&descriptor), timed: Vec::new() }
        })
    }

    /// Returns the timestamp writes that time a pass with only this dispatch, while any are left.
    pub fn time(
        &mut self,
        kernel: Kernel,
        cost: Cost,
    ) -> Option<wgpu::ComputePassTimestampWrites<'_>> {
        let first = 2 * self.timed.len() as u32;
        (first < TIMESTAMPS).then(|| {
            self.timed.push((kernel, cost));
            wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: Some(first),
                end_of_pass_write_index: Some(first + 1),
            }
        })
    }

    /// Returns each kernel's totals, in the order of their first dispatches.
    pub fn report(self, device: &WgpuDevice) -> Result<Vec<KernelTime>, GpuError> {
        let tick_seconds = f64::from(device.queue.get_timestamp_period()) / 1e9;
        let timestamps = self.timestamps(device)?;
        let mut kernels = Vec::<KernelTime>::new();
        for ((kernel, cost), &[start, end]) in self.timed.iter().zip(timestamps.as_chunks().0) {
            let name = kernel.to_string();
            let at = kernels.iter().position(|known| known.name == name).unwrap_or_else(|| {
                kernels.push(KernelTime {
                    name,
                    weights: kernel.weights(),
                    ..KernelTime::default()
                });
                kernels.len() - 1
            });
            let total = &mut kernels[at];
            total.dispatches += 1;
            total.seconds += end.saturating_sub(start) as f64 * tick_seconds;
            total.bytes += cost.bytes;
            total.multiplications += cost.multiplications;
        }
        Ok(kernels)
    }

    fn timestamps(&self, device: &WgpuDevice) -> Result<Vec<u64>, GpuError> {
        use wgpu::BufferUsages as Usage;
        let bytes = u64::from(TIMESTAMPS * wgpu::QUERY_SIZE);
        let resolved = device.buffer(bytes, Usage::QUERY_RESOLVE | Usage::COPY_SRC)?;
        let readback_buffer = device.buffer(bytes, Usage::MAP_READ | Usage::COPY_DST)?;
        let mut encoder = device.raw.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&self.queries, 0..2 * self.timed.len() as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &readback_buffer, 0, bytes);
        let submission = device.queue.submit([encoder.finish()]);
        device.wait_and_map(submission, [(readback_buffer.slice(..), wgpu::MapMode::Read)])?;
        let view = readback_buffer.get_mapped_range(..).map_err(|error| device.lose(error))?;
        Ok(bytemuck::pod_collect_to_vec(&view))
    }
}
