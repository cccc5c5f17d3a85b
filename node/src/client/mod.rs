//! Clients of a node.
//!
//! - `admin`: a client of its gRPC service.
//! - `api`: a client of its HTTP API, or of any other OpenAI-compatible server's.

mod admin;
mod api;

pub use admin::{Admin, CallError, reachable};
pub use api::{Api, Usage, base_url};
