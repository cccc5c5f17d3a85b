//! Answers a peer's request for a piece. A request names a model revision, and never a path.
//!
//! The revision must be in the catalog, or in a recent profile request. The latter is needed
//! because weights that replace a working model's are fetched before the catalog has them.

use std::sync::{Arc, Mutex, PoisonError};

use covey_formats::TensorSource;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{
        ModelRevision, Piece, PieceReply, PieceRequest, Progress, WantedModel,
        piece_reply::{Outcome, Unchanged},
    },
};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::PieceExchange;
use crate::weights::{
    WatchedFile, WeightsError, blocking,
    piece_cache::{PieceCache, hashed},
    pieces::{PieceId, PieceSize},
};

/// No more than this many profiled model revisions are remembered.
const MAX_PROFILED: usize = 64;

/// What this node serves one revision from: its source, or its cached pieces.
#[derive(Default)]
pub(super) struct ServedRevision {
    piece_cache: OnceCell<Arc<PieceCache>>,
    source: Mutex<Option<Source>>,
}

/// The source, which may first have to be downloaded and converted.
struct Source {
    state: tokio::sync::watch::Receiver<SourceState>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
enum SourceState {
    Busy(Progress),
    Open(Arc<WatchedFile>),
    Failed(Failure),
}

impl PieceExchange {
    /// Answers on a task of this thread's runtime.
    pub fn serve(self: &Arc<Self>, peer: NodeId, request: PieceRequest) {
        let exchange = Arc::clone(self);
        let permit = Arc::clone(&self.serving).try_acquire_owned();
        tokio::spawn(async move {
            let outcome = match &permit {
                Ok(_) => exchange.find(&request).await.unwrap_or_else(Outcome::Failure),
                Err(_) => Outcome::Failure(Failure::new(FailureKind::Overloaded, "it is busy")),
            };
            // A failure means that the link broke, which the peer notices by itself.
            exchange.mesh.send(peer, PieceReply { id: request.id, outcome: Some(outcome) }).ok();
        });
    }

    /// Allows peers to fetch a revision that a profile request is about.
    pub fn offer(&self, model_revision: ModelRevision) {
        let mut profiled = self.profiled.lock().unwrap_or_else(PoisonError::into_inner);
        profiled.retain(|earlier| earlier.id != model_revision.id);
        profiled.push_front(model_revision);
        profiled.truncate(MAX_PROFILED);
    }

    /// The model revision with this id, if peers may have its pieces.
    fn offered(&self, id: &[u8]) -> Option<ModelRevision> {
        let wanted = self
            .resolver
            .cache
            .wanted
            .borrow()
            .iter()
            .find(|model| model.model_revision == id)
            .cloned();
        if let Some(WantedModel { source, header_digest, model_revision: id, .. }) = wanted {
            return Some(ModelRevision { source, header_digest, id, ..ModelRevision::default() });
        }
        let profiled = self.profiled.lock().unwrap_or_else(PoisonError::into_inner);
        profiled.iter().find(|model_revision| model_revision.id == id).cloned()
    }

    /// Closes the files of the revisions that are not in the catalog. A request opens one again.
    pub fn retain_wanted(&self) {
        let wanted = self.resolver.cache.wanted.borrow().clone();
        let mut served_revisions =
            self.served_revisions.lock().unwrap_or_else(PoisonError::into_inner);
        served_revisions.retain(|model_revision, _| {
            wanted.iter().any(|model| model.model_revision == model_revision)
        });
    }

    async fn find(self: &Arc<Self>, request: &PieceRequest) -> Result<Outcome, Failure> {
        let absent = |what| Failure::new(FailureKind::NotFound, what);
        let model_revision = self
            .offered(&request.model_revision)
            .ok_or_else(|| absent("its catalog has no such model"))?;
        let served = {
            let mut served_revisions =
                self.served_revisions.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(served_revisions.entry(model_revision.id.clone()).or_default())
        };
        let id = PieceId::requested(request);
        let piece = if request.is_for_reader {
            match self.source(&served, model_revision) {
                SourceState::Busy(progress) => return Ok(Outcome::Preparing(progress)),
                SourceState::Failed(failure) => return Err(failure),
                SourceState::Open(file) => {
                    let piece_size = self.resolver.cache.piece_size;
                    blocking(move || read_from_source(&file, piece_size, id)).await?
                }
            }
        } else {
            let stored = async || {
                let header =
                    self.stored_header(&model_revision.id, &model_revision.header_digest).await;
                header
                    .map(|header| self.shared_piece_cache(&model_revision.id, Arc::new(header)))
                    .ok_or(())
            };
            let piece_cache = served.piece_cache.get_or_try_init(stored).await.ok().cloned();
            blocking(move || Ok(piece_cache.and_then(|piece_cache| piece_cache.get(id)))).await?
        };
        let piece = piece.ok_or_else(|| absent("it lacks that piece"))?;
        Ok(if piece.hash == request.known_hash {
            Outcome::Unchanged(Unchanged {})
        } else {
            Outcome::Piece(piece)
        })
    }

    /// Starts to open the source unless that is under way, and returns its state. After a failure,
    /// the next call tries again.
    fn source(
        self: &Arc<Self>,
        served: &ServedRevision,
        model_revision: ModelRevision,
    ) -> SourceState {
        let mut source = served.source.lock().unwrap_or_else(PoisonError::into_inner);
        // A file that was only touched, or was overwritten with the same bytes, can be opened again.
        source.take_if(
            |source| matches!(&*source.state.borrow(), SourceState::Open(file) if !file.is_intact()),
        );
        let current = source.get_or_insert_with(|| {
            let (state, seen) = tokio::sync::watch::channel(SourceState::Busy(Progress::default()));
            let exchange = Arc::clone(self);
            let progress_state = state.clone();
            let task = tokio::spawn(async move {
                let report = Arc::new(move |progress| {
                    drop(progress_state.send(SourceState::Busy(progress)))
                });
                let opened = exchange.open(&model_revision, None, report).await;
                state.send_replace(opened.map_or_else(SourceState::Failed, SourceState::Open));
            });
            Source { state: seen, _task: AbortOnDropHandle::new(task) }
        });
        let current = current.state.borrow().clone();
        source.take_if(|_| matches!(current, SourceState::Failed(_)));
        current
    }
}

/// Reads a piece from the source and hashes it. That hash stays with every later copy.
fn read_from_source(
    file: &WatchedFile,
    piece_size: PieceSize,
    id: PieceId,
) -> Result<Option<Piece>, WeightsError> {
    let Some((tensor, range)) = piece_size.locate(file.header(), id) else { return Ok(None) };
    let mut data = vec![0; (range.end - range.start) as usize];
    file.read(tensor, range.start, &mut data)?;
    Ok(Some(hashed(data.into())))
}
