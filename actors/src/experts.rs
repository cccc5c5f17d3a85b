//! Routed experts that are held apart from their layers, and may be computed on other devices.
//!
//! Only `history` and `disk` do any I/O. The experts' weights are behind
//! [`ExpertRunner`](covey_device::ExpertRunner).
//!
//! - `expert_group`: decides which device computes which of a layer's selections.
//! - `dispatch`: a stage's side of one layer, which is its calls and its own part.
//! - `worker`: the expert worker, which answers calls.
//! - `wire`: a call's rows and a device's hits, as messages carry them.
//! - `counts`: how often each expert has been selected.
//! - `history`: keeps those counts in a file for each model.
//! - `disk`: measures the disk's speed.

mod counts;
mod disk;
mod dispatch;
mod expert_group;
mod history;
mod wire;
mod worker;

pub use counts::ExpertCounts;
pub(crate) use disk::disk_bytes_per_second;
pub(crate) use dispatch::{Dispatcher, ExpertDispatch};
pub(crate) use expert_group::ExpertGroup;
pub use history::Histories;
pub(crate) use wire::wire_hits;
pub(crate) use worker::ExpertWorker;
