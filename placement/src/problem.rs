//! The placement problem once the KV pool and the MTP head are fixed, as tables for the search.
//!
//! A [`Request`](crate::Request) gives rise to many of these. Here a device is an index.

use std::{collections::BTreeSet, ops::Range, rc::Rc};

use covey_device::Footprint;

use crate::cluster::{self, LayerSupport, LayerTime};

/// Consecutive layers on one of [`Problem::devices`].
pub type Stage = cluster::Stage<usize>;

/// Which devices should run which layers?
///
/// There is at least one layer and one device. Every device has an entry for each layer, and every
/// pair of devices has a link.
#[derive(Clone, Debug)]
pub struct Problem {
    pub devices: Vec<DeviceCosts>,
    /// The link between each pair of devices, as `links[from][to]`.
    pub links: Vec<Vec<Link>>,
    /// The size of each layer's cache, once that is full.
    pub kv_bytes: Vec<u64>,
    /// The size of the copies that any stage may keep of the KV that earlier layers share with it.
    pub kv_copy_bytes: u64,
    /// Whether the last stage holds the MTP head.
    pub has_mtp_head: bool,
    /// The size of one token's activations between two stages.
    pub activation_bytes: u64,
    pub workload: Workload,
    /// Whether the stages must use as many nodes as they can, even where fewer would be faster.
    pub must_spread: bool,
    /// The stages whose weights the devices already hold, in order. They need not cover the model.
    pub previous: Vec<Stage>,
}

/// What the search needs of one [`Device`](crate::Device) and of its node. A tensor group is one such
/// device, whose sizes are the sums of its ranks'.
#[derive(Clone, Debug)]
pub struct DeviceCosts {
    /// The host device of its node, whose `free_bytes` is the node's main memory.
    pub host: usize,
    /// The first device of its memory pool, whose `free_bytes` is the size of that pool.
    pub pool: usize,
    pub free_bytes: u64,
    /// The part of `free_bytes` that the model takes whether or not the device gets work.
    pub reserved_bytes: u64,
    pub footprint: Footprint,
    /// Its memory for routed experts, if they are held apart from their layers.
    pub expert_cache_bytes: Option<u64>,
    pub layer_times: Vec<LayerTime>,
    pub layer_support: Vec<LayerSupport>,
    pub head_us: f64,
    pub readback_us: f64,
    /// The round trip to the scheduler, which is 0 on the scheduler's own node.
    pub scheduler_round_trip_us: f64,
    /// What its node would first have to fetch of each layer. It is empty if the node has them all.
    pub missing_bytes: Vec<u64>,
    /// The rate at which it reads experts from disk. It is `None` without an expert store.
    pub disk_bytes_per_second: Option<f64>,
    pub is_forced: bool,
    /// Whether its KV pool takes all of its memory at once.
    pub preallocates_pool: bool,
    /// The memory of each rank, if it is a tensor group.
    pub ranks: Rc<[RankMemory]>,
}

/// What a rank of a tensor group has of memory, and what its share of the model takes.
#[derive(Clone, Debug)]
pub struct RankMemory {
    pub free_bytes: u64,
    /// The part of `free_bytes` that the model takes whether or not the rank gets work.
    pub reserved_bytes: u64,
    pub footprint: Footprint,
    /// The part of each layer's cache that it holds, from 0 to 1.
    pub kv_shares: Vec<f64>,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The time of a small message there and back.
    pub round_trip_us: f64,
    /// The rate of a large message. It is positive.
    pub bytes_per_second: f64,
}

/// The request that plans are compared on.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// How many such requests run at once. It is positive.
    pub streams: u32,
    pub prompt_tokens: u32,
    /// The size of the chunks in which the prompt passes through a pipeline.
    pub chunk_tokens: u32,
    pub output_tokens: u32,
    /// How the answer is drafted, when the request runs alone.
    pub drafts: Option<Drafts>,
}

