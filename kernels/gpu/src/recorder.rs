//! Records the commands that a backend is given, until a read needs them to run.
//!
//! Nothing here fails. The first fault is kept, and from then on commands are dropped.

use std::ops::Range;
use std::sync::Arc;

use covey_backend::Combine;

use crate::buffer::{Buffer, with_headroom};
use crate::command::{Command, CommandBatch, Dispatch, Launch, Location, Pending, Word};
use crate::device::{Allocation, AllocationId};
use crate::kernel::PARAM_WORDS;

use crate::submission::Submitter;
use crate::{GpuError, WgpuDevice};

/// With more commands or more bytes of uploads than these waiting, the next operation first runs
/// them.
const MAX_COMMANDS: usize = 1 << 14;
const MAX_UPLOAD_BYTES: usize = 32 << 20;

/// This many of the latest tables are searched for an equal one.
const RECENT_TABLES: usize = 12;

/// The rows that were last brought into the form that matrix products read.
#[derive(Default)]
pub(crate) struct Prepared {
    pub buffer: Buffer,
    /// The allocation whose rows `buffer` holds as int8, until something is written to it.
    pub source: Option<AllocationId>,
}

impl Prepared {
    /// Drops the int8 form if it is that of an allocation that is being written.
    fn forget(&mut self, written: &Allocation) {
        self.source.take_if(|source| *source == written.id);
    }
}

/// One backend's recorded commands. The other modules add its operations.
pub(crate) struct Recorder {
    pub device: Arc<WgpuDevice>,
    pub fault: Option<GpuError>,
    /// During a warm-up, buffers grow and pipelines compile, but no command runs.
    pub is_warming_up: bool,
    pub prepared: Prepared,
    pub batch: CommandBatch,
    recent_tables: Vec<Range<usize>>,
    pub submitter: Submitter,
}

impl Recorder {
    pub fn new(device: Arc<WgpuDevice>) -> Self {
        Self {
            device,
            fault: None,
            is_warming_up: false,
            prepared: Prepared::default(),
            batch: CommandBatch::default(),
            recent_tables: Vec::new(),
            submitter: Submitter::default(),
        }
    }

    /// Must be called before each operation. It may run the waiting commands, after which earlier
    /// tables are gone.
    pub fn begin(&mut self) {
        let CommandBatch { commands, uploads, .. } = &self.batch;
        if commands.len() > MAX_COMMANDS || uploads.len() > MAX_UPLOAD_BYTES {
            self.finish();
        }
    }

    pub fn allocate(&mut self, bytes: u64) -> Option<Arc<Allocation>> {
        let memory = self.fault.is_none().then(|| self.device.allocate(bytes))?;
        memory.map_err(|error| self.fault = Some(error)).ok()
    }

    /// Gives a buffer a shape, and leaves its contents unspecified.
    pub fn reshape(&mut self, buffer: &mut Buffer, rows: usize, columns: usize) {
        buffer.rows = rows;
        buffer.columns = columns;
        let bytes = buffer.bytes();
        if buffer.memory.as_ref().is_none_or(|memory| memory.buffer.size() < bytes) {
            buffer.memory = None;
            buffer.memory = self.allocate(with_headroom(bytes));
        }
    }

    /// Uploads `values` to `output`, as rows of `columns`.
    pub fn fill(&mut self, values: &[f32], columns: usize, output: &mut Buffer) {
        assert!(values.len().is_multiple_of(columns), "the values are whole rows");
        self.reshape(output, values.len() / columns, columns);
        if let Some(memory) = output.memory.clone() {
            self.upload([bytemuck::cast_slice(values)], Location::Device(memory, 0));
        }
    }

    /// Asks for a buffer's values, which reach the host with the next wait.
    pub fn request(&mut self, input: &Buffer) -> Pending {
        self.download(input.memory.clone().map(|memory| Location::Device(memory, 0)), input.bytes())
    }

    /// Prepares a buffer to take a result of this shape, which replaces its contents or is added to
    /// them.
    pub fn prepare_output(
        &mut self,
        combine: Combine,
        output: &mut Buffer,
        rows: usize,
        columns: usize,
    ) {
        match combine {
            Combine::Replace => self.reshape(output, rows, columns),
            Combine::Add { .. } => {
                assert_eq!((output.rows, output.columns), (rows, columns), "shapes differ");
            }
        }
    }

