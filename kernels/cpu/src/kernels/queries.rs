//! The queries of one work item of attention, and which tokens and pages each of them sees.

use std::ops::Range;

use covey_backend::{Attention, PAGE_TOKENS, packed_from};

use super::kv_panel::Input;
use crate::kv::Pages;
use crate::matrix::{Aligned, Matrix};
use crate::packed::PackedPages;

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

    /// Returns the queries in a row of the matrix.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[f32] {
        let key_size = self.kv.shape.key_size;
        &self.matrix.row(row)[self.heads.start * key_size..self.heads.end * key_size]
    }

    /// Copies the queries into the parts of [`Vectors`](super::kv_panel::Vectors).
    pub(super) fn copy<'s>(&self, scratch: &'s mut Aligned<f32>) -> &'s [Input] {
        let key_size = self.kv.shape.key_size;
        let count = self.rows.len() * self.heads.len();
        let parts = scratch.reset(count * key_size.next_multiple_of(PAGE_TOKENS));
        let parts: &mut [Input] = parts.as_chunks_mut().0;
        let queries = self.rows.clone().flat_map(|row| self.row(row).chunks(key_size));
        for (index, query) in queries.enumerate() {
            for (part, from) in query.chunks(PAGE_TOKENS).enumerate() {
                parts[part * count + index][..from.len()].copy_from_slice(from);
            }
        }
        parts
    }

    /// Returns the rows, counted from the first, that see at least one token of a tile.
    pub(super) fn seeing(&self, tile: usize) -> Range<usize> {
        let start = tile * PAGE_TOKENS;
        let end =
            self.attention.window.map_or(usize::MAX, |window| start + PAGE_TOKENS + window - 1);
        self.before(start)..self.before(end)
    }

    /// Returns the number of rows whose positions are before `position`.
    pub(super) fn before(&self, position: usize) -> usize {
        position.saturating_sub(self.position).min(self.rows.len())
    }

    /// Returns the tokens of a tile that a row sees.
    pub(super) fn visible(&self, row: usize, tile: usize) -> Range<usize> {
        let seen = self.attention.visible(self.position + row);
        let start = tile * PAGE_TOKENS;
        seen.start.saturating_sub(start)..PAGE_TOKENS.min(seen.end - start)
    }

    /// Returns the bytes of a tile that the last row reads, or of its own tile for any later one.
    pub(super) fn stored(&self, tile: usize, kv_head: usize) -> &[u8] {
        let last = self.position + self.rows.len() - 1;
        let tile = tile.min(last / PAGE_TOKENS);
        match self.packed {
            Some(PackedTable { pool, pages }) if last >= packed_from(tile) => {
                pool.head(pages[tile], kv_head)
            }
            _ => &self.kv.head(self.pages[tile], kv_head)[..self.kv.head_bytes()],
        }
    }
}
