//! Decides who gets memory, who waits for it and who is refused. There is no I/O and no clock here.

use std::collections::BTreeMap;

/// A request that holds no more than this has [`Priority::High`].
pub(crate) const MAX_SMALL_REQUEST_BYTES: usize = 512 << 10;

/// How much of the reserve a lease may use. The last of the budget is kept as a reserve, so that
/// large requests never hold up small ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// The lease may not touch the reserve.
    Low,
    /// The lease may take half of the reserve.
    Middle,
    /// The lease may take all of the reserve.
    High,
}

impl Priority {
    /// The priority of a request that holds `bytes`.
    pub fn of_size(bytes: usize) -> Self {
        if bytes <= MAX_SMALL_REQUEST_BYTES { Self::High } else { Self::Low }
    }
}

/// A lease's request to grow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub held_bytes: usize,
    pub wanted_bytes: usize,
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Granted,
    /// The claim fits once the leases that are not waiting have been dropped.
    Wait,
    /// If this claim waited too, the waiting leases would deadlock.
    Busy,
    /// The claim would not fit even if it were alone.
    TooLarge {
        max_bytes: usize,
    },
}

pub(crate) struct Ledger {
    reserve_bytes: usize,
    used_bytes: usize,
    /// The claims that wait, by the ids of their leases.
    waiting: BTreeMap<u64, Claim>,
}

impl Claim {
    fn more_bytes(&self) -> usize {
        self.wanted_bytes.saturating_sub(self.held_bytes)
    }
}

impl Ledger {
    pub fn new(reserve_bytes: usize) -> Self {
        Self { reserve_bytes, used_bytes: 0, waiting: BTreeMap::new() }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Decides on a claim. `capacity_bytes` is what all leases together may hold now.
    pub fn decide(&self, claim: Claim, capacity_bytes: usize) -> Decision {
        let max_bytes = capacity_bytes.saturating_sub(match claim.priority {
            Priority::Low => self.reserve_bytes,
            Priority::Middle => self.reserve_bytes / 2,
            Priority::High => 0,
        });
        if claim.wanted_bytes > max_bytes {
            return Decision::TooLarge { max_bytes };
        }
        // A request that is alone but for a few connections, its own among them, has nobody to wait
        // for.
        let is_alone = self.used_bytes - claim.held_bytes <= (capacity_bytes - max_bytes) / 2;
        if is_alone || self.used_bytes + claim.more_bytes() <= max_bytes {
            return Decision::Granted;
        }
        let waiting = || self.waiting.values().chain([&claim]);
        let held_bytes: usize = waiting().map(|claim| claim.held_bytes).sum();
        let largest_bytes = waiting().map(Claim::more_bytes).max().unwrap_or(0);
        if claim.held_bytes == 0 || held_bytes + largest_bytes <= max_bytes {
            Decision::Wait
        } else {
            Decision::Busy
        }
    }

    /// Records that a lease of `held_bytes` now holds `bytes`.
    pub fn record(&mut self, held_bytes: usize, bytes: usize) {
        self.used_bytes = self.used_bytes - held_bytes + bytes;
    }

    pub fn begin_wait(&mut self, lease: u64, claim: Claim) {
        self.waiting.insert(lease, claim);
    }

    pub fn end_wait(&mut self, lease: u64) {
        self.waiting.remove(&lease);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(held_bytes: usize, wanted_bytes: usize, priority: Priority) -> Claim {
        Claim { held_bytes, wanted_bytes, priority }
    }

    #[test]
    fn large_claims_leave_the_reserve_to_small_ones() {
        let mut ledger = Ledger::new(20);
        assert_eq!(ledger.decide(claim(0, 80, Priority::Low), 100), Decision::Granted);
        ledger.record(0, 80);
        let decide = |bytes, priority| ledger.decide(claim(0, bytes, priority), 100);
        assert_eq!(decide(1, Priority::Low), Decision::Wait);
        assert_eq!(decide(10, Priority::Middle), Decision::Granted);
        assert_eq!(decide(11, Priority::Middle), Decision::Wait);
        assert_eq!(decide(20, Priority::High), Decision::Granted);
    }

    #[test]
    fn what_no_wait_could_make_room_for_is_refused_at_once() {
        let decision = Ledger::new(20).decide(claim(0, 81, Priority::Low), 100);
        assert_eq!(decision, Decision::TooLarge { max_bytes: 80 });
    }

    #[test]
    fn a_lone_reply_that_grows_never_waits_for_its_own_connection() {
        let mut ledger = Ledger::new(20);
        ledger.record(0, 2 + 77);
        assert_eq!(ledger.decide(claim(77, 80, Priority::Low), 100), Decision::Granted);
    }

    #[test]
    fn a_claim_is_turned_away_if_those_who_wait_would_block_each_other() {
        let mut ledger = Ledger::new(0);
        ledger.record(0, 90);
        ledger.begin_wait(1, claim(20, 80, Priority::Low));
        assert_eq!(ledger.decide(claim(20, 40, Priority::Low), 100), Decision::Wait);
        assert_eq!(ledger.decide(claim(21, 40, Priority::Low), 100), Decision::Busy);
        ledger.end_wait(1);
        assert_eq!(ledger.decide(claim(21, 40, Priority::Low), 100), Decision::Wait);
    }
}
