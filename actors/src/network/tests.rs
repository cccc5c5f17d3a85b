use std::time::Duration;

use covey_proto::{
    Body, Destination, StreamKind,
    peer::{Cancel, Heartbeat, Step, Submit, gossip},
};

use super::*;
use crate::{
    SendError,
    testing::{Inbox, Node, network_config, patiently},
};

async fn refusal_of(node: &Node, peer: NodeId) -> Refusal {
    let mut refused = node.network.refused();
    patiently(refused.wait_for(|all| all.contains_key(&peer))).await.unwrap()[&peer].clone()
}

#[actix::test]
async fn one_peer_leads_to_all_on_both_planes() {
    let secret = Secret::generate();
    let a = Node::start(&secret, &[]).await;
    let b = Node::start(&secret, &[a.address()]).await;
    let c = Node::start(&secret, &[a.address()]).await;
    b.linked(c.id()).await;
    c.linked(b.id()).await;

    let (subscriber, mut received) = Inbox::<ReceivedGossip>::open();
    c.network.subscribe(subscriber);
    let heartbeat = Heartbeat { sequence: 7, ..Heartbeat::default() };
    let gossip = Gossip { body: Some(gossip::Body::Heartbeat(heartbeat)) };
    let received = patiently(async {
        loop {
            b.network.publish(gossip.clone());
            if let Ok(received) =
                tokio::time::timeout(Duration::from_millis(50), received.next()).await
            {
                break received;
            }
        }
    });
    let received = received.await;
    assert_eq!((received.from, received.gossip), (b.id(), gossip));
}

#[actix::test]
async fn messages_keep_their_order_and_wait_for_an_actor_that_starts_late() {
    let [a, b] = Node::pair().await;
    let activations = bytes::Bytes::from_iter((0..6 << 20).map(|n: u32| (n % 251) as u8));
    a.mesh().send(b.id(), Step { activations: activations.clone(), ..Step::default() }).unwrap();
    (0..1000).for_each(|request| a.mesh().send(b.id(), Cancel { request }).unwrap());

    let Body::Step(step) = b.inbox(Destination::Stage).next().await.body else {
        panic!("not a step")
    };
    assert!(step.activations == activations);
    let mut inbox = b.inbox(Destination::Coordinator);
    for request in 0..1000 {
        let envelope = inbox.next().await;
        assert_eq!((envelope.from, envelope.body), (a.id(), Cancel { request }.into()));
    }
}

#[actix::test]
async fn a_message_that_cannot_be_sent_says_why_and_the_link_stays() {
    let [a, b] = Node::pair().await;
    let outsider = NodeId::from_key([1; 32]);
    assert_eq!(a.mesh().send(outsider, Cancel::default()), Err(SendError::NoLink(outsider)));
    let huge = Submit { model: "x".repeat(17 << 20), ..Submit::default() };
    let sent = a.mesh().send(b.id(), huge);
    assert!(matches!(sent, Err(SendError::TooLarge { stream: StreamKind::Control, .. })));
    a.mesh().send(b.id(), Cancel { request: 3 }).unwrap();
    assert_eq!(b.inbox(Destination::Coordinator).next().await.body, Cancel { request: 3 }.into());
}

#[actix::test]
async fn each_link_gets_a_round_trip_and_a_bandwidth() {
    let [a, b] = Node::pair().await;
    let mut reports = a.network.link_reports();
    let measured = reports.wait_for(|all| all.iter().any(|link| link.bytes_per_second > 0.0));
    let link = patiently(measured).await.unwrap()[0].clone();
    assert_eq!((link.peer, link.address), (Some(b.id()), b.address().to_string()));
    assert!(link.round_trip_us > 0.0 && link.polled_round_trip_us > 0.0 && !link.is_wireless);
}

#[actix::test]
async fn a_node_with_another_secret_stays_outside_and_both_are_told_why() {
    let member = Node::start(&Secret::generate(), &[]).await;
    let outsider = Node::start(&Secret::generate(), &[member.address()]).await;
    for (node, peer) in [(&outsider, &member), (&member, &outsider)] {
        let refusal = refusal_of(node, peer.id()).await;
        assert!(refusal.to_string().contains("different cluster secret"), "{refusal}");
        assert!(node.mesh().links().borrow().is_empty());
    }
}

#[actix::test]
async fn a_copied_data_folder_is_noticed() {
    let secret = Secret::generate();
    let original = Node::start(&secret, &[]).await;
    let config = network_config(&secret, &[original.address()], original.folder.path());
    let copy = Network::start(config).await.unwrap();
    assert_eq!(refusal_of(&original, original.id()).await, Refusal::SameKey);
    patiently(copy.rejected_as_duplicate()).await;
    assert!(!*original.network.is_duplicate.borrow());
}

