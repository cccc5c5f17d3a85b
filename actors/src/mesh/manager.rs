//! The actor that dials, accepts, and keeps one link to each peer.
//!
//! - `listener`: accepts other nodes' dials.
//! - `paths`: moves a link to the fastest of its peer's addresses.
//! - `refusals`: the nodes that answered and cannot be linked.
//! - `rotation`: a change of the cluster's secret.
//! - `duplicate_keys`: tells a node's restart from a second process with its key.

mod duplicate_keys;
mod listener;
mod paths;
mod refusals;
mod rotation;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{SocketAddr, UdpSocket},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, Addr, AsyncContext, Context, Handler, Message, ResponseFuture, SpawnHandle, spawn,
};
use covey_proto::{Destination, NodeId, peer::PeerList};
use quinn::{Connection, ConnectionError, Endpoint};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::refusals::Refusals;
use super::{
    MdnsPeers, Mesh, NodeAddr, Path, Refusal,
    connection::{self, PeerListReceived},
    dial_scheduler::{DialOutcome, DialScheduler, Target},
    endpoint,
    handshake::{self, Credentials, HandshakeError, Session, Uptime},
    peer_exchange::{self, MAX_ADDRESSES},
    peer_store::{PeerStore, PeerStoreWriter},
    router::{Latest, forward_changes},
    send_queue::SendQueues,
    wire::{CloseCode, LinkError},
};
use crate::trust::{Identity, Secret};

/// How long a stopping node waits for its close frames to be sent.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);

pub(crate) struct ManagerConfig {
    pub identity: Identity,
    pub name: String,
    /// The cluster secret. After a rotation, the new one is stored in `data_dir`.
    pub secret: watch::Sender<Secret>,
    /// Why the secret in use is not stored, while it is not.
    pub secret_failure: watch::Sender<Option<String>>,
    pub data_dir: PathBuf,
    pub socket: UdpSocket,
    pub configured: Vec<String>,
    pub peer_store: PeerStore,
    pub discovered: watch::Receiver<MdnsPeers>,
    pub refused: watch::Sender<BTreeMap<NodeId, Refusal>>,
    /// This is set when this process turns out to be the later of two that have one key.
    pub is_duplicate: watch::Sender<bool>,
}

pub(crate) struct ConnectionManager {
    mesh: Mesh,
    endpoint: Endpoint,
    listen: SocketAddr,
    credentials: watch::Sender<Credentials>,
    secret: watch::Sender<Secret>,
    /// The secret that the data folder has, while the one in use cannot be stored there.
    outdated_secret: Option<Secret>,
    secret_failure: watch::Sender<Option<String>>,
    data_dir: PathBuf,
    dial_scheduler: DialScheduler,
    started: Instant,
    dial_timer: Option<SpawnHandle>,
    links: BTreeMap<NodeId, Link>,
    last_serial: u64,
    peer_list: watch::Sender<PeerList>,
    refusals: Refusals,
    is_duplicate: watch::Sender<bool>,
    /// The `--peer` addresses whose failure has been logged.
    reported: BTreeSet<String>,
    /// This is `None` once the manager is closing.
    peer_store_writer: Option<PeerStoreWriter>,
}

struct Link {
    path: Path,
    incarnation: u64,
    age: Uptime,
    /// The address in use, and then the others that the peer has named.
    addresses: Vec<SocketAddr>,
    /// The addresses that have been probed, or are being probed.
    probed: BTreeSet<SocketAddr>,
    probe_task: Option<AbortOnDropHandle<()>>,
    connection: Connection,
    _task: AbortOnDropHandle<()>,
}

/// Closes every link, and answers when the peers have been told.
#[derive(Message)]
#[rtype(result = "()")]
pub(crate) struct Close;

/// A handshake has ended.
#[derive(Message)]
#[rtype(result = "()")]
struct HandshakeDone {
    /// What this node dialled, or `None` if the peer dialled.
    target: Option<Target>,
    result: Result<Session, HandshakeError>,
}

#[derive(Message)]
#[rtype(result = "()")]
struct LinkEnded {
    peer: NodeId,
    serial: u64,
    cause: LinkError,
}

