//! The choice between float and integer arithmetic, which a weight's type makes.

use covey_formats::BlockType;
use covey_formats::unpack::QuantType;
use half::{bf16, f16};

use crate::{BackendError, WeightShape};

/// Which arithmetic a weight takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The weight multiplies f32 activations.
    Float(FloatType),
    /// The weight multiplies activations that are quantized to int8.
    Quantized(QuantType),
}

impl Encoding {
    /// Returns the encoding of a weight.
    ///
    /// # Errors
    ///
    /// Fails if the type has no kernel, or if the shape is impossible.
    pub fn of(shape: WeightShape) -> Result<Self, BackendError> {
        shape.check()?;
        Ok(match shape.ty {
            BlockType::F32 => Self::Float(FloatType::F32),
            BlockType::F16 => Self::Float(FloatType::F16),
            BlockType::BF16 => Self::Float(FloatType::BF16),
            ty => Self::Quantized(QuantType::of(ty).ok_or(BackendError::UnsupportedType(ty))?),
        })
    }
}

/// The float types, all of which widen to f32 exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are those of `BlockType`")]
pub enum FloatType {
    F32,
    F16,
    BF16,
}

impl FloatType {
    /// Reads value `index` of a row that is in the file's format.
    pub fn value(self, row: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(row.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(row.as_chunks().0[index]).to_f32(),
            Self::BF16 => bf16::from_le_bytes(row.as_chunks().0[index]).to_f32(),
        }
    }
}
