//! Activations on a GPU.

use std::sync::Arc;

use crate::device::Allocation;

/// A matrix of 32-bit values on a GPU, with no gaps between its rows.
#[derive(Default)]
pub struct Buffer {
    /// The buffer's memory. It is absent until the buffer is written, and after memory has been
    /// refused.
    pub(crate) memory: Option<Arc<Allocation>>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Buffer {
    pub(crate) fn bytes(&self) -> u64 {
        (self.rows * self.columns * size_of::<f32>()) as u64
    }

    pub(crate) fn memory(&self) -> Option<&Arc<Allocation>> {
        self.memory.as_ref()
    }
}

/// Rounds a size up to leave room for some growth, so that a buffer is seldom reallocated.
pub(crate) fn with_headroom(bytes: u64) -> u64 {
    bytes.next_power_of_two().min(bytes.next_multiple_of(256 << 10))
}
