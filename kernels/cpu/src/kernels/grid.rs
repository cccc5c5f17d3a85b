//! Reads panels of the grid types, IQ1 to IQ3, to multiply them by a few rows or to unpack them for
//! many.

use std::marker::PhantomData;

use bytemuck::Zeroable;
use covey_backend::WeightLayout;

use super::unpacked::Unpacked;
use super::{PREFETCH_BYTES, Q8Block, Sums};
use crate::matrix::LINE_BYTES;
use crate::simd::{MAX_WIDTH, Simd};
use crate::weight::grid_layout::{
    ConstGrid, EACH_NIBBLE, Family, GridLayout, RECORDS, RUNS, table,
};

/// A word in which each byte is 1.
const EACH_BYTE: u32 = 0x0101_0101;

/// What is worked out once for each super-block.
struct Prepared<S: Simd> {
    /// The scale times the factor, by record, group and half.
    scales: [[[S::F; 2]; 2]; RECORDS],
    /// In wide IQ1, each record's four moves in every nibble, by half.
    moves: [[S::I; 2]; RECORDS],
    /// Indices of more than eight bits, as [`Simd::zip_bytes`] joins each pair of lines.
    indices: [[S::I; 2]; RECORDS * RUNS],
}

/// One super-block of a panel.
struct SuperBlock<'a, S: Simd, G> {
    simd: S,
    bytes: &'a [u8],
    prepared: &'a mut Prepared<S>,
    grid: PhantomData<G>,
}

impl<S: Simd> Prepared<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let scales = [[[simd.splat(0.0); 2]; 2]; RECORDS];
        Self { scales, moves: Zeroable::zeroed(), indices: Zeroable::zeroed() }
    }
}

impl<'a, S: Simd, G: ConstGrid> SuperBlock<'a, S, G> {
    const LANES: usize = 2 * S::WIDTH;
    const BYTES: usize = Self::LANES * G::LAYOUT.bytes();
    const INDICES_AT: usize = Self::LANES * G::LAYOUT.indices_at();
    const HAS_LONG_INDICES: bool =
        matches!(G::LAYOUT.width, WeightLayout::Compact) && G::LAYOUT.high_bits() > 0;

    #[inline(always)]
    fn open(simd: S, panel: &'a [u8], index: usize, prepared: &'a mut Prepared<S>) -> Self {
        let bytes = &panel[index * Self::BYTES..][..Self::BYTES];
        let mut this = Self { simd, bytes, prepared, grid: PhantomData };
        if Self::HAS_LONG_INDICES {
            this.join_indices();
        }
        unrolled!(half in [0, 1] {
            this.prepare_scales(half);
            if let (WeightLayout::Wide, Family::Iq1) = (G::LAYOUT.width, G::FAMILY) {
                this.spread_moves(half);
            }
        });
        this
    }

    #[inline(always)]
    fn plane(&self, plane: usize, half: usize) -> S::I {
        self.simd.load_bytes(&self.bytes[(1 + 2 * plane + half) * 4 * S::WIDTH..])
    }

    #[inline(always)]
    fn prepare_scales(&mut self, half: usize) {
        let simd = self.simd;
        let unit = const { G::LAYOUT.ty.scale_unit() };
        let scale = simd.load_f16(&self.bytes[half * 2 * S::WIDTH..]);
        for group in 0..const { G::LAYOUT.groups() } {
            unrolled!(record in [0, 1, 2, 3, 4, 5, 6, 7] {
                // A nibble is converted where it lies in its half of the word, which saves shifts.
                let (shift, place) = (record / 4 * 16, 1 << (record % 4 * 4));
                let stored = field(simd, self.plane(group, half), -(shift as i32), 15 * place);
                let twice = simd.splat(2.0 * unit / place as f32);
                let factor = simd.mul_add(simd.to_float(stored), twice, simd.splat(unit));
                self.prepared.scales[record][group][half] = simd.mul(scale, factor);
            });
        }
    }

