//! A plan as the leader keeps it: the message for the workers, and the figures that it acts on.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use covey_actors::kv_wire;
use covey_cache::CacheLayout;
use covey_placement::{self as placement, Forecast};
use covey_proto::{
    DeviceId, NodeId, admin,
    peer::{
        Drafting, ExpertGroup, ExpertGroupMember, ExpertHits, ExpertPlan, ExpertShare,
        ModelRevision, Plan, PlannedStage, StageRank,
    },
};

use super::gathered::{Gathered, wire_device, wire_node};

/// A plan, and what follows from it.
#[derive(Clone, Debug)]
pub struct Planned {
    /// What the stage workers are told.
    pub plan: Plan,
    /// What users are shown. It is only for display, and no decision may depend on it.
    pub summary: admin::Model,
    /// The plan's predicted speed.
    pub forecast: Forecast,
    /// The cache groups of `plan`.
    pub cache: CacheLayout,
    /// How many sequences may run at once.
    pub parallel: u32,
    /// Token ids are below this number.
    pub vocabulary_size: u32,
    /// The flags for speculative decoding.
    pub drafting: Drafting,
    /// The memory that the plan takes on each device. That of device 0 is all that the plan takes of
    /// its node's main memory.
    pub bytes: BTreeMap<DeviceId, u64>,
    /// What the wide layout takes beyond that memory. Another model may claim it.
    pub wide_bytes: BTreeMap<DeviceId, u64>,
    /// What the KV pool takes of `bytes`.
    pub pool: PoolCost,
    /// What all nodes download before the plan can serve.
    pub download_bytes: u64,
    /// The stages whose weights each node fetches as spare copies.
    pub spares: BTreeMap<NodeId, Vec<Range<usize>>>,
    /// Whether the plan takes over the KV of the one that it replaces.
    pub keeps_kv: bool,
    /// Whether a later plan, or the next coordinator, can take over this plan's KV.
    pub can_migrate_kv: bool,
}

/// What a plan's KV pool takes, and how far it could be lowered.
#[derive(Clone, Debug)]
pub struct PoolCost {
    /// The size of the pool.
    pub pages: u32,
    /// The fewest pages that the model can serve with.
    pub min_pages: u32,
    /// The memory that each page takes on each device.
    pub page_bytes: BTreeMap<DeviceId, u64>,
}

impl PoolCost {
    /// Returns the pages that the pool keeps when it is asked to keep at most `max_pages`.
    pub fn pages_within(&self, max_pages: u32) -> u32 {
        self.pages.min(max_pages.max(self.min_pages))
    }

    /// Returns the memory that the pool then frees, on the devices where it frees any.
    pub fn bytes_beyond(&self, max_pages: u32) -> BTreeMap<DeviceId, u64> {
        let pages = u64::from(self.pages - self.pages_within(max_pages));
        let freed = |(&device, bytes): (&DeviceId, &u64)| (device, bytes.saturating_mul(pages));
        self.page_bytes.iter().map(freed).filter(|&(_, bytes)| bytes > 0).collect()
    }
}

impl Planned {
    pub(super) fn new(gathered: &Gathered, plan: &placement::Plan, summary: admin::Model) -> Self {
        let mut bytes = BTreeMap::new();
        let mut page_bytes = BTreeMap::new();
        for (&device, used) in &plan.memory {
            bytes.insert(wire_device(device), used.bytes);
            page_bytes.insert(wire_device(device), used.bytes_per_kv_page);
        }
        let spares = plan.weights.spare_copies.iter();
        Self {
            plan: wire_plan(gathered, plan),
            summary,
            forecast: plan.forecast,
            cache: plan.cache.clone(),
            parallel: gathered.request.constraints.parallel,
            vocabulary_size: gathered.profile.vocabulary_size,
            drafting: gathered.input.options.drafting.clone().unwrap_or_default(),
            bytes,
            wide_bytes: BTreeMap::new(),
            pool: PoolCost {
                pages: plan.cache.kv_pages(),
                min_pages: plan.min_kv_pages,
                page_bytes,
            },
            download_bytes: plan.weights.download_bytes(),
            spares: spares.map(|(&node, stages)| (wire_node(node), stages.clone())).collect(),
            keeps_kv: plan.keeps_kv,
            can_migrate_kv: plan.can_migrate_kv,
        }
    }

    /// Says whether another plan gives the same nodes the same work, and has no more room for a
    /// sequence.
    pub fn is_placed_as(&self, other: &Self) -> bool {
        let own = &self.plan;
        let other = &other.plan;
        own.stages == other.stages
            && own.nodes() == other.nodes()
            && own.experts.is_some() == other.experts.is_some()
            && own.model_revision().id == other.model_revision().id
            && own.context == other.context
            && own.capacity() >= other.capacity()
    }

