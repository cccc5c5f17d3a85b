//! An idle scheduler's prefix cache as a message, with which another node's scheduler goes on.

use covey_cache::PAGE_TOKENS;
use covey_proto::peer::{CachedPage, PrefixCache};

use super::{KvCacheManager, block_pool::BlockId, page_priority, prefix::Place};

/// A message that claims more touched blocks in a group than this is not believed.
const MAX_TOUCHED_BLOCKS: u32 = 1 << 20;

impl KvCacheManager {
    /// What is cached, while no sequence holds a block. The caller fills in the epoch.
    pub fn snapshot(&self) -> PrefixCache {
        let cached = |page: BlockId| {
            let Place { parent, tokens } = self.index.place(page)?.clone();
            Some(CachedPage { id: page.0, parent: parent.map(|parent| parent.0), tokens })
        };
        PrefixCache {
            epoch: None,
            touched_pages: self.pages.touched(),
            pages: self.pages.idle().into_iter().filter_map(cached).collect(),
            groups: self.managers.iter().map(|manager| manager.pool().snapshot()).collect(),
        }
    }

    /// Gives a new manager the state of a snapshot, or returns `None` if no manager with these groups
    /// could have made it. A snapshot that lists no group has nothing in any.
    pub fn restore(mut self, snapshot: &PrefixCache) -> Option<Self> {
        let touched = snapshot.groups.iter().map(|group| group.touched);
        if touched.chain([snapshot.touched_pages]).any(|count| count > MAX_TOUCHED_BLOCKS) {
            return None;
        }
        let idle =
            snapshot.pages.iter().map(|page| (BlockId(page.id), page_priority(&page.tokens)));
        self.pages.restore(snapshot.touched_pages, idle)?;
        // A page becomes idle after those that continue it, so this order has parents first.
        for page in snapshot.pages.iter().rev() {
            let parent = page.parent.map(BlockId);
            let is_sound = (1..=PAGE_TOKENS).contains(&page.tokens.len())
                && parent.is_none_or(|parent| self.index.tokens_in(parent) == PAGE_TOKENS)
                && !self.index.has(parent, &page.tokens);
            if !is_sound {
                return None;
            }
            self.index.insert(Place { parent, tokens: page.tokens.clone() }, BlockId(page.id));
        }
        for (manager, group) in self.managers.iter_mut().zip(&snapshot.groups) {
            manager.pool_mut().restore(group, |page| self.index.tokens_in(page) == PAGE_TOKENS)?;
        }
        Some(self)
    }
}