    #[inline(always)]
    fn spread_moves(&mut self, half: usize) {
        let simd = self.simd;
        let plane = self.plane(const { G::LAYOUT.signs_at() }, half);
        unrolled!(record in [0, 1, 2, 3, 4, 5, 6, 7] {
            let moves = field(simd, plane, -((RUNS * record) as i32), 15);
            self.prepared.moves[record][half] =
                simd.mul_int(moves, simd.splat_int(EACH_NIBBLE.cast_signed()));
        });
    }

    /// Joins the low bytes of the indices to their high bits. A vector is a pair of lines.
    #[inline(always)]
    fn join_indices(&mut self) {
        let simd = self.simd;
        let bits = const { G::LAYOUT.high_bits() };
        let pairs = RECORDS * const { G::LAYOUT.points() } / 2;
        let lines = &self.bytes[Self::INDICES_AT..];
        for high in 0..pairs * bits / 8 {
            let high_bits = simd.load_bytes(&lines[(pairs + high) * 2 * Self::LANES..]);
            unrolled!(part in [0, 1, 2, 3, 4, 5, 6, 7] {
                if part * bits < 8 {
                    let pair = high * 8 / bits + part;
                    let mask = ((1 << bits) - 1) * EACH_BYTE;
                    self.prepared.indices[pair] = simd.zip_bytes(
                        simd.load_bytes(&lines[pair * 2 * Self::LANES..]),
                        field(simd, high_bits, -((part * bits) as i32), mask),
                    );
                }
            });
        }
    }

    /// Looks up the symbols of one of a record's points. Indices are read two at a time, since the
    /// number of loads bounds the speed.
    #[inline(always)]
    fn point(&self, record: usize, point: usize, half: usize) -> S::I {
        let points = const { G::LAYOUT.points() };
        let table = table::<G>();
        let pair = record * (points / 2) + point / 2;
        let mut words = [[0; 2]; MAX_WIDTH / 2];
        for (lanes, words) in words[..S::WIDTH / 2].iter_mut().enumerate() {
            let at = point % 2 * Self::LANES + half * S::WIDTH + 2 * lanes;
            let (first, second) = if Self::HAS_LONG_INDICES {
                let zipped = bytemuck::bytes_of(&self.prepared.indices[pair][at / 8 % 2]);
                let both =
                    u32::from_le_bytes(zipped.as_chunks().0[at / 16 * 4 + at % 8 / 2]) as usize;
                (both & 0xffff, both >> 16)
            } else {
                let bytes = &self.bytes[Self::INDICES_AT + pair * 2 * Self::LANES + at..];
                let both = usize::from(u16::from_le_bytes(bytes.as_chunks().0[0]));
                (both & 0xff, both >> 8)
            };
            *words = [table[first], table[second]];
        }
        self.simd.load_bytes(bytemuck::cast_slice(&words))
    }

