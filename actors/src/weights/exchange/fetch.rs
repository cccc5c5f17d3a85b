//! Fills a piece cache with the pieces that it lacks, from the peers that have them or else from
//! the hub.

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
        ModelRevision, ModelSource, Piece, PiecePart, PieceRequest, model_source::Place,
        piece_reply::Outcome,
    },
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{
    PieceExchange,
    ranges::{RangeRequest, coalesce},
};
use crate::weights::{
    ProgressFn, WeightsError, blocking,
    cache::Priority,
    hub::Snapshot,
    is_gguf,
    piece_cache::{PieceCache, hashed},
    pieces::{Part, PieceId},
    progress,
};

/// How many pieces, or range requests to the hub, are in flight at once.
const MAX_IN_FLIGHT: usize = 4;

/// The timeout for one piece from one holder, which may be serving others over Wi-Fi.
const PIECE_TIMEOUT: Duration = Duration::from_secs(60);

/// The holders are asked in rounds for this long, because one may have yet to hear of the model.
const RETRY_FOR: Duration = Duration::from_secs(10);
const ROUND_PAUSE: Duration = Duration::from_millis(50);

struct Fetch<'a> {
    exchange: &'a PieceExchange,
    model_revision: &'a ModelRevision,
    piece_cache: &'a Arc<PieceCache>,
    priority: Priority,
    report: ProgressFn<'a>,
    holders: Vec<Holder>,
    /// The index of the holder that gave the last piece, which is asked first.
    preferred_holder: AtomicUsize,
    /// The files of pieces from the source's earlier revisions, many of which may be unchanged.
    former: BTreeMap<PieceId, PathBuf>,
    done_bytes: AtomicU64,
    total_bytes: u64,
}

/// Another node that may have pieces.
struct Holder {
    node: NodeId,
    is_reader: bool,
    /// The holder could not read the source. Its further attempts are then no reason to wait for
    /// it.
    has_failed: AtomicBool,
}

/// A piece that no holder gave.
struct MissingPiece {
    id: PieceId,
    cause: String,
}

impl PieceExchange {
    /// Returns once the piece cache has a valid copy of each of `pieces`. A prefetch takes one
    /// piece at a time, leaves the link idle half of the time, and waits while any fetch for a load
    /// runs.
    pub async fn fetch(
        &self,
        model_revision: &ModelRevision,
        piece_cache: &Arc<PieceCache>,
        pieces: BTreeSet<PieceId>,
        priority: Priority,
        report: ProgressFn<'_>,
    ) -> Result<(), Failure> {
        let _load_fetch = (priority == Priority::Load).then(|| self.load_fetches.subscribe());
        let source = model_revision.source.clone().unwrap_or_default();
        let is_hub_file = matches!(source.place, Some(Place::Hub(_))) && is_gguf(&source.quant);
        let target = Arc::clone(piece_cache);
        let cache = Arc::clone(&self.resolver.cache);
        let own_source = source.clone();
        let (missing, total_bytes, former) = blocking(move || {
            let mut former = cache.former_pieces(&own_source, &target, priority);
            // A commit fixes a hub file's bytes, so its earlier pieces can be reused without asking
            // a peer.
            if is_hub_file {
                for (id, file) in std::mem::take(&mut former) {
                    target.adopt(id, &file);
                }
            }
            let missing = target.lacking(pieces);
            let bytes = missing.iter().map(|&id| target.piece_bytes(id)).sum();
            cache.make_room(bytes, priority).map(|()| (missing, bytes, former))
        })
        .await?;

        let others = model_revision.readers.iter().chain(&model_revision.holders);
        let holders = others.filter(|node| **node != self.mesh.id()).map(|&node| Holder {
            node,
            is_reader: model_revision.readers.contains(&node),
            has_failed: false.into(),
        });
        let fetch = Fetch {
            exchange: self,
            model_revision,
            piece_cache,
            priority,
            report,
            holders: holders.collect(),
            preferred_holder: 0.into(),
            former,
            done_bytes: 0.into(),
            total_bytes,
        };
        if is_hub_file {
            fetch.fetch_from_holders_or_hub(&source, missing).await
        } else {
            fetch.fetch_from_holders(missing).await
        }
    }
}