/// Drafted tokens, which are verified in runs. Enough runs are in flight to fill the stages.
#[derive(Clone, Copy, Debug)]
pub struct Drafts {
    /// The chance that a drafted token is right. It is below 1.
    pub acceptance: f64,
    /// The tokens of one run.
    pub rows: u32,
}

impl Problem {
    pub fn layer_count(&self) -> usize {
        self.kv_bytes.len()
    }

    pub fn all_layers(&self) -> Range<usize> {
        0..self.layer_count()
    }

    pub fn all_devices(&self) -> Range<usize> {
        0..self.devices.len()
    }

    /// Returns the host device of a device's node, which may be the device itself.
    pub fn host(&self, device: usize) -> usize {
        self.devices[device].host
    }

    pub fn is_host(&self, device: usize) -> bool {
        self.host(device) == device
    }

    /// Returns the nodes of some devices, each as its host device.
    pub fn hosts(&self, devices: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        devices.into_iter().map(|device| self.host(device)).collect()
    }

    /// Says whether a device is on the same node as one of `others`.
    pub fn shares_node(&self, device: usize, others: &[usize]) -> bool {
        others.iter().any(|&other| self.host(other) == self.host(device))
    }

    /// Says whether a device can be an expert worker. A node's calls go to its host device.
    pub fn can_serve_experts(&self, device: usize) -> bool {
        self.is_host(device) && self.devices[device].disk_bytes_per_second.is_some()
    }

    /// Says whether a device can run a stage of these layers.
    pub fn can_run(&self, device: usize, layers: Range<usize>) -> bool {
        let costs = &self.devices[device];
        costs.layer_support[layers].iter().all(|support| match support {
            LayerSupport::Whole => true,
            LayerSupport::TrunkOnly => costs.expert_cache_bytes.is_some(),
            LayerSupport::None => false,
        })
    }

    /// Returns, for each layer at which a stage on `device` might start, the furthest that it can
    /// end. There is one more entry, for the end of the model.
    pub fn furthest_ends(&self, device: usize) -> Vec<usize> {
        let count = self.layer_count();
        let mut ends = vec![count; count + 1];
        for start in (0..count).rev() {
            let can_start = self.can_run(device, start..start + 1);
            ends[start] = if can_start { ends[start + 1] } else { start };
        }
        ends
    }

    /// Says whether some stages are a pipeline of the whole model that their devices can run.
    pub fn is_pipeline(&self, stages: &[Stage]) -> bool {
        let mut next_layer = 0;
        for stage in stages {
            if stage.layers.start != next_layer || !self.can_run(stage.device, stage.layers.clone())
            {
                return false;
            }
            next_layer = stage.layers.end;
        }
        next_layer == self.layer_count()
    }
}

impl DeviceCosts {
    /// Returns the summed times of some layers.
    pub fn time(&self, layers: Range<usize>) -> LayerTime {
        let layers = &self.layer_times[layers];
        LayerTime {
            decode_us: layers.iter().map(|layer| layer.decode_us).sum(),
            prefill_us: layers.iter().map(|layer| layer.prefill_us).sum(),
        }
    }
}

impl Link {
    /// The link between two devices of one node.
    pub const LOCAL: Self = Self { round_trip_us: 0.0, bytes_per_second: f64::INFINITY };

    /// Returns how long `bytes` occupy the link.
    pub fn sending_us(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_second * 1e6
    }

    /// Returns the time from the first of `bytes` leaving to the last arriving.
    pub fn crossing_us(&self, bytes: f64) -> f64 {
        self.round_trip_us / 2.0 + self.sending_us(bytes)
    }
}

/// Returns the devices of some stages, in order. A token visits them and returns to the scheduler,
/// so such an order is called a *ring*.
pub fn ring_of(stages: &[Stage]) -> Vec<usize> {
    stages.iter().map(|stage| stage.device).collect()
}
