//! A whole cluster in virtual time. One seed replays it.
//!
//! Each node runs the real membership, election, catalog, planner, engines, epoch check, stage
//! runner, gathers, expert dispatch and resubmission. Only sockets, disks, the loader and arithmetic are stand-ins.
//!
//! - `wire`: the network, and the queue of all that is yet to happen.
//! - `host`: one machine.
//! - `engines`: the drivers of its models' engines.
//! - `stage`: its stage worker, around the real stage runner and expert worker.
//! - `model`, `profile`: the toy model that they run, and what it is said to cost.
//! - `runner`, `pass`: that model's runner, and one step's way through it.
//! - `world`: hosts on a wire, and what can be done to them.
//! - `events`: what a node does with each event.
//! - `trial`: seeded runs of faults, and what must hold throughout and after them.
//! - `bug`: the bugs that a trial can plant.

mod bug;
mod engines;
mod events;
mod host;
mod model;
mod pass;
mod profile;
mod runner;
mod stage;
mod trial;
mod wire;
mod world;

pub use bug::Bug;
use covey_proto::NodeId;
pub use host::{Host, Stream};
pub use stage::Stage;
pub use trial::{Tally, trial};
pub use wire::Weather;
pub use world::{Arrival, World, load_request};

/// The id of the node with this index. Ids sort as their indexes do.
fn id(node: usize) -> NodeId {
    let mut key = [0; 32];
    key[..2].copy_from_slice(&(node as u16).to_be_bytes());
    NodeId::from_key(key)
}

/// The inverse of [`id`].
fn index(id: NodeId) -> usize {
    u16::from_be_bytes([id.key()[0], id.key()[1]]).into()
}
