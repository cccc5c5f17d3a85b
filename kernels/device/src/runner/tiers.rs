//! Decides which experts are pinned, which are cached and which stay on disk. There is no I/O here.
//!
//! Tokens pass the layers in a cycle, so plain LRU would evict each expert just before its next use.
//! The cache therefore evicts the least recently used of the experts that their layer has run without
//! since. If there is none, it evicts the most recently used expert, which the cycle needs last.

use std::collections::BTreeMap;

/// Pins may take this part of the memory, unless everything fits.
const PINNED_SHARE: f64 = 0.5;

/// The pins leave room for at least this many experts.
const MIN_CACHED: u64 = 2;

/// An expert takes a pin from another only if it is this much hotter.
const HYSTERESIS: f64 = 1.25;

/// At most one pin in this many changes at once.
const PINS_PER_SWAP: usize = 8;

/// Where a selection finds its expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The expert stays in memory, because it is among the hottest.
    Pinned,
    /// The expert is in memory, because it was used recently.
    Cached,
    /// The expert is not in memory.
    Disk,
}

/// The tiers of one model's experts on one node. Experts are named by their numbers.
#[derive(Debug)]
pub struct Tiers {
    entries: Vec<Entry>,
    capacity_bytes: u64,
    fits_all: bool,
    held_bytes: u64,
    /// The experts that are held and not pinned, by when they were last used.
    cached: BTreeMap<u64, u32>,
    /// The `clock` at which each layer last chose an expert.
    visited_at: Vec<u64>,
    clock: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    layer: usize,
    bytes: u64,
    /// The expert's selections so far. This is absent if the expert may not be asked for.
    heat: Option<f64>,
    is_pinned: bool,
    is_held: bool,
    used_at: u64,
    /// How many tasks wait for the expert. It is not evicted while any does.
    claims: u32,
}

impl Tiers {
    /// Takes the count of experts and the size of one, for each layer. None may be asked for yet.
    pub fn new(layers: &[(usize, u64)]) -> Self {
        let entries = layers.iter().enumerate().flat_map(|(layer, &(count, bytes))| {
            std::iter::repeat_n(Entry { layer, bytes, ..Entry::default() }, count)
        });
        Self {
            entries: entries.collect(),
            capacity_bytes: 0,
            fits_all: true,
            held_bytes: 0,
            cached: BTreeMap::new(),
            visited_at: vec![0; layers.len()],
            clock: 0,
        }
    }

    /// Names the experts that may be asked for, with their selections so far. It ends all claims.
    pub fn assign(&mut self, served: impl Iterator<Item = (u32, f64)>) {
        for entry in &mut self.entries {
            entry.heat = None;
            entry.claims = 0;
        }
        for (expert, heat) in served {
            if let Some(entry) = self.entries.get_mut(expert as usize) {
                entry.heat = Some(heat);
            }
        }
    }

    /// Sets the memory, to no less than a few experts need, and pins the hottest afresh.
    pub fn resize(&mut self, capacity_bytes: u64) {
        let served = self.hottest_first();
        let served_bytes: u64 = served.iter().map(|&expert| self.bytes(expert)).sum();
        let min_bytes =
            MIN_CACHED * served.iter().map(|&expert| self.bytes(expert)).max().unwrap_or(0);
        self.capacity_bytes = capacity_bytes.max(min_bytes).min(served_bytes);
        self.fits_all = self.capacity_bytes == served_bytes;
        let mut room = if self.fits_all {
            served_bytes
        } else {
            let share_bytes = (self.capacity_bytes as f64 * PINNED_SHARE) as u64;
            share_bytes.min(self.capacity_bytes - min_bytes)
        };
        for expert in 0..self.entries.len() as u32 {
            self.pin(expert, false);
        }
        for expert in served {
            if let Some(left) = room.checked_sub(self.bytes(expert)) {
                room = left;
                self.pin(expert, true);
            }
        }
    }

    /// Moves a few pins to experts that have become clearly hotter. Each loads at its next use.
    pub fn repin(&mut self) {
        let (mut pinned, others): (Vec<_>, Vec<_>) =
            self.hottest_first().into_iter().partition(|&expert| self.entry(expert).is_pinned);
        for newcomer in others.into_iter().take(pinned.len().div_ceil(PINS_PER_SWAP)) {
            // Only a pin of the same size can go, so that the pins' bytes stay as they are.
            let coldest =
                pinned.iter().rposition(|&expert| self.bytes(expert) == self.bytes(newcomer));
            let is_beaten = |&at: &usize| self.heat(newcomer) > HYSTERESIS * self.heat(pinned[at]);
            if let Some(at) = coldest.filter(is_beaten) {
                self.pin(pinned.remove(at), false);
                self.pin(newcomer, true);
            }
        }
    }

