//! The data plane: one QUIC connection to each proven peer, and delivery to this node's actors.
//!
//! [`Mesh`] is the handle that actors hold. Sending takes no turn through a mailbox: the caller
//! encodes the frame and puts it on its lane's queue, and the mesh's thread writes it.
//!
//! - `switchboard`: the actor that dials, accepts and keeps one link a peer.
//! - `book`: whom to dial and when, with no I/O and no clock.
//! - `remembered`: the file of peers that outlives a restart.
//! - `endpoint`: the UDP socket and QUIC's settings.
//! - `gate`: the bound on unproven connections.
//! - `handshake`: proof of the secret, and the version check.
//! - `connection`: a link's life, from handshake to close.
//! - `trial`: finds the fastest of a peer's addresses.
//! - `contacts`: the lists of addresses by which one peer leads to all.
//! - `lanes`: the bounded queues in front of a connection's streams.
//! - `wire`: length-prefixed protobuf.
//! - `routes`: which actor gets a message.
//! - `requests`: requests whose replies a task waits for.

mod book;
mod connection;
mod contacts;
pub(crate) mod endpoint;
mod gate;
pub(crate) mod handshake;
mod lanes;
pub(crate) mod remembered;
pub(crate) mod requests;
pub(crate) mod routes;
pub(crate) mod switchboard;
#[cfg(test)]
mod tests;
mod trial;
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

pub use handshake::{Refusal, Version};
use lanes::Outbox;
use routes::Routes;

/// A message, and the node that sent it.
#[derive(Clone, Debug, actix::Message)]
#[rtype(result = "()")]
pub struct Envelope {
    /// A proven peer, or this node.
    pub from: NodeId,
    /// The message.
    pub body: Body,
}

/// The message was not sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum SendError {
    #[error("there is no link to node {0}")]
    NoLink(NodeId),
    /// The link stays up.
    #[error("a message of {bytes} bytes is over the {lane:?} lane's limit of {limit_bytes}")]
    TooLarge { lane: StreamKind, bytes: usize, limit_bytes: usize },
    /// The link is being closed.
    #[error("node {0} is not taking messages as fast as they are sent")]
    Backlog(NodeId),
}

/// What the other network actors need to know of a link.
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

type Taker = Box<dyn Fn(&Mesh, Envelope) + Send + Sync>;

struct Shared {
    id: NodeId,
    routes: Routes,
    compute: OnceLock<Taker>,
    has_worked: AtomicBool,
    outboxes: DashMap<NodeId, Arc<Outbox>>,
    serials: watch::Sender<BTreeMap<NodeId, u64>>,
    paths: watch::Sender<BTreeMap<NodeId, Path>>,
}

impl Mesh {
    /// A mesh with no links. A switchboard adds them.
    pub(crate) fn new(id: NodeId) -> Self {
        Self(Arc::new(Shared {
            id,
            routes: Routes::default(),
            compute: OnceLock::new(),
            has_worked: AtomicBool::new(false),
            outboxes: DashMap::new(),
            serials: watch::Sender::default(),
            paths: watch::Sender::default(),
        }))
    }

    /// This node.
    pub fn id(&self) -> NodeId {
        self.0.id
    }

    /// Names the actor that gets a route's messages, those that came before this call included.
    pub fn register(&self, destination: Destination, actor: Recipient<Envelope>) {
        self.0.routes.register(destination, actor);
    }

    /// Names the function that gets every message of the step lane, on the thread that received
    /// it. It must not block.
    pub(crate) fn register_step_handler(
        &self,
        take: impl Fn(&Self, Envelope) + Send + Sync + 'static,
    ) {
        self.0.compute.get_or_init(|| Box::new(take));
    }

    /// Hands such a message over, and gives any other back for its actor.
    fn divert(&self, envelope: Envelope) -> Option<Envelope> {
        if envelope.body.is_work() {
            self.0.has_worked.store(true, Ordering::Relaxed);
        }
        let is_for_compute = envelope.body.stream_kind() == StreamKind::Step;
        let Some(take) = self.0.compute.get().filter(|_| is_for_compute) else {
            return Some(envelope);
        };
        take(self, envelope);
        None
    }

    /// Sends a message without blocking, from any thread.
    ///
    /// After `Ok`, the message arrives in its lane's order, or the peer's serial in
    /// [`links`](Self::links) changes. A message to this node is not encoded and always arrives.
    pub fn send(&self, to: NodeId, body: impl Into<Body>) -> Result<(), SendError> {
        let body = body.into();
        if to == self.0.id {
            if let Some(envelope) = self.divert(Envelope { from: to, body }) {
                self.0.routes.deliver_local(envelope);
            }
            return Ok(());
        }
        // Cloned so that the registry is not locked while a large frame is encoded.
        let outbox = self.0.outboxes.get(&to).map(|entry| Arc::clone(&entry));
        outbox.ok_or(SendError::NoLink(to))?.push(body)
    }

    /// Whether a message has brought this node work since the last call.
    pub fn take_activity(&self) -> bool {
        self.0.has_worked.swap(false, Ordering::Relaxed)
    }

    /// The proven peers, each with a serial that is new for each connection.
    pub fn links(&self) -> watch::Receiver<BTreeMap<NodeId, u64>> {
        self.0.serials.subscribe()
    }

    pub(crate) fn paths(&self) -> watch::Receiver<BTreeMap<NodeId, Path>> {
        self.0.paths.subscribe()
    }

    /// The outbox goes in first, so that whoever sees the serial can send on that connection.
    fn add_link(&self, peer: NodeId, path: Path, outbox: Arc<Outbox>) {
        self.0.outboxes.insert(peer, outbox);
        self.0.serials.send_if_modified(|all| all.insert(peer, path.serial) != Some(path.serial));
        self.0.paths.send_if_modified(|all| all.insert(peer, path) != Some(path));
    }

    fn remove_link(&self, peer: NodeId) {
        self.0.outboxes.remove(&peer);
        self.0.serials.send_if_modified(|all| all.remove(&peer).is_some());
        self.0.paths.send_if_modified(|all| all.remove(&peer).is_some());
    }
}
