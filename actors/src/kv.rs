//! The KV-cache owner: lends each stage its pool of pages, out of a device's budget.
//!
//! A pool is paid for in full before its stage loads, so a page that the scheduler allots is always
//! there, though it takes real memory only once written. Which sequence has which page is the
//! scheduler's business.

pub mod wire;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use covey_backend::{Backend, KvType};
use covey_model::{CacheLayout, Executor, KvStore, LoadError};
use covey_proto::Failure;

use crate::budget::{Budget, Reservation};

pub(crate) struct KvOwner {
    budget: Budget,
}

/// Asks for a pool. The answer waits a little for other stages to return theirs.
#[derive(Clone, Message)]
#[rtype(result = "Result<Grant, Failure>")]
pub(crate) struct Lend {
    pub ty: KvType,
    pub layout: CacheLayout,
    /// Over all of the stage's layers, once every page and slot has been written; less what the stage
    /// has been lent already.
    pub bytes: u64,
}

/// The layers whose pages are new.
type NewLayers = Vec<usize>;

/// The right to a pool.
pub(crate) struct Grant {
    terms: Lend,
    reservation: Reservation,
}

/// A pool. Dropping it frees the pages, and then returns their bytes to the budget.
pub(crate) struct KvLease<B: Backend> {
    pub store: KvStore<B>,
    reservation: Reservation,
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
    /// Makes the pool for the layers that `executor` has loaded, with the pages that `old` has of
    /// them.
    pub fn open<B: Backend>(
        mut self,
        executor: &Executor<B>,
        old: Option<KvLease<B>>,
    ) -> Result<(KvLease<B>, NewLayers), LoadError> {
        let mut store = executor.new_kv(self.terms.ty, &self.terms.layout)?;
        let new = match old {
            Some(old) => {
                self.reservation.merge(old.reservation);
                store.inherit(old.store)
            }
            None => store.cache_layers(),
        };
        Ok((KvLease { store, reservation: self.reservation }, new))
    }
}

impl<B: Backend> KvLease<B> {
    pub fn bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}
