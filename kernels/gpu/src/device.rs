//! An open GPU: its memory, its pipelines, and whether it is lost.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::kernel::{GROUPS, Kernel, PARAM_WORDS, SHARED_BYTES};
use crate::{Adapter, Features, GpuError, Info};

/// No buffer is larger, so that kernels can count its words in a `u32`.
const MOST_BUFFER_BYTES: u64 = 1 << 30;

/// How to open an adapter.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// What kernels may use. The adapter must have it.
    pub features: Features,
    /// Allocations beyond this fail.
    pub memory_bytes: u64,
    /// No buffer is larger than this, nor than the adapter allows.
    pub buffer_bytes: u64,
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Kernels that it ran.
    pub dispatches: u64,
    /// Batches of those that it was handed.
    pub submissions: u64,
    /// Times that the host waited for it.
    pub waits: u64,
    /// Buffers that were made.
    pub buffers: u64,
    /// Pipelines that were compiled.
    pub pipelines: u64,
    /// Times that it gave no memory.
    pub refusals: u64,
}

/// An open GPU. Any number of [`Gpu`](crate::Gpu)s may share it.
pub struct Device {
    pub(crate) raw: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) options: Options,
    info: Info,
    /// For a buffer that is read, and for one that is written.
    layouts: [wgpu::BindGroupLayout; 2],
    layout: wgpu::PipelineLayout,
    pipelines: Mutex<HashMap<Kernel, wgpu::ComputePipeline>>,
    counts: Mutex<Counts>,
    held_bytes: Arc<AtomicU64>,
    refused_at_bytes: AtomicU64,
    loss: Arc<OnceLock<String>>,
}

/// Memory on a device. It has its own bind groups, so a dispatch makes none.
pub(crate) struct Block {
    pub buffer: wgpu::Buffer,
    pub to_read: wgpu::BindGroup,
    pub to_write: wgpu::BindGroup,
    held_bytes: Arc<AtomicU64>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.held_bytes.fetch_sub(self.buffer.size(), Relaxed);
    }
}

impl Adapter {
    /// All of its features, within this much memory.
    pub fn options(&self, memory_bytes: u64) -> Options {
        Options { features: self.info.features, memory_bytes, buffer_bytes: u64::MAX }
    }

    /// Opens it without checking its results.
    ///
    /// # Errors
    ///
    /// [`GpuError::Unusable`] if it is too limited, or its driver refuses.
    pub fn open(&self, options: Options) -> Result<Arc<Device>, GpuError> {
        let own = self.raw.limits();
        let buffer_bytes = own.max_buffer_size.min(own.max_storage_buffer_binding_size);
        let buffer_bytes = buffer_bytes.min(options.buffer_bytes).min(MOST_BUFFER_BYTES) & !15;
        let mut required_features = wgpu::Features::IMMEDIATES;
        required_features.set(wgpu::Features::SUBGROUP, options.features.subgroups);
        required_features.set(wgpu::Features::SHADER_F16, options.features.f16);
        let immediate_size = (PARAM_WORDS * size_of::<u32>()) as u32;
        let request = self.raw.request_device(&wgpu::DeviceDescriptor {
            required_features,
            required_limits: wgpu::Limits {
                max_bind_groups: GROUPS as u32,
                max_immediate_size: immediate_size,
                max_compute_workgroup_storage_size: SHARED_BYTES,
                ..own
            },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (raw, queue) =
            pollster::block_on(request).map_err(|error| GpuError::Unusable(error.to_string()))?;

        let layouts = [true, false].map(|read_only| storage_layout(&raw, read_only));
        let groups: [_; GROUPS] =
            std::array::from_fn(|group| Some(&layouts[usize::from(group + 1 == GROUPS)]));
        let layout = raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &groups,
            immediate_size,
        });
        Ok(Arc::new(Device {
            loss: watch_for_loss(&raw),
            raw,
            queue,
            options: Options { buffer_bytes, ..options },
            info: Info { features: options.features, ..self.info.clone() },
            layouts,
            layout,
            pipelines: Mutex::default(),
            counts: Mutex::default(),
            held_bytes: Arc::default(),
            refused_at_bytes: AtomicU64::new(u64::MAX),
        }))
    }
}

fn storage_layout(raw: &wgpu::Device, read_only: bool) -> wgpu::BindGroupLayout {
    let ty = wgpu::BufferBindingType::Storage { read_only };
    let entry = wgpu::BindGroupLayoutEntry {
        binding: 0,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    raw.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &[entry],
    })
}

/// After an error that nothing caught, no result can be trusted, so that is a loss too.
fn watch_for_loss(raw: &wgpu::Device) -> Arc<OnceLock<String>> {
    let loss = Arc::new(OnceLock::new());
    let (on_loss, on_error) = (Arc::clone(&loss), Arc::clone(&loss));
    raw.set_device_lost_callback(move |reason, message| {
        on_loss.get_or_init(|| if message.is_empty() { format!("{reason:?}") } else { message });
    });
    raw.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
        on_error.get_or_init(|| error.to_string());
    }));
    loss
}

impl Device {
    /// What it is, with the features that it was opened with.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        *self.count()
    }

    /// Its memory in use.
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes.load(Relaxed)
    }

    /// The least that it has held when it refused more, if it ever has.
    pub fn refused_at_bytes(&self) -> Option<u64> {
        Some(self.refused_at_bytes.load(Relaxed)).filter(|&bytes| bytes < u64::MAX)
    }

    /// The size of the chunks that weights are laid in. The last one of a backend is partly empty.
    pub fn chunk_bytes(&self) -> u64 {
        let Options { memory_bytes, buffer_bytes, .. } = self.options;
        (memory_bytes / 32).clamp(4 << 20, 256 << 20).min(buffer_bytes) & !15
    }

    /// Whether it still works.
    ///
    /// # Errors
    ///
    /// [`GpuError::Lost`] if not.
    pub fn status(&self) -> Result<(), GpuError> {
        self.loss.get().map_or(Ok(()), |why| Err(GpuError::Lost(why.clone())))
    }

    /// Takes it from its users, as a reset of its driver does. They find out when they next use it.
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

    /// Zeroed memory for kernels.
    pub(crate) fn allocate(&self, bytes: u64) -> Result<Arc<Block>, GpuError> {
        use wgpu::BufferUsages as Usage;
        let Options { memory_bytes, buffer_bytes, .. } = self.options;
        // Any kernel's smallest array fits in this.
        let bytes = bytes.max(64).next_multiple_of(16);
        if bytes > buffer_bytes || self.held_bytes().saturating_add(bytes) > memory_bytes {
            return Err(self.refuse(bytes));
        }
        let buffer = self.buffer(bytes, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)?;
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
        let [to_read, to_write] = self.layouts.each_ref().map(|layout| {
            self.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
        });
        self.held_bytes.fetch_add(bytes, Relaxed);
        Ok(Arc::new(Block { buffer, to_read, to_write, held_bytes: Arc::clone(&self.held_bytes) }))
    }

    /// One that the host writes starts mapped.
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

    /// Compiles a kernel when it is first asked for, and holds up no other meanwhile.
    pub(crate) fn pipeline(&self, kernel: Kernel) -> wgpu::ComputePipeline {
        let pipelines = || self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = pipelines().get(&kernel) {
            return pipeline.clone();
        }
        let label = Some(&*format!("{kernel:?}"));
        let least_subgroup = self.raw.adapter_info().subgroup_min_size;
        let source = kernel.source(self.options.features, least_subgroup);
        let source = wgpu::ShaderSource::Wgsl(source.into());
        let pipeline = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.layout),
            module: &self.raw.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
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
}
