//! The attention kernel for the queries of one KV head. It works a tile at a time, so that each
//! page is read once for all the queries.

use std::marker::PhantomData;
use std::ops::Range;

use covey_backend::arithmetic::exp_constants::{LIMIT, MINUS_LN_2, ROUNDER, SERIES};
use covey_backend::arithmetic::{LANES, OnlineSoftmax, Side, soft_cap, sum_lanes};
use covey_backend::{Attention, KvFloat, PAGE_TOKENS, PackedShape, packed_from};

use super::float::{self, Element, F16, F32};
use super::{RegisterTileWork, in_register_tiles, packed_kv};
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::packed::PackedPages;
use crate::simd::{MAX_WIDTH, Simd};

/// The number of values before a partial result's weighted values: the softmax's maximum and sum,
/// padded to a cache line.
pub const PARTIAL_HEADER_LEN: usize = 16;

/// One sequence's page table in a pool of packed pages.
#[derive(Clone, Copy)]
pub struct PackedTable<'a> {
    pub pool: &'a PackedPages,
    pub pages: &'a [u32],
}

/// The queries that share a KV head, in consecutive rows of one sequence. They are numbered through
/// the first row's heads, then through the next row's, and so on.
pub struct Queries<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub position: usize,
    pub kv: &'a Pages,
    pub pages: &'a [u32],
    pub packed: Option<PackedTable<'a>>,
    /// The query heads, which all belong to one KV head.
    pub heads: Range<usize>,
    pub attention: Attention,
}

impl Queries<'_> {
    /// Returns the tiles that at least one of the queries sees.
    pub fn tiles(&self) -> Range<usize> {
        let end = self.position + self.rows.len();
        self.attention.visible(self.position).start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)
    }

    /// Returns the queries that see at least one token of a tile.
    fn seeing(&self, tile: usize) -> Range<usize> {
        let start = tile * PAGE_TOKENS;
        let end =
            self.attention.window.map_or(usize::MAX, |window| start + PAGE_TOKENS + window - 1);
        self.before(start)..self.before(end)
    }

    /// Returns the number of queries whose positions are before `position`.
    fn before(&self, position: usize) -> usize {
        position.saturating_sub(self.position).min(self.rows.len()) * self.heads.len()
    }
}

#[derive(Default)]
pub struct Scratch {
    scores: Aligned<f32>,
    weighted: Aligned<f32>,
    partials: Aligned<f32>,
    values: Aligned<u8>,
}

/// Returns each query's partial result over `tiles`.
pub fn attend<'a, S: Simd>(
    simd: S,
    queries: &Queries<'_>,
    tiles: Range<usize>,
    scratch: &'a mut Scratch,
) -> &'a [f32] {
    let count = queries.rows.len() * queries.heads.len();
    let value_size = queries.kv.shape.value_size;
    let scores = scratch.scores.reset(S::TILE_ROWS * PAGE_TOKENS).as_chunks_mut().0;
    let weighted = scratch.weighted.reset(S::TILE_ROWS * value_size.next_multiple_of(2 * S::WIDTH));
    let partials = scratch.partials.reset(count * (PARTIAL_HEADER_LEN + value_size));
    let kv_head = queries.heads.start / (queries.attention.heads / queries.kv.shape.heads);
    for tile in tiles.clone() {
        let mut seeing = queries.seeing(tile);
        let is_first = tile == tiles.start;
        if let Some(PackedTable { pool: kv, pages }) = queries.packed {
            // Only the queries that are far enough past the tile read it packed.
            let packed_readers = queries.before(packed_from(tile)).min(seeing.end)..seeing.end;
            let (keys, values) = kv.head(pages[tile], kv_head);
            let packed = kv.shape;
            seeing.end = packed_readers.start;
            let work = TileWork {
                simd,
                queries,
                tile,
                is_first,
                keys,
                values,
                scores,
                weighted,
                partials,
            };
            in_register_tiles(simd, packed_readers, &mut FormattedTile { work, format: packed });
        }
        if seeing.is_empty() {
            continue;
        }
        let (keys, values) = queries.kv.head(queries.pages[tile], kv_head, &mut scratch.values);
        let work =
            TileWork { simd, queries, tile, is_first, keys, values, scores, weighted, partials };
        match queries.kv.shape.ty {
            KvFloat::F16 => in_register_tiles(
                simd,
                seeing,
                &mut FormattedTile { work, format: PhantomData::<F16> },
            ),
            KvFloat::F32 => in_register_tiles(
                simd,
                seeing,
                &mut FormattedTile { work, format: PhantomData::<F32> },
            ),
        }
    }
    partials
}

