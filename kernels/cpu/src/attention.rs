//! Paged attention on the thread pool. The work is split by rows and KV heads, or by tiles (as in
//! Flash-Decoding) when those are too few for the threads.

use std::iter;
use std::ops::Range;

use covey_backend::{Attention, Batch, PAGE_TOKENS, Packed, Span};

use crate::kernels::{Merging, PARTIAL_HEADER_LEN, PackedTable, Queries};
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::packed::PackedPages;
use crate::pool::{Bands, Grid};
use crate::workers::Workers;

/// At most about this many queries share one read of a page.
const BAND_QUERIES: usize = 96;
/// A band has at most this many rows, since all of them score the keys that only the last sees.
const MAX_BAND_ROWS: usize = 48;
/// Bands are made smaller, down to this many queries, if the threads have too few work items.
const MIN_BAND_QUERIES: usize = 24;
/// One work item has at most this many query heads, which bounds a thread's partial results.
const MAX_HEADS: usize = 64;
/// With this many work items for each thread, an uneven last round costs little.
const ENOUGH_ITEMS: usize = 4;
/// In a split by tiles, a work item has at most this many.
const MAX_RUN_TILES: usize = 8;
/// A split by tiles is used only if its partial results take at most this many values.
const MAX_PARTIAL_VALUES: usize = 1 << 21;

/// The scratch space that attention reuses from call to call.
#[derive(Default)]
pub struct Buffers {
    bands: Bands,
    /// The index of the span to which each band belongs.
    spans: Vec<usize>,
    tiles: Bands,
    partials: Aligned<f32>,
}

/// The arguments of one attention call.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub attention: Attention,
    pub batch: &'a Batch,
    pub queries: &'a Matrix,
    pub kv: &'a Pages,
    pub packed: Option<&'a Packed<'a, &'a PackedPages>>,
    pub sinks: Option<&'a [f32]>,
}

