//! Batches on AVX2 without VNNI. Its product of bytes gives 16-bit sums of two products, and
//! widening them costs another multiplication. So each type takes the way that adds up the longest
//! run of quads in 16 bits without overflow.

use std::arch::x86_64::__m256i as Vector;
use std::hint::black_box;
use std::ops::Range;

use covey_formats::unpack::QuantType;

use super::method::{Method, Pass, Prepared, Routines};
use super::{Batching, MIN_GRID_ROWS};
use crate::kernels::Q8Block;
use crate::simd::{self, Simd};
use crate::weight::layout::QUADS;

type Avx2 = simd::Avx2<false>;
type Codes = [[Vector; 2]; QUADS];

/// A run's sum fits in 16 bits if the magnitudes of the codes behind it add up to at most this.
const MAX_MAGNITUDES: i16 = i16::MAX / 127;
/// For fewer rows than this, halving or checking a record's codes costs more than longer runs save.
const MIN_PREPARED_ROWS: usize = 8;

impl Batching for Avx2 {
    fn routines(ty: QuantType, rows: usize) -> Option<Routines<Self>> {
        use QuantType::*;
        // A run of `n` quads takes `2 * n` codes into each sum. The comments give their magnitudes.
        let (min_rows, routines) = match ty {
            // At most 15, 31 and 3.
            Q4_1 | Q4K => (12, Routines::of::<Unsigned<8>, 1, true>()),
            Q5_1 | Q5K => (8, Routines::of::<Unsigned<4>, 1, true>()),
            Q2K => (4, Routines::of::<Unsigned<4>, 2, true>()),
            // At most 16.
            Q4_0 => (12, Routines::of::<Signed<8>, 1, false>()),
            Q5_0 => (8, Routines::of::<Signed<8>, 1, false>()),
            Mxfp4 => (4, Routines::of::<Signed<8>, 1, false>()),
            Iq3S | Iq1S => (MIN_GRID_ROWS, Routines::of::<Signed<8>, 1, false>()),
            // At most 32.
            Q6K | Q3K => (6, Routines::of::<Signed<4>, 2, false>()),
            Iq1M => (MIN_GRID_ROWS, Routines::of::<Signed<4>, 2, false>()),
            // At most 62.
            Iq3Xxs | Iq2Xxs if rows < MIN_PREPARED_ROWS => {
                (MIN_GRID_ROWS, Routines::of::<Signed<2>, 1, false>())
            }
            Iq2S | Iq2Xs if rows < MIN_PREPARED_ROWS => {
                (MIN_GRID_ROWS, Routines::of::<Signed<2>, 2, false>())
            }
            // At most 62, and even.
            Iq3Xxs => (MIN_GRID_ROWS, Routines::of::<Halved, 1, false>()),
            // At most 43, and mostly far less.
            Iq2Xxs => (MIN_GRID_ROWS, Routines::of::<MostlySmall, 1, false>()),
            Iq2S | Iq2Xs => (MIN_GRID_ROWS, Routines::of::<MostlySmall, 2, false>()),
            // Up to 128.
            Q8_0 | Iq4Nl | Iq4Xs => (10, Routines::of::<Winograd, 1, false>()),
        };
        (rows >= min_rows).then_some(routines)
    }
}

#[inline(always)]
fn splat_byte(simd: Avx2, byte: i8) -> Vector {
    simd.splat_int(i32::from_ne_bytes([byte.cast_unsigned(); 4]))
}

#[inline(always)]
fn splat_word(simd: Avx2, word: i16) -> Vector {
    simd.splat_int(bytemuck::cast([word; 2]))
}

/// Codes whose products are added up in 16 bits, in runs of `RUN` quads, and then widened and
/// multiplied by `STEP`.
///
/// The instruction takes one unsigned operand. If the codes are signed, that is the input plus 128,
/// and each run starts from minus 128 times the sum of its codes. The sum may wrap on the way, but
/// it ends as the true one.
struct Runs<'a, const RUN: usize, const IS_SIGNED: bool, const STEP: i16> {
    codes: &'a Codes,
    starts: [[Vector; 2]; QUADS / 2],
}

