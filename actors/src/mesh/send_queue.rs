//! The bounded queues in front of a connection's streams.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use covey_proto::{Body, NodeId, StreamKind};
use quinn::{Connection, SendStream};
use tokio::sync::mpsc;

use super::{
    SendError,
    reactor::Reactor,
    wire::{self, CloseCode, EncodedFrame, LinkError},
};

/// Each side opens one stream of each kind in this order, so a stream's index gives its kind. An
/// earlier stream has priority over a later one.
pub(super) const STREAMS: [StreamKind; 3] =
    [StreamKind::Control, StreamKind::Step, StreamKind::Bulk];

/// A queue holds this many of its stream's largest frames.
const QUEUE_FRAMES: usize = 2;

/// What a frame costs in a queue beside its bytes, so that tiny frames are bounded too.
const FRAME_OVERHEAD_BYTES: usize = 64;

/// The largest message that a stream carries.
pub(super) fn limit_bytes(kind: StreamKind) -> usize {
    match kind {
        StreamKind::Control => 16 << 20,
        StreamKind::Step | StreamKind::Bulk => 128 << 20,
    }
}

/// The sending end of a connection's queues.
pub(super) struct SendQueues {
    peer: NodeId,
    connection: Connection,
    queues: Vec<Queue>,
}

struct Queue {
    kind: StreamKind,
    frames: mpsc::UnboundedSender<EncodedFrame>,
    held_bytes: Arc<AtomicUsize>,
}

/// The end of one queue that writes to its stream.
pub(super) struct QueueWriter {
    frames: mpsc::UnboundedReceiver<EncodedFrame>,
    held_bytes: Arc<AtomicUsize>,
}

impl SendQueues {
    /// Creates empty queues, and their writers in the order of [`STREAMS`].
    pub fn new(peer: NodeId, connection: Connection) -> (Self, Vec<QueueWriter>) {
        let ends = STREAMS.into_iter().map(|kind| {
            let (sender, receiver) = mpsc::unbounded_channel();
            let held_bytes = Arc::new(AtomicUsize::new(0));
            let writer = QueueWriter { frames: receiver, held_bytes: Arc::clone(&held_bytes) };
            (Queue { kind, frames: sender, held_bytes }, writer)
        });
        let (queues, writers) = ends.unzip();
        (Self { peer, connection, queues }, writers)
    }

    /// Queues a message, and sends what the link takes from this thread. A full queue closes the link,
    /// because a stream must never skip a message.
    pub fn push(&self, body: Body, reactor: &Reactor) -> Result<(), SendError> {
        let kind = body.stream_kind();
        let limit_bytes = limit_bytes(kind);
        let queue = self.queues.iter().find(|queue| queue.kind == kind);
        let queue = queue.ok_or(SendError::NoLink(self.peer))?;
        let frame = wire::encode(body, limit_bytes).map_err(|bytes| SendError::TooLarge {
            stream: kind,
            bytes,
            limit_bytes,
        })?;
        let bytes = cost(&frame);
        // The count is not taken back on failure, since the link is over by then.
        if queue.held_bytes.fetch_add(bytes, Ordering::Relaxed) > QUEUE_FRAMES * limit_bytes {
            let error = SendError::Backlog(self.peer);
            if self.connection.close_reason().is_none() {
                tracing::warn!("{error}, so its link is being closed");
                CloseCode::Fault.close(&self.connection, &error.to_string());
            }
            return Err(error);
        }
        reactor
            .send_with(bytes, || queue.frames.send(frame))
            .map_err(|_| SendError::NoLink(self.peer))
    }
}

impl QueueWriter {
    /// Writes frames as they come, for as long as the link lasts.
    pub async fn run(mut self, mut stream: SendStream) -> LinkError {
        while let Some(frame) = self.frames.recv().await {
            let cost = cost(&frame);
            if let Err(error) = wire::write_frame(&mut stream, frame).await {
                return error;
            }
            self.held_bytes.fetch_sub(cost, Ordering::Relaxed);
        }
        LinkError::StreamEnded
    }
}

fn cost([head, payload]: &EncodedFrame) -> usize {
    head.len() + payload.len() + FRAME_OVERHEAD_BYTES
}
