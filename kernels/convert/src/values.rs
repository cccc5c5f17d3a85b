//! A checkpoint's values as f32, whichever way it stores them.

use covey_formats::{BlockType, dequantize};
use safetensors::Dtype;

use crate::ConvertError;
use crate::shards::{Opened, Shards, Stored};

/// What an FP8 tensor's name gains to name its scales. Both multiply, whatever the first says.
pub(crate) const SCALE_SUFFIXES: [&str; 2] = ["_scale_inv", "_scale"];

/// Reads one tensor.
pub(crate) struct Values<'a> {
    source: Opened<'a>,
    encoding: Encoding,
    bytes: Vec<u8>,
}

enum Encoding {
    Float(BlockType),
    Fp8(Scales),
}

/// One scale for each block of each matrix.
struct Scales {
    values: Vec<f32>,
    /// Rows and columns in a matrix, in a block, and of blocks.
    matrix: [usize; 2],
    block: [usize; 2],
    grid: [usize; 2],
}

impl<'a> Values<'a> {
    /// `block` is the size of an FP8 tensor's blocks, if the checkpoint states one.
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
                    *value = e4m3(code) * scales.of(index);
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
        let block = block.unwrap_or([rows, columns]);
        let grid = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        if scales.elements() != weights.elements() / (rows * columns) * grid[0] * grid[1] {
            return Err(misfit());
        }
        let mut bytes = vec![0; scales.bytes()];
        let mut values = vec![0.0; scales.elements()];
        scales.open()?.read(0, &mut bytes)?;
        dequantize(float_type(scales)?, &bytes, &mut values)?;
        Ok(Self { values, matrix: [rows, columns], block, grid })
    }

    fn of(&self, element: usize) -> f32 {
        let Self { values, matrix: [rows, columns], block, grid } = self;
        let row = element / columns;
        let column = element % columns;
        values[(row / rows * grid[0] + row % rows / block[0]) * grid[1] + column / block[1]]
    }
}

/// A sign, four bits of exponent biased by 7, and three of fraction. It has no infinity.
fn e4m3(code: u8) -> f32 {
    let magnitude = match u32::from(code & 0x7f) {
        0x7f => f32::NAN,
        small @ 0..8 => small as f32 / 512.0,
        bits => f32::from_bits((bits + (120 << 3)) << 20),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}
