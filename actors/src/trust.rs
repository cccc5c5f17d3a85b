//! Who a node is, and which cluster it belongs to.
//!
//! - `identity`: the node's ed25519 key.
//! - `secret`: the cluster secret and what derives from it.
//! - `invite`: the secret and some addresses, as one word.
//! - `stored`: the small, private, versioned files that hold these.
//! - `tls`: mutual TLS in which each side shows only its key.

mod identity;
mod invite;
mod secret;
pub(crate) mod stored;
#[cfg(test)]
mod tests;
pub(crate) mod tls;

pub use identity::Identity;
pub use invite::{Invite, InviteError};
pub use secret::{ParseSecretError, Secret};
pub use stored::FileError;
