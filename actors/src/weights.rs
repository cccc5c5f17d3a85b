//! The weight store: from what a user calls a model to an open GGUF file.
//!
//! - `source`, `hub_url`: paths, hub names and the hub's addresses, as users type them.
//! - `store`, `keeper`: the handle that a node's other actors hold, and the actor behind it.
//! - `headers`: the headers that a node has, by digest.
//! - `library`: reading a source's header, and opening its file.
//! - `model_revision`: a model's identity, which covers its tensors' bytes.
//! - `checksums`, `file_state`: the hashes of whole files, each computed once.
//! - `watched`: a file that never gives bytes which were written after it was opened.
//! - `conversions`: the cache of converted checkpoints.
//! - `hub`: a hub name to files on disk, with no request for what is cached.
//! - `choice`: which of a repository's files a name means.
//! - `hub_client`, `hub_cache`: the hub's API, and the cache that all its clients share.
//! - `cache`: what the cache folder holds, within `--disk`, and its removal.
//! - `pieces`, `shelf`: the parts in which weights travel, and those that a node has of one model revision.
//! - `inventory`: what a node has of a model, for a profile request.
//! - `depot`: fetching pieces from peers or the hub, and serving them.
//! - `prefetch`: fetching spare copies.
//! - `files`, `lock`: listing and writing cached files, and taking turns with other processes.
//! - `error`: why a source gave no model.

mod cache;
mod checksums;
mod choice;
mod conversions;
mod depot;
mod error;
mod file_state;
mod files;
mod headers;
mod hub;
mod hub_cache;
mod hub_client;
mod hub_url;
mod inventory;
mod keeper;
mod library;
mod lock;
mod model_revision;
mod pieces;
mod prefetch;
mod shelf;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod watched;

pub(crate) use cache::PieceLease;
pub use cache::Removal;
pub(crate) use conversions::{CONVERTER_KEY, converter_version};
use covey_proto::peer::Progress;
pub use error::WeightsError;
use error::source_changed;
pub use headers::{Digest, digest};
pub use hub_client::HubConfig;
pub use library::{Described, SourceResolver, WeightsConfig};
pub use source::{conversion_type, default_name, is_gguf, is_named, parse_source};
pub use store::WeightStore;
pub(crate) use store::{AcquiredWeights, WeightsFingerprint};
pub use watched::WatchedFile;

/// Gets the progress of a download or a conversion.
type Report = std::sync::Arc<dyn Fn(Progress) + Send + Sync>;

/// The same, borrowed for one call.
type Reporter<'a> = &'a (dyn Fn(Progress) + Sync + 'a);

/// Work that has no bytes of its own to report says this often that it goes on.
const REPORT_PERIOD: std::time::Duration = std::time::Duration::from_millis(250);

fn progress(activity: &str, done_bytes: u64, total_bytes: u64) -> Progress {
    Progress { activity: activity.to_owned(), done_bytes: done_bytes.min(total_bytes), total_bytes }
}

/// Runs file work off the runtime's thread.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, WeightsError> + Send + 'static,
) -> Result<T, WeightsError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| WeightsError::Stopped)?
}
