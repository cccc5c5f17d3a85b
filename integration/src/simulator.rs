//! A whole cluster in virtual time. One seed replays it.
//!
//! Each node runs the real membership, election, catalog, planner, scheduler, epoch check, stage
//! runner, expert dispatch and resubmission. Only sockets, disks, the loader and arithmetic are stand-ins.
//!
//! - `wire`: the network, and the queue of all that is yet to happen.
//! - `host`: one machine.
//! - `engines`: the drivers of its models' engines.
//! - `stage`: its stage worker, around the real stage runner and expert worker.
//! - `model`, `profile`: the toy model that they run, and what it is said to cost.
//! - `world`: hosts on a wire, and what can be done to them.
//! - `events`: what a node does with each event.
//! - `trial`: a seeded run of faults, and what must hold throughout and after it.
//! - `bystanders`: one whose faults strike only the nodes that hold nothing.
//! - `loads`: one of loads and unloads on nodes that do not all hear of each other's.

mod bystanders;
mod engines;
mod events;
mod host;
mod loads;
mod model;
mod profile;
mod stage;
mod trial;
mod wire;
mod world;

use covey_proto::NodeId;
pub use host::{Host, Stream};
pub use stage::Stage;
pub use trial::{Bug, Tally, trial};
pub use wire::Weather;
pub use world::{Arrival, World, load_request};

fn id(node: usize) -> NodeId {
    let mut key = [0; 32];
    key[..2].copy_from_slice(&(node as u16).to_be_bytes());
    NodeId::from_key(key)
}

fn index(id: NodeId) -> usize {
    u16::from_be_bytes([id.key()[0], id.key()[1]]).into()
}
