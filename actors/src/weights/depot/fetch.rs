//! Fills a shelf with the pieces that it lacks, from the peers that have them or else from the hub.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::{Buf, Bytes};
use covey_formats::TensorSource;
use covey_proto::{
    Failure, FailureKind, NodeId,
    peer::{
        ModelRevision, ModelSource, Piece, PieceRequest, model_source::Place, piece_reply::Outcome,
    },
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{
    Depot, hashed,
    runs::{Run, runs},
};
use crate::weights::{
    Reporter, WeightsError, blocking, cache::Urgency, hub::Snapshot, is_gguf, pieces::PieceId,
    progress, shelf::Shelf,
};

/// The pieces, or the hub's runs of them, that are under way at once.
const WINDOW: usize = 4;

/// For one piece from one holder, which may be serving others over Wi-Fi.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// The holders are asked in rounds, for this long: one may have yet to hear of the model.
const PATIENCE: Duration = Duration::from_secs(10);
const ROUND_PAUSE: Duration = Duration::from_millis(50);

struct Fetch<'a> {
    depot: &'a Depot,
    model_revision: &'a ModelRevision,
    shelf: &'a Arc<Shelf>,
    urgency: Urgency,
    report: Reporter<'a>,
    holders: Vec<Holder>,
    /// The holder that gave the last piece.
    favourite: AtomicUsize,
    /// The files of pieces from the source's earlier model revisions, many of which may be unchanged.
    former: BTreeMap<PieceId, PathBuf>,
    done_bytes: AtomicU64,
    total_bytes: u64,
}

/// Another node that may have pieces.
struct Holder {
    node: NodeId,
    is_reader: bool,
    /// It could not read the source. That it then tries again is no reason to wait for it.
    has_failed: AtomicBool,
}

/// A piece that no holder gave.
struct Lack {
    id: PieceId,
    cause: String,
}

impl Depot {
    /// Returns once the shelf has a sound copy of each of `pieces`. Spare ones come one at a time,
    /// leave the link idle half of the time, and wait while any other fetch runs.
    pub async fn fetch(
        &self,
        model_revision: &ModelRevision,
        shelf: &Arc<Shelf>,
        pieces: BTreeSet<PieceId>,
        urgency: Urgency,
        report: Reporter<'_>,
    ) -> Result<(), Failure> {
        let _urgent = (urgency == Urgency::Needed).then(|| self.urgent.subscribe());
        let source = model_revision.source.clone().unwrap_or_default();
        let is_hub_file = matches!(source.place, Some(Place::Hub(_))) && is_gguf(&source.quant);
        let own = Arc::clone(shelf);
        let cache = Arc::clone(&self.library.cache);
        let labelled = source.clone();
        let (missing, total_bytes, former) = blocking(move || {
            let mut former = cache.former_pieces(&labelled, &own, urgency);
            // A commit fixes a hub file's bytes, so its earlier pieces need nobody's word.
            for (id, file) in former.extract_if(.., |_, _| is_hub_file) {
                own.adopt(id, &file);
            }
            let missing: Vec<_> = pieces.into_iter().filter(|&id| !own.has(id)).collect();
            let bytes = missing.iter().map(|id| id.bytes(own.header())).sum();
            cache.make_room(bytes, urgency).map(|()| (missing, bytes, former))
        })
        .await?;

        let others = model_revision.readers.iter().chain(&model_revision.holders);
        let holders = others.filter(|node| **node != self.mesh.id()).map(|&node| Holder {
            node,
            is_reader: model_revision.readers.contains(&node),
            has_failed: false.into(),
        });
        let fetch = Fetch {
            depot: self,
            model_revision,
            shelf,
            urgency,
            report,
            holders: holders.collect(),
            favourite: 0.into(),
            former,
            done_bytes: 0.into(),
            total_bytes,
        };
        match is_hub_file {
            true => fetch.ask_peers_and_hub(&source, missing).await,
            false => fetch.insist(missing).await,
        }
    }
}