impl ConnectionManager {
    /// Starts the actor, and QUIC with it, on this thread.
    pub fn launch(config: ManagerConfig, mesh: Mesh) -> io::Result<Addr<Self>> {
        let listen = config.socket.local_addr()?;
        let endpoint = endpoint::open(config.socket, &config.identity, mesh.0.reactor.clone())?;
        let credentials = Credentials::new(mesh.id(), config.secret.borrow().clone(), config.name);
        let incarnation = credentials.incarnation;
        let credentials = watch::Sender::new(credentials);
        let known = config.peer_store.peers().to_vec();
        let mut manager = Self {
            dial_scheduler: DialScheduler::new(mesh.id()),
            mesh: mesh.clone(),
            endpoint: endpoint.clone(),
            listen,
            credentials: credentials.clone(),
            secret: config.secret,
            outdated_secret: None,
            secret_failure: config.secret_failure,
            data_dir: config.data_dir,
            started: Instant::now(),
            dial_timer: None,
            links: BTreeMap::new(),
            // A restarted node's serials differ from its last run's, in others' reports too.
            last_serial: incarnation >> 16,
            peer_list: watch::Sender::default(),
            refusals: Refusals::new(config.refused),
            is_duplicate: config.is_duplicate,
            reported: BTreeSet::new(),
            peer_store_writer: Some(config.peer_store.start_writer()),
        };
        for peer in config.configured {
            manager.dial_scheduler.add(Target::Configured(peer));
        }
        for peer in &known {
            manager.add_targets(peer.node, &peer.addresses);
        }

        let address = manager.start();
        forward_changes(config.discovered, address.clone().recipient());
        mesh.register(Destination::Mesh, address.clone().recipient());
        spawn(listener::accept_all(endpoint, credentials.subscribe(), address.clone()));
        Ok(address)
    }

    fn add_targets(&mut self, node: NodeId, addresses: &[SocketAddr]) {
        for &address in addresses {
            if endpoint::can_dial(self.listen, address) {
                self.dial_scheduler.add(Target::Member(node, address));
            }
        }
    }

    /// Starts the dials that are due, and sets a timer for the next.
    fn dial(&mut self, ctx: &mut Context<Self>) {
        if let Some(dial_timer) = self.dial_timer.take() {
            ctx.cancel_future(dial_timer);
        }
        if self.peer_store_writer.is_none() {
            return;
        }
        let now = self.started.elapsed();
        while let Some(target) = self.dial_scheduler.poll_dial(now) {
            let endpoint = self.endpoint.clone();
            let listen = self.listen;
            let credentials = self.credentials.borrow().clone();
            let manager = ctx.address();
            spawn(async move {
                let result =
                    handshake::dial(&endpoint, listen, &target.address(), &credentials).await;
                manager.do_send(HandshakeDone { target: Some(target), result });
            });
        }
        let on_timer = |manager: &mut Self, ctx: &mut Context<Self>| {
            manager.dial_timer = None;
            manager.dial(ctx);
        };
        self.dial_timer = self
            .dial_scheduler
            .next_due()
            .map(|due| ctx.run_later(due.saturating_sub(now), on_timer));
    }

