//! Runs QUIC on whichever thread needs it, so that no thread has to wake another for a message.
//!
//! quinn's drivers and the readers and writers of a link's streams are tasks of a [`Reactor`]. One
//! thread at a time runs them:
//!
//! - A thread that sends a message runs them until its packets are on the socket.
//! - A thread that expects a message reads the socket and runs them in a loop, through a [`Poller`].
//! - The mesh's thread runs them at all other times, and sleeps until a packet or a timer is due.
//!
//! A poller takes a *lease* on the socket, which outlasts it by a few milliseconds. The mesh's thread
//! does not listen to a leased socket, or every packet would wake it. It looks at the socket
//! periodically instead, and takes it back once nobody has polled for a period.
//!
//! - `tasks`: the queue of tasks that can go on, and the right to run them.
//! - `timers`: the deadlines of those tasks.
//! - `socket`: the UDP socket, which is read only when a thread says so.
//! - `lease`: whether threads are polling.
//! - `background`: what the mesh's thread does.

mod background;
mod lease;
mod socket;
mod tasks;
#[cfg(test)]
mod tests;
mod timers;

use std::{
    fmt, io,
    net::UdpSocket,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use futures::{
    FutureExt,
    future::{BoxFuture, RemoteHandle},
};
use quinn::{AsyncTimer, AsyncUdpSocket, Runtime};
use tokio::sync::Notify;

use background::Background;
use lease::Lease;
pub(super) use socket::MAX_PACKET_BYTES;
use socket::{Readiness, Socket};
use tasks::{Claim, Tasks};
use timers::{Timer, Timers};

/// A sender takes one more turn for each this many bytes of its message. That is enough to send it
/// in the smallest packets, and bounds what the sender does for other threads' transfers.
const BYTES_PER_TURN: usize = 64 << 10;

/// The tasks, timers and socket of one QUIC endpoint. Clones share them.
#[derive(Clone)]
pub(crate) struct Reactor(Arc<Shared>);

struct Shared {
    tasks: Arc<Tasks>,
    timers: Arc<Timers>,
    readiness: Arc<Readiness>,
    lease: Lease,
    /// Wakes the mesh's thread.
    attention: Arc<Notify>,
}

impl Reactor {
    /// Creates a reactor with no socket. It gets one from the endpoint whose runtime it is.
    pub fn new() -> Self {
        let attention = Arc::new(Notify::new());
        Self(Arc::new(Shared {
            tasks: Arc::new(Tasks::new(Arc::clone(&attention))),
            timers: Arc::new(Timers::new(Arc::clone(&attention))),
            readiness: Arc::new(Readiness::new(Arc::clone(&attention))),
            lease: Lease::new(Arc::clone(&attention)),
            attention,
        }))
    }

    /// Starts a task, which ends when its handle is dropped. The task may run on any thread, so it
    /// must not block or use tokio's timers.
    pub(super) fn spawn_task<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> RemoteHandle<T> {
        let (task, handle) = future.remote_handle();
        self.0.tasks.spawn(task);
        handle
    }

    /// A timer that a task can wait for.
    pub(super) fn sleep_until(&self, deadline: Instant) -> Timer {
        Timer::new(Arc::clone(&self.0.timers), deadline)
    }

    /// Calls `enqueue`, which hands a task `bytes` to send, and sends them from this thread. A thread
    /// that is running the tasks already sends them instead. What flow control or congestion control
    /// holds back is sent by whoever runs the tasks later.
    pub(super) fn send_with<T>(&self, bytes: usize, enqueue: impl FnOnce() -> T) -> T {
        // The claim comes first, so that waking the task does not wake the mesh's thread.
        let claim = self.0.tasks.try_claim();
        let result = enqueue();
        if let Some(claim) = claim {
            for _ in 0..=bytes / BYTES_PER_TURN {
                if !claim.run_turn() {
                    break;
                }
                // The peer may be sending as much, and the socket's buffer may be small.
                self.wake_for_io();
            }
        }
        result
    }

    /// Leases the socket to the calling thread.
    pub fn poller(&self) -> Poller<'_> {
        self.0.lease.acquire();
        Poller { reactor: self, claim: None, will_return: true }
    }

    /// Has the next turn try the socket and see to the timers that are due.
    fn wake_for_io(&self) {
        self.0.readiness.wake_all();
        self.0.timers.fire(Instant::now());
    }
}

/// A thread's lease on the socket. Dropping it leaves the socket leased for a while, since a thread
/// that has got its message usually computes a little and then polls for the next.
pub(crate) struct Poller<'a> {
    reactor: &'a Reactor,
    /// This is kept while tasks are left over, which would otherwise wake the mesh's thread.
    claim: Option<Claim<'a>>,
    will_return: bool,
}

/// How a poll has left the tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Polled {
    /// Every task waits.
    Idle,
    /// Some tasks can go on, so the caller should poll again at once.
    Busy,
    /// Another thread is running them, and may need this core to finish.
    Contended,
}

impl Poller<'_> {
    /// Reads the socket, and runs the tasks for one turn. They deliver the messages that have come.
    pub fn poll(&mut self) -> Polled {
        let Some(claim) = self.claim.take().or_else(|| self.reactor.0.tasks.try_claim()) else {
            return Polled::Contended;
        };
        self.reactor.wake_for_io();
        if claim.run_turn() {
            self.claim = Some(claim);
            Polled::Busy
        } else {
            Polled::Idle
        }
    }

    /// Gives the socket back at once, unless another thread is polling. Call it before sleeping.
    pub fn release(mut self) {
        self.will_return = false;
    }
}

impl Drop for Poller<'_> {
    fn drop(&mut self) {
        self.reactor.0.lease.leave(self.will_return);
    }
}

impl Runtime for Reactor {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(self.sleep_until(deadline))
    }

    fn spawn(&self, future: BoxFuture<'static, ()>) {
        self.0.tasks.spawn(future);
    }

    /// Makes the calling thread the one that runs the tasks when no other does.
    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        let copy = socket.try_clone()?;
        let socket = Socket::new(socket, Arc::clone(&self.0.readiness))?;
        tokio::spawn(Background::new(self.clone(), copy).run());
        Ok(Arc::new(socket))
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").finish_non_exhaustive()
    }
}

/// Locks a mutex whose value is whole even after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
