//! Submits recorded commands to the device, in submissions that are too short for a desktop's GPU
//! watchdog to notice, and reads results back. The staging buffers for both directions are reused.

use std::sync::Arc;

use wgpu::{BufferUsages, MapMode};

use crate::bindings::BindGroups;
use crate::buffer::with_headroom;
use crate::command::{Command, CommandBatch, Cost, Launch, Location};
use crate::device::Allocation;
use crate::profile::Profiler;
use crate::{GpuError, Kind, WgpuDevice};

/// The most multiplications in one submission. Windows resets a GPU after 2 s, and a GPU that does
/// only 50 billion a second takes a sixth of a second for these.
const SUBMISSION_WORK: u64 = 8 << 30;
/// A discrete GPU is given this many times as much. One that does 250 billion a second needs 0.3 s
/// for it.
const DISCRETE_FACTOR: u64 = 8;
/// Reading a byte takes about as long as this many multiplications.
const BYTE_WORK: u64 = 16;

/// The first submission has at most this many dispatches, so that the device works while the rest
/// are encoded. Each further submission may have this many more than the one before.
const FIRST_DISPATCHES: u64 = 16;

/// The number of workgroups along one axis that every adapter allows.
pub(crate) const MAX_WORKGROUPS: u32 = 65_535;

/// Tables grow with the context. This size holds those of any usual step, so that no step allocates
/// a buffer.
const TABLE_BYTES: u64 = 1 << 20;

/// Submits batches of commands, and owns their staging buffers.
#[derive(Default)]
pub(crate) struct Submitter {
    /// The staging buffers for uploads, which are mapped while they are not in use. The first is
    /// for a batch that is waited for, and the second for one that is not.
    upload_buffers: [Option<wgpu::Buffer>; 2],
    readback_buffer: Option<wgpu::Buffer>,
    tables: Option<Arc<Allocation>>,
    groups: BindGroups,
    /// Whether a batch has been submitted and not waited for.
    is_busy: bool,
    /// The profiler, which times each dispatch while it is present.
    pub profiler: Option<Profiler>,
}

impl Submitter {
    pub fn is_idle(&self) -> bool {
        !self.is_busy
    }

    /// Makes the buffers and pipelines that a batch needs, and submits nothing.
    pub fn warm_up(&mut self, device: &WgpuDevice, batch: &CommandBatch) -> Result<(), GpuError> {
        for command in &batch.commands {
            if let Command::Launch(launch) = command {
                device.pipeline(launch.kernel);
            }
        }
        self.make_room(device, batch)
    }

