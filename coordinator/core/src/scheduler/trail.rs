//! Pages of which a sequence holds only the last few: those of a window, or of an exact tail.

use std::collections::VecDeque;

use super::{
    PAGE,
    annex::{Annex, UnitId},
    pages::PageId,
};

pub(super) struct Trails {
    pub annex: Annex,
    /// The tokens that one sees, itself included.
    window: usize,
    /// A tail also keeps the sequence's first page.
    is_tail: bool,
}

/// One sequence's.
#[derive(Default)]
pub(super) struct Trail {
    /// For its pages from `first_page` on.
    units: VecDeque<UnitId>,
    first_page: usize,
    /// A hold of its own on the unit of the first page.
    pub anchor: Option<UnitId>,
}

impl Trail {
    pub fn holds(&self) -> impl Iterator<Item = UnitId> {
        self.units.iter().copied().chain(self.anchor)
    }
}

impl Trails {
    pub fn windows(pages: u32, window: u32) -> Option<Self> {
        Some(Self {
            annex: Annex::new(pages, false)?,
            window: window.max(1) as usize,
            is_tail: false,
        })
    }

    /// A token reads its own tile and the one before it exactly.
    pub fn tails(pages: u32) -> Option<Self> {
        Some(Self { annex: Annex::new(pages, true)?, window: PAGE + 1, is_tail: true })
    }

    /// The first page that the token after `len` others sees.
    fn first_seen(&self, len: usize) -> usize {
        (len + 1).saturating_sub(self.window) / PAGE
    }

    /// The trail that goes on from these cached pages, if all of it is still there. It is not held.
    pub fn after(&self, cached: &[PageId]) -> Option<Trail> {
        let first_page = self.first_seen(cached.len() * PAGE);
        let units =
            cached[first_page..].iter().map(|&page| self.annex.of(page)).collect::<Option<_>>()?;
        let anchor = if self.is_tail { Some(self.annex.of(cached[0])?) } else { None };
        Some(Trail { units, first_page, anchor })
    }

    /// The units of a span that ends after `len` tokens.
    pub fn extend(&mut self, trail: &mut Trail, len: usize) -> Vec<u32> {
        let count = len.div_ceil(PAGE) - trail.first_page;
        while trail.units.len() < count {
            trail.units.push_back(self.annex.allocate());
        }
        if self.is_tail && trail.anchor.is_none() {
            self.annex.hold(*trail.anchor.insert(trail.units[0]));
        }
        trail.units.iter().take(count).map(|unit| unit.0).collect()
    }

    /// Attaches the units of `cached` pages, and lets go of those behind `len` tokens. Others are
    /// likely to resume at the `wanted` lengths.
    pub fn settle(&mut self, trail: &mut Trail, cached: &[PageId], len: usize, wanted: [usize; 2]) {
        let wanted = wanted.map(|at| self.first_seen(at)..at / PAGE);
        for (index, (&id, &page)) in
            (trail.first_page..).zip(trail.units.iter().zip(cached.iter().skip(trail.first_page)))
        {
            let is_wanted =
                wanted.iter().any(|pages| pages.contains(&index)) || self.is_tail && index == 0;
            self.annex.attach(id, page, is_wanted);
        }
        let first_seen = self.first_seen(len).max(trail.first_page);
        trail.units.drain(..first_seen - trail.first_page).for_each(|id| self.annex.let_go(id));
        trail.first_page = first_seen;
    }

    /// A chat's next turn goes on from where a sequence ended.
    pub fn keep(&mut self, trail: &Trail) {
        trail.holds().filter(|_| self.is_tail).for_each(|id| self.annex.want(id));
    }
}
