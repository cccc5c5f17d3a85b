//! Unpackers for the types whose levels are evenly spaced: the legacy quants and the K-quants.
//! `part` is the index of a sub-block of 32 weights within the file's block.

use super::{BLOCK, WeightBlock, codes, half, nibbles, record};

#[inline(always)]
pub fn q8_0(block: &[u8; 34], _part: usize) -> WeightBlock {
    WeightBlock::new(codes(|i| block[2 + i] ^ 0x80), half(block, 0), [1; 2])
}

#[inline(always)]
pub fn q4_0(block: &[u8; 18], _part: usize) -> WeightBlock {
    WeightBlock::new(nibbles(&block[2..]), half(block, 0), [1; 2])
}

#[inline(always)]
pub fn q4_1(block: &[u8; 20], _part: usize) -> WeightBlock {
    let plain = WeightBlock::new(nibbles(&block[4..]), half(block, 0), [1; 2]);
    WeightBlock { offset: half(block, 2), ..plain }
}

#[inline(always)]
pub fn q5_0(block: &[u8; 22], _part: usize) -> WeightBlock {
    WeightBlock::new(five_bit_codes(&block[2..]), half(block, 0), [1; 2])
}

#[inline(always)]
pub fn q5_1(block: &[u8; 24], _part: usize) -> WeightBlock {
    let plain = WeightBlock::new(five_bit_codes(&block[4..]), half(block, 0), [1; 2]);
    WeightBlock { offset: half(block, 2), ..plain }
}

/// Reads codes from four bytes of fifth bits, followed by the nibbles.
#[inline(always)]
fn five_bit_codes(bytes: &[u8]) -> [u8; BLOCK] {
    let low = nibbles(&bytes[4..]);
    codes(|i| low[i] | if bytes[i / 8] & 1 << (i % 8) == 0 { 0 } else { 16 })
}

#[inline(always)]
pub fn q4_k(block: &[u8; 144], part: usize) -> WeightBlock {
    with_k_scales(block, part, k_nibbles(&block[16..], part))
}

#[inline(always)]
pub fn q5_k(block: &[u8; 176], part: usize) -> WeightBlock {
    let low = k_nibbles(&block[48..], part);
    with_k_scales(block, part, codes(|i| low[i] | (block[16 + i] >> part & 1) << 4))
}

/// Each 32 bytes hold an even part in their low nibbles and the next part in their high ones.
#[inline(always)]
fn k_nibbles(bytes: &[u8], part: usize) -> [u8; BLOCK] {
    let bytes = record::<BLOCK>(bytes, part / 2);
    codes(|i| bytes[i] >> (part % 2 * 4) & 15)
}

/// Twelve bytes hold a six-bit scale and minimum for each of eight parts. The last four parts borrow
/// their top bits from the bytes of the first four.
#[inline(always)]
fn with_k_scales(block: &[u8], part: usize, codes: [u8; BLOCK]) -> WeightBlock {
    let packed = &block[4..16];
    let (scale, minimum) = if part < 4 {
        (packed[part] & 63, packed[part + 4] & 63)
    } else {
        let low = packed[part + 4];
        (low & 15 | packed[part - 4] >> 6 << 4, low >> 4 | packed[part] >> 6 << 4)
    };
    WeightBlock {
        codes,
        scale: half(block, 0),
        scale_factors: [scale as i8; 2],
        offset: -half(block, 2),
        offset_factors: [minimum as i8; 2],
    }
}

/// A Q6_K block has 128 bytes of nibbles, 64 bytes of top bits, 16 factors and the scale. Each 128
/// weights take half of the nibbles and top bits.
#[inline(always)]
pub fn q6_k(block: &[u8; 210], part: usize) -> WeightBlock {
    let low = record::<BLOCK>(block, part / 4 * 2 + part % 2);
    let high = bit_pairs(&block[128..], part);
    let codes = codes(|i| low[i] >> (part % 4 / 2 * 4) & 15 | high[i] << 4);
    WeightBlock::new(codes, half(block, 208), [0, 1].map(|g| block[192 + 2 * part + g] as i8))
}

/// A Q3_K block has 32 bytes of third bits, 64 bytes of bit pairs, 16 six-bit factors in 12 bytes,
/// and the scale.
#[inline(always)]
pub fn q3_k(block: &[u8; 110], part: usize) -> WeightBlock {
    let low = bit_pairs(&block[32..], part);
    let codes = codes(|i| low[i] | (block[i] >> part & 1) << 2);
    let factor = |at: usize| {
        let low = block[96 + at % 8] >> (at / 8 * 4) & 15;
        (low | (block[104 + at % 4] >> (at / 4 * 2) & 3) << 4) as i8 - 32
    };
    WeightBlock::new(codes, half(block, 108), [factor(2 * part), factor(2 * part + 1)])
}

/// A Q2_K block has 16 bytes that each hold a group's two factors, 64 bytes of bit pairs, the scale
/// and the offset.
#[inline(always)]
pub fn q2_k(block: &[u8; 84], part: usize) -> WeightBlock {
    let factors = record::<2>(block, part);
    WeightBlock {
        codes: bit_pairs(&block[16..], part),
        scale: half(block, 80),
        scale_factors: factors.map(|both| (both & 15) as i8),
        offset: -half(block, 82),
        offset_factors: factors.map(|both| (both >> 4) as i8),
    }
}

/// Each 32 bytes hold two bits for each weight of four parts.
#[inline(always)]
fn bit_pairs(bytes: &[u8], part: usize) -> [u8; BLOCK] {
    let bytes = record::<BLOCK>(bytes, part / 4);
    codes(|i| bytes[i] >> (part % 4 * 2) & 3)
}