    /// Makes a session the peer's link, unless it is a duplicate connection that this node must
    /// close. A session that won a path probe of the addresses `probed` replaces the link in any
    /// case.
    fn adopt(
        &mut self,
        mut session: Session,
        probed: BTreeSet<SocketAddr>,
        ctx: &mut Context<Self>,
    ) {
        let peer = session.peer;
        let incarnation = session.incarnation;
        let age = session.age;
        let connection = session.connection.clone();
        if let Some(old) = self.links.get(&peer) {
            let is_open = old.connection.close_reason().is_none();
            if old.incarnation != incarnation && age.now() > old.age.now() {
                duplicate_keys::reject_duplicate(peer, &old.connection);
            } else if old.incarnation != incarnation {
                CloseCode::Replaced
                    .close(&old.connection, "another process has connected with its key");
            } else if session.chosen.is_none() && is_open && probed.is_empty() {
                return CloseCode::Duplicate.close(&connection, "there is a connection already");
            } else {
                CloseCode::Duplicate.close(&old.connection, "there is a newer connection");
            }
        }

        self.last_serial += 1;
        let serial = self.last_serial;
        let address = endpoint::canonical(connection.remote_address());
        let path = Path { serial, address, dialled: connection.side().is_client() };
        let (queues, writers) = SendQueues::new(peer, connection.clone());
        let first_list = session.chosen.take();
        let mesh = self.mesh.clone();
        let ours = self.peer_list.subscribe();
        let manager = ctx.address();
        let _task = AbortOnDropHandle::new(spawn(async move {
            let recipient = manager.clone().recipient();
            let cause = connection::serve(session, writers, mesh, ours, recipient).await;
            manager.do_send(LinkEnded { peer, serial, cause });
        }));
        let addresses = vec![address];
        self.links.insert(
            peer,
            Link { path, incarnation, age, addresses, probed, probe_task: None, connection, _task },
        );
        self.mesh.add_link(peer, path, Arc::new(queues));
        self.dial_scheduler.handle_link_up(peer, self.started.elapsed());
        self.refusals.forget(peer);
        tracing::info!("connected to node {peer} at {address}");
        self.handle_peer_list(peer, first_list.unwrap_or_default(), ctx);
    }

    /// Learns the addresses in a linked peer's list, and passes on what is new about the peer
    /// itself.
    fn handle_peer_list(&mut self, peer: NodeId, list: PeerList, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get_mut(&peer) else { return };
        let in_use = link.path.address;
        let entries = peer_exchange::decode(list, in_use);
        let named = entries
            .iter()
            .filter(|entry| entry.node == peer)
            .flat_map(|entry| entry.addresses.clone());
        let others = named.filter(|address| *address != in_use);
        link.addresses = [in_use].into_iter().chain(others).take(MAX_ADDRESSES).collect();
        if let Some(peer_store_writer) = &self.peer_store_writer {
            peer_store_writer.record(NodeAddr { node: peer, addresses: link.addresses.clone() });
        }
        self.add_targets(peer, &[in_use]);
        for entry in &entries {
            self.add_targets(entry.node, &entry.addresses);
        }
        self.announce();
        self.probe_paths(peer, ctx);
    }

    /// Updates the peer list that every link sends.
    fn announce(&self) {
        self.credentials.send_modify(|credentials| credentials.linked = self.links.len() as u32);
        let me = NodeAddr { node: self.mesh.id(), addresses: endpoint::addresses(self.listen) };
        let peers = self
            .links
            .iter()
            .map(|(&node, link)| NodeAddr { node, addresses: link.addresses.clone() });
        let list = peer_exchange::encode([me].into_iter().chain(peers));
        self.peer_list.send_if_modified(|old| std::mem::replace(old, list) != *old);
    }

    fn refuse(
        &mut self,
        peer: NodeId,
        address: SocketAddr,
        refusal: Refusal,
        ctx: &mut Context<Self>,
    ) {
        if self.refusals.record(peer, address, refusal, self.started.elapsed()) {
            ctx.run_later(refusals::LIFETIME, |manager, _| {
                manager.refusals.expire(manager.started.elapsed())
            });
        }
    }

    fn log_failure(&mut self, target: Option<&Target>, failure: &HandshakeError) {
        match target {
            // An invite names every address of a node, and some may be out of reach for good.
            Some(Target::Configured(peer))
                if self.links.is_empty() && self.reported.insert(peer.clone()) =>
            {
                tracing::warn!("cannot reach peer {peer} yet, and will keep trying: {failure}");
            }
            _ => tracing::debug!("a handshake failed ({target:?}): {failure}"),
        }
    }

    fn drop_links(&mut self) {
        for peer in std::mem::take(&mut self.links).into_keys() {
            self.mesh.remove_link(peer);
        }
    }
}

impl Actor for ConnectionManager {
    type Context = Context<Self>;
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.drop_links();
    }
}

impl Handler<HandshakeDone> for ConnectionManager {
    type Result = ();

