//! Finds the cheapest plan that holds routed experts apart from their layers.
//!
//! What is left of the model, its *trunk*, is cut into stages as usual. Each stage has an *expert
//! group*: its own device, and the expert workers that it calls in every layer. Each expert has an
//! owner in its stage's group, which keeps it in memory or reads it from disk. Memory that is left
//! over holds copies of the hottest experts.
//!
//! A device without an expert store computes experts only for its own stage, and only from memory.
//! Its node's host device is therefore always in its group.
//!
//! Such a plan changes how long its stages take for a layer, and nothing else. So it is scored as a
//! [`Problem`](crate::problem::Problem) with those times, by the function that scores all plans.
//!
//! - `catalog`: the experts' sizes and popularity, and the trunk's problem.
//! - `timing`: the time that an expert group takes for a layer.
//! - `shares`: a linear program gives each member of a group its share of the experts.
//! - `rounding`: turns those shares into single experts, and adds the copies.
//! - `search`: gathers the trunks and groups that are worth trying, and keeps the best.

mod catalog;
mod rounding;
mod search;
mod shares;
mod timing;

#[cfg(test)]
pub use self::catalog::ExpertLayer;
pub use self::{
    catalog::Experts,
    search::{ExpertConstraints, ExpertPlacement, WorkerPolicy, place_experts},
};
