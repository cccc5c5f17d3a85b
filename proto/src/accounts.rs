//! Sums of traffic, hits and usage. The figures come from peers, so no sum overflows.

use crate::peer::{Accounts, ExpertHits, ExpertUsage, Traffic};

fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

impl Traffic {
    /// Adds `more` to this.
    pub fn add(&mut self, more: Self) {
        add(&mut self.transfer_us, more.transfer_us);
        add(&mut self.sent_bytes, more.sent_bytes);
        add(&mut self.received_bytes, more.received_bytes);
    }
}

impl ExpertHits {
    /// Over all tiers.
    pub fn selections(&self) -> u64 {
        self.pinned.saturating_add(self.cached).saturating_add(self.missed)
    }

    /// Adds the counts of `more` to this.
    pub fn add(&mut self, more: Self) {
        add(&mut self.pinned, more.pinned);
        add(&mut self.cached, more.cached);
        add(&mut self.missed, more.missed);
        add(&mut self.disk_bytes, more.disk_bytes);
    }
}

impl Accounts {
    /// Adds to the hits of the same node.
    pub fn add_hits(&mut self, more: ExpertHits) {
        match self.hits.iter_mut().find(|hits| hits.node == more.node) {
            Some(hits) => hits.add(more),
            None => self.hits.push(more),
        }
    }
}

impl ExpertUsage {
    /// The sum of some nodes' histories of a model of `experts` experts. Neither half is empty.
    pub fn merged<'a>(experts: usize, histories: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self { first_half: vec![0; experts], second_half: vec![0; experts] };
        for history in histories {
            let first = sum.first_half.iter_mut().zip(&history.first_half);
            let second = sum.second_half.iter_mut().zip(&history.second_half);
            first.chain(second).for_each(|(total, &more)| add(total, more));
        }
        sum
    }

    /// Each expert's selections in both halves.
    pub fn totals(&self) -> impl Iterator<Item = u64> {
        self.first_half.iter().zip(&self.second_half).map(|(a, b)| a.saturating_add(*b))
    }
}
