//! Multiplies a packed tile of keys or values by some vectors. For a few vectors, codes of four or
//! eight bits are unpacked in registers. Otherwise a panel is unpacked once for all the vectors.

use covey_backend::PAGE_TOKENS;
use covey_backend::arithmetic::{Factors, LANES, PANEL_LANES, Side};

use super::kv_panel::{
    self, Format, Input, Output, Panels, Product, Vectors, WIDEN_FROM, WORDS_BYTES, Widened,
};
use super::kv_prefetch::Prefetcher;
use super::softmax::sum_lanes;
use crate::matrix::Aligned;
use crate::simd::Simd;

/// Inputs below this magnitude cannot overflow a sum that [`Format::input_scales`] enlarges, by up
/// to 2^24: a step is below 2^16, a code below 2^8, and a block has at most 2^7 rows.
const MODEST: f32 = (1u64 << 60) as f32;

/// Returns whether these inputs may be multiplied by codes that stay in their places.
#[inline(always)]
pub fn are_modest(inputs: &[f32]) -> bool {
    inputs.iter().fold(true, |all, input| all & (input.abs() < MODEST))
}

/// The scratch space for one side's blocks.
#[derive(Default)]
pub struct Scratch {
    /// The side to which `factors` belong.
    side: Option<Side>,
    factors: Factors,
    folded: Aligned<f32>,
    biases: Aligned<f32>,
}

/// One head's keys or values in a packed page.
#[derive(Clone, Copy)]
pub struct PackedTile<'a> {
    pub side: Side,
    pub bytes: &'a [u8],
    /// Whether the inputs pass [`are_modest`].
    pub has_modest_inputs: bool,
}

impl PackedTile<'_> {
    /// Multiplies all the blocks by each of the inputs: queries for keys, and weights for values.
    pub fn multiply<S: Simd>(
        self,
        simd: S,
        inputs: Vectors<'_>,
        outputs: &mut [f32],
        scratch: &mut Scratch,
        widened: &mut Widened,
        prefetcher: &mut Prefetcher,
    ) {
        let side = self.side;
        let rows = side.rows();
        let lanes = side.lanes();
        let count = inputs.count;
        let output_stride = if side.is_keys { PAGE_TOKENS } else { side.size };
        let in_registers = count < WIDEN_FROM && self.has_modest_inputs;
        let format = match side.bits() {
            16 => Format::F16,
            8 if in_registers => Format::Bytes,
            4 if in_registers => Format::Nibbles,
            _ => Format::F32,
        };
        if scratch.side.replace(side) != Some(side) {
            scratch.factors = Factors::default();
        }
        let factors = &mut scratch.factors;
        let folded = scratch.folded.reset(count * PAGE_TOKENS).as_chunks_mut().0;
        let biases = scratch.biases.reset(count);
        let stride_bytes = PANEL_LANES * rows * side.bits() / 8;
        let at_once = if format == Format::F32 { 1 } else { lanes / PANEL_LANES };
        for (index, block) in self.bytes.chunks(side.block_bytes()).enumerate() {
            // The blocks of keys all add to the same scores, whereas each block of values has
            // outputs of its own.
            let first_row = if side.is_keys { index * rows } else { 0 };
            let first_lane = if side.is_keys { 0 } else { index * lanes };
            compiled!(simd, {
                read_factors(simd, side, block, factors);
                let inputs = inputs.part(first_row / PAGE_TOKENS);
                for ((input, folded), bias) in inputs.iter().zip(&mut *folded).zip(&mut *biases) {
                    let input = &input[first_row % PAGE_TOKENS..][..rows];
                    *bias = fold(simd, factors, format, input, folded);
                }
            });
            let mut first = 0;
            while first < lanes / PANEL_LANES {
                let lane = first * PANEL_LANES;
                let bytes = &block[side.factor_bytes() + first * stride_bytes..];
                let mut panels = Panels { format, bytes, stride_bytes, count: at_once };
                if format == Format::F32 {
                    unpack(simd, bytes, side.bits(), &mut widened[..rows]);
                    panels = Panels::of(widened);
                }
                first += at_once;
                let scales = &factors.scales[lane..];
                let mut product = Product {
                    rows: 0..rows,
                    inputs: folded,
                    outputs: &mut outputs[first_lane + lane..],
                    output_stride,
                    output: Output::Dequantize { biases, scales, adds: first_row > 0 },
                };
                kv_panel::multiply(simd, &panels, &mut product, prefetcher);
            }
        }
    }
}