/// Merges one query's partial results in order, and normalises them into `output`.
#[inline(always)]
pub fn finish(partials: &mut dyn Iterator<Item = &[f32]>, sink: Option<f32>, output: &mut [f32]) {
    let mut total = OnlineSoftmax::default();
    for (index, partial) in partials.enumerate() {
        let softmax = OnlineSoftmax { max: partial[0], sum: partial[1] };
        merge(index == 0, &mut total, output, softmax, &partial[PARTIAL_HEADER_LEN..]);
    }
    total.normalise(sink, output);
}

/// Merges a tile's softmax and weighted values into the running ones.
#[inline(always)]
fn merge(
    is_first: bool,
    total: &mut OnlineSoftmax,
    totals: &mut [f32],
    tile: OnlineSoftmax,
    values: &[f32],
) {
    let values = &values[..totals.len()];
    if is_first {
        *total = tile;
        totals.copy_from_slice(values);
    } else {
        let rescale = total.merge(tile);
        for (total, &value) in totals.iter_mut().zip(values) {
            *total = rescale.apply(*total, value);
        }
    }
}

/// The tokens of a tile that one query sees. Unlike a `Range`, it is `Copy`.
#[derive(Clone, Copy)]
struct Visible {
    start: usize,
    end: usize,
}

/// A tile's work together with the tile's format, which selects the kernels at compile time.
struct FormattedTile<'a, S, F> {
    work: TileWork<'a, S>,
    format: F,
}

/// The inputs and scratch space for attending to one tile.
struct TileWork<'a, S> {
    simd: S,
    queries: &'a Queries<'a>,
    tile: usize,
    is_first: bool,
    keys: &'a [u8],
    values: &'a [u8],
    scores: &'a mut [[f32; PAGE_TOKENS]],
    weighted: &'a mut [f32],
    partials: &'a mut [f32],
}

/// The format in which a tile is stored, which decides how its two matrix products are computed.
trait TileFormat: Copy {
    /// Computes each query's scores for at least these tokens.
    fn score<S: Simd, const T: usize>(
        self,
        work: &mut TileWork<'_, S>,
        rows: [&[f32]; T],
        tokens: Range<usize>,
    );

    /// Sums the values that each query sees, weighted by its softmax.
    fn sum_values<S: Simd, const T: usize>(self, work: &mut TileWork<'_, S>, visible: [Visible; T]);
}

impl<E: Element> TileFormat for PhantomData<E> {
    #[inline(always)]
    fn score<S: Simd, const T: usize>(
        self,
        work: &mut TileWork<'_, S>,
        rows: [&[f32]; T],
        tokens: Range<usize>,
    ) {
        work.score::<E, T>(rows, tokens);
    }

    #[inline(always)]
    fn sum_values<S: Simd, const T: usize>(
        self,
        work: &mut TileWork<'_, S>,
        visible: [Visible; T],
    ) {
        work.sum_values::<E, T>(visible);
    }
}

/// A packed tile is full and has only finite values, so its products can cover all of its tokens.
impl TileFormat for PackedShape {
    #[inline(always)]
    fn score<S: Simd, const T: usize>(
        self,
        work: &mut TileWork<'_, S>,
        rows: [&[f32]; T],
        _: Range<usize>,
    ) {
        let simd = work.simd;
        let scores = work.scores[..T].as_flattened_mut();
        multiply_packed(simd, self.keys, work.keys, rows, scores, PAGE_TOKENS);
        for score in scores {
            *score *= work.queries.attention.scale;
        }
    }