impl Fetch<'_> {
    /// Asks each holder once, and takes from the hub whatever none of them has.
    async fn fetch_from_holders_or_hub(
        &self,
        source: &ModelSource,
        pieces: Vec<PieceId>,
    ) -> Result<(), Failure> {
        let asked =
            stream::iter(pieces).map(|id| self.throttled(self.fetch_piece(id, Duration::ZERO)));
        let outcomes: Vec<_> = asked.buffer_unordered(self.max_in_flight()).try_collect().await?;
        let mut lacking: Vec<_> =
            outcomes.into_iter().flatten().map(|missing| missing.id).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        let Err(error) = self.fetch_from_hub(source, &lacking).await else { return Ok(()) };
        if self.holders.is_empty() {
            return Err(error.into());
        }
        // The hub has failed, so the holders are now asked for their full time.
        lacking.retain(|&id| !self.piece_cache.is_verified(id));
        self.fetch_from_holders(lacking).await.map_err(|_| error.into())
    }

    /// Fetches every piece from the holders.
    async fn fetch_from_holders(&self, pieces: Vec<PieceId>) -> Result<(), Failure> {
        let one = |id| async move {
            let Some(MissingPiece { id, cause }) =
                self.throttled(self.fetch_piece(id, RETRY_FOR)).await?
            else {
                return Ok(());
            };
            let tensor = self.piece_cache.locate(id).map_or("", |(tensor, _)| &tensor.name);
            let message =
                format!("cannot fetch {tensor}: {cause}; start a node that has the model's file");
            Err(Failure::new(FailureKind::Unavailable, message))
        };
        stream::iter(pieces).map(Ok).try_for_each_concurrent(self.max_in_flight(), one).await
    }

    fn max_in_flight(&self) -> usize {
        if self.priority == Priority::Prefetch { 1 } else { MAX_IN_FLIGHT }
    }

    /// Runs a transfer. For a prefetch, it first waits until no load is fetching, and then idles
    /// for as long as the transfer took.
    async fn throttled<T>(&self, transfer: impl Future<Output = T>) -> T {
        if self.priority == Priority::Load {
            return transfer.await;
        }
        self.exchange.load_fetches.closed().await;
        let started = Instant::now();
        let outcome = transfer.await;
        sleep(started.elapsed().min(RETRY_FOR)).await;
        outcome
    }

    /// Asks the holders for a piece in rounds, and stores it. It gives up when none of them has
    /// been busy or preparing the source for `retry_for`.
    async fn fetch_piece(
        &self,
        id: PieceId,
        retry_for: Duration,
    ) -> Result<Option<MissingPiece>, Failure> {
        let mut deadline = Instant::now() + retry_for;
        let mut cause = "no node has it".to_owned();
        let mut known_hash = self.former_hash(id).await?;
        loop {
            let first = self.preferred_holder.load(Relaxed);
            let mut is_coming = false;
            for at in (first..self.holders.len()).chain(0..first) {
                let holder = &self.holders[at];
                match self.request(holder, id, known_hash.clone()).await {
                    Ok(Outcome::Piece(piece)) => {
                        holder.has_failed.store(false, Relaxed);
                        if self.store(id, piece).await? {
                            self.preferred_holder.store(at, Relaxed);
                            return Ok(None);
                        }
                        cause = format!("node {} sent a corrupt copy", holder.node);
                        tracing::warn!("{cause} of a piece, which is fetched again");
                    }
                    Ok(Outcome::Unchanged(_)) => {
                        if self.former.get(&id).is_some_and(|file| self.piece_cache.adopt(id, file))
                        {
                            self.piece_cache.mark_verified(id);
                            self.report_stored(id);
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
                deadline = Instant::now() + retry_for;
            } else if Instant::now() >= deadline {
                return Ok(Some(MissingPiece { id, cause }));
            }
            sleep(ROUND_PAUSE).await;
        }
    }

    /// The hash of this piece in an earlier revision, or an empty one if no valid copy of that is
    /// here.
    async fn former_hash(&self, id: PieceId) -> Result<Bytes, WeightsError> {
        let Some(file) = self.former.get(&id).cloned() else { return Ok(Bytes::new()) };
        let piece_cache = Arc::clone(self.piece_cache);
        let piece = blocking(move || Ok(piece_cache.read_piece(id, &file))).await?;
        Ok(piece.map(|piece| Bytes::copy_from_slice(&piece.hash)).unwrap_or_default())
    }

    async fn request(
        &self,
        holder: &Holder,
        PieceId { tensor, index: piece, part }: PieceId,
        known_hash: Bytes,
    ) -> Result<Outcome, Failure> {
        let model_revision = self.model_revision.id.clone();
        let is_for_reader = holder.is_reader;
        let part = part.map(|Part { start, end }| PiecePart { start, end });
        let request = |id| PieceRequest {
            id,
            model_revision,
            tensor,
            piece,
            is_for_reader,
            known_hash,
            part,
        };
        let reply = self.exchange.requests.request(holder.node, PIECE_TIMEOUT, request).await?;
        let unknown =
            || Failure::new(FailureKind::Internal, "a node's reply is of an unknown kind");
        reply.outcome.ok_or_else(unknown)
    }

    async fn fetch_from_hub(
        &self,
        source: &ModelSource,
        pieces: &[PieceId],
    ) -> Result<(), WeightsError> {
        let snapshot = self.exchange.resolver.snapshot(source, self.report).await?;
        let layout = snapshot.layout(self.report).await?;
        if layout.header != *self.piece_cache.header() {
            let message = format!("the hub has another {source} now; load it again");
            return Err(WeightsError::Invalid(message));
        }
        let ranges = coalesce(
            self.piece_cache.header(),
            self.piece_cache.piece_size(),
            &layout.positions,
            pieces,
        );
        drop(layout);
        let one = |range| self.throttled(self.fetch_range(&snapshot, range));
        stream::iter(ranges).map(Ok).try_for_each_concurrent(self.max_in_flight(), one).await
    }

    /// Downloads a range, and stores each of its pieces as it arrives.
    async fn fetch_range(
        &self,
        snapshot: &Snapshot,
        range: RangeRequest,
    ) -> Result<(), WeightsError> {
        let mut body = snapshot.read(&range.part, range.bytes.clone())?;
        let mut chunk = Bytes::new();
        // This is the file offset of the chunk's first byte.
        let mut at = range.bytes.start;
        for piece in range.pieces {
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
            self.store(piece.id, hashed(data.into())).await?;
        }
        Ok(())
    }

    /// Stores a piece if it is valid, and returns whether it was.
    async fn store(&self, id: PieceId, piece: Piece) -> Result<bool, WeightsError> {
        let piece_cache = Arc::clone(self.piece_cache);
        let put = move || {
            piece_cache.is_valid(id, &piece).then(|| piece_cache.put(id, &piece)).transpose()
        };
        Ok(blocking(put).await?.inspect(|()| self.report_stored(id)).is_some())
    }

    /// Reports the progress of one more piece.
    fn report_stored(&self, id: PieceId) {
        let bytes = self.piece_cache.piece_bytes(id);
        let done_bytes = self.done_bytes.fetch_add(bytes, Relaxed) + bytes;
        (self.report)(progress("fetching", done_bytes, self.total_bytes));
    }
}
