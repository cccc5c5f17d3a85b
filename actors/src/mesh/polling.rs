//! How a thread waits for a message: it polls the links itself for a bounded time, and then sleeps.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use super::{Mesh, reactor::Polled};

/// A thread polls for this long for a reply. A slower one comes from a node so busy or so far away
/// that the time to wake up does not count.
const REPLY_LIMIT: Duration = Duration::from_millis(20);

/// A thread that awaits a reply keeps its core for this long, because a busy process that is offered
/// it keeps it for milliseconds. After that the thread offers it between polls, since the reply may
/// depend on another thread of this core.
const SPIN_LIMIT: Duration = Duration::from_micros(400);

/// After a message, a thread looks for more work for this long, since its core would be slow to wake.
const LINGER: Duration = Duration::from_millis(2);

/// What a waiting thread expects, which decides how it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// The thread is idle, and sleeps at once.
    Nothing,
    /// More work may soon come from this node. The thread stays awake, and leaves the links alone.
    LocalWork,
    /// More work may soon come from a peer. The thread polls briefly, and yields to any other.
    RemoteWork,
    /// A peer owes a reply, without which the work cannot go on.
    Reply,
}

impl Expected {
    /// Whether it comes over a link, which the thread then polls.
    pub const fn is_from_peer(self) -> bool {
        matches!(self, Self::RemoteWork | Self::Reply)
    }

    /// How long a thread stays awake for it.
    pub const fn limit(self) -> Duration {
        match self {
            Self::Nothing => Duration::ZERO,
            Self::LocalWork | Self::RemoteWork => LINGER,
            Self::Reply => REPLY_LIMIT,
        }
    }
}

impl Mesh {
    /// Stays awake until `check` gives a value, or returns `None` at the limit of what is expected.
    ///
    /// If a peer's message is expected, this thread receives and delivers all of the node's messages
    /// meanwhile, so its caller must hold no lock that a registered handler takes. `use_idle_time` is
    /// called between polls, and should return within microseconds.
    pub fn poll_until<T>(
        &self,
        expected: Expected,
        mut check: impl FnMut() -> Option<T>,
        mut use_idle_time: impl FnMut(),
    ) -> Option<T> {
        if let Some(value) = check() {
            return Some(value);
        }
        let mut poller = expected.is_from_peer().then(|| self.0.reactor.poller());
        let start = Instant::now();
        loop {
            let polled = poller.as_mut().map_or(Polled::Idle, |poller| poller.poll());
            if let Some(value) = check() {
                return Some(value);
            }
            let waited = start.elapsed();
            if waited >= expected.limit() {
                poller?.release();
                return None;
            }
            match polled {
                Polled::Busy => {}
                Polled::Contended => thread::yield_now(),
                Polled::Idle => {
                    use_idle_time();
                    if expected != Expected::Reply || waited > SPIN_LIMIT {
                        thread::yield_now();
                    }
                }
            }
        }
    }

    /// Takes the next item of a queue that a registered handler fills. It waits as
    /// [`poll_until`](Self::poll_until) does, and then sleeps until `deadline`, if there is one.
    ///
    /// # Errors
    ///
    /// Fails if the queue is empty after the deadline, or has no sender left.
    pub fn receive<T>(
        &self,
        queue: &Receiver<T>,
        expected: Expected,
        deadline: Option<Instant>,
        use_idle_time: impl FnMut(),
    ) -> Result<T, RecvTimeoutError> {
        let mut looks = 0;
        let check = || {
            looks += 1;
            // The first look comes before any poll, and a message in the socket has arrived too.
            let is_late = || looks > 1 && deadline.is_some_and(|time| time <= Instant::now());
            match queue.try_recv() {
                Ok(item) => Some(Ok(item)),
                Err(TryRecvError::Empty) => is_late().then_some(Err(RecvTimeoutError::Timeout)),
                Err(TryRecvError::Disconnected) => Some(Err(RecvTimeoutError::Disconnected)),
            }
        };
        if let Some(outcome) = self.poll_until(expected, check, use_idle_time) {
            return outcome;
        }
        let Some(deadline) = deadline else { return Ok(queue.recv()?) };
        queue.recv_timeout(deadline.saturating_duration_since(Instant::now())).or_else(|error| {
            // The whole process may have been suspended, with the message in the socket.
            self.poll_until(Expected::RemoteWork, || queue.try_recv().ok(), || ()).ok_or(error)
        })
    }

    /// Polls the links from a task of the mesh's thread, as a thread does that awaits a reply, until
    /// it has `waited` for `limit`. The thread's other tasks run between polls.
    pub(crate) async fn poll_in_task(&self, limit: Duration, waited: impl Fn() -> Duration) {
        let mut poller = self.0.reactor.poller();
        while waited() < limit {
            let polled = poller.poll();
            tokio::task::yield_now().await;
            if polled == Polled::Contended || waited() > SPIN_LIMIT {
                thread::yield_now();
            }
        }
        poller.release();
    }
}
