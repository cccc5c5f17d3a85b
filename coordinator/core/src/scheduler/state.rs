//! What windowed and recurrent layers need beside a sequence's pages.
//!
//! A sequence holds only the window pages that it still sees, and one slot. Both are attached to its
//! cached pages as those fill, so a later sequence can resume at any page's edge that still has a
//! whole window before it and a snapshot of the slot. A snapshot costs no step of its own: the slot
//! just stops being written, and the next span goes on into another.

use std::collections::VecDeque;

use covey_proto::peer::{Span, StatePools};

use super::{
    PAGE,
    annex::{Annex, UnitId},
    pages::PageId,
};

/// A chat's next turn often lacks the last few tokens of this one's prompt, such as `<think>`.
const PROMPT_TAIL_TOKENS: usize = 8;

/// How many more windows than `parallel` there is room for.
const CACHED_WINDOWS: u32 = 4;

/// The pools for a model with this longest window (or 0), beside `kv_pages`. In one step every
/// sequence may leave a slot for another, and may have a page more at each end of its window.
pub fn state_pools(parallel: u32, kv_pages: u32, window: u32, is_recurrent: bool) -> StatePools {
    let each = window.div_ceil(PAGE as u32) + 2;
    let pages = parallel.saturating_add(CACHED_WINDOWS).saturating_mul(each);
    let (window, window_pages) =
        if window > 0 && pages < kv_pages { (window, pages) } else { (0, 0) };
    let slots = if is_recurrent { parallel.saturating_add(1).saturating_mul(2) } else { 0 };
    StatePools { window_pages, window, slots }
}

/// One sequence's.
#[derive(Default)]
pub(super) struct Held {
    /// For its pages from `first_page` on.
    window: VecDeque<UnitId>,
    first_page: usize,
    slot: Option<UnitId>,
    /// The snapshot that the step being built reads.
    left_slot: Option<UnitId>,
    /// The lengths that others are likely to resume at: where its answer starts, and where it
    /// parted from the cache.
    wanted: [usize; 2],
}

pub(super) struct StateStore {
    window: usize,
    window_pages: Option<Annex>,
    slots: Option<Annex>,
}

impl StateStore {
    /// How many window pages, and how many slots, were ever written.
    pub fn touched(&self) -> [u32; 2] {
        [&self.window_pages, &self.slots].map(|annex| annex.as_ref().map_or(0, Annex::touched))
    }

    pub fn new(StatePools { window_pages, window, slots }: StatePools) -> Self {
        Self {
            window: window as usize,
            window_pages: Annex::new(window_pages),
            slots: Annex::new(slots),
        }
    }

    /// Whether pages are all that a sequence has, so that it can resume at any token.
    pub fn is_empty(&self) -> bool {
        self.window_pages.is_none() && self.slots.is_none()
    }

    /// The first page that the token after `len` others sees.
    fn first_seen(&self, len: usize) -> usize {
        (len + 1).saturating_sub(self.window.max(1)) / PAGE
    }

    /// Moves a sequence with `own` full pages as far along `chain` as the cache allows, and returns
    /// its new number of pages. `chain` is all cached pages of its `tokens`.
    pub fn resume(
        &mut self,
        held: &mut Held,
        own: usize,
        chain: &[PageId],
        tokens: usize,
    ) -> usize {
        held.wanted[0] = tokens.saturating_sub(PROMPT_TAIL_TOKENS) / PAGE * PAGE;
        if chain.len() > own {
            held.wanted[1] = chain.len() * PAGE;
        }
        let all_in = |annex: &Option<Annex>, pages: &[PageId]| match annex {
            Some(annex) => pages.iter().map(|&page| annex.of(page)).collect(),
            None => Some(VecDeque::new()),
        };
        let found = (own + 1..=chain.len()).rev().find_map(|count| {
            let first_page = self.first_seen(count * PAGE);
            let slot = all_in(&self.slots, &chain[count - 1..count])?.pop_front();
            let window = all_in(&self.window_pages, &chain[first_page..count])?;
            Some((count, Held { window, first_page, slot, left_slot: None, wanted: held.wanted }))
        });
        let Some((count, resumed)) = found else { return own };
        self.each(&resumed, Annex::hold);
        self.each(&std::mem::replace(held, resumed), Annex::let_go);
        count
    }

    /// The most rows after `len` in one span. It ends where a snapshot is wanted.
    pub fn span_limit(&self, held: &Held, len: usize) -> usize {
        let ahead = held.wanted.iter().filter(|&&at| self.slots.is_some() && at > len);
        ahead.min().map_or(usize::MAX, |at| at - len)
    }

    /// Gives a span its window pages and slots.
    pub fn equip(&mut self, held: &mut Held, span: &mut Span) {
        if let Some(annex) = &mut self.window_pages {
            while held.first_page + held.window.len() < span.pages.len() {
                held.window.push_back(annex.allocate());
            }
            span.window_pages = held.window.iter().map(|page| page.0).collect();
        }
        if let Some(annex) = &mut self.slots {
            held.left_slot = held.slot.take_if(|slot| annex.is_attached(*slot));
            span.to_slot = held.slot.get_or_insert_with(|| annex.allocate()).0;
            span.from_slot = held.left_slot.map_or(span.to_slot, |slot| slot.0);
        }
    }

    /// Once a step is complete: attaches what goes with a sequence's `cached` pages, and lets go of
    /// what is behind its `len` tokens.
    pub fn settle(&mut self, held: &mut Held, cached: &[PageId], len: usize) {
        let wanted = held.wanted.map(|at| self.first_seen(at)..at / PAGE);
        let first_seen = self.first_seen(len);
        if let Some(annex) = &mut self.window_pages {
            for (index, (&id, &page)) in
                (held.first_page..).zip(held.window.iter().zip(cached.iter().skip(held.first_page)))
            {
                annex.attach(id, page, wanted.iter().any(|pages| pages.contains(&index)));
            }
            held.window.drain(..first_seen - held.first_page).for_each(|id| annex.let_go(id));
            held.first_page = first_seen;
        }
        if let Some(annex) = &mut self.slots {
            held.left_slot.take().into_iter().for_each(|slot| annex.let_go(slot));
            if let Some((slot, &page)) =
                held.slot.zip(cached.last()).filter(|_| len == cached.len() * PAGE)
            {
                annex.attach(slot, page, held.wanted.contains(&len));
            }
        }
    }

    pub fn release(&mut self, held: &Held) {
        self.each(held, Annex::let_go);
    }

    /// Drops what is attached to a page that has left the cache.
    pub fn forget(&mut self, page: PageId) {
        self.window_pages.iter_mut().chain(&mut self.slots).for_each(|annex| annex.detach(page));
    }

    fn each(&mut self, held: &Held, act: fn(&mut Annex, UnitId)) {
        if let Some(annex) = &mut self.window_pages {
            held.window.iter().for_each(|&id| act(annex, id));
        }
        if let Some((annex, slot)) = self.slots.as_mut().zip(held.slot) {
            act(annex, slot);
        }
    }

    #[cfg(test)]
    pub fn assert_conserved(&self, all: &[&Held]) {
        if let Some(annex) = &self.window_pages {
            annex.assert_conserved(all.iter().flat_map(|held| held.window.iter().copied()));
        }
        if let Some(annex) = &self.slots {
            annex.assert_conserved(all.iter().filter_map(|held| held.slot));
        }
    }
}
