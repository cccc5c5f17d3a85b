//! Finds the cached page that continues a run of tokens.
//!
//! Cached pages form a tree: each is filed under the page before it and its own tokens. A lookup
//! compares the tokens themselves, never a hash of them, so a hit is always exact. Each page also
//! has a content key, which names it outside this scheduler.

use std::collections::BTreeMap;

use covey_cache::{PAGE_TOKENS, PrefixKey};

use super::block_pool::BlockId;

/// Where a page is filed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The page before it. A sequence's first page has none.
    pub parent: Option<BlockId>,
    /// The page's own tokens. A partial page has fewer than [`PAGE_TOKENS`].
    pub tokens: Vec<u32>,
}

struct Entry {
    place: Place,
    key: PrefixKey,
}

/// The tree of cached pages.
pub struct PrefixIndex {
    root: PrefixKey,
    pages: BTreeMap<Place, BlockId>,
    entries: BTreeMap<BlockId, Entry>,
}

/// A cached page that begins as some tokens do.
#[derive(Clone, Copy)]
pub struct Match {
    pub page: BlockId,
    /// How many tokens the two have in common.
    pub shared: usize,
}

impl PrefixIndex {
    /// An empty index, whose content keys start from `root`.
    pub fn new(root: PrefixKey) -> Self {
        Self { root, pages: BTreeMap::new(), entries: BTreeMap::new() }
    }

    /// The page after `parent` that shares the most with the start of `tokens`.
    pub fn longest_match(&self, parent: Option<BlockId>, tokens: &[u32]) -> Option<Match> {
        let place = Place { parent, tokens: tokens[..tokens.len().min(PAGE_TOKENS)].to_vec() };
        // In sorted order, the longest common prefix is with a neighbour.
        let before = self.pages.range(..&place).next_back();
        let after = self.pages.range(&place..).next();
        (before.into_iter().chain(after))
            .filter(|(cached, _)| cached.parent == parent)
            .map(|(cached, &page)| {
                let shared = cached.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count();
                Match { page, shared }
            })
            .filter(|found| found.shared > 0)
            .max_by_key(|found| found.shared)
    }

    /// The page after `parent` that holds the first whole page of `tokens`.
    pub fn full_page(&self, parent: Option<BlockId>, tokens: &[u32]) -> Option<BlockId> {
        self.pages.get(&Place { parent, tokens: tokens.get(..PAGE_TOKENS)?.to_vec() }).copied()
    }

    /// Files a page whose parent is cached, and whose tokens no cached page covers. Returns the
    /// partial page that it supersedes, which the caller must remove.
    pub fn insert(&mut self, place: Place, page: BlockId) -> Option<BlockId> {
        let superseded = (self.pages.range(..&place).next_back())
            .filter(|(other, _)| {
                other.parent == place.parent && place.tokens.starts_with(&other.tokens)
            })
            .map(|(_, &shorter)| shorter);
        let key = self.key(place.parent).extend(&place.tokens, &[]);
        self.entries.insert(page, Entry { place: place.clone(), key });
        self.pages.insert(place, page);
        superseded
    }

    /// Forgets a page, which must have none after it.
    pub fn remove(&mut self, page: BlockId) {
        if let Some(entry) = self.entries.remove(&page) {
            self.pages.remove(&entry.place);
        }
    }

    /// The cached pages that hold nothing but the start of `tokens`, in order.
    pub fn pages_within(&self, tokens: &[u32]) -> Vec<BlockId> {
        let mut chain = Vec::new();
        for page_tokens in tokens.chunks(PAGE_TOKENS) {
            match self.longest_match(chain.last().copied(), page_tokens) {
                Some(found) if self.tokens_in(found.page) == found.shared => chain.push(found.page),
                _ => break,
            }
        }
        chain
    }

    /// Whether any cached page continues this one.
    pub fn has_children(&self, page: BlockId) -> bool {
        let first = self.pages.range(Place { parent: Some(page), tokens: Vec::new() }..).next();
        first.is_some_and(|(place, _)| place.parent == Some(page))
    }

    /// Whether a page is filed with exactly these tokens after `parent`.
    pub fn has(&self, parent: Option<BlockId>, tokens: &[u32]) -> bool {
        self.pages.contains_key(&Place { parent, tokens: tokens.to_vec() })
    }

    /// Every cached page.
    pub fn pages(&self) -> impl Iterator<Item = BlockId> {
        self.entries.keys().copied()
    }

    /// Where a page is filed, if it is cached.
    pub fn place(&self, page: BlockId) -> Option<&Place> {
        self.entries.get(&page).map(|entry| &entry.place)
    }

    /// How many tokens a page is filed with. That is 0 unless it is cached.
    pub fn tokens_in(&self, page: BlockId) -> usize {
        self.place(page).map_or(0, |place| place.tokens.len())
    }

    /// The key of the prefix that ends with a cached page, or of the empty prefix.
    pub fn key(&self, page: Option<BlockId>) -> PrefixKey {
        page.map_or(self.root, |page| self.entries[&page].key)
    }
}
