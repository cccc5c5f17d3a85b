//! The memory that stages take, and whether their devices have it.
//!
//! A stage's weights and buffers are sized by [`covey_device::Footprint::stage_bytes`], and its cache
//! by [`covey_cache::CacheLayout::bytes`]. The worker that loads the stage calls the same two
//! functions. This module adds up what several stages take of the memory that they share.
//!
//! Each device's `free_bytes` is a *budget*, and a stage counts against up to three of them:
//!
//! - All of the stage counts against its own device's budget.
//! - All of it also counts against that of the first device of its memory pool.
//! - Its `host_bytes` count against that of its node's host device.
//!
//! A tensor group is full as soon as any of its ranks is. Layers therefore count against its budget
//! as if every rank were as full as the fullest.

use std::ops::Range;

use crate::problem::{Problem, RankMemory, Stage};

/// Some stages do not fit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The memory that `closest` lacks, summed over its devices.
    pub bytes: u64,
    /// Of the pipelines that were tried, the one that lacks the least.
    pub closest: Vec<Stage>,
}

impl Problem {
    /// Returns the size of some layers' weights on a device, with the head if they are the last.
    pub fn weight_bytes(&self, device: usize, layers: Range<usize>) -> u64 {
        self.footprint_bytes(device, layers) - self.footprint_bytes(device, 0..0)
    }

    /// Returns the size of some layers' cache, once that is full.
    pub fn kv_bytes(&self, layers: Range<usize>) -> u64 {
        self.kv_bytes[layers].iter().copied().fold(0, u64::saturating_add)
    }

    /// Returns what any stage needs on a device, beside weights and their cache.
    pub fn overhead_bytes(&self, device: usize) -> u64 {
        self.footprint_bytes(device, 0..0).saturating_add(self.kv_copy_bytes)
    }

    /// Returns what some stages take of a device's budget. Each stage has buffers of its own, even
    /// beside another on the same device. A stage with no layers stands for an expert worker.
    pub fn used_bytes(&self, budget: usize, stages: &[Stage]) -> u64 {
        let mut bytes = self.devices[budget].reserved_bytes;
        let mut add = |more: u64| bytes = bytes.saturating_add(more);
        for Stage { device, layers } in stages {
            let costs = &self.devices[*device];
            if costs.host == budget {
                add(costs.footprint.host_bytes);
            }
            if *device == budget || costs.pool == budget {
                add(self.held_bytes(*device, layers.clone()));
                add(self.overhead_bytes(*device));
            }
        }
        bytes
    }

    /// Returns the budgets that some stages count against, in ascending order.
    pub fn budgets(&self, stages: &[Stage]) -> Vec<usize> {
        let of_stage = |stage: &Stage| {
            let costs = &self.devices[stage.device];
            [stage.device, costs.pool, costs.host]
        };
        let mut budgets: Vec<_> = stages.iter().flat_map(of_stage).collect();
        budgets.sort_unstable();
        budgets.dedup();
        budgets
    }

    /// Gives the stages back if they fit. A device has no room for layers that it cannot run.
    pub fn check_memory(&self, stages: Vec<Stage>) -> Result<Vec<Stage>, Shortfall> {
        let mut bytes: u64 = 0;
        for budget in self.budgets(&stages) {
            let used_bytes = self.used_bytes(budget, &stages);
            bytes =
                bytes.saturating_add(used_bytes.saturating_sub(self.devices[budget].free_bytes));
        }
        for Stage { device, layers } in &stages {
            if !self.can_run(*device, layers.clone()) {
                bytes = bytes.saturating_add(self.held_bytes(*device, layers.clone()).max(1));
            }
        }
        if bytes == 0 { Ok(stages) } else { Err(Shortfall { bytes, closest: stages }) }
    }

    /// Returns what a device has left for weights and cache, beside the stages of other devices. It
    /// is negative if even the overhead is too much. Floats are exact below 8 PiB.
    pub fn room_beside(&self, device: usize, others: &[Stage]) -> f64 {
        let costs = &self.devices[device];
        let left_in = |budget: usize| {
            let host_bytes = if budget == costs.host { costs.footprint.host_bytes } else { 0 };
            self.devices[budget].free_bytes as f64
                - self.used_bytes(budget, others) as f64
                - host_bytes as f64
        };
        let mut room = left_in(device).min(left_in(costs.pool));
        let left_in_host = left_in(costs.host);
        if left_in_host < 0.0 {
            room = room.min(left_in_host);
        }
        room - self.overhead_bytes(device) as f64
    }

