//! A packed block times a few vectors. Codes go from their words to the multiplier in registers.

use covey_backend::arithmetic::{Factors, PANEL_LANES, Side};
use covey_backend::{Codec, PAGE_TOKENS};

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
    let ((rows, lanes), mut factors) = (side.block(), Factors::default());
    let (mut folded, mut biases) = ([[0.0; PAGE_TOKENS]; T], [0.0; T]);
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
            *bias = factors.fold(&vector[first_row..][..rows], folded);
            *input = &folded[..rows];
        }
        for lane in (0..lanes).step_by(2 * S::WIDTH) {
            let own = lane % PANEL_LANES;
            let panel = &block[side.factor_bytes() + (lane - own) * rows * side.bits() / 8..];
            let zeros = [[simd.splat(0.0); 2]; T];
            let sums = match side.codec {
                Codec::F16 => float::multiply::<S, Half, T>(
                    simd,
                    &panel[2 * own..],
                    PANEL_LANES,
                    inputs,
                    zeros,
                ),
                _ => add_codes(simd, &panel[4 * own..], side.bits(), inputs, zeros),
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

/// One loop serves every width of code, since each would be compiled for every register tile.
#[inline(always)]
fn add_codes<S: Simd, const T: usize>(
    simd: S,
    panel: &[u8],
    bits: usize,
    mut inputs: [&[f32]; T],
    mut sums: Sums<S, T>,
) -> Sums<S, T> {
    let (rows, bits) = (inputs[0].len(), bits as i32 & 15);
    for input in &mut inputs {
        *input = &input[..rows];
    }
    let (mask, mut words) = (simd.splat_int((1 << bits) - 1), panel);
    // The bits of the current words that have not been read, and how many those are.
    let (mut rest, mut left) = ([simd.splat_int(0); 2], 0);
    for row in 0..rows {
        let mut codes = rest;
        if left < bits {
            for line in 0..WORDS_BYTES / LINE_BYTES {
                simd.prefetch(words.as_ptr().wrapping_add(2 * PREFETCH_BYTES + line * LINE_BYTES));
            }
            unrolled!(half in [0, 1] {
                let next = simd.load_bytes(&words[half * 4 * S::WIDTH..]);
                codes[half] = simd.or(codes[half], simd.shift(next, left & 15));
                rest[half] = simd.shift(next, -((bits - left) & 15));
            });
            (words, left) = (words.get(WORDS_BYTES..).unwrap_or_default(), left + 32);
        } else {
            rest = [simd.shift(rest[0], -bits), simd.shift(rest[1], -bits)];
        }
        left -= bits;
        let codes =
            [simd.to_float(simd.and(codes[0], mask)), simd.to_float(simd.and(codes[1], mask))];
        for (sums, input) in sums.iter_mut().zip(&inputs) {
            let input = simd.splat(input[row]);
            unrolled!(half in [0, 1] {
                sums[half] = simd.mul_add(codes[half], input, sums[half]);
            });
        }
    }
    sums
}
