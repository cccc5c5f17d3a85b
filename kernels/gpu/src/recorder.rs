//! The commands that a backend has been given, and has not run yet.
//!
//! Nothing here fails. The first fault is kept, and from then on commands are dropped.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::buffer::Buffer;
use crate::device::Block;
use crate::kernel::{INPUTS, Kernel, OUTPUTS, PARAM_WORDS};
use crate::prepared::Prepared;
use crate::submission::Post;
use crate::{GpuError, WgpuDevice};

/// With more than this waiting, the next operation first runs it.
const MAX_COMMANDS: usize = 1 << 14;
const MAX_UPLOAD_BYTES: usize = 32 << 20;

/// How many of the latest tables are searched for one that is the same.
const RECENT_TABLES: usize = 12;

/// A kernel's `Params` after `first_y`, in order.
macro_rules! params {
    ($($value:expr),* $(,)?) => {
        &[$($crate::recorder::Word::word($value)),*]
    };
}
pub(crate) use params;

/// A value as a kernel takes it.
pub(crate) trait Word {
    fn word(self) -> u32;
}

macro_rules! words {
    ($($ty:ty: $convert:expr;)*) => {$(
        impl Word for $ty {
            fn word(self) -> u32 {
                $convert(self)
            }
        }
    )*};
}

words! {
    u32: std::convert::identity;
    bool: u32::from;
    f32: f32::to_bits;
    usize: |value| u32::try_from(value).unwrap_or(u32::MAX);
}

/// The least that a dispatch must do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub bytes: usize,
    pub multiplications: usize,
}

impl Cost {
    /// That of a kernel that only passes over some buffers.
    pub fn of_buffers<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        let bytes: u64 = buffers.into_iter().map(Buffer::bytes).sum();
        Self { bytes: bytes as usize, multiplications: 0 }
    }
}

/// One run of a kernel.
pub(crate) struct Dispatch<'a> {
    pub kernel: Kernel,
    /// Bindings 1 to 4, as far as the kernel has them.
    pub inputs: &'a [Option<&'a Arc<Block>>],
    /// Bindings 5 to 7, likewise. One is absent only after a fault.
    pub outputs: &'a [Option<&'a Arc<Block>>],
    pub params: &'a [u32],
    pub workgroups: [usize; 3],
    pub cost: Cost,
}

pub(crate) struct Run {
    pub kernel: Kernel,
    pub inputs: [Option<Arc<Block>>; INPUTS],
    /// Those that the kernel does not have repeat the first.
    pub outputs: [Arc<Block>; OUTPUTS],
    pub params: [u32; PARAM_WORDS],
    pub workgroups: [u32; 3],
    pub cost: Cost,
}

pub(crate) enum Command {
    Run(Run),
    Copy { from: Place, to: Place, bytes: u64 },
}

/// One end of a copy, with an offset in bytes.
pub(crate) enum Place {
    Block(Arc<Block>, u64),
    /// Among the uploads if it is read, and among the downloads if it is written.
    Host(u64),
}

/// Values that reach the host with the next wait.
#[derive(Debug)]
pub struct Pending {
    /// Never set after a fault, or in a rehearsal.
    pub(crate) words: Arc<OnceLock<Vec<u32>>>,
    pub(crate) len: usize,
}

/// All that goes to the device at once.
#[derive(Default)]
pub(crate) struct Parcel {
    pub commands: Vec<Command>,
    pub uploads: Vec<u8>,
    /// What kernels find in binding 0.
    pub tables: Vec<u32>,
    /// In the order of their bytes.
    pub downloads: Vec<Pending>,
    pub download_bytes: u64,
}

pub(crate) struct Recorder {
    pub device: Arc<WgpuDevice>,
    pub fault: Option<GpuError>,
    /// If so, buffers grow and pipelines compile, but no command runs.
    pub is_warming_up: bool,
    pub prepared: Prepared,
    pub parcel: Parcel,
    recent_tables: Vec<Range<usize>>,
    pub post: Post,
}

impl Recorder {
    pub fn new(device: Arc<WgpuDevice>) -> Self {
        Self {
            device,
            fault: None,
            is_warming_up: false,
            prepared: Prepared::default(),
            parcel: Parcel::default(),
            recent_tables: Vec::new(),
            post: Post::default(),
        }
    }

