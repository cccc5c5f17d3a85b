//! How a row of weights lies in a GPU's memory.
//!
//! A float row is as in the file. A quantized one has the file's codes and scales, exactly, but in
//! planes, so that neighbouring threads read neighbouring aligned words:
//!
//! 1. Each block's codes, in 16 bytes. Byte `i` holds codes `i` and `i + 16`, or `2 * i` and `2 * i + 1`
//!    where codes stand for levels. Codes of 8 bits are signed, and each half of them has a plane.
//! 2. For each bit beyond four, a word a block. Bit `j` of its byte `i` is of code `4 * j + i`.
//! 3. Each block's own [`Scales`].
//! 4. Where those are factors, two halves for every eight blocks.
//!
//! A row is padded to whole *quads* of 16 bytes.

use covey_backend::arithmetic::{BLOCK, FloatType, QuantType, WeightBlock};
use covey_formats::BlockType;
use covey_formats::unpack::{FP4_LEVELS, IQ4_LEVELS};
use half::f16;

pub(crate) const QUAD_BYTES: usize = 16;

/// The number of blocks in a K-quant's super-block, whose factors multiply the same two f16 values.
const SUPER_BLOCK_LEN: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Format {
    Float(FloatType),
    Quantized(Codes),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Codes {
    pub ty: QuantType,
    pub bits: usize,
    pub scales: Scales,
    /// What the codes stand for, if they are not evenly spaced.
    pub levels: Option<[i8; 16]>,
}

/// The scales that each block stores for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scales {
    /// The block stores its step as an f16.
    Half,
    /// The block stores its step, a power of two, as the upper half of an f32.
    Power,
    /// The block stores its step and its offset as f16.
    HalfAndOffset,
    /// The block stores a one-byte factor for its step, and another for its offset.
    FactorAndOffset,
    /// The block stores a one-byte factor for the step of each of its halves.
    TwoFactors,
}

impl Format {
    /// Returns the format of a type, or `None` if there is no kernel for it.
    pub fn of(ty: BlockType) -> Option<Self> {
        let (bits, scales, levels) = match ty {
            BlockType::F32 => return Some(Self::Float(FloatType::F32)),
            BlockType::F16 => return Some(Self::Float(FloatType::F16)),
            BlockType::BF16 => return Some(Self::Float(FloatType::BF16)),
            BlockType::Q8_0 => (8, Scales::Half, None),
            BlockType::Q4_0 => (4, Scales::Half, None),
            BlockType::Q5_0 => (5, Scales::Half, None),
            BlockType::Q4_1 => (4, Scales::HalfAndOffset, None),
            BlockType::Q5_1 => (5, Scales::HalfAndOffset, None),
            BlockType::Q4K => (4, Scales::FactorAndOffset, None),
            BlockType::Q5K => (5, Scales::FactorAndOffset, None),
            BlockType::Q6K => (6, Scales::TwoFactors, None),
            BlockType::Iq4Nl => (4, Scales::Half, Some(IQ4_LEVELS)),
            BlockType::Iq4Xs => (4, Scales::TwoFactors, Some(IQ4_LEVELS)),
            BlockType::Mxfp4 => (4, Scales::Power, Some(FP4_LEVELS)),
            _ => return None,
        };
        Some(Self::Quantized(Codes { ty: QuantType::of(ty)?, bits, scales, levels }))
    }

    /// Whether weights in this format multiply int8 activations.
    pub fn is_int8(self) -> bool {
        matches!(self, Self::Quantized(_))
    }

    /// The number of blocks in a row, as kernels count them.
    pub fn blocks(self, columns: usize) -> usize {
        columns.div_ceil(if self.is_int8() { BLOCK } else { 8 })
    }

    pub fn row_quads(self, columns: usize) -> usize {
        let blocks = self.blocks(columns);
        match self {
            Self::Float(FloatType::F32) => 2 * blocks,
            Self::Float(_) => blocks,
            Self::Quantized(Codes { bits, scales, .. }) => {
                let scale_bytes = match scales {
                    Scales::Half | Scales::Power => 2 * blocks,
                    Scales::HalfAndOffset => 4 * blocks,
                    _ => 2 * blocks + 4 * blocks / SUPER_BLOCK_LEN,
                };
                (4 * bits * blocks + scale_bytes).div_ceil(QUAD_BYTES)
            }
        }
    }

    /// Fills a zeroed row from one of the file's.
    pub fn repack(self, stored: &[u8], columns: usize, row: &mut [u32]) {
        match self {
            Self::Float(_) => bytemuck::cast_slice_mut(row)[..stored.len()].copy_from_slice(stored),
            Self::Quantized(codes) => codes.repack(stored, columns / BLOCK, row),
        }
    }
}

impl Codes {
    /// The code that stands for zero, after a kernel has unpacked it.
    pub fn zero(self) -> usize {
        let is_signed = self.bits == 8 || self.levels.is_some();
        if is_signed { 0 } else { self.ty.scheme().zero_point as usize }
    }

    fn repack(self, stored: &[u8], blocks: usize, row: &mut [u32]) {
        // Unpacking gives levels, whereas kernels want the levels' indices.
        let indices = self.levels.map(|levels| {
            let mut indices = [0; 256];
            for (at, level) in (0..).zip(levels) {
                indices[usize::from(level as u8 ^ 0x80)] = at;
            }
            indices
        });
        let (planes, scales) = row.split_at_mut(self.bits * blocks);
        for index in 0..blocks {
            let mut block = self.ty.unpack(stored, index);
            if let Some(indices) = &indices {
                let levels = block.codes;
                let place = |code: usize| code % 16 * 2 + code / 16;
                block.codes = std::array::from_fn(|code| indices[usize::from(levels[place(code)])]);
            }
            self.write_codes(bytemuck::cast(block.codes), index, blocks, planes);
            self.write_scales(&block, index, blocks, scales);
        }
    }

    fn write_codes(self, words: [u32; 8], index: usize, blocks: usize, planes: &mut [u32]) {
        const ONES: u32 = 0x0101_0101;
        if self.bits == 8 {
            let signed = words.map(|word| word ^ (ONES << 7));
            planes[4 * index..][..4].copy_from_slice(&signed[..4]);
            planes[4 * (blocks + index)..][..4].copy_from_slice(&signed[4..]);
            return;
        }
        let nibbles = |at: usize| words[at] & (ONES * 15);
        for at in 0..4 {
            planes[4 * index + at] = nibbles(at) | nibbles(at + 4) << 4;
        }
        for bit in 4..self.bits {
            planes[bit * blocks + index] = (0..8).map(|at| (words[at] >> bit & ONES) << at).sum();
        }
    }

    fn write_scales(self, block: &WeightBlock, index: usize, blocks: usize, scales: &mut [u32]) {
        let half = |value: f32| u32::from(f16::from_f32(value).to_bits());
        let halves = half(block.scale) | half(block.offset) << 16;
        let bytes = |low: i8, high: i8| u32::from(low as u8) | u32::from(high as u8) << 8;
        let own = match self.scales {
            Scales::HalfAndOffset => return scales[index] = halves,
            Scales::Half => half(block.scale),
            Scales::Power => block.scale.to_bits() >> 16,
            Scales::FactorAndOffset => bytes(block.scale_factors[0], block.offset_factors[0]),
            Scales::TwoFactors => bytes(block.scale_factors[0], block.scale_factors[1]),
        };
        scales[index / 2] |= own << (index % 2 * 16);
        if matches!(self.scales, Scales::FactorAndOffset | Scales::TwoFactors) {
            scales[blocks / 2 + index / SUPER_BLOCK_LEN] = halves;
        }
    }
}
