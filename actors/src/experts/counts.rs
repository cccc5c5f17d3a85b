//! How often each of a model's experts has been selected.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use covey_proto::peer::ExpertUsage;

/// One model's counts on one node. Its stages add to them from their compute threads.
///
/// Requests take turns between two halves, so that the planner can score on one half what it has
/// learnt from the other.
#[derive(Debug)]
pub struct ExpertCounts {
    halves: [Vec<AtomicU64>; 2],
    has_changed: AtomicBool,
}

impl ExpertCounts {
    /// Makes counts of zero for a model with this many experts.
    pub fn new(experts: usize) -> Self {
        Self::from_halves([vec![0; experts], vec![0; experts]])
    }

    pub(super) fn from_halves(halves: [Vec<u64>; 2]) -> Self {
        let halves = halves.map(|half| half.into_iter().map(AtomicU64::new).collect());
        Self { halves, has_changed: false.into() }
    }

    /// Counts one selection.
    pub(crate) fn add(&self, expert: u32, is_holdout: bool) {
        self.halves[usize::from(is_holdout)][expert as usize].fetch_add(1, Relaxed);
        self.mark_changed();
    }

    /// The counts as they are now.
    pub fn usage(&self) -> ExpertUsage {
        let [first_half, second_half] = self.halves();
        ExpertUsage { first_half, second_half }
    }

    pub(super) fn halves(&self) -> [Vec<u64>; 2] {
        self.halves.each_ref().map(|half| half.iter().map(|count| count.load(Relaxed)).collect())
    }

    pub(super) fn mark_changed(&self) {
        self.has_changed.store(true, Relaxed);
    }

    /// Says whether the counts have changed since the last call.
    pub(super) fn take_changed(&self) -> bool {
        self.has_changed.swap(false, Relaxed)
    }
}
