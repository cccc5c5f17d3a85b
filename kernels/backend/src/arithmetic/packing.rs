//! Quantizes a block of KV: it chooses the block's factors, and then its codes. Every sum runs down
//! a matrix's columns in order, so a vector unit gives the same bits.

use half::f16;

use super::{Factors, PANEL_LANES, Side};
use crate::{Codec, PAGE_TOKENS};

/// KVarN balances rows against lanes for at most this many rounds.
const MAX_ROUNDS: usize = 16;

/// Balancing stops at this imbalance. A perfectly balanced matrix has an imbalance of 2.
const BALANCED: f32 = 2.02;

/// No row or lane is scaled by more than this factor, relative to the mean.
const MAX_SCALING: f32 = 32.0;

/// One value for each row, or for each lane, of a block.
type Line = [f32; PAGE_TOKENS];

/// Packs `matrix`, which is in row-major order, into `block`. `scratch` is as long as `matrix`.
#[inline(always)]
pub fn pack_block(side: Side, matrix: &mut [f32], scratch: &mut [f32], block: &mut [u8]) {
    let rows = side.rows();
    let lanes = side.lanes();
    for value in matrix.iter_mut() {
        *value = if value.is_nan() { 0.0 } else { value.clamp(-f16_max(), f16_max()) };
    }
    let (stored, panels) = block.split_at_mut(side.factor_bytes());
    if side.codec == Codec::F16 {
        let runs = (0..lanes / PANEL_LANES).flat_map(|panel| {
            matrix.chunks(lanes).flat_map(move |row| &row[panel * PANEL_LANES..][..PANEL_LANES])
        });
        return write_halves(runs, panels);
    }
    for (lane, column) in scratch.chunks_exact_mut(rows).enumerate() {
        for (to, row) in column.iter_mut().zip(matrix.chunks_exact(lanes)) {
            *to = row[lane];
        }
    }
    let mut factors = Factors::default();
    let transposed = &*scratch;
    if let Codec::Kvarn(_) = side.codec {
        balance(matrix, transposed, rows, lanes, &mut factors.scales);
        fit_row_ranges(side, transposed, &mut factors);
        let Factors { steps, offsets, scales } = &factors;
        write_halves(steps[..rows].iter().chain(&offsets[..rows]).chain(&scales[..lanes]), stored);
    } else {
        let Factors { steps, scales, .. } = &mut factors;
        // A token is a lane of the keys, and a row of the values.
        let by_channel = if side.is_keys { &*matrix } else { transposed };
        let per_token = if side.is_keys { scales } else { steps };
        *per_token = token_scales(side.codec, by_channel);
        write_halves(per_token.iter(), stored);
        side.centre(&mut factors);
    }
    write_codes(side, matrix, &factors, panels);
}

#[inline(always)]
fn f16_max() -> f32 {
    f16::MAX.to_f32_const()
}

/// Rounds a factor to the f16 value that will be stored.
#[inline(always)]
fn round_to_f16(value: f32) -> f32 {
    f16::from_f32(value.clamp(-f16_max(), f16_max())).to_f32()
}

#[inline(always)]
fn inverse(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}

#[inline(always)]
fn write_halves<'a>(values: impl Iterator<Item = &'a f32>, bytes: &mut [u8]) {
    for (to, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *to = f16::from_f32(value).to_le_bytes();
    }
}

/// Computes each token's scale as ggml's quantizers do. Q4_0 maps a token's largest element to -8,
/// the one code that has no opposite.
#[inline(always)]
fn token_scales(codec: Codec, by_channel: &[f32]) -> Line {
    let mut peaks = [0.0f32; PAGE_TOKENS];
    for channel in by_channel.as_chunks::<PAGE_TOKENS>().0 {
        for (peak, &value) in peaks.iter_mut().zip(channel) {
            *peak = if value.abs() > peak.abs() { value } else { *peak };
        }
    }
    peaks.map(|peak| {
        round_to_f16(if codec == Codec::Q8_0 { peak.abs() / 127.0 } else { peak / -8.0 })
    })
}

/// Finds the lane scales under which the standard deviations of rows and of lanes are most nearly
/// equal, by Sinkhorn iteration.
#[inline(always)]
fn balance(matrix: &[f32], transposed: &[f32], rows: usize, lanes: usize, best: &mut Line) {
    let mut row_scales = [1.0; PAGE_TOKENS];
    let mut best_imbalance = f32::INFINITY;
    let mut lane_deviations = deviations(matrix, lanes, &row_scales);
    for _ in 0..MAX_ROUNDS {
        let lane_scales = to_scales(lane_deviations, lanes);
        let row_deviations = deviations(transposed, rows, &lane_scales);
        row_scales = to_scales(row_deviations, rows);
        lane_deviations = deviations(matrix, lanes, &row_scales);
        let imbalance = spread(&lane_deviations[..lanes], &lane_scales)
            + spread(&row_deviations[..rows], &row_scales);
        if imbalance < best_imbalance {
            best_imbalance = imbalance;
            *best = lane_scales;
        }
        if imbalance <= BALANCED {
            break;
        }
    }
    *best = best.map(round_to_f16);
}