impl<'a, const RUN: usize, const IS_SIGNED: bool, const STEP: i16> Runs<'a, RUN, IS_SIGNED, STEP> {
    #[inline(always)]
    fn new(simd: Avx2, codes: &'a Codes) -> Self {
        let mut starts = [[simd.splat_int(0); 2]; QUADS / 2];
        if IS_SIGNED {
            for (quad, codes) in codes.iter().enumerate() {
                for (start, &codes) in starts[quad / RUN].iter_mut().zip(codes) {
                    let share = simd.multiply_bytes(splat_byte(simd, i8::MIN), codes);
                    *start = simd.subtract_words(*start, share);
                }
            }
        }
        Self { codes, starts }
    }
}

impl<const RUN: usize, const IS_SIGNED: bool, const STEP: i16> Prepared<Avx2>
    for Runs<'_, RUN, IS_SIGNED, STEP>
{
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn dots<const T: usize>(
        &self,
        simd: Avx2,
        quads: Range<usize>,
        tile: &[i32],
    ) -> [[Vector; 2]; T] {
        // The compiler would otherwise load the codes once for all tiles, and spill the sums.
        let codes = black_box(self.codes);
        let mut totals = [[simd.splat_int(0); 2]; T];
        let mut partials = totals;
        unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if quads.contains(&quad) {
                for row in 0..T {
                    let input = simd.splat_int(tile[row * QUADS + quad]);
                    let mut products = codes[quad];
                    // Zen 3 is fastest if both products come before their additions.
                    unrolled!(half in [0, 1] {
                        products[half] = simd.in_order(match IS_SIGNED {
                            true => simd.multiply_bytes(input, products[half]),
                            false => simd.multiply_bytes(products[half], input),
                        });
                    });
                    unrolled!(half in [0, 1] {
                        let partial = &mut partials[row][half];
                        if quad.is_multiple_of(RUN) {
                            *partial = self.starts[quad / RUN][half];
                        }
                        *partial = simd.in_order(simd.add_words(*partial, products[half]));
                        if (quad + 1).is_multiple_of(RUN) {
                            let widened = simd.multiply_words(*partial, splat_word(simd, STEP));
                            totals[row][half] = simd.in_order(simd.add_ints(totals[row][half], widened));
                        }
                    });
                }
            }
        });
        totals
    }
}

/// Writes a row's codes plus 128.
#[inline(always)]
fn pack_unsigned(block: &Q8Block, row: usize, tile: &mut [i32]) {
    for (word, quad) in tile[row * QUADS..][..QUADS].iter_mut().zip(block.quads) {
        *word = quad ^ i32::from_ne_bytes([128; 4]);
    }
}

/// For codes that are never negative.
struct Unsigned<const RUN: usize>;

impl<const RUN: usize> Method<Avx2> for Unsigned<RUN> {
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn pack(_simd: Avx2, block: &Q8Block, row: usize, tile: &mut [i32]) {
        tile[row * QUADS..][..QUADS].copy_from_slice(&block.quads);
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, Avx2, GROUPS, HAS_OFFSET>) {
        let runs = Runs::<RUN, false, 1>::new(pass.simd, &pass.record.codes);
        pass.run(&runs);
    }
}

/// For signed codes that are small enough for runs of `RUN` quads.
struct Signed<const RUN: usize>;

impl<const RUN: usize> Method<Avx2> for Signed<RUN> {
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn pack(_simd: Avx2, block: &Q8Block, row: usize, tile: &mut [i32]) {
        pack_unsigned(block, row, tile);
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, Avx2, GROUPS, HAS_OFFSET>) {
        let runs = Runs::<RUN, true, 1>::new(pass.simd, &pass.record.codes);
        pass.run(&runs);
    }
}

/// For even codes whose halves are small enough for runs of four quads.
struct Halved;

impl Method<Avx2> for Halved {
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn pack(_simd: Avx2, block: &Q8Block, row: usize, tile: &mut [i32]) {
        pack_unsigned(block, row, tile);
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, Avx2, GROUPS, HAS_OFFSET>) {
        let simd = pass.simd;
        let mut halves = pass.record.codes;
        for codes in halves.as_flattened_mut() {
            // These bytes are positive and even, so the shift moves no bit between them.
            let raised = simd.add_bytes(*codes, splat_byte(simd, 64));
            *codes = simd.add_bytes(simd.shift(raised, -1), splat_byte(simd, -32));
        }
        pass.run(&Runs::<4, true, 2>::new(simd, &halves));
    }
}

/// For codes below 64, which always allow runs of two quads. A record takes runs of four if its own
/// codes allow them.
struct MostlySmall;

