//! Which blocks each sequence holds, and which of them stay cached for later ones.
//!
//! The full group is managed here, since the prefix cache files its pages and the other groups hang
//! on those. Only pages that are full are shared, and they are never written again.
//!
//! Whoever holds a cached page holds all the pages before it, and releases them last to first. So the
//! page that has been idle longest has none after it, and can be evicted alone.
//!
//! - `block_pool`: the reference-counted allocator of every group.
//! - `prefix`: finds the cached page that continues a run of tokens.
//! - `group`: the trait of the other groups' managers, and how their blocks attach to pages.
//! - `window`: the manager of sliding windows and exact tails.
//! - `slot`: the manager of recurrent state.
//! - `snapshot`: the prefix cache as a message, for another node's scheduler.

mod block_pool;
mod group;
mod prefix;
mod slot;
mod snapshot;
mod window;

use std::collections::{BTreeMap, BTreeSet};

use covey_cache::{BlockKey, BlockRef, CacheGroup, CacheKind, PAGE_TOKENS};
use covey_proto::peer::{BlockCopy, BlockTable, PageTable, block_table::Table};

use self::{
    block_pool::{Allocation, BlockId, BlockPool, EvictionOrder, EvictionPolicy, Priority},
    group::{Checkpoints, GroupManager, HeldBlock, HolderId, Progress},
    prefix::{Place, PrefixIndex},
    slot::SlotManager,
    window::SlidingWindowManager,
};
use super::config::SchedulerConfig;

/// A chat's next turn often lacks the last few tokens of this one's prompt, such as `<think>`.
const PROMPT_TAIL_TOKENS: usize = 8;

/// One sequence's place in the cache: its pages of the full group, and how far they are filled.
pub(super) struct SequenceKv {
    holder: HolderId,
    pages: Vec<BlockId>,
    /// How many of the pages, from the first, are in the prefix cache.
    published: usize,
    progress: Progress,
}

impl SequenceKv {
    /// The state of a sequence with no KV. `serial` is unique within a scheduler.
    pub fn new(serial: u64) -> Self {
        let progress = Progress { len: 0, committed: 0, checkpoints: Checkpoints::default() };
        Self { holder: HolderId(serial), pages: Vec::new(), published: 0, progress }
    }

    /// The tokens whose KV the pages will hold once the steps issued so far have run.
    pub fn len(&self) -> usize {
        self.progress.len
    }

    /// Records that a span of `rows` tokens has been issued.
    pub fn advance(&mut self, rows: usize) {
        self.progress.len += rows;
    }

    /// Records that the first `len` tokens will never be undone. Only those are shared.
    pub fn commit(&mut self, len: usize) {
        self.progress.committed = self.progress.committed.max(len.min(self.len()));
    }

    /// Undoes the rows from `len` on. Their pages stay, to be written again.
    pub fn rewind(&mut self, len: usize) {
        self.progress.len = self.len().min(len);
    }

    /// How many more pages it takes to hold `len` tokens.
    pub fn pages_lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }

    fn last_published(&self) -> Option<BlockId> {
        self.pages[..self.published].last().copied()
    }

    /// The part of `tokens` that comes after the published pages.
    fn unpublished<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        tokens.get(self.published * PAGE_TOKENS..).unwrap_or_default()
    }
}

/// Allocates the blocks of every cache group, and keeps the prefix cache.
pub(super) struct KvCacheManager {
    is_caching: bool,
    /// The full group. A cached page has high priority if it is full, and low if it is partial.
    pages: BlockPool,
    index: PrefixIndex,
    /// The cached pages that a sequence filled which has since failed.
    tainted: BTreeSet<BlockId>,
    /// The kind of each group, the full one included.
    kinds: Vec<CacheKind>,
    /// The managers of the groups from 1 on.
    managers: Vec<Box<dyn GroupManager>>,
}

