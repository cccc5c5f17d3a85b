//! The layouts of quantized panels, other than those of the grid types.
//!
//! A panel holds two vectors' worth of a weight's rows, one row in each lane. It is a series of
//! records, one for every 32 columns. A record has the bit planes of the codes, and then the scale
//! and the offset of each group. A plane gives each row four bytes, one for each column of a quad.
//! In the K-quants, whose scales are small integer factors, every eighth record is preceded by a
//! header with the super-block's f16 scale and offset.

use covey_formats::BlockType;
use covey_formats::unpack::{FP4_LEVELS, IQ4_LEVELS, QuantType, Scheme, WeightBlock};

/// The number of quads (runs of four columns) in a record.
pub const QUADS: usize = 8;
/// The number of records that share a header.
pub const HEADER_RECORDS: usize = 8;

/// How codes are stored.
#[derive(Clone, Copy, Debug)]
pub enum Codes {
    /// Each quad has a plane of whole bytes.
    Bytes,
    /// First come `low` planes (2 or 4) with each code's `low` lowest bits: plane `q` has quads
    /// `q`, `q + low` and so on. Then come `high` planes with the other bits, quad after quad.
    /// Bytes fill from bit 0.
    Split { low: usize, high: usize },
    /// The codes are four-bit indices into these levels, and are stored as in `Split`.
    Levels(&'static [i8; 16]),
}

/// How a record's scales and offsets are stored.
#[derive(Clone, Copy, Debug)]
pub enum Scales {
    F16,
    BF16,
    /// They are i8 factors, which multiply the header's scale and offset.
    Factors,
    /// They are unsigned factors that share one byte, with the scale's in the low nibble and the
    /// offset's in the high one.
    NibbleFactors,
}

/// The layout of one quantized type's panels. Its sizes and offsets are in bytes for each row.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub codes: Codes,
    pub scales: Scales,
    pub scheme: Scheme,
}

impl Layout {
    /// The number of bits in a code when it reaches the dot product.
    pub const fn bits(self) -> usize {
        match self.codes {
            Codes::Split { low, high } => low + high,
            Codes::Bytes | Codes::Levels(_) => 8,
        }
    }

    /// The number of low bits in a stored code, which is also the number of their planes.
    pub const fn low_bits(self) -> usize {
        match self.codes {
            Codes::Bytes => 8,
            Codes::Split { low, .. } => low,
            Codes::Levels(_) => 4,
        }
    }

    /// The number of high bits in a stored code, which is also the number of their planes.
    pub const fn high_bits(self) -> usize {
        match self.codes {
            Codes::Split { high, .. } => high,
            Codes::Bytes | Codes::Levels(_) => 0,
        }
    }

    pub const fn code_bytes(self) -> usize {
        4 * (self.low_bits() + self.high_bits())
    }

    /// The number of terms that a group has: a scale, and perhaps an offset.
    pub const fn terms(self) -> usize {
        1 + self.scheme.has_offset as usize
    }

    /// The offset in a record of a group's scale (term 0) or offset (term 1).
    pub const fn term_at(self, group: usize, term: usize) -> usize {
        let bits = match self.scales {
            Scales::NibbleFactors => 4,
            Scales::Factors => 8,
            Scales::F16 | Scales::BF16 => 16,
        };
        self.code_bytes() + (group * self.terms() + term) * bits / 8
    }

    pub const fn record_bytes(self) -> usize {
        self.term_at(self.scheme.groups, 0)
    }

    pub const fn header_bytes(self) -> usize {
        if matches!(self.scales, Scales::Factors | Scales::NibbleFactors) {
            2 * self.terms()
        } else {
            0
        }
    }

    /// The offset in the panel of a record's header.
    pub const fn header_at(self, record: usize) -> usize {
        self.bytes(record / HEADER_RECORDS * HEADER_RECORDS)
    }

    /// The offset in the panel of a record.
    pub const fn record_at(self, record: usize) -> usize {
        self.bytes(record) + self.header_bytes()
    }

    pub const fn bytes(self, records: usize) -> usize {
        records * self.record_bytes() + records / HEADER_RECORDS * self.header_bytes()
    }
}

/// A layout as a type, so that a kernel is compiled with the layout as a constant.
pub trait ConstLayout {
    const TYPE: QuantType;
    /// The same type, with the sizes of its blocks in a file.
    const STORED: BlockType;
    const LAYOUT: Layout = Layout::of(Self::TYPE);

    /// Unpacks the 32 weights from `32 * part` on, from one block in the file's format.
    #[inline(always)]
    fn unpack(stored: &[u8], part: usize) -> WeightBlock {
        Self::TYPE.unpack(stored, part)
    }
}

/// Work that is compiled once for each layout.
pub trait PerLayout {
    fn with<L: ConstLayout>(self);
}

macro_rules! layouts {
    ($($ty:ident: $codes:expr, $scales:ident;)*) => {
        impl Layout {
            /// Returns the layout of `ty`, which is not a grid type.
            pub const fn of(ty: QuantType) -> Self {
                use Codes::*;
                let (codes, scales) = match ty {
                    $(QuantType::$ty => ($codes, Scales::$scales),)*
                    _ => panic!("a grid type has a layout of its own"),
                };
                Self { codes, scales, scheme: ty.scheme() }
            }

            /// Calls `work` with the layout of `ty`, which is not a grid type, as a type.
            pub fn specialise(ty: QuantType, work: impl PerLayout) {
                match ty {
                    $(QuantType::$ty => {
                        struct $ty;
                        impl ConstLayout for $ty {
                            const TYPE: QuantType = QuantType::$ty;
                            const STORED: BlockType = BlockType::$ty;
                        }
                        work.with::<$ty>();
                    })*
                    _ => panic!("a grid type has a layout of its own"),
                }
            }
        }
    };
}

layouts! {
    Q8_0: Bytes, F16;
    Q4_0: Split { low: 4, high: 0 }, F16;
    Q4_1: Split { low: 4, high: 0 }, F16;
    Q5_0: Split { low: 4, high: 1 }, F16;
    Q5_1: Split { low: 4, high: 1 }, F16;
    Q4K: Split { low: 4, high: 0 }, Factors;
    Q5K: Split { low: 4, high: 1 }, Factors;
    Q6K: Split { low: 4, high: 2 }, Factors;
    Q3K: Split { low: 2, high: 1 }, Factors;
    Q2K: Split { low: 2, high: 0 }, NibbleFactors;
    Iq4Nl: Levels(&IQ4_LEVELS), F16;
    Iq4Xs: Levels(&IQ4_LEVELS), Factors;
    Mxfp4: Levels(&FP4_LEVELS), BF16;
}
