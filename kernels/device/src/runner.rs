//! The trait through which a stage runs its layers, whatever the device.
//!
//! - `experts`: what a runner also does when routed experts are held apart from their layers.
//! - `executor`: the implementation for any backend of the generic executor.
//! - `backend`: what that implementation needs of a backend, beyond its operations.
//! - `tiered_store`: the CPU's experts, in memory and on disk.
//! - `tiers`: which of those are pinned, cached or on disk.

mod backend;
mod executor;
mod experts;
#[cfg(test)]
mod tests;
mod tiered_store;
mod tiers;

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

pub use backend::{DryStep, ExpertLayer, ExpertStore, RunnerBackend};
use covey_backend::{KvType, WeightLayout};
use covey_cache::{BlockRef, CacheLayout};
use covey_formats::TensorSource;
use covey_model::{
    LoadError, NoSuchBlock, Outgoing, Output, PartError, Rank, RankSet, RunError, Step, Yield,
};
pub use executor::ExecutorRunner;
pub use experts::{
    CallId, CallResults, ExpertHits, ExpertRequest, ExpertRunner, ExpertShape, ExpertShare,
    Selections,
};
pub use tiered_store::TieredStore;
pub use tiers::{Tier, Tiers};

use crate::error::DeviceError;

/// One device's loaded layers of one model, with their KV.
///
/// A runner starts empty, and outlives plans, so that a new plan loads only what the last one
/// lacked. For each plan the caller calls [`load`](Self::load), [`open_kv`](Self::open_kv) and
/// [`warm_up`](Self::warm_up), all of which may block. Each step is then one forward pass:
/// [`begin`](Self::begin), [`resume`](Self::resume) and then [`read_out`](Self::read_out) until
/// each yields [`Yield::Done`], and [`finish`](Self::finish). None of those waits for the network or
/// the disk.
///
/// A rank of a tensor group also yields [`Yield::Gather`]. The caller then sends
/// [`outgoing`](Self::outgoing) once, passes the other ranks' parts to [`receive`](Self::receive)
/// until none is [`awaited`](Self::awaited), and repeats the call that yielded. No rank gets more than
/// two gathers of a step ahead of another. The defaults suit a runner that is never such a rank.
///
/// A step comes from a peer, so `begin` must refuse a malformed one, and never panic.
pub trait ModelRunner: Send {
    /// Whether [`load`](Self::load) could keep any of the weights that are in memory. If it could
    /// not, the caller unloads them at once, and has their memory for the download.
    fn can_keep(&self, config: &ShardConfig) -> bool;

    /// Frees the weights. The KV stays.
    fn unload(&mut self);