impl Method<Avx2> for MostlySmall {
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn pack(_simd: Avx2, block: &Q8Block, row: usize, tile: &mut [i32]) {
        pack_unsigned(block, row, tile);
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, Avx2, GROUPS, HAS_OFFSET>) {
        let Pass { simd, record, .. } = pass;
        let mut excesses = simd.splat_int(0);
        for run in record.codes.as_chunks::<4>().0 {
            for half in 0..2 {
                let mut magnitudes = simd.splat_int(0);
                for codes in run {
                    magnitudes = simd.add_bytes(magnitudes, simd.abs_bytes(codes[half]));
                }
                let sums = simd.multiply_bytes(magnitudes, splat_byte(simd, 1));
                let room = simd.subtract_words(splat_word(simd, MAX_MAGNITUDES), sums);
                excesses = simd.or(excesses, room);
            }
        }
        if simd.has_negative_word(excesses) {
            pass.run(&Runs::<2, true, 1>::new(simd, &record.codes));
        } else {
            pass.run(&Runs::<4, true, 1>::new(simd, &record.codes));
        }
    }
}

/// For codes of any size, as 16-bit words, with Winograd's inner product:
/// `w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1`. The last two terms are summed
/// once for the weights and once for the inputs, which halves the multiplications.
///
/// A row of a tile has each quad's even columns and then its odd ones, and last its sum of
/// `-x0 * x1`.
struct Winograd {
    /// Each quad's even columns and odd columns, for each half of the panel.
    words: [[[Vector; 2]; 2]; QUADS],
    /// Each half's sums of `-w0 * w1`.
    starts: [Vector; 2],
}

const WINOGRAD_WORDS: usize = 2 * QUADS + 1;

impl Method<Avx2> for Winograd {
    const WORDS: usize = WINOGRAD_WORDS;

    #[inline(always)]
    fn pack(simd: Avx2, block: &Q8Block, row: usize, tile: &mut [i32]) {
        let [evens, odds] = simd.split_bytes(bytemuck::cast(block.quads));
        let products: [i32; QUADS] = bytemuck::cast(simd.multiply_words(evens, odds));
        let (words, start) = tile[row * WINOGRAD_WORDS..].split_at_mut(2 * QUADS);
        words.copy_from_slice(bytemuck::cast_slice(&[evens, odds]));
        start[0] = -products.iter().sum::<i32>();
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, Avx2, GROUPS, HAS_OFFSET>) {
        const { assert!(GROUPS == 1, "the starts are for a whole record") };
        let simd = pass.simd;
        let zero = simd.splat_int(0);
        let mut prepared = Self { words: [[[zero; 2]; 2]; QUADS], starts: [zero; 2] };
        for (words, codes) in prepared.words.iter_mut().zip(&pass.record.codes) {
            for half in 0..2 {
                words[half] = simd.split_bytes(codes[half]);
                let products = simd.multiply_words(words[half][0], words[half][1]);
                prepared.starts[half] = simd.subtract_ints(prepared.starts[half], products);
            }
        }
        pass.run(&prepared);
    }
}

impl Prepared<Avx2> for Winograd {
    const WORDS: usize = WINOGRAD_WORDS;

    #[inline(always)]
    fn dots<const T: usize>(&self, simd: Avx2, _: Range<usize>, tile: &[i32]) -> [[Vector; 2]; T] {
        // The compiler would otherwise load the words once for all tiles, and spill the sums.
        let Self { words, starts } = black_box(self);
        let mut totals = [*starts; T];
        for row in 0..T {
            let start = simd.splat_int(tile[row * WINOGRAD_WORDS + 2 * QUADS]);
            for total in &mut totals[row] {
                *total = simd.in_order(simd.add_ints(*total, start));
            }
        }
        unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            let words = words[quad];
            for row in 0..T {
                let evens = simd.splat_int(tile[row * WINOGRAD_WORDS + quad]);
                let odds = simd.splat_int(tile[row * WINOGRAD_WORDS + QUADS + quad]);
                let mut factors = words;
                for [first, second] in &mut factors {
                    *first = simd.in_order(simd.add_words(*first, odds));
                    *second = simd.in_order(simd.add_words(*second, evens));
                }
                let products = [
                    simd.in_order(simd.multiply_words(factors[0][0], factors[0][1])),
                    simd.in_order(simd.multiply_words(factors[1][0], factors[1][1])),
                ];
                for (total, products) in totals[row].iter_mut().zip(products) {
                    *total = simd.in_order(simd.add_ints(*total, products));
                }
            }
        });
        totals
    }
}
