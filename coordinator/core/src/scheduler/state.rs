//! What windowed, packed and recurrent layers need beside a sequence's pages.
//!
//! A sequence holds only the window pages and exact pages that it still sees, and one slot. They are
//! attached to its cached pages as those fill, so a later sequence can resume at any page's edge that
//! still has all of them. A snapshot costs no step of its own: the slot just stops being written, and
//! the next span goes on into another.

use covey_proto::peer::{CachedUnit, Span, StatePools};

use super::{
    PAGE,
    annex::{Annex, UnitId},
    drafting::RECURRENT_REACH,
    pages::PageId,
    trail::{Trail, Trails},
};

/// A chat's next turn often lacks the last few tokens of this one's prompt, such as `<think>`.
const PROMPT_TAIL_TOKENS: usize = 8;

/// How many more windows than `parallel` there is room for.
const CACHED_WINDOWS: u32 = 4;

/// The pools for a model with this longest window (or 0), beside `kv_pages`. In one step every
/// sequence may leave a slot for another, and may have a page more at each end of its window.
pub fn state_pools(
    parallel: u32,
    kv_pages: u32,
    window: u32,
    is_recurrent: bool,
    is_packed: bool,
) -> StatePools {
    let each = window.div_ceil(PAGE as u32) + 2;
    let pages = parallel.saturating_add(CACHED_WINDOWS).saturating_mul(each);
    let (window, window_pages) =
        if window > 0 && pages < kv_pages { (window, pages) } else { (0, 0) };
    let slots = if is_recurrent { parallel.saturating_add(1).saturating_mul(2) } else { 0 };
    // The first tile and three more each, and those of the longest step.
    let tail_pages = if is_packed { parallel.saturating_add(1).saturating_mul(4) } else { 0 };
    StatePools { window_pages, window, slots, tail_pages }
}

/// One sequence's.
#[derive(Default)]
pub(super) struct Held {
    /// Its window, and its exact tail.
    trails: [Trail; 2],
    slot: Option<UnitId>,
    /// The tokens that the slot's state has taken in.
    taken_in: usize,
    /// The snapshot that the step being built reads.
    left_slot: Option<UnitId>,
    /// The lengths that others are likely to resume at: where its answer starts, and where it
    /// parted from the cache.
    wanted: [usize; 2],
}

pub(super) struct StateStore {
    trails: [Option<Trails>; 2],
    slots: Option<Annex>,
}

impl StateStore {
    /// How many window pages, tail pages and slots were ever written.
    pub fn touched(&self) -> [u32; 3] {
        let [windows, tails] = self.trails.each_ref().map(|it| it.as_ref().map(|it| &it.annex));
        [windows, tails, self.slots.as_ref()].map(|annex| annex.map_or(0, Annex::touched))
    }

    pub fn new(StatePools { window_pages, window, slots, tail_pages }: StatePools) -> Self {
        let trails = [Trails::windows(window_pages, window), Trails::tails(tail_pages)];
        Self { trails, slots: Annex::new(slots, false) }
    }

    /// The idle window pages, tail pages and slots. `id` numbers the pages that they go with.
    pub fn snapshot(&self, id: fn(PageId) -> u32) -> [Vec<CachedUnit>; 3] {
        let [windows, tails] = self.trails.each_ref().map(|trails| Some(&trails.as_ref()?.annex));
        [windows, tails, self.slots.as_ref()]
            .map(|annex| annex.map(|annex| annex.snapshot(id)).unwrap_or_default())
    }

    /// Fills a new store from what [`touched`](Self::touched) and [`snapshot`](Self::snapshot) gave,
    /// unless that does not fit it. `page` finds a cached page by its number.
    pub fn restore(
        &mut self,
        touched: [u32; 3],
        units: [&[CachedUnit]; 3],
        page: impl Fn(u32) -> Option<PageId>,
    ) -> Option<()> {
        let [windows, tails] =
            self.trails.each_mut().map(|trails| Some(&mut trails.as_mut()?.annex));
        for (pool, annex) in [windows, tails, self.slots.as_mut()].into_iter().enumerate() {
            if let Some(annex) = annex {
                annex.restore(touched[pool], units[pool], &page)?;
            }
        }
        Some(())
    }

