//! Unpackers for the types whose codes index a table of 16 levels.

use super::{BLOCK, WeightBlock, codes, half, nibble, nibbles, word};

/// The levels of IQ4_NL and IQ4_XS, which are constants of ggml's format.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The values of a four-bit float (E2M1), doubled so that they are integers.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[inline(always)]
pub fn iq4_nl(block: &[u8; 18], _part: usize) -> WeightBlock {
    WeightBlock::new(look_up(&IQ4_LEVELS, &block[2..]), half(block, 0), [1; 2])
}

/// An IQ4_XS block has the scale, the top bit pairs and the nibbles of eight factors, and 16 bytes
/// for each part.
#[inline(always)]
pub fn iq4_xs(block: &[u8; 136], part: usize) -> WeightBlock {
    let top = (word(block, 2) >> (2 * part) & 3) as u8;
    let factor = (nibble(&block[4..], part) | top << 4) as i8 - 32;
    WeightBlock::new(look_up(&IQ4_LEVELS, &block[8 + 16 * part..]), half(block, 0), [factor; 2])
}

/// An MXFP4 block's scale is a bare exponent (E8M0), which is halved here to suit the doubled
/// levels.
#[inline(always)]
pub fn mxfp4(block: &[u8; 17], _part: usize) -> WeightBlock {
    let exponent = u32::from(block[0]);
    let bits = if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 };
    WeightBlock::new(look_up(&FP4_LEVELS, &block[1..]), f32::from_bits(bits), [1; 2])
}

#[inline(always)]
fn look_up(levels: &[i8; 16], bytes: &[u8]) -> [u8; BLOCK] {
    let indices = nibbles(bytes);
    codes(|i| levels[usize::from(indices[i] & 15)] as u8 ^ 0x80)
}
