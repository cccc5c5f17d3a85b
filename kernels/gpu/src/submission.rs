//! A parcel's way to the device, in submissions that are too short for a desktop's watchdog to notice,
//! and the way back of what is read. The buffers for both are kept.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use wgpu::{BufferUsages, MapMode};

use crate::buffer::roomy;
use crate::device::Block;
use crate::recorder::{Command, Parcel, Place, Run};
use crate::{Device, GpuError};

/// The multiplications in a submission. Windows resets a GPU after 2 s, and one that makes only
/// 50 billion a second takes a sixth of a second for these.
pub(crate) const SUBMISSION_WORK: u64 = 8 << 30;

/// A submission has no more dispatches, so that the device works while the rest are encoded.
const SUBMISSION_DISPATCHES: u64 = 96;

/// Workgroups along one axis that every adapter allows.
const MOST_WORKGROUPS: u64 = 65_535;

/// Tables grow with the context. This holds those of any usual step, so that none makes a buffer.
const TABLE_BYTES: u64 = 1 << 20;

/// Another thread may be the one to report that a buffer is mapped, a moment after the wait.
const MAP_LIMIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Post {
    /// Mapped while they are not in use: one for a parcel that is waited for, and one for another.
    outboxes: [Option<wgpu::Buffer>; 2],
    inbox: Option<wgpu::Buffer>,
    tables: Option<Arc<Block>>,
    /// Whether a parcel has been sent and not waited for.
    is_busy: bool,
}

impl Post {
    pub fn is_idle(&self) -> bool {
        !self.is_busy
    }

    /// Grows the buffers for a parcel, however it will be sent.
    pub fn make_room(&mut self, device: &Device, parcel: &Parcel) -> Result<(), GpuError> {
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
    pub fn send(&mut self, device: &Device, parcel: &Parcel) -> Result<(), GpuError> {
        self.submit(device, parcel, 1)?;
        self.is_busy = true;
        Ok(())
    }

    /// Submits a parcel, waits, and hands out its downloads.
    pub fn exchange(&mut self, device: &Device, parcel: &Parcel) -> Result<(), GpuError> {
        let last = self.submit(device, parcel, 0)?;
        let used = &self.outboxes[..1 + usize::from(std::mem::take(&mut self.is_busy))];
        let inbox = self.inbox.as_ref().filter(|_| parcel.download_bytes > 0);
        let outboxes = used.iter().flatten().map(|it| (it, MapMode::Write, it.size()));
        let (report, reports) = mpsc::channel();
        let mut count = 0;
        for (buffer, mode, bytes) in
            outboxes.chain(inbox.map(|it| (it, MapMode::Read, parcel.download_bytes)))
        {
            let report = report.clone();
            buffer.map_async(mode, ..bytes, move |outcome| _ = report.send(outcome));
            count += 1;
        }
        device.wait(last)?;
        for _ in 0..count {
            let mapped = reports.recv_timeout(MAP_LIMIT).map_err(|error| device.lose(error))?;
            mapped.map_err(|error| device.lose(error))?;
        }
        inbox.map_or(Ok(()), |inbox| hand_out(inbox, parcel).map_err(|error| device.lose(error)))
    }

    fn submit(
        &mut self,
        device: &Device,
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
        let (uploads, table) = (&parcel.uploads[..], bytemuck::cast_slice(&parcel.tables));
        let mut view = outbox.get_mapped_range_mut(..).map_err(|error| device.lose(error))?;
        view.slice(..uploads.len()).copy_from_slice(uploads);
        view.slice(uploads.len()..uploads.len() + table.len()).copy_from_slice(table);
        drop(view);
        outbox.unmap();

        let mut encoder = Encoder::new(device, tables);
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

/// Encodes commands, and submits them whenever they are enough.
struct Encoder<'a> {
    device: &'a Device,
    tables: &'a Block,
    /// It must end before its encoder does anything else.
    pass: Option<wgpu::ComputePass<'static>>,
    raw: wgpu::CommandEncoder,
    dispatches: u64,
    work: u64,
}

impl<'a> Encoder<'a> {
    fn new(device: &'a Device, tables: &'a Block) -> Self {
        let raw = device.raw.create_command_encoder(&Default::default());
        Self { device, tables, pass: None, raw, dispatches: 0, work: 0 }
    }

    fn copy(&mut self, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64), bytes: u64) {
        self.pass = None;
        self.raw.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
    }

    /// A dispatch that is too long for one submission is cut along y.
    fn run(&mut self, run: &Run) {
        let (mut params, [x, all, z]) = (run.params, run.workgroups);
        let step = (SUBMISSION_WORK / run.work.max(1)).clamp(1, MOST_WORKGROUPS) as u32;
        for first_y in (0..all).step_by(step as usize) {
            let y = step.min(all - first_y);
            let work = run.work * u64::from(y);
            let is_full = self.work + work > SUBMISSION_WORK;
            if self.dispatches == SUBMISSION_DISPATCHES || (self.dispatches > 0 && is_full) {
                std::mem::replace(self, Self::new(self.device, self.tables)).submit();
            }
            (self.dispatches, self.work, params[0]) =
                (self.dispatches + 1, self.work + work, first_y);
            let begin = || self.raw.begin_compute_pass(&Default::default()).forget_lifetime();
            let pass = self.pass.get_or_insert_with(begin);
            pass.set_pipeline(&run.pipeline);
            // A group that the kernel does not use must still be bound.
            let inputs = run.inputs.iter().map(|input| input.as_deref().unwrap_or(self.tables));
            let read = [self.tables].into_iter().chain(inputs).map(|block| &block.to_read);
            for (index, group) in (0..).zip(read.chain([&run.output.to_write])) {
                pass.set_bind_group(index, group, &[]);
            }
            pass.set_immediates(0, bytemuck::cast_slice(&params));
            pass.dispatch_workgroups(x, y, z);
        }
    }

    fn submit(self) -> wgpu::SubmissionIndex {
        drop(self.pass);
        let index = self.device.queue.submit([self.raw.finish()]);
        let mut counts = self.device.count();
        counts.dispatches += self.dispatches;
        counts.submissions += 1;
        index
    }
}
