//! Converts between the cache's messages and the types of `covey_cache`.

use covey_cache::{
    BlockCopy, BlockKey, BlockTable, CacheGroup, CacheKind, CacheLayout, PAGE_TOKENS, PageTable,
    Slots, StateSize,
};
use covey_proto::{
    Failure, FailureKind,
    peer::{self, block_table::Table},
};

// The protocol's crate comes before the kernels', so it has a copy of this constant.
const _: () = assert!(covey_proto::PAGE_TOKENS as usize == PAGE_TOKENS);

/// The layout of a plan's cache.
///
/// # Errors
///
/// If the plan's groups are not those of any layout.
pub fn layout(plan: &peer::Plan) -> Result<CacheLayout, Failure> {
    let group = |group: &peer::CacheGroup| CacheGroup {
        kind: kind(group.kind(), group.window_tokens),
        blocks: group.blocks,
    };
    let groups = plan.cache_groups.iter().map(group).collect();
    CacheLayout::new(groups).map_err(|error| Failure::new(FailureKind::Invalid, error))
}

/// A layout as a plan lists it.
pub fn groups(layout: &CacheLayout) -> Vec<peer::CacheGroup> {
    let group = |group: &CacheGroup| {
        let (kind, window_tokens) = wire_kind(group.kind);
        peer::CacheGroup { kind: kind.into(), window_tokens, blocks: group.blocks }
    };
    layout.groups().iter().map(group).collect()
}

/// The size of a state, as a profile reported it.
pub fn state_size(size: &peer::StateSize) -> StateSize {
    StateSize { kind: kind(size.kind(), size.window_tokens), block_bytes: size.block_bytes }
}

/// The size of a state, for a profile.
pub fn wire_state_size(size: StateSize) -> peer::StateSize {
    let (kind, window_tokens) = wire_kind(size.kind);
    peer::StateSize { kind: kind.into(), window_tokens, block_bytes: size.block_bytes }
}

/// One of a span's tables. A message with no table gives one with no pages, which every check refuses.
pub fn table(table: &peer::BlockTable) -> BlockTable<'_> {
    match &table.table {
        Some(Table::Pages(peer::PageTable { skipped, sink, pages })) => {
            BlockTable::Pages(PageTable { skipped: *skipped, sink: *sink, pages })
        }
        &Some(Table::Slots(peer::SlotTable { from, to, replayed, undoable })) => {
            BlockTable::Slots(Slots { from, to, replayed, undoable })
        }
        None => BlockTable::pages(&[]),
    }
}

/// The tables of a sequence that has the same `pages` in every group of pages, and slot 0.
pub fn simple_tables(groups: &[peer::CacheGroup], pages: &[u32]) -> Vec<peer::BlockTable> {
    let table = |group: &peer::CacheGroup| match group.kind() {
        peer::CacheKind::Slot => Table::Slots(peer::SlotTable::default()),
        _ => Table::Pages(peer::PageTable { pages: pages.to_vec(), ..peer::PageTable::default() }),
    };
    groups.iter().map(|group| peer::BlockTable { table: Some(table(group)) }).collect()
}

/// A step's copies.
pub fn copies(step: &peer::Step) -> impl Iterator<Item = BlockCopy> {
    let copies = step.cache_ops.iter().flat_map(|ops| &ops.copies);
    copies.map(|&peer::BlockCopy { group, from, to }| BlockCopy { group, from, to })
}

/// A content key, if the bytes have a key's length.
pub fn key(bytes: &[u8]) -> Option<BlockKey> {
    bytes.try_into().ok().map(BlockKey)
}

fn kind(kind: peer::CacheKind, window_tokens: u32) -> CacheKind {
    match kind {
        peer::CacheKind::Full => CacheKind::Full,
        peer::CacheKind::Window => CacheKind::Window { tokens: window_tokens },
        peer::CacheKind::ExactTail => CacheKind::ExactTail,
        peer::CacheKind::Slot => CacheKind::Slot,
    }
}

/// A kind as messages have it: its enum, and its window in tokens or else 0.
fn wire_kind(kind: CacheKind) -> (peer::CacheKind, u32) {
    match kind {
        CacheKind::Full => (peer::CacheKind::Full, 0),
        CacheKind::Window { tokens } => (peer::CacheKind::Window, tokens),
        CacheKind::ExactTail => (peer::CacheKind::ExactTail, 0),
        CacheKind::Slot => (peer::CacheKind::Slot, 0),
    }
}