    /// Whether pages are all that a sequence has, so that it can resume at any token.
    pub fn is_empty(&self) -> bool {
        self.trails.iter().all(Option::is_none) && self.slots.is_none()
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
        let found = (own + 1..=chain.len()).rev().find_map(|count| {
            let after = |it: &Option<Trails>| {
                it.as_ref().map_or(Some(Trail::default()), |it| it.after(&chain[..count]))
            };
            let trails = [after(&self.trails[0])?, after(&self.trails[1])?];
            let slot =
                self.slots.as_ref().map_or(Some(None), |it| it.of(chain[count - 1]).map(Some))?;
            Some((
                count,
                Held { trails, slot, taken_in: count * PAGE, left_slot: None, wanted: held.wanted },
            ))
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

    /// Gives a span its window pages, tail and slots. The sequence's first `settled` rows will never
    /// be undone.
    pub fn equip(&mut self, held: &mut Held, span: &mut Span, settled: usize) {
        let start = span.position as usize;
        let end = span.position as usize + span.tokens.len();
        let lists = [&mut span.window_pages, &mut span.tail_pages];
        for ((trails, trail), list) in self.trails.iter_mut().zip(&mut held.trails).zip(lists) {
            *list = trails.as_mut().map(|it| it.extend(trail, end)).unwrap_or_default();
        }
        span.first_tail_page = held.trails[1].anchor.map_or(0, |unit| unit.0);
        if let Some(annex) = &mut self.slots {
            held.left_slot = held.slot.take_if(|slot| annex.is_attached(*slot));
            span.to_slot = held.slot.get_or_insert_with(|| annex.allocate()).0;
            span.from_slot = held.left_slot.map_or(span.to_slot, |slot| slot.0);
            span.replayed = (start - held.taken_in) as u32;
            // A state that lags anyway stops at a page's edge, where it can be a snapshot.
            let edge = (held.taken_in / PAGE + 1) * PAGE;
            let can_stop = settled < end && edge < settled && end - edge <= RECURRENT_REACH;
            held.taken_in = if can_stop { edge } else { settled };
            span.undoable = (end - held.taken_in) as u32;
        }
    }

    /// Once a step is complete: attaches what goes with a sequence's `cached` pages, and lets go of
    /// what is behind its `settled` rows.
    pub fn settle(&mut self, held: &mut Held, cached: &[PageId], settled: usize) {
        for (trails, trail) in self.trails.iter_mut().zip(&mut held.trails) {
            trails.iter_mut().for_each(|it| it.settle(trail, cached, settled, held.wanted));
        }
        if let Some(annex) = &mut self.slots {
            held.left_slot.take().into_iter().for_each(|slot| annex.let_go(slot));
            if let Some((slot, &page)) =
                held.slot.zip(cached.last()).filter(|_| held.taken_in == cached.len() * PAGE)
            {
                annex.attach(slot, page, held.wanted.contains(&held.taken_in));
            }
        }
    }

    pub fn release(&mut self, held: &Held) {
        for (trails, trail) in self.trails.iter_mut().zip(&held.trails) {
            trails.iter_mut().for_each(|it| it.keep(trail));
        }
        self.each(held, Annex::let_go);
    }

    /// Drops what is attached to a page that has left the cache.
    pub fn forget(&mut self, page: PageId) {
        let trails = self.trails.iter_mut().flatten().map(|it| &mut it.annex);
        trails.chain(&mut self.slots).for_each(|annex| annex.detach(page));
    }

    fn each(&mut self, held: &Held, act: fn(&mut Annex, UnitId)) {
        for (trails, trail) in self.trails.iter_mut().zip(&held.trails) {
            trails.iter_mut().for_each(|it| trail.holds().for_each(|id| act(&mut it.annex, id)));
        }
        if let Some((annex, slot)) = self.slots.as_mut().zip(held.slot) {
            act(annex, slot);
        }
    }

    #[cfg(test)]
    pub fn assert_conserved(&self, all: &[&Held]) {
        for (index, trails) in self.trails.iter().enumerate() {
            let held = all.iter().flat_map(|held| held.trails[index].holds());
            if let Some(trails) = trails {
                trails.annex.assert_conserved(held);
            }
        }
        if let Some(annex) = &self.slots {
            annex.assert_conserved(all.iter().filter_map(|held| held.slot));
        }
    }
}
