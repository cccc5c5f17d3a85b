//! The actors that every node runs, whoever coordinates.
//!
//! - `trust`: a node's key, the cluster secret and invites.
//! - `network`: starts the next three together.
//! - `mesh`: the data plane, and delivery to this node's actors.
//! - `discovery`: the control plane: multicast and gossip.
//! - `prober`: each link's round trip and bandwidth.
//! - `weights`: the weight store: files, the hub, conversions and headers.
//! - `stage`: the stage worker: profiles, loads and steps.
//! - `experts`: the expert worker, the tiered store and the usage history.
//! - `kv`: the KV-cache owner.
//! - `budget`: the memory that stages and KV pools share, and requests may borrow.
//! - [`traces`]: carries a request's trace from node to node.
//! - [`checkup`]: what a machine can find out about the network without joining it.

#![forbid(unsafe_code)]

mod budget;
pub mod checkup;
mod discovery;
mod experts;
mod kv;
mod mesh;
mod network;
mod prober;
mod stage;
#[cfg(test)]
mod testing;
pub mod traces;
mod trust;
mod weights;

pub use budget::{Budget, Loan};
pub use discovery::Heard;
pub use experts::{Histories, Tier, Tiers};
pub use kv::wire as kv_wire;
pub use mesh::{Envelope, Mesh, Refusal, SendError, Version};
pub use network::{Network, NetworkConfig, NetworkError};
pub use stage::{
    Assignment, Assignments, Change, GpuConfig, StageConfig, StageWorker, estimate_profile,
    kv_notes,
};
pub use trust::{FileError, Identity, Invite, InviteError, ParseSecretError, Secret};
pub use weights::{
    Described, Digest, HubConfig, Removal, SourceResolver, WatchedFile, WeightStore, WeightsConfig,
    WeightsError, conversion_type, default_name, digest, is_gguf, is_named, parse_source,
};
