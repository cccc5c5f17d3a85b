//! Who leads the cluster, what it serves, and in what order tokens are computed.
//!
//! Every decision is made by a state machine that has no I/O and no clock. There are two kinds, and they
//! share no state and no thread:
//!
//! - A [`Member`] is one node's part in membership, the election and the catalog. While the node leads,
//!   it also plans models and watches their pipelines.
//! - A [`ModelEngine`](engine::ModelEngine) holds one model's schedulers, on the leader's node. Every
//!   token passes through one.
//!
//! [`Coordinator::start`] runs both on real threads, sockets and files. The simulator runs them in
//! virtual time.
//!
//! # The order of calls
//!
//! 1. Give the member the events that wait from its engines, and then one input: a message, gossip, an
//!    admin call, or the time, which is due every [`TICK`].
//! 2. Carry out each [`Action`] that [`Member::poll_action`] gives, in order.
//! 3. An [`Action::Engine`] goes to its model's engine, and so do the messages that
//!    [`EngineRoutes`](engine::EngineRoutes) picks. After each, carry out the engine's outputs.
//!
//! A node that is alone elects itself, and answers an admin call:
//!
//! ```
//! use std::time::Duration;
//!
//! use covey_core::{Action, Member, MemberConfig, TICK};
//! use covey_proto::{
//!     NodeId,
//!     admin::StatusRequest,
//!     peer::{NodeInfo, StoredState, admin_call::Request, admin_reply::Reply},
//! };
//!
//! let me = NodeId::from_key([7; 32]);
//! let mut member = Member::new(MemberConfig {
//!     id: me,
//!     info: NodeInfo { name: "desk".into(), ..NodeInfo::default() },
//!     stored: StoredState::default(),
//!     listen_for: Duration::ZERO,
//! });
//! member.handle_call(1, Request::Status(StatusRequest {}), Duration::ZERO);
//!
//! let mut answer = None;
//! for now in (0..4).map(|ticks| TICK * ticks) {
//!     member.handle_time(now);
//!     while let Some(action) = member.poll_action() {
//!         match action {
//!             // With no peers, every message is for this node.
//!             Action::Send { body, .. } => member.handle_message(me, body, now),
//!             Action::Store(_) => member.handle_stored(Ok(()), now),
//!             Action::Answer { reply, .. } => answer = Some(reply),
//!             Action::Gossip(_) | Action::Engine(_) => {}
//!         }
//!     }
//! }
//! assert!(matches!(answer, Some(Reply::Status(status)) if status.coordinator == "desk"));
//! ```
//!
//! # Modules
//!
//! The member:
//! - `member`: all that one node decides, composed of the modules below. `action` is its output.
//! - `membership`: which nodes are alive.
//! - `election`: who leads. `partition` decides a meeting of two leaders.
//! - `catalog`: the models that users want.
//! - `catalog_acks`: holds the answer to a change of the catalog until the nodes have stored it.
//! - `relay`: carries admin calls to whoever leads.
//! - `leader`: what a node does while it leads.
//! - [`planning`]: gathers the planner's input, and words its output.
//!
//! The engine:
//! - [`engine`]: one model's schedulers, and the commands and events that link them to the leader.
//! - [`scheduler`]: continuous batching, KV pages, the prefix cache and speculative decoding.
//!
//! Their drivers:
//! - `actor`: the coordinator actor, which every node runs.
//! - `engine_driver`: a thread for each engine.
//! - `store`: the term and the catalog on disk.
//! - `traces`: an engine's part of a request's trace.
//! - [`admin`]: the gRPC service.

#![forbid(unsafe_code)]

mod action;
mod actor;
pub mod admin;
mod catalog;
mod catalog_acks;
mod election;
pub mod engine;
mod engine_driver;
mod leader;
mod member;
mod membership;
mod partition;
pub mod planning;
mod relay;
pub mod scheduler;
mod store;
mod traces;

pub use action::Action;
pub use actor::{Coordinator, CoordinatorConfig, CoordinatorHandle, StartError};
pub use catalog::{Catalog, Load};
pub use leader::scheduler_config;
pub use member::{Member, MemberConfig, TICK, VersionConflict};
pub use store::{StoreError, stored_models};
