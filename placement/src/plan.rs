//! The planner's answer when the model can be placed. It holds figures, and no words.

use std::{collections::BTreeMap, ops::Range};

use covey_cache::CacheLayout;
use covey_model::RankLimit;

use crate::{
    cluster::{DeviceId, NodeId},
    refusal::{Exclusion, Refusal},
};

/// Where a model runs, what that takes, and how fast it should be.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The pipeline, in order. The stages cover the model.
    pub stages: Vec<PlannedStage>,
    /// The length of the longest sequence. The KV pool holds less only while memory is short.
    pub context: u32,
    /// The cache groups that every stage holds for its layers.
    pub cache: CacheLayout,
    /// The fewest KV pages that the model could serve with.
    pub min_kv_pages: u32,
    /// Whether the last stage holds the MTP head.
    pub has_mtp_head: bool,
    /// Whether the plan takes over the KV of [`Request::running`](crate::Request::running).
    pub keeps_kv: bool,
    /// Whether a later plan could take over this plan's KV.
    pub can_migrate_kv: bool,
    /// Where the routed experts are, if they are held apart from their layers.
    pub experts: Option<ExpertPlan>,
    /// What the plan takes of each device's `free_bytes`. A memory pool is counted under its first
    /// device.
    pub memory: BTreeMap<DeviceId, MemoryUse>,
    /// How the nodes get their weights.
    pub weights: WeightPlan,
    /// Its predicted speed.
    pub forecast: Forecast,
    /// Each device that has no work, with the reason.
    pub unused: Vec<UnusedDevice>,
    /// What its user should know about its context and its KV pool.
    pub kv_notes: Vec<KvNote>,
    /// What else its user should know.
    pub notes: Vec<Note>,
}

/// One stage of a plan.
#[derive(Clone, Debug)]
pub struct PlannedStage {
    /// The devices that run it together, in order. An ordinary stage has one.
    pub ranks: Vec<PlannedRank>,
    /// Its layers. There is at least one.
    pub layers: Range<usize>,
    /// Its predicted share of the time of one decoded token.
    pub decode_us: f64,
    /// The part of that time which goes to gathers between its ranks.
    pub gather_us: f64,
    /// The routed experts that its device holds. A dense model has none, and neither has a plan with
    /// a tensor group, whose ranks hold some rows of every expert.
    pub experts: Option<ExpertTotals>,
}

/// One device's part of a stage.
#[derive(Clone, Copy, Debug)]
pub struct PlannedRank {
    /// The device.
    pub device: DeviceId,
    /// Its share, as a positive weight among those of the stage's ranks.
    pub share: u32,
    /// The size of the weights that it keeps in memory, routed experts included.
    pub weight_bytes: u64,
    /// The size of its part of the layers' cache, once that is full.
    pub kv_bytes: u64,
}

impl PlannedStage {
    /// Returns the device of its first rank, which takes the steps and samples.
    pub fn first_device(&self) -> DeviceId {
        self.ranks[0].device
    }
}

/// A plan's predicted speed for one stream at a short context.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Forecast {
    /// The time from one decoded token to the next.
    pub token_us: f64,
    /// The time that one more row adds to a step.
    pub row_us: f64,
    /// The speed of the prefill of a prompt of 512 tokens.
    pub prefill_tokens_per_second: f64,
}

impl Forecast {
    /// Returns the speed of decoding.
    pub fn tokens_per_second(&self) -> f64 {
        1e6 / self.token_us
    }
}

/// The memory that a plan takes on one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUse {
    /// All that it takes, once its cache is full.
    pub bytes: u64,
    /// What each page of the KV pool adds to that.
    pub bytes_per_kv_page: u64,
}

/// Where the routed experts are when they are held apart from their layers. Experts are numbered
/// through the first layer, then through the second, and so on.
#[derive(Clone, Debug)]
pub struct ExpertPlan {
    /// The expert group of each stage. The stage's own device is its first member.
    pub groups: Vec<Vec<ExpertGroupMember>>,
    /// The experts of each device that is in any group.
    pub shares: Vec<ExpertShare>,
    /// How often each expert is expected to be selected, on the scale of its history.
    pub heat: Vec<f32>,
    /// Whether every member must get work, even where that is slower.
    pub is_forced: bool,
}

