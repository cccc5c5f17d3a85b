//! Decides who gets memory, who waits for it and who is refused. There is no I/O and no clock here.

use std::collections::BTreeMap;

/// The last of the memory is a reserve, so that large requests never hold up small ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// It may not touch the reserve.
    Low,
    /// It may take half of the reserve.
    Middle,
    /// It may take all.
    High,
}

/// A holder's wish to hold more.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub held_bytes: usize,
    pub wanted_bytes: usize,
    pub priority: Priority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    /// It fits once those who are not waiting have finished.
    Wait,
    /// With what it holds, those who wait would wait for each other for ever.
    Busy,
    /// It would not fit if it were alone.
    TooLarge {
        most_bytes: usize,
    },
}

pub(super) struct Ledger {
    reserve_bytes: usize,
    used_bytes: usize,
    /// The claims that wait, by their holders.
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

    /// `capacity_bytes` is what all holders together may have now.
    pub fn judge(&self, claim: Claim, capacity_bytes: usize) -> Verdict {
        let most_bytes = capacity_bytes.saturating_sub(match claim.priority {
            Priority::Low => self.reserve_bytes,
            Priority::Middle => self.reserve_bytes / 2,
            Priority::High => 0,
        });
        if claim.wanted_bytes > most_bytes {
            return Verdict::TooLarge { most_bytes };
        }
        // A request that is alone but for a few connections, its own among them, has nobody to wait for.
        let is_alone = self.used_bytes - claim.held_bytes <= (capacity_bytes - most_bytes) / 2;
        if is_alone || self.used_bytes + claim.more_bytes() <= most_bytes {
            return Verdict::Granted;
        }
        let waiting = || self.waiting.values().chain([&claim]);
        let held_bytes: usize = waiting().map(|claim| claim.held_bytes).sum();
        let largest_bytes = waiting().map(Claim::more_bytes).max().unwrap_or(0);
        if claim.held_bytes == 0 || held_bytes + largest_bytes <= most_bytes {
            Verdict::Wait
        } else {
            Verdict::Busy
        }
    }

    /// Records that a holder of `held_bytes` now has `bytes`.
    pub fn record(&mut self, held_bytes: usize, bytes: usize) {
        self.used_bytes = self.used_bytes - held_bytes + bytes;
    }

    pub fn begin_wait(&mut self, holder: u64, claim: Claim) {
        self.waiting.insert(holder, claim);
    }

    pub fn end_wait(&mut self, holder: u64) {
        self.waiting.remove(&holder);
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
        assert_eq!(ledger.judge(claim(0, 80, Priority::Low), 100), Verdict::Granted);
        ledger.record(0, 80);
        let judge = |bytes, priority| ledger.judge(claim(0, bytes, priority), 100);
        assert_eq!(judge(1, Priority::Low), Verdict::Wait);
        assert_eq!(judge(10, Priority::Middle), Verdict::Granted);
        assert_eq!(judge(11, Priority::Middle), Verdict::Wait);
        assert_eq!(judge(20, Priority::High), Verdict::Granted);
    }

    #[test]
    fn what_no_wait_could_make_room_for_is_refused_at_once() {
        let verdict = Ledger::new(20).judge(claim(0, 81, Priority::Low), 100);
        assert_eq!(verdict, Verdict::TooLarge { most_bytes: 80 });
    }

    #[test]
    fn a_lone_reply_that_grows_never_waits_for_its_own_connection() {
        let mut ledger = Ledger::new(20);
        ledger.record(0, 2 + 77);
        assert_eq!(ledger.judge(claim(77, 80, Priority::Low), 100), Verdict::Granted);
    }

    #[test]
    fn a_claim_is_turned_away_if_those_who_wait_would_block_each_other() {
        let mut ledger = Ledger::new(0);
        ledger.record(0, 90);
        ledger.begin_wait(1, claim(20, 80, Priority::Low));
        assert_eq!(ledger.judge(claim(20, 40, Priority::Low), 100), Verdict::Wait);
        assert_eq!(ledger.judge(claim(21, 40, Priority::Low), 100), Verdict::Busy);
        ledger.end_wait(1);
        assert_eq!(ledger.judge(claim(21, 40, Priority::Low), 100), Verdict::Wait);
    }
}
