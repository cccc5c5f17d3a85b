//! The layouts of panels of the grid types, IQ1 to IQ3.
//!
//! A panel is a series of super-blocks of 256 columns. A super-block has an f16 scale for each row,
//! then planes, which give each row four bytes, and then lines, which give each row one byte. Its
//! first planes hold factors: there is one for each group, with a nibble for each record of 32
//! columns.
//!
//! Both layouts lead to *symbols*: a nibble for each weight, which [`GridLayout::levels`] turns
//! into its value. The symbols of a run of eight columns fill a word. Byte `j` has column `j` in its
//! low nibble, and column `j + 4` in its high one.
//!
//! | Types | Symbol | Compact | Wide |
//! |---|---|---|---|
//! | IQ1 | `4 * digit + is_moved_up` | Indices, whose twelfth bit is the move | Digits, moves |
//! | IQ2 | `digit + 4 * is_negated` | Signs, indices | Three bits of each symbol |
//! | IQ3 | `digit + 8 * is_negated` | Signs, indices | Symbols |
//!
//! - **Indices.** Each point has a line with the low bytes of its indices. Lines with the high bits
//!   follow. They come in pairs, for even and for odd points, and their bytes fill from bit 0.
//! - **Signs.** A record has one plane, in which run `r` has bit `r` of each nibble.
//! - **Digits.** A plane has two runs, with the first in the high half of each nibble.
//! - **Moves.** A super-block has one plane, with a bit for each run that is moved up.
//! - **Three bits.** A record has three planes. Plane `r` has run `r`, and in the top bit of each
//!   nibble it has bit `r` of the fourth run.

use covey_backend::WeightLayout;
use covey_formats::unpack::{BLOCK, GridType};

/// The number of columns in a super-block.
pub const SUPER_BLOCK: usize = 256;
/// The number of records in a super-block.
pub const RECORDS: usize = 8;
/// The number of runs of eight columns in a record.
pub const RUNS: usize = 4;
/// A word in which each nibble is 1.
pub const EACH_NIBBLE: u32 = 0x1111_1111;

/// The grid types that share a form of symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Iq1,
    Iq2,
    Iq3,
}

/// The layout of one grid type's panels. Its sizes and offsets are for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridLayout {
    pub ty: GridType,
    pub width: WeightLayout,
}

impl GridLayout {
    pub const fn family(self) -> Family {
        match self.ty {
            GridType::Iq1S | GridType::Iq1M => Family::Iq1,
            GridType::Iq2Xxs | GridType::Iq2Xs | GridType::Iq2S => Family::Iq2,
            GridType::Iq3Xxs | GridType::Iq3S => Family::Iq3,
        }
    }

    /// The number of groups in a record, each of which has its own factor.
    pub const fn groups(self) -> usize {
        self.ty.quant_type().scheme().groups
    }

    /// The number of points in a record.
    pub const fn points(self) -> usize {
        BLOCK / self.ty.grid().dimensions
    }

    /// The number of bits that an index has above its low byte.
    pub const fn high_bits(self) -> usize {
        table_len(self.ty).ilog2() as usize - 8
    }

    /// The bit of an IQ2 or IQ3 symbol that negates it.
    pub const fn sign_bit(self) -> usize {
        if matches!(self.family(), Family::Iq2) { 2 } else { 3 }
    }

    /// The first plane of digits or symbols.
    pub const fn codes_at(self) -> usize {
        self.groups()
    }

    /// The first plane of signs or moves.
    pub const fn signs_at(self) -> usize {
        match (self.width, self.family()) {
            (WeightLayout::Compact, _) => self.codes_at(),
            (WeightLayout::Wide, Family::Iq1) => self.codes_at() + 2 * RECORDS,
            (WeightLayout::Wide, Family::Iq2) => self.codes_at() + 3 * RECORDS,
            (WeightLayout::Wide, Family::Iq3) => self.codes_at() + 4 * RECORDS,
        }
    }

    /// The number of planes in a super-block.
    pub const fn planes(self) -> usize {
        self.signs_at()
            + match (self.width, self.family()) {
                (WeightLayout::Compact, Family::Iq2 | Family::Iq3) => RECORDS,
                (WeightLayout::Wide, Family::Iq1) => 1,
                _ => 0,
            }
    }

