//! The groups in which a sequence holds only its last few pages: sliding windows and exact tails.

use std::collections::{BTreeMap, VecDeque};

use covey_cache::{CacheGroup, CacheKind, PAGE_TOKENS};
use covey_proto::peer::{BlockTable, PageTable, block_table::Table};

use super::{
    block_pool::{BlockId, Priority},
    group::{AttachedPool, GroupManager, HeldBlock, HolderId, Progress},
};

/// Manages a window group. An exact tail is a short window that also keeps its first tile, the sink.
pub struct SlidingWindowManager {
    kind: CacheKind,
    pool: AttachedPool,
    tables: BTreeMap<HolderId, WindowTable>,
}

/// The pages that one sequence still reads.
#[derive(Default)]
struct WindowTable {
    /// The pages of the tiles from `first_tile` on, oldest first.
    pages: VecDeque<BlockId>,
    first_tile: usize,
    /// The page of tile 0 of an exact tail. It has a reference of its own, so it outlasts `pages`.
    sink: Option<BlockId>,
}

impl WindowTable {
    /// A block for each reference that the table holds.
    fn references(&self) -> impl Iterator<Item = BlockId> {
        self.pages.iter().copied().chain(self.sink)
    }
}

impl SlidingWindowManager {
    pub fn new(CacheGroup { kind, blocks }: CacheGroup) -> Self {
        // A packed KV type is chosen to save memory, so its float pages are reused at once unless a
        // later request is likely to want them.
        let evict_before_grow = if kind == CacheKind::ExactTail { 0 } else { usize::MAX };
        Self { kind, pool: AttachedPool::new(blocks, evict_before_grow), tables: BTreeMap::new() }
    }

    fn has_sink(&self) -> bool {
        self.kind == CacheKind::ExactTail
    }

    /// The table of a sequence that goes on after these cached pages, if all of it is still attached.
    fn table_after(&self, prefix: &[BlockId]) -> Option<WindowTable> {
        let first_tile = self.kind.first_tile_read(prefix.len() * PAGE_TOKENS);
        let pages = prefix[first_tile..].iter().map(|&page| self.pool.attached_to(page));
        let sink = if self.has_sink() { Some(self.pool.attached_to(prefix[0])?) } else { None };
        Some(WindowTable { pages: pages.collect::<Option<_>>()?, first_tile, sink })
    }
}

impl GroupManager for SlidingWindowManager {
    fn pool(&self) -> &AttachedPool {
        &self.pool
    }

    fn pool_mut(&mut self) -> &mut AttachedPool {
        &mut self.pool
    }

    fn can_resume(&self, prefix: &[BlockId]) -> bool {
        self.table_after(prefix).is_some()
    }

    fn resume(&mut self, holder: HolderId, prefix: &[BlockId]) {
        let Some(table) = self.table_after(prefix) else { return };
        for page in table.references() {
            self.pool.blocks.retain(page);
        }
        let old = self.tables.insert(holder, table).unwrap_or_default();
        for page in old.references() {
            self.pool.blocks.release(page);
        }
    }

    fn table(&mut self, holder: HolderId, _start: usize, progress: Progress) -> BlockTable {
        let has_sink = self.has_sink();
        let table = self.tables.entry(holder).or_default();
        let count = progress.len.div_ceil(PAGE_TOKENS) - table.first_tile;
        while table.pages.len() < count {
            table.pages.push_back(self.pool.allocate());
        }
        if has_sink && table.sink.is_none() {
            self.pool.blocks.retain(*table.sink.insert(table.pages[0]));
        }
        let pages = PageTable {
            skipped: table.first_tile as u32,
            sink: table.sink.map_or(0, |page| page.0),
            pages: table.pages.iter().take(count).map(|page| page.0).collect(),
        };
        BlockTable { table: Some(Table::Pages(pages)) }
    }

    fn commit(&mut self, holder: HolderId, cached: &[BlockId], progress: Progress) {
        let has_sink = self.has_sink();
        let Some(table) = self.tables.get_mut(&holder) else { return };
        let checkpoint_tiles = (progress.checkpoints.lengths())
            .map(|len| self.kind.first_tile_read(len)..len / PAGE_TOKENS);
        for (tile, &block) in (table.first_tile..cached.len()).zip(&table.pages) {
            let is_wanted = (has_sink && tile == 0)
                || checkpoint_tiles.iter().any(|tiles| tiles.contains(&tile));
            let priority = if is_wanted { Priority::High } else { Priority::Low };
            self.pool.attach(block, cached[tile], priority);
        }
        let first_read = self.kind.first_tile_read(progress.committed).max(table.first_tile);
        for page in table.pages.drain(..first_read - table.first_tile) {
            self.pool.blocks.release(page);
        }
        table.first_tile = first_read;
    }

    fn release(&mut self, holder: HolderId) {
        let Some(table) = self.tables.remove(&holder) else { return };
        for page in table.references() {
            // A chat's next turn goes on from here, and a tail of low priority would not last.
            if self.has_sink() && self.pool.is_attached(page) {
                self.pool.blocks.cache(page, Priority::High);
            }
            self.pool.blocks.release(page);
        }
    }

    fn held(&self, holder: HolderId, len: usize) -> Vec<HeldBlock> {
        let Some(table) = self.tables.get(&holder) else { return Vec::new() };
        let tiles = (table.first_tile..).zip(table.pages.iter().copied());
        let sink = table.sink.map(|page| (0, page));
        tiles.chain(sink).map(|(tile, page)| HeldBlock::page(page, tile, len)).collect()
    }
}
