//! An open GPU: its memory, its pipelines, and whether it is lost.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::time::Duration;

use crate::kernel::{BINDINGS, INPUTS, Kernel, PARAM_WORDS, SHARED_BYTES};
use crate::{Adapter, Features, GpuError, Info};

/// No buffer is larger, so that kernels can count its words in a `u32`.
const MAX_BUFFER_BYTES: u64 = 1 << 30;

/// The longest wait for a mapping. Another thread may be the one to report that a buffer is mapped,
/// a moment after the wait for its submission.
const MAP_LIMIT: Duration = Duration::from_secs(30);

/// How to open an adapter.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The optional features that kernels may use. The adapter must have them.
    pub features: Features,
    /// Allocations fail beyond this total.
    pub memory_bytes: u64,
    /// No buffer is larger than this, nor than the adapter allows.
    pub buffer_bytes: u64,
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The number of kernel dispatches.
    pub dispatches: u64,
    /// The number of queue submissions.
    pub submissions: u64,
    /// The number of times that the host waited for the device.
    pub waits: u64,
    /// The number of buffers that were created.
    pub buffers: u64,
    /// The number of pipelines that were compiled.
    pub pipelines: u64,
    /// The number of allocations that were refused.
    pub refusals: u64,
}

/// An open GPU. Any number of [`Gpu`](crate::Gpu)s may share it.
pub struct WgpuDevice {
    pub(crate) raw: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) options: Options,
    info: Info,
    pub(crate) bindings: wgpu::BindGroupLayout,
    layout: wgpu::PipelineLayout,
    pipelines: Mutex<HashMap<Kernel, wgpu::ComputePipeline>>,
    counts: Mutex<Counts>,
    next_allocation: AtomicU64,
    held_bytes: Arc<AtomicU64>,
    refused_at_bytes: AtomicU64,
    loss: Arc<OnceLock<String>>,
}

/// An id that no two allocations of a device ever share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AllocationId(u64);

/// A storage buffer on a device, which counts against the device's memory until it is dropped.
pub(crate) struct Allocation {
    pub id: AllocationId,
    pub buffer: wgpu::Buffer,
    held_bytes: Arc<AtomicU64>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Cached bind groups would otherwise keep the memory alive.
        self.buffer.destroy();
        self.held_bytes.fetch_sub(self.buffer.size(), Relaxed);
    }
}

impl Adapter {
    /// Returns options with all of the adapter's features, and this much memory.
    pub fn options(&self, memory_bytes: u64) -> Options {
        Options { features: self.info.features, memory_bytes, buffer_bytes: u64::MAX }
    }

    /// Opens the adapter without checking its results.
    ///
    /// # Errors
    ///
    /// Returns [`GpuError::Unusable`] if the adapter is too limited, or if its driver refuses.
    pub fn open(&self, options: Options) -> Result<Arc<WgpuDevice>, GpuError> {
        let limits = self.raw.limits();
        let buffer_bytes = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size);
        let buffer_bytes = buffer_bytes.min(options.buffer_bytes).min(MAX_BUFFER_BYTES) & !15;
        let mut required_features = wgpu::Features::IMMEDIATES;
        required_features |= self.raw.features() & wgpu::Features::TIMESTAMP_QUERY;
        required_features.set(wgpu::Features::SUBGROUP, options.features.subgroups);
        required_features.set(wgpu::Features::SHADER_F16, options.features.f16);
        let immediate_size = (PARAM_WORDS * size_of::<u32>()) as u32;
        let request = self.raw.request_device(&wgpu::DeviceDescriptor {
            required_features,
            required_limits: wgpu::Limits {
                max_immediate_size: immediate_size,
                max_compute_workgroup_storage_size: SHARED_BYTES,
                ..limits
            },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (raw, queue) =
            pollster::block_on(request).map_err(|error| GpuError::Unusable(error.to_string()))?;

        let bindings = bind_group_layout(&raw);
        let layout = raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&bindings)],
            immediate_size,
        });
        Ok(Arc::new(WgpuDevice {
            loss: watch_for_loss(&raw),
            raw,
            queue,
            options: Options { buffer_bytes, ..options },
            info: Info { features: options.features, ..self.info.clone() },
            bindings,
            layout,
            pipelines: Mutex::default(),
            counts: Mutex::default(),
            next_allocation: AtomicU64::new(0),
            held_bytes: Arc::default(),
            refused_at_bytes: AtomicU64::new(u64::MAX),
        }))
    }
}

/// Creates the bind group layout that every kernel shares.
fn bind_group_layout(raw: &wgpu::Device) -> wgpu::BindGroupLayout {
    let entries: [_; BINDINGS] = std::array::from_fn(|binding| {
        let ty = wgpu::BufferBindingType::Storage { read_only: binding <= INPUTS };
        wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        }
    });
    raw.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

/// Returns a cell that will hold the reason for the device's loss. An uncaught error counts as a
/// loss too, since no result can be trusted after one.
fn watch_for_loss(raw: &wgpu::Device) -> Arc<OnceLock<String>> {
    let loss = Arc::new(OnceLock::new());
    let on_loss = Arc::clone(&loss);
    let on_error = Arc::clone(&loss);
    raw.set_device_lost_callback(move |reason, message| {
        on_loss.get_or_init(|| if message.is_empty() { format!("{reason:?}") } else { message });
    });
    raw.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
        on_error.get_or_init(|| error.to_string());
    }));
    loss
}

impl WgpuDevice {
    /// The adapter's description, with the features that it was opened with.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What the device has done so far.
    pub fn counts(&self) -> Counts {
        *self.count()
    }