    /// Whether an expert may be asked for.
    pub fn serves(&self, expert: u32) -> bool {
        self.entries.get(expert as usize).is_some_and(|entry| entry.heat.is_some())
    }

    /// Whether an expert is in memory, or on its way there.
    pub fn holds(&self, expert: u32) -> bool {
        self.entry(expert).is_held
    }

    /// Whether an expert stays in memory once it is there.
    pub fn is_pinned(&self, expert: u32) -> bool {
        self.entry(expert).is_pinned
    }

    /// Whether there is room for every expert that may be asked for.
    pub fn fits_all(&self) -> bool {
        self.fits_all
    }

    /// The resident size of an expert.
    pub fn bytes(&self, expert: u32) -> u64 {
        self.entry(expert).bytes
    }

    /// The size of all experts that are held.
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// The experts that would fill the memory best, hottest first.
    pub fn worth_holding(&self) -> Vec<u32> {
        let mut experts = self.hottest_first();
        let mut room = self.capacity_bytes;
        experts.retain(|&expert| {
            let fits = self.bytes(expert) <= room;
            if fits {
                room -= self.bytes(expert);
            }
            fits
        });
        experts
    }

    /// Counts `rows` selections of an expert, and keeps it from being dropped until it is released.
    pub fn claim(&mut self, expert: u32, rows: usize) -> Tier {
        let entry = &mut self.entries[expert as usize];
        entry.claims += 1;
        self.visited_at[entry.layer] = self.clock;
        entry.heat = entry.heat.map(|heat| heat + rows as f64);
        match (entry.is_held, entry.is_pinned) {
            (false, _) => Tier::Disk,
            (true, true) => Tier::Pinned,
            (true, false) => Tier::Cached,
        }
    }

    /// Ends a claim.
    pub fn release(&mut self, expert: u32) {
        self.change(expert, |entry| entry.claims = entry.claims.saturating_sub(1));
    }

    /// Makes room for an expert that is not held, and gives those that must go. There is no room
    /// while too many are claimed.
    pub fn admit(&mut self, expert: u32) -> Option<Vec<u32>> {
        let bytes = self.bytes(expert);
        let (victims, fits) = self.victims(bytes);
        if !fits {
            return None;
        }
        self.forget_all(&victims);
        self.held_bytes += bytes;
        self.change(expert, |entry| entry.is_held = true);
        Some(victims)
    }

    /// Gives the experts that must go after an [`assign`](Self::assign) or a
    /// [`resize`](Self::resize).
    pub fn trim(&mut self) -> Vec<u32> {
        let mut gone: Vec<_> = self.cached.values().copied().collect();
        gone.retain(|&expert| !self.serves(expert));
        self.forget_all(&gone);
        let (victims, _) = self.victims(0);
        self.forget_all(&victims);
        [gone, victims].concat()
    }

    /// Records that an expert is not in memory.
    pub fn forget(&mut self, expert: u32) {
        self.held_bytes -= if self.holds(expert) { self.bytes(expert) } else { 0 };
        self.change(expert, |entry| entry.is_held = false);
    }

    fn forget_all(&mut self, experts: &[u32]) {
        for &expert in experts {
            self.forget(expert);
        }
    }

    /// Picks the experts whose eviction would make room for `bytes`, and says whether they are enough.
    fn victims(&self, bytes: u64) -> (Vec<u32>, bool) {
        let mut excess = (self.held_bytes + bytes).saturating_sub(self.capacity_bytes);
        let free =
            || self.cached.values().copied().filter(|&expert| self.entry(expert).claims == 0);
        let is_passed_over =
            |&expert: &u32| self.entry(expert).used_at <= self.visited_at[self.entry(expert).layer];
        let first_fresh = free().find(|expert| !is_passed_over(expert));
        let fresh_since = first_fresh.map_or(u64::MAX, |expert| self.entry(expert).used_at);
        let stale = self.cached.range(..fresh_since).map(|(_, &expert)| expert);
        let fresh = self.cached.range(fresh_since..).rev().map(|(_, &expert)| expert);
        let free = stale.chain(fresh).filter(|&expert| self.entry(expert).claims == 0);
        let victims = free.take_while(|&victim| {
            let is_needed = excess > 0;
            excess = excess.saturating_sub(self.bytes(victim));
            is_needed
        });
        (victims.collect(), excess == 0)
    }

    fn pin(&mut self, expert: u32, is_pinned: bool) {
        if self.entry(expert).is_pinned != is_pinned {
            self.change(expert, |entry| entry.is_pinned = is_pinned);
        }
    }

