//! What a machine can find out about the network without joining it, for `covey doctor`.
//!
//! Every check uses a fresh key and its own ports, so it disturbs no running node.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    time::Duration,
};

use covey_proto::NodeId;
use futures::StreamExt;
use libp2p::{
    PeerId, Swarm, Transport,
    core::{muxing::StreamMuxerBox, transport::dummy::DummyTransport},
    mdns,
    swarm::{self, SwarmEvent},
};
use socket2::{Domain, Protocol, SockRef, Socket, Type};
use tokio::{net::UdpSocket, time::timeout};

pub use crate::mesh::{NodeAddr, endpoint::SOCKET_BUFFER_BYTES};
use crate::{
    FileError, Identity, Refusal, Secret, Version,
    discovery::{MAX_MDNS_PEERS, swarm::locate},
    mesh::{
        MdnsPeers, endpoint,
        handshake::{self, Credentials, HandshakeError, Session},
        peer_store::PeerStore,
        reactor::Reactor,
    },
};

/// A port that is silent for this long has had several packets, and counts as closed.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a probe waits for its close frames to be sent.
const CLOSE_LIMIT: Duration = Duration::from_millis(100);

const MDNS_GROUP: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 251);
const MDNS_PORT: u16 = 5353;

/// The result of probing a node's two ports.
#[derive(Clone, Debug)]
pub struct ProbeResult {
    /// The data port's address.
    pub address: SocketAddr,
    /// The data port's answer.
    pub data: ProbeAnswer,
    /// Whether the control port, which is the next port up, answers.
    pub is_control_open: bool,
}

/// The outcome of a handshake with a data port.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum ProbeAnswer {
    /// The node has the secret, and speaks this program's protocol.
    Member {
        id: NodeId,
        name: String,
        version: Version,
    },
    Refused {
        id: NodeId,
        refusal: Refusal,
    },
    /// Something answered, and the handshake failed for this reason.
    Failed(String),
    Silent,
}

impl ProbeAnswer {
    /// The node that answered, if one did.
    pub fn id(&self) -> Option<NodeId> {
        match self {
            Self::Member { id, .. } | Self::Refused { id, .. } => Some(*id),
            Self::Failed(_) | Self::Silent => None,
        }
    }
}

/// Tries both ports of the node at `address`, as a node with this secret and version would.
pub async fn probe(
    address: SocketAddr,
    secret: &Secret,
    version: Version,
) -> io::Result<ProbeResult> {
    let own: IpAddr = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let identity = Identity::generate();
    let socket = endpoint::bind((own, 0).into())?;
    let listen = socket.local_addr()?;
    let quic = endpoint::open(socket, &identity, Reactor::new())?;
    let credentials = Credentials::new(identity.id(), secret.clone(), "covey doctor".into());
    let credentials = Credentials { version, is_path_probe: true, ..credentials };
    let data = async {
        let target = address.to_string();
        match timeout(ANSWER_TIMEOUT, handshake::dial(&quic, listen, &target, &credentials)).await {
            Ok(Ok(Session { peer, name, version, .. })) => {
                ProbeAnswer::Member { id: peer, name, version }
            }
            Ok(Err(HandshakeError::Refused { peer, refusal, .. })) => {
                ProbeAnswer::Refused { id: peer, refusal }
            }
            Ok(Err(HandshakeError::NoAnswer | HandshakeError::Unreachable(_))) | Err(_) => {
                ProbeAnswer::Silent
            }
            Ok(Err(failure)) => ProbeAnswer::Failed(failure.to_string()),
        }
    };
    // The control plane rejects the data plane's handshake, but a rejection shows that the port is
    // open.
    let control = async {
        let attempt = quic.connect(endpoint::control_address(address)?, "covey").ok()?;
        timeout(ANSWER_TIMEOUT, attempt).await.ok()
    };
    let (data, control) = tokio::join!(data, control);
    quic.close(0u32.into(), b"");
    timeout(CLOSE_LIMIT, quic.wait_idle()).await.ok();
    Ok(ProbeResult { address, data, is_control_open: control.is_some() })
}

