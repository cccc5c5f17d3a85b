//! Attention, shared among threads by rows and KV heads, or by tiles when those are too few.

use std::iter;
use std::ops::Range;

use covey_backend::{Attention, Batch, PAGE_TOKENS};

use crate::kernels::{PARTIAL_HEAD, Queries};
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::pool::{Bands, Grid};
use crate::products::Crew;

/// The most rows that share one reading of a page.
const BAND_ROWS: usize = 16;
/// With this many items a thread, an uneven last round costs little.
const ENOUGH_ITEMS: usize = 4;
/// The most values that partial results may take.
const MAX_PARTIAL_VALUES: usize = 1 << 20;

#[derive(Default)]
pub struct Buffers {
    bands: Bands,
    /// The span of each band.
    spans: Vec<usize>,
    tiles: Bands,
    partials: Aligned<f32>,
}

/// One call's arguments.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub attention: Attention,
    pub batch: &'a Batch,
    pub queries: &'a Matrix,
    pub kv: &'a Pages,
}

impl Call<'_> {
    fn group(&self) -> usize {
        self.attention.heads / self.kv.shape.heads
    }

    fn queries(&self, span: usize, rows: Range<usize>, kv_head: usize) -> Queries<'_> {
        let (span, Self { queries: matrix, kv, attention, .. }) = (self.batch.span(span), *self);
        let (position, pages) = (span.position + rows.start - span.rows.start, span.pages);
        let (group, scale) = (self.group(), attention.scale);
        Queries { matrix, rows, position, kv, pages, kv_head, group, scale }
    }

    pub fn run(&self, crew: Crew<'_>, buffers: &mut Buffers, output: &mut Matrix) {
        let (shape, rows, heads) = (self.kv.shape, self.batch.rows(), self.attention.heads);
        let expected = (rows, heads * shape.key_size);
        assert_eq!((self.queries.rows, self.queries.columns), expected, "each row has its queries");
        buffers.bands.clear();
        buffers.spans.clear();
        for (index, span) in self.batch.spans().enumerate() {
            buffers.bands.push(span.rows.len(), BAND_ROWS);
            buffers.spans.resize(buffers.bands.len(), index);
        }
        output.reset(rows, heads * shape.value_size);

        let (threads, items) = (crew.pool.threads(), rows * shape.heads);
        let tiles = self.batch.spans().map(|span| span.pages.len()).max().unwrap_or(0);
        let is_uneven = items < ENOUGH_ITEMS * threads && !items.is_multiple_of(threads);
        let fits = rows * tiles * heads * (PARTIAL_HEAD + shape.value_size) <= MAX_PARTIAL_VALUES;
        if is_uneven && fits && tiles > 2 && buffers.bands.len() == rows {
            self.by_tiles(crew, buffers, tiles, output);
        } else {
            self.by_rows(crew, buffers, output);
        }
    }

    fn by_rows(&self, Crew { kernels, pool }: Crew<'_>, buffers: &Buffers, output: &mut Matrix) {
        let value_size = self.kv.shape.value_size;
        let width = self.group() * value_size;
        let grid = Grid::new(&mut output.values, output.columns, &buffers.bands, width);
        pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let kv_head = tile.columns().start / width;
            let queries = self.queries(buffers.spans[tile.band()], tile.rows(), kv_head);
            let tiles = 0..(queries.position + tile.rows().len()).div_ceil(PAGE_TOKENS);
            let partials = kernels.attend(&queries, tiles, &mut scratch.attention);
            let mut partials = partials.chunks(PARTIAL_HEAD + value_size);
            for row in tile.rows() {
                for (head, partial) in tile.row(row).chunks_mut(value_size).zip(&mut partials) {
                    kernels.finish_attention(&mut iter::once(partial), head);
                }
            }
        });
    }

    /// For spans of one row, which have at most `tiles` pages. The partial results have a row for
    /// each tile of each KV head of each span.
    fn by_tiles(
        &self,
        Crew { kernels, pool }: Crew<'_>,
        buffers: &mut Buffers,
        tiles: usize,
        output: &mut Matrix,
    ) {
        let (kv_heads, value_size) = (self.kv.shape.heads, self.kv.shape.value_size);
        let (len, rows) = (PARTIAL_HEAD + value_size, output.rows * kv_heads * tiles);
        let (columns, width) = (self.group() * len, self.group() * value_size);
        let partials = buffers.partials.reset(rows * columns);
        let grid = Grid::new(partials, columns, buffers.tiles.even(rows, 1), columns);
        pool.run(grid.items(), &|item, scratch| {
            let mut partial = grid.tile(item);
            let index = partial.band();
            let (row, tile) = (index / tiles / kv_heads, index % tiles);
            let queries = self.queries(buffers.spans[row], row..row + 1, index / tiles % kv_heads);
            if tile < queries.pages.len() {
                let found = kernels.attend(&queries, tile..tile + 1, &mut scratch.attention);
                partial.row(index).copy_from_slice(found);
            }
        });

        let grid = Grid::new(&mut output.values, output.columns, &buffers.bands, value_size);
        pool.run(grid.items(), &|item, _| {
            let mut tile = grid.tile(item);
            let (row, column) = (tile.band(), tile.columns().start);
            let first = (row * kv_heads + column / width) * tiles;
            let own = column % width / value_size * len;
            let seen = self.batch.span(buffers.spans[row]).pages.len();
            let partials = buffers.partials[first * columns..].chunks(columns).take(seen);
            kernels.finish_attention(&mut partials.map(|all| &all[own..own + len]), tile.row(row));
        });
    }
}