    /// The offset in a super-block of the indices.
    pub const fn indices_at(self) -> usize {
        2 + 4 * self.planes()
    }

    /// The size of a super-block.
    pub const fn bytes(self) -> usize {
        self.indices_at()
            + match self.width {
                WeightLayout::Compact => RECORDS * self.points() * (8 + self.high_bits()) / 8,
                WeightLayout::Wide => 0,
            }
    }

    /// The value of each symbol. IQ2 ignores a symbol's top bit.
    pub const fn levels(self) -> [i8; 16] {
        let magnitudes = self.ty.grid().levels;
        let mut levels = [0; 16];
        let mut symbol = 0;
        while symbol < 16 {
            let digit = symbol % (1 << self.sign_bit()) % magnitudes.len();
            levels[symbol] = match self.family() {
                Family::Iq1 => 2 * (symbol % 10) as i8 - 9,
                _ if symbol >> self.sign_bit() & 1 == 0 => magnitudes[digit],
                _ => -magnitudes[digit],
            };
            symbol += 1;
        }
        levels
    }
}

/// Returns the symbols of each point, before any signs. A point in four dimensions fills only the
/// low nibbles. Any `u16` may index the table, so that the kernels need not check its bounds.
#[inline(always)]
pub fn table<G: ConstGrid>() -> &'static [u32] {
    &TABLES[const { table_start(G::LAYOUT.ty) }..][..1 << 16]
}

/// The types whose tables lie one after another in [`TABLES`]. IQ1_M has the same grid as IQ1_S.
const TABLE_ORDER: [GridType; 6] = {
    use GridType::*;
    [Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, Iq1S]
};

const fn table_len(ty: GridType) -> usize {
    match ty {
        GridType::Iq1S | GridType::Iq1M => 2 * ty.grid().points(),
        _ => ty.grid().points(),
    }
}

const fn table_start(ty: GridType) -> usize {
    let mut start = 0;
    let mut position = 0;
    while position + 1 < TABLE_ORDER.len() && TABLE_ORDER[position] as u8 != ty as u8 {
        start += table_len(TABLE_ORDER[position]);
        position += 1;
    }
    start
}

const TABLES_LEN: usize = table_start(GridType::Iq1S) + (1 << 16);

static TABLES: [u32; TABLES_LEN] = {
    let mut tables = [0; TABLES_LEN];
    let mut position = 0;
    while position < TABLE_ORDER.len() {
        let ty = TABLE_ORDER[position];
        let grid = ty.grid();
        let start = table_start(ty);
        let points = grid.points();
        let mut at = 0;
        while at < grid.digits.len() {
            let entry = start + at / grid.dimensions;
            let column = at % grid.dimensions;
            let shift = column % 4 * 8 + column / 4 * 4;
            let digit = grid.digits[at] as u32;
            if let GridType::Iq1S = ty {
                tables[entry] |= (4 * digit + 1) << shift;
                tables[entry + points] |= (4 * digit) << shift;
            } else {
                tables[entry] |= digit << shift;
            }
            at += 1;
        }
        position += 1;
    }
    tables
};

/// A layout as a type, so that a kernel is compiled with the layout as a constant.
pub trait ConstGrid {
    const LAYOUT: GridLayout;
    const FAMILY: Family = Self::LAYOUT.family();
}

/// Work that is compiled once for each layout.
pub trait PerGrid {
    fn with<G: ConstGrid>(self);
}

impl GridLayout {
    /// Calls `work` with this layout as a type.
    pub fn specialise(self, work: impl PerGrid) {
        macro_rules! each {
            ($($ty:ident),*) => {
                match self.ty {$(
                    GridType::$ty => {
                        struct $ty<const IS_WIDE: bool>;
                        impl<const IS_WIDE: bool> ConstGrid for $ty<IS_WIDE> {
                            const LAYOUT: GridLayout = GridLayout {
                                ty: GridType::$ty,
                                width: if IS_WIDE { WeightLayout::Wide } else { WeightLayout::Compact },
                            };
                        }
                        match self.width {
                            WeightLayout::Compact => work.with::<$ty<false>>(),
                            WeightLayout::Wide => work.with::<$ty<true>>(),
                        }
                    }
                )*}
            };
        }
        each!(Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S)
    }
}