    /// Frees the weights that `config` does not need, and only then reads those that are missing.
    /// Any weights in memory are of the same file as `source`. Passes and expert calls that are
    /// still open are dropped.
    ///
    /// # Errors
    ///
    /// Fails if the weights cannot be read or held, or if `progress` abandons the load.
    fn load(
        &mut self,
        source: Arc<dyn TensorSource>,
        config: &ShardConfig,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError>;

    /// Makes the KV of the loaded layers. A layer keeps the state that the runner already has for
    /// it, if that has the same layout. The result lists the other layers, whose state is empty.
    ///
    /// # Errors
    ///
    /// Fails if the device refuses the memory.
    fn open_kv(&mut self, ty: KvType, layout: &CacheLayout) -> Result<Vec<usize>, RunnerError>;

    /// Frees the KV.
    fn close_kv(&mut self);

    /// Makes up to `max_passes` forward passes, and whatever else the first steps would otherwise
    /// have to make. It returns how many passes may be open at once, and leaves the KV as it is.
    ///
    /// # Errors
    ///
    /// Fails if the device faults.
    fn warm_up(&mut self, max_passes: usize) -> Result<usize, RunnerError>;

    /// Waits for the device's work so far, and says whether its results can be trusted.
    ///
    /// # Errors
    ///
    /// Fails if the device was lost, or refused memory.
    fn check(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// The layers whose state the runner keeps. An MTP head counts as the layer after the model's last.
    fn cache_layers(&self) -> Vec<usize>;

    /// The heads that the open KV has of a layer's state, as they are numbered in the whole model.
    fn state_heads(&self, layer: usize) -> Range<usize>;

    /// The size of one head of one of a group's blocks in one layer, in the portable form that every
    /// device reads. It is 0 if the runner has no state of that layer in that group.
    fn head_bytes(&self, layer: usize, group: u32) -> usize;

    /// Appends some heads of what one layer holds of a block to `bytes`, one head after another. A
    /// head's bytes do not depend on which other heads the runner has.
    ///
    /// # Errors
    ///
    /// Fails if the runner has no such block, or lacks one of the heads.
    fn read_heads(
        &self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock>;

    /// Replaces some heads of a block with what [`read_heads`](Self::read_heads) gave.
    ///
    /// # Errors
    ///
    /// Fails, and writes nothing, if the runner has no such block or heads, or `bytes` has another
    /// length.
    fn write_heads(
        &mut self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &[u8],
    ) -> Result<(), NoSuchBlock>;

    /// Checks a step, and starts a pass on it. Whatever the pass was doing is dropped.
    ///
    /// # Errors
    ///
    /// Fails if the step is malformed. The KV is then as it was.
    fn begin(&mut self, pass: PassId, step: &Step<'_>) -> Result<(), RunnerError>;

    /// Runs a pass until it must yield, and not into the layer `layer_limit`. After
    /// [`Yield::NeedsExperts`], the caller resumes the pass only once it has answered that through
    /// [`experts`](Self::experts).
    ///
    /// # Errors
    ///
    /// Fails if weights that are not held in memory cannot be read.
    fn resume(&mut self, pass: PassId, layer_limit: usize) -> Result<Yield, RunnerError>;

    /// The first layer whose KV a pass has yet to read and write. This is the layer limit of the
    /// step behind it.
    fn frontier(&self, pass: PassId) -> usize;

    /// Runs the LM head and any drafts of a pass that has been through its layers, until it yields
    /// [`Yield::Gather`] or [`Yield::Done`]. Passes are read out in the order in which they began. A
    /// rank other than the first needs only the shape of each span's readout, and not its sampling.
    ///
    /// # Errors
    ///
    /// Fails if an embedding cannot be read, or the first rank chose something impossible.
    fn read_out(&mut self, _pass: PassId, _step: &Step<'_>) -> Result<Yield, RunnerError> {
        Ok(Yield::Done)
    }

    /// This rank's part of the gather that a pass has open.
    fn outgoing(&self, _pass: PassId) -> Option<Outgoing<'_>> {
        None
    }

    /// Takes in the part that the rank `from` has sent of the gather that a pass has open.
    ///
    /// # Errors
    ///
    /// Fails, and changes nothing, if the rank is not awaited or the part has another length.
    fn receive(&mut self, _pass: PassId, from: usize, _part: &[u8]) -> Result<(), RunnerError> {
        Err(RunError::from(PartError::NotAwaited(from)).into())
    }

    /// The ranks whose parts a pass still waits for.
    fn awaited(&self, _pass: PassId) -> RankSet {
        RankSet::default()
    }

    /// Uses a little of the time in which a pass waits for a gather: for work that does not depend
    /// on the gather, and then to read the next weights into the cache. It says whether it found
    /// anything to do.
    fn prefetch(&mut self, _pass: PassId) -> bool {
        false
    }

    /// Gives the output of a pass that is done. `step` is the one that the pass began with, though
    /// it may lack its activations by now. Every rank of a group has the whole activations, but only
    /// the first has any tokens.
    ///
    /// # Errors
    ///
    /// Fails if the device faulted at any point of the pass.
    fn finish(&mut self, pass: PassId, step: &Step<'_>) -> Result<Finished<'_>, RunnerError>;

    /// The runner's routed experts, if its configuration holds them apart from their layers.
    fn experts(&mut self) -> Option<&mut dyn ExpertRunner> {
        None
    }
}

/// What one device holds of one model.
#[derive(Clone, Debug, PartialEq)]
pub struct ShardConfig {
    /// The layers of the device's stage. The range is empty if the device only computes experts.
    pub layers: Range<usize>,
    /// The most tokens in one step.
    pub max_rows: usize,
    /// The plan's context length, which picks between the rope factors of a model with two sets.
    pub context: u32,
    /// Whether the last stage holds the model's MTP head, if it has one.
    pub mtp: bool,
    /// How the weights lie in memory, on a device that has a choice.
    pub layout: WeightLayout,
    /// The device's share of the routed experts, if they are held apart from their layers.
    pub experts: Option<ExpertShare>,
    /// The device's place in its stage's tensor group, which may be a group of one.
    pub rank: Rank,
}

/// Names one of a runner's forward passes. They are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassId(pub usize);

/// What a forward pass has produced.
#[derive(Debug)]
pub struct Finished<'a> {
    /// The activations for the next stage, or the last stage's tokens.
    pub output: Output<'a>,
    /// Every choice that the stage's routers made, wherever the expert then ran.
    pub choices: &'a [ExpertChoice],
    /// The choices that this device computed.
    pub hits: ExpertHits,
}

/// One expert that a router chose for one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertChoice {
    /// The index of the row's span in the step.
    pub span: u32,
    /// The expert's number in the whole model.
    pub expert: u32,
}

/// Takes the bytes that a load has read so far and those that it will read in all. It may abandon
/// the load.
pub type OnProgress<'a> = dyn FnMut(u64, u64) -> ControlFlow<()> + Send + 'a;

/// A runner calls this, from any thread, when work that had to wait can go on.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// Why a runner could not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum RunnerError {
    /// The layers or their KV could not be loaded, or the device failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A step was refused, or could not be run.
    #[error(transparent)]
    Run(#[from] RunError),
    /// An expert could not be loaded. Every step and call that waits for it gets the same error.
    #[error(transparent)]
    ExpertLoad(Arc<dyn std::error::Error + Send + Sync>),
    /// The device was asked for an expert that is not in its share.
    #[error("a node was asked for expert {0}, which its plan lacks")]
    UnknownExpert(u32),
    /// The device computes experts only for its own stage.
    #[error("a device was called for experts, and only computes them for its own stage")]
    NoExpertCalls,
}

impl From<LoadError> for RunnerError {
    fn from(error: LoadError) -> Self {
        Self::Device(error.into())
    }
}

impl RunnerError {
    /// Wraps the reason why an expert could not be loaded.
    pub fn expert_load(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::ExpertLoad(Arc::new(error))
    }
}
