//! Sums of traffic, times, hits and usage. The figures come from peers, so no sum overflows.

use crate::{
    admin::Work,
    peer::{ExpertHits, ExpertUsage, GatherCost, StepStats, Traffic},
};

fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

fn add_by_stage(totals: &mut Vec<u64>, more: impl ExactSizeIterator<Item = u64>) {
    totals.resize(more.len(), 0);
    for (total, more) in totals.iter_mut().zip(more) {
        add(total, more);
    }
}

impl Traffic {
    /// Adds `more` to this.
    pub fn add(&mut self, more: Self) {
        add(&mut self.transfer_us, more.transfer_us);
        add(&mut self.sent_bytes, more.sent_bytes);
        add(&mut self.received_bytes, more.received_bytes);
    }
}

impl GatherCost {
    /// The bytes that were sent and received, together.
    pub fn bytes(&self) -> u64 {
        self.sent_bytes.saturating_add(self.received_bytes)
    }
}

impl ExpertHits {
    /// The number of selections in all tiers together.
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

impl StepStats {
    /// Adds `more` to the hits of its device.
    pub fn add_hits(&mut self, more: ExpertHits) {
        match self.hits.iter_mut().find(|hits| (hits.node, hits.device) == (more.node, more.device))
        {
            Some(hits) => hits.add(more),
            None => self.hits.push(more),
        }
    }

    /// Adds the times of the stage that the step is leaving, and gives that stage its entries in
    /// `compute_us` and `gathers`. The step was there for `held_us`, and had its turn for `work_us` of those.
    pub fn end_stage(&mut self, held_us: u64, work_us: u64, gathers: GatherCost) {
        let GatherCost { sent_bytes, received_bytes, .. } = gathers;
        let traffic = self.traffic.get_or_insert_default();
        traffic.add(Traffic { transfer_us: 0, sent_bytes, received_bytes });
        self.gathers.push(gathers);
        add(&mut self.held_us, held_us);
        add(&mut self.work_us, work_us);
        self.longest_us = self.longest_us.max(work_us);
        let waits = self.gathers.iter().map(|cost| cost.wait_us);
        let counted = self.compute_us.iter().copied().chain(waits).fold(0, u64::saturating_add);
        let transit = self.traffic.unwrap_or_default().transfer_us;
        self.compute_us.push(self.work_us.saturating_sub(transit).saturating_sub(counted));
    }
}

impl Work {
    /// Adds a step that only decoded, and was away for `away_us`.
    pub fn add_decode_step(&mut self, away_us: u64, stats: &StepStats) {
        self.decode_steps += 1;
        add_by_stage(&mut self.compute_us, stats.compute_us.iter().copied());
        add_by_stage(&mut self.gather_us, stats.gathers.iter().map(|cost| cost.wait_us));
        add(&mut self.transfer_us, away_us.saturating_sub(stats.held_us));
        add(&mut self.expert_transfer_us, stats.traffic.unwrap_or_default().transfer_us);
        add(&mut self.queued_us, stats.held_us.saturating_sub(stats.work_us));
    }
}

impl ExpertUsage {
    /// Sums some nodes' histories of a model of `experts` experts. Neither half is empty.
    pub fn merged<'a>(experts: usize, histories: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self { first_half: vec![0; experts], second_half: vec![0; experts] };
        for history in histories {
            let first = sum.first_half.iter_mut().zip(&history.first_half);
            let second = sum.second_half.iter_mut().zip(&history.second_half);
            for (total, &more) in first.chain(second) {
                add(total, more);
            }
        }
        sum
    }

    /// Each expert's selections in both halves.
    pub fn totals(&self) -> impl Iterator<Item = u64> {
        self.first_half.iter().zip(&self.second_half).map(|(a, b)| a.saturating_add(*b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_steps_time_add_up_to_its_round_trip() {
        let mut stats = StepStats::default();
        for (held_us, work_us, transfer_us) in [(500, 400, 30), (300, 300, 50)] {
            stats.traffic.get_or_insert_default().transfer_us += transfer_us;
            let gathers = GatherCost { wait_us: work_us / 10, sent_bytes: 3, received_bytes: 4 };
            stats.end_stage(held_us, work_us, gathers);
        }
        let mut work = Work::default();
        work.add_decode_step(1000, &stats);
        assert_eq!(work.compute_us, [330, 220]);
        assert_eq!(work.gather_us, [40, 30]);
        assert_eq!([work.transfer_us, work.expert_transfer_us, work.queued_us], [200, 80, 100]);
    }
}
