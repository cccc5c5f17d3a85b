//! Routed experts that are held apart from their layers: by a stage's own device, or by a worker.
//!
//! - `expert_group`: which device computes which of a layer's selections.
//! - `dispatch`: a stage's side of one layer: its calls, and its own part.
//! - `worker`: the expert worker, which answers calls.
//! - `rows`: a call's rows on the wire.
//! - `own`: what a stage asks of its own device's experts.
//! - `resident`: those on a GPU.
//! - `tiers`: which experts are pinned, cached or on disk, with no I/O.
//! - `store`: loads experts as `tiers` says, and computes them.
//! - `history`: how often each expert was selected, in a file.
//! - `disk`: the disk's speed.

mod disk;
mod dispatch;
mod expert_group;
mod history;
mod own;
mod resident;
mod rows;
mod store;
mod tiers;
mod worker;

pub(crate) use disk::disk_bytes_per_second;
pub(crate) use dispatch::{Dispatcher, ExpertDispatch, Layer};
pub(crate) use expert_group::ExpertGroup;
pub use history::Histories;
pub(crate) use history::Tally;
pub(crate) use own::OwnExperts;
pub(crate) use resident::Resident;
pub(crate) use store::Store;
pub use tiers::{Tier, Tiers};
pub(crate) use worker::ExpertWorker;

/// Some of one layer's selections. An expert's are adjacent.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Selections {
    experts: Vec<u32>,
    /// The row of input that each takes.
    sources: Vec<u32>,
    /// The row of the results that each gives.
    slots: Vec<u32>,
}
