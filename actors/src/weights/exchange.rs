//! Fetches pieces from peers or the hub, and serves them to peers.
//!
//! - `fetch`: fills a piece cache.
//! - `ranges`: coalesces pieces into large range requests to the hub.
//! - `serve`: answers a peer's request for a piece.

mod fetch;
mod ranges;
mod serve;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use bytes::Bytes;
use covey_formats::{Header, TensorSource};
use covey_proto::{
    Failure,
    peer::{ModelRevision, PieceReply},
};
use tokio::sync::{Semaphore, watch};

use super::{
    Digest, SharedProgressFn, SourceResolver, WatchedFile, WeightsError, blocking,
    cache::write_label,
    digest,
    model_revision::{RevisionMatch, compare},
    piece_cache::PieceCache,
    source_changed,
};
use crate::mesh::{Mesh, requests::PendingRequests};

/// Beyond this many requests at once, a peer is told to ask again.
const MAX_SERVED: usize = 8;

pub(super) struct PieceExchange {
    pub resolver: SourceResolver,
    pub requests: PendingRequests<PieceReply>,
    mesh: Mesh,
    /// The piece caches that are in use, by revision id.
    piece_caches: Mutex<HashMap<Bytes, Weak<PieceCache>>>,
    /// The sources that this node has open, by revision id.
    files: Mutex<HashMap<Bytes, Weak<WatchedFile>>>,
    /// The revisions of the latest profile requests, newest first.
    profiled: Mutex<VecDeque<ModelRevision>>,
    served_revisions: Mutex<HashMap<Bytes, Arc<serve::ServedRevision>>>,
    serving: Arc<Semaphore>,
    /// Each fetch for a load holds a receiver of this. Prefetching waits until there is none.
    load_fetches: watch::Sender<()>,
}

impl PieceExchange {
    pub fn new(resolver: SourceResolver, mesh: Mesh) -> Self {
        Self {
            resolver,
            requests: PendingRequests::new(mesh.clone()),
            mesh,
            piece_caches: Mutex::default(),
            files: Mutex::default(),
            profiled: Mutex::default(),
            served_revisions: Mutex::default(),
            serving: Arc::new(Semaphore::new(MAX_SERVED)),
            load_fetches: watch::Sender::default(),
        }
    }

    /// A model revision's file, if this node has it open and it is unchanged. Its path may by now lead to
    /// another file, or to none.
    pub fn open_file(&self, model_revision: &[u8]) -> Option<Arc<WatchedFile>> {
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.get(model_revision)?.upgrade().filter(|file| file.is_intact())
    }

    /// Opens the source, and fails unless it is this revision. The file shares `header` if its own
    /// is equal.
    pub async fn open(
        &self,
        model_revision: &ModelRevision,
        header: Option<Arc<Header>>,
        report: SharedProgressFn,
    ) -> Result<Arc<WatchedFile>, Failure> {
        if let Some(file) = self.open_file(&model_revision.id) {
            return Ok(file);
        }
        let source = model_revision.source.clone().unwrap_or_default();
        let (mut file, own) = self.resolver.open_identified(&source, report).await?;
        if compare(&own, &digest(file.header()), model_revision, false) != RevisionMatch::Same {
            return Err(source_changed(&source));
        }
        if let Some(header) = header {
            file.share_header(&header);
        }
        let file = Arc::new(file);
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.retain(|_, file| file.strong_count() > 0);
        let id = if model_revision.id.is_empty() { own } else { model_revision.id.clone() };
        files.insert(id, Arc::downgrade(&file));
        Ok(file)
    }

    /// The header that an earlier run stored with a model revision's pieces.
    pub async fn stored_header(&self, model_revision: &[u8], digest: &[u8]) -> Option<Header> {
        let folder = self.resolver.cache.piece_folder(model_revision);
        let digest = Digest::try_from(digest).ok()?;
        blocking(move || Ok(PieceCache::stored_header(&folder, &digest))).await.ok()?
    }

    /// Opens a revision's piece cache, creating its folder and storing its header.
    pub async fn piece_cache(
        &self,
        model_revision: &ModelRevision,
        header: Arc<Header>,
    ) -> Result<Arc<PieceCache>, WeightsError> {
        let piece_cache = self.shared_piece_cache(&model_revision.id, header);
        let source = model_revision.source.clone();
        blocking(move || {
            write_label(piece_cache.folder(), &source.unwrap_or_default(), Vec::new())?;
            piece_cache.store_header().map(|()| piece_cache)
        })
        .await
    }

    /// Returns the one piece cache of a revision, so that its users share the record of what has
    /// been verified.
    fn shared_piece_cache(&self, model_revision: &Bytes, header: Arc<Header>) -> Arc<PieceCache> {
        let mut piece_caches = self.piece_caches.lock().unwrap_or_else(PoisonError::into_inner);
        piece_caches.retain(|_, piece_cache| piece_cache.strong_count() > 0);
        let cache = &self.resolver.cache;
        let new = || {
            Arc::new(PieceCache::new(cache.piece_folder(model_revision), header, cache.piece_size))
        };
        let piece_cache =
            piece_caches.get(model_revision).and_then(Weak::upgrade).unwrap_or_else(new);
        piece_caches.insert(model_revision.clone(), Arc::downgrade(&piece_cache));
        piece_cache
    }
}
