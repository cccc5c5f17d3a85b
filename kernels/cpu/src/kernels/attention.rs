//! The attention kernel for the queries of one KV head. It works a tile at a time, so that each
//! page is read once for all the queries: their products with the keys, their softmaxes, their
//! products with the values, and the merge into their partial results.

use std::array;
use std::ops::Range;

use covey_backend::arithmetic::{OnlineSoftmax, PANEL_LANES, Rescale};
use covey_backend::{Attention, PAGE_TOKENS, PackedShape, packed_from};

use super::float_kv::FloatTile;
use super::kv_panel::{Input, Vectors, Widened};
use super::kv_prefetch::{Prefetcher, STREAMS};
use super::packed_kv::{self, PackedTile, are_modest};
use super::queries::{PackedTable, Queries};
use super::softmax;
use crate::matrix::Aligned;
use crate::simd::Simd;

/// The number of values before a partial result's weighted values: the softmax's maximum and sum,
/// padded to a cache line.
pub const PARTIAL_HEADER_LEN: usize = 16;

/// The softmax of no scores, whose sum is also each of its weighted values. Adding to minus zero
/// changes no bit of anything, so the first tile is merged as the others are.
const EMPTY: OnlineSoftmax = OnlineSoftmax { max: f32::NEG_INFINITY, sum: -0.0 };

/// A query's scores in a tile, their exponentials and their merge each take about as long as this
/// many multiply-adds.
const PASS_MULTIPLY_ADDS: usize = 10 * PAGE_TOKENS;

/// Whether the tiles of one call are merged. Only tiles that start at a query's first can be, since
/// the order of merges is fixed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Merging {
    /// Each query has one partial result.
    Together,
    /// Each query has a partial result for each tile.
    Apart,
}

#[derive(Default)]
pub struct Scratch {
    queries: Aligned<f32>,
    visible: Vec<Range<usize>>,
    scores: Aligned<f32>,
    softmaxes: Vec<OnlineSoftmax>,
    weighted: Aligned<f32>,
    partials: Aligned<f32>,
    widened: Aligned<f32>,
    packed: [packed_kv::Scratch; 2],
}

/// Returns each query's partial result over `tiles`, or over one tile after another.
pub fn attend<'a, S: Simd>(
    simd: S,
    queries: &Queries<'_>,
    tiles: Range<usize>,
    merging: Merging,
    scratch: &'a mut Scratch,
) -> &'a [f32] {
    let shape = queries.kv.shape;
    let heads = queries.heads.len();
    let count = queries.rows.len() * heads;
    let kv_head = queries.heads.start / (queries.attention.heads / shape.heads);
    let partial_len = PARTIAL_HEADER_LEN + shape.value_size;
    let weighted_len = shape.value_size.next_multiple_of(PANEL_LANES);
    let query_multiply_adds =
        PAGE_TOKENS * (shape.key_size + weighted_len) + 3 * PASS_MULTIPLY_ADDS;
    let parts = queries.copy(&mut scratch.queries);
    let tile_stride = if merging == Merging::Apart { count } else { 0 };
    let partials = scratch.partials.reset(count.max(tiles.len() * tile_stride) * partial_len);
    for partial in partials.chunks_mut(partial_len) {
        let (header, totals) = partial.split_at_mut(PARTIAL_HEADER_LEN);
        header[..2].copy_from_slice(&[EMPTY.max, EMPTY.sum]);
        totals.fill(EMPTY.sum);
    }
    let widened = scratch.widened.reset(PAGE_TOKENS * PANEL_LANES).as_chunks_mut().0;
    let mut work = TileWork {
        simd,
        attention: &queries.attention,
        heads,
        has_modest_queries: queries.packed.is_some()
            && queries.rows.clone().all(|row| compiled!(simd, are_modest(queries.row(row)))),
        visible: &mut scratch.visible,
        scores: scratch.scores.reset(count * PAGE_TOKENS).as_chunks_mut().0,
        softmaxes: &mut scratch.softmaxes,
        weighted: scratch.weighted.reset(count * weighted_len),
        widened: &mut widened.as_chunks_mut().0[0],
        packed: &mut scratch.packed,
    };

    let mut next: [_; STREAMS] =
        array::from_fn(|ahead| queries.stored(tiles.start + ahead, kv_head));
    for (done, tile) in tiles.enumerate() {
        let seeing = queries.seeing(tile);
        next = [next[1], next[2], next[3], queries.stored(tile + STREAMS, kv_head)];
        let prefetcher = &mut Prefetcher::new(next, seeing.len() * heads * query_multiply_adds);
        // Only the rows that are far enough past the tile read it packed.
        let packed_start = queries.packed.map_or(usize::MAX, |_| packed_from(tile));
        let split = queries.before(packed_start).min(seeing.end);
        for (rows, packed) in [(seeing.start..split, None), (split..seeing.end, queries.packed)] {
            if rows.is_empty() {
                continue;
            }
            let first = rows.start * heads;
            let vectors =
                Vectors { parts: &parts[first..], stride: count, count: rows.len() * heads };
            work.visible.clear();
            work.visible.extend(rows.map(|row| queries.visible(row, tile)));
            if let Some(PackedTable { pool, pages }) = packed {
                let bytes = pool.head(pages[tile], kv_head);
                work.attend_packed(&pool.shape, bytes, vectors, prefetcher);
            } else {
                let bytes = queries.kv.head(queries.pages[tile], kv_head);
                work.attend_float(FloatTile { shape, bytes }, vectors, prefetcher);
            }
            let partials = &mut partials[(done * tile_stride + first) * partial_len..];
            work.merge_into(partials, shape.value_size, prefetcher);
        }
    }
    partials
}

