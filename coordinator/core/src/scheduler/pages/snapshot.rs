//! An idle pool as a message, with which another node's scheduler goes on.

use covey_proto::peer::{CachedPage, PrefixCache};

use super::{PAGE, PageId, PagePool, PageState, SchedulerConfig};

/// A message that claims more written pages or units than this is not believed.
const MAX_WRITTEN: u32 = 1 << 20;

impl PagePool {
    /// What is cached. No sequence holds a page.
    pub fn snapshot(&self) -> PrefixCache {
        let cached = |&page: &PageId| {
            let (parent, tokens) = self.index.key(page)?;
            Some(CachedPage {
                id: page.0,
                parent: parent.map(|parent| parent.0),
                tokens: tokens.clone(),
            })
        };
        let [window_pages, tail_pages, slots] = self.state.snapshot(|page| page.0);
        let pages = self.idle.values().filter_map(cached).collect();
        PrefixCache { written: Some(self.touched()), pages, window_pages, tail_pages, slots }
    }

    /// The pool of which `cache` is a snapshot, or `None` if no pool of these sizes has one like it.
    pub fn restore(config: &SchedulerConfig, cache: &PrefixCache) -> Option<Self> {
        let written = cache.written.as_ref()?;
        let counts = [written.window_pages, written.tail_pages, written.slots];
        if written.pages > config.kv_pages.min(MAX_WRITTEN)
            || counts.iter().any(|&count| count > MAX_WRITTEN)
        {
            return None;
        }
        let mut pool = Self::new(config);
        pool.touched.resize_with(written.pages as usize, PageState::default);
        for cached in &cache.pages {
            let page = PageId(cached.id);
            let is_new = cached.id < written.pages && pool.index.tokens_in(page).is_none();
            if !is_new || !(1..=PAGE).contains(&cached.tokens.len()) {
                return None;
            }
            pool.index.insert(cached.parent.map(PageId), &cached.tokens, page);
            pool.enter_idle(page);
        }
        let is_cached = |page: &PageId| pool.index.tokens_in(*page).is_some();
        pool.spare = (0..written.pages).map(PageId).filter(|page| !is_cached(page)).collect();
        let units = [&cache.window_pages[..], &cache.tail_pages, &cache.slots];
        pool.state.restore(counts, units, |id| Some(PageId(id)).filter(is_cached))?;
        Some(pool)
    }
}
