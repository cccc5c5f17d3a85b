//! The handle through which a node's actors get models.
//!
//! - `actor`: keeps headers, follows the catalog, and handles peers' messages.
//! - `describe`: what a node answers about a model in a profile request.
//! - `prefetch`: fetches spare copies.

mod actor;
mod describe;
mod prefetch;

use std::{path::Path, sync::Arc, time::Duration};

use actix::{Actor, Addr, Arbiter, ArbiterHandle, AsyncContext, Handler, Message};
use bytes::Bytes;
use covey_formats::{Header, TensorSource};
use covey_model::spec::Extent;
use covey_proto::{
    Destination, Failure, FailureKind, NodeId,
    peer::{Catalog, ModelRevision, ModelSource, PrefetchReport, Progress},
};
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

use self::actor::{GetHeader, InsertHeader, RequestHeader, WeightStoreActor};
use super::{
    PieceLease, SourceResolver, WatchedFile, WeightsConfig, WeightsError,
    cache::Priority,
    exchange::PieceExchange,
    file_state::FileState,
    headers::{Digest, digest},
};
use crate::mesh::{Mesh, router::forward_changes};

/// How long one holder has to deliver a header, which may be 20 MiB over Wi-Fi.
const HEADER_TIMEOUT: Duration = Duration::from_secs(20);

/// Reads and opens models on a thread of its own, and remembers each header that it has seen, for
/// this node's gateway and for peers. A peer can name a header only by its digest.
#[derive(Clone)]
pub struct WeightStore {
    pub(super) exchange: Arc<PieceExchange>,
    actor: Addr<WeightStoreActor>,
    arbiter: ArbiterHandle,
    mesh: Mesh,
    prefetch_reports: watch::Receiver<Vec<PrefetchReport>>,
}

/// Weights that are ready for a shard to load.
pub(crate) struct AcquiredWeights {
    pub source: Arc<dyn TensorSource>,
    pub fingerprint: WeightsFingerprint,
    /// Protects the weights from eviction, if they are pieces.
    pub lease: Option<PieceLease>,
}

/// Two sources of weights with equal fingerprints give the same bytes, so either may stand for the
/// other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WeightsFingerprint {
    /// The header's digest.
    pub digest: Digest,
    model_revision: Bytes,
    /// The state of the source's files when they were opened. It is empty for pieces.
    files: Vec<FileState>,
}

impl WeightStore {
    /// Starts the store and registers it for [`Destination::Weights`].
    pub fn start(config: WeightsConfig, mesh: Mesh) -> Self {
        let arbiter = Arbiter::new().handle();
        let exchange = Arc::new(PieceExchange::new(SourceResolver::new(config), mesh.clone()));
        let (reports, prefetch_reports) = watch::channel(Vec::new());
        let handle = {
            let exchange = Arc::clone(&exchange);
            let arbiter = arbiter.clone();
            let mesh = mesh.clone();
            move |actor| Self { exchange, actor, arbiter, mesh, prefetch_reports }
        };
        let own = handle.clone();
        let actor = WeightStoreActor::start_in_arbiter(&arbiter, |ctx| {
            WeightStoreActor::new(own(ctx.address()), reports)
        });
        mesh.register(Destination::Weights, actor.clone().recipient());
        handle(actor)
    }

    /// Follows the catalog: the store serves its models to peers, and deletes those that are
    /// removed from it.
    pub fn follow_catalog(&self, catalog: watch::Receiver<Catalog>) {
        forward_changes(catalog, self.actor.clone().recipient());
    }

    /// The progress of this node's prefetches, for its heartbeat.
    pub fn prefetch_reports(&self) -> watch::Receiver<Vec<PrefetchReport>> {
        self.prefetch_reports.clone()
    }

    /// Where this node keeps weights.
    pub(crate) fn cache_dir(&self) -> &Path {
        &self.exchange.resolver.cache.folder
    }

