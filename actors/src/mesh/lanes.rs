//! The bounded queues in front of a connection's streams.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use bytes::Bytes;
use covey_proto::{Body, NodeId, StreamKind, peer::Frame};
use quinn::{Connection, SendStream};
use tokio::sync::mpsc;

use super::{
    SendError,
    wire::{self, Broken, Goodbye},
};

/// Each side opens one stream a lane in this order, so a stream's index names its lane. An earlier
/// lane is sent before a later one.
pub(super) const LANES: [StreamKind; 3] = [StreamKind::Control, StreamKind::Step, StreamKind::Bulk];

/// A queue holds this many of its lane's largest frames.
const QUEUE_FRAMES: usize = 2;

/// What a frame costs in a queue beside its bytes, so that tiny frames are bounded too.
const FRAME_OVERHEAD_BYTES: usize = 64;

/// The largest message that a lane carries.
pub(super) fn limit_bytes(lane: StreamKind) -> usize {
    match lane {
        StreamKind::Control => 16 << 20,
        StreamKind::Step | StreamKind::Bulk => 128 << 20,
    }
}

/// The senders' end of a connection's queues.
pub(super) struct Outbox {
    peer: NodeId,
    connection: Connection,
    queues: Vec<Queue>,
}

struct Queue {
    lane: StreamKind,
    frames: mpsc::UnboundedSender<Bytes>,
    held_bytes: Arc<AtomicUsize>,
}

/// The writer's end of one queue.
pub(super) struct Drain {
    frames: mpsc::UnboundedReceiver<Bytes>,
    held_bytes: Arc<AtomicUsize>,
}

impl Outbox {
    /// Empty queues, and their drains in the order of [`LANES`].
    pub fn new(peer: NodeId, connection: Connection) -> (Self, Vec<Drain>) {
        let ends = LANES.into_iter().map(|lane| {
            let (sender, receiver) = mpsc::unbounded_channel();
            let held_bytes = Arc::new(AtomicUsize::new(0));
            let drain = Drain { frames: receiver, held_bytes: Arc::clone(&held_bytes) };
            (Queue { lane, frames: sender, held_bytes }, drain)
        });
        let (queues, drains) = ends.unzip();
        (Self { peer, connection, queues }, drains)
    }

    /// Queues a message. A full queue closes the link, because a lane must never have a gap.
    pub fn push(&self, body: Body) -> Result<(), SendError> {
        let lane = body.stream_kind();
        let limit_bytes = limit_bytes(lane);
        let queue = self.queues.iter().find(|queue| queue.lane == lane);
        let queue = queue.ok_or(SendError::NoLink(self.peer))?;
        let frame = wire::encode(&Frame { body: Some(body) }, limit_bytes)
            .map_err(|bytes| SendError::TooLarge { lane, bytes, limit_bytes })?;
        // The count is not taken back on failure, since the link is over by then.
        if queue.held_bytes.fetch_add(cost(&frame), Ordering::Relaxed) > QUEUE_FRAMES * limit_bytes
        {
            let error = SendError::Backlog(self.peer);
            if self.connection.close_reason().is_none() {
                tracing::warn!("{error}, so its link is being closed");
                Goodbye::Fault.say(&self.connection, &error.to_string());
            }
            return Err(error);
        }
        queue.frames.send(frame).map_err(|_| SendError::NoLink(self.peer))
    }
}

impl Drain {
    /// Writes frames as they come, for as long as the link lasts.
    pub async fn pour(mut self, mut stream: SendStream) -> Broken {
        while let Some(frame) = self.frames.recv().await {
            let cost = cost(&frame);
            if let Err(broken) = wire::write_frame(&mut stream, frame).await {
                return broken;
            }
            self.held_bytes.fetch_sub(cost, Ordering::Relaxed);
        }
        Broken::Cut
    }
}

fn cost(frame: &Bytes) -> usize {
    frame.len() + FRAME_OVERHEAD_BYTES
}
