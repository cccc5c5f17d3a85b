//! The microkernel of attention, which multiplies a panel of keys or values by some vectors. A
//! panel's rows are summed over in order, and each of its lanes gives one result.

use std::ops::Range;

use covey_backend::PAGE_TOKENS;
use covey_backend::arithmetic::{LANES, PANEL_LANES};

use super::kv_prefetch::{Prefetcher, STREAMS};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// A register tile is at most this many vectors wide.
const MAX_VECTORS: usize = 4;
/// The size of one 32-bit word from each lane of a panel.
pub const WORDS_BYTES: usize = PANEL_LANES * size_of::<u32>();

/// From this many vectors on, a panel is converted to f32 once, and not in each register tile.
pub const WIDEN_FROM: usize = 32;

/// The scratch space for a panel that is converted to f32.
pub type Widened = [[f32; PANEL_LANES]; PAGE_TOKENS];

/// A vector with an element for each row of a panel. All have one size, so that a single register
/// addresses a tile's inputs.
pub type Input = [f32; PAGE_TOKENS];

/// Some vectors of any length, each cut into parts that are an [`Input`] long.
#[derive(Clone, Copy)]
pub struct Vectors<'a> {
    /// The first part of each vector, and `stride` inputs later the second part of each, and so on.
    pub parts: &'a [Input],
    pub stride: usize,
    pub count: usize,
}

impl<'a> Vectors<'a> {
    /// Returns one part of each vector.
    #[inline(always)]
    pub fn part(self, index: usize) -> &'a [Input] {
        &self.parts[index * self.stride..][..self.count]
    }
}

/// How a panel's elements are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    /// Codes of eight bits, whose inputs are scaled by [`Format::input_scales`].
    Bytes,
    /// Codes of four bits, whose inputs are scaled in the same way.
    Nibbles,
}

impl Format {
    /// Returns the power of two by which the input of each row must be multiplied. The pattern
    /// repeats every [`LANES`] rows.
    ///
    /// A shift competes with the multiply-adds for their ports. So a code is only masked, which
    /// leaves it too large by the value of its place in the word, and its input makes up the
    /// difference from the highest such place. (The top code is shifted down, because of the sign
    /// bit.) Short of an overflow, every sum is then exactly the true one times that highest place.
    /// That holds for subnormal sums too: codes are integers, so those sums are never rounded.
    #[inline(always)]
    pub fn input_scales(self) -> &'static [f32; LANES] {
        const fn scales(bits: usize) -> [f32; LANES] {
            let mut scales = [0.0; LANES];
            let mut row = 0;
            while row < LANES {
                let place = row * bits % 32;
                let place = if place + bits == 32 { 0 } else { place };
                scales[row] = (1 << (32 - 2 * bits - place)) as f32;
                row += 1;
            }
            scales
        }
        match self {
            Self::F32 | Self::F16 => &[1.0; LANES],
            Self::Bytes => &const { scales(8) },
            Self::Nibbles => &const { scales(4) },
        }
    }
}

/// Some panels side by side, whose rows all have [`PANEL_LANES`] elements.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
    /// The distance from one panel to the next.
    pub stride_bytes: usize,
    pub count: usize,
}

impl<'a> Panels<'a> {
    pub fn of(widened: &'a Widened) -> Self {
        let bytes = bytemuck::cast_slice(widened.as_flattened());
        Self { format: Format::F32, bytes, stride_bytes: bytes.len(), count: 1 }
    }
}

/// What a product does with its outputs.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// The sums replace the outputs.
    Replace,
    /// The sums start from the outputs.
    Continue,
    /// Each sum has its vector's bias added, and is multiplied by its lane's scale. The result is
    /// added to the output, or to zero.
    Dequantize { biases: &'a [f32], scales: &'a [f32], adds: bool },
}

/// The product of some rows of the panels with some vectors.
pub struct Product<'a> {
    pub rows: Range<usize>,
    pub inputs: &'a [Input],
    pub outputs: &'a mut [f32],
    pub output_stride: usize,
    pub output: Output<'a>,
}

/// Computes a product. It is never inlined, so that all callers share one copy of each tile.
#[inline(never)]
pub fn multiply<S: Simd>(
    simd: S,
    panels: &Panels<'_>,
    product: &mut Product<'_>,
    prefetcher: &mut Prefetcher,
) {
    match panels.format {
        Format::F32 => in_tiles::<S, 32>(simd, panels, product, prefetcher),
        Format::F16 => in_tiles::<S, 16>(simd, panels, product, prefetcher),
        Format::Bytes => in_tiles::<S, 8>(simd, panels, product, prefetcher),
        Format::Nibbles => in_tiles::<S, 4>(simd, panels, product, prefetcher),
    }
}

