//! Unpackers for the I-quants whose codes index a grid of points in four or eight dimensions.
//!
//! The grids are constants of the formats, and come from ggml (MIT licence, copyright the ggml
//! authors). Each file under `grids/` has a word for a point, and in it a digit for each
//! coordinate's level.

use half::f16;

use super::{BLOCK, WeightBlock, half, nibble, record, word};

const IQ2_LEVELS: [i8; 3] = [8, 25, 43];

static IQ1: [[i8; 8]; 2048] = grid(include_bytes!("grids/iq1_s.txt"), &[-8, 0, 8]);
static IQ2_XXS: [[i8; 8]; 256] = grid(include_bytes!("grids/iq2_xxs.txt"), &IQ2_LEVELS);
static IQ2_XS: [[i8; 8]; 512] = grid(include_bytes!("grids/iq2_xs.txt"), &IQ2_LEVELS);
static IQ2_S: [[i8; 8]; 1024] = grid(include_bytes!("grids/iq2_s.txt"), &IQ2_LEVELS);
static IQ3_XXS: [[i8; 4]; 256] =
    grid(include_bytes!("grids/iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S: [[i8; 4]; 512] =
    grid(include_bytes!("grids/iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15]);

const fn grid<const SIZE: usize, const POINTS: usize>(
    mut text: &[u8],
    levels: &[i8],
) -> [[i8; SIZE]; POINTS] {
    let mut points = [[0; SIZE]; POINTS];
    let mut filled = 0;
    while let [byte, rest @ ..] = text {
        if byte.is_ascii_digit() {
            points[filled / SIZE][filled % SIZE] = levels[(*byte - b'0') as usize];
            filled += 1;
        }
        text = rest;
    }
    assert!(filled == SIZE * POINTS);
    points
}

/// A word of eight codes, each of which is 1.
const ONES: u64 = u64::MAX / 255;

/// Gathers the codes of four runs of eight weights.
#[inline(always)]
fn runs(run: impl Fn(usize) -> u64) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    for (index, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        *codes = run(index).to_le_bytes();
    }
    codes
}

#[inline(always)]
fn point<const SIZE: usize>(coordinates: [i8; SIZE]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..SIZE].copy_from_slice(&coordinates.map(i8::cast_unsigned));
    u64::from_le_bytes(bytes)
}

/// Returns the codes of eight positive magnitudes, each negated if its bit of `signs` is set.
#[inline(always)]
fn signed(magnitudes: u64, signs: u8) -> u64 {
    let own_bits = (u64::from(signs) * ONES) & 0x8040_2010_0804_0201;
    let negative = (own_bits + 0x7f * ONES) >> 7 & ONES;
    ((magnitudes ^ (negative * 255)) + negative) ^ (0x80 * ONES)
}

/// Returns seven stored signs, and an eighth that makes the number of negatives even.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    let stored = bits as u8 & 127;
    stored | (stored.count_ones() as u8) << 7
}

/// A stored factor `n` stands for `2n + 1`.
#[inline(always)]
fn odd(stored: impl Into<u32>) -> i8 {
    2 * stored.into() as i8 + 1
}

/// Each part of an IQ2_XXS block has four indices, and a word with four sets of signs and the
/// factor.
#[inline(always)]
pub fn iq2_xxs(block: &[u8; 66], part: usize) -> WeightBlock {
    let indices = record::<4>(&block[2..], 2 * part);
    let rest = u32::from_le_bytes(*record(&block[2..], 2 * part + 1));
    let codes = runs(|run| {
        signed(point(IQ2_XXS[usize::from(indices[run])]), even_signs(rest >> (7 * run)))
    });
    WeightBlock::new(codes, half(block, 0) / 8.0, [odd(rest >> 28); 2])
}

/// Each run of an IQ2_XS block has a nine-bit index below its signs. A factor for each 16 weights
/// follows the runs.
#[inline(always)]
pub fn iq2_xs(block: &[u8; 74], part: usize) -> WeightBlock {
    let codes = runs(|run| {
        let both = word(block, 2 + 8 * part + 2 * run);
        signed(point(IQ2_XS[usize::from(both & 511)]), even_signs(u32::from(both >> 9)))
    });
    let factors = block[66 + part];
    WeightBlock::new(codes, half(block, 0) / 8.0, [odd(factors & 15), odd(factors >> 4)])
}

/// An IQ2_S block has 32 low bytes of indices, 32 bytes of signs, 8 of the indices' top bit pairs,
/// and 8 of factors.
#[inline(always)]
pub fn iq2_s(block: &[u8; 82], part: usize) -> WeightBlock {
    let codes = runs(|run| {
        let top = usize::from(block[66 + part] >> (2 * run) & 3);
        let index = usize::from(block[2 + 4 * part + run]) | top << 8;
        signed(point(IQ2_S[index]), block[34 + 4 * part + run])
    });
    let factors = block[74 + part];
    WeightBlock::new(codes, half(block, 0) / 8.0, [odd(factors & 15), odd(factors >> 4)])
}

/// An IQ3_XXS block has 64 indices, and then for each part a word with four sets of signs and the
/// factor.
#[inline(always)]
pub fn iq3_xxs(block: &[u8; 98], part: usize) -> WeightBlock {
    let rest = u32::from_le_bytes(*record(&block[66..], part));
    let four = |at: usize| point(IQ3_XXS[usize::from(block[2 + 8 * part + at])]);
    let codes =
        runs(|run| signed(four(2 * run) | four(2 * run + 1) << 32, even_signs(rest >> (7 * run))));
    WeightBlock::new(codes, half(block, 0) / 4.0, [odd(rest >> 28); 2])
}

/// An IQ3_S block has 64 low bytes of indices, 8 bytes of their top bits, 32 of signs, and 4 of
/// factors.
#[inline(always)]
pub fn iq3_s(block: &[u8; 110], part: usize) -> WeightBlock {
    let four = |at: usize| {
        let top = usize::from(block[66 + part] >> at & 1);
        point(IQ3_S[usize::from(block[2 + 8 * part + at]) | top << 8])
    };
    let codes =
        runs(|run| signed(four(2 * run) | four(2 * run + 1) << 32, block[74 + 4 * part + run]));
    WeightBlock::new(codes, half(block, 0), [odd(nibble(&block[106..], part)); 2])
}

/// Returns the codes of a ternary point that is moved up or down by an eighth. The codes count
/// eighths.
#[inline(always)]
fn shifted(low: u8, top: u16, down: bool) -> u64 {
    let codes = point(IQ1[usize::from(low) | usize::from(top & 7) << 8]) ^ (0x80 * ONES);
    codes - ONES + u64::from(!down) * 2 * ONES
}

/// An IQ1_S block has 32 low bytes of indices, and then for each part a word with their top bits,
/// the factor and the shift.
#[inline(always)]
pub fn iq1_s(block: &[u8; 50], part: usize) -> WeightBlock {
    let rest = word(block, 34 + 2 * part);
    let codes = runs(|run| shifted(block[2 + 4 * part + run], rest >> (3 * run), rest >> 15 != 0));
    WeightBlock::new(codes, half(block, 0) / 8.0, [odd(rest >> 12 & 7); 2])
}

/// An IQ1_M block has 32 low bytes of indices, a nibble with the top bits and shift of each, and
/// four words that each hold four factors and a quarter of the scale.
#[inline(always)]
pub fn iq1_m(block: &[u8; 56], part: usize) -> WeightBlock {
    let codes = runs(|run| {
        let rest = nibble(&block[32..], 4 * part + run);
        shifted(block[4 * part + run], rest.into(), rest & 8 != 0)
    });
    let scale = (0..4).fold(0, |bits, at| bits | word(block, 48 + 2 * at) >> 12 << (4 * at));
    let factors = word(block, 48 + part / 2 * 2) >> (part % 2 * 6);
    let scale = f16::from_bits(scale).to_f32_const() / 8.0;
    WeightBlock::new(codes, scale, [odd(factors & 7), odd(factors >> 3 & 7)])
}