    /// Takes from a newer plan with the same placement what it says of the cluster around it.
    pub fn refresh(&mut self, newer: Self) {
        if newer.pool.pages == self.pool.pages {
            self.summary.notes = newer.summary.notes;
        }
        self.summary.protected = newer.summary.protected;
        self.summary.faster_links = newer.summary.faster_links;
        self.summary.unused = newer.summary.unused;
        self.summary.transfers = newer.summary.transfers;
        self.plan.model_revision = newer.plan.model_revision;
        self.download_bytes = newer.download_bytes;
        self.spares = newer.spares;
        for (device, bytes) in newer.bytes {
            self.bytes.entry(device).or_insert(bytes);
        }
    }

    /// Returns a digest of all in the plan that decides a request's tokens. Placement and the sizes
    /// of the pools do not.
    pub fn settings_digest(&self) -> Bytes {
        let model_revision = self.plan.model_revision();
        let mut hasher = blake3::Hasher::new();
        hasher.update(&model_revision.header_digest).update(&model_revision.id);
        hasher.update(kv_type_name(&self.plan.kv_type).as_bytes());
        hasher.update(&[self.plan.has_long_rope.into()]);
        Bytes::copy_from_slice(hasher.finalize().as_bytes())
    }

    /// Returns the summary, with the hits that each holder of experts has counted.
    pub fn summary_with_hits(&self, hits: &[ExpertHits]) -> admin::Model {
        let hits_on = |device: DeviceId| hits.iter().find(|own| own.device_id() == device).copied();
        let mut summary = self.summary.clone();
        for (shown, stage) in summary.stages.iter_mut().zip(&self.plan.stages) {
            if let Some(holder) = &mut shown.experts {
                holder.hits = hits_on(stage.first_device());
            }
        }
        let groups = self.plan.experts.iter().flat_map(|experts| &experts.expert_groups);
        let called: Vec<_> = groups.flat_map(|group| group.members.iter().skip(1)).collect();
        // The summary lists the workers in the order of their shares.
        let holders = self.plan.shares().map(|share| share.device_id());
        let workers = holders.filter(|&device| called.iter().any(|own| own.device_id() == device));
        for (holder, device) in summary.expert_workers.iter_mut().zip(workers) {
            holder.hits = hits_on(device);
        }
        summary
    }
}

/// Returns the name of a KV type, given the value of `--kv-type`, which may be empty.
pub fn kv_type_name(flag: &str) -> &str {
    if flag.is_empty() { "f16" } else { flag }
}

fn wire_plan(gathered: &Gathered, plan: &placement::Plan) -> Plan {
    let input = gathered.input;
    let is_approximate = |stage: &placement::PlannedStage| {
        let mut devices = stage.ranks.iter().filter_map(|rank| gathered.device(rank.device));
        devices.any(|device| device.is_approximate)
    };
    let rank = |rank: &placement::PlannedRank| StageRank::new(wire_device(rank.device), rank.share);
    let stage = |stage: &placement::PlannedStage| PlannedStage {
        ranks: stage.ranks.iter().map(rank).collect(),
        first_layer: stage.layers.start as u32,
        end_layer: stage.layers.end as u32,
    };
    let readers: Vec<_> = plan.weights.readers.iter().copied().map(wire_node).collect();
    let holders = input.all_nodes().map(|node| node.id).filter(|node| !readers.contains(node));
    let holders = holders.collect();
    Plan {
        model_revision: Some(ModelRevision { readers, holders, ..input.model_revision.clone() }),
        stages: plan.stages.iter().map(stage).collect(),
        context: plan.context,
        cache_groups: kv_wire::groups(&plan.cache),
        kv_type: input.options.kv_type.clone(),
        experts: plan.experts.as_ref().map(wire_experts),
        mtp: plan.has_mtp_head,
        is_approximate: plan.stages.iter().any(is_approximate),
        has_long_rope: gathered
            .profile
            .short_rope_context
            .is_some_and(|short| plan.context > short),
        is_fetch_only: false,
        wide_nodes: Vec::new(),
    }
}

fn wire_experts(experts: &placement::ExpertPlan) -> ExpertPlan {
    let share = |share: &placement::ExpertShare| ExpertShare {
        node: Some(wire_node(share.device.node)),
        device: share.device.number,
        experts: share.experts.clone(),
        cache_bytes: share.cache_bytes,
    };
    let member = |member: &placement::ExpertGroupMember| ExpertGroupMember {
        node: Some(wire_node(member.device.node)),
        device: member.device.number,
        call_us: member.call_us,
        expert_us: member.expert_us,
        row_us: member.row_us,
    };
    let group = |members: &Vec<_>| ExpertGroup { members: members.iter().map(member).collect() };
    ExpertPlan {
        shares: experts.shares.iter().map(share).collect(),
        expert_groups: experts.groups.iter().map(group).collect(),
        heat: experts.heat.clone(),
        is_forced: experts.is_forced,
    }
}