/// The manager of a group. The full group has none, since [`KvCacheManager`] manages it.
fn manager(group: CacheGroup) -> Option<Box<dyn GroupManager>> {
    match group.kind {
        CacheKind::Full => None,
        CacheKind::Window { .. } | CacheKind::ExactTail => {
            Some(Box::new(SlidingWindowManager::new(group)))
        }
        CacheKind::Slot => Some(Box::new(SlotManager::new(group.blocks))),
    }
}

impl KvCacheManager {
    pub fn new(config: &SchedulerConfig) -> Self {
        let policy = EvictionPolicy {
            // A partial page saves little work, so only the latest few are worth new memory.
            evict_before_grow: 2 * config.parallel as usize,
            when_full: EvictionOrder::LeastRecentlyUsed,
        };
        let groups = config.cache.groups();
        Self {
            is_caching: config.prefix_cache,
            pages: BlockPool::new(config.cache.kv_pages(), policy),
            index: PrefixIndex::new(config.key_root),
            tainted: BTreeSet::new(),
            kinds: groups.iter().map(|group| group.kind).collect(),
            managers: groups.iter().copied().filter_map(manager).collect(),
        }
    }

    /// The pages of the full group that no sequence holds.
    pub fn available_pages(&self) -> usize {
        self.pages.available()
    }

    /// How many pages of the full group were ever allocated.
    pub fn touched_pages(&self) -> u32 {
        self.pages.touched()
    }

    /// How many full pages of `tokens` running sequences hold, so that sharing them takes nothing.
    pub fn held_prefix(&self, tokens: &[u32]) -> usize {
        let mut parent = None;
        let held = tokens.chunks(PAGE_TOKENS).take_while(|tokens| {
            parent = self.index.full_page(parent, tokens);
            parent.is_some_and(|page| self.pages.ref_count(page) > 0)
        });
        held.count()
    }

    /// Moves a sequence along `tokens` to the last cached page at which every group can resume.
    pub fn share_full_pages(&mut self, kv: &mut SequenceKv, tokens: &[u32]) {
        let mut chain = kv.pages[..kv.published].to_vec();
        while let Some(rest) = tokens.get(chain.len() * PAGE_TOKENS..)
            && let Some(page) = self.index.full_page(chain.last().copied(), rest)
        {
            chain.push(page);
        }
        let checkpoints = &mut kv.progress.checkpoints;
        checkpoints.prompt_end =
            tokens.len().saturating_sub(PROMPT_TAIL_TOKENS) / PAGE_TOKENS * PAGE_TOKENS;
        if chain.len() > kv.published {
            checkpoints.fork = chain.len() * PAGE_TOKENS;
        }

        let can_resume = |&count: &usize| {
            self.managers.iter().all(|manager| manager.can_resume(&chain[..count]))
        };
        let Some(count) = (kv.published + 1..=chain.len()).rfind(can_resume) else { return };
        for manager in &mut self.managers {
            manager.resume(kv.holder, &chain[..count]);
        }
        for own_partial in kv.pages.split_off(kv.published) {
            self.pages.release(own_partial);
        }
        for &page in &chain[kv.published..count] {
            self.pages.retain(page);
            kv.pages.push(page);
        }
        kv.published = count;
        kv.progress.len = count * PAGE_TOKENS;
        kv.progress.committed = count * PAGE_TOKENS;
    }

    /// Extends a sequence that ends at a page's edge by the cached tokens that continue it. It will
    /// write behind them, so it gets a copy of their page. A span must follow in the same step, or
    /// the page could be cached before it has been copied.
    pub fn copy_partial_page(&mut self, kv: &mut SequenceKv, tokens: &[u32]) -> Option<BlockCopy> {
        if kv.pages.len() > kv.published || !self.resumes_within_pages() {
            return None;
        }
        let found = self.index.longest_match(kv.last_published(), kv.unpublished(tokens))?;
        // This counts as a use of the source, so that it is the last page to be evicted.
        self.pages.cache(found.page, Priority::Low);
        let page = self.allocate_page()?;
        kv.pages.push(page);
        kv.advance(found.shared.min(PAGE_TOKENS - 1));
        // In a full pool the source itself may have been evicted for this, with its KV in place.
        (page != found.page).then_some(BlockCopy { group: 0, from: found.page.0, to: page.0 })
    }

