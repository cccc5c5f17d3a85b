//! A pool of window pages, of exact tails or of recurrent slots.
//!
//! A unit is held by sequences, or idle, or spare. One that is attached to a cached page is never
//! written again, and lasts until it or that page is evicted.

use std::collections::BTreeMap;

use covey_proto::peer::CachedUnit;

use super::pages::PageId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct UnitId(pub u32);

/// Whether a later request is likely to want it, and when it became idle.
type IdleKey = (bool, u64);

#[derive(Default)]
struct Unit {
    holders: u32,
    page: Option<PageId>,
    is_wanted: bool,
    idle: Option<IdleKey>,
}

#[derive(Default)]
pub(super) struct Annex {
    total: usize,
    /// It evicts what no request is likely to want before it touches more memory.
    is_thrifty: bool,
    touched: Vec<Unit>,
    spare: Vec<UnitId>,
    /// The first is evicted first.
    idle: BTreeMap<IdleKey, UnitId>,
    attached: BTreeMap<PageId, UnitId>,
    uses: u64,
}

impl Annex {
    /// None if it would be empty.
    pub fn new(total: u32, is_thrifty: bool) -> Option<Self> {
        (total > 0).then(|| Self { total: total as usize, is_thrifty, ..Self::default() })
    }

    /// How many units were ever allocated. Ids are given out in order.
    pub fn touched(&self) -> u32 {
        self.touched.len() as u32
    }

    /// The idle units, in the order of eviction. `id` numbers the pages that they go with.
    pub fn snapshot(&self, id: fn(PageId) -> u32) -> Vec<CachedUnit> {
        let cached = |unit: &UnitId| {
            let Unit { page, is_wanted, .. } = self.touched[unit.0 as usize];
            Some(CachedUnit { id: unit.0, page: id(page?), is_wanted })
        };
        self.idle.values().filter_map(cached).collect()
    }

    /// Fills a new pool from a snapshot, unless that does not fit it.
    pub fn restore(
        &mut self,
        touched: u32,
        units: &[CachedUnit],
        page: impl Fn(u32) -> Option<PageId>,
    ) -> Option<()> {
        if touched as usize > self.total {
            return None;
        }
        self.touched.resize_with(touched as usize, Unit::default);
        for unit in units {
            let page = page(unit.page).filter(|&page| self.of(page).is_none())?;
            if unit.id >= touched || self.is_attached(UnitId(unit.id)) {
                return None;
            }
            self.attach(UnitId(unit.id), page, unit.is_wanted);
        }
        self.spare = (0..touched).map(UnitId).filter(|&id| !self.is_attached(id)).collect();
        Some(())
    }

    /// A unit that the caller then holds. The pool is sized so that there always is one.
    pub fn allocate(&mut self) -> UnitId {
        let has_chaff = self.is_thrifty && self.idle.keys().next().is_some_and(|key| !key.0);
        if self.spare.is_empty() && self.touched.len() < self.total && !has_chaff {
            self.spare.push(UnitId(self.touched.len() as u32));
            self.touched.push(Unit::default());
        } else if self.spare.is_empty() {
            let coldest =
                self.idle.values().next().and_then(|&id| self.touched[id.0 as usize].page);
            coldest.into_iter().for_each(|page| self.detach(page));
        }
        let id = self.spare.pop().expect("running sequences never hold the whole pool");
        self.touched[id.0 as usize] = Unit { holders: 1, ..Unit::default() };
        id
    }

    pub fn of(&self, page: PageId) -> Option<UnitId> {
        self.attached.get(&page).copied()
    }

    pub fn is_attached(&self, id: UnitId) -> bool {
        self.touched[id.0 as usize].page.is_some()
    }

    /// Attaches a held unit, unless the page has one. Either way, marks the page's if it `is_wanted`.
    pub fn attach(&mut self, id: UnitId, page: PageId, is_wanted: bool) {
        let id = *self.attached.entry(page).or_insert(id);
        self.hold(id);
        let unit = &mut self.touched[id.0 as usize];
        (unit.page, unit.is_wanted) = (Some(page), unit.is_wanted || is_wanted);
        self.let_go(id);
    }

    /// Marks a held unit as one that a later request is likely to want.
    pub fn want(&mut self, id: UnitId) {
        self.touched[id.0 as usize].is_wanted = true;
    }

    pub fn detach(&mut self, page: PageId) {
        if let Some(id) = self.attached.remove(&page) {
            self.hold(id);
            self.touched[id.0 as usize].page = None;
            self.let_go(id);
        }
    }

    pub fn hold(&mut self, id: UnitId) {
        let unit = &mut self.touched[id.0 as usize];
        unit.holders += 1;
        if let Some(key) = unit.idle.take() {
            self.idle.remove(&key);
        }
    }

    pub fn let_go(&mut self, id: UnitId) {
        let unit = &mut self.touched[id.0 as usize];
        unit.holders -= 1;
        match (unit.holders, unit.page) {
            (0, Some(_)) => {
                self.uses += 1;
                self.idle.insert(*unit.idle.insert((unit.is_wanted, self.uses)), id);
            }
            (0, None) => self.spare.push(id),
            _ => {}
        }
    }

    /// Asserts that each unit is held exactly as often as it is in `held`, or else is idle or spare.
    #[cfg(test)]
    pub fn assert_conserved(&self, held: impl Iterator<Item = UnitId>) {
        let mut holders = vec![0; self.touched.len()];
        held.for_each(|id| holders[id.0 as usize] += 1);
        assert!(self.touched.iter().map(|unit| unit.holders).eq(holders.iter().copied()));
        let unheld = holders.iter().filter(|&&count| count == 0).count();
        assert_eq!(self.spare.len() + self.idle.len(), unheld);
    }
}
