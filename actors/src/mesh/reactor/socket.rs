//! The UDP socket as quinn sees it. No event loop watches it: it is tried when a thread says that
//! it may be ready.

use std::{
    io::{self, ErrorKind, IoSliceMut},
    net::{SocketAddr, UdpSocket},
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
};

use futures::task::AtomicWaker;
use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit, UdpSocketState},
};
use tokio::sync::Notify;

use super::lock;

/// The largest packet, which fills a jumbo frame of 9,000 bytes behind the headers of IPv6 and UDP.
pub(in crate::mesh) const MAX_PACKET_BYTES: u16 = 9000 - 48;

/// The system takes or gives at most this much in one piece, however many packets that holds.
const MAX_BATCH_BYTES: usize = 65_507;

/// One call receives at most this many batches. Even a call that finds nothing prepares each.
const BATCHES_PER_RECEIVE: usize = 8;

/// What is known of the socket's state, and the tasks that wait for it to change.
#[derive(Debug)]
pub(super) struct Readiness {
    may_have_packets: AtomicBool,
    reader: AtomicWaker,
    /// The tasks that wait for room in the send buffer. This is `None` unless that was found full.
    blocked_writers: Mutex<Option<Vec<Waker>>>,
    /// This is notified when the send buffer is found full.
    attention: Arc<Notify>,
}

impl Readiness {
    pub fn new(attention: Arc<Notify>) -> Self {
        Self {
            may_have_packets: AtomicBool::new(true),
            reader: AtomicWaker::new(),
            blocked_writers: Mutex::default(),
            attention,
        }
    }

    /// Has every task that waits for the socket try it again.
    pub fn wake_all(&self) {
        self.may_have_packets.store(true, Ordering::Release);
        self.reader.wake();
        let writers = lock(&self.blocked_writers).take();
        for writer in writers.into_iter().flatten() {
            writer.wake();
        }
    }

    pub fn is_send_buffer_full(&self) -> bool {
        lock(&self.blocked_writers).is_some()
    }
}

#[derive(Debug)]
pub(super) struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    readiness: Arc<Readiness>,
}

impl Socket {
    pub fn new(socket: UdpSocket, readiness: Arc<Readiness>) -> io::Result<Self> {
        Ok(Self { state: UdpSocketState::new((&socket).into())?, socket, readiness })
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable(Arc::clone(&self.readiness)))
    }

    /// Sends packets in as few batches as the system takes. quinn counts only their number, so its
    /// batch of jumbo packets can be too large. If a later batch finds the buffer full, quinn repeats
    /// the earlier ones, and the peer drops those as duplicates.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let packet_bytes = transmit.segment_size.unwrap_or(MAX_BATCH_BYTES);
        for contents in transmit.contents.chunks(MAX_BATCH_BYTES / packet_bytes * packet_bytes) {
            let segment_size = transmit.segment_size.filter(|&bytes| bytes < contents.len());
            let batch = Transmit { contents, segment_size, ..*transmit };
            // The only error is a full buffer. Any other failure counts as a lost packet.
            self.state.send((&self.socket).into(), &batch).inspect_err(|_| {
                lock(&self.readiness.blocked_writers).get_or_insert_default();
                self.readiness.attention.notify_one();
            })?;
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.readiness.reader.register(cx.waker());
        if !self.readiness.may_have_packets.swap(false, Ordering::AcqRel) {
            return Poll::Pending;
        }
        let wanted = buffers.len().min(BATCHES_PER_RECEIVE);
        match self.state.recv((&self.socket).into(), &mut buffers[..wanted], meta) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            // The socket is empty, and a second call to learn so would only delay these packets.
            Ok(batches) if batches < wanted => Poll::Ready(Ok(batches)),
            received => {
                self.readiness.may_have_packets.store(true, Ordering::Release);
                Poll::Ready(received)
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    /// quinn makes each receive buffer this many of the largest packets long.
    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments().min(MAX_BATCH_BYTES.div_ceil(MAX_PACKET_BYTES.into()))
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

/// Tells one connection when to try sending again.
#[derive(Debug)]
struct Writable(Arc<Readiness>);

impl UdpPoller for Writable {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut writers = lock(&self.0.blocked_writers);
        let Some(writers) = writers.as_mut() else { return Poll::Ready(Ok(())) };
        if !writers.iter().any(|writer| writer.will_wake(cx.waker())) {
            writers.push(cx.waker().clone());
        }
        Poll::Pending
    }
}
