//! What [`ExecutorRunner`](super::ExecutorRunner) needs of a backend, beyond its operations.

use std::{ops::Range, sync::Arc};

use covey_backend::{Backend, Route, WeightLayout, arithmetic::Encoding};
use covey_model::{Executor, ExpertOutput, RoutedRows, RunError, Spec};

use super::{
    OnProgress, RunnerError, Waker,
    experts::{ExpertHits, ExpertShare, Selections},
};
use crate::error::DeviceError;

/// A backend that can serve stages. The defaults are those of one that does each operation at
/// once, and never fails.
pub trait RunnerBackend: Backend + Sized {
    /// How the backend keeps experts that are held apart from their layers.
    type ExpertStore: ExpertStore<Self>;

    /// Routes that are on their way to the host.
    type PendingRoutes: Send;

    /// Whether dropping some of a model's weights frees their memory. If it does not, a runner
    /// keeps its weights only for a plan that needs all of them.
    const FREES_SINGLE_WEIGHTS: bool = true;

    /// Returns the backend on which a new set of weights is to be loaded.
    fn for_model(self: &Arc<Self>, layout: WeightLayout) -> Arc<Self>;

    /// Waits for the operations so far, and says whether their results can be trusted.
    ///
    /// # Errors
    ///
    /// Fails if any operation has ever failed.
    fn sync(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Has one pass make what its steps would otherwise make on their way, by calling `run_step` with
    /// steps of up to `max_rows` rows. The backend must not execute those steps, since they would
    /// overwrite KV.
    ///
    /// # Errors
    ///
    /// Passes on the errors of `run_step`.
    fn prepare_pass(
        &self,
        _max_rows: usize,
        _run_step: &mut dyn FnMut(DryStep) -> Result<(), RunError>,
    ) -> Result<(), RunError> {
        Ok(())
    }

    /// Reads some rows and their routes, with one wait.
    fn read_routed(
        &self,
        routed: &RoutedRows<'_, Self>,
        choices: &mut Vec<Route>,
        rows: &mut Vec<f32>,
    ) {
        self.read_routes(routed.routes, choices);
        self.read(routed.input, rows);
    }

    /// Has routes come with the next wait. It returns nothing if reading them now takes no wait.
    fn defer_routes(&self, _routes: &Self::Routes) -> Option<Self::PendingRoutes> {
        None
    }

    /// Replaces the contents of `choices` with routes that were deferred.
    fn read_deferred_routes(&self, pending: Self::PendingRoutes, choices: &mut Vec<Route>);
}

/// The shape of a step that is run only to make buffers and kernels.
#[derive(Clone, Copy, Debug)]
pub struct DryStep {
    /// The step's tokens.
    pub rows: usize,
    /// How many tokens of each span give no logits.
    pub unscored: usize,
}

/// One device's share of one model's experts. [`ExpertRunner`](super::ExpertRunner) has the
/// contracts of the methods that share its names.
pub trait ExpertStore<B: Backend>: Send + Sized {
    /// Some selections that are being computed.
    type Task: Send;

    /// Makes a store that holds nothing yet.
    ///
    /// # Errors
    ///
    /// Fails if the backend cannot hold such experts, or the system gives no thread.
    fn new(executor: &Executor<B>, waker: &Waker) -> Result<Self, RunnerError>;

    /// Takes the device's share in a new plan, drops all tasks, and frees what the share has no room
    /// for. It may wait for the disk.
    fn assign(&mut self, share: &ExpertShare);

    /// Loads the experts that belong in memory.
    ///
    /// # Errors
    ///
    /// Fails if an expert cannot be read or held, or if `progress` abandons the load.
    fn load(
        &mut self,
        headroom_bytes: i64,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError>;

    /// Fits the store's cache to the machine's free memory.
    fn fit_memory(&mut self, _headroom_bytes: i64) {}

    /// Takes the number of requests that the scheduler has admitted.
    fn note_requests(&mut self, _requests: u64) {}

    /// Whether some of the share is on disk, so that [`prefetch`](Self::prefetch) is worth a prediction.
    fn uses_disk(&self) -> bool {
        false
    }

    /// Has the disk start on those of some experts that are not in memory.
    fn prefetch(&self, _experts: impl Iterator<Item = u32>) {}

    /// Runs a layer's experts within [`RunnerBackend::prepare_pass`].
    fn dry_run(&self, _layer: &ExpertLayer, _routed: &RoutedRows<'_, B>) {}

    /// Starts on some selections of the device's own stage. The task may keep their results on the
    /// device, for [`combine`](Self::combine).
    ///
    /// # Errors
    ///
    /// Fails if an expert is not in the share.
    fn start(
        &mut self,
        selections: Selections,
        layer: &ExpertLayer,
        routed: &RoutedRows<'_, B>,
    ) -> Result<Self::Task, RunnerError>;

    /// Starts on another stage's selections, whose results must all reach the host.
    ///
    /// # Errors
    ///
    /// Fails if an expert is not in the share, or if the store takes no calls.
    fn start_call(&mut self, _selections: Selections) -> Result<Self::Task, RunnerError> {
        Err(RunnerError::NoExpertCalls)
    }

    /// Computes what it can of a task without waiting, into the task's slots of `results` or on the
    /// device. Once the task is complete, this says where its experts were found.
    ///
    /// # Errors
    ///
    /// Fails if an expert cannot be read.
    fn poll(
        &mut self,
        task: &mut Self::Task,
        input: &B::Buffer,
        results: &mut [f32],
    ) -> Result<Option<ExpertHits>, RunnerError>;

    /// Sums the weighted results of all selections: those that the complete `task` kept on the device,
    /// and the rows of `results` in every other slot.
    fn combine(&self, task: Self::Task, results: &[f32], output: ExpertOutput<'_, B>);
}

/// One layer's routed experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertLayer {
    /// Their numbers in the whole model.
    pub numbers: Range<u32>,
    /// How many of them each row chooses.
    pub top_k: usize,
    /// Whether all of them quantize their input to int8 blocks.
    pub takes_int8: bool,
}

impl ExpertLayer {
    /// Describes each of a model's layers. A dense layer has no experts, and chooses none.
    pub(super) fn all(spec: &Spec) -> Vec<Self> {
        let mut layers = Vec::new();
        let mut first = 0;
        for layer in &spec.layers {
            let Some(experts) = layer.feed_forward.experts() else {
                layers.push(Self { numbers: first..first, top_k: 0, takes_int8: false });
                continue;
            };
            let end = first + experts.count() as u32;
            let takes_int8 = [&experts.first.gate, &experts.first.up]
                .iter()
                .all(|matrix| matches!(Encoding::of(matrix.shape), Ok(Encoding::Quantized(_))));
            layers.push(Self { numbers: first..end, top_k: experts.router.top_k, takes_int8 });
            first = end;
        }
        layers
    }
}
