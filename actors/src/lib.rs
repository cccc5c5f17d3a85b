//! The actors that every node runs, whoever coordinates.
//!
//! - `trust`: a node's key, the cluster secret and invites.
//! - `network`: starts the next three together.
//! - `mesh`: the data plane over QUIC, and delivery to this node's actors.
//! - `discovery`: the control plane over libp2p: mDNS and gossip.
//! - `prober`: each link's round trip and bandwidth.
//! - `weights`: the weight store: files, the hub, conversions and headers.
//! - `stage`: the stage worker, which profiles models, loads shards and runs steps on any device.
//! - `experts`: expert dispatch, the expert worker and the usage history.
//! - `failures`: the errors of devices, as failures that a peer can be sent.
//! - `kv`: the KV-cache owner, and the exports and imports of blocks.
//! - `budget`: the memory that stages and KV pools share, and requests may borrow.
//! - [`traces`]: carries a request's trace from node to node.
//! - [`diagnostics`]: what a machine can find out about the network without joining it.
//!
//! A node starts its [`Network`] first, and gives that network's [`Mesh`] to each other actor. An
//! actor registers for a destination, and then gets the messages that any node sends to it:
//!
//! ```
//! use actix::{Actor, Context, Handler, System};
//! use covey_actors::{Envelope, Identity, Network, Secret};
//! use covey_proto::{Body, Destination, peer::Ping};
//!
//! struct StopOnPing;
//!
//! impl Actor for StopOnPing {
//!     type Context = Context<Self>;
//! }
//!
//! impl Handler<Envelope> for StopOnPing {
//!     type Result = ();
//!
//!     fn handle(&mut self, envelope: Envelope, _: &mut Context<Self>) {
//!         assert!(matches!(envelope.body, Body::Ping(_)));
//!         System::current().stop();
//!     }
//! }
//!
//! let system = System::new();
//! // `Network::start` would open ports and look for peers. This one is a cluster of one node.
//! let network = Network::alone(Identity::generate().id(), Secret::generate());
//! let mesh = network.mesh();
//! system.block_on(async { mesh.register(Destination::Prober, StopOnPing.start().recipient()) });
//! mesh.send(mesh.id(), Ping::default())?;
//! system.run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod budget;
pub mod diagnostics;
mod discovery;
mod experts;
mod failures;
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
pub use discovery::ReceivedGossip;
pub use experts::{ExpertCounts, Histories};
pub use kv::{BlockFetch, BlockQuery, ExportTable, wire as kv_wire};
pub use mesh::{BufferPool, Envelope, Expected, Mesh, Refusal, SendError, Version};
pub use network::{Network, NetworkConfig, NetworkError};
pub use stage::{
    Assignment, Change, HeldAssignments, LoadedShard, ShardKey, StageConfig, StageWorker, Transmit,
    Waiter, estimate_profile, kv_notes, split_from_wire,
};
pub use trust::{FileError, Identity, Invite, InviteError, ParseSecretError, Secret};
pub use weights::{
    Digest, HubConfig, HubReadSizes, ModelDescription, PieceSize, Removal, SourceResolver,
    WatchedFile, WeightStore, WeightsConfig, WeightsError, conversion_type, default_name, digest,
    is_gguf, is_named, parse_source,
};
