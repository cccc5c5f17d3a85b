//! The weight store: a node's way to models.
//!
//! - `describe`: what a node tells a profile request of a model.

mod describe;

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

use super::{
    PieceLease, SourceResolver, WatchedFile, WeightsConfig, WeightsError,
    cache::Urgency,
    depot::Depot,
    file_state::FileState,
    headers::{Digest, digest},
    keeper::{Ask, Find, Keep, Keeper},
    pieces::covering,
};
use crate::mesh::{Mesh, routes::follow};

/// How long one holder has to deliver a header, which may be 20 MiB over Wi-Fi.
const HOLDER_DEADLINE: Duration = Duration::from_secs(20);

/// Reads and opens models on a thread of its own, and remembers each header that it has seen, for
/// this node's gateway and for peers. A peer can name a header only by its digest.
#[derive(Clone)]
pub struct WeightStore {
    pub(super) depot: Arc<Depot>,
    keeper: Addr<Keeper>,
    arbiter: ArbiterHandle,
    pub(super) mesh: Mesh,
    prefetch_reports: watch::Receiver<Vec<PrefetchReport>>,
}

/// Where a part of a plan reads its weights.
pub(crate) struct AcquiredWeights {
    pub source: Arc<dyn TensorSource>,
    pub fingerprint: WeightsFingerprint,
    /// Present if they are pieces.
    pub lease: Option<PieceLease>,
}

/// Two sources of weights with equal stamps give the same bytes, so either may stand for the other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WeightsFingerprint {
    /// Of the header.
    pub digest: Digest,
    model_revision: Bytes,
    /// The source's parts as they were opened. Pieces have none.
    files: Vec<FileState>,
}

impl WeightStore {
    /// Starts the store and registers it for [`Destination::Weights`].
    pub fn start(config: WeightsConfig, mesh: Mesh) -> Self {
        let arbiter = Arbiter::new().handle();
        let depot = Arc::new(Depot::new(SourceResolver::new(config), mesh.clone()));
        let (reports, prefetch_reports) = watch::channel(Vec::new());
        let handle = {
            let depot = Arc::clone(&depot);
            let arbiter = arbiter.clone();
            let mesh = mesh.clone();
            move |keeper| Self { depot, keeper, arbiter, mesh, prefetch_reports }
        };
        let own = handle.clone();
        let keeper =
            Keeper::start_in_arbiter(&arbiter, |ctx| Keeper::new(own(ctx.address()), reports));
        mesh.register(Destination::Weights, keeper.clone().recipient());
        handle(keeper)
    }

    /// From now on serves peers the catalog's models, and deletes those that are removed from it.
    pub fn follow_catalog(&self, catalog: watch::Receiver<Catalog>) {
        follow(catalog, self.keeper.clone().recipient());
    }

    /// How far its spare copies have come, for this node's heartbeat.
    pub fn prefetch_reports(&self) -> watch::Receiver<Vec<PrefetchReport>> {
        self.prefetch_reports.clone()
    }

    /// Where this node keeps weights.
    pub(crate) fn cache_dir(&self) -> &Path {
        &self.depot.library.cache.folder
    }

    /// A model revision's header: from memory, from this node's pieces, or from a holder.
    pub(crate) async fn header_of(
        &self,
        model_revision: &ModelRevision,
    ) -> Result<Arc<Header>, Failure> {
        let ModelRevision { header_digest: wanted, id, readers, holders, .. } = model_revision;
        if let Ok(header) = self.header(wanted, &[]).await {
            return Ok(header);
        }
        match self.depot.stored_header(id, wanted).await {
            Some(header) => Ok(self.tell(Keep(digest(&header), Arc::new(header))).await?),
            None => self.header(wanted, &[&readers[..], holders].concat()).await,
        }
    }

    /// These bytes of a model revision, ready to be read: in the source if this node is a reader, and else
    /// in pieces. Dropping the future stops the work, and keeps what it has fetched.
    pub(crate) async fn acquire(
        &self,
        model_revision: &ModelRevision,
        (header, extents): (Arc<Header>, Vec<Extent>),
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<AcquiredWeights, Failure> {
        let is_reader = model_revision.readers.contains(&self.mesh.id());
        let depot = Arc::clone(&self.depot);
        let model_revision = model_revision.clone();
        let acquire = async move {
            let fingerprint = WeightsFingerprint {
                digest: digest(&header),
                model_revision: model_revision.id.clone(),
                files: vec![],
            };
            if is_reader {
                let file = depot.open(&model_revision, Some(header), Arc::new(progress)).await?;
                let fingerprint = WeightsFingerprint { files: file.states(), ..fingerprint };
                return Ok(AcquiredWeights { source: file, fingerprint, lease: None });
            }
            let pieces = covering(&header, extents);
            let shelf = depot.shelf(&model_revision, header).await?;
            let lease = Some(depot.library.cache.lease(shelf.folder(), pieces.clone()));
            depot.fetch(&model_revision, &shelf, pieces, Urgency::Needed, &progress).await?;
            Ok(AcquiredWeights { source: shelf, fingerprint, lease })
        };
        self.run(async { Ok(acquire.await) }).await?
    }

    /// [`SourceResolver::open`], on the store's own thread.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<WatchedFile, Failure> {
        let library = self.depot.library.clone();
        let source = source.clone();
        Ok(self.run(async move { library.open(&source, progress).await }).await?)
    }

    /// The header with this digest: this node's own, or else the first true copy from `holders`.
    pub async fn header(&self, digest: &[u8], holders: &[NodeId]) -> Result<Arc<Header>, Failure> {
        let missing = || {
            let message = "no reachable node has the model's header; try again shortly";
            Failure::new(FailureKind::Unavailable, message)
        };
        let digest = Digest::try_from(digest).map_err(|_| missing())?;
        if let Some(header) = self.tell(Find(digest)).await? {
            return Ok(header);
        }
        for &holder in holders.iter().filter(|holder| **holder != self.mesh.id()) {
            if let Some(header) = self.ask(holder, digest).await {
                return Ok(header);
            }
        }
        Err(missing())
    }

    async fn ask(&self, holder: NodeId, digest: Digest) -> Option<Arc<Header>> {
        let mut links = self.mesh.links();
        let serial = *links.borrow().get(&holder)?;
        let (reply, answer) = oneshot::channel();
        self.tell(Ask { holder, digest, reply }).await.ok()?;
        tokio::select! {
            answer = timeout(HOLDER_DEADLINE, answer) => answer.ok()?.ok(),
            _ = links.wait_for(|links| links.get(&holder) != Some(&serial)) => None,
        }
    }

    async fn tell<M>(&self, message: M) -> Result<M::Result, WeightsError>
    where
        M: Message<Result: Send> + Send + 'static,
        Keeper: Handler<M>,
    {
        self.keeper.send(message).await.map_err(|_| WeightsError::Stopped)
    }

    /// Downloads write to disk from their runtime's thread, which must not be the caller's. The
    /// work is dropped when the caller stops waiting.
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
