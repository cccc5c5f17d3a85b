//! The planner: measured costs go in, and a plan with its forecast comes out.
//!
//! # The problem
//!
//! A model is a list of layers. A cluster has nodes, and a node has devices, each with its own sizes
//! and times for the model, the layers that it supports, and memory that it may share with others.
//! A plan must decide:
//!
//! - the *stages*: an ordered list of devices, each with a run of consecutive layers;
//! - whether some devices run a stage together, as the *ranks* of a *tensor group*, and in what shares;
//! - the size of the KV pool, and with it the context;
//! - whether routed experts stay in their layers, or go to other devices and to disk;
//! - whether the last stage holds the model's MTP head, and where a draft model runs;
//! - whether to take over the KV of a running plan;
//! - which nodes read the weights, and which keep spare copies.
//!
//! Everything must fit in memory and on disk, and must obey the user's [`Constraints`]. Of the plans
//! that do, [`plan`] looks for the one that costs least under the one cost function in `cost.rs`.
//! It has no I/O and no clock, and its answers hold figures but no words.
//!
//! # Example
//!
//! Neither of two nodes can hold eight layers of 100 MB, so the faster one gets as many as fit.
//!
//! ```
//! use covey_device::{Footprint, LayerFootprint};
//! use covey_placement::*;
//!
//! let node = |key: u8, decode_us: f64| Node {
//!     id: NodeId([key; 32]),
//!     devices: vec![Device {
//!         free_bytes: 550_000_000,
//!         footprint: Footprint {
//!             layers: vec![LayerFootprint { trunk_bytes: 100_000_000, ..Default::default() }; 8],
//!             ..Default::default()
//!         },
//!         layer_times: vec![LayerTime { decode_us, prefill_us: decode_us / 10.0 }; 8],
//!         layer_support: vec![LayerSupport::Whole; 8],
//!         ..Default::default()
//!     }],
//!     ..Default::default()
//! };
//! let request = Request {
//!     model: Model { layers: vec![Layer::default(); 8], trained_context: 4096, ..Default::default() },
//!     cluster: Cluster { nodes: vec![node(1, 1000.0), node(2, 3000.0)], ..Default::default() },
//!     ..Default::default()
//! };
//!
//! let plan = plan(&request).expect("the two nodes hold the model");
//! let on_fast_node = plan.stages.iter().find(|stage| stage.first_device().node == NodeId([1; 32]));
//! assert_eq!(on_fast_node.map(|stage| stage.layers.len()), Some(5));
//! assert!(plan.forecast.token_us > 5.0 * 1000.0 + 3.0 * 3000.0);
//! ```
//!
//! # Modules
//!
//! Each uses only those before it.
//!
//! - `model`, `cluster`, `request`: the input.
//! - `refusal`, `plan`: the output.
//! - `problem`: the input as tables, for one size of KV pool.
//! - `memory`: what stages take of their devices.
//! - `timing`: how long a pipeline takes.
//! - `cost`: the cost function, with every preference and its reason.
//! - `pipeline`: the search for the cheapest stages.
//! - `experts`: the search for the cheapest plan that holds routed experts apart.
//! - `groups`: tensor groups, each of which is one virtual device to the search.
//! - `weights`: where nodes get their weights.
//! - `planner`: proposes whole candidates, and reports the cheapest.
//! - `coverage`: the share of expert selections that a memory budget serves, for reports.

#![forbid(unsafe_code)]

mod cluster;
mod cost;
mod coverage;
mod experts;
mod groups;
mod memory;
mod model;
mod pipeline;
mod plan;
mod planner;
mod problem;
mod refusal;
mod request;
#[cfg(test)]
mod tests;
mod timing;
mod weights;

pub use cluster::{
    Awaited, Cluster, Device, DeviceId, Disk, HeldStage, LayerSupport, LayerTime, LinkMeasurement,
    Machine, Node, NodeId, Pieces, SourceAccess, StageRank,
};
pub use coverage::{Coverage, CoveragePoint, ExpertUse};
pub use covey_model::{RankLimit, RankLimitReason};
pub use model::{Layer, Model, PackedKvType, RoutedExperts};
pub use plan::{
    ExpertGroupMember, ExpertPlan, ExpertShare, ExpertTotals, Forecast, KvNote, MemoryUse, NoRank,
    NoStage, NoWorker, Note, Plan, PlannedRank, PlannedStage, PoolLimit, Transfer, Unused,
    UnusedDevice, WeightPlan,
};
pub use planner::{
    DraftedPlans, DraftedRefusal, ETHERNETS, Ethernet, FasterLink, faster_links, plan,
    plan_with_draft,
};
pub use refusal::{
    CutError, Exclusion, Exclusions, MemoryShortfall, Overfilled, Refusal, WeightsError,
};
pub use request::{
    Constraints, Cut, CutEntry, CutTarget, Drafter, Goal, Request, RunningKv, Split,
};
pub use timing::prefill_chunk_rows;
