//! What a stage asks of the experts that its own device holds.

use std::ops::ControlFlow;

use covey_backend::Backend;
use covey_model::Executor;
use covey_proto::{
    Failure,
    peer::{ExpertHits, ExpertShare},
};

use super::{Layer, Selections, Store};

/// One model's experts on one device.
pub(crate) trait OwnExperts<B: Backend>: Send + Sized + 'static {
    /// Selections on their way.
    type Task: Send;

    /// It holds nothing yet. `wake` is called, from any thread, when a task can go on.
    fn new(
        executor: &Executor<B>,
        wake: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, Failure>;

    /// Takes its part in a plan, and frees what that has no room for. It waits for the disk.
    fn assign(&mut self, share: &ExpertShare, heat: &[f32]);

    /// Loads what it is to have in memory, and waits for that. The machine can give `headroom_bytes`
    /// more. `progress` gets the bytes so far and in all, and may abandon the rest.
    fn warm_up(
        &mut self,
        headroom_bytes: i64,
        progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<(), Failure>;

    /// Starts on some of a layer's selections.
    fn start(
        &mut self,
        selections: Selections,
        layer: Layer,
        routed: (&B::Buffer, &B::Routes),
    ) -> Result<Self::Task, Failure>;

    /// Does what it can of a task. Once that is done, its results are where the backend's `mix` will
    /// find them, and this says where their experts were.
    fn go_on(
        &mut self,
        task: &mut Self::Task,
        input: &B::Buffer,
        results: &mut [f32],
    ) -> Result<Option<ExpertHits>, Failure>;

    /// Itself, if it is a CPU's. Only those use the disk, and work for other stages.
    fn tiered(&mut self) -> Option<&mut Store>;
}
