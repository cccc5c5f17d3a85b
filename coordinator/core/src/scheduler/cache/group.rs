//! What the cache groups beside the full one have in common.
//!
//! A sequence holds only a few blocks in such a group. As its full pages enter the prefix cache, those
//! blocks are *attached* to them. A later sequence can resume at the edge of any cached page for which
//! every group still has the attached blocks that it needs.

use std::collections::BTreeMap;

use covey_cache::PAGE_TOKENS;
use covey_proto::peer::{AttachedBlock, AttachedBlocks, BlockTable};

use super::block_pool::{BlockId, BlockPool, EvictionOrder, EvictionPolicy, Priority};

/// Identifies a sequence to the managers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HolderId(pub u64);

/// The lengths, at pages' edges, at which later requests are likely to resume a sequence.
#[derive(Clone, Copy, Default)]
pub struct Checkpoints {
    /// A chat's next turn resumes near the end of this one's prompt.
    pub prompt_end: usize,
    /// Where this prompt parted from the cache, others may too, as after a shared system prompt.
    pub fork: usize,
}

impl Checkpoints {
    pub fn lengths(self) -> [usize; 2] {
        [self.prompt_end, self.fork]
    }
}

/// How far a sequence has come, counting the steps in flight.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The tokens that have KV.
    pub len: usize,
    /// How many of those will never be undone.
    pub committed: usize,
    pub checkpoints: Checkpoints,
}

/// A block that a sequence holds, with what its content key is made from.
pub struct HeldBlock {
    pub block: BlockId,
    /// The length of the prefix whose last token the block holds. It is 0 for a page that was
    /// allocated for drafts and holds nothing of value.
    pub prefix_len: usize,
    /// How many of that prefix's tokens a slot has only logged.
    pub lag: u32,
}

impl HeldBlock {
    /// The page of one tile of a sequence of `len` tokens.
    pub fn page(block: BlockId, tile: usize, len: usize) -> Self {
        let start = tile * PAGE_TOKENS;
        let prefix_len = if start < len { len.min(start + PAGE_TOKENS) } else { 0 };
        Self { block, prefix_len, lag: 0 }
    }
}

/// Decides which blocks each sequence holds in one cache group. There is one for each `CacheKind`
/// other than the full one.
pub trait GroupManager: Send {
    fn pool(&self) -> &AttachedPool;

    fn pool_mut(&mut self) -> &mut AttachedPool;

    /// Whether the group has all that a sequence needs to go on after these cached pages.
    fn can_resume(&self, prefix: &[BlockId]) -> bool;

    /// Gives a sequence those blocks, in place of any that it holds.
    fn resume(&mut self, holder: HolderId, prefix: &[BlockId]);

    /// The most rows that a sequence's next span may have.
    fn span_limit(&self, _progress: Progress) -> usize {
        usize::MAX
    }

    /// Allocates what a span needs, and returns its table. The span runs from `start` to
    /// `progress.len`.
    fn table(&mut self, holder: HolderId, start: usize, progress: Progress) -> BlockTable;

    /// Attaches a sequence's blocks to its `cached` pages, and releases those that it no longer
    /// reads. It is called between steps, never while one is being built.
    fn commit(&mut self, holder: HolderId, cached: &[BlockId], progress: Progress);

    /// Releases all that a sequence holds.
    fn release(&mut self, holder: HolderId);

    /// A block for each reference that a sequence of `len` tokens holds.
    fn held(&self, holder: HolderId, len: usize) -> Vec<HeldBlock>;
}

/// A pool whose cached blocks are each attached to a cached page of the full group. An attached block
/// is never written again, and stays until it or its page is evicted.
pub struct AttachedPool {
    pub blocks: BlockPool,
    by_page: BTreeMap<BlockId, BlockId>,
    pages: BTreeMap<BlockId, BlockId>,
}

impl AttachedPool {
    /// See [`EvictionPolicy`] for `evict_before_grow`.
    pub fn new(capacity: u32, evict_before_grow: usize) -> Self {
        let policy =
            EvictionPolicy { evict_before_grow, when_full: EvictionOrder::LowPriorityFirst };
        Self {
            blocks: BlockPool::new(capacity, policy),
            by_page: BTreeMap::new(),
            pages: BTreeMap::new(),
        }
    }

    /// A block that the caller then holds.
    pub fn allocate(&mut self) -> BlockId {
        let allocation = self.blocks.allocate();
        let block = allocation.expect("`CacheLayout::plan` leaves room for every sequence").block;
        if let Some(page) = self.pages.remove(&block) {
            self.by_page.remove(&page);
        }
        block
    }

    /// The block that is attached to a page.
    pub fn attached_to(&self, page: BlockId) -> Option<BlockId> {
        self.by_page.get(&page).copied()
    }

    pub fn is_attached(&self, block: BlockId) -> bool {
        self.pages.contains_key(&block)
    }

    /// Each page that has a block attached, with that block.
    pub fn attachments(&self) -> impl Iterator<Item = (BlockId, BlockId)> {
        self.by_page.iter().map(|(&page, &block)| (page, block))
    }

    /// Attaches a held block to a page, unless the page has one. Either way, the page's block gets
    /// at least this priority.
    pub fn attach(&mut self, block: BlockId, page: BlockId, priority: Priority) {
        let block = *self.by_page.entry(page).or_insert(block);
        self.pages.insert(block, page);
        self.blocks.cache(block, priority);
    }

    /// Drops what is attached to a page that has left the cache.
    pub fn detach(&mut self, page: BlockId) {
        if let Some(block) = self.by_page.remove(&page) {
            self.pages.remove(&block);
            self.blocks.uncache(block);
        }
    }

    /// The pool's state, while no block is held.
    pub fn snapshot(&self) -> AttachedBlocks {
        let attached = |block: BlockId| AttachedBlock {
            id: block.0,
            page: self.pages[&block].0,
            is_high_priority: self.blocks.priority(block) == Some(Priority::High),
        };
        let blocks = self.blocks.idle().into_iter().map(attached).collect();
        AttachedBlocks { touched: self.blocks.touched(), blocks }
    }

    /// Gives a new pool the state of a snapshot. Returns `None` if that does not fit it, or names a
    /// page for which `is_full_page` is false.
    pub fn restore(
        &mut self,
        snapshot: &AttachedBlocks,
        is_full_page: impl Fn(BlockId) -> bool,
    ) -> Option<()> {
        let idle = snapshot.blocks.iter().map(|block| {
            (BlockId(block.id), if block.is_high_priority { Priority::High } else { Priority::Low })
        });
        self.blocks.restore(snapshot.touched, idle)?;
        for attached in &snapshot.blocks {
            let page = BlockId(attached.page);
            let block = BlockId(attached.id);
            if !is_full_page(page) || self.by_page.insert(page, block).is_some() {
                return None;
            }
            self.pages.insert(block, page);
        }
        Some(())
    }
}
