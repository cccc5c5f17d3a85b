//! Activations on a GPU.

use std::sync::Arc;

use covey_backend::Combine;

use crate::device::Block;
use crate::recorder::{Pending, Place, Recorder};

/// Rows of 32-bit values, with no gaps between them.
#[derive(Default)]
pub struct Buffer {
    /// Absent until it is written, and once memory has been refused.
    pub(crate) block: Option<Arc<Block>>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl Buffer {
    pub(crate) fn bytes(&self) -> u64 {
        (self.rows * self.columns * size_of::<f32>()) as u64
    }

    pub(crate) fn block(&self) -> Option<&Arc<Block>> {
        self.block.as_ref()
    }
}

/// Room for some growth, so that a buffer is seldom made again.
pub(crate) fn roomy(bytes: u64) -> u64 {
    bytes.next_power_of_two().min(bytes.next_multiple_of(256 << 10))
}

impl Recorder {
    /// Gives a buffer a shape, and contents that are not to be read.
    pub fn reshape(&mut self, buffer: &mut Buffer, rows: usize, columns: usize) {
        buffer.rows = rows;
        buffer.columns = columns;
        let bytes = buffer.bytes();
        if buffer.block.as_ref().is_none_or(|block| block.buffer.size() < bytes) {
            buffer.block = None;
            buffer.block = self.allocate(roomy(bytes));
        }
    }

    pub fn fill(&mut self, values: &[f32], columns: usize, output: &mut Buffer) {
        assert!(values.len().is_multiple_of(columns), "the values are whole rows");
        self.reshape(output, values.len() / columns, columns);
        if let Some(block) = output.block.clone() {
            self.upload([bytemuck::cast_slice(values)], Place::Block(block, 0));
        }
    }

    pub fn request(&mut self, input: &Buffer) -> Pending {
        self.download(input.block.clone().map(|block| Place::Block(block, 0)), input.bytes())
    }

    /// Readies a buffer for a result of this shape, and says whether it is added, and how much of it.
    pub fn receive(
        &mut self,
        combine: Combine,
        output: &mut Buffer,
        (rows, columns): (usize, usize),
    ) -> (bool, f32) {
        let Combine::Add { scale } = combine else {
            self.reshape(output, rows, columns);
            return (false, 1.0);
        };
        assert_eq!((output.rows, output.columns), (rows, columns), "shapes differ");
        (true, scale)
    }
}
