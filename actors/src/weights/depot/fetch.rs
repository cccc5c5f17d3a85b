//! Fills a shelf with the pieces that it lacks, from the peers that have them or else from the hub.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use covey_formats::TensorSource;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{Edition, Piece, PieceRequest, Progress, model_source::Place, piece_reply::Outcome},
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};

use super::{Depot, hashed};
use crate::weights::{
    WeightsError, blocking, cache::Urgency, hub::Snapshot, is_gguf, pieces::PieceId, progress,
    shelf::Shelf,
};

/// The pieces under way at once.
const WINDOW: usize = 4;

/// For one piece from one holder, which may be serving others over Wi-Fi.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// The holders are asked in rounds, for this long: one may have yet to hear of the model.
const PATIENCE: Duration = Duration::from_secs(10);
const ROUND_PAUSE: Duration = Duration::from_millis(50);

struct Fetch<'a> {
    depot: &'a Depot,
    edition: &'a Edition,
    shelf: &'a Arc<Shelf>,
    report: &'a (dyn Fn(Progress) + Sync),
    /// The other nodes that may have pieces, and whether each reads the source.
    holders: Vec<(NodeId, bool)>,
    /// The holder that gave the last piece.
    favourite: AtomicUsize,
    hub: OnceCell<(Snapshot, Vec<(String, u64)>)>,
}

impl Depot {
    /// Returns once the shelf has a sound copy of each of `pieces`. Spare ones come one at a time,
    /// leave the link idle half of the time, and wait while any other fetch runs.
    pub async fn fetch(
        &self,
        edition: &Edition,
        shelf: &Arc<Shelf>,
        pieces: BTreeSet<PieceId>,
        urgency: Urgency,
        report: &(dyn Fn(Progress) + Sync),
    ) -> Result<(), Failure> {
        let is_spare = urgency == Urgency::Spare;
        let _urgent = (!is_spare).then(|| self.urgent.subscribe());
        let (own, cache) = (Arc::clone(shelf), Arc::clone(&self.library.cache));
        let (missing, total_bytes) = blocking(move || {
            let missing: Vec<_> = pieces.into_iter().filter(|&id| !own.has(id)).collect();
            let bytes = missing.iter().map(|id| id.bytes(own.header())).sum();
            cache.make_room(bytes, urgency).map(|()| (missing, bytes))
        })
        .await?;

        let readers = edition.readers.iter().map(|&node| (node, true));
        let holders = readers.chain(edition.holders.iter().map(|&node| (node, false)));
        let holders = holders.filter(|(node, _)| *node != self.mesh.id()).collect();
        let (favourite, hub, done_bytes) =
            (AtomicUsize::new(0), OnceCell::new(), AtomicU64::new(0));
        let fetch = Fetch { depot: self, edition, shelf, report, holders, favourite, hub };
        let (fetch, done_bytes) = (&fetch, &done_bytes);
        let one = |id: PieceId| async move {
            if is_spare {
                self.urgent.closed().await;
            }
            let started = Instant::now();
            fetch.piece(id).await?;
            let bytes = id.bytes(shelf.header());
            report(progress("fetching", done_bytes.fetch_add(bytes, Relaxed) + bytes, total_bytes));
            sleep(started.elapsed().min(PATIENCE) * u32::from(is_spare)).await;
            Ok::<_, Failure>(())
        };
        let window = if is_spare { 1 } else { WINDOW };
        stream::iter(missing).map(Ok).try_for_each_concurrent(window, one).await
    }
}

