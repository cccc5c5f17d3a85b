//! Reads a checkpoint's values as f32, whichever way it stores them.

use covey_formats::{BlockType, dequantize};
use safetensors::Dtype;

use crate::ConvertError;
use crate::shards::{Opened, Shards, Stored};

/// The suffixes that give the name of an FP8 tensor's scales. Under either name the scales
/// multiply, despite the `inv`.
pub(crate) const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];

/// A reader of one tensor's values.
pub(crate) struct Values<'a> {
    source: Opened<'a>,
    encoding: Encoding,
    bytes: Vec<u8>,
}

enum Encoding {
    Float(BlockType),
    Fp8(Scales),
}

/// An FP8 tensor's scales, of which there is one for each block of each matrix.
struct Scales {
    values: Vec<f32>,
    /// The size of one matrix, in values.
    matrix: Size,
    /// The size of one block, in values.
    block: Size,
    /// The size of one matrix, in blocks.
    grid: Size,
}

#[derive(Clone, Copy)]
struct Size {
    rows: usize,
    columns: usize,
}

impl<'a> Values<'a> {
    /// Opens a tensor. `block` gives the rows and columns of an FP8 tensor's blocks, if the
    /// checkpoint states them.
    pub fn open(
        shards: &'a Shards,
        name: &str,
        block: Option<[usize; 2]>,
    ) -> Result<Self, ConvertError> {
        let stored = shards.get(name)?;
        let encoding = match stored.dtype {
            Dtype::F8_E4M3 => Encoding::Fp8(Scales::read(shards, name, block)?),
            _ => Encoding::Float(float_type(stored)?),
        };
        Ok(Self { source: stored.open()?, encoding, bytes: Vec::new() })
    }

    /// Fills `out` from element `first` on.
    pub fn read(&mut self, first: usize, out: &mut [f32]) -> Result<(), ConvertError> {
        let width = self.source.stored.dtype.bitsize() / 8;
        self.bytes.resize(out.len() * width, 0);
        self.source.read(first * width, &mut self.bytes)?;
        match &self.encoding {
            Encoding::Float(ty) => dequantize(*ty, &self.bytes, out)?,
            Encoding::Fp8(scales) => {
                for ((index, value), &code) in (first..).zip(out).zip(&self.bytes) {
                    *value = e4m3(code) * scales.of_element(index);
                }
            }
        }
        Ok(())
    }
}

fn float_type(stored: &Stored) -> Result<BlockType, ConvertError> {
    match stored.dtype {
        Dtype::F32 => Ok(BlockType::F32),
        Dtype::F16 => Ok(BlockType::F16),
        Dtype::BF16 => Ok(BlockType::BF16),
        other => {
            let problem = format!("is of type {other:?}, which is not supported; use a BF16 model");
            Err(ConvertError::tensor(&stored.name, problem))
        }
    }
}

impl Scales {
    fn read(shards: &Shards, name: &str, block: Option<[usize; 2]>) -> Result<Self, ConvertError> {
        let [usual, other] = SCALE_SUFFIXES.map(|suffix| shards.get(&format!("{name}{suffix}")));
        let weights = shards.get(name)?;
        let scales = other.or(usual)?;
        let misfit = || ConvertError::tensor(&scales.name, "does not fit its weights' blocks");
        let &[.., rows, columns] = &weights.shape[..] else { return Err(misfit()) };
        let matrix = Size { rows, columns };
        let block = block.map_or(matrix, |[rows, columns]| Size { rows, columns });
        let grid =
            Size { rows: rows.div_ceil(block.rows), columns: columns.div_ceil(block.columns) };
        if scales.elements() != weights.elements() / (rows * columns) * grid.rows * grid.columns {
            return Err(misfit());
        }
        let mut bytes = vec![0; scales.bytes()];
        let mut values = vec![0.0; scales.elements()];
        scales.open()?.read(0, &mut bytes)?;
        dequantize(float_type(scales)?, &bytes, &mut values)?;
        Ok(Self { values, matrix, block, grid })
    }

    fn of_element(&self, element: usize) -> f32 {
        let Self { values, matrix, block, grid } = self;
        let row = element / matrix.columns;
        let column = element % matrix.columns;
        let grid_row = row / matrix.rows * grid.rows + row % matrix.rows / block.rows;
        values[grid_row * grid.columns + column / block.columns]
    }
}

/// Decodes an FP8 E4M3 value: a sign, four bits of exponent biased by 7, and three bits of
/// fraction. The format has no infinity.
fn e4m3(code: u8) -> f32 {
    let magnitude = match u32::from(code & 0x7f) {
        0x7f => f32::NAN,
        small @ 0..8 => small as f32 / 512.0,
        bits => f32::from_bits((bits + (120 << 3)) << 20),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}