/// Covers the inputs with the largest register tiles that fit. An element has `BITS` bits.
#[inline(always)]
fn in_tiles<S: Simd, const BITS: usize>(
    simd: S,
    panels: &Panels<'_>,
    product: &mut Product<'_>,
    prefetcher: &mut Prefetcher,
) {
    let mut first = 0;
    while first < product.inputs.len() {
        macro_rules! tiles {
            ($inputs:literal, $tiles:expr) => {{
                let tiles = $tiles;
                compiled!(simd, {
                    for first in (0..tiles).map(|tile| first + tile * $inputs) {
                        tile::<S, BITS, $inputs>(simd, panels, product, first, prefetcher);
                    }
                });
                tiles * $inputs
            }};
        }
        // A last tile of one input would wait on its own sums, so the cuts avoid leaving one.
        first += match product.inputs.len() - first {
            left @ (8 | 10..) if const { tile_inputs::<S>() >= 8 } => {
                tiles!(8, left / 8 - usize::from(left % 8 == 1))
            }
            left @ (6 | 8..) if const { tile_inputs::<S>() >= 6 } => {
                tiles!(6, left / 6 - usize::from(left % 6 == 1))
            }
            left @ (4 | 7..) if const { tile_inputs::<S>() >= 4 } => {
                tiles!(4, left / 4 - usize::from(left % 4 == 1))
            }
            3.. if const { tile_inputs::<S>() >= 3 } => tiles!(3, 1),
            2 if const { tile_inputs::<S>() >= 2 } => tiles!(2, 1),
            left => tiles!(1, left),
        };
    }
}

/// Returns the most inputs that a register tile takes without spilling.
const fn tile_inputs<S: Simd>() -> usize {
    match (S::REGISTERS, tile_vectors::<S>(4)) {
        (..16, _) => 1,
        (..32, _) => 6,
        (_, MAX_VECTORS) => 4,
        _ => 8,
    }
}

/// Returns the width in vectors of a register tile for `inputs` inputs.
const fn tile_vectors<S: Simd>(inputs: usize) -> usize {
    let fits = MAX_VECTORS * (inputs + 1) <= S::REGISTERS && MAX_VECTORS * S::WIDTH <= PANEL_LANES;
    if fits { MAX_VECTORS } else { MAX_VECTORS / 2 }
}

/// Computes the product for `T` inputs from `first` on.
#[inline(always)]
fn tile<S: Simd, const BITS: usize, const T: usize>(
    simd: S,
    panels: &Panels<'_>,
    product: &mut Product<'_>,
    first: usize,
    prefetcher: &mut Prefetcher,
) {
    let vectors = const { tile_vectors::<S>(T) };
    let lanes = vectors * S::WIDTH;
    let inputs = &product.inputs[first..].as_chunks::<T>().0[0];
    for lane in (0..panels.count * PANEL_LANES / lanes).map(|part| part * lanes) {
        let panel = &panels.bytes[lane / PANEL_LANES * panels.stride_bytes..];
        let stride = product.output_stride;
        let mut sums = [[simd.splat(0.0); MAX_VECTORS]; T];
        if BITS >= 16 && matches!(product.output, Output::Continue) {
            for (input, sums) in (first..).zip(&mut sums) {
                let outputs = &product.outputs[input * stride + lane..][..lanes];
                for (sum, output) in sums.iter_mut().zip(outputs.chunks_exact(S::WIDTH)) {
                    *sum = simd.load(output);
                }
            }
        }
        let rows = product.rows.clone();
        add_rows::<S, BITS, T>(
            simd,
            panel,
            rows,
            lane % PANEL_LANES,
            inputs,
            &mut sums,
            prefetcher,
        );
        let stride = product.output_stride;
        let outputs = &mut product.outputs[first * stride + lane..];
        if let Output::Dequantize { biases, scales, adds } = product.output {
            let scales = &scales[lane..][..lanes];
            for (input, (sums, &bias)) in sums.iter().zip(&biases[first..][..T]).enumerate() {
                let outputs = &mut outputs[input * stride..][..lanes];
                for (vector, &sum) in sums[..vectors].iter().enumerate() {
                    let output = &mut outputs[vector * S::WIDTH..];
                    let before = if adds { simd.load(output) } else { simd.splat(0.0) };
                    let sum = if BITS < 16 {
                        let unit = 1.0 / (1 << 32usize.saturating_sub(2 * BITS)) as f32;
                        simd.mul_add(sum, simd.splat(unit), simd.splat(bias))
                    } else {
                        simd.add(sum, simd.splat(bias))
                    };
                    let scale = simd.load(&scales[vector * S::WIDTH..]);
                    simd.store(simd.mul_add(sum, scale, before), output);
                }
            }
        } else {
            for (input, sums) in sums.iter().enumerate() {
                let outputs = &mut outputs[input * stride..][..lanes];
                for (vector, &sum) in sums[..vectors].iter().enumerate() {
                    simd.store(sum, &mut outputs[vector * S::WIDTH..]);
                }
            }
        }
    }
}

