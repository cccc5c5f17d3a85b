//! The KV-cache owner: lends each stage its pool of pages, out of a device's budget.
//!
//! A pool is paid for in full before its stage loads, so a page that the scheduler allots is always
//! there, though it takes real memory only once written. Which sequence has which page is the
//! scheduler's business.

pub mod wire;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use covey_backend::KvType;
use covey_device::{ModelRunner, RunnerError};
use covey_model::CacheLayout;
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
    /// Makes the pool for the layers that `runner` has loaded, with the pages that it already has of
    /// them. `reservation` pays for those pages, and from now on for the whole pool.
    pub fn open(
        self,
        runner: &mut dyn ModelRunner,
        reservation: &mut Reservation,
    ) -> Result<NewLayers, RunnerError> {
        reservation.merge(self.reservation);
        runner.open_kv(self.terms.ty, &self.terms.layout)
    }
}