/// What it costs a stage to have one device compute experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroupMember<D = DeviceId> {
    /// The device.
    pub device: D,
    /// The time of a call of any size.
    pub call_us: f64,
    /// The time of an expert's first row.
    pub expert_us: f64,
    /// The time of each further row.
    pub row_us: f64,
}

/// The experts that one device may be asked to compute.
#[derive(Clone, Debug)]
pub struct ExpertShare<D = DeviceId> {
    /// The device.
    pub device: D,
    /// The experts' numbers, in ascending order.
    pub experts: Vec<u32>,
    /// Their size.
    pub bytes: u64,
    /// The device's memory for them. The rest stay on its node's disk.
    pub cache_bytes: u64,
}

/// The count and size of the routed experts that a device holds.
#[derive(Clone, Copy, Debug)]
pub struct ExpertTotals {
    /// How many they are.
    pub count: u32,
    /// Their size.
    pub bytes: u64,
    /// The device's memory for them.
    pub cache_bytes: u64,
}

impl<D> ExpertShare<D> {
    /// Returns the share's count and size.
    pub fn totals(&self) -> ExpertTotals {
        let count = self.experts.len() as u32;
        ExpertTotals { count, bytes: self.bytes, cache_bytes: self.cache_bytes }
    }
}

/// How the nodes of a plan get their weights.
#[derive(Clone, Debug, Default)]
pub struct WeightPlan {
    /// The nodes that open the model's source. The others fetch pieces.
    pub readers: Vec<NodeId>,
    /// An entry for each node that keeps weights in its cache.
    pub transfers: Vec<Transfer>,
    /// The stages whose weights each node also fetches, to run them if another node is lost.
    pub spare_copies: BTreeMap<NodeId, Vec<Range<usize>>>,
    /// Whether the model outlives the loss of any one node, once the spare copies are there.
    pub is_protected: bool,
}

/// What a plan writes to one node's disk.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The node.
    pub node: NodeId,
    /// What it downloads before the plan can serve.
    pub download_bytes: u64,
    /// What its part takes on its disk.
    pub disk_bytes: u64,
    /// What its spare copies take beside that.
    pub spare_bytes: u64,
}

impl WeightPlan {
    /// Returns what all nodes download before the plan can serve.
    pub fn download_bytes(&self) -> u64 {
        let each = self.transfers.iter().map(|transfer| transfer.download_bytes);
        each.fold(0, u64::saturating_add)
    }
}

/// A device that has no work in a plan.
#[derive(Clone, Copy, Debug)]
pub struct UnusedDevice {
    /// The device. A host device stands for its whole node.
    pub device: DeviceId,
    /// Why it has none.
    pub reason: Unused,
}

/// Why a device has no work.
#[derive(Clone, Copy, Debug)]
pub enum Unused {
    /// The search did not consider it.
    Excluded(Exclusion),
    /// The user's cut does not name it.
    NotInCut,
    /// It would be faster, but this forced device has the layers.
    Outranked(DeviceId),
    /// The plan has tensor groups, and it is in none of them.
    NoRank(NoRank),
    /// It would not help. At least one of the first two reasons is given.
    NoHelp {
        /// Why it has no stage.
        as_stage: Option<NoStage>,
        /// Why it is no expert worker, if it could have been one.
        as_worker: Option<NoWorker>,
        /// What kept the planner from trying it in a tensor group with the plan's nodes.
        as_rank: Option<NoRank>,
    },
}

/// Why a device is not a rank of a tensor group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoRank {
    /// It cannot be one.
    Unsupported,
    /// The group has as many ranks as the model's shapes allow.
    Shapes(RankLimit),
    /// Other programs interrupt it, and every gather would wait for them.
    Interrupted {
        /// The share of its time that they take.
        share: f64,
    },
    /// Its link to this node crosses Wi-Fi.
    Wireless(NodeId),
    /// Its link to this node has not been measured.
    Unmeasured(NodeId),
    /// It would take turns with this node on the cores of their computer.
    SharedCores(NodeId),
    /// No group with it fits.
    NoFit {
        /// The memory that it has.
        free_bytes: u64,
    },
    /// No group with it is enough faster to be worth it.
    NoGain,
}

