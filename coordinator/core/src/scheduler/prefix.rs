//! Finds the page that continues a run of tokens.
//!
//! Cached pages form a tree: each is filed under the page before it and its own tokens. The tokens
//! themselves are compared, never a hash of them, so a hit is always exact.

use std::collections::BTreeMap;

use super::{PAGE, pages::PageId};

/// The page before, which a sequence's first page lacks, and this page's tokens.
type Key = (Option<PageId>, Vec<u32>);

#[derive(Default)]
pub(super) struct PrefixIndex {
    pages: BTreeMap<Key, PageId>,
    keys: BTreeMap<PageId, Key>,
}

/// A cached page that begins as some tokens do.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub page: PageId,
    /// How many tokens they have in common.
    pub shared: usize,
}

impl PrefixIndex {
    /// The page after `parent` that shares the most with the start of `tokens`.
    pub fn longest_match(&self, parent: Option<PageId>, tokens: &[u32]) -> Option<Match> {
        let key = (parent, tokens[..tokens.len().min(PAGE)].to_vec());
        // In sorted order, the longest common prefix is with a neighbour.
        let neighbours = [self.pages.range(..&key).next_back(), self.pages.range(&key..).next()];
        (neighbours.into_iter().flatten())
            .filter(|((other_parent, _), _)| *other_parent == parent)
            .map(|((_, cached), &page)| {
                let shared = cached.iter().zip(tokens).take_while(|(a, b)| a == b).count();
                Match { page, shared }
            })
            .filter(|found| found.shared > 0)
            .max_by_key(|found| found.shared)
    }

    /// The page after `parent` that holds the first whole page of `tokens`.
    pub fn full_page(&self, parent: Option<PageId>, tokens: &[u32]) -> Option<PageId> {
        self.pages.get(&(parent, tokens.get(..PAGE)?.to_vec())).copied()
    }

    /// Files a page that no cached page covers. Returns the partial page that it supersedes.
    pub fn insert(
        &mut self,
        parent: Option<PageId>,
        tokens: &[u32],
        page: PageId,
    ) -> Option<PageId> {
        let key = (parent, tokens.to_vec());
        let superseded = (self.pages.range(..&key).next_back())
            .filter(|((other, cached), _)| *other == parent && tokens.starts_with(cached))
            .map(|(_, &shorter)| shorter);
        self.keys.insert(page, key.clone());
        self.pages.insert(key, page);
        superseded
    }

    /// Forgets a page, which must have none after it.
    pub fn remove(&mut self, page: PageId) {
        if let Some(key) = self.keys.remove(&page) {
            self.pages.remove(&key);
        }
    }

    /// The cached pages that hold nothing but the start of `tokens`, in order.
    pub fn pages_within(&self, tokens: &[u32]) -> Vec<PageId> {
        let mut chain = Vec::new();
        for page_tokens in tokens.chunks(PAGE) {
            let found = self.longest_match(chain.last().copied(), page_tokens);
            let Some(found) =
                found.filter(|found| self.tokens_in(found.page) == Some(found.shared))
            else {
                break;
            };
            chain.push(found.page);
        }
        chain
    }

    /// Whether any cached page continues this one.
    pub fn has_children(&self, page: PageId) -> bool {
        let first = self.pages.range((Some(page), Vec::new())..).next();
        first.is_some_and(|((parent, _), _)| *parent == Some(page))
    }

    /// The page before a cached one, and the cached one's tokens.
    pub fn key(&self, page: PageId) -> Option<&Key> {
        self.keys.get(&page)
    }

    /// How many tokens a cached page holds.
    pub fn tokens_in(&self, page: PageId) -> Option<usize> {
        self.keys.get(&page).map(|(_, tokens)| tokens.len())
    }
}
