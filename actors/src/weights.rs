//! The weight store: from what a user calls a model to an open GGUF file.
//!
//! A node that can open a model's source is a *reader* of it. Any other node fetches just the
//! tensors that its stages need, in hashed *pieces*, from peers or from the Hugging Face hub.
//!
//! - `store`: the handle that a node's other actors hold, the actor behind it, and prefetching.
//! - `source`, `hub_url`, `names`: paths, hub names and the hub's URLs, as users type them.
//! - `resolver`: reads a source's header, and opens its file.
//! - `headers`: the headers that a node has, by digest.
//! - `model_revision`: a model's identity, which covers its tensors' bytes.
//! - `checksums`, `hashing`, `file_state`: the hashes of whole files, each computed once.
//! - `watched`: a file that never returns bytes which were written after it was opened.
//! - `conversions`: the cache of converted checkpoints.
//! - `hub`: resolves a hub name to files on disk, with no request for what is cached.
//! - `choice`: which of a repository's files a name means.
//! - `hub_client`, `hub_cache`: the hub's API, and the cache that all its clients share.
//! - `cache`: the cache folder: its limit, eviction and removal.
//! - `pieces`, `piece_cache`: how tensors are cut into pieces, and one revision's pieces on disk.
//! - `exchange`: fetches pieces from peers or the hub, and serves them.
//! - `inventory`: what a node has of a model, for a profile request.
//! - `files`, `lock`: listing and writing cached files, and locking out other processes.
//! - `error`: why a source gave no model.

mod cache;
mod checksums;
mod choice;
mod conversions;
mod error;
mod exchange;
mod file_state;
mod files;
mod hashing;
mod headers;
mod hub;
mod hub_cache;
mod hub_client;
mod hub_url;
mod inventory;
mod lock;
mod model_revision;
mod names;
mod piece_cache;
mod pieces;
mod resolver;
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
pub use hub_client::{HubConfig, HubReadSizes};
pub use names::{conversion_type, is_gguf};
pub use pieces::PieceSize;
pub use resolver::{ModelDescription, SourceResolver, WeightsConfig};
pub use source::{default_name, is_named, parse_source};
pub use store::WeightStore;
pub(crate) use store::{AcquiredWeights, WeightsFingerprint};
pub use watched::WatchedFile;

/// A callback that gets the progress of a download or a conversion, and can move to another thread.
type SharedProgressFn = std::sync::Arc<dyn Fn(Progress) + Send + Sync>;

/// A progress callback that is borrowed for one call.
type ProgressFn<'a> = &'a (dyn Fn(Progress) + Sync + 'a);

/// Work that has no bytes to count reports this often, to show that it is alive.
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
