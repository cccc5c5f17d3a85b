//! The data plane: one QUIC connection to each peer, and delivery to this node's actors.
//!
//! A *link* is the connection to a peer that has proved the cluster secret. [`Mesh`] is the handle
//! that actors hold. Sending does not pass through a mailbox: the caller encodes the frame, and
//! writes it to the socket itself. A thread that awaits a message reads the socket itself too.
//!
//! - `manager`: the actor that dials, accepts and keeps one link for each peer.
//! - `dial_scheduler`: which address to dial and when, with no I/O and no clock.
//! - `peer_store`: the file of peers' addresses that outlives a restart.
//! - `peer_exchange`: the lists of addresses by which one peer leads to all.
//! - `endpoint`: the UDP socket and QUIC's settings.
//! - `reactor`: runs QUIC on the thread that sends or polls, and otherwise on the mesh's.
//! - `polling`: how long a thread polls for a message before it sleeps.
//! - `handshake`: proof of the secret, and the version check.
//! - `handshake_limiter`: the bound on unauthenticated connections.
//! - `connection`: the tasks that read and write a link.
//! - `path_probe`: finds the fastest of a peer's addresses.
//! - `send_queue`: the bounded queues in front of a connection's streams.
//! - `wire`: length-prefixed protobuf, close codes and link errors.
//! - `buffer_pool`: reuses the memory of large messages.
//! - `router`: delivers a message to its destination actor.
//! - `requests`: matches replies to the tasks that wait for them.

mod buffer_pool;
mod connection;
mod dial_scheduler;
pub(crate) mod endpoint;
pub(crate) mod handshake;
mod handshake_limiter;
pub(crate) mod manager;
mod path_probe;
mod peer_exchange;
pub(crate) mod peer_store;
mod polling;
pub(crate) mod reactor;
pub(crate) mod requests;
pub(crate) mod router;
mod send_queue;
#[cfg(test)]
mod tests;
mod wire;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use actix::Recipient;
use covey_proto::{Body, Destination, NodeId, StreamKind};
use dashmap::DashMap;
use tokio::sync::watch;

pub use buffer_pool::BufferPool;
pub use handshake::{Refusal, Version};
pub(crate) use peer_exchange::MdnsPeers;
pub use peer_exchange::NodeAddr;
pub use polling::Expected;
use reactor::Reactor;
use router::Router;
use send_queue::SendQueues;

/// A message, and the node that sent it.
#[derive(Clone, Debug, actix::Message)]
#[rtype(result = "()")]
pub struct Envelope {
    /// An authenticated peer, or this node.
    pub from: NodeId,
    /// The message.
    pub body: Body,
}

/// Why a message was not sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum SendError {
    #[error("there is no link to node {0}")]
    NoLink(NodeId),
    /// The message is too large. The link stays up.
    #[error("a message of {bytes} bytes is over the {stream:?} stream's limit of {limit_bytes}")]
    TooLarge { stream: StreamKind, bytes: usize, limit_bytes: usize },
    /// The send queue is full, so the link is being closed.
    #[error("node {0} is not taking messages as fast as they are sent")]
    Backlog(NodeId),
}

/// The network path of a link, for discovery and the prober.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub serial: u64,
    /// The peer's data port.
    pub address: SocketAddr,
    /// Whether this node was the dialler.
    pub dialled: bool,
}

/// Sends messages to any node's actors, this node's included.
#[derive(Clone)]
pub struct Mesh(Arc<Shared>);

type EngineRouter = Box<dyn Fn(&Mesh, Envelope) -> Option<Envelope> + Send + Sync>;
type StepHandler = Box<dyn Fn(&Mesh, Envelope) + Send + Sync>;

struct Shared {
    id: NodeId,
    reactor: Reactor,
    router: Router,
    step_handler: OnceLock<StepHandler>,
    engine_router: OnceLock<EngineRouter>,
    has_worked: AtomicBool,
    send_queues: DashMap<NodeId, Arc<SendQueues>>,
    serials: watch::Sender<BTreeMap<NodeId, u64>>,
    paths: watch::Sender<BTreeMap<NodeId, Path>>,
}

