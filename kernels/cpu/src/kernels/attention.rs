//! Some queries over the pages of one KV head, a tile at a time, so that each page is read once for
//! all of them.

use std::marker::PhantomData;
use std::ops::Range;

use covey_backend::arithmetic::exp_constants::{LIMIT, MINUS_LN_2, ROUNDER, SERIES};
use covey_backend::arithmetic::{LANES, Softmax, sum_lanes};
use covey_backend::{KvType, PAGE_TOKENS};

use super::float::{self, Element, Half, Single};
use super::{PerRows, in_register_tiles};
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::simd::{MAX_WIDTH, Simd};

/// The values before a partial result's weighted values: a softmax's two, padded to a cache line.
pub const PARTIAL_HEAD: usize = 16;

/// The queries that share a KV head, in consecutive rows of one sequence. They are numbered through
/// a row's heads, and then the next row's.
pub struct Queries<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    /// Of the first row.
    pub position: usize,
    pub kv: &'a Pages,
    pub pages: &'a [u32],
    pub kv_head: usize,
    /// Queries in a row.
    pub group: usize,
    pub scale: f32,
}

#[derive(Default)]
pub struct Scratch {
    scores: Aligned<f32>,
    weighted: Aligned<f32>,
    partials: Aligned<f32>,
}

pub fn attend<'a, S: Simd>(
    simd: S,
    queries: &Queries<'_>,
    tiles: Range<usize>,
    scratch: &'a mut Scratch,
) -> &'a [f32] {
    let (count, value_size) = (queries.rows.len() * queries.group, queries.kv.shape.value_size);
    let scores = scratch.scores.reset(S::TOKENS * PAGE_TOKENS).as_chunks_mut().0;
    let weighted = scratch.weighted.reset(S::TOKENS * value_size.next_multiple_of(2 * S::WIDTH));
    let partials = scratch.partials.reset(count * (PARTIAL_HEAD + value_size));
    for tile in tiles.clone() {
        // Rows before the tile do not see it.
        let seeing = (tile * PAGE_TOKENS).saturating_sub(queries.position) * queries.group..count;
        let is_first = tile == tiles.start;
        let mut work = TileWork { simd, queries, tile, is_first, scores, weighted, partials };
        match queries.kv.shape.ty {
            KvType::F16 => in_register_tiles(simd, seeing, &mut (&mut work, PhantomData::<Half>)),
            KvType::F32 => in_register_tiles(simd, seeing, &mut (&mut work, PhantomData::<Single>)),
        }
    }
    partials
}

#[inline(always)]
pub fn finish(partials: &mut dyn Iterator<Item = &[f32]>, output: &mut [f32]) {
    let mut total = Softmax::default();
    for (index, partial) in partials.enumerate() {
        let softmax = Softmax { max: partial[0], sum: partial[1] };
        merge(index == 0, (&mut total, output), (softmax, &partial[PARTIAL_HEAD..]));
    }
    total.normalise(output);
}

#[inline(always)]
fn merge(is_first: bool, total: (&mut Softmax, &mut [f32]), tile: (Softmax, &[f32])) {
    let values = &tile.1[..total.1.len()];
    if is_first {
        *total.0 = tile.0;
        total.1.copy_from_slice(values);
    } else {
        let blend = total.0.merge(tile.0);
        for (total, &value) in total.1.iter_mut().zip(values) {
            *total = blend.apply(*total, value);
        }
    }
}

struct TileWork<'a, S> {
    simd: S,
    queries: &'a Queries<'a>,
    tile: usize,
    is_first: bool,
    scores: &'a mut [[f32; PAGE_TOKENS]],
    weighted: &'a mut [f32],
    partials: &'a mut [f32],
}

