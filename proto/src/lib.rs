//! The messages that nodes exchange, and the admin service. The `.proto` files in `covey/` are the
//! reference for both.
//!
//! - [`peer`]: generated types of the data and control planes.
//! - [`admin`]: generated types, client and server of `covey.admin.v1.Admin`.
//! - `frame`: which actor a message is for, and which stream it travels on.
//! - `plan`: what follows from a plan, for the coordinator and the workers alike.
//! - `profile`: the words for what a device has no kernels for.
//! - `stats`: sums of traffic, times, hits and usage.
//! - `step`: accessors for the parts of a span.
//! - `values`: conversions and display for ids, sources and failures.
//!
//! Every peer message converts into a [`Body`], which knows its destination and its stream:
//!
//! ```
//! use covey_proto::{Body, Destination, StreamKind, peer::Ping};
//!
//! let body = Body::from(Ping { id: 1, ..Ping::default() });
//! assert_eq!(body.destination(), Destination::Prober);
//! assert_eq!(body.stream_kind(), StreamKind::Control);
//! ```

#![forbid(unsafe_code)]

mod frame;
mod plan;
mod profile;
mod stats;
mod step;
mod values;

pub use frame::{Destination, Payload, StreamKind};
pub use generated::{admin::v1 as admin, peer::v1 as peer};
pub use peer::{Epoch, Failure, NodeId, PipelineId, failure::Kind as FailureKind, frame::Body};
pub use plan::DeviceId;

/// Nodes with different values refuse each other at the handshake.
pub const PROTOCOL_VERSION: u32 = 5;

/// The tokens in one KV page.
pub const PAGE_TOKENS: u32 = 128;

/// The most tokens that one step may carry, unless its plan's [`peer::StepLimits`] allow more. Stages size
/// their buffers by it.
pub const MAX_STEP_ROWS: u32 = 256;

/// The most ranks that one stage may have.
pub const MAX_RANKS: usize = 64;

/// The encoded `FileDescriptorSet` of every message, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(missing_docs, clippy::large_enum_variant)]
mod generated {
    pub mod peer {
        pub mod v1 {
            tonic::include_proto!("covey.peer.v1");
        }
    }
    pub mod admin {
        pub mod v1 {
            tonic::include_proto!("covey.admin.v1");
        }
    }
}

/// The most drafts that a window may be given.
pub const MAX_DRAFT_DEPTH: u32 = 63;
