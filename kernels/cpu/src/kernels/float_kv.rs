//! The two products of attention with a tile of float keys and values.

use std::ops::Range;

use covey_backend::arithmetic::PANEL_LANES;
use covey_backend::{KvFloat, KvShape, PAGE_TOKENS};

use super::kv_panel::{self, Format, Input, Output, Panels, Product, Vectors, WIDEN_FROM, Widened};
use super::kv_prefetch::Prefetcher;
use crate::simd::{MAX_WIDTH, Simd};

/// Where rows see different tokens of a tile, this many share a product with the values.
const EDGE_ROWS: usize = 6;

/// One head's keys and values in a float page.
#[derive(Clone, Copy)]
pub struct FloatTile<'a> {
    pub shape: KvShape,
    /// The bytes from the head's keys to the end of the pool.
    pub bytes: &'a [u8],
}

impl<'a> FloatTile<'a> {
    /// Returns `count` panels of `rows` rows, from this element of the head on.
    #[inline(always)]
    fn panels(self, element: usize, rows: usize, count: usize) -> Panels<'a> {
        let (format, size) = match self.shape.ty {
            KvFloat::F16 => (Format::F16, size_of::<u16>()),
            KvFloat::F32 => (Format::F32, size_of::<f32>()),
        };
        let stride_bytes = rows * PANEL_LANES * size;
        Panels { format, bytes: &self.bytes[element * size..], stride_bytes, count }
    }

    /// Returns whether a panel is converted to f32 once for this many queries.
    fn is_widened(self, queries: usize) -> bool {
        queries >= WIDEN_FROM && self.shape.ty == KvFloat::F16
    }

    /// Computes each query's products with the keys of at least these tokens.
    pub fn multiply_keys<S: Simd>(
        self,
        simd: S,
        queries: Vectors<'_>,
        tokens: Range<usize>,
        products: &mut [f32],
        widened: &mut Widened,
        prefetcher: &mut Prefetcher,
    ) {
        let key_size = self.shape.key_size;
        let is_widened = self.is_widened(queries.count);
        let all = tokens.start / PANEL_LANES..tokens.end.div_ceil(PANEL_LANES);
        let at_once = if is_widened { 1 } else { all.len() };
        for index in all.step_by(at_once) {
            for first in (0..key_size).step_by(PAGE_TOKENS) {
                let rows = 0..PAGE_TOKENS.min(key_size - first);
                let mut panels =
                    self.panels((index * key_size + first) * PANEL_LANES, key_size, at_once);
                if is_widened {
                    panels = widen(simd, panels, PANEL_LANES, rows.clone(), widened);
                }
                let mut product = Product {
                    rows,
                    inputs: queries.part(first / PAGE_TOKENS),
                    outputs: &mut products[index * PANEL_LANES..],
                    output_stride: PAGE_TOKENS,
                    output: if first == 0 { Output::Replace } else { Output::Continue },
                };
                kv_panel::multiply(simd, &panels, &mut product, prefetcher);
            }
        }
    }

    /// Sums the values that each query sees, times its weights. `visible` has the tokens of each
    /// row of queries. A token that a query does not see is skipped rather than given a weight of
    /// zero, because its value may be infinite.
    pub fn multiply_values<S: Simd>(
        self,
        simd: S,
        weights: &[Input],
        visible: &[Range<usize>],
        sums: &mut [f32],
        widened: &mut Widened,
        prefetcher: &mut Prefetcher,
    ) {
        let KvShape { key_size, value_size, values_in_keys, .. } = self.shape;
        let count = weights.len();
        let stride = value_size.next_multiple_of(PANEL_LANES);
        let [first_row, last_row] = [&visible[0], &visible[visible.len() - 1]];
        let tokens = first_row.start..last_row.end;
        let mut element = 0;
        while element < value_size {
            let left = value_size - element;
            let panels = if values_in_keys {
                self.transpose(simd, element, tokens.clone(), widened)
            } else {
                let start = (key_size + element) * PAGE_TOKENS;
                let panels = self.panels(start, PAGE_TOKENS, left / PANEL_LANES);
                if left < PANEL_LANES || self.is_widened(count) {
                    widen(simd, panels, left.min(PANEL_LANES), tokens.clone(), widened)
                } else {
                    panels
                }
            };
            let mut add = |queries: Range<usize>, tokens: Range<usize>, output: Output<'_>| {
                let mut product = Product {
                    rows: tokens,
                    inputs: &weights[queries.clone()],
                    outputs: &mut sums[queries.start * stride + element..],
                    output_stride: stride,
                    output,
                };
                kv_panel::multiply(simd, &panels, &mut product, prefetcher);
            };
            if first_row == last_row {
                add(0..count, tokens.clone(), Output::Replace);
            } else {
                along_edge(visible, count / visible.len(), &mut add);
            }
            element += panels.count * PANEL_LANES;
        }
    }

    /// Makes a panel of values, for at least these tokens, from the keys' elements from `element`
    /// on.
    fn transpose<'w, S: Simd>(
        self,
        simd: S,
        element: usize,
        tokens: Range<usize>,
        widened: &'w mut Widened,
    ) -> Panels<'w> {
        for index in tokens.start / PANEL_LANES..tokens.end.div_ceil(PANEL_LANES) {
            let keys =
                self.panels((index * self.shape.key_size + element) * PANEL_LANES, PANEL_LANES, 1);
            let rows = &mut widened.as_chunks_mut().0[index];
            match self.shape.ty {
                KvFloat::F16 => compiled!(simd, transpose_square::<S, 16>(simd, keys.bytes, rows)),
                KvFloat::F32 => compiled!(simd, transpose_square::<S, 32>(simd, keys.bytes, rows)),
            }
        }
        Panels::of(widened)
    }
}