impl<S: Simd, E: Element> PerRows for (&mut TileWork<'_, S>, PhantomData<E>) {
    #[inline(always)]
    fn with<const T: usize>(&mut self, first: usize) {
        let work = &mut *self.0;
        let Queries { matrix, ref rows, position, kv, pages, kv_head, group, .. } = *work.queries;
        let (key_size, value_size) = (kv.shape.key_size, kv.shape.value_size);
        let (mut queries, mut visible) = ([&[][..]; T], [0; T]);
        for index in 0..T {
            let (row, head) = ((first + index) / group, kv_head * group + (first + index) % group);
            queries[index] = &matrix.row(rows.start + row)[head * key_size..][..key_size];
            visible[index] = (position + row + 1 - work.tile * PAGE_TOKENS).min(PAGE_TOKENS);
        }
        let (keys, values) = kv.head(pages[work.tile], kv_head);
        work.score::<E, T>(keys, queries, visible[T - 1]);
        let mut softmaxes = [Softmax::default(); T];
        for index in 0..T {
            softmaxes[index] = exponentiate(work.simd, &mut work.scores[index], visible[index]);
        }
        work.weigh::<E, T>(values, visible);

        let partials = work.partials.chunks_mut(PARTIAL_HEAD + value_size).skip(first);
        let weighted = work.weighted.chunks(value_size.next_multiple_of(2 * S::WIDTH));
        for ((partial, weighted), softmax) in partials.zip(weighted).zip(softmaxes) {
            let (head, totals) = partial.split_at_mut(PARTIAL_HEAD);
            let mut total = Softmax { max: head[0], sum: head[1] };
            merge(work.is_first, (&mut total, totals), (softmax, weighted));
            (head[0], head[1]) = (total.max, total.sum);
        }
    }
}

impl<S: Simd> TileWork<'_, S> {
    #[inline(always)]
    fn score<E: Element, const T: usize>(&mut self, keys: &[u8], rows: [&[f32]; T], tokens: usize) {
        let (simd, lanes) = (self.simd, 2 * S::WIDTH);
        let (zeros, scale) = ([[simd.splat(0.0); 2]; T], simd.splat(self.queries.scale));
        for token in (0..tokens).step_by(lanes) {
            let panel = &keys[token * rows[0].len() * E::BYTES..];
            let sums = float::multiply::<S, E, T>(simd, panel, lanes, rows, zeros);
            for (scores, sums) in self.scores[..T].iter_mut().zip(sums) {
                simd.store(simd.mul(sums[0], scale), &mut scores[token..]);
                simd.store(simd.mul(sums[1], scale), &mut scores[token + S::WIDTH..]);
            }
        }
    }

    /// A token that a query does not see is skipped, not given no weight: its value may be infinite.
    #[inline(always)]
    fn weigh<E: Element, const T: usize>(&mut self, values: &[u8], visible: [usize; T]) {
        let (simd, value_size) = (self.simd, self.queries.kv.shape.value_size);
        let (padded, common) = (value_size.next_multiple_of(2 * S::WIDTH), visible[0]);
        let mut rows = [&[][..]; T];
        for (row, weights) in rows.iter_mut().zip(&self.scores[..T]) {
            *row = &weights[..common];
        }
        for element in (0..value_size).step_by(2 * S::WIDTH) {
            let lanes = (value_size - element).min(2 * S::WIDTH);
            let panel = &values[element * PAGE_TOKENS * E::BYTES..];
            let sums =
                float::multiply::<S, E, T>(simd, panel, lanes, rows, [[simd.splat(0.0); 2]; T]);
            for (index, sums) in sums.into_iter().enumerate() {
                let panel = &panel[common * lanes * E::BYTES..];
                let own = &self.scores[index][common..visible[index]];
                let [sums] = float::multiply::<S, E, 1>(simd, panel, lanes, [own], [sums]);
                let weighted = &mut self.weighted[index * padded + element..];
                simd.store(sums[0], weighted);
                simd.store(sums[1], &mut weighted[S::WIDTH..]);
            }
        }
    }
}

/// Turns the visible scores into weights.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32; PAGE_TOKENS], visible: usize) -> Softmax {
    let scores = &mut scores[..visible.next_multiple_of(LANES)];
    scores[visible..].fill(f32::NEG_INFINITY);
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
    let (max, mut sums) = (lanes[0], [0.0; LANES]);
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
    Softmax { max, sum: sum_lanes(sums) }
}

/// The twin of `arithmetic::exp`, up to 0.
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
