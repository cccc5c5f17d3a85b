//! Multiplies a packed tile of keys or values by a few vectors. The codes are unpacked in
//! registers.

use covey_backend::PAGE_TOKENS;
use covey_backend::arithmetic::{Factors, LANES, PANEL_LANES, Side, sum_lanes};

use super::float::{self, F16};
use super::{PREFETCH_BYTES, Sums};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// The size of one 32-bit word from each lane of a panel.
const WORDS_BYTES: usize = PANEL_LANES * size_of::<u32>();

/// Multiplies all the blocks of one side of a head by each vector. The vectors' results start
/// `stride` apart.
#[inline(always)]
pub fn multiply<S: Simd, const T: usize>(
    simd: S,
    side: Side,
    bytes: &[u8],
    vectors: [&[f32]; T],
    results: &mut [f32],
    stride: usize,
) {
    let rows = side.rows();
    let lanes = side.lanes();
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
        // The blocks of keys all add to the same scores, whereas each block of values has outputs
        // of its own.
        let first_row = if side.is_keys { index * rows } else { 0 };
        let first_lane = if side.is_keys { 0 } else { index * lanes };
        let mut inputs = [&[][..]; T];
        for (((input, folded), bias), vector) in
            inputs.iter_mut().zip(&mut folded).zip(&mut biases).zip(vectors)
        {
            *bias = fold(simd, &factors, &vector[first_row..][..rows], folded);
            *input = &folded[..rows];
        }
        for lane in (0..lanes).step_by(2 * S::WIDTH) {
            let panel_lane = lane % PANEL_LANES;
            let panel =
                &block[side.factor_bytes() + (lane - panel_lane) * rows * side.bits() / 8..];
            let zeros = [[simd.splat(0.0); 2]; T];
            let words = &panel[4 * panel_lane..];
            let sums = match side.bits() {
                16 => float::multiply::<S, F16, T>(
                    simd,
                    &panel[2 * panel_lane..],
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

/// The SIMD version of [`Factors::fold`].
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

/// Multiplies codes of 4 or 8 bits, which never straddle two words.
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
                add_row(simd, codes, mask, &runs, row, &mut sums);
            }
        });
    }
    sums
}

/// Multiplies codes of any width. One loop serves all the less usual widths, since a loop for each
/// would be compiled for every register tile.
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
    // `rest` holds the unread bits of the current words, and `left` counts them.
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
            left += 32;
        } else {
            rest = [simd.shift(rest[0], -bits), simd.shift(rest[1], -bits)];
        }
        left -= bits;
        add_row(simd, codes, mask, &inputs, row, &mut sums);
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
    inputs: &[&[f32]; T],
    row: usize,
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