#[inline(always)]
fn read_factors<S: Simd>(simd: S, side: Side, block: &[u8], factors: &mut Factors) {
    side.read_factors(
        block,
        factors,
        #[inline(always)]
        |bytes, values| {
            let runs = values.as_chunks_mut::<PANEL_LANES>().0.iter_mut();
            for (run, bytes) in runs.zip(bytes.as_chunks::<{ 2 * PANEL_LANES }>().0) {
                for (vector, to) in run.chunks_exact_mut(S::WIDTH).enumerate() {
                    simd.store(simd.load_f16(&bytes[2 * vector * S::WIDTH..]), to);
                }
            }
        },
    );
}

/// The SIMD version of [`Factors::fold`], which also scales the results for the panels' format.
#[inline(always)]
fn fold<S: Simd>(
    simd: S,
    factors: &Factors,
    format: Format,
    input: &[f32],
    folded: &mut Input,
) -> f32 {
    let mut sums = [simd.splat(0.0); 4];
    let mut scales = sums;
    for (scale, lanes) in scales.iter_mut().zip(format.input_scales().chunks_exact(S::WIDTH)) {
        *scale = simd.load(lanes);
    }
    let runs = input.as_chunks::<LANES>().0.iter().zip(folded.as_chunks_mut::<LANES>().0);
    let steps = factors.steps.as_chunks::<LANES>().0;
    let offsets = factors.offsets.as_chunks::<LANES>().0;
    for ((input, folded), (steps, offsets)) in runs.zip(steps.iter().zip(offsets)) {
        for part in 0..LANES / S::WIDTH {
            let lane = part * S::WIDTH;
            let values = simd.load(&input[lane..]);
            let stepped = simd.mul(values, simd.load(&steps[lane..]));
            simd.store(simd.mul(stepped, scales[part]), &mut folded[lane..]);
            sums[part] = simd.mul_add(values, simd.load(&offsets[lane..]), sums[part]);
        }
    }
    sum_lanes(simd, sums)
}

/// Converts a panel's codes to floats.
fn unpack<S: Simd>(simd: S, panel: &[u8], bits: usize, rows: &mut [[f32; PANEL_LANES]]) {
    match bits {
        2 => compiled!(simd, unpack_width::<S, 2>(simd, panel, rows)),
        3 => compiled!(simd, unpack_width::<S, 3>(simd, panel, rows)),
        4 => compiled!(simd, unpack_width::<S, 4>(simd, panel, rows)),
        5 => compiled!(simd, unpack_width::<S, 5>(simd, panel, rows)),
        6 => compiled!(simd, unpack_width::<S, 6>(simd, panel, rows)),
        8 => compiled!(simd, unpack_width::<S, 8>(simd, panel, rows)),
        _ => unreachable!("no codec has {bits} bits"),
    }
}

/// The codes of 32 rows fill `BITS` words, so each of those rows has shifts that are constants.
#[inline(always)]
fn unpack_width<S: Simd, const BITS: usize>(
    simd: S,
    panel: &[u8],
    rows: &mut [[f32; PANEL_LANES]],
) {
    let mask = simd.splat_int((1 << BITS) - 1);
    let runs = panel.as_chunks::<WORDS_BYTES>().0.as_chunks::<BITS>().0;
    for (words, rows) in runs.iter().zip(rows.as_chunks_mut::<32>().0) {
        for lane in (0..PANEL_LANES / S::WIDTH).map(|vector| vector * S::WIDTH) {
            let mut loaded = [mask; BITS];
            for (loaded, words) in loaded.iter_mut().zip(words) {
                *loaded = simd.load_bytes(&words[4 * lane..]);
            }
            unrolled!(row in [
                0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
            ] {
                let place = (row * BITS % 32) as i32;
                let mut codes = simd.shift(loaded[row * BITS / 32], -place);
                if place + BITS as i32 > 32 {
                    codes = simd.or(codes, simd.shift(loaded[(row * BITS + BITS - 1) / 32], 32 - place));
                }
                simd.store(simd.to_float(simd.and(codes, mask)), &mut rows[row][lane..]);
            });
        }
    }
}