impl Call<'_> {
    /// The number of query heads that share a KV head.
    fn group_size(&self) -> usize {
        self.attention.heads / self.kv.shape.heads
    }

    fn queries(&self, span: usize, rows: Range<usize>, heads: Range<usize>) -> Queries<'_> {
        let packed = self
            .packed
            .map(|packed| PackedTable { pool: packed.pages, pages: packed.batch.span(span).pages });
        let span = self.batch.span(span);
        let Self { queries: matrix, kv, attention, .. } = *self;
        let position = span.position + rows.start - span.rows.start;
        let pages = span.pages;
        Queries { matrix, rows, position, kv, pages, packed, heads, attention }
    }

    fn sink(&self, head: usize) -> Option<f32> {
        self.sinks.map(|sinks| sinks[head])
    }

    /// Returns the number of rows in a work item.
    fn band_rows(&self, threads: usize) -> usize {
        let all = self.batch.rows() * self.attention.heads;
        let mut queries = BAND_QUERIES;
        while queries > MIN_BAND_QUERIES && threads > 1 && all < ENOUGH_ITEMS * threads * queries {
            queries /= 2;
        }
        queries.div_ceil(self.group_size()).min(MAX_BAND_ROWS)
    }

    pub fn run(&self, workers: Workers<'_>, buffers: &mut Buffers, output: &mut Matrix) {
        let shape = self.kv.shape;
        let rows = self.batch.rows();
        let heads = self.attention.heads;
        let expected = (rows, heads * shape.key_size);
        assert_eq!((self.queries.rows, self.queries.columns), expected, "each row has its queries");
        let threads = workers.pool.threads();
        let band_rows = self.band_rows(threads);
        buffers.bands.clear();
        buffers.spans.clear();
        for (index, span) in self.batch.spans().enumerate() {
            buffers.bands.push(span.rows.len(), band_rows);
            buffers.spans.resize(buffers.bands.len(), index);
        }
        output.reset(rows, heads * shape.value_size);

        let items = rows * shape.heads;
        let tiles =
            |(index, span): (_, Span<'_>)| self.queries(index, span.rows, 0..0).tiles().len();
        let tiles = self.batch.spans().enumerate().map(tiles).max().unwrap_or(0);
        let is_uneven = items < ENOUGH_ITEMS * threads && !items.is_multiple_of(threads);
        let fits =
            rows * tiles * heads * (PARTIAL_HEADER_LEN + shape.value_size) <= MAX_PARTIAL_VALUES;
        if is_uneven && fits && tiles > 2 && buffers.bands.len() == rows {
            self.by_tiles(workers, buffers, tiles, output);
        } else {
            self.by_rows(workers, buffers, output);
        }
    }

    /// Gives each work item a band of rows and some query heads of one KV head.
    fn by_rows(
        &self,
        Workers { kernels, pool }: Workers<'_>,
        buffers: &Buffers,
        output: &mut Matrix,
    ) {
        // A large group of query heads is halved until every thread has an item, although each part
        // then reads the pages again.
        let value_size = self.kv.shape.value_size;
        let mut heads = self.group_size();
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
            let partials = kernels.attend(
                &queries,
                queries.tiles(),
                Merging::Together,
                &mut scratch.attention,
            );
            let mut partials = partials.chunks(PARTIAL_HEADER_LEN + value_size);
            for row in tile.rows() {
                let outputs = (first..).zip(tile.row(row).chunks_mut(value_size));
                for ((head, output), partial) in outputs.zip(&mut partials) {
                    kernels.finish_attention(&mut iter::once(partial), self.sink(head), output);
                }
            }
        });
    }

    /// Gives each work item a few tiles, and merges the partial results afterwards. Every span has one
    /// row, which sees at most `tiles` pages. The partial results have a row for each tile of each
    /// KV head of each span.
    fn by_tiles(
        &self,
        Workers { kernels, pool }: Workers<'_>,
        buffers: &mut Buffers,
        tiles: usize,
        output: &mut Matrix,
    ) {
        let kv_heads = self.kv.shape.heads;
        let value_size = self.kv.shape.value_size;
        let len = PARTIAL_HEADER_LEN + value_size;
        let rows = output.rows * kv_heads * tiles;
        let columns = self.group_size() * len;
        let width = self.group_size() * value_size;
        let run_tiles = (rows / (2 * ENOUGH_ITEMS * pool.threads())).clamp(1, MAX_RUN_TILES);
        buffers.tiles.clear();
        for _ in 0..output.rows * kv_heads {
            buffers.tiles.push(tiles, run_tiles);
        }
        let partials = buffers.partials.reset(rows * columns);
        let grid = Grid::new(partials, columns, &buffers.tiles, columns);
        pool.run(grid.items(), &|item, scratch| {
            let mut run = grid.tile(item);
            let index = run.rows().start;
            let row = index / tiles / kv_heads;
            let head = index / tiles % kv_heads * self.group_size();
            let queries =
                self.queries(buffers.spans[row], row..row + 1, head..head + self.group_size());
            let seen = queries.tiles();
            let first = seen.start + index % tiles;
            let seen = first..seen.end.min(first + run.rows().len());
            if !seen.is_empty() {
                let found = kernels.attend(&queries, seen, Merging::Apart, &mut scratch.attention);
                for (index, found) in run.rows().zip(found.chunks(columns)) {
                    run.row(index).copy_from_slice(found);
                }
            }
        });

        let grid = Grid::new(&mut output.values, output.columns, &buffers.bands, value_size);
        pool.run(grid.items(), &|item, _| {
            let mut tile = grid.tile(item);
            let row = tile.band();
            let column = tile.columns().start;
            let first = (row * kv_heads + column / width) * tiles;
            let offset = column % width / value_size * len;
            let seen = self.queries(buffers.spans[row], row..row + 1, 0..0).tiles().len();
            let partials = buffers.partials[first * columns..].chunks(columns).take(seen);
            let partials = &mut partials.map(|all| &all[offset..offset + len]);
            kernels.finish_attention(partials, self.sink(column / value_size), tile.row(row));
        });
    }
}

/// Packs the full f16 page `from` of `kv` into page `to` of `packed`, with a work item for each head.
pub fn pack_page(
    workers: &mut Workers<'_>,
    bands: &mut Bands,
    kv: &Pages,
    from: u32,
    packed: &mut PackedPages,
    to: u32,
) {
    let shape = packed.shape;
    let kernels = workers.kernels;
    let len = shape.head_bytes();
    let bands = bands.even(shape.heads, 1);
    let grid = Grid::new(packed.page_mut(to), len, bands, len);
    workers.pool.run(grid.items(), &|item, scratch| {
        let mut tile = grid.tile(item);
        let head = tile.band();
        let (keys, values) = tile.row(head).split_at_mut(shape.keys.bytes());
        for (side, bytes) in [(shape.keys, keys), (shape.values, values)] {
            let len = side.block_channels * PAGE_TOKENS;
            let (matrix, transposed) = scratch.values.reset(2 * len).split_at_mut(len);
            for (index, block) in bytes.chunks_mut(side.block_bytes()).enumerate() {
                kv.read_block(from, head, side, index * side.block_channels, matrix);
                kernels.pack_block(side, matrix, transposed, block);
            }
        }
    });
}