    fn handle(&mut self, HandshakeDone { target, result }: HandshakeDone, ctx: &mut Context<Self>) {
        if self.peer_store_writer.is_none() || *self.is_duplicate.borrow() {
            return;
        }
        let outcome = match result {
            // The secret has changed since it was proved.
            Ok(session) if session.secret != *self.secret.borrow() => DialOutcome::Failed,
            Ok(session) => {
                let peer = session.peer;
                self.admit(session, ctx);
                DialOutcome::Connected(peer)
            }
            Err(HandshakeError::DuplicateKey) => {
                self.is_duplicate.send_replace(true);
                DialOutcome::Refused
            }
            Err(HandshakeError::Redundant(peer)) => DialOutcome::Connected(peer),
            Err(HandshakeError::Refused { peer, address, refusal }) => {
                let is_member = matches!(refusal, Refusal::Version { .. });
                self.refuse(peer, address, refusal, ctx);
                if is_member { DialOutcome::Incompatible } else { DialOutcome::Refused }
            }
            Err(failure) => {
                self.log_failure(target.as_ref(), &failure);
                DialOutcome::Failed
            }
        };
        if let Some(target) = target {
            self.dial_scheduler.handle_outcome(&target, outcome, self.started.elapsed());
        }
        self.dial(ctx);
    }
}

impl Handler<PeerListReceived> for ConnectionManager {
    type Result = ();

    fn handle(
        &mut self,
        PeerListReceived { peer, list }: PeerListReceived,
        ctx: &mut Context<Self>,
    ) {
        self.handle_peer_list(peer, list, ctx);
        self.dial(ctx);
    }
}

impl Handler<LinkEnded> for ConnectionManager {
    type Result = ();

    fn handle(&mut self, LinkEnded { peer, serial, cause }: LinkEnded, ctx: &mut Context<Self>) {
        let Some(link) = self.links.get(&peer).filter(|link| link.path.serial == serial) else {
            return;
        };
        match &cause {
            // The peer believes that this node has restarted, and it has not.
            _ if cause.is(CloseCode::Replaced) => {
                self.refuse(peer, link.path.address, Refusal::SameKey, ctx);
            }
            _ if cause.is(CloseCode::DuplicateKey) => {
                self.is_duplicate.send_replace(true);
            }
            _ if cause.is(CloseCode::Stopping) => tracing::info!("node {peer} has stopped"),
            // This node closed the connection, and has already logged why.
            LinkError::Closed(ConnectionError::LocallyClosed) => {}
            _ => tracing::warn!("lost the connection to node {peer}: {cause}"),
        }
        self.links.remove(&peer);
        self.mesh.remove_link(peer);
        self.dial_scheduler.handle_link_down(peer, self.started.elapsed());
        self.announce();
        self.dial(ctx);
    }
}

impl Handler<Latest<MdnsPeers>> for ConnectionManager {
    type Result = ();

    fn handle(&mut self, Latest(discovered): Latest<MdnsPeers>, ctx: &mut Context<Self>) {
        let usable = discovered.into_iter().filter(|&(_, at)| endpoint::can_dial(self.listen, at));
        self.dial_scheduler
            .handle_mdns_peers(usable.map(|(node, at)| Target::Mdns(node, at)).collect());
        self.dial(ctx);
    }
}

impl Handler<Close> for ConnectionManager {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Close, _: &mut Context<Self>) -> Self::Result {
        // Each link is closed first, because one that is dropped before the endpoint closes it
        // gives its peer no reason.
        for link in self.links.values() {
            CloseCode::Stopping.close(&link.connection, "it is stopping");
        }
        self.endpoint.close(CloseCode::Stopping.code(), b"it is stopping");
        self.drop_links();
        let endpoint = self.endpoint.clone();
        let peer_store_writer = self.peer_store_writer.take();
        Box::pin(async move {
            tokio::time::timeout(CLOSE_LIMIT, endpoint.wait_idle()).await.ok();
            if let Some(peer_store_writer) = peer_store_writer {
                peer_store_writer.finish().await;
            }
        })
    }
}
