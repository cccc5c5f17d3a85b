//! A real node, and a peer whose side of the connection the test writes.

mod polling;

use bytes::Bytes;
use covey_proto::{
    PROTOCOL_VERSION,
    peer::{Cancel, ExpertCall, ExpertReply, Frame, Gather, PeerList, Ping, Step},
};
use prost::Message;

use super::{
    handshake::{Credentials, HandshakeError, Session},
    peer_exchange::MAX_PEER_LIST_BYTES,
    *,
};
use crate::{
    Identity, Secret,
    testing::{Node, patiently},
};

async fn dial(node: &Node, secret: &Secret, version: Version) -> Result<Session, HandshakeError> {
    let identity = Identity::generate();
    let socket = endpoint::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listen = socket.local_addr().unwrap();
    let endpoint = endpoint::open(socket, &identity, Reactor::new()).unwrap();
    let credentials =
        Credentials { version, ..Credentials::new(identity.id(), secret.clone(), "late".into()) };
    handshake::dial(&endpoint, listen, &node.address().to_string(), &credentials).await
}

#[actix::test]
async fn a_version_mismatch_names_both_sides_on_both_sides() {
    let secret = Secret::generate();
    let node = Node::start(&secret, &[]).await;
    let newer = Version { protocol: PROTOCOL_VERSION + 1, software: "9.9.9".into() };
    let there = dial(&node, &secret, newer.clone()).await.err().unwrap().to_string();
    let mut refused = node.network.refused();
    let refused = patiently(refused.wait_for(|all| !all.is_empty())).await.unwrap();
    for told in [there, refused.values().next().unwrap().to_string()] {
        let names = |version: &Version| told.contains(&version.to_string());
        assert!(names(&newer) && names(&Version::current()), "{told}");
    }
    assert!(node.mesh().links().borrow().is_empty());
    let here = refused.values().next().unwrap();
    assert!(matches!(here, Refusal::Version { name, prevails: false, .. } if name == "late"));
}

#[actix::test]
async fn a_bad_frame_closes_only_its_own_link_with_the_reason() {
    let secret = Secret::generate();
    let node = Node::start(&secret, &[]).await;
    let good = Node::start(&secret, &[node.address()]).await;
    let serial = node.linked(good.id()).await;
    let mut inbox = node.inbox(Destination::Coordinator);
    let cases: [(&[u8], &str); 4] = [
        (&[0xff, 0xff, 0xff, 0xff], "4294967295 bytes is over the limit"),
        (&[0, 0, 0, 3, 0xff, 0xff, 0xff], "malformed"),
        (&[0, 0, 0, 0], "no message that this version knows"),
        (&[0, 0, 0, 9, 1], "a stream ended"),
    ];
    for (bytes, reason) in cases {
        let mut session = dial(&node, &secret, Version::current()).await.unwrap();
        wire::write(&mut session.sender, &PeerList::default(), MAX_PEER_LIST_BYTES).await.unwrap();
        let mut stream = patiently(session.connection.open_uni()).await.unwrap();
        let valid = Frame { body: Some(Cancel { request: 5 }.into()) };
        wire::write(&mut stream, &valid, 100).await.unwrap();
        assert_eq!(Some(inbox.next().await.body), valid.body);

        stream.write_all(bytes).await.unwrap();
        stream.finish().unwrap();
        let told = patiently(session.connection.closed()).await.to_string();
        assert!(told.contains(reason), "{told}");
    }
    assert_eq!(node.linked(good.id()).await, serial);
}

#[test]
fn a_payload_is_framed_without_a_copy_and_decodes_to_the_same_message() {
    // The sizes lie about each length at which a varint grows.
    for bytes in (1..140).chain(16_370..16_390) {
        let payload = Bytes::from(vec![9; bytes]);
        let bodies: [Body; 5] = [
            Ping { id: 3, padding: payload.clone(), is_polled: true }.into(),
            Step { id: 3, activations: payload.clone(), ..Step::default() }.into(),
            Gather { index: 3, payload: payload.clone(), ..Gather::default() }.into(),
            ExpertCall { id: 3, rows: payload.clone(), ..ExpertCall::default() }.into(),
            ExpertReply { id: 3, results: payload.clone(), ..ExpertReply::default() }.into(),
        ];
        for body in bodies {
            let pieces = wire::encode(body.clone(), usize::MAX).unwrap();
            assert_eq!(pieces[1].as_ptr_range(), payload.as_ptr_range());
            let whole = pieces.concat();
            let (prefix, frame) = whole.split_first_chunk().unwrap();
            assert_eq!(u32::from_be_bytes(*prefix) as usize, frame.len());
            assert_eq!(wire::encode(body.clone(), frame.len() - 1), Err(frame.len()));
            assert_eq!(Frame::decode(frame).unwrap().body, Some(body));
        }
    }
}