    /// Adds pages for `rows` more tokens, and returns how many of the rows got one.
    pub fn grow(&mut self, kv: &mut SequenceKv, rows: usize) -> usize {
        while kv.pages_lacking(kv.len() + rows) > 0
            && let Some(page) = self.allocate_page()
        {
            kv.pages.push(page);
        }
        rows.min(kv.pages.len() * PAGE_TOKENS - kv.len())
    }

    /// The most rows that a sequence's next span may have.
    pub fn span_limit(&self, kv: &SequenceKv) -> usize {
        if !self.is_caching {
            return usize::MAX;
        }
        let limits = self.managers.iter().map(|manager| manager.span_limit(kv.progress));
        limits.min().unwrap_or(usize::MAX)
    }

    /// The tables of a span that runs from `start` to the sequence's end. This allocates what the
    /// span needs in the groups other than the full one, which never run out.
    pub fn block_tables(&mut self, kv: &SequenceKv, start: usize) -> Vec<BlockTable> {
        let pages = kv.pages.iter().map(|page| page.0).collect();
        let full = Table::Pages(PageTable { pages, ..PageTable::default() });
        let others =
            (self.managers.iter_mut()).map(|manager| manager.table(kv.holder, start, kv.progress));
        [BlockTable { table: Some(full) }].into_iter().chain(others).collect()
    }

    /// Offers a sequence's newly filled pages to others, and releases what has left its windows.
    pub fn publish_full_pages(&mut self, kv: &mut SequenceKv, tokens: &[u32]) {
        while self.is_caching && (kv.published + 1) * PAGE_TOKENS <= kv.progress.committed {
            let parent = kv.last_published();
            let tokens = &kv.unpublished(tokens)[..PAGE_TOKENS];
            let own = &mut kv.pages[kv.published];
            if let Some(twin) = self.index.full_page(parent, tokens) {
                self.pages.retain(twin);
                self.pages.release(std::mem::replace(own, twin));
            } else {
                self.cache_page(*own, Place { parent, tokens: tokens.to_vec() });
            }
            kv.published += 1;
        }
        for manager in &mut self.managers {
            manager.commit(kv.holder, &kv.pages[..kv.published], kv.progress);
        }
    }

    /// Takes all blocks from a sequence. What they hold stays cached until they are needed.
    pub fn release(&mut self, kv: &mut SequenceKv, tokens: &[u32]) {
        for manager in &mut self.managers {
            manager.release(kv.holder);
        }
        if self.is_caching
            && self.resumes_within_pages()
            && let Some(&partial) = kv.pages.get(kv.published)
        {
            let parent = kv.last_published();
            let tokens = kv.unpublished(&tokens[..kv.progress.committed]);
            let found = self.index.longest_match(parent, tokens);
            if found.map_or(0, |found| found.shared) < tokens.len() {
                self.cache_page(partial, Place { parent, tokens: tokens.to_vec() });
            }
        }
        for &page in kv.pages.iter().rev() {
            self.pages.release(page);
        }
        *kv = SequenceKv::new(kv.holder.0);
    }

    /// Drops from the cache what a failed sequence computed after its `cached_tokens`, once it has
    /// been released. A page that others hold or continue stays, and goes if they fail in turn.
    pub fn discard(&mut self, tokens: &[u32], cached_tokens: usize) {
        let chain = self.index.pages_within(tokens);
        self.tainted.extend(chain.iter().skip(cached_tokens / PAGE_TOKENS));
        for &page in chain.iter().rev() {
            let is_in_use = self.pages.ref_count(page) > 0 || self.index.has_children(page);
            if is_in_use || !self.tainted.contains(&page) {
                return;
            }
            self.evict(page);
        }
    }

