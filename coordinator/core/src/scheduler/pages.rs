//! Who holds each KV page, and which page is used next.
//!
//! A page is in one of four states: untouched, held by sequences, idle (cached, with no holder) or
//! spare (used before, and now worth nothing). Only full pages are shared, and those are never
//! written again.
//!
//! Whoever holds a cached page holds all the pages before it, and lets go of them last to first. So
//! the page that has been idle longest has none after it, and can be evicted alone.

mod snapshot;

use std::collections::{BTreeMap, BTreeSet};

use covey_proto::peer::{KvMigration, PageCopy, Span};

use super::{
    PAGE, SchedulerConfig,
    prefix::PrefixIndex,
    state::{Held, StateStore},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PageId(u32);

/// One sequence's pages.
#[derive(Default)]
pub(super) struct PageTable {
    pages: Vec<PageId>,
    /// The tokens whose KV the pages will hold once the steps issued so far have run.
    len: usize,
    /// How many of those will never be undone. Only they are shared.
    settled: usize,
    /// How many of the pages, from the first, are in the cache.
    published: usize,
    state: Held,
}

impl PageTable {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn advance(&mut self, rows: usize, settled: usize) {
        self.len += rows;
        self.settle(settled);
    }

    pub fn settle(&mut self, rows: usize) {
        self.settled = self.settled.max(rows.min(self.len));
    }

    /// Undoes the rows from `len` on. Their pages stay, to be written again.
    pub fn rewind(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub fn page_ids(&self) -> Vec<u32> {
        self.pages.iter().map(|page| page.0).collect()
    }

    /// How many more pages it takes to hold `len` tokens.
    pub fn pages_lacking(&self, len: usize) -> usize {
        len.div_ceil(PAGE).saturating_sub(self.pages.len())
    }

    fn last_published(&self) -> Option<PageId> {
        self.pages[..self.published].last().copied()
    }

    /// The part of `tokens` that comes after the published pages.
    fn unpublished<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        tokens.get(self.published * PAGE..).unwrap_or_default()
    }
}

#[derive(Default)]
struct PageState {
    holders: u32,
    /// Its key in the idle queue.
    idle_since: Option<u64>,
    /// The sequence that filled it has failed.
    is_tainted: bool,
}

pub(super) struct PagePool {
    total: usize,
    caching: bool,
    /// How many idle partial pages are worth touching new memory for.
    partial_allowance: usize,
    /// The pages touched so far, by id.
    touched: Vec<PageState>,
    spare: Vec<PageId>,
    /// Least recently used first.
    idle: BTreeMap<u64, PageId>,
    /// The keys of those idle pages that are partial.
    idle_partial: BTreeSet<u64>,
    uses: u64,
    index: PrefixIndex,
    state: StateStore,
}

impl PagePool {
    pub fn new(config: &SchedulerConfig) -> Self {
        Self {
            total: config.kv_pages as usize,
            caching: config.prefix_cache,
            partial_allowance: 2 * config.parallel as usize,
            touched: Vec::new(),
            spare: Vec::new(),
            idle: BTreeMap::new(),
            idle_partial: BTreeSet::new(),
            uses: 0,
            index: PrefixIndex::default(),
            state: StateStore::new(config.state),
        }
    }

    /// How many units of each pool were ever written.
    pub fn touched(&self) -> KvMigration {
        let [window_pages, tail_pages, slots] = self.state.touched();
        KvMigration {
            pages: self.touched.len() as u32,
            window_pages,
            tail_pages,
            slots,
            ..KvMigration::default()
        }
    }

    /// The pages that no sequence holds.
    pub fn available(&self) -> usize {
        self.total - self.touched.len() + self.spare.len() + self.idle.len()
    }

    /// How many full pages of `tokens` running sequences hold, so that sharing them takes nothing.
    pub fn held_prefix(&self, tokens: &[u32]) -> usize {
        let mut parent = None;
        let held = tokens.chunks(PAGE).take_while(|tokens| {
            parent = self.index.full_page(parent, tokens);
            parent.is_some_and(|page| self.touched[page.0 as usize].holders > 0)
        });
        held.count()
    }

    /// Adds pages for `rows` more tokens, and returns how many of the rows got one.
    pub fn grow(&mut self, table: &mut PageTable, rows: usize) -> usize {
        while table.pages_lacking(table.len + rows) > 0
            && let Some(page) = self.allocate()
        {
            table.pages.push(page);
        }
        rows.min(table.pages.len() * PAGE - table.len)
    }

    /// Extends a table by the cached full pages that continue it along `tokens`.
    pub fn share_full_pages(&mut self, table: &mut PageTable, tokens: &[u32]) {
        let mut chain = table.pages[..table.published].to_vec();
        let next = |chain: &[PageId]| {
            self.index.full_page(chain.last().copied(), tokens.get(chain.len() * PAGE..)?)
        };
        while let Some(page) = next(&chain) {
            chain.push(page);
        }
        let count = self.state.resume(&mut table.state, table.published, &chain, tokens.len());
        if count > table.published {
            for own_partial in table.pages.split_off(table.published) {
                self.let_go(own_partial);
            }
            chain[table.published..count].iter().for_each(|&page| self.hold(page));
            table.pages.extend(&chain[table.published..count]);
            table.published = count;
            table.len = count * PAGE;
            table.settled = count * PAGE;
        }
    }

    /// The most rows that the table's next span may have.
    pub fn span_limit(&self, table: &PageTable) -> usize {
        if self.caching { self.state.span_limit(&table.state, table.len) } else { usize::MAX }
    }

    /// Gives the table's latest span what it needs beside pages.
    pub fn equip(&mut self, table: &mut PageTable, span: &mut Span) {
        self.state.equip(&mut table.state, span, table.settled);
    }

    /// Extends a table that ends at a page's edge by the cached tokens that continue it. The
    /// sequence will write behind them, so it gets a copy of their page.
    pub fn copy_partial_page(&mut self, table: &mut PageTable, tokens: &[u32]) -> Option<PageCopy> {
        if table.pages.len() > table.published || !self.state.is_empty() {
            return None;
        }
        let found = self.index.longest_match(table.last_published(), table.unpublished(tokens))?;
        if self.leave_idle(found.page) {
            self.enter_idle(found.page);
        }
        let page = self.allocate()?;
        table.pages.push(page);
        // A span must follow in the same step, or the page could be cached before it is copied.
        table.len += found.shared.min(PAGE - 1);
        // In a full pool the source itself may have been evicted for this, with its KV in place.
        (page != found.page).then_some(PageCopy { from: found.page.0, to: page.0 })
    }

    /// Offers a table's newly filled pages to other sequences.
    pub fn publish_full_pages(&mut self, table: &mut PageTable, tokens: &[u32]) {
        while self.caching && (table.published + 1) * PAGE <= table.settled {
            let parent = table.last_published();
            let tokens = &table.unpublished(tokens)[..PAGE];
            let own = &mut table.pages[table.published];
            if let Some(twin) = self.index.full_page(parent, tokens) {
                self.hold(twin);
                self.let_go(std::mem::replace(own, twin));
            } else {
                self.cache(parent, tokens, *own);
            }
            table.published += 1;
        }
        self.state.settle(&mut table.state, &table.pages[..table.published], table.settled);
    }

    /// Empties a table. What it held stays in the cache until the pages are needed.
    pub fn release(&mut self, table: &mut PageTable, tokens: &[u32]) {
        self.state.release(&table.state);
        if self.caching
            && self.state.is_empty()
            && let Some(&partial) = table.pages.get(table.published)
        {
            let parent = table.last_published();
            let tokens = table.unpublished(&tokens[..table.settled]);
            let found = self.index.longest_match(parent, tokens);
            if !tokens.is_empty() && found.is_none_or(|found| found.shared < tokens.len()) {
                self.cache(parent, tokens, partial);
            }
        }
        for page in std::mem::take(table).pages.into_iter().rev() {
            self.let_go(page);
        }
    }

    /// Drops from the cache what a failed sequence computed after its `cached_tokens`, once its table
    /// is released. A page that others hold or continue stays, and goes if they fail in turn.
    pub fn discard(&mut self, tokens: &[u32], cached_tokens: usize) {
        let chain = self.index.pages_within(tokens);
        for page in chain.iter().skip(cached_tokens / PAGE) {
            self.touched[page.0 as usize].is_tainted = true;
        }
        for &page in chain.iter().rev() {
            let state = &self.touched[page.0 as usize];
            if !state.is_tainted || state.holders > 0 || self.index.has_children(page) {
                return;
            }
            self.evict(page);
        }
    }

    /// A page takes memory only once touched, so spare pages go first. So do old partial pages,
    /// which save little work: a run of short requests then leaves memory flat. A full page is
    /// evicted only when the pool has nothing else.
    fn allocate(&mut self) -> Option<PageId> {
        if self.spare.is_empty() {
            if self.idle_partial.len() > self.partial_allowance {
                self.evict(self.idle[self.idle_partial.first()?]);
            } else if self.touched.len() < self.total {
                self.spare.push(PageId(self.touched.len() as u32));
                self.touched.push(PageState::default());
            } else {
                self.evict(*self.idle.values().next()?);
            }
        }
        let page = self.spare.pop()?;
        self.hold(page);
        Some(page)
    }

    fn cache(&mut self, parent: Option<PageId>, tokens: &[u32], page: PageId) {
        if let Some(superseded) = self.index.insert(parent, tokens, page) {
            self.evict(superseded);
        }
    }

    fn evict(&mut self, idle_page: PageId) {
        self.leave_idle(idle_page);
        self.touched[idle_page.0 as usize].is_tainted = false;
        self.index.remove(idle_page);
        self.state.forget(idle_page);
        self.spare.push(idle_page);
    }

    fn hold(&mut self, page: PageId) {
        self.leave_idle(page);
        self.touched[page.0 as usize].holders += 1;
    }

    fn let_go(&mut self, page: PageId) {
        let holders = &mut self.touched[page.0 as usize].holders;
        *holders -= 1;
        match (*holders, self.index.tokens_in(page)) {
            (0, Some(_)) => self.enter_idle(page),
            (0, None) => self.spare.push(page),
            _ => {}
        }
    }

    fn enter_idle(&mut self, page: PageId) {
        self.uses += 1;
        self.touched[page.0 as usize].idle_since = Some(self.uses);
        self.idle.insert(self.uses, page);
        if self.index.tokens_in(page) != Some(PAGE) {
            self.idle_partial.insert(self.uses);
        }
    }

    /// Returns whether the page was idle.
    fn leave_idle(&mut self, page: PageId) -> bool {
        let Some(since) = self.touched[page.0 as usize].idle_since.take() else { return false };
        self.idle.remove(&since);
        self.idle_partial.remove(&since);
        true
    }

    /// Asserts that each touched page is held exactly as often as `tables` say, or else is idle or
    /// spare.
    #[cfg(test)]
    pub fn assert_conserved<'a>(&self, tables: impl Iterator<Item = &'a PageTable>) {
        let mut holders = vec![0; self.touched.len()];
        let tables: Vec<_> = tables.collect();
        self.state.assert_conserved(&tables.iter().map(|table| &table.state).collect::<Vec<_>>());
        tables.iter().flat_map(|table| &table.pages).for_each(|page| holders[page.0 as usize] += 1);
        assert_eq!(holders, self.touched.iter().map(|page| page.holders).collect::<Vec<_>>());
        let mut free: Vec<_> = self.spare.iter().chain(self.idle.values()).map(|p| p.0).collect();
        free.sort_unstable();
        let unheld = (0..).zip(&holders).filter(|(_, holders)| **holders == 0);
        assert_eq!(free, unheld.map(|(page, _)| page).collect::<Vec<u32>>());
        assert!(self.touched.len() <= self.total);
    }
}
