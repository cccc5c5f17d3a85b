//! The memory that a device's models share. Whoever is about to allocate reserves first.
//!
//! Requests may borrow what no model has reserved, except while a model waits for memory. A value
//! that is only worth having is *revocable*: it is dropped as soon as a model has to wait.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use bytesize::ByteSize;
use covey_proto::{Failure, FailureKind};
use tokio::{sync::watch, time::timeout};

/// Assignments for several models arrive in any order, so one that grows waits this long for
/// another to shrink.
const WAIT_LIMIT: Duration = Duration::from_secs(10);

/// A pool of memory: its size, and how much of it is reserved.
#[derive(Clone)]
pub struct Budget {
    total_bytes: u64,
    used_bytes: watch::Sender<u64>,
    /// Each reservation that waits to grow holds a receiver of this channel.
    waiters: watch::Sender<()>,
    /// The values that are dropped for a reservation that cannot grow.
    revocables: Arc<Mutex<Vec<Weak<dyn Revoke>>>>,
    /// The flag that sets the total, for error messages.
    flag: &'static str,
    /// A larger budget that every reservation also draws on, as an integrated GPU's draws on its
    /// node's.
    outer: Option<Box<Budget>>,
}

/// Reserved bytes of a [`Budget`], which are released when this is dropped.
pub(crate) struct Reservation {
    budget: Budget,
    bytes: u64,
    outer: Option<Box<Reservation>>,
}

/// Bytes of a node's [`Budget`] that requests have borrowed. They are released when this is
/// dropped.
pub struct Loan(Reservation);

/// A value with the reservation that pays for it, both of which its [`Budget`] may drop.
pub(crate) struct Revocable<T>(Arc<Mutex<Option<(T, Reservation)>>>);

trait Revoke: Send + Sync {
    fn revoke(&self);
}

impl<T: Send> Revoke for Mutex<Option<T>> {
    fn revoke(&self) {
        *lock(self) = None;
    }
}

