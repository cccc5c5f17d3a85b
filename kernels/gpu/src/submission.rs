//! A parcel's way to the device, in submissions that are too short for a desktop's watchdog to notice,
//! and the way back of what is read. The buffers for both are kept.

use std::sync::Arc;

use wgpu::{BufferUsages, MapMode};

use crate::bindings::BindGroups;
use crate::buffer::roomy;
use crate::device::Block;
use crate::profile::Profiler;
use crate::recorder::{Command, Cost, Parcel, Place, Run};
use crate::{GpuError, Kind, WgpuDevice};

/// The multiplications in a submission. Windows resets a GPU after 2 s, and one that makes only
/// 50 billion a second takes a sixth of a second for these.
const SUBMISSION_WORK: u64 = 8 << 30;
/// A discrete GPU takes this many times as much, and one that makes 250 billion needs 0.3 s for it.
const DISCRETE_FACTOR: u64 = 8;
/// Reading a byte takes about as long as this many multiplications.
const BYTE_WORK: u64 = 16;

/// The first submission has no more dispatches, so that the device works while the rest are encoded.
/// Each further one may have that many more than the one before.
const FIRST_DISPATCHES: u64 = 16;

/// Workgroups along one axis that every adapter allows.
pub(crate) const MAX_WORKGROUPS: u32 = 65_535;

/// Tables grow with the context. This holds those of any usual step, so that none makes a buffer.
const TABLE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Post {
    /// Mapped while they are not in use: one for a parcel that is waited for, and one for another.
    outboxes: [Option<wgpu::Buffer>; 2],
    inbox: Option<wgpu::Buffer>,
    tables: Option<Arc<Block>>,
    groups: BindGroups,
    /// Whether a parcel has been sent and not waited for.
    is_busy: bool,
    /// While there is one, each dispatch is timed.
    pub profiler: Option<Profiler>,
}

impl Post {
    pub fn is_idle(&self) -> bool {
        !self.is_busy
    }

    /// Makes the buffers and pipelines that a parcel needs, and sends nothing.
    pub fn warm_up(&mut self, device: &WgpuDevice, parcel: &Parcel) -> Result<(), GpuError> {
        for command in &parcel.commands {
            if let Command::Run(run) = command {
                device.pipeline(run.kernel);
            }
        }
        self.make_room(device, parcel)
    }