impl Fetch<'_> {
    /// Takes from the hub whatever no holder has now.
    async fn ask_peers_and_hub(
        &self,
        source: &ModelSource,
        pieces: Vec<PieceId>,
    ) -> Result<(), Failure> {
        let asked = stream::iter(pieces).map(|id| self.paced(self.piece(id, Duration::ZERO)));
        let lacks: Vec<_> = asked.buffer_unordered(self.window()).try_collect().await?;
        let mut lacking: Vec<_> = lacks.into_iter().flatten().map(|lack| lack.id).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        let Err(error) = self.ask_hub(source, &lacking).await else { return Ok(()) };
        if self.holders.is_empty() {
            return Err(error.into());
        }
        // The hub is asked once, and the holders then have all their time.
        lacking.retain(|&id| !self.shelf.is_checked(id));
        self.insist(lacking).await.map_err(|_| error.into())
    }

    /// Takes every piece from the holders.
    async fn insist(&self, pieces: Vec<PieceId>) -> Result<(), Failure> {
        let one = |id| async move {
            let Some(Lack { id, cause }) = self.paced(self.piece(id, PATIENCE)).await? else {
                return Ok(());
            };
            let tensor = id.locate(self.shelf.header()).map_or("", |(tensor, _)| &tensor.name);
            let message =
                format!("cannot fetch {tensor}: {cause}; start a node that has the model's file");
            Err(Failure::new(FailureKind::Unavailable, message))
        };
        stream::iter(pieces).map(Ok).try_for_each_concurrent(self.window(), one).await
    }

    fn window(&self) -> usize {
        if self.urgency == Urgency::Spare { 1 } else { WINDOW }
    }

    /// Holds a transfer of spare copies back, before and after it.
    async fn paced<T>(&self, transfer: impl Future<Output = T>) -> T {
        if self.urgency == Urgency::Needed {
            return transfer.await;
        }
        self.depot.urgent.closed().await;
        let started = Instant::now();
        let outcome = transfer.await;
        sleep(started.elapsed().min(PATIENCE)).await;
        outcome
    }

    /// Asks the holders in rounds, until none has been about to give the piece for `patience`.
    async fn piece(&self, id: PieceId, patience: Duration) -> Result<Option<Lack>, Failure> {
        let mut deadline = Instant::now() + patience;
        let mut cause = "no node has it".to_owned();
        let mut known_hash = self.former_hash(id).await?;
        loop {
            let first = self.favourite.load(Relaxed);
            let mut is_coming = false;
            for at in (first..self.holders.len()).chain(0..first) {
                let holder = &self.holders[at];
                match self.request(holder, id, known_hash.clone()).await {
                    Ok(Outcome::Piece(piece)) => {
                        holder.has_failed.store(false, Relaxed);
                        if self.keep(id, piece).await? {
                            self.favourite.store(at, Relaxed);
                            return Ok(None);
                        }
                        cause = format!("node {} sent a corrupt copy", holder.node);
                        tracing::warn!("{cause} of a piece, which is fetched again");
                    }
                    Ok(Outcome::Unchanged(_)) => {
                        if self.former.get(&id).is_some_and(|file| self.shelf.adopt(id, file)) {
                            self.count(id);
                            return Ok(None);
                        }
                        known_hash.clear();
                    }
                    Ok(Outcome::Preparing(mut progress)) => {
                        is_coming |= !holder.has_failed.load(Relaxed);
                        if !progress.activity.is_empty() {
                            progress.activity.insert_str(0, "waiting while another node is ");
                            (self.report)(progress);
                        }
                    }
                    Ok(Outcome::Failure(failure)) => match failure.kind() {
                        FailureKind::Overloaded => is_coming = true,
                        FailureKind::NotFound if !holder.is_reader => {}
                        kind => {
                            holder.has_failed.fetch_or(kind != FailureKind::NotFound, Relaxed);
                            cause = failure.message;
                        }
                    },
                    Err(unreached) => cause = unreached.message,
                }
            }
            if is_coming {
                deadline = Instant::now() + patience;
            } else if Instant::now() >= deadline {
                return Ok(Some(Lack { id, cause }));
            }
            sleep(ROUND_PAUSE).await;
        }
    }

    /// The hash of this piece in an earlier model revision, or nothing if no sound copy of that is here.
    async fn former_hash(&self, id: PieceId) -> Result<Bytes, WeightsError> {
        let Some(file) = self.former.get(&id).cloned() else { return Ok(Bytes::new()) };
        let shelf = Arc::clone(self.shelf);
        let piece = blocking(move || Ok(shelf.read_piece(id, &file))).await?;
        Ok(piece.map(|piece| Bytes::copy_from_slice(&piece.hash)).unwrap_or_default())
    }

    async fn request(
        &self,
        holder: &Holder,
        PieceId { tensor, index: piece }: PieceId,
        known_hash: Bytes,
    ) -> Result<Outcome, Failure> {
        let model_revision = self.model_revision.id.clone();
        let is_for_reader = holder.is_reader;
        let request =
            |id| PieceRequest { id, model_revision, tensor, piece, is_for_reader, known_hash };
        let reply = self.depot.requests.request(holder.node, ANSWER_LIMIT, request).await?;
        let unknown =
            || Failure::new(FailureKind::Internal, "a node's reply is of an unknown kind");
        reply.outcome.ok_or_else(unknown)
    }

    async fn ask_hub(&self, source: &ModelSource, pieces: &[PieceId]) -> Result<(), WeightsError> {
        let snapshot = self.depot.library.snapshot(source, self.report).await?;
        let layout = snapshot.layout(self.report).await?;
        if layout.header != *self.shelf.header() {
            let message = format!("the hub has another {source} now; load it again");
            return Err(WeightsError::Invalid(message));
        }
        let runs = runs(self.shelf.header(), &layout.positions, pieces);
        drop(layout);
        let one = |run| self.paced(self.take_run(&snapshot, run));
        stream::iter(runs).map(Ok).try_for_each_concurrent(self.window(), one).await
    }

    /// Stores each piece of a run as it arrives.
    async fn take_run(&self, snapshot: &Snapshot, run: Run) -> Result<(), WeightsError> {
        let mut body = snapshot.read(&run.part, run.bytes.clone())?;
        let mut chunk = Bytes::new();
        // This is the place in the file of the chunk's first byte.
        let mut at = run.bytes.start;
        for piece in run.pieces {
            let mut data = Vec::with_capacity((piece.bytes.end - piece.bytes.start) as usize);
            while at < piece.bytes.end {
                if chunk.is_empty() {
                    chunk = body.next(self.report).await?.ok_or(WeightsError::Stopped)?;
                }
                let len = chunk.len().min((piece.bytes.end - at) as usize);
                let skipped = len.min(piece.bytes.start.saturating_sub(at) as usize);
                data.extend_from_slice(&chunk[skipped..len]);
                chunk.advance(len);
                at += len as u64;
            }
            self.keep(piece.id, hashed(data.into())).await?;
        }
        Ok(())
    }

    /// Stores a piece if it is sound, and says whether it was.
    async fn keep(&self, id: PieceId, piece: Piece) -> Result<bool, WeightsError> {
        let shelf = Arc::clone(self.shelf);
        let put = move || shelf.is_sound(id, &piece).then(|| shelf.put(id, &piece)).transpose();
        Ok(blocking(put).await?.inspect(|()| self.count(id)).is_some())
    }

    /// Reports that one more piece is on the shelf.
    fn count(&self, id: PieceId) {
        let bytes = id.bytes(self.shelf.header());
        let done_bytes = self.done_bytes.fetch_add(bytes, Relaxed) + bytes;
        (self.report)(progress("fetching", done_bytes, self.total_bytes));
    }
}
