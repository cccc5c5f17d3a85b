//! Answers a peer's request for a piece. A request names a model revision, and never a path.
//!
//! The model revision is one of the catalog's, or one that the coordinator has lately profiled: weights that
//! replace a working model's are fetched before the catalog has them.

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

use super::Depot;
use crate::weights::{WatchedFile, WeightsError, blocking, pieces::PieceId, shelf::Shelf};

/// No more than this many profiled model revisions are remembered.
const MAX_PROFILED: usize = 64;

/// What this node serves one model revision from.
#[derive(Default)]
pub(super) struct Supply {
    shelf: OnceCell<Arc<Shelf>>,
    source: Mutex<Option<Source>>,
}

/// The source, which may first have to be downloaded and converted.
struct Source {
    state: tokio::sync::watch::Receiver<Opening>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
enum Opening {
    Busy(Progress),
    Open(Arc<WatchedFile>),
    Failed(Failure),
}

impl Depot {
    /// Answers on a task of this thread's runtime.
    pub fn serve(self: &Arc<Self>, peer: NodeId, request: PieceRequest) {
        let depot = Arc::clone(self);
        let permit = Arc::clone(&self.serving).try_acquire_owned();
        tokio::spawn(async move {
            let outcome = match &permit {
                Ok(_) => depot.find(&request).await.unwrap_or_else(Outcome::Failure),
                Err(_) => Outcome::Failure(Failure::new(FailureKind::Overloaded, "it is busy")),
            };
            // The peer learns of a broken link by itself.
            depot.mesh.send(peer, PieceReply { id: request.id, outcome: Some(outcome) }).ok();
        });
    }

    /// From now on serves a model revision that a profile request is about.
    pub fn offer(&self, model_revision: ModelRevision) {
        let mut profiled = self.profiled.lock().unwrap_or_else(PoisonError::into_inner);
        profiled.retain(|earlier| earlier.id != model_revision.id);
        profiled.push_front(model_revision);
        profiled.truncate(MAX_PROFILED);
    }

    /// The model revision with this id, if peers may have its pieces.
    fn offered(&self, id: &[u8]) -> Option<ModelRevision> {
        let wanted = self
            .library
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

    /// Closes the files of the model revisions that are not in the catalog. A request opens one again.
    pub fn retain_wanted(&self) {
        let wanted = self.library.cache.wanted.borrow().clone();
        let mut supplies = self.supplies.lock().unwrap_or_else(PoisonError::into_inner);
        supplies.retain(|model_revision, _| {
            wanted.iter().any(|model| model.model_revision == model_revision)
        });
    }

    async fn find(self: &Arc<Self>, request: &PieceRequest) -> Result<Outcome, Failure> {
        let absent = |what| Failure::new(FailureKind::NotFound, what);
        let model_revision = self
            .offered(&request.model_revision)
            .ok_or_else(|| absent("its catalog has no such model"))?;
        let supply = {
            let mut supplies = self.supplies.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(supplies.entry(model_revision.id.clone()).or_default())
        };
        let id = PieceId { tensor: request.tensor, index: request.piece };
        let piece = if request.is_for_reader {
            match self.source(&supply, model_revision) {
                Opening::Busy(progress) => return Ok(Outcome::Preparing(progress)),
                Opening::Failed(failure) => return Err(failure),
                Opening::Open(file) => blocking(move || first_read(&file, id)).await?,
            }
        } else {
            let stored = async || {
                let header =
                    self.stored_header(&model_revision.id, &model_revision.header_digest).await;
                header
                    .map(|header| self.shared_shelf(&model_revision.id, Arc::new(header)))
                    .ok_or(())
            };
            let shelf = supply.shelf.get_or_try_init(stored).await.ok().cloned();
            blocking(move || Ok(shelf.and_then(|shelf| shelf.get(id)))).await?
        };
        let piece = piece.ok_or_else(|| absent("it lacks that piece"))?;
        Ok(match piece.hash == request.known_hash {
            true => Outcome::Unchanged(Unchanged {}),
            false => Outcome::Piece(piece),
        })
    }

    /// Starts to open the source unless that is under way. After a failure, the next call tries again.
    fn source(self: &Arc<Self>, supply: &Supply, model_revision: ModelRevision) -> Opening {
        let mut source = supply.source.lock().unwrap_or_else(PoisonError::into_inner);
        // A file that was only touched, or was overwritten with the same bytes, can be opened again.
        source.take_if(
            |source| matches!(&*source.state.borrow(), Opening::Open(file) if !file.is_intact()),
        );
        let opening = source.get_or_insert_with(|| {
            let (state, seen) = tokio::sync::watch::channel(Opening::Busy(Progress::default()));
            let depot = Arc::clone(self);
            let meter = state.clone();
            let task = tokio::spawn(async move {
                let report = Arc::new(move |progress| drop(meter.send(Opening::Busy(progress))));
                let opened = depot.open(&model_revision, None, report).await;
                state.send_replace(opened.map_or_else(Opening::Failed, Opening::Open));
            });
            Source { state: seen, _task: AbortOnDropHandle::new(task) }
        });
        let opening = opening.state.borrow().clone();
        source.take_if(|_| matches!(opening, Opening::Failed(_)));
        opening
    }
}

/// The hash that this gives stays with every later copy.
fn first_read(file: &WatchedFile, id: PieceId) -> Result<Option<Piece>, WeightsError> {
    let Some((tensor, range)) = id.locate(file.header()) else { return Ok(None) };
    let mut data = vec![0; (range.end - range.start) as usize];
    file.read(tensor, range.start, &mut data)?;
    Ok(Some(super::hashed(data.into())))
}