    /// Returns the symbols of a run's two quads. Each byte has one in its low nibble, and is below
    /// 128. In IQ1, the high nibble is zero.
    #[inline(always)]
    fn symbols(&self, record: usize, run: usize, half: usize) -> [S::I; 2] {
        let simd = self.simd;
        let codes = const { G::LAYOUT.codes_at() };
        let to_sign_bit = const { G::LAYOUT.sign_bit() } as i32 - run as i32;
        let nibbles = match (G::LAYOUT.width, G::FAMILY) {
            (WeightLayout::Compact, Family::Iq1) => self.point(record, run, half),
            (WeightLayout::Compact, Family::Iq2) => {
                let signs = self.plane(const { G::LAYOUT.signs_at() } + record, half);
                let signs = field(simd, signs, to_sign_bit, 4 * EACH_NIBBLE);
                simd.or(self.point(record, run, half), signs)
            }
            (WeightLayout::Compact, Family::Iq3) => {
                let signs = self.plane(const { G::LAYOUT.signs_at() } + record, half);
                let first = field(simd, signs, to_sign_bit, 8 * EACH_BYTE);
                let second = field(simd, signs, to_sign_bit - 4, 8 * EACH_BYTE);
                return [
                    simd.or(self.point(record, 2 * run, half), first),
                    simd.or(self.point(record, 2 * run + 1, half), second),
                ];
            }
            (WeightLayout::Wide, Family::Iq1) => {
                let digits = self.plane(codes + 2 * record + run / 2, half);
                let digits = field(simd, digits, run as i32 % 2 * 2, 12 * EACH_NIBBLE);
                let moves = self.prepared.moves[record][half];
                // All the runs of a record of IQ1_S move together.
                let run = if const { G::LAYOUT.groups() } == 1 { 0 } else { run };
                simd.or(digits, field(simd, moves, -(run as i32), EACH_NIBBLE))
            }
            (WeightLayout::Wide, Family::Iq2) if run == 3 => {
                let mut fourth = simd.splat_int(0);
                unrolled!(bit in [0, 1, 2] {
                    let plane = self.plane(codes + 3 * record + bit, half);
                    fourth = simd.or(fourth, field(simd, plane, bit as i32 - 3, EACH_NIBBLE << bit));
                });
                fourth
            }
            (WeightLayout::Wide, Family::Iq2) => {
                field(simd, self.plane(codes + 3 * record + run, half), 0, 7 * EACH_NIBBLE)
            }
            (WeightLayout::Wide, Family::Iq3) => self.plane(codes + RUNS * record + run, half),
        };
        match G::FAMILY {
            // The top bit of each nibble is clear.
            Family::Iq2 => [nibbles, simd.shift(nibbles, -4)],
            _ => {
                [field(simd, nibbles, 0, 15 * EACH_BYTE), field(simd, nibbles, -4, 15 * EACH_BYTE)]
            }
        }
    }

    /// Computes one group's dot products of [`Unsigned`] codes with a block of each row.
    #[inline(always)]
    fn dots<const T: usize>(
        &self,
        record: usize,
        group: usize,
        inputs: &[&Q8Block; T],
    ) -> [[S::I; 2]; T] {
        let simd = self.simd;
        let Unsigned { codes, bits, .. } = const { Unsigned::of(G::LAYOUT) };
        let groups = const { G::LAYOUT.groups() };
        let dot_run = S::dot_run(bits).min(2 * RUNS / groups);
        let mut totals = [[simd.splat_int(0); 2]; T];
        let mut partials = totals;
        unrolled!(run in [0, 1, 2, 3] {
            if run * groups / RUNS == group {
                unrolled!(half in [0, 1] {
                    let symbols = self.symbols(record, run, half);
                    unrolled!(second in [0, 1] {
                        let quad = 2 * run + second;
                        let codes = match G::FAMILY {
                            Family::Iq1 => symbols[second],
                            Family::Iq2 | Family::Iq3 => simd.look_up_low(&codes, symbols[second]),
                        };
                        for row in 0..T {
                            let total = &mut totals[row][half];
                            let partial = &mut partials[row][half];
                            if quad.is_multiple_of(dot_run) {
                                *partial = simd.open_dot(*total);
                            }
                            let input = simd.splat_int(inputs[row].quads[quad]);
                            *partial = simd.dot(bits, *partial, codes, input);
                            if (quad + 1).is_multiple_of(dot_run) {
                                *total = simd.close_dot(*total, *partial);
                            }
                        }
                    });
                });
            }
        });
        totals
    }

    /// Adds one group's products with a block of each row.
    #[inline(always)]
    fn add_group<const T: usize>(
        &self,
        record: usize,
        group: usize,
        inputs: &[&Q8Block; T],
        sums: &mut Sums<S, T>,
    ) {
        let simd = self.simd;
        let Unsigned { step, largest, .. } = const { Unsigned::of(G::LAYOUT) };
        let dots = self.dots(record, group, inputs);
        let scales = &self.prepared.scales[record][group];
        for (row, input) in inputs.iter().enumerate() {
            let minus_sum = input.group_minus_sum(const { G::LAYOUT.groups() }, group);
            // These floats are integers below 2^24, so nothing is rounded before the scales.
            let centring = simd.mul(simd.to_float(simd.splat_int(minus_sum)), simd.splat(largest));
            unrolled!(half in [0, 1] {
                let exact = simd.mul_add(simd.to_float(dots[row][half]), simd.splat(step), centring);
                let scale = simd.mul(scales[half], simd.splat(input.scale));
                sums[row][half] = simd.mul_add(exact, scale, sums[row][half]);
            });
        }
    }

