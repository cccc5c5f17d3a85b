//! Fetching pieces from peers or the hub, and serving them.
//!
//! - `fetch`: fills a shelf.
//! - `runs`: gathers pieces into large requests to the hub.
//! - `serve`: answers a peer's request, for an edition of the catalog or of a recent survey.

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
    peer::{Edition, Piece, PieceReply},
};
use tokio::sync::{Semaphore, watch};

use super::{
    Digest, Library, Report, WatchedFile, WeightsError, blocking,
    cache::write_label,
    digest,
    edition::{Kinship, kinship},
    shelf::Shelf,
    source_changed,
};
use crate::mesh::{Mesh, asking::Asking};

/// Beyond this many requests at once, a peer is told to ask again.
const MAX_SERVED: usize = 8;

pub(super) struct Depot {
    pub library: Library,
    pub asking: Asking<PieceReply>,
    mesh: Mesh,
    /// By edition.
    shelves: Mutex<HashMap<Bytes, Weak<Shelf>>>,
    /// The sources that this node has open, by edition.
    files: Mutex<HashMap<Bytes, Weak<WatchedFile>>>,
    /// The editions of the latest surveys, newest first.
    surveyed: Mutex<VecDeque<Edition>>,
    supplies: Mutex<HashMap<Bytes, Arc<serve::Supply>>>,
    serving: Arc<Semaphore>,
    /// It has a receiver for each fetch of what a plan needs. Spare copies wait until it has none.
    urgent: watch::Sender<()>,
}

impl Depot {
    pub fn new(library: Library, mesh: Mesh) -> Self {
        let (shelves, files, surveyed, supplies, urgent) = Default::default();
        let asking = Asking::new(mesh.clone());
        let serving = Arc::new(Semaphore::new(MAX_SERVED));
        Self { library, asking, mesh, shelves, files, surveyed, supplies, serving, urgent }
    }

    /// An edition's file, if this node has it open and it is unchanged. Its path may by now lead to
    /// another file, or to none.
    pub fn open_file(&self, edition: &[u8]) -> Option<Arc<WatchedFile>> {
        let files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.get(edition)?.upgrade().filter(|file| file.is_intact())
    }

    /// Opens the source, if that is this edition. The file shares `header` if it has an equal one.
    pub async fn open(
        &self,
        edition: &Edition,
        header: Option<Arc<Header>>,
        report: Report,
    ) -> Result<Arc<WatchedFile>, Failure> {
        if let Some(file) = self.open_file(&edition.id) {
            return Ok(file);
        }
        let source = edition.source.clone().unwrap_or_default();
        let (mut file, own) = self.library.open_identified(&source, report).await?;
        if kinship(&own, &digest(file.header()), edition, false) != Kinship::Same {
            return Err(source_changed(&source));
        }
        if let Some(header) = header {
            file.share_header(&header);
        }
        let file = Arc::new(file);
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        files.retain(|_, file| file.strong_count() > 0);
        let id = if edition.id.is_empty() { own } else { edition.id.clone() };
        files.insert(id, Arc::downgrade(&file));
        Ok(file)
    }

    /// The header that an earlier run stored with an edition's pieces.
    pub async fn stored_header(&self, edition: &[u8], digest: &[u8]) -> Option<Header> {
        let folder = self.library.cache.shelf_folder(edition);
        let digest = Digest::try_from(digest).ok()?;
        blocking(move || Ok(Shelf::stored_header(&folder, &digest))).await.ok()?
    }

    /// An edition's shelf, with its folder made and its header stored.
    pub async fn shelf(
        &self,
        edition: &Edition,
        header: Arc<Header>,
    ) -> Result<Arc<Shelf>, WeightsError> {
        let shelf = self.shared_shelf(&edition.id, header);
        let source = edition.source.clone();
        blocking(move || {
            write_label(shelf.folder(), &source.unwrap_or_default(), Vec::new())?;
            shelf.keep_header().map(|()| shelf)
        })
        .await
    }

    /// All who use a shelf at once share what they have checked of it.
    fn shared_shelf(&self, edition: &Bytes, header: Arc<Header>) -> Arc<Shelf> {
        let mut shelves = self.shelves.lock().unwrap_or_else(PoisonError::into_inner);
        shelves.retain(|_, shelf| shelf.strong_count() > 0);
        let new = || Arc::new(Shelf::new(self.library.cache.shelf_folder(edition), header));
        let shelf = shelves.get(edition).and_then(Weak::upgrade).unwrap_or_else(new);
        shelves.insert(edition.clone(), Arc::downgrade(&shelf));
        shelf
    }
}

fn hashed(data: Bytes) -> Piece {
    Piece { hash: blake3::hash(&data).as_bytes().to_vec().into(), data }
}