/// The work of some rows of queries on one tile, and its results.
struct TileWork<'a, S> {
    simd: S,
    attention: &'a Attention,
    /// The number of queries in a row.
    heads: usize,
    has_modest_queries: bool,
    /// The tokens that each row sees.
    visible: &'a mut Vec<Range<usize>>,
    /// Each query's products with the keys, which its scores and then its weights replace.
    scores: &'a mut [Input],
    softmaxes: &'a mut Vec<OnlineSoftmax>,
    /// Each query's weighted values, padded to whole panels.
    weighted: &'a mut [f32],
    widened: &'a mut Widened,
    /// The scratch space for packed keys, and that for packed values.
    packed: &'a mut [packed_kv::Scratch; 2],
}

impl<S: Simd> TileWork<'_, S> {
    fn attend_float(
        &mut self,
        tile: FloatTile<'_>,
        queries: Vectors<'_>,
        prefetcher: &mut Prefetcher,
    ) {
        let simd = self.simd;
        let tokens = self.visible[0].start..self.visible[self.visible.len() - 1].end;
        let products = self.scores.as_flattened_mut();
        tile.multiply_keys(simd, queries, tokens, products, self.widened, prefetcher);
        self.weigh(prefetcher);
        let weights = &self.scores[..queries.count];
        tile.multiply_values(simd, weights, self.visible, self.weighted, self.widened, prefetcher);
    }

    /// A packed tile is full and finite, so its products cover all of its tokens.
    fn attend_packed(
        &mut self,
        shape: &PackedShape,
        bytes: &[u8],
        queries: Vectors<'_>,
        prefetcher: &mut Prefetcher,
    ) {
        let Self { simd, has_modest_queries: has_modest_inputs, .. } = *self;
        let (keys, values) = bytes.split_at(shape.keys.bytes());
        let keys = PackedTile { side: shape.keys, bytes: keys, has_modest_inputs };
        let values = PackedTile { side: shape.values, bytes: values, has_modest_inputs: true };
        let products = self.scores.as_flattened_mut();
        keys.multiply(simd, queries, products, &mut self.packed[0], self.widened, prefetcher);
        self.weigh(prefetcher);
        let weights = Vectors { parts: self.scores, ..queries };
        values.multiply(
            simd,
            weights,
            self.weighted,
            &mut self.packed[1],
            self.widened,
            prefetcher,
        );
    }

    /// Replaces the products with their unnormalised softmax weights, which are zero for the tokens
    /// that a query does not see.
    fn weigh(&mut self, prefetcher: &mut Prefetcher) {
        let Self { simd, attention, heads, .. } = *self;
        self.softmaxes.resize(self.visible.len() * heads, EMPTY);
        compiled!(simd, {
            for (row, visible) in self.visible.iter().enumerate() {
                let products = &mut self.scores[row * heads..][..heads];
                for (softmax, products) in self.softmaxes[row * heads..].iter_mut().zip(products) {
                    prefetcher.cover(simd, PASS_MULTIPLY_ADDS);
                    softmax.max = softmax::score(simd, attention, visible.clone(), products);
                }
            }
            for (softmax, scores) in self.softmaxes.iter_mut().zip(&mut *self.scores) {
                prefetcher.cover(simd, PASS_MULTIPLY_ADDS);
                softmax.sum = softmax::exponentiate(simd, softmax.max, scores);
            }
        });
    }

    /// Merges each query's result into its partial result.
    fn merge_into(&self, partials: &mut [f32], value_size: usize, prefetcher: &mut Prefetcher) {
        let simd = self.simd;
        let partial_len = PARTIAL_HEADER_LEN + value_size;
        let weighted_len = value_size.next_multiple_of(PANEL_LANES);
        compiled!(simd, {
            for (index, &softmax) in self.softmaxes.iter().enumerate() {
                prefetcher.cover(simd, PASS_MULTIPLY_ADDS);
                let partial = &mut partials[index * partial_len..][..partial_len];
                let (header, totals) = partial.split_at_mut(PARTIAL_HEADER_LEN);
                let mut total = OnlineSoftmax { max: header[0], sum: header[1] };
                let rescale = total.merge(softmax);
                header[..2].copy_from_slice(&[total.max, total.sum]);
                merge(simd, rescale, totals, &self.weighted[index * weighted_len..]);
            }
        });
    }
}

/// Merges one query's partial results in order, and normalises them into `output`.
#[inline(always)]
pub fn finish<S: Simd>(
    simd: S,
    partials: &mut dyn Iterator<Item = &[f32]>,
    sink: Option<f32>,
    output: &mut [f32],
) {
    let mut total = EMPTY;
    output.fill(EMPTY.sum);
    for partial in partials {
        let rescale = total.merge(OnlineSoftmax { max: partial[0], sum: partial[1] });
        merge(simd, rescale, output, &partial[PARTIAL_HEADER_LEN..]);
    }
    total.normalise(sink, output);
}

/// Merges a tile's weighted values into the running ones.
#[inline(always)]
fn merge<S: Simd>(simd: S, rescale: Rescale, totals: &mut [f32], values: &[f32]) {
    let (values, last_values) = values[..totals.len()].as_chunks::<PANEL_LANES>();
    let (totals, last_totals) = totals.as_chunks_mut::<PANEL_LANES>();
    for (totals, values) in totals.iter_mut().zip(values) {
        for lane in (0..PANEL_LANES / S::WIDTH).map(|vector| vector * S::WIDTH) {
            let kept = simd.mul(simd.load(&totals[lane..]), simd.splat(rescale.total));
            let merged = simd.mul_add(simd.load(&values[lane..]), simd.splat(rescale.tile), kept);
            simd.store(merged, &mut totals[lane..]);
        }
    }
    for (total, &value) in last_totals.iter_mut().zip(last_values) {
        *total = rescale.apply(*total, value);
    }
}
