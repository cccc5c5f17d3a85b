//! A node from the outside.
//!
//! - `admin`: its gRPC service.
//! - `api`: its HTTP API, or any other OpenAI-compatible server's.

mod admin;
mod api;

pub use admin::{Admin, CallError, reachable};
pub use api::{Api, Usage, base_url};
