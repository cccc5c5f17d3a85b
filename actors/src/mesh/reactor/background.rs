//! Runs a reactor's tasks on the mesh's thread when no other thread does.

use std::{
    io::{self, ErrorKind},
    net::UdpSocket,
    pin::pin,
    time::{Duration, Instant},
};

use tokio::{
    io::Interest,
    task::yield_now,
    time::{sleep, sleep_until},
};

use super::Reactor;

/// A leased socket is looked at this often, which bounds how long a packet waits while the thread
/// that polled computes. Each look takes a few microseconds from that thread if it shares its core.
const LEASE_PERIOD: Duration = Duration::from_millis(2);

/// With no timer set, the thread sleeps for this long at a time.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// Dropping this drops the reactor's tasks, which frees the port.
pub(super) struct Background {
    reactor: Reactor,
    /// A second handle on the socket, which is never read or written.
    socket: UdpSocket,
}

enum Wakeup {
    Socket,
    Alarm,
    Attention,
}

impl Background {
    pub fn new(reactor: Reactor, socket: UdpSocket) -> Self {
        Self { reactor, socket }
    }

    /// Returns when the endpoint and its connections have ended.
    pub async fn run(self) {
        while !self.reactor.0.tasks.have_ended() {
            // A socket that cannot be listened to, for want of a file descriptor, is looked at
            // periodically like a leased one.
            if self.reactor.0.lease.is_held() || self.listen().await.is_err() {
                self.wait_one_period().await;
            }
        }
    }

    /// Sleeps for a period, or until the lease is given back, and then takes a turn.
    async fn wait_one_period(&self) {
        let shared = &self.reactor.0;
        let mut period = pin!(sleep(LEASE_PERIOD));
        loop {
            tokio::select! {
                biased;
                () = &mut period => break shared.lease.expire_if_unused(),
                () = shared.attention.notified() => self.run_ready_tasks().await,
            }
            if !shared.lease.is_held() {
                break;
            }
        }
        self.take_turn();
    }

    /// Takes a turn whenever the socket or a timer is ready, until the socket is leased.
    async fn listen(&self) -> io::Result<()> {
        let shared = &self.reactor.0;
        // The system reports the socket's events for as long as this handle lives.
        let events = tokio::net::UdpSocket::from_std(self.socket.try_clone()?)?;
        while !shared.lease.is_held() && !shared.tasks.have_ended() {
            let alarm = shared.timers.set_alarm(Instant::now() + LONGEST_SLEEP);
            let mut interest = Interest::READABLE;
            if shared.readiness.is_send_buffer_full() {
                interest |= Interest::WRITABLE;
            }
            let wakeup = tokio::select! {
                ready = events.ready(interest) => ready.map(|_| Wakeup::Socket),
                () = sleep_until(alarm.into()) => Ok(Wakeup::Alarm),
                () = shared.attention.notified() => Ok(Wakeup::Attention),
            };
            shared.timers.clear_alarm();
            match wakeup? {
                Wakeup::Socket => {
                    // The event is forgotten before the turn, so that one during the turn is not.
                    for interest in [Interest::READABLE, Interest::WRITABLE] {
                        events.try_io(interest, || Err::<(), _>(ErrorKind::WouldBlock.into())).ok();
                    }
                    self.take_turn();
                }
                Wakeup::Alarm => self.take_turn(),
                Wakeup::Attention => self.run_ready_tasks().await,
            }
        }
        Ok(())
    }

    /// Tries the socket, fires the timers and runs the tasks.
    fn take_turn(&self) {
        let claim = self.reactor.0.tasks.try_claim();
        // Without the claim, the thread that has it runs the tasks that this wakes.
        self.reactor.wake_for_io();
        if let Some(claim) = claim {
            claim.run_turn();
        }
    }

    /// Runs the tasks that another thread has woken or left over.
    async fn run_ready_tasks(&self) {
        if self.reactor.0.tasks.try_claim().is_some_and(|claim| claim.run_turn()) {
            // Leftover tasks call for attention at once, and the thread's actors need their turn.
            self.reactor.wake_for_io();
            yield_now().await;
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.reactor.0.tasks.close();
    }
}