#[actix::test]
async fn a_third_node_rejects_a_copy_and_keeps_its_link_to_the_original() {
    // The node with the lower id chooses the connection, so the test runs with each in each role.
    for copied in 0..2 {
        let mut nodes = Node::pair().await;
        nodes.sort_by_key(Node::id);
        let original = &nodes[copied];
        let third = &nodes[1 - copied];
        let serial = third.linked(original.id()).await;
        let secret = third.network.secret().borrow().clone();
        let config = network_config(&secret, &[third.address()], original.folder.path());
        let copy = Network::start(config).await.unwrap();
        patiently(copy.rejected_as_duplicate()).await;
        assert_eq!(third.mesh().links().borrow().get(&original.id()), Some(&serial));
        assert!(!*original.network.is_duplicate.borrow());
    }
}

#[actix::test]
async fn a_node_that_crashes_and_starts_at_a_new_address_is_no_copy() {
    let [first, second] = Node::pair().await;
    let id = second.id();
    let secret = first.network.secret().borrow().clone();
    let Node { network, folder } = second;
    // The threads end without closing their links, and the port is then taken so that the next one
    // differs.
    let address = network.addresses()[0];
    let online = network.online.as_ref().unwrap();
    online.mesh_thread.join().await;
    online.discovery_thread.join().await;
    let _old_port = UdpSocket::bind(address);
    let config = network_config(&secret, &[first.address()], folder.path());
    let again = Network::start(config).await.unwrap();
    let mut paths = first.mesh().paths();
    let address = again.addresses()[0];
    let has_moved = paths.wait_for(|all| all.get(&id).is_some_and(|path| path.address == address));
    patiently(has_moved).await.unwrap();
    assert!(!*again.is_duplicate.borrow());
}

#[actix::test]
async fn a_new_secret_that_cannot_be_stored_at_once_is_stored_later_for_the_same_cluster() {
    let first = Secret::generate();
    let node = Node::start(&first, &[]).await;
    let folder = node.folder.path();
    // No file can take the name of a folder.
    std::fs::create_dir(folder.join("secret")).unwrap();
    for _ in 0..2 {
        node.network.rotate_secret(Vec::new()).await;
        assert!(node.network.secret_failure().borrow().is_some());
    }
    std::fs::remove_dir(folder.join("secret")).unwrap();
    patiently(node.network.secret_failure().wait_for(Option::is_none)).await.unwrap();
    let stored = Secret::load(folder).unwrap().unwrap();
    assert_eq!(stored, *node.network.secret().borrow());
    assert_eq!(stored.first_cluster_id(folder).unwrap(), first.cluster_id());
}

#[actix::test]
async fn a_restarted_node_finds_its_peers_with_no_address_given() {
    let secret = Secret::generate();
    let a = Node::start(&secret, &[]).await;
    let b = Node::start(&secret, &[a.address()]).await;
    let serial = a.linked(b.id()).await;
    b.linked(a.id()).await;
    b.network.shutdown().await;
    a.unlinked(b.id()).await;
    let _again = Network::start(network_config(&secret, &[], b.folder.path())).await.unwrap();
    assert_ne!(a.linked(b.id()).await, serial);
}

#[actix::test]
async fn a_node_that_vanishes_is_lost() {
    let [a, b] = Node::pair().await;
    let id = b.id();
    drop(b);
    a.unlinked(id).await;
    assert_eq!(a.mesh().send(id, Cancel::default()), Err(SendError::NoLink(id)));
}

#[actix::test]
async fn a_busy_port_on_either_plane_is_named() {
    let secret = Secret::generate();
    let folder = tempfile::tempdir().unwrap();
    let start = async |listen| {
        Network::start(NetworkConfig { listen, ..network_config(&secret, &[], folder.path()) })
            .await
    };
    let node = Node::start(&secret, &[]).await;
    let listen = node.address();
    let error = start(listen).await.err().unwrap().to_string();
    assert!(error.contains(&format!("port {} is already in use", listen.port())), "{error}");

    node.network.shutdown().await;
    let control = UdpSocket::bind((listen.ip(), listen.port() + 1)).unwrap();
    let error = start(listen).await.err().unwrap().to_string();
    assert!(error.contains(&format!("port {} is already in use", listen.port() + 1)), "{error}");
    drop(control);
    assert_eq!(start(listen).await.unwrap().addresses(), [listen]);
}

#[test]
fn a_peer_needs_a_host_and_a_port() {
    for good in ["192.0.2.1:7470", "[fd00::2]:7470", "den.local:7470", "node_1:1"] {
        assert_eq!(check_peer(good).unwrap(), good);
    }
    for bad in ["", "den", "192.0.2.1", "0.0.0.0:7470", "den:0", "den:70000", "http://den:7470"] {
        assert!(matches!(check_peer(bad), Err(NetworkError::Peer(_))), "{bad}");
    }
}
