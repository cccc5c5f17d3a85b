//! A chosen connection's life: its lanes, its exchange of contacts, and the watch for silence.

use std::convert::Infallible;

use actix::{Message, Recipient};
use covey_proto::{
    NodeId,
    peer::{Frame, PeerList},
};
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::watch;

use super::{
    Envelope, Mesh,
    contacts::CONTACTS_LIMIT_BYTES,
    endpoint::KEEP_ALIVE,
    handshake::Session,
    lanes::{self, Drain, LANES},
    routes::hand_over,
    wire::{self, Broken, Goodbye},
};

/// A peer is lost after this many keep-alive periods with no packet: 1.5 to 1.75 s.
const SILENT_PERIODS: u32 = 6;

/// The stream of `Hello` and `PeerList` outranks the lanes, whose priorities are 0 and below.
const CONTACTS_PRIORITY: i32 = 1;

/// A peer has said where it and its own peers listen.
#[derive(Message)]
#[rtype(result = "()")]
pub(super) struct Told {
    pub peer: NodeId,
    pub contacts: PeerList,
}

/// Carries the link's traffic until something ends it, and says what did.
pub(super) async fn serve(
    session: Session,
    drains: Vec<Drain>,
    mesh: Mesh,
    ours: watch::Receiver<PeerList>,
    switchboard: Recipient<Told>,
) -> Broken {
    let Session { peer, connection, sender, receiver, .. } = session;
    let mut jobs = FuturesUnordered::<LocalBoxFuture<Result<Infallible, Broken>>>::new();
    jobs.push(tell(sender, ours).boxed_local());
    jobs.push(listen(receiver, peer, switchboard).boxed_local());
    jobs.push(write_lanes(&connection, drains).boxed_local());
    jobs.push(watch_silence(&connection).boxed_local());
    for _ in LANES {
        jobs.push(read_lane(&connection, peer, &mesh).boxed_local());
    }
    let broken = jobs.next().await.and_then(Result::err).unwrap_or(Broken::Cut);
    if connection.close_reason().is_none() {
        Goodbye::Fault.say(&connection, &broken.to_string());
    }
    broken
}

async fn tell(
    mut stream: SendStream,
    mut ours: watch::Receiver<PeerList>,
) -> Result<Infallible, Broken> {
    stream.set_priority(CONTACTS_PRIORITY).map_err(|_| Broken::Cut)?;
    loop {
        let contacts = ours.borrow_and_update().clone();
        wire::write(&mut stream, &contacts, CONTACTS_LIMIT_BYTES).await?;
        ours.changed().await.map_err(|_| Broken::Cut)?;
    }
}

async fn listen(
    mut stream: RecvStream,
    peer: NodeId,
    switchboard: Recipient<Told>,
) -> Result<Infallible, Broken> {
    loop {
        let contacts = wire::read(&mut stream, CONTACTS_LIMIT_BYTES).await?;
        hand_over(&switchboard, Told { peer, contacts }).await;
    }
}

async fn write_lanes(connection: &Connection, drains: Vec<Drain>) -> Result<Infallible, Broken> {
    let mut writers = FuturesUnordered::new();
    for (drain, rank) in drains.into_iter().zip(0..) {
        let stream = connection.open_uni().await?;
        stream.set_priority(-rank).map_err(|_| Broken::Cut)?;
        writers.push(drain.pour(stream));
    }
    Err(writers.next().await.unwrap_or(Broken::Cut))
}

/// Takes the next stream that the peer opens, whichever lane it is.
async fn read_lane(
    connection: &Connection,
    from: NodeId,
    mesh: &Mesh,
) -> Result<Infallible, Broken> {
    let mut stream = connection.accept_uni().await?;
    let lane = *LANES.get(stream.id().index() as usize).ok_or(Broken::Cut)?;
    loop {
        let frame: Frame = wire::read(&mut stream, lanes::limit_bytes(lane)).await?;
        if let Some(it) = mesh.divert(Envelope { from, body: frame.body.ok_or(Broken::Unknown)? }) {
            mesh.0.routes.deliver(it).await;
        }
    }
}

/// Counts silent periods instead of reading a clock, so that a pause of this node's own, during
/// which it could not have heard anything, counts as only one.
async fn watch_silence(connection: &Connection) -> Result<Infallible, Broken> {
    let mut heard = 0;
    let mut silent_periods = 0;
    while silent_periods < SILENT_PERIODS {
        tokio::time::sleep(KEEP_ALIVE).await;
        let total = frames_heard(connection);
        silent_periods = if total == heard { silent_periods + 1 } else { 0 };
        heard = total;
    }
    Err(Broken::Silent(KEEP_ALIVE * SILENT_PERIODS))
}

/// Frames are counted after decryption, so only the peer can make this number grow.
pub(super) fn frames_heard(connection: &Connection) -> u64 {
    let frames = connection.stats().frame_rx;
    frames.acks + frames.ping + frames.stream
}
