//! Weights, as panels of rows that are read in one stream.

pub mod grid_layout;
mod grid_repack;
pub mod layout;
mod repack;

use covey_backend::arithmetic::{BLOCK, Encoding, FloatType};
use covey_backend::{BackendError, RowReader, WeightLayout, WeightShape};
use covey_formats::unpack::{GridType, QuantType};

use self::grid_layout::{GridLayout, SUPER_BLOCK};
use self::layout::Layout;
use self::repack::Repack;
use crate::memory::{self, Arena, Region};

/// Loading reads about this many bytes from the file at once.
const READ_BYTES: usize = 256 << 10;

/// The form in which a weight's panels hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanelFormat {
    Float(FloatType),
    /// Bit planes of codes, in the type's [`Layout`].
    Planes(QuantType),
    Grid(GridLayout),
}

impl PanelFormat {
    fn of(shape: WeightShape, width: WeightLayout) -> Result<Self, BackendError> {
        Ok(match Encoding::of(shape)? {
            Encoding::Float(ty) => Self::Float(ty),
            Encoding::Quantized(ty) => match GridType::of(ty) {
                Some(ty) => Self::Grid(GridLayout { ty, width }),
                None => Self::Planes(ty),
            },
        })
    }

    pub fn quant_type(self) -> Option<QuantType> {
        match self {
            Self::Float(_) => None,
            Self::Planes(ty) => Some(ty),
            Self::Grid(layout) => Some(layout.ty.quant_type()),
        }
    }

    /// Returns the number of bytes that a panel has for each row.
    fn row_bytes(self, shape: WeightShape) -> usize {
        match self {
            Self::Float(_) => shape.row_bytes(),
            Self::Planes(ty) => Layout::of(ty).bytes(shape.columns / BLOCK),
            Self::Grid(layout) => shape.columns / SUPER_BLOCK * layout.bytes(),
        }
    }
}

/// A weight in the layout of one instruction set.
#[derive(Debug)]
pub struct Weight {
    pub(crate) shape: WeightShape,
    pub(crate) format: PanelFormat,
    /// The number of rows in a panel.
    lanes: usize,
    panel_bytes: usize,
    bytes: Region,
    /// One bias for each row, padded to whole panels, or nothing if the weight has no bias.
    pub(crate) bias: Vec<f32>,
}

impl Weight {
    pub(crate) fn resident_bytes(
        shape: WeightShape,
        layout: WeightLayout,
        lanes: usize,
    ) -> Result<usize, BackendError> {
        let panel_bytes = lanes * PanelFormat::of(shape, layout)?.row_bytes(shape);
        Ok(Arena::rounded(shape.rows.div_ceil(lanes) * panel_bytes))
    }

    pub(crate) fn load(
        shape: WeightShape,
        layout: WeightLayout,
        lanes: usize,
        old: Option<Self>,
        read: &mut RowReader<'_>,
    ) -> Result<Self, BackendError> {
        let format = PanelFormat::of(shape, layout)?;
        let len = Self::resident_bytes(shape, layout, lanes)?;
        let mut bytes = match old.filter(|old| old.shape == shape && old.format == format) {
            Some(old) => old.bytes,
            None => {
                memory::take(len).map_err(|_| BackendError::OutOfMemory { bytes: len as u64 })?
            }
        };
        let panel_bytes = lanes * format.row_bytes(shape);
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
                match format {
                    PanelFormat::Float(FloatType::F32) => repack.transposed::<4>(),
                    PanelFormat::Float(_) => repack.transposed::<2>(),
                    PanelFormat::Planes(ty) => repack.quantized(ty),
                    PanelFormat::Grid(layout) => layout.specialise(repack),
                }
            }
        }
        Ok(Self { shape, format, lanes, panel_bytes, bytes, bias: Vec::new() })
    }

    /// Returns the panel that starts at `row`.
    pub(crate) fn panel(&self, row: usize) -> &[u8] {
        &self.bytes[row / self.lanes * self.panel_bytes..][..self.panel_bytes]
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
        self.format.quant_type().is_some()
    }
}