/// Why a device has no stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoStage {
    /// It supports none of the layers.
    Unsupported,
    /// It cannot hold any stage.
    TooSmall {
        /// What the smallest stage would take on it.
        needed_bytes: u64,
        /// What it has.
        free_bytes: u64,
    },
    /// The plan already has a stage for each layer.
    NoLayerLeft,
    /// No plan that was tried with it fits.
    NoFit {
        /// The memory that it has.
        free_bytes: u64,
    },
    /// The best plan that was tried with it is slower, or is not enough faster to be worth it.
    NoGain {
        /// That plan's time for a request, over the chosen plan's.
        time_ratio: f64,
        /// What that plan adds to each token's time between nodes.
        added_travel_us: f64,
        /// The device's time for a token through the whole model, over the chosen stages' time.
        compute_ratio: f64,
    },
}

/// The figures that keep a device from being an expert worker.
#[derive(Clone, Copy, Debug)]
pub struct NoWorker {
    /// How many layers would call it for each token.
    pub layers: usize,
    /// The mean round trip of such a call.
    pub round_trip_us: f64,
    /// The mean time of a layer's experts on the layer's own device.
    pub experts_us: f64,
}

/// Something to know about a plan's context or KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvNote {
    /// The pool holds less than the context, so longer requests wait for more memory.
    ShortOfContext {
        /// The size of the pool.
        kv_tokens: u32,
    },
    /// The stored context is less than the default.
    ContextWasLowered {
        /// The default.
        from: u32,
    },
    /// This plan has chosen less than the default context.
    ContextLowered {
        /// The default.
        from: u32,
        /// What kept it lower.
        limit: PoolLimit,
    },
    /// The pool holds the context, but less than twice that.
    PoolLowered {
        /// The size of the pool.
        kv_tokens: u32,
        /// What kept it lower.
        limit: PoolLimit,
    },
    /// The context is longer than the model was trained on.
    BeyondTraining {
        /// The context that it was trained on.
        trained_context: u32,
    },
    /// The whole context would fit under a packed KV type.
    WouldFitPacked {
        /// An index into [`Model::packed_kv_types`](crate::Model::packed_kv_types).
        kv_type: usize,
    },
}

/// What keeps a KV pool from being larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolLimit {
    /// No plan has the memory for more.
    Memory,
    /// Only a slower plan has the memory for more.
    Speed,
}

/// Something to know about a plan.
#[derive(Clone, Debug)]
pub enum Note {
    /// The model decodes faster than its forecast if its draft model guesses well.
    DraftedSpeed {
        /// The assumed chance that a drafted token is right.
        acceptance: f64,
        /// The mean time of a token at that rate.
        token_us: f64,
    },
    /// A device reads some of its experts from its node's disk.
    ExpertsOnDisk {
        /// The device.
        device: DeviceId,
        /// The size of its experts, and its memory for them.
        experts: ExpertTotals,
        /// The rate of the disk.
        bytes_per_second: f64,
    },
    /// The forecast assumes that a link is slow, because it has not been measured.
    UnmeasuredLink {
        /// The node that sends.
        from: NodeId,
        /// The node that receives.
        to: NodeId,
    },
    /// Without this node, the others could serve only requests that are shorter than the context.
    ShortWithout(NodeId),
    /// Without this node, the others' disks could not hold the model.
    NoDiskWithout(NodeId),
    /// A node's disk has no room for its spare copies.
    NoDiskForSpares {
        /// The node.
        node: NodeId,
        /// What its part and its spare copies would take.
        needed_bytes: u64,
        /// The room that it has.
        room_bytes: u64,
    },
    /// The MTP head would cost too much of the speed or of the KV pool.
    MtpHeadLeftOut,
    /// The user's optional cut is ignored, for this reason.
    CutIgnored(Refusal),
    /// The model must be one tensor group, and is not, for this reason.
    SplitIgnored(Refusal),
    /// The model must be one tensor group, and its shapes allow fewer ranks than there are nodes.
    FewerRanks(RankLimit),
    /// The model must be one tensor group, and no second node can be a rank.
    NoSecondRank,
    /// The user has asked for a group that the planner would not choose, for this reason.
    SlowRank {
        /// The rank that is likely to slow the group down.
        device: DeviceId,
        /// Why it is.
        reason: NoRank,
    },
}
