//! The KV-cache owner: lends each stage its pool of pages, out of the node's budget.
//!
//! A pool is paid for in full before its stage loads, so a page that the scheduler allots is always
//! there, though it takes real memory only once written. Which sequence has which page is the
//! scheduler's business.

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use covey_backend::KvType;
use covey_cpu::Cpu;
use covey_model::{Executor, KvStore, LoadError, Pools};
use covey_proto::Failure;

use crate::budget::{Budget, Reservation};

pub(crate) struct KvOwner {
    budget: Budget,
}

/// Asks for a pool. The answer waits a little for other stages to return theirs.
#[derive(Clone, Copy, Message)]
#[rtype(result = "Result<Grant, Failure>")]
pub(crate) struct Lend {
    pub ty: KvType,
    pub pools: Pools,
    /// Over all of the stage's layers, once every page and slot has been written.
    pub bytes: u64,
}

/// The right to a pool.
pub(crate) struct Grant {
    terms: Lend,
    reservation: Reservation,
}

/// A pool. Dropping it frees the pages, and then returns their bytes to the budget.
pub(crate) struct KvLease {
    pub store: KvStore<Cpu>,
    _reservation: Reservation,
}

impl KvOwner {
    pub fn new(budget: Budget) -> Self {
        Self { budget }
    }
}

impl Actor for KvOwner {
    type Context = Context<Self>;
}

impl Handler<Lend> for KvOwner {
    type Result = ResponseFuture<Result<Grant, Failure>>;

    fn handle(&mut self, terms: Lend, _: &mut Context<Self>) -> Self::Result {
        let mut reservation = self.budget.empty();
        Box::pin(async move {
            reservation.grow_to(terms.bytes).await?;
            Ok(Grant { terms, reservation })
        })
    }
}

impl Grant {
    /// Makes the pool for the layers that `executor` has loaded.
    pub fn open(self, executor: &Executor<Cpu>) -> Result<KvLease, LoadError> {
        let store = executor.new_kv(self.terms.ty, self.terms.pools)?;
        Ok(KvLease { store, _reservation: self.reservation })
    }
}
