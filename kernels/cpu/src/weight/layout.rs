//! The layouts of quantized panels.
//!
//! A panel is two vectors' worth of rows, one row a lane. It is a run of records, one for every 32
//! columns: the code planes, then the scale and the offset of each group. A plane gives each row four
//! bytes, one for each column of a quad. Where scales are factors, every eighth record is preceded by
//! the f16 scale and offset that the next eight multiply.

use covey_formats::unpack::{FP4_LEVELS, IQ4_LEVELS, QuantType, Scheme};

/// Runs of four columns in a record.
pub const QUADS: usize = 8;
/// The records that share a head.
pub const HEAD_RECORDS: usize = 8;

/// How codes are stored.
#[derive(Clone, Copy, Debug)]
pub enum Codes {
    /// A plane for each quad.
    Bytes,
    /// `low` planes (2 or 4) of each code's `low` lowest bits: plane `q` has quads `q`, `q + low` and
    /// so on. Then come `high` planes of its other bits, quad after quad. Bytes fill from bit 0.
    Split { low: usize, high: usize },
    /// Split as four low bits, which index these levels.
    Levels(&'static [i8; 16]),
}

/// How a record's scales and offsets are stored.
#[derive(Clone, Copy, Debug)]
pub enum Scales {
    F16,
    BF16,
    /// As i8, which multiply the head's.
    Factors,
    /// The same, but unsigned and in one byte: the scale's in its low nibble, the offset's above.
    NibbleFactors,
    /// As f32, in a panel that is unpacked at each use.
    Unpacked,
}

/// A layout's sizes are in bytes for each row.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub codes: Codes,
    pub scales: Scales,
    pub scheme: Scheme,
}

impl Layout {
    /// Of a code as the dot product gets it.
    pub const fn bits(self) -> usize {
        match self.codes {
            Codes::Split { low, high } => low + high,
            Codes::Bytes | Codes::Levels(_) => 8,
        }
    }

    /// The low and the high bits of a code as it is stored, each of which is also a count of planes.
    pub const fn stored_bits(self) -> (usize, usize) {
        match self.codes {
            Codes::Bytes => (8, 0),
            Codes::Split { low, high } => (low, high),
            Codes::Levels(_) => (4, 0),
        }
    }

    pub const fn code_bytes(self) -> usize {
        let (low, high) = self.stored_bits();
        4 * (low + high)
    }

    /// A scale, and perhaps an offset.
    pub const fn terms(self) -> usize {
        1 + self.scheme.has_offset as usize
    }

    /// Where a group's scale (term 0) or offset (term 1) is in a record.
    pub const fn term_at(self, group: usize, term: usize) -> usize {
        let bits = match self.scales {
            Scales::NibbleFactors => 4,
            Scales::Factors => 8,
            Scales::F16 | Scales::BF16 => 16,
            Scales::Unpacked => 32,
        };
        self.code_bytes() + (group * self.terms() + term) * bits / 8
    }

    pub const fn record_bytes(self) -> usize {
        self.term_at(self.scheme.groups, 0)
    }

    pub const fn head_bytes(self) -> usize {
        if matches!(self.scales, Scales::Factors | Scales::NibbleFactors) {
            2 * self.terms()
        } else {
            0
        }
    }

    /// Where a record's head is in the panel.
    pub const fn head_at(self, record: usize) -> usize {
        self.bytes(record / HEAD_RECORDS * HEAD_RECORDS)
    }

    /// Where a record is in the panel.
    pub const fn record_at(self, record: usize) -> usize {
        self.bytes(record) + self.head_bytes()
    }

    pub const fn bytes(self, records: usize) -> usize {
        records * self.record_bytes() + records / HEAD_RECORDS * self.head_bytes()
    }

    /// Whether weights stay in memory in this layout. The others stay as the file stores them.
    pub const fn is_resident(self) -> bool {
        !matches!(self.scales, Scales::Unpacked)
    }
}

/// A layout as a type.
pub trait Fixed {
    const LAYOUT: Layout;
}

/// Work that is compiled once for each layout.
pub trait PerLayout {
    fn with<L: Fixed>(self);
}

macro_rules! layouts {
    ($($first:ident $(| $more:ident)*: $codes:expr, $scales:ident;)*) => {
        impl Layout {
            pub const fn of(ty: QuantType) -> Self {
                use Codes::*;
                let (codes, scales) = match ty {
                    $(QuantType::$first $(| QuantType::$more)* => ($codes, Scales::$scales),)*
                };
                Self { codes, scales, scheme: ty.scheme() }
            }

            /// Does `work` with the layout of `ty`.
            pub fn specialise(ty: QuantType, work: impl PerLayout) {
                match ty {$(
                    QuantType::$first $(| QuantType::$more)* => {
                        struct $first;
                        impl Fixed for $first {
                            const LAYOUT: Layout = Layout::of(QuantType::$first);
                        }
                        work.with::<$first>();
                    }
                )*}
            }
        }
    };
}

// Types on one line have the same scheme.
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
    Iq3S | Iq3Xxs | Iq2Xxs | Iq1S: Bytes, Unpacked;
    Iq2S | Iq2Xs | Iq1M: Bytes, Unpacked;
}
