//! Measured costs in, plan out: which nodes run which layers of a model, and in what order.
//!
//! A plan is a ring of distinct nodes, each with a run of consecutive layers that begins at a legal
//! cut and fits its memory. Of those, [`place`] looks for the one that serves a [`Workload`] in the
//! least time. There is no I/O and no clock here, so the same problem always gives the same plan.
//!
//! - `problem`: the model, the nodes, the links and the work to plan for.
//! - `memory`: what a stage takes, and whether the model fits at all.
//! - `gpu`: nodes that are GPUs: their kernels, and what they take of their machines' memory.
//! - `cost`: the one function that scores every candidate.
//! - `ilp`: picks nodes and layer counts.
//! - `ring`: orders nodes, and lists the rings worth trying.
//! - `cut`: the best cuts for one ring.
//! - `search`: gathers the candidates and keeps the best.
//! - `forecast`: a plan's predicted speed.
//! - `unused`: why a node is not in the plan.
//! - `experts`: plans that hold routed experts apart from their layers: on workers, or on disk.
//! - `coverage`: the share of selections that a budget of experts serves.

#![forbid(unsafe_code)]

mod cost;
mod coverage;
mod cut;
mod experts;
mod forecast;
mod gpu;
mod ilp;
mod memory;
mod problem;
mod ring;
mod search;
#[cfg(test)]
mod tests;
mod unused;

pub use coverage::{Coverage, CoveragePoint, ExpertUse};
pub use experts::{
    ExpertGroupMember, ExpertLayer, ExpertNode, ExpertPlacement, Experts, Holding, Wish, Workers,
    place_experts,
};
pub use gpu::{Gpu, Kernels};
pub use memory::{Shortfall, pack, pack_along};
pub use problem::{Drafts, Goal, Layer, LayerTime, Link, Model, Node, Problem, Stage, Workload};
pub use search::{Placement, place, place_from};
pub use unused::{Unused, why_unused};