    /// Comes before each operation. Earlier tables may be gone after it.
    pub fn begin(&mut self) {
        let Parcel { commands, uploads, .. } = &self.parcel;
        if commands.len() > MAX_COMMANDS || uploads.len() > MAX_UPLOAD_BYTES {
            self.finish();
        }
    }

    pub fn allocate(&mut self, bytes: u64) -> Option<Arc<Block>> {
        let block = self.fault.is_none().then(|| self.device.allocate(bytes))?;
        block.map_err(|error| self.fault = Some(error)).ok()
    }

    /// Where kernels find these words. A step's layers repeat each other's tables, and share them.
    pub fn table(&mut self, words: &[u32]) -> u32 {
        let tables = &mut self.parcel.tables;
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
        let Dispatch { kernel, inputs, outputs, params: own, workgroups, cost } = dispatch;
        let Some(first) = outputs[0].filter(|_| self.fault.is_none() && !workgroups.contains(&0))
        else {
            return;
        };
        outputs.iter().flatten().for_each(|output| self.prepared.forget(output));
        let output = |index: usize| outputs.get(index).copied().flatten().unwrap_or(first);
        let mut params = [0; PARAM_WORDS];
        params[1..=own.len()].copy_from_slice(own);
        self.parcel.commands.push(Command::Run(Run {
            kernel,
            inputs: std::array::from_fn(|index| inputs.get(index).copied().flatten().cloned()),
            outputs: std::array::from_fn(|index| Arc::clone(output(index))),
            params,
            workgroups: workgroups.map(Word::word),
            cost,
        }));
    }

    pub fn copy(&mut self, from: Place, to: Place, bytes: u64) {
        if let Place::Block(block, _) = &to {
            self.prepared.forget(block);
        }
        self.parcel.commands.extend((bytes > 0).then_some(Command::Copy { from, to, bytes }));
    }

    /// Writes some runs of whole words, one after the other.
    pub fn upload<'a>(&mut self, runs: impl IntoIterator<Item = &'a [u8]>, to: Place) {
        let start = self.parcel.uploads.len();
        runs.into_iter().for_each(|run| self.parcel.uploads.extend_from_slice(run));
        self.copy(Place::Host(start as u64), to, (self.parcel.uploads.len() - start) as u64);
    }

    /// Nothing comes from a place that is absent.
    pub fn download(&mut self, from: Option<Place>, bytes: u64) -> Pending {
        let words = Arc::default();
        let len = bytes as usize / size_of::<u32>();
        if let Some(from) = from.filter(|_| bytes > 0) {
            self.copy(from, Place::Host(self.parcel.download_bytes), bytes);
            self.parcel.download_bytes += bytes;
            self.parcel.downloads.push(Pending { words: Arc::clone(&words), len });
        }
        Pending { words, len }
    }

    /// Waits for a download, unless it has come or never will.
    pub fn collect<'a>(&mut self, pending: &'a Pending) -> Option<&'a [u32]> {
        if Arc::strong_count(&pending.words) > 1 {
            self.finish();
        }
        pending.words.get().map(Vec::as_slice)
    }

    /// Has the device start on the commands so far, if that takes no wait.
    pub fn start(&mut self) {
        if self.parcel.downloads.is_empty() && self.post.is_idle() {
            self.send(Post::send);
        }
    }

    /// Runs every command, and waits for them.
    pub fn finish(&mut self) {
        if !self.parcel.commands.is_empty() || !self.post.is_idle() {
            self.send(Post::exchange);
        }
    }

    fn send(&mut self, by: fn(&mut Post, &WgpuDevice, &Parcel) -> Result<(), GpuError>) {
        if self.fault.is_none() {
            let by = if self.is_warming_up { Post::warm_up } else { by };
            self.fault = by(&mut self.post, &self.device, &self.parcel).err();
        }
        let Parcel { commands, uploads, tables, downloads, download_bytes } = &mut self.parcel;
        commands.clear();
        uploads.clear();
        tables.clear();
        downloads.clear();
        *download_bytes = 0;
        self.recent_tables.clear();
    }
}
