//! Weights, as panels of rows that are read in one stream.

pub mod layout;
mod repack;

use std::sync::{Mutex, PoisonError};

use covey_backend::arithmetic::{BLOCK, Encoding, FloatType};
use covey_backend::{BackendError, RowReader, WeightShape};

use self::layout::Layout;
use self::repack::Repack;
use crate::matrix::Aligned;
use crate::memory::{Arena, Region};

/// Loading reads about this many bytes from the file at once.
const READ_BYTES: usize = 256 << 10;

/// A weight in the layout of one instruction set.
#[derive(Debug)]
pub struct Weight {
    pub(crate) shape: WeightShape,
    pub(crate) encoding: Encoding,
    /// The number of rows in a panel.
    lanes: usize,
    panel_bytes: usize,
    bytes: Region,
    /// One bias for each row, padded to whole panels, or nothing if the weight has no bias.
    pub(crate) bias: Vec<f32>,
}

/// Returns the size of one panel in memory.
fn panel_bytes(shape: WeightShape, encoding: Encoding, lanes: usize) -> usize {
    lanes
        * match encoding {
            Encoding::Quantized(ty) if Layout::of(ty).is_resident() => {
                Layout::of(ty).bytes(shape.columns / BLOCK)
            }
            _ => shape.row_bytes(),
        }
}

impl Weight {
    pub(crate) fn resident_bytes(shape: WeightShape, lanes: usize) -> Result<usize, BackendError> {
        let panel_bytes = panel_bytes(shape, Encoding::of(shape)?, lanes);
        Ok(Arena::rounded(shape.rows.div_ceil(lanes) * panel_bytes))
    }

    pub(crate) fn load(
        shape: WeightShape,
        lanes: usize,
        arena: &Mutex<Arena>,
        old: Option<Self>,
        read: &mut RowReader<'_>,
    ) -> Result<Self, BackendError> {
        let encoding = Encoding::of(shape)?;
        let len = Self::resident_bytes(shape, lanes)?;
        let mut bytes = match old.filter(|old| old.shape == shape) {
            Some(old) => old.bytes,
            None => {
                let region = arena.lock().unwrap_or_else(PoisonError::into_inner).take(len);
                region.map_err(|_| BackendError::OutOfMemory { bytes: len as u64 })?
            }
        };
        let panel_bytes = panel_bytes(shape, encoding, lanes);
        let row_bytes = shape.row_bytes();
        let step = (READ_BYTES / panel_bytes).max(1) * lanes;
        let mut stored = Vec::new();
        let mut panels = bytes.chunks_mut(panel_bytes);
        for first in (0..shape.rows).step_by(step) {
            let rows = first..shape.rows.min(first + step);
            stored.resize(rows.len() * row_bytes, 0);
            read(rows, &mut stored).map_err(BackendError::Read)?;
            for (rows, panel) in stored.chunks(lanes * row_bytes).zip(&mut panels) {
                let repack = Repack { rows, row_bytes, lanes, panel };
                match encoding {
                    Encoding::Float(FloatType::F32) => repack.transposed::<4>(),
                    Encoding::Float(_) => repack.transposed::<2>(),
                    Encoding::Quantized(ty) if Layout::of(ty).is_resident() => repack.quantized(ty),
                    Encoding::Quantized(_) => repack.panel[..rows.len()].copy_from_slice(rows),
                }
            }
        }
        Ok(Self { shape, encoding, lanes, panel_bytes, bytes, bias: Vec::new() })
    }

    /// Returns the panel that starts at `row`. A type that stays in the file's format is unpacked
    /// into `scratch` first.
    pub(crate) fn panel<'a>(&'a self, row: usize, scratch: &'a mut Aligned<u8>) -> &'a [u8] {
        let stored = &self.bytes[row / self.lanes * self.panel_bytes..][..self.panel_bytes];
        match self.encoding {
            Encoding::Quantized(ty) if !Layout::of(ty).is_resident() => {
                let lanes = self.lanes;
                let row_bytes = self.shape.row_bytes();
                let panel = scratch.reset(lanes * Layout::of(ty).bytes(self.shape.columns / BLOCK));
                Repack { rows: stored, row_bytes, lanes, panel }.quantized(ty);
                scratch
            }
            _ => stored,
        }
    }

    pub(crate) fn set_bias(&mut self, mut bias: Vec<f32>) {
        assert_eq!(bias.len(), self.shape.rows, "each row has a bias");
        bias.resize(self.shape.rows.next_multiple_of(self.lanes), 0.0);
        self.bias = bias;
    }

    /// The weight's memory, in the order in which a product reads it.
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn is_quantized(&self) -> bool {
        matches!(self.encoding, Encoding::Quantized(_))
    }
}
