//! The tasks of one link: its message streams, its peer exchange, and the check that the peer is
//! alive. The message streams are tasks of the reactor, and the rest run on the mesh's thread.

use std::convert::Infallible;

use actix::{Message, Recipient};
use covey_proto::{
    NodeId, StreamKind,
    peer::{Frame, PeerList},
};
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::watch;

use super::{
    Envelope, Mesh,
    endpoint::KEEP_ALIVE,
    handshake::Session,
    peer_exchange::MAX_PEER_LIST_BYTES,
    reactor::Reactor,
    router::send_with_backpressure,
    send_queue::{self, QueueWriter, STREAMS},
    wire::{self, CloseCode, FrameReader, LinkError},
};

/// A peer is lost after this many keep-alive periods with no packet: 1.5 to 1.75 s.
const SILENT_PERIODS: u32 = 6;

/// The stream of `Hello` and `PeerList` outranks the message streams, whose priorities are 0 and
/// below.
const PEER_LIST_PRIORITY: i32 = 1;

/// A peer has sent the addresses at which it and its own peers listen.
#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct PeerListReceived {
    pub peer: NodeId,
    pub list: PeerList,
}

/// Carries the link's traffic until something ends it, and returns the cause.
pub(super) async fn serve(
    session: Session,
    writers: Vec<QueueWriter>,
    mesh: Mesh,
    ours: watch::Receiver<PeerList>,
    manager: Recipient<PeerListReceived>,
) -> LinkError {
    let Session { peer, connection, sender, receiver, .. } = session;
    let mut tasks = FuturesUnordered::<LocalBoxFuture<Result<Infallible, LinkError>>>::new();
    tasks.push(send_peer_lists(sender, ours).boxed_local());
    tasks.push(receive_peer_lists(receiver, peer, manager).boxed_local());
    tasks.push(write_streams(&connection, writers, &mesh.0.reactor).boxed_local());
    tasks.push(watch_silence(&connection).boxed_local());
    for _ in STREAMS {
        tasks.push(read_stream(&connection, peer, &mesh).boxed_local());
    }
    let error = tasks.next().await.and_then(Result::err).unwrap_or(LinkError::StreamEnded);
    close(&connection, &error);
    error
}

fn close(connection: &Connection, error: &LinkError) {
    if connection.close_reason().is_none() {
        CloseCode::Fault.close(connection, &error.to_string());
    }
}

async fn send_peer_lists(
    mut stream: SendStream,
    mut ours: watch::Receiver<PeerList>,
) -> Result<Infallible, LinkError> {
    stream.set_priority(PEER_LIST_PRIORITY).map_err(|_| LinkError::StreamEnded)?;
    loop {
        let list = ours.borrow_and_update().clone();
        wire::write(&mut stream, &list, MAX_PEER_LIST_BYTES).await?;
        ours.changed().await.map_err(|_| LinkError::StreamEnded)?;
    }
}

async fn receive_peer_lists(
    mut stream: RecvStream,
    peer: NodeId,
    manager: Recipient<PeerListReceived>,
) -> Result<Infallible, LinkError> {
    loop {
        let list = wire::read(&mut stream, MAX_PEER_LIST_BYTES).await?;
        send_with_backpressure(&manager, PeerListReceived { peer, list }).await;
    }
}

async fn write_streams(
    connection: &Connection,
    writers: Vec<QueueWriter>,
    reactor: &Reactor,
) -> Result<Infallible, LinkError> {
    let mut writes = FuturesUnordered::new();
    for (writer, rank) in writers.into_iter().zip(0..) {
        let stream = connection.open_uni().await?;
        stream.set_priority(-rank).map_err(|_| LinkError::StreamEnded)?;
        writes.push(reactor.spawn_task(writer.run(stream)));
    }
    Err(writes.next().await.unwrap_or(LinkError::StreamEnded))
}

/// Accepts the next stream that the peer opens, and delivers its messages.
async fn read_stream(
    connection: &Connection,
    from: NodeId,
    mesh: &Mesh,
) -> Result<Infallible, LinkError> {
    let mut stream = connection.accept_uni().await?;
    let kind = *STREAMS.get(stream.id().index() as usize).ok_or(LinkError::StreamEnded)?;
    let own = mesh.clone();
    let task = async move { (deliver_frames(&mut stream, kind, from, own).await, stream) };
    // The stream outlives the connection, or the peer would hear that it ended instead of the reason.
    let (Err(error), _stream) = mesh.0.reactor.spawn_task(task).await;
    close(connection, &error);
    Err(error)
}

async fn deliver_frames(
    stream: &mut RecvStream,
    kind: StreamKind,
    from: NodeId,
    mesh: Mesh,
) -> Result<Infallible, LinkError> {
    let sleep_until = |deadline| mesh.0.reactor.sleep_until(deadline);
    let mut reader = FrameReader::new(stream, send_queue::limit_bytes(kind), sleep_until);
    loop {
        let frame: Frame = reader.read().await?;
        let body = frame.body.ok_or(LinkError::UnknownMessage)?;
        if let Some(envelope) = mesh.intercept(Envelope { from, body }) {
            mesh.0.router.deliver(envelope).await;
        }
    }
}

/// Fails when the peer has been silent for too long. It counts periods instead of reading a clock,
/// so that a stall of this node, during which it could not have received anything, counts as only
/// one.
async fn watch_silence(connection: &Connection) -> Result<Infallible, LinkError> {
    let mut received = 0;
    let mut silent_periods = 0;
    while silent_periods < SILENT_PERIODS {
        tokio::time::sleep(KEEP_ALIVE).await;
        let total = frames_received(connection);
        silent_periods = if total == received { silent_periods + 1 } else { 0 };
        received = total;
    }
    Err(LinkError::Silent(KEEP_ALIVE * SILENT_PERIODS))
}

/// The number of frames received. They are counted after decryption, so only the peer can raise it.
pub(super) fn frames_received(connection: &Connection) -> u64 {
    let frames = connection.stats().frame_rx;
    frames.acks + frames.ping + frames.stream
}
