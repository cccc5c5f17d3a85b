//! One device's part in one plan, once it is loaded: a stage, an expert worker, or both.

use std::{ops::ControlFlow, time::Instant};

use covey_model::Executor;
use covey_proto::{Body, Failure, FailureKind, NodeId};

use super::{Shared, engine::Engine, load_failure, orders::Assignment, runner::StageRunner};
use crate::{
    budget::Reservation,
    experts::{ExpertWorker, OwnExperts, Store},
    weights::{PieceLease, WeightsFingerprint},
};

/// Weights in memory. They outlive an order, so that the next one loads only what it lacks.
pub(crate) struct Weights<B: Engine> {
    pub executor: Executor<B>,
    /// Present when the executor's experts are outside it.
    pub experts: Option<B::Experts>,
    pub fingerprint: WeightsFingerprint,
    /// Keeps the pieces that the executor reads, if it reads pieces.
    pub lease: Option<PieceLease>,
    /// Last, so that the memory is free before it is offered to anyone else.
    pub reservation: Reservation,
}

impl<B: Engine> Weights<B> {
    /// Its experts, if they are outside and on a CPU.
    pub fn tiered(&mut self) -> Option<&mut Store> {
        self.experts.as_mut()?.tiered()
    }

    /// Frees what an order does not need, and then loads the rest into `bytes`. It blocks.
    pub(super) fn load(
        &mut self,
        order: &Assignment,
        bytes: u64,
        shared: &Shared,
        progress: impl Fn(&str, u64, u64) -> ControlFlow<()>,
    ) -> Result<(), Failure> {
        let Self { executor, experts, reservation, .. } = self;
        if let Some((store, (share, heat))) = experts.as_mut().zip(order.share()) {
            store.assign(share, heat);
        }
        if order.stage.is_none() {
            executor.unload();
        } else {
            let loaded = executor.load(order.layers.clone(), |done_bytes, total_bytes| {
                // The executor frees what it no longer needs before it reads anything.
                reservation.shrink_to(bytes);
                progress("loading", done_bytes, total_bytes)
            });
            loaded.map_err(load_failure)?;
        }
        reservation.shrink_to(bytes);
        let progress =
            |done_bytes, total_bytes| progress("loading experts", done_bytes, total_bytes);
        experts.as_mut().map_or(Ok(()), |store| store.warm_up((shared.headroom_bytes)(), progress))
    }
}

pub(super) struct LoadedShard<B: Engine> {
    pub weights: Weights<B>,
    pub stage: Option<StageRunner<B>>,
    pub worker: ExpertWorker,
    /// Of the node's memory, for a GPU's values on their way.
    pub _transit: Reservation,
}

impl<B: Engine> LoadedShard<B> {
    /// Takes a step, a call or a reply, which the next [`work`](Self::work) acts on.
    pub fn handle(&mut self, from: NodeId, body: Body, arrived: Instant) -> Result<(), Failure> {
        match (body, &mut self.stage, self.weights.tiered()) {
            (Body::Step(step), Some(stage), _) => stage.handle_step(step, arrived),
            (Body::ExpertCall(call), _, Some(store)) => {
                self.worker.handle_call(store, from, call, arrived)
            }
            (Body::ExpertReply(reply), Some(stage), _) => {
                stage.handle_reply(from, reply, arrived);
                Ok(())
            }
            _ => {
                Err(Failure::new(FailureKind::Internal, "a node was sent work that its plan lacks"))
            }
        }
    }

    /// Does all that needs no wait. Calls go first, since another node waits for each.
    pub fn work(&mut self) {
        if let Some(store) = self.weights.tiered() {
            self.worker.work(store);
        }
        if let Some(stage) = &mut self.stage {
            stage.work(&mut self.weights);
        }
    }
}
