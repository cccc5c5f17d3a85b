//! The weight store: a node's way to models.

use std::{path::Path, sync::Arc, time::Duration};

use actix::{Actor, Addr, Arbiter, ArbiterHandle, AsyncContext, Handler, Message};
use covey_formats::{Header, TensorSource};
use covey_model::{Spec, spec::Extent};
use covey_proto::{
    Failure, FailureKind, NodeId, Route,
    peer::{
        Access, Catalog, Edition, Holdings, ModelSource, Progress, StockReport, model_source::Place,
    },
};
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};

use super::{
    Described, Lease, Library, Opened, Stamp, WeightsConfig, WeightsError, blocking,
    cache::Urgency,
    depot::Depot,
    headers::{Digest, digest},
    holdings, is_gguf,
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
    stock_reports: watch::Receiver<Vec<StockReport>>,
}

/// Where a part of a plan reads its weights.
pub(crate) struct Obtained {
    pub source: Arc<dyn TensorSource>,
    pub stamp: Stamp,
    /// Present if they are pieces.
    pub lease: Option<Lease>,
}

impl WeightStore {
    /// Starts the store and registers it for [`Route::Weights`].
    pub fn start(config: WeightsConfig, mesh: Mesh) -> Self {
        let arbiter = Arbiter::new().handle();
        let depot = Arc::new(Depot::new(Library::new(config), mesh.clone()));
        let (reports, stock_reports) = watch::channel(Vec::new());
        let handle = {
            let (depot, arbiter, mesh) = (Arc::clone(&depot), arbiter.clone(), mesh.clone());
            move |keeper| Self { depot, keeper, arbiter, mesh, stock_reports }
        };
        let own = handle.clone();
        let keeper =
            Keeper::start_in_arbiter(&arbiter, |ctx| Keeper::new(own(ctx.address()), reports));
        mesh.register(Route::Weights, keeper.clone().recipient());
        handle(keeper)
    }

    /// From now on serves peers the catalog's models, and deletes those that are removed from it.
    pub fn follow_catalog(&self, catalog: watch::Receiver<Catalog>) {
        follow(catalog, self.keeper.clone().recipient());
    }

    /// How far its spare copies have come, for this node's heartbeat.
    pub fn stock_reports(&self) -> watch::Receiver<Vec<StockReport>> {
        self.stock_reports.clone()
    }

    /// Where this node keeps weights.
    pub(crate) fn cache_dir(&self) -> &Path {
        &self.depot.library.cache.folder
    }

    /// [`Library::read_header`], keeping the header.
    pub async fn read_header(&self, source: &ModelSource) -> Result<Described, Failure> {
        let (library, source) = (self.depot.library.clone(), source.clone());
        let mut described = self.run(async move { library.read_header(&source).await }).await?;
        described.header = self.tell(Keep(described.digest, described.header)).await?;
        Ok(described)
    }

    /// A model from its source; or else, if the edition is known, from the header of a holder.
    pub(crate) async fn describe(&self, edition: &Edition) -> Result<Described, Failure> {
        let source = edition.source.clone().unwrap_or_default();
        let is_known = !edition.id.is_empty();
        // A hub that does not answer must not hold up a failover.
        let own = match !is_known || self.depot.library.needs_no_hub(&source) {
            true => Some(self.read_header(&source).await),
            false => None,
        };
        let refusal = match own {
            Some(Ok(own)) if !is_known || own.digest[..] == edition.header_digest => {
                return Ok(own);
            }
            Some(Err(failure)) if !is_known => return Err(failure),
            Some(Ok(_)) => Some(format!("the model at {source} is not the one that was loaded")),
            Some(Err(failure)) => Some(failure.message),
            None => None,
        };
        let header = self.header_of(edition).await.map_err(|failure| Failure {
            message: refusal.clone().unwrap_or(failure.message),
            ..failure
        })?;
        let (access, whole) = match &source.place {
            Some(Place::Hub(_)) if refusal.is_none() && is_gguf(&source.quant) => {
                (Access::HubFile, 1)
            }
            // Its checkpoint is taken to be twice the size of what it converts to.
            Some(Place::Hub(_)) if refusal.is_none() => (Access::HubCheckpoint, 2),
            _ => (Access::Peers, 0),
        };
        let download_bytes = whole * header.file_bytes();
        let converted_bytes = if access == Access::HubCheckpoint { header.file_bytes() } else { 0 };
        let holdings = Holdings {
            access: access.into(),
            download_bytes,
            prepare_bytes: download_bytes + converted_bytes,
            refusal: refusal.unwrap_or_default(),
            ..Holdings::default()
        };
        Ok(Described { source, digest: digest(&header), header, holdings })
    }

    /// What this node has of a described model's weights, layer by layer.
    pub(crate) async fn holdings(
        &self,
        edition: &Edition,
        described: &Described,
        spec: &Spec,
    ) -> Result<Holdings, Failure> {
        let (mut holdings, cache) =
            (described.holdings.clone(), Arc::clone(&self.depot.library.cache));
        let folder = cache.shelf_folder(if edition.id.is_empty() {
            &holdings.own_edition
        } else {
            &edition.id
        });
        let (header, spec) = (Arc::clone(&described.header), spec.clone());
        Ok(blocking(move || {
            holdings::measure(&mut holdings, &header, &spec, &cache, &folder);
            Ok(holdings)
        })
        .await?)
    }

    /// An edition's header: from memory, from this node's pieces, or from a holder.
    pub(crate) async fn header_of(&self, edition: &Edition) -> Result<Arc<Header>, Failure> {
        let Edition { header_digest: wanted, id, readers, holders, .. } = edition;
        if let Ok(header) = self.header(wanted, &[]).await {
            return Ok(header);
        }
        match self.depot.stored_header(id, wanted).await {
            Some(header) => Ok(self.tell(Keep(digest(&header), Arc::new(header))).await?),
            None => self.header(wanted, &[&readers[..], holders].concat()).await,
        }
    }

    /// These bytes of an edition, ready to be read: in the source if this node is a reader, and else
    /// in pieces. Dropping the future stops the work, and keeps what it has fetched.
    pub(crate) async fn obtain(
        &self,
        edition: &Edition,
        (header, extents): (Arc<Header>, Vec<Extent>),
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Obtained, Failure> {
        if edition.readers.contains(&self.mesh.id()) {
            let Opened { file, stamp } =
                self.open(&edition.source.clone().unwrap_or_default(), progress).await?;
            return Ok(Obtained { source: Arc::new(file), stamp, lease: None });
        }
        let (depot, edition) = (Arc::clone(&self.depot), edition.clone());
        let fetch = async move {
            let (pieces, digest) = (covering(&header, extents), digest(&header));
            let shelf = depot.shelf(&edition, header).await?;
            let lease = Some(depot.library.cache.lease(shelf.folder(), pieces.clone()));
            depot.fetch(&edition, &shelf, pieces, Urgency::Needed, &progress).await?;
            let stamp = Stamp { digest, path: shelf.folder().to_owned(), modified: None };
            Ok(Obtained { source: shelf, stamp, lease })
        };
        self.run(async { Ok(fetch.await) }).await?
    }

    /// [`Library::open`], keeping the header.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Opened, Failure> {
        let (library, source) = (self.depot.library.clone(), source.clone());
        let mut opened = self.run(async move { library.open(&source, progress).await }).await?;
        let kept = self.tell(Keep(opened.stamp.digest, opened.file.shared_header())).await?;
        opened.file.share_header(&kept);
        Ok(opened)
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
