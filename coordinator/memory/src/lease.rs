//! The shared budget, and the leases that hold parts of it.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use covey_actors::{Budget, Loan};
use tokio::{sync::Notify, time::timeout};

use crate::{
    error::MemoryError,
    ledger::{Claim, Decision, Ledger, Priority},
};

/// How long a lease waits for others to give memory back.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// An allocator keeps freed memory, so it is trimmed each time leases have given back this much.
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
    last_lease_id: u64,
}

/// Bytes of a [`RequestMemory`], which go back when the last clone is dropped.
#[derive(Clone)]
pub struct Lease(Arc<LeaseInner>);

struct LeaseInner {
    pool: Arc<Pool>,
    id: u64,
    /// The lease's size changes only under the pool's lock.
    bytes: AtomicUsize,
}

impl RequestMemory {
    /// Makes a budget of `own_bytes` that may also borrow from `models`, the budget of the node's
    /// stages. `trim` returns the allocator's free memory to the system.
    pub fn new(own_bytes: usize, models: &Budget, trim: fn()) -> Self {
        let state = State {
            ledger: Ledger::new(own_bytes / 4),
            loan: models.loan(),
            untrimmed_bytes: 0,
            last_lease_id: 0,
        };
        Self(Arc::new(Pool { own_bytes, trim, state: Mutex::new(state), freed: Notify::new() }))
    }

    /// Makes an empty lease.
    pub fn lease(&self) -> Lease {
        let mut state = self.0.state();
        state.last_lease_id += 1;
        let lease = LeaseInner { pool: self.0.clone(), id: state.last_lease_id, bytes: 0.into() };
        Lease(Arc::new(lease))
    }

    /// The bytes that all leases hold together.
    pub fn used_bytes(&self) -> usize {
        self.0.state().ledger.used_bytes()
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    /// The bytes that the lease holds.
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// Grows the lease to at least `bytes`, if that is possible without waiting.
    pub fn try_grow_to(&self, bytes: usize, priority: Priority) -> Result<(), MemoryError> {
        into_result(self.0.claim(&mut self.0.pool.state(), bytes, priority), bytes)
    }

    /// Grows the lease to at least `bytes`, and waits for other leases to shrink if that can help.
    pub async fn grow_to(&self, bytes: usize, priority: Priority) -> Result<(), MemoryError> {
        let lease = &*self.0;
        let _wait = WaitGuard(lease);
        let wait = async {
            loop {
                let freed = lease.pool.freed.notified();
                match lease.claim_or_wait(bytes, priority) {
                    Decision::Wait => freed.await,
                    decision => return decision,
                }
            }
        };
        into_result(timeout(WAIT_TIMEOUT, wait).await.unwrap_or(Decision::Busy), bytes)
    }

    /// Gives back whatever the lease holds beyond `bytes`. That memory must have been freed.
    pub fn shrink_to(&self, bytes: usize) {
        self.0.shrink_to(bytes);
    }
}

impl LeaseInner {
    fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    fn claim(&self, state: &mut State, wanted_bytes: usize, priority: Priority) -> Decision {
        let held_bytes = self.bytes();
        if wanted_bytes <= held_bytes {
            return Decision::Granted;
        }
        let own_bytes = self.pool.own_bytes;
        let claim = Claim { held_bytes, wanted_bytes, priority };
        let capacity_bytes = own_bytes.saturating_add(state.loan.max_bytes() as usize);
        let decision = state.ledger.decide(claim, capacity_bytes);
        if decision != Decision::Granted {
            return decision;
        }
        let used_bytes = state.ledger.used_bytes() - held_bytes + wanted_bytes;
        if !state.loan.resize(used_bytes.saturating_sub(own_bytes) as u64) {
            return Decision::Busy;
        }
        state.ledger.record(held_bytes, wanted_bytes);
        self.bytes.store(wanted_bytes, Ordering::Relaxed);
        Decision::Granted
    }

    fn claim_or_wait(&self, wanted_bytes: usize, priority: Priority) -> Decision {
        let mut state = self.pool.state();
        state.ledger.end_wait(self.id);
        let decision = self.claim(&mut state, wanted_bytes, priority);
        if decision == Decision::Wait {
            let claim = Claim { held_bytes: self.bytes(), wanted_bytes, priority };
            state.ledger.begin_wait(self.id, claim);
        }
        decision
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

impl Drop for LeaseInner {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// Takes a lease off the waiting list, however its wait ends.
struct WaitGuard<'h>(&'h LeaseInner);

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.pool.state().ledger.end_wait(self.0.id);
    }
}

fn into_result(decision: Decision, wanted_bytes: usize) -> Result<(), MemoryError> {
    match decision {
        Decision::Granted => Ok(()),
        Decision::Wait | Decision::Busy => Err(MemoryError::Busy),
        Decision::TooLarge { max_bytes } => Err(MemoryError::TooLarge { wanted_bytes, max_bytes }),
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
        let grow = |bytes| memory.lease().try_grow_to(bytes, Priority::Low);
        assert_eq!(grow(1), Err(MemoryError::Busy));
        assert_eq!(grow(131), Err(MemoryError::TooLarge { wanted_bytes: 131, max_bytes: 130 }));
        drop((first, second));
        assert_eq!((memory.used_bytes(), models.loan().max_bytes()), (0, 100));
    }
}
