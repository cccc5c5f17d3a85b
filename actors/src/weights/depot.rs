//! Fetching pieces from peers or the hub, and serving them.
//!
//! - `fetch`: fills a shelf.
//! - `runs`: gathers pieces into large requests to the hub.
//! - `serve`: answers a peer's request, for a model revision of the catalog or of a recent profile request.

mod fetch;
mod runs;
mod serve;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use bytes::Bytes;
use covey_formats::{Header, TensorSource};
use covey_proto::{
    Failure,
    peer::{ModelRevision, Piece, PieceReply},
};
use tokio::sync::{Semaphore, watch};

use super::{
    Digest, Report, SourceResolver, WatchedFile, WeightsError, blocking,
    cache::write_label,
    digest,
    model_revision::{Kinship, kinship},
    shelf::Shelf,
    source_changed,
};
use crate::mesh::{Mesh, requests::PendingRequests};

/// Beyond this many requests at once, a peer is told to ask again.
const MAX_SERVED: usize = 8;

pub(super) struct Depot {
    pub library: SourceResolver,
    pub requests: PendingRequests<PieceReply>,
    mesh: Mesh,
    /// By model revision.
    shelves: Mutex<HashMap<Bytes, Weak<Shelf>>>,
    /// The sources that this node has open, by model revision.
    files: Mutex<HashMap<Bytes, Weak<WatchedFile>>>,
    /// The model revisions of the latest profiles, newest first.
    profiled: Mutex<VecDeque<ModelRevision>>,
    supplies: Mutex<HashMap<Bytes, Arc<serve::Supply>>>,
    serving: Arc<Semaphore>,
    /// It has a receiver for each fetch of what a plan needs. Spare copies wait until it has none.
    urgent: watch::Sender<()>,
}

impl Depot {
    pub fn new(library: SourceResolver, mesh: Mesh) -> Self {
        let (shelves, files, profiled, supplies, urgent) = Default::default();
        let requests = PendingRequests::new(mesh.clone());
        let serving = Arc::new(Semaphore::new(MAX_SERVED));
        Self { library, requests, mesh, shelves, files, profiled, supplies, serving, urgent }
    }

    /// A model revision's file, if this node has it open and it is unchanged. Its path may by now lead to
    /// another file, or to none.
    pub fn open_file(&self, model_revision: &[u8]) -> Option<Arc<WatchedFile>> {
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.get(model_revision)?.upgrade().filter(|file| file.is_intact())
    }

    /// Opens the source, if that is this model revision. The file shares `header` if it has an equal one.
    pub async fn open(
        &self,
        model_revision: &ModelRevision,
        header: Option<Arc<Header>>,
        report: Report,
    ) -> Result<Arc<WatchedFile>, Failure> {
        if let Some(file) = self.open_file(&model_revision.id) {
            return Ok(file);
        }
        let source = model_revision.source.clone().unwrap_or_default();
        let (mut file, own) = self.library.open_identified(&source, report).await?;
        if kinship(&own, &digest(file.header()), model_revision, false) != Kinship::Same {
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
        let folder = self.library.cache.shelf_folder(model_revision);
        let digest = Digest::try_from(digest).ok()?;
        blocking(move || Ok(Shelf::stored_header(&folder, &digest))).await.ok()?
    }

    /// A model revision's shelf, with its folder made and its header stored.
    pub async fn shelf(
        &self,
        model_revision: &ModelRevision,
        header: Arc<Header>,
    ) -> Result<Arc<Shelf>, WeightsError> {
        let shelf = self.shared_shelf(&model_revision.id, header);
        let source = model_revision.source.clone();
        blocking(move || {
            write_label(shelf.folder(), &source.unwrap_or_default(), Vec::new())?;
            shelf.keep_header().map(|()| shelf)
        })
        .await
    }

    /// All who use a shelf at once share what they have checked of it.
    fn shared_shelf(&self, model_revision: &Bytes, header: Arc<Header>) -> Arc<Shelf> {
        let mut shelves = self.shelves.lock().unwrap_or_else(PoisonError::into_inner);
        shelves.retain(|_, shelf| shelf.strong_count() > 0);
        let new = || Arc::new(Shelf::new(self.library.cache.shelf_folder(model_revision), header));
        let shelf = shelves.get(model_revision).and_then(Weak::upgrade).unwrap_or_else(new);
        shelves.insert(model_revision.clone(), Arc::downgrade(&shelf));
        shelf
    }
}

fn hashed(data: Bytes) -> Piece {
    Piece { hash: blake3::hash(&data).as_bytes().to_vec().into(), data }
}
