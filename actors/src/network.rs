//! Starts the mesh, discovery and the prober together, and is the handle to all three.
//!
//! The mesh and the prober share one thread and discovery has another. Neither runs anything else,
//! so a node that is busy computing still answers its peers.

mod error;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io,
    net::{SocketAddr, UdpSocket},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use actix::{Actor, Addr, Arbiter, ArbiterHandle, Recipient};
use covey_proto::{
    NodeId,
    peer::{Gossip, LinkReport, NewSecret},
};
use tokio::sync::{broadcast, oneshot, watch};

use crate::{
    discovery::{Discovery, DiscoveryConfig, Publish, ReceivedGossip},
    mesh::{
        MdnsPeers, Mesh, Refusal, endpoint,
        manager::{Close, ConnectionManager, ManagerConfig},
        peer_store::PeerStore,
        router::send_with_backpressure,
    },
    prober::Prober,
    trust::{Identity, Secret},
};
pub use error::NetworkError;

/// With port 0, how often a new data port is picked because the port above it was taken.
const PORT_ATTEMPTS: usize = 32;

/// How many gossip messages wait for a slow subscriber. Beyond this, it misses the oldest.
const GOSSIP_BACKLOG: usize = 1024;

/// How a node finds and joins its cluster.
#[derive(Clone, Debug)]
pub struct NetworkConfig {
    /// This node's key.
    pub identity: Identity,
    /// The node's name, which nodes of another version show in their status.
    pub name: String,
    /// The cluster secret, which every peer must prove.
    pub secret: Secret,
    /// The data plane's UDP address. The control plane takes the next port up. Port 0 picks a pair.
    pub listen: SocketAddr,
    /// Other nodes' listen addresses as `host:port`, each dialled for as long as it is not linked.
    pub peers: Vec<String>,
    /// Whether to announce and look for nodes by multicast. Ignored on a loopback address.
    pub mdns: bool,
    /// Where peers are remembered, and a new secret is stored.
    pub data_dir: PathBuf,
}

/// A handle to a node's networking. Dropping the last clone stops it without notifying its peers.
#[derive(Clone)]
pub struct Network {
    mesh: Mesh,
    link_reports: watch::Sender<Vec<LinkReport>>,
    refused: watch::Sender<BTreeMap<NodeId, Refusal>>,
    is_duplicate: watch::Sender<bool>,
    secret: watch::Sender<Secret>,
    secret_failure: watch::Sender<Option<String>>,
    online: Option<Arc<Online>>,
}

struct Online {
    listen: SocketAddr,
    manager: Addr<ConnectionManager>,
    discovery: Addr<Discovery>,
    received: broadcast::Sender<ReceivedGossip>,
    mesh_thread: Thread,
    discovery_thread: Thread,
}

impl Network {
    /// Opens both ports and starts to look for peers. Call it inside a running actix system.
    pub async fn start(config: NetworkConfig) -> Result<Self, NetworkError> {
        let configured =
            config.peers.iter().map(|peer| check_peer(peer)).collect::<Result<_, _>>()?;
        let peer_store = PeerStore::load(&config.data_dir, &config.secret)?;
        let mut network = Self::alone(config.identity.id(), config.secret);
        let data = Thread::start("covey-mesh")?;
        let control = Thread::start("covey-discovery")?;

        let (mdns_peers, discovered) = watch::channel(MdnsPeers::new());
        let received = broadcast::Sender::new(GOSSIP_BACKLOG);
        let discovery = DiscoveryConfig {
            identity: config.identity.clone(),
            mdns: config.mdns && !config.listen.ip().to_canonical().is_loopback(),
            paths: network.mesh.paths(),
            mdns_peers,
            received: received.clone(),
        };
        let (socket, listen, discovery) = open_ports(config.listen, discovery, &control).await?;

        let manager = ManagerConfig {
            identity: config.identity,
            name: config.name,
            secret: network.secret.clone(),
            secret_failure: network.secret_failure.clone(),
            data_dir: config.data_dir,
            socket,
            configured,
            peer_store,
            discovered,
            refused: network.refused.clone(),
            is_duplicate: network.is_duplicate.clone(),
        };
        let mesh = network.mesh.clone();
        let reports = network.link_reports.clone();
        let start = move || {
            Prober::new(mesh.clone(), reports).start();
            ConnectionManager::launch(manager, mesh)
        };
        let manager = data.run(start).await?.map_err(NetworkError::Start)?;
        network.online = Some(Arc::new(Online {
            listen,
            manager,
            discovery,
            received,
            mesh_thread: data,
            discovery_thread: control,
        }));
        Ok(network)
    }

    /// Creates the network of a one-node cluster, which opens no port and starts no thread.
    pub fn alone(id: NodeId, secret: Secret) -> Self {
        Self {
            secret: watch::Sender::new(secret),
            secret_failure: watch::Sender::default(),
            mesh: Mesh::new(id),
            link_reports: watch::Sender::default(),
            refused: watch::Sender::default(),
            is_duplicate: watch::Sender::default(),
            online: None,
        }
    }