/// The result of an mDNS scan.
#[derive(Debug, Default)]
pub struct Scan {
    /// Whether any mDNS packet reached this machine, its own queries included.
    pub multicast_works: bool,
    /// The nodes that were found, each with the address of its data port.
    pub nodes: BTreeSet<(NodeId, SocketAddr)>,
}

/// Queries by mDNS for a few seconds. The scan announces no address, so no node dials it.
pub async fn scan() -> io::Result<Scan> {
    let raw_socket = mdns_socket()?;
    let id = Identity::generate().keypair().public().to_peer_id();
    let behaviour = mdns::tokio::Behaviour::new(mdns::Config::default(), id)?;
    let transport = DummyTransport::<(PeerId, StreamMuxerBox)>::new().boxed();
    let mut swarm = Swarm::new(transport, behaviour, id, swarm::Config::with_tokio_executor());
    let mut nodes = MdnsPeers::new();
    let mut packet = [0; 9000];
    let look = async {
        while let Some(event) = swarm.next().await {
            if let SwarmEvent::Behaviour(mdns::Event::Discovered(found)) = event {
                let room = MAX_MDNS_PEERS.saturating_sub(nodes.len());
                nodes.extend(found.into_iter().filter_map(locate).take(room));
            }
        }
    };
    let (heard, _) = tokio::join!(
        timeout(ANSWER_TIMEOUT, raw_socket.recv(&mut packet)),
        timeout(ANSWER_TIMEOUT, look)
    );
    Ok(Scan { multicast_works: matches!(heard, Ok(Ok(_))) || !nodes.is_empty(), nodes })
}

/// Opens a socket that shares the mDNS port with the system's responder and with a running node.
fn mdns_socket() -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::UDP))?;
    socket.set_reuse_address(true)?;
    #[cfg(unix)]
    socket.set_reuse_port(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, MDNS_PORT)).into())?;
    let own = endpoint::addresses((Ipv4Addr::UNSPECIFIED, MDNS_PORT).into());
    for address in own {
        if let IpAddr::V4(interface) = address.ip() {
            // An interface that cannot join hears nothing, and two addresses may share one.
            socket.join_multicast_v4(&MDNS_GROUP, &interface).ok();
        }
    }
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket.into())
}

/// The smaller of the two buffers that the system gives a data port.
pub fn socket_buffer_bytes() -> io::Result<usize> {
    let socket = endpoint::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let socket = SockRef::from(&socket);
    // Linux reports twice what it granted, to cover its own bookkeeping.
    let factor = if cfg!(target_os = "linux") { 2 } else { 1 };
    Ok(socket.recv_buffer_size()?.min(socket.send_buffer_size()?) / factor)
}

/// The peers that the node with this data folder has been connected to, with their addresses.
pub fn remembered_peers(data_dir: &Path, secret: &Secret) -> Result<Vec<NodeAddr>, FileError> {
    Ok(PeerStore::load(data_dir, secret)?.peers().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Node;

    #[actix::test]
    async fn a_probe_learns_why_it_is_refused_and_leaves_no_mark_on_the_node() {
        let secret = Secret::generate();
        let ours = Version::current();
        let node = Node::start(&secret, &[]).await;
        let ask = async |secret: &Secret, version: &Version| {
            let probed = probe(node.address(), secret, version.clone()).await.unwrap();
            assert!(probed.is_control_open);
            probed.data
        };
        let member = ask(&secret, &ours).await;
        assert!(matches!(member, ProbeAnswer::Member { id, .. } if id == node.id()));
        let outsider = ask(&Secret::generate(), &ours).await;
        assert!(matches!(outsider, ProbeAnswer::Refused { refusal: Refusal::Secret, .. }));
        let newer = ask(&secret, &Version { protocol: ours.protocol + 1, ..ours.clone() }).await;
        assert!(matches!(newer, ProbeAnswer::Refused { refusal: Refusal::Version { .. }, .. }));
        assert!(node.network.refused().borrow().is_empty());
        assert!(node.mesh().links().borrow().is_empty());
    }
}