    #[inline(always)]
    fn sum_values<S: Simd, const T: usize>(
        self,
        work: &mut TileWork<'_, S>,
        visible: [Visible; T],
    ) {
        let mut rows = [&[][..]; T];
        for ((row, weights), Visible { start, .. }) in
            rows.iter_mut().zip(&mut *work.scores).zip(visible)
        {
            weights[..start].fill(0.0);
            *row = weights;
        }
        multiply_packed(work.simd, self.values, work.values, rows, work.weighted, self.values.size);
    }
}

/// This is never inlined, so that keys and values share one copy of the kernel.
#[inline(never)]
fn multiply_packed<S: Simd, const T: usize>(
    simd: S,
    side: Side,
    bytes: &[u8],
    vectors: [&[f32]; T],
    results: &mut [f32],
    stride: usize,
) {
    compiled!(simd, packed_kv::multiply(simd, side, bytes, vectors, results, stride));
}

impl<S: Simd, F: TileFormat> RegisterTileWork for FormattedTile<'_, S, F> {
    #[inline(always)]
    fn with<const T: usize>(&mut self, first: usize) {
        let work = &mut self.work;
        let format = self.format;
        let Queries { matrix, ref rows, position, kv, ref heads, attention, .. } = *work.queries;
        let key_size = kv.shape.key_size;
        let value_size = kv.shape.value_size;
        // For each query, find the tokens that it sees, and whether this tile starts its partial
        // result.
        let mut queries = [&[][..]; T];
        let mut visible = [Visible { start: 0, end: 0 }; T];
        let mut starts = [false; T];
        for index in 0..T {
            let row = (first + index) / heads.len();
            let head = (first + index) % heads.len();
            let seen = attention.visible(position + row);
            let start = work.tile * PAGE_TOKENS;
            queries[index] =
                &matrix.row(rows.start + row)[(heads.start + head) * key_size..][..key_size];
            visible[index] = Visible {
                start: seen.start.saturating_sub(start),
                end: PAGE_TOKENS.min(seen.end - start),
            };
            starts[index] = work.is_first || seen.start >= start;
        }
        format.score(work, queries, visible[0].start..visible[T - 1].end);
        let mut softmaxes = [OnlineSoftmax::default(); T];
        for (index, Visible { start, end }) in visible.into_iter().enumerate() {
            let scores = &mut work.scores[index];
            if let Some(cap) = attention.soft_cap {
                for score in &mut scores[start..end] {
                    *score = soft_cap(cap, *score);
                }
            }
            softmaxes[index] = exponentiate(work.simd, scores, start..end);
        }
        format.sum_values(work, visible);

        let partials = work.partials.chunks_mut(PARTIAL_HEADER_LEN + value_size).skip(first);
        let weighted = work.weighted.chunks(value_size.next_multiple_of(2 * S::WIDTH));
        for (index, (partial, weighted)) in partials.zip(weighted).take(T).enumerate() {
            let (header, totals) = partial.split_at_mut(PARTIAL_HEADER_LEN);
            let mut total = OnlineSoftmax { max: header[0], sum: header[1] };
            merge(starts[index], &mut total, totals, softmaxes[index], weighted);
            header[0] = total.max;
            header[1] = total.sum;
        }
    }
}