    /// The data plane.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// Where other nodes can dial this one: for a wildcard, the address of each interface.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.online.as_ref().map_or_else(Vec::new, |online| endpoint::addresses(online.listen))
    }

    /// Gossips to every linked peer. Gossip can be lost, so whatever matters must be repeated.
    pub fn publish(&self, gossip: Gossip) {
        if let Some(online) = &self.online
            && let Err(error) = online.discovery.try_send(Publish(gossip))
        {
            tracing::debug!("gossip was dropped: {error}");
        }
    }

    /// Gives `subscriber` what other members publish from now on, not always in order.
    pub fn subscribe(&self, subscriber: Recipient<ReceivedGossip>) {
        let Some(online) = &self.online else { return };
        let mut received = online.received.subscribe();
        online.discovery_thread.handle.spawn(async move {
            while subscriber.connected() {
                match received.recv().await {
                    Ok(message) => send_with_backpressure(&subscriber, message).await,
                    Err(broadcast::error::RecvError::Lagged(_)) => {}
                    Err(broadcast::error::RecvError::Closed) => break,
                }
            }
        });
    }

    /// This node's measurements of each link whose round trip is known.
    pub fn link_reports(&self) -> watch::Receiver<Vec<LinkReport>> {
        self.link_reports.subscribe()
    }

    /// The nodes that answered a handshake and could not be linked, and why. Each is also logged,
    /// once.
    pub fn refused(&self) -> watch::Receiver<BTreeMap<NodeId, Refusal>> {
        self.refused.subscribe()
    }

    /// Returns when the cluster rejects this node, because a process that started earlier runs with
    /// its key. The node then makes no more links, and should stop.
    pub async fn rejected_as_duplicate(&self) {
        self.is_duplicate.subscribe().wait_for(|is_duplicate| *is_duplicate).await.ok();
    }

    /// The cluster's secret, which may be rotated.
    pub fn secret(&self) -> watch::Receiver<Secret> {
        self.secret.subscribe()
    }

    /// Why a rotated secret is not in the data folder, until a later attempt stores it.
    pub fn secret_failure(&self) -> watch::Receiver<Option<String>> {
        self.secret_failure.subscribe()
    }

    /// Makes a new secret, gives it to those of `peers` that are linked, and shuts out all others.
    /// Returns the peers that were given it.
    pub async fn rotate_secret(&self, mut peers: Vec<NodeId>) -> Vec<NodeId> {
        let secret = Secret::generate();
        let me = self.mesh.id();
        let members = peers.iter().copied().chain([me]).collect();
        let message = NewSecret { secret: secret.to_bytes(), members };
        peers.retain(|&peer| peer != me && self.mesh.send(peer, message.clone()).is_ok());
        if self.online.is_some() && self.mesh.send(me, message).is_ok() {
            self.secret().wait_for(|own| *own == secret).await.ok();
        }
        peers
    }

    /// Closes every connection, so that peers notice at once, and frees both ports.
    pub async fn shutdown(&self) {
        let Some(online) = &self.online else { return };
        // An error means that another clone has already shut it down.
        online.manager.send(Close).await.ok();
        online.mesh_thread.join().await;
        online.discovery_thread.join().await;
    }
}

/// Binds the data port, and starts discovery on the port above it.
async fn open_ports(
    wanted: SocketAddr,
    config: DiscoveryConfig,
    thread: &Thread,
) -> Result<(UdpSocket, SocketAddr, Addr<Discovery>), NetworkError> {
    let mut attempts_left = if wanted.port() == 0 { PORT_ATTEMPTS } else { 0 };
    loop {
        let failed = |cause| NetworkError::listen(wanted, wanted.port(), cause);
        let socket = endpoint::bind(wanted).map_err(failed)?;
        let listen = socket.local_addr().map_err(failed)?;
        let started = match endpoint::control_address(listen) {
            Some(control) => {
                let config = config.clone();
                let started = thread.run(move || Discovery::launch(config, control)).await?;
                started.map_err(|cause| NetworkError::listen(wanted, control.port(), cause))
            }
            None => Err(NetworkError::LastPort),
        };
        match started {
            Err(NetworkError::PortBusy { .. } | NetworkError::LastPort) if attempts_left > 0 => {
                attempts_left -= 1;
            }
            started => return Ok((socket, listen, started?)),
        }
    }
}

/// Checks the form of a peer's address. A name is resolved at each dial, since it may not exist yet.
fn check_peer(text: &str) -> Result<String, NetworkError> {
    let text = text.trim();
    if let Ok(address) = text.parse::<SocketAddr>()
        && address.port() != 0
        && !address.ip().is_unspecified()
    {
        return Ok(address.to_string());
    }
    let in_name = |c: char| c.is_alphanumeric() || "-._".contains(c);
    match text.split_once(':') {
        Some((host, port))
            if host.chars().all(in_name)
                && host.chars().any(char::is_alphabetic)
                && port.parse::<u16>().is_ok_and(|port| port != 0) =>
        {
            Ok(text.to_owned())
        }
        _ => Err(NetworkError::Peer(text.to_owned())),
    }
}

/// An arbiter that stops with its owner.
struct Thread {
    handle: ArbiterHandle,
    arbiter: Mutex<Option<Arbiter>>,
}

impl Thread {
    fn start(name: &'static str) -> Result<Self, NetworkError> {
        let arbiter = Arbiter::builder().name(move |_, _| name.to_owned()).try_build();
        let arbiter = arbiter.map_err(NetworkError::Start)?;
        Ok(Self { handle: arbiter.handle(), arbiter: Mutex::new(Some(arbiter)) })
    }

    /// Runs `make` on the thread. Sockets and actors belong to the thread that creates them.
    async fn run<T: Send + 'static>(
        &self,
        make: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, NetworkError> {
        let (done, made) = oneshot::channel();
        self.handle.spawn_fn(move || drop(done.send(make())));
        made.await.map_err(|_| NetworkError::Start(io::Error::other("its thread has stopped")))
    }

    async fn join(&self) {
        self.handle.stop();
        let arbiter = self.arbiter.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(arbiter) = arbiter {
            tokio::task::spawn_blocking(move || arbiter.join()).await.ok();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.handle.stop();
    }
}
