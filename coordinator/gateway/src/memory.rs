//! The memory that connections, requests, grammars and replies share.
//!
//! Requests have a share of their own, and beyond it borrow what no model has reserved. Whoever is
//! about to allocate grows a [`Lease`] first, by an upper estimate.
//!
//! - `ledger`: who gets memory, who waits and who is refused.
//! - `workers`: work on other threads, within a lease.

mod ledger;
pub(crate) mod workers;

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicUsize, Ordering},
};

use covey_actors::{Budget, Loan};
pub(crate) use ledger::Priority;
use ledger::{Claim, Ledger, Verdict};
use tokio::{sync::Notify, time::timeout};

use crate::{
    error::{ApiError, ErrorKind},
    limits::{MAX_SMALL_REQUEST_BYTES, MEMORY_TIMEOUT},
};

/// An allocator keeps what is freed. It is told to let go each time this much has been given back.
const TRIM_BYTES: usize = 4 << 20;

/// A node's memory for requests. Clones share it.
#[derive(Clone)]
pub struct RequestMemory(Arc<Pool>);

struct Pool {
    own_bytes: usize,
    trim: fn(),
    state: Mutex<State>,
    freed: Notify,
}

struct State {
    ledger: Ledger,
    loan: Loan,
    untrimmed_bytes: usize,
    last_holder: u64,
}

/// Bytes of a [`RequestMemory`], which go back when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Lease(Arc<Holder>);

struct Holder {
    pool: Arc<Pool>,
    id: u64,
    /// It changes only under the pool's lock.
    bytes: AtomicUsize,
}

impl RequestMemory {
    /// `own_bytes` are outside `models`, the budget of the node's stages. `trim` returns the
    /// allocator's free memory to the system.
    pub fn new(own_bytes: usize, models: &Budget, trim: fn()) -> Self {
        let state = State {
            ledger: Ledger::new(own_bytes / 4),
            loan: models.loan(),
            untrimmed_bytes: 0,
            last_holder: 0,
        };
        Self(Arc::new(Pool { own_bytes, trim, state: Mutex::new(state), freed: Notify::new() }))
    }

    /// A lease of nothing, to be grown.
    pub(crate) fn lease(&self) -> Lease {
        let mut state = self.0.state();
        state.last_holder += 1;
        let holder = Holder { pool: self.0.clone(), id: state.last_holder, bytes: 0.into() };
        Lease(Arc::new(holder))
    }

