//! What a layer remembers of a sequence.

use covey_backend::{DeltaShape, KvShape, PackedShape};
use covey_cache::{CacheKind, StateSize};

/// One thing that a layer remembers of each sequence. A layer has a list of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// How much of the sequence the layer needs, which decides the state's cache group.
    pub kind: CacheKind,
    /// What one block holds.
    pub format: BlockFormat,
}

/// What one block of a [`State`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockFormat {
    /// A page of keys and values, as floats.
    Kv(KvShape),
    /// A page of quantized keys and values.
    Packed(PackedShape),
    /// The state of a gated delta-net.
    Recurrent(DeltaShape),
}

impl State {
    /// What the planner needs to know of the state.
    pub fn size(self) -> StateSize {
        let block_bytes = match self.format {
            BlockFormat::Kv(shape) => shape.page_bytes(),
            BlockFormat::Packed(shape) => shape.page_bytes(),
            BlockFormat::Recurrent(shape) => shape.slot_bytes(),
        };
        StateSize { kind: self.kind, block_bytes }
    }

    /// The bytes of one block in the portable form, which every backend reads and writes.
    pub fn portable_bytes(self) -> usize {
        match self.format {
            BlockFormat::Kv(_) | BlockFormat::Packed(_) => self.size().block_bytes as usize,
            BlockFormat::Recurrent(shape) => shape.state_len() * size_of::<f32>(),
        }
    }
}