    /// Prefetches one record's share of the bytes that come later.
    #[inline(always)]
    fn prefetch(&self, record: usize) {
        let share = Self::BYTES.div_ceil(RECORDS);
        let ahead = self.bytes.as_ptr().wrapping_add(Self::BYTES + PREFETCH_BYTES + record * share);
        for line in 0..share.div_ceil(LINE_BYTES) {
            self.simd.prefetch(ahead.wrapping_add(line * LINE_BYTES));
        }
    }
}

/// Shifts each lane, and keeps the bits that are set in `mask`.
#[inline(always)]
fn field<S: Simd>(simd: S, words: S::I, shift: i32, mask: u32) -> S::I {
    simd.and(simd.shift(words, shift), simd.splat_int(mask.cast_signed()))
}

/// The smallest unsigned codes for a layout's levels. A level is `step * code - largest`.
struct Unsigned {
    /// The code of each symbol. In IQ1, that is the symbol itself.
    codes: [u8; 16],
    bits: usize,
    step: f32,
    largest: f32,
}

impl Unsigned {
    const fn of(layout: GridLayout) -> Self {
        let (largest, step) = match layout.family() {
            Family::Iq1 => (9, 2),
            Family::Iq2 => (layout.levels()[2], 1),
            Family::Iq3 => (layout.levels()[7], 2),
        };
        let mut codes = [0; 16];
        let mut symbol = 0;
        while symbol < 16 {
            let raised = layout.levels()[symbol] + largest;
            assert!(raised >= 0 && raised % step == 0);
            codes[symbol] = (raised / step).cast_unsigned();
            symbol += 1;
        }
        let bits = (2 * largest / step).ilog2() as usize + 1;
        Self { codes, bits, step: step as f32, largest: largest as f32 }
    }
}

/// Multiplies a panel by each row. The rows have the same length.
#[inline(always)]
pub fn multiply<S: Simd, G: ConstGrid, const T: usize>(
    simd: S,
    panel: &[u8],
    rows: [&[Q8Block]; T],
) -> Sums<S, T> {
    let mut prepared = Prepared::new(simd);
    let mut sums = [[simd.splat(0.0); 2]; T];
    for (index, first) in rows[0].as_chunks::<RECORDS>().0.iter().enumerate() {
        let super_block = SuperBlock::<S, G>::open(simd, panel, index, &mut prepared);
        let mut blocks = [first; T];
        for row in 1..T {
            blocks[row] = &rows[row].as_chunks().0[index];
        }
        for (record, first) in first.iter().enumerate() {
            super_block.prefetch(record);
            let mut inputs = [first; T];
            for row in 1..T {
                inputs[row] = &blocks[row][record];
            }
            unrolled!(group in [0, 1] {
                if group < const { G::LAYOUT.groups() } {
                    super_block.add_group(record, group, &inputs, &mut sums);
                }
            });
        }
    }
    sums
}

/// Unpacks the super-block that starts at record `first`.
#[inline(always)]
pub fn unpack<S: Simd, G: ConstGrid>(
    simd: S,
    panel: &[u8],
    first: usize,
    records: &mut [Unpacked<S>],
) {
    let mut prepared = Prepared::new(simd);
    let super_block = SuperBlock::<S, G>::open(simd, panel, first / RECORDS, &mut prepared);
    let levels = bytemuck::cast(const { G::LAYOUT.levels() });
    for (record, unpacked) in records[..RECORDS].iter_mut().enumerate() {
        unrolled!(half in [0, 1] {
            unrolled!(run in [0, 1, 2, 3] {
                let symbols = super_block.symbols(record, run, half);
                unpacked.codes[2 * run][half] = simd.look_up_low(&levels, symbols[0]);
                unpacked.codes[2 * run + 1][half] = simd.look_up_low(&levels, symbols[1]);
            });
            for group in 0..const { G::LAYOUT.groups() } {
                unpacked.scales[group][half] = super_block.prepared.scales[record][group][half];
            }
        });
    }
}
