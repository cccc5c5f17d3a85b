//! The commands that a backend records for its device: kernel launches and copies.

use std::sync::{Arc, OnceLock};

use crate::buffer::Buffer;
use crate::device::Allocation;
use crate::kernel::{INPUTS, Kernel, OUTPUTS, PARAM_WORDS};

/// Packs the fields of a kernel's `Params` that follow `first_y`, in order.
macro_rules! params {
    ($($value:expr),* $(,)?) => {
        &[$($crate::command::Word::word($value)),*]
    };
}
pub(crate) use params;

/// A value that a kernel takes as one 32-bit word.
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

/// The least work that a dispatch must do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub bytes: usize,
    pub multiplications: usize,
}

impl Cost {
    /// Returns the cost of a kernel that only passes over some buffers.
    pub fn of_buffers<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) -> Self {
        let bytes: u64 = buffers.into_iter().map(Buffer::bytes).sum();
        Self { bytes: bytes as usize, multiplications: 0 }
    }
}

/// A request to run a kernel.
pub(crate) struct Dispatch<'a> {
    pub kernel: Kernel,
    /// The memory for bindings 1 to 4, as far as the kernel has them.
    pub inputs: &'a [Option<&'a Arc<Allocation>>],
    /// The memory for bindings 5 to 7, as far as the kernel has them. One is absent only after a
    /// fault.
    pub outputs: &'a [Option<&'a Arc<Allocation>>],
    pub params: &'a [u32],
    pub workgroups: [usize; 3],
    pub cost: Cost,
}

/// A recorded [`Dispatch`], which keeps its memory alive until it has been submitted.
pub(crate) struct Launch {
    pub kernel: Kernel,
    pub inputs: [Option<Arc<Allocation>>; INPUTS],
    /// The outputs. Those that the kernel does not have repeat the first.
    pub outputs: [Arc<Allocation>; OUTPUTS],
    pub params: [u32; PARAM_WORDS],
    pub workgroups: [u32; 3],
    pub cost: Cost,
}

pub(crate) enum Command {
    Launch(Launch),
    Copy { from: Location, to: Location, bytes: u64 },
}

/// One end of a copy, with an offset in bytes.
pub(crate) enum Location {
    Device(Arc<Allocation>, u64),
    /// An offset among the uploads if it is read, and among the downloads if it is written.
    Host(u64),
}

/// Values that reach the host with the next wait.
#[derive(Debug)]
pub struct Pending {
    /// The values. They never arrive after a fault, or during a warm-up.
    pub(crate) words: Arc<OnceLock<Vec<u32>>>,
    pub(crate) len: usize,
}

/// Everything that goes to the device together.
#[derive(Default)]
pub(crate) struct CommandBatch {
    pub commands: Vec<Command>,
    pub uploads: Vec<u8>,
    /// The tables that kernels find in binding 0, such as page tables.
    pub tables: Vec<u32>,
    /// The downloads, in the order of their bytes.
    pub downloads: Vec<Pending>,
    pub download_bytes: u64,
}