    /// Changes an entry, which counts as a use.
    fn change(&mut self, expert: u32, change: impl FnOnce(&mut Entry)) {
        let entry = &mut self.entries[expert as usize];
        self.cached.remove(&entry.used_at);
        change(entry);
        self.clock += 1;
        entry.used_at = self.clock;
        if entry.is_held && !entry.is_pinned {
            self.cached.insert(self.clock, expert);
        }
    }

    fn entry(&self, expert: u32) -> &Entry {
        &self.entries[expert as usize]
    }

    /// An expert's selections for each of its bytes.
    fn heat(&self, expert: u32) -> f64 {
        self.entry(expert).heat.unwrap_or(0.0) / self.bytes(expert) as f64
    }

    /// Ranks the experts that may be asked for. Ties are scattered over the layers.
    fn hottest_first(&self) -> Vec<u32> {
        let mut served: Vec<_> =
            (0..self.entries.len() as u32).filter(|&expert| self.serves(expert)).collect();
        served.sort_by(|&a, &b| {
            self.heat(b).total_cmp(&self.heat(a)).then(a.reverse_bits().cmp(&b.reverse_bits()))
        });
        served
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Makes tiers for experts of one byte, with these selections so far.
    fn tiers(heat: &[f64], capacity_bytes: u64) -> Tiers {
        let mut tiers = Tiers::new(&[(heat.len(), 1)]);
        tiers.assign((0..).zip(heat.iter().copied()));
        tiers.resize(capacity_bytes);
        tiers
    }

    fn select(tiers: &mut Tiers, expert: u32, rows: usize) -> Tier {
        let tier = tiers.claim(expert, rows);
        assert!(tier != Tier::Disk || tiers.admit(expert).is_some());
        tiers.release(expert);
        tier
    }

    #[test]
    fn a_pin_outlives_a_scan_and_the_least_recently_used_goes_first() {
        let mut tiers = tiers(&[9.0, 0.0, 0.0, 0.0, 0.0], 3);
        let found = [0, 1, 2, 1, 3, 1, 2, 0].map(|expert| select(&mut tiers, expert, 1));
        use Tier::*;
        assert_eq!(found, [Disk, Disk, Disk, Cached, Disk, Cached, Disk, Pinned]);
    }

    #[test]
    fn a_cycle_that_is_longer_than_the_cache_still_hits() {
        let mut tiers = Tiers::new(&[(2, 1); 10]);
        tiers.assign((0..20).map(|expert| (expert, f64::from(expert % 2) * 1e3)));
        tiers.resize(5);
        let cycle =
            |_| (0..10).filter(|layer| select(&mut tiers, 2 * layer, 1) == Tier::Cached).count();
        assert_eq!([(); 3].map(cycle), [0, 5, 5]);
    }

    #[test]
    fn a_pin_moves_only_to_a_clearly_hotter_expert() {
        let mut tiers = tiers(&[100.0, 0.0, 0.0, 0.0], 3);
        select(&mut tiers, 1, 120);
        tiers.repin();
        assert_eq!(select(&mut tiers, 1, 10), Tier::Cached);
        tiers.repin();
        assert_eq!(select(&mut tiers, 1, 1), Tier::Pinned);
    }

    #[test]
    fn a_claimed_expert_is_never_dropped() {
        let mut tiers = tiers(&[0.0; 4], 2);
        for expert in [0, 1] {
            tiers.claim(expert, 1);
            tiers.admit(expert).unwrap();
        }
        assert_eq!(tiers.admit(2), None);
        tiers.release(1);
        assert_eq!(tiers.admit(2), Some(vec![1]));
    }

    #[test]
    fn any_use_and_any_resize_stay_within_the_memory() {
        for seed in 0..50 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut tiers = Tiers::new(&[(20, 2), (20, 3)]);
            for _ in 0..20 {
                let capacity_bytes = rng.random_range(6..120);
                tiers.assign((0..40).filter(|_| rng.random_bool(0.8)).map(|expert| (expert, 1.0)));
                tiers.resize(capacity_bytes);
                tiers.trim();
                for _ in 0..60 {
                    let held = (0..40)
                        .filter(|&expert| tiers.holds(expert))
                        .map(|expert| tiers.bytes(expert));
                    assert_eq!(held.sum::<u64>(), tiers.held_bytes(), "seed {seed}");
                    assert!(tiers.held_bytes() <= capacity_bytes, "seed {seed}");
                    match rng.random_range(0..40) {
                        expert if tiers.serves(expert) => _ = select(&mut tiers, expert, 3),
                        _ => tiers.repin(),
                    }
                }
            }
        }
    }
}