    /// Grows the staging buffers for a batch, however it will be submitted.
    fn make_room(&mut self, device: &WgpuDevice, batch: &CommandBatch) -> Result<(), GpuError> {
        let least_bytes = TABLE_BYTES.min(device.options.buffer_bytes);
        let table_bytes = (size_of_val(&batch.tables[..]) as u64).max(least_bytes);
        if self.tables.as_ref().is_none_or(|tables| tables.buffer.size() < table_bytes) {
            self.tables = Some(device.allocate(with_headroom(table_bytes))?);
        }
        let grow = |kept: &mut Option<wgpu::Buffer>, bytes: u64, usage| {
            if kept.as_ref().is_none_or(|buffer| buffer.size() < bytes) {
                *kept = Some(device.buffer(with_headroom(bytes), usage)?);
            }
            Ok(())
        };
        let outgoing = batch.uploads.len() as u64 + table_bytes;
        for upload_buffer in &mut self.upload_buffers[..2 - usize::from(self.is_busy)] {
            grow(upload_buffer, outgoing, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        }
        let incoming = batch.download_bytes.max(TABLE_BYTES);
        grow(&mut self.readback_buffer, incoming, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    /// Submits a batch that has no downloads, without waiting. The submitter must be idle.
    pub fn submit_async(
        &mut self,
        device: &WgpuDevice,
        batch: &CommandBatch,
    ) -> Result<(), GpuError> {
        self.submit(device, batch, 1)?;
        self.is_busy = true;
        Ok(())
    }

    /// Submits a batch, waits for it, and delivers its downloads.
    pub fn submit_and_wait(
        &mut self,
        device: &WgpuDevice,
        batch: &CommandBatch,
    ) -> Result<(), GpuError> {
        let last = self.submit(device, batch, 0)?;
        let used = &self.upload_buffers[..1 + usize::from(std::mem::take(&mut self.is_busy))];
        let readback_buffer =
            if batch.download_bytes > 0 { self.readback_buffer.as_ref() } else { None };
        let upload_buffers =
            used.iter().flatten().map(|upload_buffer| (upload_buffer.slice(..), MapMode::Write));
        let incoming = readback_buffer
            .map(|readback_buffer| (readback_buffer.slice(..batch.download_bytes), MapMode::Read));
        device.wait_and_map(last, upload_buffers.chain(incoming))?;
        readback_buffer.map_or(Ok(()), |readback_buffer| {
            deliver_downloads(readback_buffer, batch).map_err(|error| device.lose(error))
        })
    }

    fn submit(
        &mut self,
        device: &WgpuDevice,
        batch: &CommandBatch,
        upload_buffer: usize,
    ) -> Result<wgpu::SubmissionIndex, GpuError> {
        device.status()?;
        self.make_room(device, batch)?;
        let (Some(upload_buffer), Some(readback_buffer), Some(tables)) =
            (&self.upload_buffers[upload_buffer], &self.readback_buffer, &self.tables)
        else {
            unreachable!("room has been made")
        };
        let uploads = &batch.uploads[..];
        let table = bytemuck::cast_slice(&batch.tables);
        let mut view =
            upload_buffer.get_mapped_range_mut(..).map_err(|error| device.lose(error))?;
        view.slice(..uploads.len()).copy_from_slice(uploads);
        view.slice(uploads.len()..uploads.len() + table.len()).copy_from_slice(table);
        drop(view);
        upload_buffer.unmap();

        let mut encoder = Encoder::new(device, tables, &mut self.groups, self.profiler.as_mut());
        encoder.copy(
            (upload_buffer, uploads.len() as u64),
            (&tables.buffer, 0),
            table.len() as u64,
        );
        for command in &batch.commands {
            match command {
                Command::Launch(launch) => encoder.launch(launch),
                Command::Copy { from, to, bytes } => {
                    encoder.copy(
                        from.in_buffer(upload_buffer),
                        to.in_buffer(readback_buffer),
                        *bytes,
                    );
                }
            }
        }
        Ok(encoder.submit())
    }
}

fn deliver_downloads(
    readback_buffer: &wgpu::Buffer,
    batch: &CommandBatch,
) -> Result<(), wgpu::MapRangeError> {
    let view = readback_buffer.get_mapped_range(..batch.download_bytes)?;
    let mut rest = &view[..];
    for pending in &batch.downloads {
        let (bytes, after) = rest.split_at(pending.len * size_of::<u32>());
        pending.words.get_or_init(|| bytemuck::pod_collect_to_vec(bytes));
        rest = after;
    }
    drop(view);
    readback_buffer.unmap();
    Ok(())
}

impl Location {
    fn in_buffer<'a>(&'a self, host: &'a wgpu::Buffer) -> (&'a wgpu::Buffer, u64) {
        match self {
            Self::Device(memory, offset) => (&memory.buffer, *offset),
            Self::Host(offset) => (host, *offset),
        }
    }
}

/// The work that one submission to a device may have, in multiplications.
pub(crate) fn submission_work(device: &WgpuDevice) -> u64 {
    SUBMISSION_WORK * if device.info().kind == Kind::Discrete { DISCRETE_FACTOR } else { 1 }
}

/// Encodes commands, and submits them whenever they amount to enough work.
struct Encoder<'a> {
    device: &'a WgpuDevice,
    tables: &'a Allocation,
    groups: &'a mut BindGroups,
    profiler: Option<&'a mut Profiler>,
    /// The open compute pass, which must end before its encoder does anything else.
    pass: Option<wgpu::ComputePass<'static>>,
    raw: wgpu::CommandEncoder,
    submissions: u64,
    /// The dispatches and the work of the submission that is being encoded.
    dispatches: u64,
    work: u64,
}

impl<'a> Encoder<'a> {
    fn new(
        device: &'a WgpuDevice,
        tables: &'a Allocation,
        groups: &'a mut BindGroups,
        profiler: Option<&'a mut Profiler>,
    ) -> Self {
        Self {
            device,
            tables,
            groups,
            profiler,
            pass: None,
            raw: device.raw.create_command_encoder(&Default::default()),
            submissions: 0,
            dispatches: 0,
            work: 0,
        }
    }

    fn copy(&mut self, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64), bytes: u64) {
        self.pass = None;
        self.raw.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
    }

    /// Encodes a launch. One that is too long for one submission is cut along y.
    fn launch(&mut self, launch: &Launch) {
        let pipeline = self.device.pipeline(launch.kernel);
        let [x, all, z] = launch.workgroups;
        let Cost { bytes, multiplications } = launch.cost;
        let max_work = submission_work(self.device);
        let work = (multiplications as u64).max(BYTE_WORK * bytes as u64);
        let work_per_y = work.div_ceil(all.into()).max(1);
        let step = (max_work / work_per_y).clamp(1, MAX_WORKGROUPS.into()) as u32;
        let mut params = launch.params;
        for first_y in (0..all).step_by(step as usize) {
            let y = step.min(all - first_y);
            let work = work_per_y * u64::from(y);
            let is_full = self.dispatches > 0 && self.work + work > max_work;
            if is_full || self.dispatches == FIRST_DISPATCHES * (self.submissions + 1) {
                self.submit();
            }
            self.dispatches += 1;
            self.work += work;
            params[0] = first_y;

            let share = |whole: usize| whole * y as usize / all as usize;
            let cost = Cost { bytes: share(bytes), multiplications: share(multiplications) };
            let timestamp_writes =
                self.profiler.as_mut().and_then(|profiler| profiler.time(launch.kernel, cost));
            let is_timed = timestamp_writes.is_some();
            let pass = self.pass.get_or_insert_with(|| {
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                self.raw.begin_compute_pass(&descriptor).forget_lifetime()
            });
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, self.groups.get(self.device, self.tables, launch), &[]);
            pass.set_immediates(0, bytemuck::cast_slice(&params));
            pass.dispatch_workgroups(x, y, z);
            if is_timed {
                self.pass = None;
            }
        }
    }

    fn submit(&mut self) -> wgpu::SubmissionIndex {
        self.pass = None;
        let next = self.device.raw.create_command_encoder(&Default::default());
        let index = self.device.queue.submit([std::mem::replace(&mut self.raw, next).finish()]);
        let mut counts = self.device.count();
        counts.dispatches += std::mem::take(&mut self.dispatches);
        counts.submissions += 1;
        self.submissions += 1;
        self.work = 0;
        index
    }
}
