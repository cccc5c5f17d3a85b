//! libp2p's settings, and conversions of its peer ids and addresses.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use covey_proto::NodeId;
use libp2p::{
    Multiaddr, PeerId, Swarm, Transport, TransportError,
    allow_block_list::{self, AllowedPeers},
    connection_limits::{self, ConnectionLimits},
    core::muxing::StreamMuxerBox,
    gossipsub::{self, IdentTopic, MessageAuthenticity},
    identity::{Keypair, PublicKey, ed25519},
    mdns,
    multiaddr::Protocol,
    quic,
    swarm::{self, NetworkBehaviour, behaviour::toggle::Toggle},
};

use crate::{mesh::endpoint, trust::Identity};

/// The largest gossip message, with its signature.
pub(super) const GOSSIP_LIMIT_BYTES: usize = 1 << 20;

const MAX_HANDSHAKES: u32 = 32;

/// The mesh decides when a peer goes, so the swarm never closes a connection for being unused.
const KEEP_UNUSED: Duration = Duration::from_secs(365 * 24 * 3600);

/// libp2p consults the fields in order, so gossip never sees a connection that the first two deny.
#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    pub allowed: allow_block_list::Behaviour<AllowedPeers>,
    limits: connection_limits::Behaviour,
    pub gossip: gossipsub::Behaviour,
    mdns: Toggle<mdns::tokio::Behaviour>,
}

/// Opens a swarm that listens, and allows no peer yet.
pub(super) fn open(
    identity: &Identity,
    listen: SocketAddr,
    use_mdns: bool,
) -> io::Result<Swarm<Behaviour>> {
    let keypair = identity.keypair();
    let id = keypair.public().to_peer_id();
    let mut quic = quic::Config::new(&keypair);
    quic.handshake_timeout = Duration::from_secs(3);
    quic.keep_alive_interval = Duration::from_secs(1);
    quic.max_idle_timeout = 5000;
    quic.max_concurrent_stream_limit = 8;
    quic.max_stream_data = GOSSIP_LIMIT_BYTES as u32;
    quic.max_connection_data = 2 * quic.max_stream_data;
    let transport = quic::tokio::Transport::new(quic)
        .map(|(peer, connection), _| (peer, StreamMuxerBox::new(connection)));

    // Gossip tells a peer its topics only on their first connection, so a restarted peer must wait
    // until its old connection is gone.
    let limits = ConnectionLimits::default()
        .with_max_established_per_peer(Some(1))
        .with_max_pending_incoming(Some(MAX_HANDSHAKES));
    let behaviour = Behaviour {
        allowed: allow_block_list::Behaviour::default(),
        limits: connection_limits::Behaviour::new(limits),
        gossip: gossip(keypair)?,
        mdns: use_mdns.then(|| multicast(id)).flatten().into(),
    };
    let config = swarm::Config::with_tokio_executor().with_idle_connection_timeout(KEEP_UNUSED);
    let mut swarm = Swarm::new(transport.boxed(), behaviour, id, config);

    // libp2p's IPv6 sockets take no IPv4.
    let ipv4 = endpoint::is_dual(listen).then(|| (Ipv4Addr::UNSPECIFIED, listen.port()).into());
    for address in [listen].into_iter().chain(ipv4) {
        swarm.listen_on(multiaddr(address)).map_err(system_error)?;
    }
    Ok(swarm)
}

pub(super) fn topic() -> IdentTopic {
    IdentTopic::new("covey")
}

/// An author floods its message to every peer. Forwarding is only for nodes with no link between
/// them, and each copy costs a signature check, so gossipsub's forwarding mesh is kept thin.
fn gossip(keypair: Keypair) -> io::Result<gossipsub::Behaviour> {
    let config = gossipsub::ConfigBuilder::default()
        .flood_publish(true)
        .mesh_outbound_min(1)
        .mesh_n_low(2)
        .mesh_n(3)
        .mesh_n_high(6)
        .max_transmit_size(GOSSIP_LIMIT_BYTES)
        .connection_handler_queue_len(1024)
        .build()
        .map_err(io::Error::other)?;
    let mut gossip = gossipsub::Behaviour::new(MessageAuthenticity::Signed(keypair), config)
        .map_err(io::Error::other)?;
    gossip.subscribe(&topic()).map_err(io::Error::other)?;
    Ok(gossip)
}

fn multicast(id: PeerId) -> Option<mdns::tokio::Behaviour> {
    let config = mdns::Config {
        ttl: Duration::from_secs(60),
        query_interval: Duration::from_secs(5),
        enable_ipv6: false,
    };
    let warn = |error| tracing::warn!("multicast discovery is off, so use --peer: {error}");
    mdns::tokio::Behaviour::new(config, id).map_err(warn).ok()
}

/// Unwraps the system's own error, whose kind tells a busy port from other failures.
fn system_error(error: TransportError<io::Error>) -> io::Error {
    match error {
        TransportError::Other(boxed) => match boxed.downcast() {
            Ok(quic::Error::Io(error)) | Err(error) => error,
            Ok(error) => io::Error::other(error),
        },
        unsupported => io::Error::other(unsupported),
    }
}

pub(super) fn multiaddr(control: SocketAddr) -> Multiaddr {
    Multiaddr::from(control.ip()).with(Protocol::Udp(control.port())).with(Protocol::QuicV1)
}

/// Converts an mDNS result to a node and the address of its data port.
pub(crate) fn locate((id, control): (PeerId, Multiaddr)) -> Option<(NodeId, SocketAddr)> {
    Some((node_id(id)?, data_address(&control)?))
}

/// The data port of the node whose control plane is at this address.
fn data_address(control: &Multiaddr) -> Option<SocketAddr> {
    let mut parts = control.iter();
    let (ip, port) = match (parts.next()?, parts.next()?, parts.next()?) {
        (Protocol::Ip4(ip), Protocol::Udp(port), Protocol::QuicV1) => (IpAddr::V4(ip), port),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port.checked_sub(1)?))
}

pub(super) fn peer_id(node: NodeId) -> Option<PeerId> {
    Some(PublicKey::from(ed25519::PublicKey::try_from_bytes(&node.key()).ok()?).to_peer_id())
}

/// Extracts the node id. A peer id that is made from an ed25519 key contains the whole key.
pub(super) fn node_id(peer: PeerId) -> Option<NodeId> {
    let key = PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    Some(NodeId::from_key(key.try_into_ed25519().ok()?.to_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_planes_name_the_same_node_and_neighbouring_ports() {
        let identity = Identity::generate();
        let peer = identity.keypair().public().to_peer_id();
        assert_eq!((peer_id(identity.id()), node_id(peer)), (Some(peer), Some(identity.id())));

        let data = "192.0.2.1:7470".parse().unwrap();
        let announced =
            multiaddr(endpoint::control_address(data).unwrap()).with(Protocol::P2p(peer));
        assert_eq!(data_address(&announced), Some(data));
        assert_eq!(data_address(&"/ip4/192.0.2.1/tcp/4001".parse().unwrap()), None);
    }
}
