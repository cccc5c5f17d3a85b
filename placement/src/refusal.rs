//! The planner's answer when the model cannot be placed. It holds figures, and no words.

use std::collections::BTreeMap;

use covey_model::RankLimit;

use crate::cluster::{DeviceId, NodeId};

/// Why there is no plan.
#[derive(Clone, Debug)]
pub enum Refusal {
    /// No device is left to choose from.
    NoDevice {
        /// The devices that the planner itself left out.
        excluded: Exclusions,
    },
    /// The model must be split by experts, and has none.
    NoExperts,
    /// The user's cut cannot be followed.
    Cut(CutError),
    /// The model does not fit in memory.
    Memory(Box<MemoryShortfall>),
    /// The nodes cannot get the weights.
    Weights(WeightsError),
    /// Every plan needs a large download, which the nodes that are awaited may make needless. The
    /// caller should ask again when they have come, or are no longer awaited.
    Premature {
        /// What the best plan would download.
        download_bytes: u64,
    },
}

/// The devices that a search does not consider. A host device stands for its whole node.
pub type Exclusions = BTreeMap<DeviceId, Exclusion>;

/// Why a search does not consider a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// Its node keeps dropping out, and the others can do without it.
    Flaky,
    /// Its node would download weights that an awaited node may have.
    WouldDownload,
    /// Its node runs the first stage of the model that this one drafts for.
    RunsTargetModel,
    /// Its node's part of the weights is too large for that node's disk.
    NoDiskRoom {
        /// What the part takes.
        needed_bytes: u64,
        /// The room that the node has.
        room_bytes: u64,
    },
    /// Any stage on it needs more of its node's main memory than is free.
    NoHostMemory {
        /// What a stage needs there.
        needed_bytes: u64,
        /// What is free there.
        free_bytes: u64,
    },
}

/// What is wrong with a user's cut. Each `entry` is an index into its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CutError {
    /// The entries do not add up to the model's layers.
    WrongTotal {
        /// What they add up to.
        layers: u64,
    },
    /// An entry names a device that cannot be used.
    Unavailable {
        /// The entry.
        entry: usize,
        /// The reason, unless the cluster has no such device.
        exclusion: Option<Exclusion>,
    },
    /// An entry names a device that an earlier entry uses.
    Repeated {
        /// The later entry.
        entry: usize,
    },
    /// An entry has no layer.
    Empty {
        /// The entry.
        entry: usize,
    },
    /// An entry gives a device a layer that the device cannot run.
    Unsupported {
        /// The entry.
        entry: usize,
        /// The device.
        device: DeviceId,
        /// The first such layer.
        layer: usize,
    },
    /// An entry's group has a device that cannot be a rank.
    NoRank {
        /// The device.
        device: DeviceId,
    },
    /// An entry's group has more ranks than the model's shapes allow.
    TooManyRanks {
        /// The entry.
        entry: usize,
        /// What the shapes allow.
        limit: RankLimit,
    },
    /// The cut has a tensor group, and the model must also be split by experts.
    GroupWithExperts,
}

/// How far a model is from fitting with its smallest KV pool, and what would make it fit.
#[derive(Clone, Debug)]
pub struct MemoryShortfall {
    /// The memory that the closest plan lacks.
    pub bytes: u64,
    /// The size of the weights that must be in memory.
    pub weight_bytes: u64,
    /// Whether that leaves out routed experts, which may stay on disk in a plan without tensor groups.
    pub leaves_experts_out: bool,
    /// The size of the cache.
    pub kv_bytes: u64,
    /// The tokens in the KV pool.
    pub kv_tokens: u32,
    /// The devices that the closest plan overfills.
    pub overfilled: Vec<Overfilled>,
    /// The devices that were considered.
    pub devices: Vec<DeviceId>,
    /// The devices that were not.
    pub excluded: Exclusions,
    /// Whether the model would fit if it were not for the user's cut.
    pub fits_without_cut: bool,
    /// Whether the model would fit if it did not have to be one tensor group.
    pub fits_without_split: bool,
    /// The largest KV pool that would fit, if any would.
    pub fitting_kv_tokens: Option<u32>,
    /// The largest of [`Model::packed_kv_types`](crate::Model::packed_kv_types) that would fit.
    pub fitting_kv_type: Option<usize>,
}

/// A device that a plan needs more of than it has.
#[derive(Clone, Copy, Debug)]
pub struct Overfilled {
    /// The device.
    pub device: DeviceId,
    /// What the plan takes on it.
    pub needed_bytes: u64,
    /// What it has.
    pub free_bytes: u64,
}

/// Why the nodes cannot get a model's weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WeightsError {
    /// A node reaches the source, but its disk has no room to download and convert it.
    NoRoomToPrepare {
        /// The node.
        node: NodeId,
        /// What the download and the conversion take.
        needed_bytes: u64,
        /// The room that the node has.
        room_bytes: u64,
    },
    /// No node reaches the source, and no node has these parts of the model.
    Missing {
        /// The missing layers, in ascending order.
        layers: Vec<usize>,
        /// Whether the embedding is missing.
        embedding: bool,
        /// Whether the head is missing.
        head: bool,
        /// The node whose failure to read the source says the most.
        witness: Option<NodeId>,
    },
}
