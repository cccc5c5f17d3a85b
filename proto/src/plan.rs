//! What follows from a plan, for those who make it and those who carry it out.

use std::{fmt, ops::Range};

use crate::{
    NodeId, PAGE_TOKENS, PipelineId,
    peer::{
        ExpertGroupMember, ExpertHits, ExpertShare, ModelRevision, PipelineRole, Plan,
        PlannedStage, StageRank, WantedModel,
    },
};

/// One device of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId {
    /// The node that has the device.
    pub node: NodeId,
    /// The device's number on that node. The CPU is device 0.
    pub number: u32,
}

impl DeviceId {
    /// A node's CPU.
    pub fn cpu(node: NodeId) -> Self {
        Self { node, number: 0 }
    }
}

macro_rules! on_devices {
    ($($message:ty),*) => {$(
        impl $message {
            /// The message's node and device number, as one id.
            pub fn device_id(&self) -> DeviceId {
                DeviceId { node: self.node.unwrap_or_default(), number: self.device }
            }
        }
    )*};
}

on_devices!(StageRank, ExpertShare, ExpertGroupMember, ExpertHits);

/// Status shows a draft pipeline under its model's name followed by this.
const DRAFT_LABEL: &str = ":draft";

impl PipelineId {
    /// The pipeline that answers a model's requests.
    pub fn serving(model: &str) -> Self {
        Self { model: model.to_owned(), role: PipelineRole::Serve.into(), index: 0 }
    }

    /// The pipeline that runs a model's draft model.
    pub fn drafting(model: &str) -> Self {
        Self { model: model.to_owned(), role: PipelineRole::Draft.into(), index: 0 }
    }

    /// The pipeline that status shows under `name`.
    pub fn from_name(name: &str) -> Self {
        name.strip_suffix(DRAFT_LABEL).map_or_else(|| Self::serving(name), Self::drafting)
    }

    /// A pipeline that fetches or tests weights for a model.
    pub fn trial(model: &str, index: u64) -> Self {
        Self { model: model.to_owned(), role: PipelineRole::Trial.into(), index }
    }
}

/// The name that status and logs show for a pipeline.
impl fmt::Display for PipelineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, index, .. } = self;
        match self.role() {
            PipelineRole::Serve => f.write_str(model),
            PipelineRole::Draft => write!(f, "{model}{DRAFT_LABEL}"),
            PipelineRole::Trial => write!(f, "{model} (trial {index})"),
        }
    }
}

impl WantedModel {
    /// This model, and its draft model if it has one. Nodes keep and serve the weights of both.
    pub fn with_draft(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.draft.as_deref())
    }
}

impl StageRank {
    /// A rank on `device` with this share.
    pub fn new(device: DeviceId, share: u32) -> Self {
        Self { node: Some(device.node), device: device.number, share }
    }
}

impl PlannedStage {
    /// A stage that one device runs alone.
    pub fn on(device: DeviceId, layers: Range<u32>) -> Self {
        let ranks = vec![StageRank::new(device, 1)];
        Self { first_layer: layers.start, end_layer: layers.end, ranks }
    }

    /// The device of the first rank, which samples and sends the stage's output on.
    pub fn first_device(&self) -> DeviceId {
        self.devices().next().unwrap_or_default()
    }

    /// Each rank's device.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.ranks.iter().map(StageRank::device_id)
    }

    /// Each rank's node.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + Clone {
        self.devices().map(|device| device.node)
    }

    /// Each rank's share.
    pub fn shares(&self) -> impl Iterator<Item = u32> + Clone {
        self.ranks.iter().map(|rank| rank.share)
    }

    /// Whether the stage has more than one rank.
    pub fn is_group(&self) -> bool {
        self.ranks.len() > 1
    }

    /// The stage's layers.
    pub fn layers(&self) -> Range<usize> {
        self.first_layer as usize..self.end_layer as usize
    }
}

impl Plan {
    /// The weights that the plan runs.
    pub fn model_revision(&self) -> &ModelRevision {
        static NONE: std::sync::LazyLock<ModelRevision> =
            std::sync::LazyLock::new(ModelRevision::default);
        self.model_revision.as_ref().unwrap_or(&NONE)
    }

    /// The nodes of the stages' ranks in order, and then those that only compute experts, each once.
    pub fn nodes(&self) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        let stages = self.stages.iter().flat_map(PlannedStage::nodes);
        for node in stages.chain(self.shares().filter_map(|share| share.node)) {
            if !nodes.contains(&node) {
                nodes.push(node);
            }
        }
        nodes
    }

    /// The size of the KV pool, which is the first cache group.
    pub fn kv_pages(&self) -> u32 {
        self.cache_groups.first().map_or(0, |group| group.blocks)
    }

    /// The longest sequence that the KV pool holds. That is the context, unless memory is short.
    pub fn capacity(&self) -> u32 {
        self.context.min(self.kv_pages().saturating_mul(PAGE_TOKENS))
    }

    /// Whether a device holds its weights in the wide layout.
    pub fn is_wide_on(&self, device: DeviceId) -> bool {
        self.wide_nodes.iter().any(|&node| DeviceId::cpu(node) == device)
    }

    /// Whether the KV pool holds less than the context.
    pub fn is_short(&self) -> bool {
        self.capacity() < self.context
    }

    /// The experts that are held apart from their layers, by device.
    pub fn shares(&self) -> impl Iterator<Item = &ExpertShare> {
        self.experts.iter().flat_map(|experts| &experts.shares)
    }

    /// Each pair of distinct nodes between which steps, gathers or expert calls travel.
    pub fn hops(&self) -> Vec<[NodeId; 2]> {
        let mut hops = Vec::new();
        for pair in self.stages.windows(2) {
            hops.extend(pair[1].nodes().map(|to| [pair[0].first_device().node, to]));
        }
        for stage in &self.stages {
            for (rank, from) in stage.nodes().enumerate() {
                hops.extend(stage.nodes().skip(rank + 1).map(|to| [from, to]));
            }
        }
        hops.extend(self.calls());
        hops.retain(|[from, to]| from != to);
        hops
    }

    /// Each stage's node with each expert worker that it calls.
    pub fn calls(&self) -> impl Iterator<Item = [NodeId; 2]> {
        self.experts.iter().flat_map(|experts| &experts.expert_groups).flat_map(|expert_group| {
            let mut nodes = expert_group.members.iter().filter_map(|member| member.node);
            let stage = nodes.next().unwrap_or_default();
            nodes.map(move |worker| [stage, worker])
        })
    }
}
