//! Answers a peer's request for a piece. A request names an edition of the catalog, and never a path.

use std::sync::{Arc, Mutex, PoisonError};

use covey_formats::{GgufFile, TensorSource};
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{Piece, PieceReply, PieceRequest, Progress, WantedModel, piece_reply::Outcome},
};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::Depot;
use crate::weights::{WeightsError, blocking, pieces::PieceId, shelf::Shelf};

/// What this node serves one edition from.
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
    Open(Arc<GgufFile>),
    Failed(Failure),
}

impl Depot {
    /// Answers on a task of this thread's runtime.
    pub fn serve(self: &Arc<Self>, peer: NodeId, request: PieceRequest) {
        let (depot, permit) = (Arc::clone(self), Arc::clone(&self.serving).try_acquire_owned());
        tokio::spawn(async move {
            let outcome = match &permit {
                Ok(_) => depot.find(&request).await.unwrap_or_else(Outcome::Failure),
                Err(_) => Outcome::Failure(Failure::new(FailureKind::Overloaded, "it is busy")),
            };
            // The peer learns of a broken link by itself.
            depot.mesh.send(peer, PieceReply { id: request.id, outcome: Some(outcome) }).ok();
        });
    }

    /// Lets go of the editions that have left the catalog.
    pub fn retain_wanted(&self) {
        let wanted = self.library.cache.wanted.borrow().clone();
        let mut supplies = self.supplies.lock().unwrap_or_else(PoisonError::into_inner);
        supplies.retain(|edition, _| wanted.iter().any(|model| model.edition == edition));
    }

    async fn find(&self, request: &PieceRequest) -> Result<Outcome, Failure> {
        let absent = |what| Failure::new(FailureKind::NotFound, what);
        let wanted = self
            .library
            .cache
            .wanted
            .borrow()
            .iter()
            .find(|it| it.edition == request.edition)
            .cloned();
        let wanted = wanted.ok_or_else(|| absent("its catalog has no such model"))?;
        let supply = {
            let mut supplies = self.supplies.lock().unwrap_or_else(PoisonError::into_inner);
            Arc::clone(supplies.entry(wanted.edition.clone()).or_default())
        };
        let id = PieceId { tensor: request.tensor, index: request.piece };
        let piece = if request.is_for_reader {
            match self.source(&supply, wanted) {
                Opening::Busy(progress) => return Ok(Outcome::Preparing(progress)),
                Opening::Failed(failure) => return Err(failure),
                Opening::Open(file) => blocking(move || first_read(&file, id)).await?,
            }
        } else {
            let stored = async || {
                let header = self.stored_header(&wanted.edition, &wanted.header_digest).await;
                header.map(|header| self.shared_shelf(&wanted.edition, Arc::new(header))).ok_or(())
            };
            let shelf = supply.shelf.get_or_try_init(stored).await.ok().cloned();
            blocking(move || Ok(shelf.and_then(|shelf| shelf.get(id)))).await?
        };
        piece.map(Outcome::Piece).ok_or_else(|| absent("it lacks that piece"))
    }

    /// Starts to open the source unless that is under way. After a failure, the next call tries again.
    fn source(&self, supply: &Supply, wanted: WantedModel) -> Opening {
        let mut source = supply.source.lock().unwrap_or_else(PoisonError::into_inner);
        let opening = source.get_or_insert_with(|| {
            let (state, seen) = tokio::sync::watch::channel(Opening::Busy(Progress::default()));
            let (library, meter) = (self.library.clone(), state.clone());
            let task = tokio::spawn(async move {
                let source = wanted.source.unwrap_or_default();
                let opened =
                    library.open(&source, move |it| drop(meter.send(Opening::Busy(it)))).await;
                let changed = format!("the model at {source} has changed; load it again");
                state.send_replace(match opened {
                    Ok(it) if it.stamp.digest[..] == wanted.header_digest => {
                        Opening::Open(Arc::new(it.file))
                    }
                    Ok(_) => Opening::Failed(Failure::new(FailureKind::Invalid, changed)),
                    Err(error) => Opening::Failed(error.into()),
                });
            });
            Source { state: seen, _task: AbortOnDropHandle::new(task) }
        });
        let opening = opening.state.borrow().clone();
        source.take_if(|_| matches!(opening, Opening::Failed(_)));
        opening
    }
}

/// The hash that this gives stays with every later copy.
fn first_read(file: &GgufFile, id: PieceId) -> Result<Option<Piece>, WeightsError> {
    let Some((tensor, range)) = id.locate(file.header()) else { return Ok(None) };
    let mut data = vec![0; (range.end - range.start) as usize];
    file.read(tensor, range.start, &mut data)?;
    Ok(Some(super::hashed(data.into())))
}