    /// What all leases hold.
    pub fn used_bytes(&self) -> usize {
        self.0.state().ledger.used_bytes()
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Priority {
    /// The priority of a request that holds this much.
    pub fn of_size(bytes: usize) -> Self {
        if bytes <= MAX_SMALL_REQUEST_BYTES { Self::High } else { Self::Low }
    }
}

impl Lease {
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// Holds at least `bytes` from now on, if that takes no wait.
    pub fn try_grow_to(&self, bytes: usize, priority: Priority) -> Result<(), ApiError> {
        refusal(self.0.claim(&mut self.0.pool.state(), bytes, priority), bytes)
    }

    /// The same, but it waits for others to finish where that can help.
    pub async fn grow_to(&self, bytes: usize, priority: Priority) -> Result<(), ApiError> {
        let holder = &*self.0;
        let _wait = Wait(holder);
        let wait = async {
            loop {
                let freed = holder.pool.freed.notified();
                match holder.claim_or_wait(bytes, priority) {
                    Verdict::Wait => freed.await,
                    verdict => return verdict,
                }
            }
        };
        refusal(timeout(MEMORY_TIMEOUT, wait).await.unwrap_or(Verdict::Busy), bytes)
    }

    /// Gives back whatever it holds beyond `bytes`. That memory must have been freed.
    pub fn shrink_to(&self, bytes: usize) {
        self.0.shrink_to(bytes);
    }
}

impl Holder {
    fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    fn claim(&self, state: &mut State, wanted_bytes: usize, priority: Priority) -> Verdict {
        let held_bytes = self.bytes();
        if wanted_bytes <= held_bytes {
            return Verdict::Granted;
        }
        let own_bytes = self.pool.own_bytes;
        let claim = Claim { held_bytes, wanted_bytes, priority };
        let capacity_bytes = own_bytes.saturating_add(state.loan.max_bytes() as usize);
        let verdict = state.ledger.judge(claim, capacity_bytes);
        if verdict != Verdict::Granted {
            return verdict;
        }
        let used_bytes = state.ledger.used_bytes() - held_bytes + wanted_bytes;
        if !state.loan.resize(used_bytes.saturating_sub(own_bytes) as u64) {
            return Verdict::Busy;
        }
        state.ledger.record(held_bytes, wanted_bytes);
        self.bytes.store(wanted_bytes, Ordering::Relaxed);
        Verdict::Granted
    }

    fn claim_or_wait(&self, wanted_bytes: usize, priority: Priority) -> Verdict {
        let mut state = self.pool.state();
        state.ledger.end_wait(self.id);
        let verdict = self.claim(&mut state, wanted_bytes, priority);
        if verdict == Verdict::Wait {
            let claim = Claim { held_bytes: self.bytes(), wanted_bytes, priority };
            state.ledger.begin_wait(self.id, claim);
        }
        verdict
    }

    fn shrink_to(&self, bytes: usize) {
        let less_bytes = self.bytes().saturating_sub(bytes);
        if less_bytes == 0 {
            return;
        }
        let mut state = self.pool.state();
        state.untrimmed_bytes += less_bytes;
        if state.untrimmed_bytes >= TRIM_BYTES {
            state.untrimmed_bytes = 0;
            drop(state);
            (self.pool.trim)();
            state = self.pool.state();
        }
        let held_bytes = self.bytes.fetch_min(bytes, Ordering::Relaxed);
        state.ledger.record(held_bytes, held_bytes.min(bytes));
        let borrowed_bytes = state.ledger.used_bytes().saturating_sub(self.pool.own_bytes);
        state.loan.resize(borrowed_bytes as u64);
        self.pool.freed.notify_waiters();
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Takes a holder off the list of those who wait, however its wait ends.
struct Wait<'h>(&'h Holder);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.pool.state().ledger.end_wait(self.0.id);
    }
}

fn refusal(verdict: Verdict, wanted_bytes: usize) -> Result<(), ApiError> {
    match verdict {
        Verdict::Granted => Ok(()),
        Verdict::Wait | Verdict::Busy => {
            let message = "this node's memory is taken by other requests; try again shortly";
            Err(ApiError::new(ErrorKind::Overloaded, message))
        }
        Verdict::TooLarge { most_bytes } => {
            let message = format_args!(
                "the request needs {} MiB of memory or more, and this node has {} MiB for one; \
                 send a smaller one, or raise the node's --memory",
                wanted_bytes.div_ceil(1 << 20),
                most_bytes >> 20
            );
            Err(ApiError::new(ErrorKind::TooLarge, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_lease_borrows_from_the_models_waits_for_others_and_gives_every_byte_back() {
        let models = Budget::new(100);
        let memory = RequestMemory::new(40, &models, || ());
        let [first, second] = [memory.lease(), memory.lease()];
        first.grow_to(100, Priority::Low).await.unwrap();
        assert_eq!(models.loan().max_bytes(), 40);
        let mut growing = Box::pin(second.grow_to(50, Priority::Low));
        assert!((&mut growing).now_or_never().is_none());
        first.shrink_to(80);
        growing.await.unwrap();
        let kind = |bytes| memory.lease().try_grow_to(bytes, Priority::Low).unwrap_err().kind;
        assert_eq!([kind(1), kind(131)], [ErrorKind::Overloaded, ErrorKind::TooLarge]);
        drop((first, second));
        assert_eq!((memory.used_bytes(), models.loan().max_bytes()), (0, 100));
    }
}