/// Covers the tokens that each row of `heads` queries sees, in order, with products of some queries
/// by some tokens. A few rows share the product for the tokens that all of them see.
fn along_edge(
    visible: &[Range<usize>],
    heads: usize,
    add: &mut impl FnMut(Range<usize>, Range<usize>, Output<'_>),
) {
    let band_rows = EDGE_ROWS.div_ceil(heads);
    for (band, visible) in visible.chunks(band_rows).enumerate() {
        let queries = |rows: Range<usize>| {
            (band * band_rows + rows.start) * heads..(band * band_rows + rows.end) * heads
        };
        let end = visible[0].end;
        let start = visible[visible.len() - 1].start.min(end);
        let mut output = Output::Replace;
        if visible[0].start < start {
            for (row, seen) in visible.iter().enumerate() {
                add(queries(row..row + 1), seen.start.min(start)..start, Output::Replace);
            }
            output = Output::Continue;
        }
        add(queries(0..visible.len()), start..end, output);
        for (row, seen) in visible.iter().enumerate().filter(|(_, seen)| seen.end > end) {
            add(queries(row..row + 1), end.max(seen.start)..seen.end, Output::Continue);
        }
    }
}

/// Copies some rows of the first panel, which have `lanes` elements each, as whole rows of f32. Any further
/// lanes get garbage.
fn widen<'w, S: Simd>(
    simd: S,
    panel: Panels<'_>,
    lanes: usize,
    rows: Range<usize>,
    widened: &'w mut Widened,
) -> Panels<'w> {
    #[inline(always)]
    fn copy<S: Simd, const BITS: usize>(
        simd: S,
        panel: &[u8],
        lanes: usize,
        rows: Range<usize>,
        widened: &mut Widened,
    ) {
        for (row, to) in rows.clone().zip(&mut widened[rows]) {
            let from = &panel[row * lanes * BITS / 8..][..PANEL_LANES * BITS / 8];
            for (vector, to) in to.chunks_exact_mut(S::WIDTH).enumerate() {
                simd.store(kv_panel::load::<S, BITS>(simd, from, 0, vector), to);
            }
        }
    }
    if panel.format == Format::F16 {
        compiled!(simd, copy::<S, 16>(simd, panel.bytes, lanes, rows, widened));
    } else {
        compiled!(simd, copy::<S, 32>(simd, panel.bytes, lanes, rows, widened));
    }
    Panels::of(widened)
}

/// Transposes the first [`PANEL_LANES`] rows of a panel.
#[inline(always)]
fn transpose_square<S: Simd, const BITS: usize>(
    simd: S,
    panel: &[u8],
    to: &mut [[f32; PANEL_LANES]; PANEL_LANES],
) {
    let row_bytes = PANEL_LANES * BITS / 8;
    let panel = &panel[..PANEL_LANES * row_bytes];
    for (down, from) in panel.chunks_exact(S::WIDTH * row_bytes).enumerate() {
        for (across, to) in to.chunks_exact_mut(S::WIDTH).enumerate() {
            let mut vectors = [simd.splat(0.0); MAX_WIDTH];
            for (vector, from) in vectors.iter_mut().zip(from.chunks_exact(row_bytes)) {
                *vector = kv_panel::load::<S, BITS>(simd, from, 0, across);
            }
            simd.transpose(&mut vectors);
            for (to, &vector) in to.iter_mut().zip(&vectors) {
                simd.store(vector, &mut to[down * S::WIDTH..]);
            }
        }
    }
}
