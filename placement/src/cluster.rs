//! The nodes that a model may be placed on, with their devices, disks and links.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use covey_device::Footprint;

/// The nodes that know the model, and the network between them.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    /// Of two plans that cost the same, the one on the earlier nodes is usually chosen.
    pub nodes: Vec<Node>,
    /// What has been measured of each link, by (near end, far end).
    pub links: BTreeMap<(NodeId, NodeId), LinkMeasurement>,
    /// The node that runs the scheduler, where each token's round trip begins and ends. It need not
    /// be one of `nodes`.
    pub scheduler: NodeId,
    /// Whether other nodes are expected, which may bring weights with them.
    pub awaited: Awaited,
}

/// A node's identity. The planner only compares it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub [u8; 32]);

/// A device's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    /// The node that has the device.
    pub node: NodeId,
    /// The device's number on that node.
    pub number: u32,
}

/// One member of the cluster, which is usually a computer of its own.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Its identity.
    pub id: NodeId,
    /// The devices that may get work. The first one is the node's *host device*, which computes in
    /// main memory. A node with no device only supplies weights to the others.
    pub devices: Vec<Device>,
    /// What the model takes of main memory even if the node gets no work: its tokenizer.
    pub reserved_bytes: u64,
    /// The weights that it has, and its room for more.
    pub disk: Disk,
    /// Whether it has dropped out several times lately.
    pub is_flaky: bool,
    /// The computer that it runs on, if that is known. Several nodes may share one.
    pub machine: Option<Machine>,
}

/// A node's use of the computer that it runs on.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// Nodes with the same id share the computer's cores and its memory bus.
    pub id: u64,
    /// How many threads the node computes with. It is positive.
    pub threads: u32,
    /// The cores that those threads may run on.
    pub cores: BTreeSet<u32>,
}

/// Anything that can run a stage, with what the model costs on it.
#[derive(Clone, Debug, Default)]
pub struct Device {
    /// Its number on its node.
    pub number: u32,
    /// Devices of one node with the same id share their memory.
    pub memory_pool: u32,
    /// The most memory that the model may take through this device. For the first device of a
    /// memory pool, that is also the limit for the whole pool.
    pub free_bytes: u64,
    /// The model's sizes in this device's layouts, with an entry for each layer. A host device
    /// whose footprint has a `split` can be a rank of a tensor group.
    pub footprint: Footprint,
    /// The time of each layer. A layer that the device could not time has zeros.
    pub layer_times: Vec<LayerTime>,
    /// The time to compute one row of logits and sample from it.
    pub head_us: f64,
    /// The time that a stage takes to read a layer's expert choices back from the device.
    pub readback_us: f64,
    /// What it can run of each layer. The last layer's entry covers the head too.
    pub layer_support: Vec<LayerSupport>,
    /// Whether it can run the model's MTP head.
    pub supports_mtp: bool,
    /// The entries of [`Model::packed_kv_types`](crate::Model::packed_kv_types) that it supports.
    pub packed_kv_types: Vec<usize>,
    /// Whether it must get every layer that it can run and hold, even where that is slower.
    pub is_forced: bool,
    /// Whether it can read experts from its node's disk, and compute them for other stages.
    pub has_expert_store: bool,
    /// Whether its KV pool takes memory only as it fills. Otherwise the pool takes it all at once,
    /// and the device has no room for the old and the new pool of a migration.
    pub can_migrate_kv: bool,
    /// The share of the time for which other programs keep it from computing, from 0 to 1.
    pub interrupted_share: f64,
}

/// One layer's times on one device. They are finite and not negative.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerTime {
    /// The time of one token alone.
    pub decode_us: f64,
    /// One token's share of the time of a large batch.
    pub prefill_us: f64,
}

/// What a device can run of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerSupport {
    /// It runs the whole layer.
    Whole,
    /// It runs the layer if another device computes the routed experts.
    TrunkOnly,
    /// It cannot run the layer.
    None,
}