impl Fetch<'_> {
    async fn piece(&self, id: PieceId) -> Result<(), Failure> {
        let (mut deadline, mut cause) = (Instant::now() + PATIENCE, "no node has it".to_owned());
        let mut hub_error = None;
        while Instant::now() < deadline {
            let (first, mut is_coming) = (self.favourite.load(Relaxed), false);
            for at in (first..self.holders.len()).chain(0..first) {
                let (holder, is_for_reader) = self.holders[at];
                match self.ask(holder, is_for_reader, id).await {
                    Outcome::Piece(piece) => {
                        if self.keep(id, piece).await? {
                            self.favourite.store(at, Relaxed);
                            return Ok(());
                        }
                        cause = format!("node {holder} sent a corrupt copy");
                        tracing::warn!("{cause} of a piece, which is fetched again");
                    }
                    Outcome::Preparing(mut progress) => {
                        is_coming = true;
                        if !progress.activity.is_empty() {
                            progress.activity.insert_str(0, "waiting while another node is ");
                            (self.report)(progress);
                        }
                    }
                    Outcome::Failure(failure) if failure.kind() == FailureKind::Overloaded => {
                        is_coming = true
                    }
                    Outcome::Failure(failure)
                        if !is_for_reader && failure.kind() == FailureKind::NotFound => {}
                    Outcome::Failure(failure) => cause = failure.message,
                }
            }
            if is_coming {
                deadline = Instant::now() + PATIENCE;
            } else if hub_error.is_none() {
                match self.ask_hub(id).await {
                    Ok(None) => {}
                    Ok(Some(piece)) => return self.keep(id, piece).await.map(drop),
                    Err(error) if self.holders.is_empty() => return Err(error.into()),
                    // The hub is asked once, and the holders then have all their time.
                    Err(error) => (hub_error, deadline) = (Some(error), Instant::now() + PATIENCE),
                }
            }
            sleep(ROUND_PAUSE).await;
        }
        hub_error.map_or(Ok(()), Err)?;
        let tensor = id.locate(self.shelf.header()).map_or("", |(tensor, _)| &tensor.name);
        let message =
            format!("cannot fetch {tensor}: {cause}; start a node that has the model's file");
        Err(Failure::new(FailureKind::Unavailable, message))
    }

    async fn ask(&self, holder: NodeId, is_for_reader: bool, id: PieceId) -> Outcome {
        let (PieceId { tensor, index: piece }, edition) = (id, self.edition.id.clone());
        let request = |id| PieceRequest { id, edition, tensor, piece, is_for_reader };
        let reply = self.depot.asking.ask(holder, ANSWER_LIMIT, request).await;
        let unknown =
            || Failure::new(FailureKind::Internal, "a node's reply is of an unknown kind");
        reply.and_then(|reply| reply.outcome.ok_or_else(unknown)).unwrap_or_else(Outcome::Failure)
    }

    /// Nothing, unless the source is a GGUF file of the hub.
    async fn ask_hub(&self, id: PieceId) -> Result<Option<Piece>, WeightsError> {
        let source = self.edition.source.as_ref();
        let source =
            source.filter(|it| matches!(it.place, Some(Place::Hub(_))) && is_gguf(&it.quant));
        let Some((source, (_, range))) = source.zip(id.locate(self.shelf.header())) else {
            return Ok(None);
        };
        let open = async || {
            let snapshot = self.depot.library.snapshot(source).await?;
            match snapshot.gguf_header().await? {
                (header, places) if header == *self.shelf.header() => Ok((snapshot, places)),
                _ => Err(WeightsError::Invalid(format!(
                    "the hub has another {source} now; load it again"
                ))),
            }
        };
        let (snapshot, places) = self.hub.get_or_try_init(open).await?;
        let (part, start) = &places[id.tensor as usize];
        Ok(Some(hashed(snapshot.read(part, start + range.start..start + range.end).await?)))
    }

    /// Stores a piece if it is sound, and says whether it was.
    async fn keep(&self, id: PieceId, piece: Piece) -> Result<bool, Failure> {
        let shelf = Arc::clone(self.shelf);
        let put = move || shelf.is_sound(id, &piece).then(|| shelf.put(id, &piece)).transpose();
        Ok(blocking(put).await?.is_some())
    }
}