    /// The content key of every block that is worth keeping: those that are cached, and those that
    /// the `running` sequences hold. Each comes with its tokens, and has no step in flight.
    pub fn content_keys<'a>(
        &self,
        running: impl Iterator<Item = (&'a SequenceKv, &'a [u32])>,
    ) -> BTreeMap<BlockRef, BlockKey> {
        let mut keys = BTreeMap::new();
        let at = |group: usize, block: BlockId| BlockRef { group: group as u32, block: block.0 };
        for page in self.index.pages() {
            keys.insert(at(0, page), self.index.key(Some(page)).block(CacheKind::Full, 0));
        }
        for (group, manager) in (1..).zip(&self.managers) {
            for (page, block) in manager.pool().attachments() {
                let key = self.index.key(Some(page)).block(self.kinds[group], 0);
                keys.insert(at(group, block), key);
            }
        }
        let mut logged_keys = BTreeMap::new();
        for (kv, tokens) in running {
            let mut prefix = self.index.key(None);
            let tile_keys: Vec<_> = (tokens[..kv.len()].chunks(PAGE_TOKENS))
                .map(|tile| {
                    prefix = prefix.extend(tile, &[]);
                    prefix
                })
                .collect();
            for (group, &kind) in self.kinds.iter().enumerate() {
                for held in self.held(kv, group).iter().filter(|held| held.prefix_len > 0) {
                    let prefix = tile_keys[(held.prefix_len - 1) / PAGE_TOKENS];
                    let keys = if held.lag > 0 { &mut logged_keys } else { &mut keys };
                    keys.insert(at(group, held.block), prefix.block(kind, held.lag));
                }
            }
        }
        // A slot with a log may also be a snapshot that other sequences hold without the log. Its key
        // must name the log, or else an import could fill it from a slot that has none.
        keys.extend(logged_keys);
        keys
    }

    /// A block for each reference that a sequence holds in one group.
    fn held(&self, kv: &SequenceKv, group: usize) -> Vec<HeldBlock> {
        if let Some(index) = group.checked_sub(1) {
            return self.managers[index].held(kv.holder, kv.len());
        }
        let tiles = kv.pages.iter().enumerate();
        tiles.map(|(tile, &page)| HeldBlock::page(page, tile, kv.len())).collect()
    }

    /// Whether a sequence can resume at any token. The other groups resume only at a page's edge.
    fn resumes_within_pages(&self) -> bool {
        self.managers.is_empty()
    }

    fn allocate_page(&mut self) -> Option<BlockId> {
        let Allocation { block, was_cached } = self.pages.allocate()?;
        if was_cached {
            self.forget(block);
        }
        Some(block)
    }

    fn cache_page(&mut self, page: BlockId, place: Place) {
        self.pages.cache(page, page_priority(&place.tokens));
        if let Some(superseded) = self.index.insert(place, page) {
            self.evict(superseded);
        }
    }

    fn evict(&mut self, idle_page: BlockId) {
        self.pages.uncache(idle_page);
        self.forget(idle_page);
    }

    /// Drops all that refers to a page which has left the cache.
    fn forget(&mut self, page: BlockId) {
        self.index.remove(page);
        self.tainted.remove(&page);
        for manager in &mut self.managers {
            manager.pool_mut().detach(page);
        }
    }

    /// Asserts that every block is held exactly as often as the `running` sequences say, and is
    /// otherwise idle or free.
    #[cfg(test)]
    pub fn assert_conserved(&self, running: &[&SequenceKv]) {
        let others = self.managers.iter().map(|manager| &manager.pool().blocks);
        for (group, pool) in [&self.pages].into_iter().chain(others).enumerate() {
            let held = running.iter().flat_map(|kv| self.held(kv, group));
            pool.assert_conserved(held.map(|held| held.block));
        }
    }
}

fn page_priority(tokens: &[u32]) -> Priority {
    if tokens.len() == PAGE_TOKENS { Priority::High } else { Priority::Low }
}
