//! The planner's input: a model, a cluster, and what the user has fixed.

use crate::{
    cluster::{Cluster, DeviceId, HeldStage, NodeId},
    model::Model,
};

/// Everything that a plan depends on.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// What is placed.
    pub model: Model,
    /// Where it may go.
    pub cluster: Cluster,
    /// What the plan must do.
    pub constraints: Constraints,
    /// The stages whose weights the devices already hold, in order. They may name devices that are
    /// gone, and need not cover the model.
    pub previous: Vec<HeldStage>,
    /// The KV of the `previous` stages, if they still serve and the new plan may take it over.
    pub running: Option<RunningKv>,
}

/// What a plan must do, and what it should be fast at.
#[derive(Clone, Debug)]
pub struct Constraints {
    /// The length of the longest sequence. Without it, the planner chooses one.
    pub context: Option<u32>,
    /// The size of the KV pool, which is at least `context`. Without it, the planner chooses one.
    pub kv_tokens: Option<u32>,
    /// The context that the model got when it was loaded. Every later plan keeps it, since streams
    /// count on it and RoPE's factors follow it. If memory is short, only the KV pool shrinks.
    pub stored_context: Option<u32>,
    /// How many sequences may run at once. It is positive.
    pub parallel: u32,
    /// What the plan minimises.
    pub goal: Goal,
    /// How the model must be divided between nodes.
    pub split: Split,
    /// Whether the planner may ignore [`Split::Tensor`], rather than refuse, if no group holds the
    /// model.
    pub is_split_optional: bool,
    /// The pipeline, if the user has cut it.
    pub cut: Option<Cut>,
    /// What drafts tokens for speculative decoding.
    pub drafter: Drafter,
    /// Whether nodes may keep spare copies of weights, so that the model outlives any one of them.
    pub allows_spare_copies: bool,
    /// The most tokens that the scheduler puts in one step.
    pub max_step_rows: u32,
}

impl Default for Constraints {
    fn default() -> Self {
        Self {
            context: None,
            kv_tokens: None,
            stored_context: None,
            parallel: 1,
            goal: Goal::Latency,
            split: Split::Auto,
            is_split_optional: false,
            cut: None,
            drafter: Drafter::None,
            allows_spare_copies: true,
            max_step_rows: 256,
        }
    }
}

/// What a plan minimises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// The time of one request that runs alone.
    Latency,
    /// The time from one answer to the next, while [`Constraints::parallel`] requests run at once.
    Throughput,
}

/// How a model must be divided between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// It is divided in whatever way costs least.
    Auto,
    /// Its stages use as many nodes as its layers and their memory allow.
    Pipeline,
    /// Every node that has the memory computes routed experts.
    Experts,
    /// It is one tensor group, of as many nodes as its shapes and their memory allow.
    Tensor,
}

/// A pipeline that the user has cut.
#[derive(Clone, Debug)]
pub struct Cut {
    /// Its parts, in order.
    pub entries: Vec<CutEntry>,
    /// Whether the planner may ignore the cut, rather than refuse, if it cannot be followed.
    pub is_optional: bool,
}

/// One part of a [`Cut`].
#[derive(Clone, Debug)]
pub struct CutEntry {
    /// What runs the part.
    pub target: CutTarget,
    /// How many layers the part has.
    pub layers: u32,
}

/// What runs one part of a [`Cut`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CutTarget {
    /// The planner divides the part between this node's devices.
    Node(NodeId),
    /// This device runs the whole part.
    Device(DeviceId),
    /// These devices run the part together, as the ranks of a tensor group.
    Group {
        /// The ranks, in order. There are at least two.
        devices: Vec<DeviceId>,
        /// A positive weight for each rank. Without them, the planner chooses the shares.
        shares: Option<Vec<u32>>,
    },
}

/// What drafts tokens for a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drafter {
    /// Nothing drafts that needs a place in the plan.
    None,
    /// The model's MTP head drafts, if it has one and the head costs little.
    MtpHead,
    /// A draft model drafts.
    Model {
        /// The draft model's time for one token.
        token_us: f64,
    },
}

/// The KV that a running plan holds.
#[derive(Clone, Copy, Debug)]
pub struct RunningKv {
    /// The size of its pool. A plan that takes the KV over has the same.
    pub kv_pages: u32,
    /// How many of those pages have ever been written, and so would be copied.
    pub written_pages: u32,
    /// The tokens of the sequences that are running, which would otherwise be computed again.
    pub running_tokens: u64,
    /// Whether its last stage holds the MTP head, whose KV is part of the pool.
    pub has_mtp_head: bool,
    /// Whether its stages call expert workers.
    pub has_expert_workers: bool,
}
