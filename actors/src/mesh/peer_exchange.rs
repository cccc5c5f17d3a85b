//! Peer exchange: nodes tell each other where they and their peers listen.

use std::{collections::BTreeSet, net::SocketAddr};

use covey_proto::{
    NodeId,
    peer::{PeerAddresses, PeerList},
};

/// A list has room for [`MAX_NODES`] nodes, each with [`MAX_ADDRESSES`] of the longest addresses.
pub(super) const MAX_PEER_LIST_BYTES: usize = 256 << 10;

/// The most nodes that one list names, and the most that the peer store keeps.
pub(super) const MAX_NODES: usize = 256;

/// The most addresses that are kept for one node.
pub(super) const MAX_ADDRESSES: usize = 8;

/// A node and where it can be dialled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeAddr {
    /// The node's id.
    pub node: NodeId,
    /// The addresses of its data port.
    pub addresses: Vec<SocketAddr>,
}

/// The nodes that mDNS currently shows, each with the address of its data port.
pub(crate) type MdnsPeers = BTreeSet<(NodeId, SocketAddr)>;

pub(super) fn encode(nodes: impl Iterator<Item = NodeAddr>) -> PeerList {
    let encode_one = |NodeAddr { node, addresses }| PeerAddresses {
        node: Some(node),
        addresses: addresses.iter().take(MAX_ADDRESSES).map(ToString::to_string).collect(),
    };
    PeerList { peers: nodes.take(MAX_NODES).map(encode_one).collect() }
}

/// Extracts the usable addresses from a list that the peer at `sender` sent. Loopback addresses are
/// usable only if that peer is on this machine.
pub(super) fn decode(list: PeerList, sender: SocketAddr) -> Vec<NodeAddr> {
    let decode_one = |peer: PeerAddresses| {
        let addresses = peer.addresses.iter().filter_map(|text| text.parse::<SocketAddr>().ok());
        let usable =
            addresses.filter(|address| sender.ip().is_loopback() || !address.ip().is_loopback());
        Some(NodeAddr { node: peer.node?, addresses: usable.take(MAX_ADDRESSES).collect() })
    };
    list.peers.into_iter().take(MAX_NODES).filter_map(decode_one).collect()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn the_longest_list_fits_its_frame() {
        let longest = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4294967295]:65535".parse().unwrap();
        let node = NodeAddr {
            node: NodeId::from_key([0xff; 32]),
            addresses: vec![longest; 2 * MAX_ADDRESSES],
        };
        assert!(encode(std::iter::repeat(node)).encoded_len() <= MAX_PEER_LIST_BYTES);
    }

    #[test]
    fn another_machines_loopback_is_left_out() {
        let [local, far] = ["127.0.0.1:1", "192.0.2.1:1"].map(|text| text.parse().unwrap());
        let node = NodeId::from_key([1; 32]);
        let both = NodeAddr { node, addresses: vec![local, far] };
        let list = encode([both.clone()].into_iter());
        assert_eq!(decode(list.clone(), far), [NodeAddr { node, addresses: vec![far] }]);
        assert_eq!(decode(list, local), [both]);
    }
}
