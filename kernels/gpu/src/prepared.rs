//! Rows in the form that products read: int8 blocks for quantized weights, and padded floats for others.
//!
//! One buffer has that form of the rows that were last made or multiplied. Norms and attention fill it
//! as they write their results, so most products need no dispatch to prepare their input.

use std::sync::Arc;

use covey_backend::Activation;
use covey_backend::arithmetic::BLOCK;

use crate::buffer::Buffer;
use crate::device::{Block, BlockId};
use crate::format::Format;
use crate::kernel::Kernel;
use crate::recorder::{Recorder, params};
use crate::rows::activation_words;

/// The words of a block of int8 activations, and the values of a block of floats.
const INT8_BLOCK_WORDS: usize = 12;
const FLOAT_BLOCK: usize = 8;

#[derive(Default)]
pub(crate) struct Prepared {
    buffer: Buffer,
    /// The block whose rows `buffer` has as int8, until something is written to that block.
    source: Option<BlockId>,
}

/// Rows on their way into products.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub values: &'a Buffer,
    /// These act on the values first.
    pub gates: Option<(&'a Buffer, Activation)>,
}

impl<'a> Input<'a> {
    pub fn plain(values: &'a Buffer) -> Self {
        Self { values, gates: None }
    }
}

impl Prepared {
    /// Takes note that a block is written.
    pub fn forget(&mut self, written: &Block) {
        self.source.take_if(|source| *source == written.id);
    }
}

impl Recorder {
    /// The block from which a product with weights of this format reads its input.
    pub fn prepare(&mut self, input: Input<'_>, format: Format) -> Option<Arc<Block>> {
        let values = input.values;
        let is_int8 = format.is_int8();
        let source = values.block().filter(|_| input.gates.is_none());
        if let Some(source) = source {
            if is_int8 && self.prepared.source == Some(source.id) {
                return self.prepared.buffer.block.clone();
            }
            if !is_int8 && values.columns.is_multiple_of(FLOAT_BLOCK) {
                return Some(Arc::clone(source));
            }
        }

        let unread = Buffer::default();
        let (gates, (kind, limit, alpha)) = match input.gates {
            Some((gates, activation)) => (gates, activation_words(activation)),
            None => (&unread, Default::default()),
        };
        let blocks = format.blocks(values.columns);
        let block_words = if is_int8 { INT8_BLOCK_WORDS } else { FLOAT_BLOCK };
        let mut buffer = std::mem::take(&mut self.prepared.buffer);
        self.reshape(&mut buffer, values.rows, blocks * block_words);
        // Either kernel gives a block to eight threads.
        self.by_rows(
            Kernel::Prepare { is_int8 },
            ([values, gates], &buffer),
            8 * blocks,
            params![values.columns, blocks, kind, limit, alpha],
        );
        let source = source.filter(|_| is_int8).map(|source| source.id);
        self.prepared = Prepared { buffer, source };
        self.prepared.buffer.block.clone()
    }

    /// Has `record` dispatch a kernel that writes `output`, and the int8 form of so many blocks a row.
    /// There are none unless a row is whole blocks.
    pub fn with_codes(
        &mut self,
        output: &Buffer,
        record: impl FnOnce(&mut Self, Option<&Arc<Block>>, usize),
    ) {
        let blocks = if output.columns.is_multiple_of(BLOCK) { output.columns / BLOCK } else { 0 };
        let mut buffer = std::mem::take(&mut self.prepared.buffer);
        self.reshape(&mut buffer, output.rows, blocks * INT8_BLOCK_WORDS);
        record(self, buffer.block(), blocks);
        let source = output.block().filter(|_| blocks > 0).map(|block| block.id);
        self.prepared = Prepared { buffer, source };
    }
}
