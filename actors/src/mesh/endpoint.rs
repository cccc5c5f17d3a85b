//! The data plane's UDP socket, its addresses, and QUIC's settings.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use quinn::{
    AckFrequencyConfig, ClientConfig, Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig,
    ServerConfig, TransportConfig, VarInt,
    congestion::CubicConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use socket2::{Domain, Protocol, Socket, Type};

use super::{
    reactor::{MAX_PACKET_BYTES, Reactor},
    send_queue::STREAMS,
};
use crate::trust::{Identity, tls};

/// An idle link carries a packet this often, so that silence means a lost peer.
pub(super) const KEEP_ALIVE: Duration = Duration::from_millis(250);

/// A prefill step arrives as one burst, and what the socket cannot hold is lost and sent again.
pub const SOCKET_BUFFER_BYTES: usize = 7 << 20;

/// The flow-control window of one stream, which is 30 ms of gigabit Ethernet.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;

/// The connection's window has room for every stream's, so that a full stream never blocks another.
const LINK_WINDOW_BYTES: u32 = STREAM_WINDOW_BYTES * (STREAMS.len() as u32 + 1);

/// The window of a connection that has not yet proved the secret.
const UNAUTHENTICATED_WINDOW_BYTES: u32 = 4 << 10;

/// A peer may hold back its acknowledgement for this many packets, or for this long. It then rides
/// on the peer's next message, where a packet of its own would cost as much as that message.
const UNACKNOWLEDGED_PACKETS: u32 = 16;
const MAX_ACK_DELAY: Duration = Duration::from_millis(2);

/// Opens the socket. The IPv6 wildcard takes IPv4 too.
pub(crate) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(Protocol::UDP))?;
    if is_dual(address) {
        socket.set_only_v6(false)?;
    }
    // Linux trims the request to `net.core.rmem_max`, and other systems refuse one that is too
    // large. A small buffer costs only speed.
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES).ok();
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES).ok();
    tracing::debug!("the data port's receive buffer is {} bytes", socket.recv_buffer_size()?);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Starts QUIC on the socket, as tasks of a reactor that has no other socket. This thread runs them
/// whenever no other does.
pub(crate) fn open(
    socket: UdpSocket,
    identity: &Identity,
    reactor: Reactor,
) -> io::Result<Endpoint> {
    let (client, server) = tls::configs(identity).map_err(io::Error::other)?;
    let client = QuicClientConfig::try_from(client).map_err(io::Error::other)?;
    let server = QuicServerConfig::try_from(server).map_err(io::Error::other)?;
    let transport = Arc::new(transport());

    let mut client = ClientConfig::new(Arc::new(client));
    client.transport_config(Arc::clone(&transport));
    let mut server = ServerConfig::with_crypto(Arc::new(server));
    // The control plane cannot follow a peer to a new address, so both planes connect afresh.
    server.transport_config(transport).migration(false);
    server.max_incoming(256).incoming_buffer_size(16 << 10).incoming_buffer_size_total(1 << 20);

    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_PACKET_BYTES).map_err(io::Error::other)?;
    let mut endpoint = Endpoint::new(config, Some(server), socket, Arc::new(reactor))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// Lifts the limits that a connection starts with, once it has proved the secret.
pub(super) fn lift_limits(connection: &Connection) {
    connection.set_receive_window(LINK_WINDOW_BYTES.into());
    connection.set_max_concurrent_uni_streams(VarInt::from_u32(STREAMS.len() as u32));
}

/// QUIC's settings. Packets start at 1,200 bytes, which fits an MTU of 1,280, and grow where the
/// path allows.
fn transport() -> TransportConfig {
    let mut congestion = CubicConfig::default();
    congestion.initial_window(128 << 10);
    let mut mtu_discovery = MtuDiscoveryConfig::default();
    mtu_discovery.upper_bound(MAX_PACKET_BYTES);
    let mut acks = AckFrequencyConfig::default();
    acks.ack_eliciting_threshold(UNACKNOWLEDGED_PACKETS.into()).max_ack_delay(Some(MAX_ACK_DELAY));
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .receive_window(UNAUTHENTICATED_WINDOW_BYTES.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(LINK_WINDOW_BYTES.into())
        .initial_rtt(Duration::from_millis(30))
        .congestion_controller_factory(Arc::new(congestion))
        .mtu_discovery_config(Some(mtu_discovery))
        .ack_frequency_config(Some(acks))
        .keep_alive_interval(Some(KEEP_ALIVE));
    transport
}

/// The control plane's address of the node with this data address.
pub(crate) fn control_address(mut data: SocketAddr) -> Option<SocketAddr> {
    data.set_port(data.port().checked_add(1)?);
    Some(data)
}

/// Where others can dial a socket that is bound to `listen`.
pub(crate) fn addresses(listen: SocketAddr) -> Vec<SocketAddr> {
    if !listen.ip().is_unspecified() {
        return vec![listen];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let mut found: Vec<_> = interfaces
        .filter(|interface| interface.is_oper_up() && !interface.is_loopback())
        .map(|interface| SocketAddr::new(interface.ip(), listen.port()))
        .filter(|&address| can_dial(listen, address))
        .collect();
    if found.is_empty() {
        found.push((Ipv4Addr::LOCALHOST, listen.port()).into());
    }
    found.sort();
    found
}

/// Whether both planes of a node on `listen` can send to `target`.
pub(super) fn can_dial(listen: SocketAddr, target: SocketAddr) -> bool {
    let ip = target.ip();
    // A link-local IPv6 address needs an interface, which the control plane cannot name.
    let needs_scope = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let is_host = !ip.is_unspecified() && !ip.is_multicast() && target.port() != 0;
    let same_family = is_dual(listen) || listen.is_ipv4() == target.is_ipv4();
    is_host && same_family && !needs_scope && (ip.is_loopback() || !listen.ip().is_loopback())
}

/// Whether a socket on this address serves both IP versions.
pub(crate) fn is_dual(listen: SocketAddr) -> bool {
    listen.is_ipv6() && listen.ip().is_unspecified()
}

/// Converts an IPv4-mapped address, as a dual-stack socket reports it, to plain IPv4.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_the_socket_can_reach_are_dialled() {
        for (listen, target, expected) in [
            ("0.0.0.0:1", "192.0.2.1:1", true),
            ("0.0.0.0:1", "127.0.0.1:1", true),
            ("0.0.0.0:1", "[fd00::2]:1", false),
            ("[::]:1", "192.0.2.1:1", true),
            ("[::]:1", "[fd00::2]:1", true),
            ("[::]:1", "[fe80::2]:1", false),
            ("[fd00::1]:1", "192.0.2.1:1", false),
            ("127.0.0.1:1", "192.0.2.1:1", false),
            ("0.0.0.0:1", "224.0.0.1:1", false),
            ("0.0.0.0:1", "192.0.2.1:0", false),
        ] {
            let allowed = can_dial(listen.parse().unwrap(), target.parse().unwrap());
            assert_eq!(allowed, expected, "from {listen} to {target}");
        }
    }
}