    /// Grows the buffers for a parcel, however it will be sent.
    fn make_room(&mut self, device: &WgpuDevice, parcel: &Parcel) -> Result<(), GpuError> {
        let least_bytes = TABLE_BYTES.min(device.options.buffer_bytes);
        let table_bytes = (size_of_val(&parcel.tables[..]) as u64).max(least_bytes);
        if self.tables.as_ref().is_none_or(|tables| tables.buffer.size() < table_bytes) {
            self.tables = Some(device.allocate(roomy(table_bytes))?);
        }
        let grow = |kept: &mut Option<wgpu::Buffer>, bytes: u64, usage| {
            if kept.as_ref().is_none_or(|buffer| buffer.size() < bytes) {
                *kept = Some(device.buffer(roomy(bytes), usage)?);
            }
            Ok(())
        };
        let outgoing = parcel.uploads.len() as u64 + table_bytes;
        for outbox in &mut self.outboxes[..2 - usize::from(self.is_busy)] {
            grow(outbox, outgoing, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
        }
        let incoming = parcel.download_bytes.max(TABLE_BYTES);
        grow(&mut self.inbox, incoming, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    /// Submits a parcel that has no downloads. It must be idle.
    pub fn send(&mut self, device: &WgpuDevice, parcel: &Parcel) -> Result<(), GpuError> {
        self.submit(device, parcel, 1)?;
        self.is_busy = true;
        Ok(())
    }

    /// Submits a parcel, waits, and hands out its downloads.
    pub fn exchange(&mut self, device: &WgpuDevice, parcel: &Parcel) -> Result<(), GpuError> {
        let last = self.submit(device, parcel, 0)?;
        let used = &self.outboxes[..1 + usize::from(std::mem::take(&mut self.is_busy))];
        let inbox = self.inbox.as_ref().filter(|_| parcel.download_bytes > 0);
        let outboxes = used.iter().flatten().map(|outbox| (outbox.slice(..), MapMode::Write));
        let incoming = inbox.map(|inbox| (inbox.slice(..parcel.download_bytes), MapMode::Read));
        device.wait_and_map(last, outboxes.chain(incoming))?;
        inbox.map_or(Ok(()), |inbox| hand_out(inbox, parcel).map_err(|error| device.lose(error)))
    }

    fn submit(
        &mut self,
        device: &WgpuDevice,
        parcel: &Parcel,
        outbox: usize,
    ) -> Result<wgpu::SubmissionIndex, GpuError> {
        device.status()?;
        self.make_room(device, parcel)?;
        let (Some(outbox), Some(inbox), Some(tables)) =
            (&self.outboxes[outbox], &self.inbox, &self.tables)
        else {
            unreachable!("room has been made")
        };
        let uploads = &parcel.uploads[..];
        let table = bytemuck::cast_slice(&parcel.tables);
        let mut view = outbox.get_mapped_range_mut(..).map_err(|error| device.lose(error))?;
        view.slice(..uploads.len()).copy_from_slice(uploads);
        view.slice(uploads.len()..uploads.len() + table.len()).copy_from_slice(table);
        drop(view);
        outbox.unmap();

        let mut encoder = Encoder::new(device, tables, &mut self.groups, self.profiler.as_mut());
        encoder.copy((outbox, uploads.len() as u64), (&tables.buffer, 0), table.len() as u64);
        for command in &parcel.commands {
            match command {
                Command::Run(run) => encoder.run(run),
                Command::Copy { from, to, bytes } => {
                    encoder.copy(from.in_buffer(outbox), to.in_buffer(inbox), *bytes);
                }
            }
        }
        Ok(encoder.submit())
    }
}

fn hand_out(inbox: &wgpu::Buffer, parcel: &Parcel) -> Result<(), wgpu::MapRangeError> {
    let view = inbox.get_mapped_range(..parcel.download_bytes)?;
    let mut rest = &view[..];
    for pending in &parcel.downloads {
        let (own, after) = rest.split_at(pending.len * size_of::<u32>());
        pending.words.get_or_init(|| bytemuck::pod_collect_to_vec(own));
        rest = after;
    }
    drop(view);
    inbox.unmap();
    Ok(())
}

impl Place {
    fn in_buffer<'a>(&'a self, host: &'a wgpu::Buffer) -> (&'a wgpu::Buffer, u64) {
        match self {
            Self::Block(block, offset) => (&block.buffer, *offset),
            Self::Host(offset) => (host, *offset),
        }
    }
}

/// The work that one submission to a device may have, in multiplications.
pub(crate) fn submission_work(device: &WgpuDevice) -> u64 {
    SUBMISSION_WORK * if device.info().kind == Kind::Discrete { DISCRETE_FACTOR } else { 1 }
}

/// Encodes commands, and submits them whenever they are enough.
struct Encoder<'a> {
    device: &'a WgpuDevice,
    tables: &'a Block,
    groups: &'a mut BindGroups,
    profiler: Option<&'a mut Profiler>,
    /// It must end before its encoder does anything else.
    pass: Option<wgpu::ComputePass<'static>>,
    raw: wgpu::CommandEncoder,
    submissions: u64,
    /// Those of the submission that is being encoded.
    dispatches: u64,
    work: u64,
}

impl<'a> Encoder<'a> {
    fn new(
        device: &'a WgpuDevice,
        tables: &'a Block,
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

    /// A dispatch that is too long for one submission is cut along y.
    fn run(&mut self, run: &Run) {
        let pipeline = self.device.pipeline(run.kernel);
        let [x, all, z] = run.workgroups;
        let Cost { bytes, multiplications } = run.cost;
        let max_work = submission_work(self.device);
        let work = (multiplications as u64).max(BYTE_WORK * bytes as u64);
        let work_per_y = work.div_ceil(all.into()).max(1);
        let step = (max_work / work_per_y).clamp(1, MAX_WORKGROUPS.into()) as u32;
        let mut params = run.params;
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
                self.profiler.as_mut().and_then(|profiler| profiler.time(run.kernel, cost));
            let is_timed = timestamp_writes.is_some();
            let pass = self.pass.get_or_insert_with(|| {
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                self.raw.begin_compute_pass(&descriptor).forget_lifetime()
            });
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, self.groups.of(self.device, self.tables, run), &[]);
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
