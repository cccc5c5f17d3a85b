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

use std::ops::Range;

use crate::problem::{Problem, Stage};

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
        self.weight_bytes(device, layers.clone()).saturating_add(self.kv_bytes(layers))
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

/// Returns 0, and then the sum up to and including each value.
pub fn running_totals(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let totals = values.scan(0.0, |total, value| {
        *total += value;
        Some(*total)
    });
    [0.0].into_iter().chain(totals).collect()
}
