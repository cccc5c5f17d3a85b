//! Who leads the cluster, what it serves, and in what order tokens are computed.
//!
//! Decisions, with no I/O and no clock:
//! - `member`: all that one node decides, composed of the modules below. `action` is its output.
//! - `membership`: which nodes are alive.
//! - `election`: who leads. `partition` is what decides a meeting of two coordinators.
//! - `catalog`: the models that users want.
//! - `relay`: carries admin calls to whoever leads.
//! - `catalog_acks`: holds the answer to a change of the catalog until the nodes have stored it.
//! - `leader`: what a node does while it leads.
//! - [`planning`]: from profiles and load flags to a plan.
//! - [`scheduler`]: continuous batching, KV pages and the prefix cache.
//!
//! Their driver:
//! - `actor`: the coordinator actor, which every node runs.
//! - `store`: the term and catalog on disk.
//! - `spans`: its part of a request's trace.
//! - [`admin`]: the gRPC service.

#![forbid(unsafe_code)]

mod action;
mod actor;
pub mod admin;
mod catalog;
mod catalog_acks;
mod election;
mod leader;
mod member;
mod membership;
mod partition;
pub mod planning;
mod relay;
pub mod scheduler;
mod spans;
mod store;

pub use action::Action;
pub use actor::{Coordinator, CoordinatorConfig, CoordinatorHandle, StartError};
pub use catalog::{Catalog, Load};
pub use member::{Member, MemberConfig, TICK};
pub use store::{StoreError, stored_models};