/// What has been measured of one direction of a link. The figures are finite.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkMeasurement {
    /// The time of a small message there and back.
    pub round_trip_us: Option<f64>,
    /// The rate of a large message. It is positive.
    pub bytes_per_second: Option<f64>,
    /// The time of a small message there and back while both ends poll, as ranks do.
    pub polled_round_trip_us: Option<f64>,
    /// How much longer than that one such round trip in ten takes.
    pub jitter_us: f64,
    /// Whether the link crosses Wi-Fi.
    pub is_wireless: bool,
}

/// The nodes that are away and are still expected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Awaited {
    /// No node is expected.
    #[default]
    None,
    /// Some nodes were lost a moment ago, and may come back.
    Lost,
    /// The cluster is starting, and some of its nodes are not up yet.
    Starting,
}

/// What a node has of the model's weights, and how it can get the rest.
///
/// The default is a node that reads the whole model from a file of its own.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    /// How it reaches the model's source.
    pub access: SourceAccess,
    /// What it would download before it could read the source.
    pub download_bytes: u64,
    /// What it would write, in downloads and conversions, before it could read the source.
    pub prepare_bytes: u64,
    /// The room that it has for this model.
    pub room_bytes: u64,
    /// The rate at which it reads experts.
    pub read_bytes_per_second: f64,
    /// The pieces of each layer.
    pub layers: Vec<Pieces>,
    /// The pieces that the first stage needs beside its layers.
    pub embedding: Pieces,
    /// The pieces that the last stage needs beside its layers.
    pub head: Pieces,
    /// The pieces of both ends together, which may share a table.
    pub both_ends: Option<Pieces>,
    /// Whether it has something at the source that is not the model's weights.
    pub has_other_copy: bool,
}

/// How a node reaches a model's source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SourceAccess {
    /// The source is on its disk.
    #[default]
    Local,
    /// The source is a file on a hub, from which it can download any range.
    HubFile,
    /// The source is a checkpoint on a hub, which it must download whole and convert.
    HubCheckpoint,
    /// It cannot reach the source, and gets weights only from other nodes.
    Peers,
}

/// Some pieces of a model's file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces {
    /// Their size.
    pub bytes: u64,
    /// The size of those that the node lacks.
    pub missing_bytes: u64,
}

/// Consecutive layers on one device. Inside the search, `D` is an index in place of an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage<D = DeviceId> {
    /// The device that runs them.
    pub device: D,
    /// The layers.
    pub layers: Range<usize>,
}

/// A device that holds a share of each of a stage's layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StageRank {
    /// The device.
    pub device: DeviceId,
    /// Its share, as a positive weight among those of the stage's ranks.
    pub share: u32,
}

/// A stage of an earlier plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldStage {
    /// Its ranks, in order. An ordinary stage has one.
    pub ranks: Vec<StageRank>,
    /// Its layers.
    pub layers: Range<usize>,
}

impl HeldStage {
    /// Returns a stage that one device runs alone.
    pub fn on(device: DeviceId, layers: Range<usize>) -> Self {
        Self { ranks: vec![StageRank { device, share: 1 }], layers }
    }

    /// Says whether one of its ranks is on a node.
    pub fn uses(&self, node: NodeId) -> bool {
        self.ranks.iter().any(|rank| rank.device.node == node)
    }
}

impl Node {
    /// Returns the id of its host device, if it takes work.
    pub fn host_device(&self) -> Option<DeviceId> {
        let host = self.devices.first()?;
        Some(DeviceId { node: self.id, number: host.number })
    }
}

impl Cluster {
    /// Returns what the near end has measured of a link, with the far end's figures in the gaps.
    pub(crate) fn measurement(&self, from: NodeId, to: NodeId) -> LinkMeasurement {
        let near = self.links.get(&(from, to)).copied().unwrap_or_default();
        let far = self.links.get(&(to, from)).copied().unwrap_or_default();
        LinkMeasurement {
            round_trip_us: near.round_trip_us.or(far.round_trip_us),
            bytes_per_second: near.bytes_per_second.or(far.bytes_per_second),
            polled_round_trip_us: near.polled_round_trip_us.or(far.polled_round_trip_us),
            jitter_us: near.jitter_us.max(far.jitter_us),
            is_wireless: near.is_wireless || far.is_wireless,
        }
    }
}