    /// Gets a revision's header from memory, from this node's piece cache, or from a holder.
    pub(crate) async fn header_of(
        &self,
        model_revision: &ModelRevision,
    ) -> Result<Arc<Header>, Failure> {
        let ModelRevision { header_digest: wanted, id, readers, holders, .. } = model_revision;
        if let Ok(header) = self.header(wanted, &[]).await {
            return Ok(header);
        }
        match self.exchange.stored_header(id, wanted).await {
            Some(header) => Ok(self.call(InsertHeader(digest(&header), Arc::new(header))).await?),
            None => self.header(wanted, &[&readers[..], holders].concat()).await,
        }
    }

    /// Makes these bytes of a revision readable: from the source if this node is a reader, and
    /// otherwise by fetching pieces. Dropping the future stops the work, and keeps what it has
    /// fetched.
    pub(crate) async fn acquire(
        &self,
        model_revision: &ModelRevision,
        header: Arc<Header>,
        extents: Vec<Extent>,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<AcquiredWeights, Failure> {
        let is_reader = model_revision.readers.contains(&self.mesh.id());
        let exchange = Arc::clone(&self.exchange);
        let model_revision = model_revision.clone();
        let acquire = async move {
            let fingerprint = WeightsFingerprint {
                digest: digest(&header),
                model_revision: model_revision.id.clone(),
                files: vec![],
            };
            if is_reader {
                let file = exchange.open(&model_revision, Some(header), Arc::new(progress)).await?;
                let fingerprint = WeightsFingerprint { files: file.states(), ..fingerprint };
                return Ok(AcquiredWeights { source: file, fingerprint, lease: None });
            }
            let pieces = exchange.resolver.cache.piece_size.covering(&header, extents);
            let piece_cache = exchange.piece_cache(&model_revision, header).await?;
            let lease = Some(exchange.resolver.cache.lease(piece_cache.folder(), &pieces));
            exchange
                .fetch(&model_revision, &piece_cache, pieces, Priority::Load, &progress)
                .await?;
            Ok(AcquiredWeights { source: piece_cache, fingerprint, lease })
        };
        self.run(async { Ok(acquire.await) }).await?
    }

    /// Runs [`SourceResolver::open`] on the store's own thread.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<WatchedFile, Failure> {
        let resolver = self.exchange.resolver.clone();
        let source = source.clone();
        Ok(self.run(async move { resolver.open(&source, progress).await }).await?)
    }

    /// Gets the header with this digest: this node's own, or else the first valid copy from
    /// `holders`.
    pub async fn header(&self, digest: &[u8], holders: &[NodeId]) -> Result<Arc<Header>, Failure> {
        let missing = || {
            let message = "no reachable node has the model's header; try again shortly";
            Failure::new(FailureKind::Unavailable, message)
        };
        let digest = Digest::try_from(digest).map_err(|_| missing())?;
        if let Some(header) = self.call(GetHeader(digest)).await? {
            return Ok(header);
        }
        for &holder in holders.iter().filter(|holder| **holder != self.mesh.id()) {
            if let Some(header) = self.request_header(holder, digest).await {
                return Ok(header);
            }
        }
        Err(missing())
    }

    async fn request_header(&self, holder: NodeId, digest: Digest) -> Option<Arc<Header>> {
        let mut links = self.mesh.links();
        let serial = *links.borrow().get(&holder)?;
        let (reply, answer) = oneshot::channel();
        self.call(RequestHeader { holder, digest, reply }).await.ok()?;
        tokio::select! {
            answer = timeout(HEADER_TIMEOUT, answer) => answer.ok()?.ok(),
            _ = links.wait_for(|links| links.get(&holder) != Some(&serial)) => None,
        }
    }

    async fn call<M>(&self, message: M) -> Result<M::Result, WeightsError>
    where
        M: Message<Result: Send> + Send + 'static,
        WeightStoreActor: Handler<M>,
    {
        self.actor.send(message).await.map_err(|_| WeightsError::Stopped)
    }

    /// Runs work on the store's thread, because downloads block their thread while they write to
    /// disk. The work is dropped when the caller stops waiting.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, WeightsError>> + Send + 'static,
    ) -> Result<T, WeightsError> {
        let (mut reply, answer) = oneshot::channel();
        self.arbiter.spawn(async move {
            tokio::select! {
                result = work => drop(reply.send(result)),
                () = reply.closed() => {}
            }
        });
        answer.await.map_err(|_| WeightsError::Stopped)?
    }
}