/// Returns the standard deviation of each column, once each row is divided by its scale.
#[inline(always)]
fn deviations(matrix: &[f32], columns: usize, scales: &Line) -> Line {
    let mut sums = [0.0; PAGE_TOKENS];
    let mut squares = [0.0f32; PAGE_TOKENS];
    for (row, scale) in matrix.chunks_exact(columns).zip(scales) {
        let factor = 1.0 / scale;
        for ((sum, square), value) in sums.iter_mut().zip(&mut squares).zip(row) {
            *sum += value * factor;
            *square = (value * factor).mul_add(value * factor, *square);
        }
    }
    let share = columns as f32 / matrix.len() as f32;
    for (square, sum) in squares.iter_mut().zip(sums) {
        *square = (*square * share - (sum * share) * (sum * share)).max(0.0).sqrt();
    }
    squares
}

/// Converts deviations to scales around 1, by the mean of the first `count`.
#[inline(always)]
fn to_scales(mut deviations: Line, count: usize) -> Line {
    let factor = inverse(deviations[..count].iter().sum::<f32>() / count as f32);
    for deviation in &mut deviations {
        *deviation = (*deviation * factor).clamp(1.0 / MAX_SCALING, MAX_SCALING);
    }
    deviations
}

/// Returns the ratio of the largest scaled deviation to the smallest.
#[inline(always)]
fn spread(deviations: &[f32], scales: &Line) -> f32 {
    let scaled = || deviations.iter().zip(scales).map(|(deviation, scale)| deviation / scale);
    scaled().fold(0.0, f32::max) / scaled().fold(f32::INFINITY, f32::min)
}

/// Sets each row's offset and step so that its codes run evenly from its minimum to its maximum.
#[inline(always)]
fn fit_row_ranges(side: Side, transposed: &[f32], factors: &mut Factors) {
    let mut lows = [f32::INFINITY; PAGE_TOKENS];
    let mut highs = [f32::NEG_INFINITY; PAGE_TOKENS];
    let rows = side.rows();
    let max_code = ((1 << side.bits()) - 1) as f32;
    for (lane, &scale) in transposed.chunks_exact(rows).zip(&factors.scales) {
        let factor = inverse(scale);
        for ((low, high), value) in lows.iter_mut().zip(&mut highs).zip(lane) {
            let value = value * factor;
            *low = if value < *low { value } else { *low };
            *high = if value > *high { value } else { *high };
        }
    }
    for row in 0..rows {
        factors.offsets[row] = round_to_f16(lows[row]);
        factors.steps[row] = round_to_f16((highs[row] - lows[row]) / max_code);
    }
}

#[inline(always)]
fn write_codes(side: Side, matrix: &[f32], factors: &Factors, panels: &mut [u8]) {
    /// Adding this leaves the nearest integer in a float's low bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    let rows = side.rows();
    let lanes = side.lanes();
    let bits = side.bits();
    let max_code = ((1 << bits) - 1) as f32;
    let inverses = factors.scales.map(inverse);
    for (panel, bytes) in panels.chunks_exact_mut(rows * bits * PANEL_LANES / 8).enumerate() {
        let lane_inverses = &inverses[panel * PANEL_LANES..][..PANEL_LANES];
        // Each lane has a word for each 32 bits, and one more for the last code to spill into.
        let mut words = [[0u32; PANEL_LANES]; PAGE_TOKENS / 4 + 1];
        for (row, values) in matrix.chunks_exact(lanes).enumerate() {
            let values = &values[panel * PANEL_LANES..][..PANEL_LANES];
            let offset = factors.offsets[row];
            let factor = inverse(factors.steps[row]);
            let word = row * bits / 32;
            let shift = row * bits % 32;
            for lane in 0..PANEL_LANES {
                let level =
                    ((values[lane] * lane_inverses[lane] - offset) * factor).clamp(0.0, max_code);
                let code = (level + ROUNDER).to_bits() & 0xFF;
                words[word][lane] |= code << shift;
                words[word + 1][lane] |= code >> 1 >> (31 - shift);
            }
        }
        for (to, word) in bytes.as_chunks_mut().0.iter_mut().zip(words.as_flattened()) {
            *to = word.to_le_bytes();
        }
    }
}
