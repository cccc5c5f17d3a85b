//! The I-quants whose codes index a grid of points in four or eight dimensions.
//!
//! The grids are constants of the formats, and come from ggml (MIT licence, copyright the ggml
//! authors). Each file under `grids/` has a word for a point, and in it a digit for each
//! coordinate's level.

use super::grid_fields::{self, GridBlock, Stored};
use super::{BLOCK, QuantType, WeightBlock, word};
use crate::BlockType;

/// The points that a type's indices stand for.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The number of coordinates in a point, 4 or 8.
    pub dimensions: usize,
    /// The values that a coordinate can have, in ascending order.
    pub levels: &'static [i8],
    /// The coordinates of one point after another, each as its position in `levels`.
    pub digits: &'static [u8],
}

impl Grid {
    /// The number of points.
    pub const fn points(self) -> usize {
        self.digits.len() / self.dimensions
    }
}

const fn digits<const LEN: usize>(mut text: &[u8]) -> [u8; LEN] {
    let mut digits = [0; LEN];
    let mut filled = 0;
    while let [byte, rest @ ..] = text {
        if byte.is_ascii_digit() {
            digits[filled] = *byte - b'0';
            filled += 1;
        }
        text = rest;
    }
    assert!(filled == LEN);
    digits
}

/// Defines a grid, and a table with the values of its points, four coordinates to a word.
macro_rules! grid {
    ($grid:ident, $values:ident: $points:literal x $dimensions:literal, $file:literal, $levels:expr) => {
        const $grid: Grid = Grid {
            dimensions: $dimensions,
            levels: &$levels,
            digits: &digits::<{ $points * $dimensions }>(include_bytes!($file)),
        };
        static $values: [[u8; 4]; $points * $dimensions / 4] = values($grid);
    };
}

const fn values<const QUADS: usize>(grid: Grid) -> [[u8; 4]; QUADS] {
    let mut values = [[0; 4]; QUADS];
    let mut at = 0;
    while at < 4 * QUADS {
        values[at / 4][at % 4] = grid.levels[grid.digits[at] as usize].cast_unsigned();
        at += 1;
    }
    values
}

const IQ2_LEVELS: [i8; 3] = [8, 25, 43];

grid!(IQ1, IQ1_VALUES: 2048 x 8, "grids/iq1_s.txt", [-8, 0, 8]);
grid!(IQ2_XXS, IQ2_XXS_VALUES: 256 x 8, "grids/iq2_xxs.txt", IQ2_LEVELS);
grid!(IQ2_XS, IQ2_XS_VALUES: 512 x 8, "grids/iq2_xs.txt", IQ2_LEVELS);
grid!(IQ2_S, IQ2_S_VALUES: 1024 x 8, "grids/iq2_s.txt", IQ2_LEVELS);
grid!(IQ3_XXS, IQ3_XXS_VALUES: 256 x 4, "grids/iq3_xxs.txt", [4, 12, 20, 28, 36, 44, 52, 62]);
grid!(IQ3_S, IQ3_S_VALUES: 512 x 4, "grids/iq3_s.txt", [1, 3, 5, 7, 9, 11, 13, 15]);

/// The quantized types whose codes index a grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are those of `BlockType`")]
pub enum GridType {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

macro_rules! grid_types {
    ($($ty:ident: $read:ident, $grid:ident, $values:ident, $scale_unit:literal;)*) => {
        impl GridType {
            /// Returns the grid type that `ty` is, if it is one.
            pub const fn of(ty: QuantType) -> Option<Self> {
                match ty { $(QuantType::$ty => Some(Self::$ty),)* _ => None }
            }

            /// The same type, among all that unpack.
            pub const fn quant_type(self) -> QuantType {
                match self { $(Self::$ty => QuantType::$ty,)* }
            }

            /// The same type, with the sizes of its blocks in a file.
            pub const fn stored(self) -> BlockType {
                match self { $(Self::$ty => BlockType::$ty,)* }
            }

            /// The points that the type's indices stand for.
            #[inline]
            pub const fn grid(self) -> Grid {
                match self { $(Self::$ty => $grid,)* }
            }

            /// The power of two by which a stored scale is multiplied.
            #[inline]
            pub const fn scale_unit(self) -> f32 {
                match self { $(Self::$ty => $scale_unit,)* }
            }

            /// Reads the fields of the 32 weights from `32 * part` on, from one block in the file's
            /// format. `word(n)` is the block's `n`th little-endian word. A caller that keeps the
            /// words of several blocks side by side can thus read them all with vectors.
            #[inline(always)]
            pub fn read(self, word: impl Fn(usize) -> u16, part: usize) -> GridBlock {
                match self { $(Self::$ty => grid_fields::$read(Stored(word), part),)* }
            }
        }

        $(
            #[inline(always)]
            pub fn $read(stored: &[u8; BlockType::$ty.block_bytes()], part: usize) -> WeightBlock {
                unpack(GridType::$ty, &$values, stored, part)
            }
        )*
    };
}

grid_types! {
    Iq1S: iq1_s, IQ1, IQ1_VALUES, 0.125;
    Iq1M: iq1_m, IQ1, IQ1_VALUES, 0.125;
    Iq2Xxs: iq2_xxs, IQ2_XXS, IQ2_XXS_VALUES, 0.125;
    Iq2Xs: iq2_xs, IQ2_XS, IQ2_XS_VALUES, 0.125;
    Iq2S: iq2_s, IQ2_S, IQ2_S_VALUES, 0.125;
    Iq3Xxs: iq3_xxs, IQ3_XXS, IQ3_XXS_VALUES, 0.25;
    Iq3S: iq3_s, IQ3_S, IQ3_S_VALUES, 1.0;
}

/// A word of eight codes, each of which is 1.
const ONES: u64 = u64::MAX / 255;

#[inline(always)]
fn unpack(ty: GridType, values: &[[u8; 4]], stored: &[u8], part: usize) -> WeightBlock {
    let GridBlock { indices, signs, factors, scale } = ty.read(|at| word(stored, 2 * at), part);
    let mut codes = [0; BLOCK];
    for (run, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let quads = match ty.grid().dimensions {
            4 => [indices[2 * run], indices[2 * run + 1]],
            _ => [2 * indices[run], 2 * indices[run] + 1],
        };
        let quad = |at: usize| u64::from(u32::from_le_bytes(values[usize::from(quads[at])]));
        let point = quad(0) | quad(1) << 32;
        *codes = u64::to_le_bytes(match ty {
            GridType::Iq1S | GridType::Iq1M => shifted(point, signs[run] != 0),
            _ => signed(point, signs[run]),
        });
    }
    let odd = |stored: u16| 2 * stored as i8 + 1;
    let scale = scale.to_f32_const() * ty.scale_unit();
    WeightBlock::new(codes, scale, [odd(factors[0]), odd(factors[1])])
}

/// Returns the codes of eight positive magnitudes, each negated if its bit of `signs` is set.
#[inline(always)]
fn signed(magnitudes: u64, signs: u16) -> u64 {
    let own_bits = (u64::from(signs) * ONES) & 0x8040_2010_0804_0201;
    let negative = (own_bits + 0x7f * ONES) >> 7 & ONES;
    ((magnitudes ^ (negative * 255)) + negative) ^ (0x80 * ONES)
}

/// Returns the codes of a ternary point that is moved up or down by an eighth. The codes count
/// eighths.
#[inline(always)]
fn shifted(point: u64, down: bool) -> u64 {
    (point ^ (0x80 * ONES)) - ONES + u64::from(!down) * 2 * ONES
}
