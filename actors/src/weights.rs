//! The weight store: from what a user calls a model to an open GGUF file.
//!
//! - `source`: paths and hub names, as users type them.
//! - `store`, `keeper`: the handle that a node's other actors hold, and the actor behind it.
//! - `headers`: the headers that a node has, by digest.
//! - `library`: reading a source's header, and opening its file.
//! - `conversions`: the cache of converted checkpoints.
//! - `hub`: a hub name to files on disk, with no request for what is cached.
//! - `choice`: which of a repository's files a name means.
//! - `hub_client`, `hub_cache`: the hub's API, and the cache that all its clients share.
//! - `cache`: what the cache folder holds, within `--disk`, and its removal.
//! - `pieces`, `shelf`: the parts in which weights travel, and those that a node has of one edition.
//! - `holdings`: what a node has of a model, for a survey.
//! - `depot`: fetching pieces from peers or the hub, and serving them.
//! - `stock`: fetching spare copies.
//! - `files`, `lock`: listing and writing cached files, and taking turns with other processes.
//! - `error`: why a source gave no model.

mod cache;
mod choice;
mod conversions;
mod depot;
mod error;
mod files;
mod headers;
mod holdings;
mod hub;
mod hub_cache;
mod hub_client;
mod keeper;
mod library;
mod lock;
mod pieces;
mod shelf;
mod source;
mod stock;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use cache::Lease;
use covey_proto::peer::Progress;
pub use error::WeightsError;
pub use headers::{Digest, digest};
pub use hub_client::HubConfig;
pub use library::{Described, Library, Opened, Stamp, WeightsConfig};
pub use source::{conversion_type, default_name, is_gguf, is_named, parse_source};
pub(crate) use store::Obtained;
pub use store::WeightStore;

/// Gets the progress of a download or a conversion.
type Report = std::sync::Arc<dyn Fn(Progress) + Send + Sync>;

fn progress(activity: &str, done_bytes: u64, total_bytes: u64) -> Progress {
    Progress { activity: activity.to_owned(), done_bytes: done_bytes.min(total_bytes), total_bytes }
}

/// Runs file work off the runtime's thread.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, WeightsError> + Send + 'static,
) -> Result<T, WeightsError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| WeightsError::Stopped)?
}