impl<T: Send + 'static> Revocable<T> {
    pub fn new(value: T, memory: Reservation) -> Self {
        let budget = memory.budget.clone();
        let slot = Arc::new(Mutex::new(Some((value, memory))));
        for budget in std::iter::successors(Some(&budget), |budget| budget.outer.as_deref()) {
            let mut revocables = lock(&budget.revocables);
            revocables.retain(|revocable| revocable.strong_count() > 0);
            revocables.push(Arc::downgrade(&slot) as Weak<dyn Revoke>);
            // A reservation that is already waiting must look again.
            budget.used_bytes.send_modify(|_| {});
        }
        Self(slot)
    }

    /// Reads the value, unless it has been revoked.
    pub fn read<R>(&self, read: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        read(&lock(&self.0).as_ref()?.0)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Budget {
    /// Creates a budget of which nothing is reserved.
    pub fn new(total_bytes: u64) -> Self {
        Self {
            total_bytes,
            used_bytes: watch::Sender::default(),
            waiters: watch::Sender::default(),
            revocables: Arc::default(),
            flag: "--memory",
            outer: None,
        }
    }

    /// Creates an empty loan, to be resized.
    pub fn loan(&self) -> Loan {
        Loan(self.empty())
    }

    /// Creates the budget of a device with a limit of its own, which `flag` raises. If the device
    /// shares a `pool` with others, whatever it reserves is reserved there too.
    pub(crate) fn of_device(total_bytes: u64, flag: &'static str, pool: Option<&Self>) -> Self {
        Self { flag, outer: pool.cloned().map(Box::new), ..Self::new(total_bytes) }
    }

    /// Creates an empty reservation, to be grown.
    pub(crate) fn empty(&self) -> Reservation {
        let outer = self.outer.as_ref().map(|outer| Box::new(outer.empty()));
        Reservation { budget: self.clone(), bytes: 0, outer }
    }

    /// Reserves what is free now, up to `max_bytes`.
    pub(crate) fn reserve_up_to(&self, max_bytes: u64) -> Reservation {
        let mut reservation = self.empty();
        self.used_bytes.send_modify(|used| {
            reservation.bytes = max_bytes.min(self.total_bytes - *used);
            *used += reservation.bytes;
        });
        reservation.outer =
            self.outer.as_ref().map(|outer| Box::new(outer.reserve_up_to(reservation.bytes)));
        reservation.shrink_to(reservation.outer.as_ref().map_or(u64::MAX, |outer| outer.bytes));
        reservation
    }

    /// Fails at once if `bytes` would not fit even with nothing else reserved.
    pub(crate) fn check(&self, bytes: u64) -> Result<(), Failure> {
        if bytes > self.total_bytes {
            return Err(self.shortfall(bytes, self.total_bytes));
        }
        self.outer.as_ref().map_or(Ok(()), |outer| outer.check(bytes))
    }

    pub(crate) fn shortfall(&self, needed_bytes: u64, free_bytes: u64) -> Failure {
        let message = format!(
            "the model needs at least {} of memory on a node that has {} to give; raise that \
             node's {}, unload another model or lower --context",
            ByteSize(needed_bytes),
            ByteSize(free_bytes),
            self.flag,
        );
        Failure::new(FailureKind::Unavailable, message)
    }
}

impl Loan {
    /// The size to which the loan could grow now.
    pub fn max_bytes(&self) -> u64 {
        let Budget { total_bytes, used_bytes, .. } = &self.0.budget;
        self.0.bytes + (total_bytes - *used_bytes.borrow())
    }

    /// Resizes the loan to exactly `bytes`, or returns false and leaves it as it was.
    pub fn resize(&mut self, bytes: u64) -> bool {
        let held_bytes = self.0.bytes;
        if bytes > held_bytes && self.0.budget.waiters.receiver_count() == 0 {
            self.0.merge(self.0.budget.reserve_up_to(bytes - held_bytes));
        }
        let is_enough = self.0.bytes >= bytes;
        self.0.shrink_to(if is_enough { bytes } else { held_bytes });
        is_enough
    }
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Grows the reservation to at least `bytes`, waiting for others to shrink. After a failure it
    /// is as it was.
    pub async fn grow_to(&mut self, bytes: u64) -> Result<(), Failure> {
        self.budget.check(bytes)?;
        let held_bytes = self.bytes;
        self.grow_own_to(bytes).await?;
        let Some(outer) = &mut self.outer else { return Ok(()) };
        let grown = Box::pin(outer.grow_to(bytes)).await;
        grown.inspect_err(|_| self.shrink_to(held_bytes))
    }

    async fn grow_own_to(&mut self, bytes: u64) -> Result<(), Failure> {
        let Budget { total_bytes, used_bytes, waiters, revocables, .. } = &self.budget;
        let _waiter = waiters.subscribe();
        let more = bytes.saturating_sub(self.bytes);
        let take = |used: &mut u64| {
            let fits = more <= total_bytes - *used;
            *used += if fits { more } else { 0 };
            fits
        };
        let mut changes = used_bytes.subscribe();
        let wait = async {
            while !used_bytes.send_if_modified(take) {
                let revoked = std::mem::take(&mut *lock(revocables));
                for revocable in revoked.iter().filter_map(Weak::upgrade) {
                    revocable.revoke();
                }
                changes.changed().await.ok();
            }
        };
        let free = || total_bytes - *used_bytes.borrow() + self.bytes;
        timeout(WAIT_LIMIT, wait).await.map_err(|_| self.budget.shortfall(bytes, free()))?;
        self.bytes += more;
        Ok(())
    }

    /// Takes over another reservation of the same budget.
    pub fn merge(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
        if let (Some(own), Some(theirs)) = (&mut self.outer, other.outer.take()) {
            own.merge(*theirs);
        }
    }

    /// Releases whatever the reservation holds beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        if let Some(outer) = &mut self.outer {
            outer.shrink_to(bytes);
        }
        let less = self.bytes.saturating_sub(bytes);
        if less > 0 {
            self.bytes -= less;
            self.budget.used_bytes.send_modify(|used| *used -= less);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_revocable_value_stays_until_a_reservation_needs_its_memory() {
        let budget = Budget::new(100);
        let revocable = Revocable::new(7, budget.reserve_up_to(60));
        let mut reservation = budget.empty();
        reservation.grow_to(40).await.unwrap();
        assert_eq!(revocable.read(|&value| Some(value)), Some(7));
        reservation.grow_to(100).await.unwrap();
        assert_eq!(revocable.read(|&value| Some(value)), None);
    }

    #[tokio::test]
    async fn a_reservation_waits_until_another_shrinks_and_every_byte_comes_back() {
        let budget = Budget::new(100);
        let mut first = budget.reserve_up_to(70);
        let mut second = budget.empty();
        {
            let mut growing = Box::pin(second.grow_to(50));
            assert!((&mut growing).now_or_never().is_none());
            first.shrink_to(51);
            assert!((&mut growing).now_or_never().is_none());
            first.shrink_to(50);
            growing.await.unwrap();
        }
        assert_eq!(budget.reserve_up_to(1).bytes(), 0);
        assert!(second.grow_to(101).await.unwrap_err().message.contains("101 B"));
        drop((first, second));
        assert_eq!(budget.reserve_up_to(u64::MAX).bytes(), 100);
    }

    #[tokio::test]
    async fn a_loan_takes_what_is_free_and_grows_no_more_while_a_model_waits() {
        let budget = Budget::new(100);
        let mut model = budget.reserve_up_to(30);
        let mut loan = budget.loan();
        assert!(!loan.resize(71) && loan.max_bytes() == 70 && loan.resize(50));
        let mut growing = Box::pin(model.grow_to(60));
        assert!((&mut growing).now_or_never().is_none());
        assert!(!loan.resize(51) && loan.resize(35));
        growing.await.unwrap();
        assert!(loan.resize(40));
    }

    #[tokio::test]
    async fn a_device_that_shares_its_nodes_memory_draws_on_both_budgets() {
        let node = Budget::new(100);
        let shared = Budget::of_device(60, "--gpu-memory", Some(&node));
        let apart = Budget::of_device(200, "--gpu-memory", None);
        let mut first = shared.empty();
        let second = apart.reserve_up_to(150);
        first.grow_to(40).await.unwrap();
        assert!(first.grow_to(61).await.unwrap_err().message.contains("--gpu-memory"));
        let on_cpu = node.reserve_up_to(55);
        assert_eq!([&shared, &node].map(|budget| budget.reserve_up_to(u64::MAX).bytes()), [5, 5]);
        drop((first, second, on_cpu));
        assert_eq!([shared, node].map(|budget| budget.reserve_up_to(u64::MAX).bytes()), [60, 100]);
    }
}