    /// The device memory that is allocated now.
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Relaxed)
    }

    /// The least memory that was allocated when the device refused more, if it ever has.
    pub fn refused_at_bytes(&self) -> Option<u64> {
        Some(self.refused_at_bytes.load(Relaxed)).filter(|&bytes| bytes < u64::MAX)
    }

    /// The size of the chunks that weights are laid in. The last one of a backend is partly empty.
    pub fn chunk_bytes(&self) -> u64 {
        let Options { memory_bytes, buffer_bytes, .. } = self.options;
        (memory_bytes / 32).max(4 << 20).min(buffer_bytes) & !15
    }

    /// Checks that the device still works.
    ///
    /// # Errors
    ///
    /// Returns [`GpuError::Lost`] if it does not.
    pub fn status(&self) -> Result<(), GpuError> {
        self.loss.get().map_or(Ok(()), |why| Err(GpuError::Lost(why.clone())))
    }

    /// Destroys the device, as a reset of its driver does. Its users find out when they next use
    /// it.
    pub fn destroy(&self) {
        self.raw.destroy();
    }

    pub(crate) fn count(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records a loss that wgpu shows only by a call that fails.
    pub(crate) fn lose(&self, why: impl ToString) -> GpuError {
        GpuError::Lost(self.loss.get_or_init(|| why.to_string()).clone())
    }

    /// Waits until a submission is done.
    pub(crate) fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<(), GpuError> {
        self.count().waits += 1;
        let wait = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // wgpu panics if the device is lost meanwhile.
        let polled = catch_unwind(AssertUnwindSafe(|| self.raw.poll(wait)));
        polled.map_err(|_| self.lose("its driver failed"))?.map_err(|error| self.lose(error))?;
        self.status()
    }

    /// Waits until a submission is done, and these slices of buffers are mapped.
    pub(crate) fn wait_and_map<'a>(
        &self,
        submission: wgpu::SubmissionIndex,
        slices: impl IntoIterator<Item = (wgpu::BufferSlice<'a>, wgpu::MapMode)>,
    ) -> Result<(), GpuError> {
        let (report, reports) = mpsc::channel();
        let mut count = 0;
        for (slice, mode) in slices {
            let report = report.clone();
            slice.map_async(mode, move |outcome| _ = report.send(outcome));
            count += 1;
        }
        self.wait(submission)?;
        for _ in 0..count {
            let mapped = reports.recv_timeout(MAP_LIMIT).map_err(|error| self.lose(error))?;
            mapped.map_err(|error| self.lose(error))?;
        }
        Ok(())
    }

    /// Allocates zeroed memory for kernels.
    pub(crate) fn allocate(&self, bytes: u64) -> Result<Arc<Allocation>, GpuError> {
        use wgpu::BufferUsages as Usage;
        let Options { memory_bytes, buffer_bytes, .. } = self.options;
        // Any kernel's smallest array fits in this.
        let bytes = bytes.max(64).next_multiple_of(16);
        if bytes > buffer_bytes || self.held_bytes().saturating_add(bytes) > memory_bytes {
            return Err(self.refuse(bytes));
        }
        let buffer = self.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)?;
        let id = AllocationId(self.next_allocation.fetch_add(1, Relaxed));
        self.held_bytes.fetch_add(bytes, Relaxed);
        Ok(Arc::new(Allocation { id, buffer, held_bytes: Arc::clone(&self.held_bytes) }))
    }

    /// Creates a buffer. One that the host writes starts out mapped.
    pub(crate) fn buffer(
        &self,
        size: u64,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer, GpuError> {
        let mapped_at_creation = usage.contains(wgpu::BufferUsages::MAP_WRITE);
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
        let buffer = self.raw.create_buffer(&descriptor);
        let refusal = pollster::block_on(scope.pop());
        self.count().buffers += 1;
        self.status()?;
        refusal.map_or(Ok(buffer), |_| Err(self.refuse(size)))
    }

    fn refuse(&self, bytes: u64) -> GpuError {
        self.refused_at_bytes.fetch_min(self.held_bytes(), Relaxed);
        self.count().refusals += 1;
        GpuError::OutOfMemory { bytes }
    }

    /// Returns a kernel's pipeline, which is compiled on its first use. Compiling holds up no other
    /// kernel.
    pub(crate) fn pipeline(&self, kernel: Kernel) -> wgpu::ComputePipeline {
        let pipelines = || self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = pipelines().get(&kernel) {
            return pipeline.clone();
        }
        let label = Some(&*format!("{kernel:?}"));
        let pipeline = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.layout),
            module: &self.module(kernel, label),
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        self.count().pipelines += 1;
        pipelines().entry(kernel).or_insert(pipeline).clone()
    }

    /// Compiles a kernel's shader module. By default wgpu bounds every loop and guards every
    /// division, which keeps drivers from unrolling, so those checks are off. Its bounds checks on
    /// indices stay.
    #[expect(unsafe_code, reason = "it vouches for the kernels")]
    fn module(&self, kernel: Kernel, label: Option<&str>) -> wgpu::ShaderModule {
        let min_subgroup = self.raw.adapter_info().subgroup_min_size;
        let source = kernel.source(self.options.features, min_subgroup);
        let source = wgpu::ShaderSource::Wgsl(source.into());
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            int_div_checks: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        let descriptor = wgpu::ShaderModuleDescriptor { label, source };
        // SAFETY: every loop of a kernel counts up to a size, and every divisor is a size, which the
        // host never makes zero in a dispatch that has any workgroups.
        unsafe { self.raw.create_shader_module_trusted(descriptor, checks) }
    }
}
