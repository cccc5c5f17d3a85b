//! What nodes tell each other of where they and their peers listen.

use std::net::SocketAddr;

use covey_proto::{
    NodeId,
    peer::{PeerAddresses, PeerList},
};

/// Room for [`MAX_NODES`] contacts, each with [`MAX_ADDRESSES`] of the longest addresses.
pub(super) const CONTACTS_LIMIT_BYTES: usize = 256 << 10;

/// The most nodes that one list names, and the most that are remembered.
pub(super) const MAX_NODES: usize = 256;

/// The most addresses that are kept for one node.
pub(super) const MAX_ADDRESSES: usize = 8;

/// A node, and the addresses of its data port.
pub(crate) type Whereabouts = (NodeId, Vec<SocketAddr>);

pub(super) fn encode(nodes: impl Iterator<Item = Whereabouts>) -> PeerList {
    let contact = |(node, addresses): Whereabouts| PeerAddresses {
        node: Some(node),
        addresses: addresses.iter().take(MAX_ADDRESSES).map(ToString::to_string).collect(),
    };
    PeerList { peers: nodes.take(MAX_NODES).map(contact).collect() }
}

/// What is of use in a list from the peer at `teller`. Its loopback is ours only if it is local.
pub(super) fn decode(contacts: PeerList, teller: SocketAddr) -> Vec<Whereabouts> {
    let whereabouts = |contact: PeerAddresses| {
        let addresses = contact.addresses.iter().filter_map(|text| text.parse::<SocketAddr>().ok());
        let usable =
            addresses.filter(|address| teller.ip().is_loopback() || !address.ip().is_loopback());
        Some((contact.node?, usable.take(MAX_ADDRESSES).collect()))
    };
    contacts.peers.into_iter().take(MAX_NODES).filter_map(whereabouts).collect()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn the_longest_list_fits_its_frame() {
        let longest = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4294967295]:65535".parse().unwrap();
        let node = (NodeId::from_key([0xff; 32]), vec![longest; 2 * MAX_ADDRESSES]);
        assert!(encode(std::iter::repeat(node)).encoded_len() <= CONTACTS_LIMIT_BYTES);
    }

    #[test]
    fn another_machines_loopback_is_left_out() {
        let [local, far] = ["127.0.0.1:1", "192.0.2.1:1"].map(|text| text.parse().unwrap());
        let node = NodeId::from_key([1; 32]);
        let list = encode([(node, vec![local, far])].into_iter());
        assert_eq!(decode(list.clone(), far), [(node, vec![far])]);
        assert_eq!(decode(list, local), [(node, vec![local, far])]);
    }
}
