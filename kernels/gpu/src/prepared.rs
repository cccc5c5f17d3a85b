//! Rows in the form that matrix products read: int8 blocks for quantized weights, and padded floats
//! for the others.
//!
//! One buffer holds that form of the rows that were last made or multiplied. Norms and attention
//! fill it as they write their results, so most products need no dispatch to prepare their input.

use std::sync::Arc;

use covey_backend::Activation;
use covey_backend::arithmetic::BLOCK;

use crate::buffer::Buffer;
use crate::command::params;
use crate::device::Allocation;
use crate::format::Format;
use crate::kernel::{Kernel, Pointwise};
use crate::recorder::{Prepared, Recorder};

/// The number of words in a block of int8 activations.
const INT8_BLOCK_WORDS: usize = 12;
/// The number of values in a block of floats.
const FLOAT_BLOCK: usize = 8;

/// The input of a matrix product.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub values: &'a Buffer,
    /// The gates that are applied to the values first, with their activation.
    pub gates: Option<(&'a Buffer, Activation)>,
}

impl<'a> Input<'a> {
    pub fn plain(values: &'a Buffer) -> Self {
        Self { values, gates: None }
    }
}

impl Recorder {
    /// Returns the memory from which a product with weights of this format reads its input. It
    /// dispatches a kernel to fill that memory only if it must.
    pub fn prepare(&mut self, input: Input<'_>, format: Format) -> Option<Arc<Allocation>> {
        let values = input.values;
        let is_int8 = format.is_int8();
        let source = if input.gates.is_none() { values.memory() } else { None };
        if let Some(source) = source {
            if is_int8 && self.prepared.source == Some(source.id) {
                return self.prepared.buffer.memory.clone();
            }
            if !is_int8 && values.columns.is_multiple_of(FLOAT_BLOCK) {
                return Some(Arc::clone(source));
            }
        }

        let unread = Buffer::default();
        let (gates, Pointwise { operation, first, second }) = match input.gates {
            Some((gates, activation)) => (gates, activation.into()),
            None => (&unread, Default::default()),
        };
        let blocks = format.blocks(values.columns);
        let block_words = if is_int8 { INT8_BLOCK_WORDS } else { FLOAT_BLOCK };
        let mut buffer = std::mem::take(&mut self.prepared.buffer);
        self.reshape(&mut buffer, values.rows, blocks * block_words);
        // Either kernel gives a block to eight threads.
        self.by_rows(
            Kernel::Prepare { is_int8 },
            [values, gates],
            &buffer,
            8 * blocks,
            params![values.columns, blocks, operation, first, second],
        );
        let source = if is_int8 { source.map(|source| source.id) } else { None };
        self.prepared = Prepared { buffer, source };
        self.prepared.buffer.memory.clone()
    }

    /// Has `record` dispatch a kernel that writes both `output` and its int8 form. `record` gets
    /// the memory for that form, and the number of blocks in a row, which is 0 unless a row is
    /// whole blocks.
    pub fn with_codes(
        &mut self,
        output: &Buffer,
        record: impl FnOnce(&mut Self, Option<&Arc<Allocation>>, usize),
    ) {
        let blocks = if output.columns.is_multiple_of(BLOCK) { output.columns / BLOCK } else { 0 };
        let mut buffer = std::mem::take(&mut self.prepared.buffer);
        self.reshape(&mut buffer, output.rows, blocks * INT8_BLOCK_WORDS);
        record(self, buffer.memory(), blocks);
        let source = if blocks > 0 { output.memory().map(|memory| memory.id) } else { None };
        self.prepared = Prepared { buffer, source };
    }
}