impl<S: Simd> TileWork<'_, S> {
    #[inline(always)]
    fn score<E: Element, const T: usize>(&mut self, rows: [&[f32]; T], tokens: Range<usize>) {
        let simd = self.simd;
        let lanes = 2 * S::WIDTH;
        let zeros = [[simd.splat(0.0); 2]; T];
        let scale = simd.splat(self.queries.attention.scale);
        for token in (tokens.start / lanes * lanes..tokens.end).step_by(lanes) {
            let panel = &self.keys[token * rows[0].len() * E::BYTES..];
            let sums = float::multiply::<S, E, T>(simd, panel, lanes, rows, zeros);
            for (scores, sums) in self.scores[..T].iter_mut().zip(sums) {
                simd.store(simd.mul(sums[0], scale), &mut scores[token..]);
                simd.store(simd.mul(sums[1], scale), &mut scores[token + S::WIDTH..]);
            }
        }
    }

    /// Sums the weighted values. A token that a query does not see is skipped rather than given a
    /// weight of zero, because its value may be infinite.
    #[inline(always)]
    fn sum_values<E: Element, const T: usize>(&mut self, visible: [Visible; T]) {
        let simd = self.simd;
        let value_size = self.queries.kv.shape.value_size;
        let padded = value_size.next_multiple_of(2 * S::WIDTH);
        // All queries see the tokens from `start` to `end`, if there are any.
        let end = visible[0].end;
        let start = visible[T - 1].start.min(end);
        let mut rows = [&[][..]; T];
        for (row, weights) in rows.iter_mut().zip(&self.scores[..T]) {
            *row = &weights[start..end];
        }
        for element in (0..value_size).step_by(2 * S::WIDTH) {
            let lanes = (value_size - element).min(2 * S::WIDTH);
            let from = |token| &self.values[(element * PAGE_TOKENS + token * lanes) * E::BYTES..];
            let mut sums = [[simd.splat(0.0); 2]; T];
            if visible[0].start < start {
                for (index, Visible { start: first, .. }) in visible.into_iter().enumerate() {
                    let weights = &self.scores[index][first.min(start)..start];
                    [sums[index]] = float::multiply::<S, E, 1>(
                        simd,
                        from(first),
                        lanes,
                        [weights],
                        [sums[index]],
                    );
                }
            }
            let sums = float::multiply::<S, E, T>(simd, from(start), lanes, rows, sums);
            for (index, sums) in sums.into_iter().enumerate() {
                let first = end.max(visible[index].start);
                let weights = &self.scores[index][first..visible[index].end];
                let [sums] =
                    float::multiply::<S, E, 1>(simd, from(first), lanes, [weights], [sums]);
                let weighted = &mut self.weighted[index * padded + element..];
                simd.store(sums[0], weighted);
                simd.store(sums[1], &mut weighted[S::WIDTH..]);
            }
        }
    }
}

/// Replaces the visible scores with their unnormalised softmax weights, and the others with zero.
#[inline(always)]
fn exponentiate<S: Simd>(
    simd: S,
    scores: &mut [f32; PAGE_TOKENS],
    visible: Range<usize>,
) -> OnlineSoftmax {
    let scores = &mut scores[..visible.end.next_multiple_of(LANES)];
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let mut largest = simd.load(scores);
    for run in scores.chunks_exact(S::WIDTH) {
        largest = simd.max(largest, simd.load(run));
    }
    let mut lanes = [f32::NEG_INFINITY; MAX_WIDTH];
    simd.store(largest, &mut lanes);
    unrolled!(half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = if lanes[lane] > lanes[lane + half] { lanes[lane] } else { lanes[lane + half] };
        }
    });
    let max = lanes[0];
    let mut sums = [0.0; LANES];
    for part in (0..LANES).step_by(S::WIDTH) {
        let mut sum = simd.splat(0.0);
        for run in scores.as_chunks_mut::<LANES>().0 {
            let weights =
                exp_of_negative(simd, simd.add(simd.load(&run[part..]), simd.splat(-max)));
            simd.store(weights, &mut run[part..]);
            sum = simd.add(sum, weights);
        }
        simd.store(sum, &mut sums[part..]);
    }
    OnlineSoftmax { max, sum: sum_lanes(sums) }
}

/// The SIMD version of `arithmetic::exp`, for arguments that are at most 0.
#[inline(always)]
fn exp_of_negative<S: Simd>(simd: S, x: S::F) -> S::F {
    let x = simd.max(simd.splat(-LIMIT), x);
    let rounded = simd.mul_add(x, simd.splat(std::f32::consts::LOG2_E), simd.splat(ROUNDER));
    let power = simd.add(rounded, simd.splat(-ROUNDER));
    let rest = simd.mul_add(power, simd.splat(MINUS_LN_2[0]), x);
    let rest = simd.mul_add(power, simd.splat(MINUS_LN_2[1]), rest);
    let mut series = simd.splat(SERIES[0]);
    for &coefficient in &SERIES[1..] {
        series = simd.mul_add(series, rest, simd.splat(coefficient));
    }
    simd.mul(series, simd.as_float(simd.shift(simd.as_int(rounded), 23)))
}