impl Mesh {
    /// Creates a mesh with no links. A connection manager adds them.
    pub(crate) fn new(id: NodeId) -> Self {
        Self(Arc::new(Shared {
            id,
            reactor: Reactor::new(),
            router: Router::default(),
            step_handler: OnceLock::new(),
            engine_router: OnceLock::new(),
            has_worked: AtomicBool::new(false),
            send_queues: DashMap::new(),
            serials: watch::Sender::default(),
            paths: watch::Sender::default(),
        }))
    }

    /// This node's id.
    pub fn id(&self) -> NodeId {
        self.0.id
    }

    /// Registers the actor that gets a destination's messages, including those that came before
    /// this call.
    pub fn register(&self, destination: Destination, actor: Recipient<Envelope>) {
        self.0.router.register(destination, actor);
    }

    /// Registers the function that gets the stages' messages of [`StreamKind::Step`], in place of an
    /// actor. It runs on the thread that received the message, and must not block.
    pub fn register_step_handler(&self, handler: impl Fn(&Self, Envelope) + Send + Sync + 'static) {
        self.0.step_handler.get_or_init(|| Box::new(handler));
    }

    /// Registers the function that is offered every `Submit`, `Cancel` and `StepResult` before the
    /// coordinator actor, which gets those that it returns. It runs on the thread that received the
    /// message, and must not block.
    pub fn register_engine_router(
        &self,
        router: impl Fn(&Self, Envelope) -> Option<Envelope> + Send + Sync + 'static,
    ) {
        self.0.engine_router.get_or_init(|| Box::new(router));
    }

    /// Passes a message of the token path to its registered function, which saves a turn through a
    /// mailbox. Any message that this returns is for the router.
    fn intercept(&self, envelope: Envelope) -> Option<Envelope> {
        if envelope.body.is_work() {
            self.0.has_worked.store(true, Ordering::Relaxed);
        }
        if envelope.body.stream_kind() == StreamKind::Step
            && envelope.body.destination() == Destination::Stage
            && let Some(handler) = self.0.step_handler.get()
        {
            handler(self, envelope);
            return None;
        }
        if matches!(envelope.body, Body::Submit(_) | Body::Cancel(_) | Body::StepResult(_))
            && let Some(router) = self.0.engine_router.get()
        {
            return router(self, envelope);
        }
        Some(envelope)
    }

    /// Sends a message without blocking, from any thread. That thread encrypts it and writes it to the
    /// socket, as far as the link's windows allow, and may deliver other messages meanwhile.
    ///
    /// After `Ok`, the message arrives in order on its stream, or the peer's serial in
    /// [`links`](Self::links) changes. A message to this node is not encoded and always arrives.
    pub fn send(&self, to: NodeId, body: impl Into<Body>) -> Result<(), SendError> {
        let body = body.into();
        if to == self.0.id {
            if let Some(envelope) = self.intercept(Envelope { from: to, body }) {
                self.0.router.deliver_local(envelope);
            }
            return Ok(());
        }
        // The queues are cloned out, so that the map is not locked while a large frame is encoded.
        let queues = self.0.send_queues.get(&to).map(|entry| Arc::clone(&entry));
        queues.ok_or(SendError::NoLink(to))?.push(body, &self.0.reactor)
    }

    /// Whether a message has brought this node work since the last call.
    pub fn take_activity(&self) -> bool {
        self.0.has_worked.swap(false, Ordering::Relaxed)
    }

    /// The linked peers, each with a serial number that is new for each connection.
    pub fn links(&self) -> watch::Receiver<BTreeMap<NodeId, u64>> {
        self.0.serials.subscribe()
    }

    pub(crate) fn paths(&self) -> watch::Receiver<BTreeMap<NodeId, Path>> {
        self.0.paths.subscribe()
    }

    /// Adds a link. Its queues go in first, so that whoever sees the serial can send on it.
    fn add_link(&self, peer: NodeId, path: Path, queues: Arc<SendQueues>) {
        self.0.send_queues.insert(peer, queues);
        self.0.serials.send_if_modified(|all| all.insert(peer, path.serial) != Some(path.serial));
        self.0.paths.send_if_modified(|all| all.insert(peer, path) != Some(path));
    }

    fn remove_link(&self, peer: NodeId) {
        self.0.send_queues.remove(&peer);
        self.0.serials.send_if_modified(|all| all.remove(&peer).is_some());
        self.0.paths.send_if_modified(|all| all.remove(&peer).is_some());
    }
}
