//! Whether threads are polling the socket, in which case the mesh's thread does not listen to it.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use super::lock;

pub(super) struct Lease {
    state: Mutex<State>,
    /// This is notified when a poller takes the lease or gives it back.
    attention: Arc<Notify>,
}

#[derive(Default)]
struct State {
    is_held: bool,
    /// The number of threads that are polling now.
    pollers: usize,
    /// Whether a thread has polled since the last check.
    is_renewed: bool,
}

impl Lease {
    pub fn new(attention: Arc<Notify>) -> Self {
        Self { state: Mutex::default(), attention }
    }

    pub fn is_held(&self) -> bool {
        lock(&self.state).is_held
    }

    /// Counts a thread that starts to poll.
    pub fn acquire(&self) {
        let mut state = lock(&self.state);
        state.pollers += 1;
        let was_held = mem::replace(&mut state.is_held, true);
        drop(state);
        if !was_held {
            self.attention.notify_one();
        }
    }

    /// Counts a thread that stops polling. The lease ends with its last poller, unless that will
    /// return.
    pub fn leave(&self, will_return: bool) {
        let mut state = lock(&self.state);
        state.pollers -= 1;
        state.is_renewed = true;
        if state.pollers == 0 && !will_return {
            state.is_held = false;
            drop(state);
            self.attention.notify_one();
        }
    }

    /// Ends the lease if no thread has polled since the last call.
    pub fn expire_if_unused(&self) {
        let mut state = lock(&self.state);
        let was_renewed = mem::take(&mut state.is_renewed);
        state.is_held &= was_renewed || state.pollers > 0;
    }
}
