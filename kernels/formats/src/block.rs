//! Every ggml tensor type, with its block's length and size.

use std::{fmt, str::FromStr};

macro_rules! block_types {
    ($($variant:ident = $id:literal, $name:literal, $len:literal, $bytes:literal;)*) => {
        /// A ggml tensor type (`ggml_type`). A row is a series of blocks, each of which stores a
        /// fixed number of values in a fixed number of bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum BlockType {
            $(#[doc = concat!($name, ": ", $len, " values in ", $bytes, " bytes.")] $variant,)*
        }

        impl BlockType {
            /// Every type, in the order of their ids.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The number that a GGUF file stores.
            pub const fn id(self) -> u32 {
                match self { $(Self::$variant => $id,)* }
            }

            /// The name that llama.cpp gives the type, in upper case.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The number of values in one block.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $len,)* }
            }

            /// The size of one block in bytes.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)* }
            }
        }
    };
}

block_types! {
    F32 = 0, "F32", 1, 4;
    F16 = 1, "F16", 1, 2;
    Q4_0 = 2, "Q4_0", 32, 18;
    Q4_1 = 3, "Q4_1", 32, 20;
    Q5_0 = 6, "Q5_0", 32, 22;
    Q5_1 = 7, "Q5_1", 32, 24;
    Q8_0 = 8, "Q8_0", 32, 34;
    Q8_1 = 9, "Q8_1", 32, 36;
    Q2K = 10, "Q2_K", 256, 84;
    Q3K = 11, "Q3_K", 256, 110;
    Q4K = 12, "Q4_K", 256, 144;
    Q5K = 13, "Q5_K", 256, 176;
    Q6K = 14, "Q6_K", 256, 210;
    Q8K = 15, "Q8_K", 256, 292;
    Iq2Xxs = 16, "IQ2_XXS", 256, 66;
    Iq2Xs = 17, "IQ2_XS", 256, 74;
    Iq3Xxs = 18, "IQ3_XXS", 256, 98;
    Iq1S = 19, "IQ1_S", 256, 50;
    Iq4Nl = 20, "IQ4_NL", 32, 18;
    Iq3S = 21, "IQ3_S", 256, 110;
    Iq2S = 22, "IQ2_S", 256, 82;
    Iq4Xs = 23, "IQ4_XS", 256, 136;
    I8 = 24, "I8", 1, 1;
    I16 = 25, "I16", 1, 2;
    I32 = 26, "I32", 1, 4;
    I64 = 27, "I64", 1, 8;
    F64 = 28, "F64", 1, 8;
    Iq1M = 29, "IQ1_M", 256, 56;
    BF16 = 30, "BF16", 1, 2;
    Tq1_0 = 34, "TQ1_0", 256, 54;
    Tq2_0 = 35, "TQ2_0", 256, 66;
    Mxfp4 = 39, "MXFP4", 32, 17;
    Nvfp4 = 40, "NVFP4", 64, 36;
    Q1_0 = 41, "Q1_0", 128, 18;
}

impl BlockType {
    /// Returns the type that a GGUF file means by this number.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|ty| ty.id() == id)
    }

    /// Returns the size of `values` values, if they are whole blocks and the size fits in a `u64`.
    pub fn bytes_for(self, values: u64) -> Option<u64> {
        let len = self.block_len() as u64;
        values.is_multiple_of(len).then(|| (values / len).checked_mul(self.block_bytes() as u64))?
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a name in either case.
impl FromStr for BlockType {
    type Err = BlockError;

    fn from_str(name: &str) -> Result<Self, BlockError> {
        let found = Self::ALL.iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| BlockError::UnknownName(name.to_owned()))
    }
}

/// Why values could not be quantized or dequantized.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockError {
    /// The name is not one of ggml's types.
    #[error("{0:?} is not a tensor type; common ones are f16, bf16, q8_0 and q4_0")]
    UnknownName(String),
    /// There is no dequantizer for the type.
    #[error("{0} weights are not supported; use a Q8_0, Q6_K, Q5_K_M, Q4_K_M or Q4_0 file")]
    CannotRead(BlockType),
    /// There is no quantizer for the type.
    #[error("cannot quantize to {0}; choose f16, bf16, q8_0 or q4_0")]
    CannotWrite(BlockType),
    /// The values are not a whole number of blocks.
    #[error("{values} values are not a whole number of {ty} blocks")]
    PartialBlock {
        /// The type of the blocks.
        ty: BlockType,
        /// The number of values.
        values: usize,
    },
    /// The bytes and the values amount to different numbers of blocks.
    #[error("{bytes} bytes of {ty} do not hold {values} values")]
    Length {
        /// The type of the blocks.
        ty: BlockType,
        /// The number of bytes.
        bytes: usize,
        /// The number of values that were asked for.
        values: usize,
    },
    /// A value is infinite, NaN or too large for a quantized block.
    #[error("a weight is infinite, not a number or too large for {0}; the checkpoint is damaged")]
    NotFinite(BlockType),
}
