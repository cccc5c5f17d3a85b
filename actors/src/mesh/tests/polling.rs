//! Real nodes, with threads that send and poll as compute threads do.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use covey_proto::peer::{Cancel, Gather, PieceReply, Ping};
use tokio::task::spawn_blocking;

use crate::{
    mesh::*,
    testing::{Node, patiently},
};

/// The queue of a compute thread, on which each message comes with the thread that delivered it.
type Queue = Receiver<(Gather, thread::ThreadId)>;

fn queue_of(node: &Node) -> Queue {
    let (sender, queue) = mpsc::channel();
    node.mesh().register_step_handler(move |_, envelope| {
        let Body::Gather(gather) = envelope.body else { panic!("not a gather") };
        sender.send((gather, thread::current().id())).ok();
    });
    queue
}

/// Parts range from nothing to many packets.
fn part(index: u32) -> Gather {
    let bytes = [0, 1, 1100, 5000, 70_000, 300_000][index as usize % 6];
    Gather { index, payload: vec![index as u8; bytes].into(), ..Gather::default() }
}

fn next(mesh: &Mesh, queue: &Queue, expected: Expected) -> (Gather, thread::ThreadId) {
    let deadline = Instant::now() + Duration::from_secs(60);
    mesh.receive(queue, expected, Some(deadline), || ()).unwrap()
}

#[actix::test]
async fn parts_keep_their_order_as_threads_poll_and_sleep_beside_other_traffic() {
    const PARTS: u32 = 300;
    let nodes = Node::pair().await;
    let mut inboxes = nodes.each_ref().map(|node| node.inbox(Destination::Coordinator));
    let mut transfers = nodes[1].inbox(Destination::Prober);
    let ranks = [0, 1].map(|rank| {
        let mesh = nodes[rank].mesh().clone();
        let peer = nodes[1 - rank].id();
        let queue = queue_of(&nodes[rank]);
        spawn_blocking(move || {
            for index in 0..PARTS {
                mesh.send(peer, part(index)).unwrap();
                mesh.send(peer, Cancel { request: index.into() }).unwrap();
                let ways = [Expected::Reply, Expected::Nothing, Expected::RemoteWork];
                let expected = ways[(index as usize / 7 + rank) % ways.len()];
                assert!(next(&mesh, &queue, expected).0 == part(index), "part {index}");
            }
        })
    });
    let padding = Bytes::from(vec![7; 20 << 20]);
    let transfer = Body::from(Ping { id: u64::MAX, padding, ..Ping::default() });
    nodes[0].mesh().send(nodes[1].id(), transfer.clone()).unwrap();
    for (rank, inbox) in ranks.into_iter().zip(&mut inboxes) {
        patiently(rank).await.unwrap();
        for request in 0..PARTS.into() {
            assert_eq!(inbox.next().await.body, Cancel { request }.into());
        }
    }
    while transfers.next().await.body != transfer {}
}

#[actix::test]
async fn a_polling_thread_receives_its_own_messages() {
    let [a, b] = Node::pair().await;
    let queue = queue_of(&b);
    // The mesh's thread may take any one of them, at one of its periodic looks.
    let is_own = |index: u32| {
        let mut poller = b.mesh().0.reactor.poller();
        a.mesh().send(b.id(), part(index * 6)).unwrap();
        poller.poll();
        next(b.mesh(), &queue, Expected::Reply).1 == thread::current().id()
    };
    assert!((0..1000).any(is_own));
}

#[actix::test]
async fn a_thread_that_stops_polling_to_compute_holds_up_no_message() {
    let [a, b] = Node::pair().await;
    let serial = a.linked(b.id()).await;
    let queue = queue_of(&b);
    let mut inbox = b.inbox(Destination::Weights);
    for index in 0..6 {
        // The lease is left behind, as by a thread that has got its reply.
        b.mesh().0.reactor.poller().poll();
        a.mesh().send(b.id(), part(index)).unwrap();
        a.mesh().send(b.id(), PieceReply::default()).unwrap();
        assert_eq!(inbox.next().await.body, PieceReply::default().into());
        assert!(next(b.mesh(), &queue, Expected::Nothing).0 == part(index));
    }
    // A thread that is suspended while it polls never gives its lease back.
    let _suspended = b.mesh().0.reactor.poller();
    a.mesh().send(b.id(), part(5)).unwrap();
    assert!(next(b.mesh(), &queue, Expected::Nothing).0 == part(5));
    assert_eq!(a.linked(b.id()).await, serial);
}

#[actix::test]
async fn a_peer_that_vanishes_is_lost_while_a_thread_polls_for_it() {
    let [a, b] = Node::pair().await;
    let id = b.id();
    let queue = queue_of(&a);
    let mesh = a.mesh().clone();
    let rank = spawn_blocking(move || {
        loop {
            if let Err(error) = mesh.send(id, part(3)) {
                return error;
            }
            let deadline = Instant::now() + Duration::from_millis(30);
            let waited = mesh.receive(&queue, Expected::Reply, Some(deadline), || ());
            assert!(matches!(waited, Err(RecvTimeoutError::Timeout)));
        }
    });
    drop(b);
    a.unlinked(id).await;
    assert_eq!(patiently(rank).await.unwrap(), SendError::NoLink(id));
}

#[actix::test]
async fn a_backlog_closes_the_link_and_never_blocks_the_sender() {
    let [a, b] = Node::pair().await;
    let serial = a.linked(b.id()).await;
    // No actor takes the parts, so the stream is held back once the early messages are full.
    for _ in 0..300 {
        a.mesh().send(b.id(), part(0)).unwrap();
    }
    let large = Gather { payload: vec![0; 32 << 20].into(), ..Gather::default() };
    let error = (0..20).find_map(|_| a.mesh().send(b.id(), large.clone()).err());
    assert_eq!(error, Some(SendError::Backlog(b.id())));
    let mut links = a.mesh().links();
    patiently(links.wait_for(|links| links.get(&b.id()) != Some(&serial))).await.unwrap();
}
