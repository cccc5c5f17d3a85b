//! Attention, shared among threads by rows and KV heads, or by tiles when those are too few.

use std::iter;
use std::ops::Range;

use covey_backend::{Attention, Batch, Span};

use crate::kernels::{PARTIAL_HEAD, Queries};
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::packed::PackedPages;
use crate::pool::{Bands, Grid};
use crate::products::Workers;

/// The most rows that share one reading of a page.
const BAND_ROWS: usize = 16;
/// The most query heads in one item, which bounds a thread's partial results.
const MAX_HEADS: usize = 32;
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
    pub packed: Option<(&'a PackedPages, &'a Batch)>,
    pub sinks: Option<&'a [f32]>,
}

impl Call<'_> {
    fn group(&self) -> usize {
        self.attention.heads / self.kv.shape.heads
    }

    fn queries(&self, span: usize, rows: Range<usize>, heads: Range<usize>) -> Queries<'_> {
        let packed = self.packed.map(|(kv, batch)| (kv, batch.span(span).pages));
        let span = self.batch.span(span);
        let Self { queries: matrix, kv, attention, .. } = *self;
        let position = span.position + rows.start - span.rows.start;
        let pages = span.pages;
        Queries { matrix, rows, position, kv, pages, packed, heads, attention }
    }

    fn sink(&self, head: usize) -> Option<f32> {
        self.sinks.map(|sinks| sinks[head])
    }

    pub fn run(&self, workers: Workers<'_>, buffers: &mut Buffers, output: &mut Matrix) {
        let shape = self.kv.shape;
        let rows = self.batch.rows();
        let heads = self.attention.heads;
        let expected = (rows, heads * shape.key_size);
        assert_eq!((self.queries.rows, self.queries.columns), expected, "each row has its queries");
        buffers.bands.clear();
        buffers.spans.clear();
        for (index, span) in self.batch.spans().enumerate() {
            buffers.bands.push(span.rows.len(), BAND_ROWS);
            buffers.spans.resize(buffers.bands.len(), index);
        }
        output.reset(rows, heads * shape.value_size);

        let threads = workers.pool.threads();
        let items = rows * shape.heads;
        let tiles =
            |(index, span): (_, Span<'_>)| self.queries(index, span.rows, 0..0).tiles().len();
        let tiles = self.batch.spans().enumerate().map(tiles).max().unwrap_or(0);
        let is_uneven = items < ENOUGH_ITEMS * threads && !items.is_multiple_of(threads);
        let fits = rows * tiles * heads * (PARTIAL_HEAD + shape.value_size) <= MAX_PARTIAL_VALUES;
        if is_uneven && fits && tiles > 2 && buffers.bands.len() == rows {
            self.by_tiles(workers, buffers, tiles, output);
        } else {
            self.by_rows(workers, buffers, output);
        }
    }

    fn by_rows(
        &self,
        Workers { kernels, pool }: Workers<'_>,
        buffers: &Buffers,
        output: &mut Matrix,
    ) {
        // A large group is halved until each thread has a part, though each part reads the pages.
        let value_size = self.kv.shape.value_size;
        let mut heads = self.group();
        let items = |heads| buffers.bands.len() * self.attention.heads / heads;
        while heads.is_multiple_of(2) && (items(heads) < pool.threads() || heads > MAX_HEADS) {
            heads /= 2;
        }
        let grid =
            Grid::new(&mut output.values, output.columns, &buffers.bands, heads * value_size);
        pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let first = tile.columns().start / value_size;
            let queries =
                self.queries(buffers.spans[tile.band()], tile.rows(), first..first + heads);
            let partials = kernels.attend(&queries, queries.tiles(), &mut scratch.attention);
            let mut partials = partials.chunks(PARTIAL_HEAD + value_size);
            for row in tile.rows() {
                let outputs = (first..).zip(tile.row(row).chunks_mut(value_size));
                for ((head, output), partial) in outputs.zip(&mut partials) {
                    kernels.finish_attention(&mut iter::once(partial), self.sink(head), output);
                }
            }
        });
    }

    /// For spans of one row, which see at most `tiles` pages. The partial results have a row for
    /// each tile of each KV head of each span.
    fn by_tiles(
        &self,
        Workers { kernels, pool }: Workers<'_>,
        buffers: &mut Buffers,
        tiles: usize,
        output: &mut Matrix,
    ) {
        let kv_heads = self.kv.shape.heads;
        let value_size = self.kv.shape.value_size;
        let len = PARTIAL_HEAD + value_size;
        let rows = output.rows * kv_heads * tiles;
        let columns = self.group() * len;
        let width = self.group() * value_size;
        let partials = buffers.partials.reset(rows * columns);
        let grid = Grid::new(partials, columns, buffers.tiles.even(rows, 1), columns);
        pool.run(grid.items(), &|item, scratch| {
            let mut partial = grid.tile(item);
            let index = partial.band();
            let row = index / tiles / kv_heads;
            let head = index / tiles % kv_heads * self.group();
            let queries = self.queries(buffers.spans[row], row..row + 1, head..head + self.group());
            if let Some(tile) = queries.tiles().nth(index % tiles) {
                let found = kernels.attend(&queries, tile..tile + 1, &mut scratch.attention);
                partial.row(index).copy_from_slice(found);
            }
        });

        let grid = Grid::new(&mut output.values, output.columns, &buffers.bands, value_size);
        pool.run(grid.items(), &|item, _| {
            let mut tile = grid.tile(item);
            let row = tile.band();
            let column = tile.columns().start;
            let first = (row * kv_heads + column / width) * tiles;
            let own = column % width / value_size * len;
            let seen = self.queries(buffers.spans[row], row..row + 1, 0..0).tiles().len();
            let partials = buffers.partials[first * columns..].chunks(columns).take(seen);
            let partials = &mut partials.map(|all| &all[own..own + len]);
            kernels.finish_attention(partials, self.sink(column / value_size), tile.row(row));
        });
    }
}
