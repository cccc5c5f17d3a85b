//! Every quantized type in one form: 32 integer codes with their scales. Unpacking is exact. The
//! file layouts read here are ggml's.
//!
//! - `even`: types whose levels are evenly spaced.
//! - `tables`: types whose codes index a table of 16 levels.
//! - `grids`: types whose codes index a grid of points in four or eight dimensions.
//! - `grid_fields`: the file layouts of those types.

mod even;
mod grid_fields;
mod grids;
mod tables;

pub use grid_fields::GridBlock;
pub use grids::{Grid, GridType};
use half::f16;
pub use tables::{FP4_LEVELS, IQ4_LEVELS};

use crate::BlockType;

/// The number of weights in a [`WeightBlock`].
pub const BLOCK: usize = 32;

/// A block of 32 weights of any quantized type. Weight `i`, in group `g`, is
/// `scale * scale_factors[g] * (codes[i] - zero_point) + offset * offset_factors[g]`. The scale and
/// the offset have at most 11 significant bits, so their products with the factors are exact.
#[derive(Clone, Copy, Debug)]
pub struct WeightBlock {
    /// The codes. They are unsigned, as the first operand of x86's integer dot instructions must
    /// be.
    pub codes: [u8; BLOCK],
    /// The step between codes (ggml's `d`), before a group's factor.
    pub scale: f32,
    /// Each group's factor on the scale.
    pub scale_factors: [i8; 2],
    /// The amount that is added to every weight, before a group's factor.
    pub offset: f32,
    /// Each group's factor on the offset.
    pub offset_factors: [i8; 2],
}

impl WeightBlock {
    #[inline(always)]
    fn new(codes: [u8; BLOCK], scale: f32, scale_factors: [i8; 2]) -> Self {
        Self { codes, scale, scale_factors, offset: 0.0, offset_factors: [1; 2] }
    }
}

/// Which parts of a [`WeightBlock`] a type uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// The code that stands for zero.
    pub zero_point: i32,
    /// The number of groups, 1 or 2, into which a block's codes fall. Each group has factors of its
    /// own.
    pub groups: usize,
    /// Whether the type has an offset.
    pub has_offset: bool,
}

macro_rules! quant_types {
    ($($ty:ident: $unpack:path, $zero_point:literal, $groups:literal, $has_offset:literal;)*) => {
        /// The types that unpack into [`WeightBlock`]s.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum QuantType {
            $(#[doc = concat!("[`BlockType::", stringify!($ty), "`].")] $ty,)*
        }

        impl QuantType {
            /// Returns the quantized type that `ty` is, if it has an unpacker.
            pub const fn of(ty: BlockType) -> Option<Self> {
                match ty { $(BlockType::$ty => Some(Self::$ty),)* _ => None }
            }

            /// The parts of a block that this type uses.
            pub const fn scheme(self) -> Scheme {
                match self {
                    $(Self::$ty => Scheme {
                        zero_point: $zero_point,
                        groups: $groups,
                        has_offset: $has_offset,
                    },)*
                }
            }

            /// Unpacks the 32 weights from `32 * index` on, from a row in the file's format. It is
            /// inlined, so that a caller with a constant type gets only that type's code.
            ///
            /// # Panics
            ///
            /// Panics if the row ends before those weights.
            #[inline(always)]
            pub fn unpack(self, row: &[u8], index: usize) -> WeightBlock {
                match self {
                    $(Self::$ty => {
                        let parts = BlockType::$ty.block_len() / BLOCK;
                        $unpack(record(row, index / parts), index % parts)
                    })*
                }
            }
        }
    };
}

// Each line gives a type's unpacker, its zero point, its number of groups, and whether it has an
// offset.
quant_types! {
    Q8_0: even::q8_0, 128, 1, false;
    Q4_0: even::q4_0, 8, 1, false;
    Q4_1: even::q4_1, 0, 1, true;
    Q5_0: even::q5_0, 16, 1, false;
    Q5_1: even::q5_1, 0, 1, true;
    Q4K: even::q4_k, 0, 1, true;
    Q5K: even::q5_k, 0, 1, true;
    Q6K: even::q6_k, 32, 2, false;
    Q3K: even::q3_k, 4, 2, false;
    Q2K: even::q2_k, 0, 2, true;
    Iq4Nl: tables::iq4_nl, 128, 1, false;
    Iq4Xs: tables::iq4_xs, 128, 1, false;
    Mxfp4: tables::mxfp4, 128, 1, false;
    Iq3S: grids::iq3_s, 128, 1, false;
    Iq3Xxs: grids::iq3_xxs, 128, 1, false;
    Iq2S: grids::iq2_s, 128, 2, false;
    Iq2Xs: grids::iq2_xs, 128, 2, false;
    Iq2Xxs: grids::iq2_xxs, 128, 1, false;
    Iq1S: grids::iq1_s, 128, 1, false;
    Iq1M: grids::iq1_m, 128, 2, false;
}

#[inline(always)]
fn record<const BYTES: usize>(bytes: &[u8], index: usize) -> &[u8; BYTES] {
    &bytes.as_chunks().0[index]
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

#[inline(always)]
fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_bits(word(bytes, at)).to_f32_const()
}

/// Reads nibble `index`, where the low nibble of each byte comes first.
#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

/// Reads 32 codes from 16 bytes, of which byte `i` holds codes `i` and `i + 16`.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    for (i, byte) in record::<16>(bytes, 0).iter().enumerate() {
        codes[i] = byte & 15;
        codes[i + 16] = byte >> 4;
    }
    codes
}

/// Does what `array::from_fn` does, but is sure to be inlined and so vectorised.
#[inline(always)]
fn codes(code: impl Fn(usize) -> u8) -> [u8; BLOCK] {
    let mut codes = [0; BLOCK];
    for (i, place) in codes.iter_mut().enumerate() {
        *place = code(i);
    }
    codes
}
