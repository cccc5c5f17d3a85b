//! The weight store: a node's way to models, and the keeper of their headers.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use actix::{Actor, Addr, Arbiter, ArbiterHandle, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use covey_formats::Header;
use covey_proto::{
    Body, Failure, FailureKind, NodeId, Route,
    peer::{HeaderReply, HeaderRequest, ModelSource, Progress},
};
use tokio::{sync::oneshot, time::timeout};

use super::{
    Described, Library, Opened, WeightsConfig, WeightsError,
    headers::{Digest, Headers, digest},
};
use crate::mesh::{Envelope, Mesh};

/// How long one holder has to deliver a header, which may be 20 MiB over Wi-Fi.
const HOLDER_DEADLINE: Duration = Duration::from_secs(20);

/// Reads and opens models on a thread of its own, and remembers each header that it has seen, for
/// this node's gateway and for peers. A peer can name a header only by its digest.
#[derive(Clone)]
pub struct WeightStore {
    library: Library,
    keeper: Addr<Keeper>,
    arbiter: ArbiterHandle,
    mesh: Mesh,
}

impl WeightStore {
    /// Starts the store and registers it for [`Route::Weights`].
    pub fn start(config: WeightsConfig, mesh: Mesh) -> Self {
        let arbiter = Arbiter::new().handle();
        let keeper =
            Keeper { mesh: mesh.clone(), headers: Headers::default(), awaited: HashMap::new() };
        let keeper = Keeper::start_in_arbiter(&arbiter, |_| keeper);
        mesh.register(Route::Weights, keeper.clone().recipient());
        Self { library: Library::new(config), keeper, arbiter, mesh }
    }

    /// Where this node keeps weights.
    pub(crate) fn cache_dir(&self) -> &Path {
        self.library.cache_dir()
    }

    /// [`Library::read_header`], keeping the header.
    pub async fn read_header(&self, source: &ModelSource) -> Result<Described, Failure> {
        let (library, source) = (self.library.clone(), source.clone());
        let mut described = self.run(async move { library.read_header(&source).await }).await?;
        described.header = self.tell(Keep(described.digest, described.header)).await?;
        Ok(described)
    }

    /// [`Library::open`], keeping the header.
    pub async fn open(
        &self,
        source: &ModelSource,
        progress: impl Fn(Progress) + Send + Sync + 'static,
    ) -> Result<Opened, Failure> {
        let (library, source) = (self.library.clone(), source.clone());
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

struct Keeper {
    mesh: Mesh,
    headers: Headers,
    /// Who waits for which header from which peer. A reply that is not listed here is ignored.
    awaited: HashMap<(NodeId, Digest), Vec<oneshot::Sender<Arc<Header>>>>,
}

impl Actor for Keeper {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("Arc<Header>")]
struct Keep(Digest, Arc<Header>);

impl Handler<Keep> for Keeper {
    type Result = MessageResult<Keep>;

    fn handle(&mut self, Keep(digest, header): Keep, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.headers.keep(digest, header))
    }
}

#[derive(Message)]
#[rtype("Option<Arc<Header>>")]
struct Find(Digest);

impl Handler<Find> for Keeper {
    type Result = Option<Arc<Header>>;

    fn handle(&mut self, Find(digest): Find, _: &mut Context<Self>) -> Self::Result {
        self.headers.get(&digest)
    }
}

/// `reply` is dropped if the holder does not deliver.
#[derive(Message)]
#[rtype("()")]
struct Ask {
    holder: NodeId,
    digest: Digest,
    reply: oneshot::Sender<Arc<Header>>,
}

impl Handler<Ask> for Keeper {
    type Result = ();

    fn handle(&mut self, Ask { holder, digest, reply }: Ask, _: &mut Context<Self>) {
        self.awaited.retain(|_, waiting| {
            waiting.retain(|reply| !reply.is_closed());
            !waiting.is_empty()
        });
        let request = HeaderRequest { digest: Bytes::copy_from_slice(&digest) };
        if self.awaited.contains_key(&(holder, digest)) || self.mesh.send(holder, request).is_ok() {
            self.awaited.entry((holder, digest)).or_default().push(reply);
        }
    }
}

impl Handler<Envelope> for Keeper {
    type Result = ();

    fn handle(&mut self, Envelope { from, body }: Envelope, _: &mut Context<Self>) {
        match body {
            Body::HeaderRequest(request) => self.serve(from, request),
            Body::HeaderReply(reply) => self.receive(from, reply),
            _ => {}
        }
    }
}

impl Keeper {
    fn serve(&mut self, peer: NodeId, HeaderRequest { digest }: HeaderRequest) {
        let header = self.headers.get(&digest).map(|header| header.encode()).unwrap_or_default();
        if let Err(error) = self.mesh.send(peer, HeaderReply { digest, header: header.into() }) {
            tracing::warn!(%peer, %error, "could not send a model's header");
        }
    }

    fn receive(&mut self, peer: NodeId, reply: HeaderReply) {
        let Ok(wanted) = Digest::try_from(&reply.digest[..]) else { return };
        let Some(waiting) = self.awaited.remove(&(peer, wanted)) else { return };
        if reply.header.is_empty() {
            return;
        }
        let Some(header) = Header::parse(&reply.header).ok().filter(|h| digest(h) == wanted) else {
            tracing::warn!(%peer, "a peer sent another header than the one asked for");
            return;
        };
        let header = self.headers.keep(wanted, Arc::new(header));
        for reply in waiting {
            // Whoever has stopped waiting needs no answer.
            let _ = reply.send(Arc::clone(&header));
        }
    }
}
