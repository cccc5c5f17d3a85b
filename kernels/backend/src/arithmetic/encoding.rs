//! Which arithmetic a weight takes.

use covey_formats::BlockType;
use covey_formats::unpack::QuantType;
use half::{bf16, f16};

use crate::{BackendError, WeightShape};

/// Which arithmetic a weight takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Multiplied by f32 activations.
    Float(FloatType),
    /// Multiplied by int8 activations.
    Quantized(QuantType),
}

impl Encoding {
    /// The encoding of a weight.
    ///
    /// # Errors
    ///
    /// If the type has no kernel, or the shape is impossible.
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
    /// Value `index` of a row as the file stores it.
    pub fn value(self, row: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(row.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(row.as_chunks().0[index]).to_f32(),
            Self::BF16 => bf16::from_le_bytes(row.as_chunks().0[index]).to_f32(),
        }
    }
}
