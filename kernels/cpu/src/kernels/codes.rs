//! A packed block times a few vectors. Codes go from their words to the multiplier in registers.

use covey_backend::PAGE_TOKENS;
use covey_backend::arithmetic::{Factors, LANES, PANEL_LANES, Side, sum_lanes};

use super::float::{self, Half};
use super::{PREFETCH_BYTES, Sums};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// The bytes of one word of each lane of a panel.
const WORDS_BYTES: usize = PANEL_LANES * size_of::<u32>();

/// Multiplies all blocks of one side of a head. Each vector's results start `stride` after the last's.
#[inline(always)]
pub fn multiply<S: Simd, const T: usize>(
    simd: S,
    (side, bytes): (Side, &[u8]),
    vectors: [&[f32]; T],
    results: &mut [f32],
    stride: usize,
) {
    let (rows, lanes) = side.block();
    let mut factors = Factors::default();
    let mut folded = [[0.0; PAGE_TOKENS]; T];
    let mut biases = [0.0; T];
    for (index, block) in bytes.chunks_exact(side.block_bytes()).enumerate() {
        side.read_factors(
            block,
            &mut factors,
            #[inline(always)]
            |bytes, values| {
                for (run, bytes) in
                    values.chunks_exact_mut(S::WIDTH).zip(bytes.chunks(2 * S::WIDTH))
                {
                    simd.store(simd.load_f16(bytes), run);
                }
            },
        );
        // The blocks of keys add to the same results, and those of values each have their own.
        let (first_row, first_lane) =
            if side.is_keys { (index * rows, 0) } else { (0, index * lanes) };
        let mut inputs = [&[][..]; T];
        for (((input, folded), bias), vector) in
            inputs.iter_mut().zip(&mut folded).zip(&mut biases).zip(vectors)
        {
            *bias = fold(simd, &factors, &vector[first_row..][..rows], folded);
            *input = &folded[..rows];
        }
        for lane in (0..lanes).step_by(2 * S::WIDTH) {
            let own = lane % PANEL_LANES;
            let panel = &block[side.factor_bytes() + (lane - own) * rows * side.bits() / 8..];
            let zeros = [[simd.splat(0.0); 2]; T];
            let words = &panel[4 * own..];
            let sums = match side.bits() {
                16 => float::multiply::<S, Half, T>(
                    simd,
                    &panel[2 * own..],
                    PANEL_LANES,
                    inputs,
                    zeros,
                ),
                8 => add_whole_codes::<S, T, 8>(simd, words, inputs, zeros),
                4 => add_whole_codes::<S, T, 4>(simd, words, inputs, zeros),
                bits => add_codes(simd, words, bits, inputs, zeros),
            };
            for (vector, (sums, bias)) in sums.into_iter().zip(biases).enumerate() {
                unrolled!(half in [0, 1] {
                    let lane = lane + half * S::WIDTH;
                    let result = &mut results[vector * stride + first_lane + lane..];
                    let before = if first_row == 0 { simd.splat(0.0) } else { simd.load(result) };
                    let sum = simd.add(sums[half], simd.splat(bias));
                    simd.store(simd.mul_add(sum, simd.load(&factors.scales[lane..]), before), result);
                });
            }
        }
    }
}

/// The twin of [`Factors::fold`].
#[inline(always)]
fn fold<S: Simd>(simd: S, factors: &Factors, vector: &[f32], folded: &mut [f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for part in (0..LANES).step_by(S::WIDTH) {
        let mut sum = simd.splat(0.0);
        for row in (0..vector.len() / LANES).map(|run| run * LANES + part) {
            let values = simd.load(&vector[row..]);
            simd.store(simd.mul(values, simd.load(&factors.steps[row..])), &mut folded[row..]);
            sum = simd.mul_add(values, simd.load(&factors.offsets[row..]), sum);
        }
        simd.store(sum, &mut sums[part..]);
    }
    sum_lanes(sums)
}

/// The usual widths, whose codes never straddle two words.
#[inline(always)]
fn add_whole_codes<S: Simd, const T: usize, const BITS: usize>(
    simd: S,
    panel: &[u8],
    inputs: [&[f32]; T],
    mut sums: Sums<S, T>,
) -> Sums<S, T> {
    let rows = 32 / BITS;
    let mask = simd.splat_int((1 << BITS) - 1);
    for word in 0..inputs[0].len() / rows {
        let words = load_words(simd, &panel[word * WORDS_BYTES..]);
        let mut runs = inputs;
        for run in &mut runs {
            *run = &run[word * rows..][..rows];
        }
        unrolled!(row in [0, 1, 2, 3, 4, 5, 6, 7] {
            if row < rows {
                let shift = -((row * BITS) as i32);
                let codes = [simd.shift(words[0], shift), simd.shift(words[1], shift)];
                add_row(simd, codes, mask, (&runs, row), &mut sums);
            }
        });
    }
    sums
}

/// One loop serves the other widths, since each would be compiled for every register tile.
#[inline(always)]
fn add_codes<S: Simd, const T: usize>(
    simd: S,
    panel: &[u8],
    bits: usize,
    mut inputs: [&[f32]; T],
    mut sums: Sums<S, T>,
) -> Sums<S, T> {
    let rows = inputs[0].len();
    let bits = bits as i32 & 15;
    for input in &mut inputs {
        *input = &input[..rows];
    }
    let mask = simd.splat_int((1 << bits) - 1);
    let mut words = panel;
    // The bits of the current words that have not been read, and how many those are.
    let mut rest = [simd.splat_int(0); 2];
    let mut left = 0;
    for row in 0..rows {
        let mut codes = rest;
        if left < bits {
            let next = load_words(simd, words);
            unrolled!(half in [0, 1] {
                codes[half] = simd.or(codes[half], simd.shift(next[half], left & 15));
                rest[half] = simd.shift(next[half], -((bits - left) & 15));
            });
            words = words.get(WORDS_BYTES..).unwrap_or_default();
            left = left + 32;
        } else {
            rest = [simd.shift(rest[0], -bits), simd.shift(rest[1], -bits)];
        }
        left -= bits;
        add_row(simd, codes, mask, (&inputs, row), &mut sums);
    }
    sums
}

#[inline(always)]
fn load_words<S: Simd>(simd: S, words: &[u8]) -> [S::I; 2] {
    for line in 0..WORDS_BYTES / LINE_BYTES {
        simd.prefetch(words.as_ptr().wrapping_add(2 * PREFETCH_BYTES + line * LINE_BYTES));
    }
    let words = &words[..2 * 4 * S::WIDTH];
    [simd.load_bytes(words), simd.load_bytes(&words[4 * S::WIDTH..])]
}

/// Adds the codes under `mask`, times each input's element for their row.
#[inline(always)]
fn add_row<S: Simd, const T: usize>(
    simd: S,
    codes: [S::I; 2],
    mask: S::I,
    (inputs, row): (&[&[f32]; T], usize),
    sums: &mut Sums<S, T>,
) {
    let codes = [simd.to_float(simd.and(codes[0], mask)), simd.to_float(simd.and(codes[1], mask))];
    for (sums, input) in sums.iter_mut().zip(inputs) {
        let input = simd.splat(input[row]);
        unrolled!(half in [0, 1] {
            sums[half] = simd.mul_add(codes[half], input, sums[half]);
        });
    }
}