    /// Returns what a device has for weights and cache if it is the only one in use.
    pub fn room(&self, device: usize) -> f64 {
        self.room_beside(device, &[])
    }

    /// Returns the size of some layers' weights and cache on a device.
    pub fn held_bytes(&self, device: usize, layers: Range<usize>) -> u64 {
        let fullness = |rank| {
            self.rank_held_bytes(rank, layers.clone()) as f64 / self.rank_room(rank).max(1.0)
        };
        match self.devices[device].ranks.iter().map(fullness).reduce(f64::max) {
            Some(fullest) => (fullest * self.room(device).max(1.0)).ceil() as u64,
            None => self.weight_bytes(device, layers.clone()).saturating_add(self.kv_bytes(layers)),
        }
    }

    /// Returns the size of a rank's share of some layers' weights, and of the head if they are the
    /// last.
    pub fn rank_weight_bytes(&self, rank: &RankMemory, layers: Range<usize>) -> u64 {
        let bytes = |layers| rank.footprint.stage_bytes(layers, self.has_mtp_head, None);
        bytes(layers) - bytes(0..0)
    }

    /// Returns the size of a rank's share of some layers' cache, once that is full.
    pub fn rank_kv_bytes(&self, rank: &RankMemory, layers: Range<usize>) -> u64 {
        let each = layers.map(|layer| part_of(self.kv_bytes[layer], rank.kv_shares[layer]));
        each.fold(0, u64::saturating_add)
    }

    /// Returns the size of a rank's share of some layers' weights and cache.
    pub fn rank_held_bytes(&self, rank: &RankMemory, layers: Range<usize>) -> u64 {
        let weight_bytes = self.rank_weight_bytes(rank, layers.clone());
        weight_bytes.saturating_add(self.rank_kv_bytes(rank, layers))
    }

    /// Returns what a rank has for weights and cache. It is negative if even its buffers are too much.
    pub fn rank_room(&self, rank: &RankMemory) -> f64 {
        rank.free_bytes as f64 - rank.reserved_bytes as f64 - self.rank_overhead_bytes(rank) as f64
    }

    /// Returns what a group's stages take of each of its ranks' memory.
    pub fn rank_used_bytes(&self, group: usize, stages: &[Stage]) -> Vec<u64> {
        let used_bytes = |rank: &RankMemory| {
            let own = stages.iter().filter(|stage| stage.device == group);
            let held = own.map(|stage| self.rank_held_bytes(rank, stage.layers.clone()));
            let each = held.map(|bytes| bytes.saturating_add(self.rank_overhead_bytes(rank)));
            each.fold(rank.reserved_bytes, u64::saturating_add)
        };
        self.devices[group].ranks.iter().map(used_bytes).collect()
    }

    fn rank_overhead_bytes(&self, rank: &RankMemory) -> u64 {
        let copy_bytes = match self.kv_copy_bytes {
            0 => 0,
            bytes => part_of(bytes, rank.kv_shares.iter().copied().fold(0.0, f64::max)),
        };
        let buffer_bytes = rank.footprint.stage_bytes(0..0, false, None);
        buffer_bytes.saturating_add(rank.footprint.host_bytes).saturating_add(copy_bytes)
    }

    /// Returns the size on a device of all the layers before each layer, and then of the model.
    pub fn bytes_before(&self, device: usize) -> Vec<f64> {
        let each = self.all_layers().map(|layer| self.held_bytes(device, layer..layer + 1));
        running_totals(each.map(|bytes| bytes as f64))
    }

    fn footprint_bytes(&self, device: usize, layers: Range<usize>) -> u64 {
        let costs = &self.devices[device];
        costs.footprint.stage_bytes(layers, self.has_mtp_head, costs.expert_cache_bytes)
    }
}

fn part_of(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share).ceil() as u64
}

/// Returns 0, and then the sum up to and including each value.
pub fn running_totals(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let totals = values.scan(0.0, |total, value| {
        *total += value;
        Some(*total)
    });
    [0.0].into_iter().chain(totals).collect()
}