/// Adds each input's product with these rows of the panel's lanes from `lane` on.
#[inline(always)]
fn add_rows<S: Simd, const BITS: usize, const T: usize>(
    simd: S,
    panel: &[u8],
    rows: Range<usize>,
    lane: usize,
    inputs: &[Input; T],
    sums: &mut [[S::F; MAX_VECTORS]; T],
    prefetcher: &mut Prefetcher,
) {
    let lanes = const { tile_vectors::<S>(T) } * S::WIDTH;
    let row_bytes = PANEL_LANES * BITS / 8;
    // A run is the rows whose codes share a word, or a row of floats for each prefetched stream.
    let run_rows = if BITS < 16 { 32 / BITS } else { STREAMS };
    let end = rows.end.min(PAGE_TOKENS);
    let mut rest = &panel[rows.start * row_bytes..end * row_bytes];
    let mut ahead = prefetcher.start(rows.len() / run_rows, run_rows * T * lanes);
    let mut first = rows.start;
    while first < end.saturating_sub(run_rows - 1) {
        let Some((run, later)) = rest.split_at_checked(run_rows * row_bytes) else { break };
        unrolled!(row in [0, 1, 2, 3, 4, 5, 6, 7] {
            if row < run_rows {
                if row < STREAMS {
                    ahead.prefetch(simd, row, (lanes * BITS / 8).div_ceil(LINE_BYTES));
                }
                add_row::<S, BITS, T>(simd, run, row, lane, inputs, first + row, sums);
            }
        });
        ahead.advance();
        rest = later;
        first += run_rows;
    }
    // Only a panel of floats can end within a run.
    if const { BITS >= 16 } {
        for (index, run) in (first..end).zip(rest.chunks_exact(row_bytes)) {
            add_row::<S, BITS, T>(simd, run, 0, lane, inputs, index, sums);
        }
    }
}

/// Adds one row of a run, times each input's element at `index`.
#[inline(always)]
fn add_row<S: Simd, const BITS: usize, const T: usize>(
    simd: S,
    run: &[u8],
    row: usize,
    lane: usize,
    inputs: &[Input; T],
    index: usize,
    sums: &mut [[S::F; MAX_VECTORS]; T],
) {
    let start =
        if BITS < 16 { lane * size_of::<u32>() } else { (row * PANEL_LANES + lane) * BITS / 8 };
    for pair in 0..const { tile_vectors::<S>(T) / 2 } {
        let low = load::<S, BITS>(simd, &run[start..], row, 2 * pair);
        let high = load::<S, BITS>(simd, &run[start..], row, 2 * pair + 1);
        for (sums, input) in sums.iter_mut().zip(inputs) {
            let input = simd.splat(input[index]);
            let sums = &mut sums[2 * pair..];
            sums[0] = simd.pin(simd.mul_add(low, input, sums[0]));
            sums[1] = simd.pin(simd.mul_add(high, input, sums[1]));
        }
    }
}

/// Loads one vector of floats, or of one row's codes from their words. Codes stay in their places, as
/// [`Format::input_scales`] says.
#[inline(always)]
pub fn load<S: Simd, const BITS: usize>(simd: S, run: &[u8], row: usize, vector: usize) -> S::F {
    if BITS == 16 {
        return simd.load_f16(&run[vector * S::WIDTH * 2..]);
    }
    let words = simd.load_bytes(&run[vector * S::WIDTH * 4..]);
    let place = row * BITS;
    if BITS == 32 {
        simd.as_float(words)
    } else if place + BITS == 32 {
        simd.to_float(simd.shift(words, -(place as i32)))
    } else {
        simd.to_float(simd.and(words, simd.splat_int((((1i64 << BITS) - 1) << place) as i32)))
    }
}