    /// Adds a table, and returns its offset in binding 0. A step's layers repeat each other's
    /// tables, and share them.
    pub fn table(&mut self, words: &[u32]) -> u32 {
        let tables = &mut self.batch.tables;
        let recent = &mut self.recent_tables;
        let known = recent.iter().position(|range| tables[range.clone()] == *words);
        let range = known.map(|at| recent.remove(at)).unwrap_or_else(|| {
            tables.extend_from_slice(words);
            tables.len() - words.len()..tables.len()
        });
        recent.truncate(RECENT_TABLES - 1);
        recent.insert(0, range);
        recent[0].start as u32
    }

    pub fn dispatch(&mut self, dispatch: Dispatch<'_>) {
        let Dispatch { kernel, inputs, outputs, params: words, workgroups, cost } = dispatch;
        let Some(first) = outputs[0] else { return };
        if self.fault.is_some() || workgroups.contains(&0) {
            return;
        }
        for output in outputs.iter().flatten() {
            self.prepared.forget(output);
        }
        let output = |index: usize| outputs.get(index).copied().flatten().unwrap_or(first);
        let mut params = [0; PARAM_WORDS];
        params[1..=words.len()].copy_from_slice(words);
        self.batch.commands.push(Command::Launch(Launch {
            kernel,
            inputs: std::array::from_fn(|index| inputs.get(index).copied().flatten().cloned()),
            outputs: std::array::from_fn(|index| Arc::clone(output(index))),
            params,
            workgroups: workgroups.map(Word::word),
            cost,
        }));
    }

    pub fn copy(&mut self, from: Location, to: Location, bytes: u64) {
        if let Location::Device(memory, _) = &to {
            self.prepared.forget(memory);
        }
        if bytes > 0 {
            self.batch.commands.push(Command::Copy { from, to, bytes });
        }
    }

    /// Writes some runs of whole words, one after the other.
    pub fn upload<'a>(&mut self, runs: impl IntoIterator<Item = &'a [u8]>, to: Location) {
        let start = self.batch.uploads.len();
        for run in runs {
            self.batch.uploads.extend_from_slice(run);
        }
        self.copy(Location::Host(start as u64), to, (self.batch.uploads.len() - start) as u64);
    }

    /// Records a download. If `from` is absent, the values never arrive.
    pub fn download(&mut self, from: Option<Location>, bytes: u64) -> Pending {
        let words = Arc::default();
        let len = bytes as usize / size_of::<u32>();
        if let Some(from) = from
            && bytes > 0
        {
            self.copy(from, Location::Host(self.batch.download_bytes), bytes);
            self.batch.download_bytes += bytes;
            self.batch.downloads.push(Pending { words: Arc::clone(&words), len });
        }
        Pending { words, len }
    }

    /// Waits for a download, unless it has already arrived or never will.
    pub fn collect<'a>(&mut self, pending: &'a Pending) -> Option<&'a [u32]> {
        if Arc::strong_count(&pending.words) > 1 {
            self.finish();
        }
        pending.words.get().map(Vec::as_slice)
    }

    /// Has the device start on the commands so far, if that needs no wait.
    pub fn start(&mut self) {
        if self.batch.downloads.is_empty() && self.submitter.is_idle() {
            self.send(Submitter::submit_async);
        }
    }

    /// Runs every command, and waits for them.
    pub fn finish(&mut self) {
        if !self.batch.commands.is_empty() || !self.submitter.is_idle() {
            self.send(Submitter::submit_and_wait);
        }
    }

    fn send(
        &mut self,
        submit: fn(&mut Submitter, &WgpuDevice, &CommandBatch) -> Result<(), GpuError>,
    ) {
        if self.fault.is_none() {
            let submit = if self.is_warming_up { Submitter::warm_up } else { submit };
            self.fault = submit(&mut self.submitter, &self.device, &self.batch).err();
        }
        let CommandBatch { commands, uploads, tables, downloads, download_bytes } = &mut self.batch;
        commands.clear();
        uploads.clear();
        tables.clear();
        downloads.clear();
        *download_bytes = 0;
        self.recent_tables.clear();
    }
}
