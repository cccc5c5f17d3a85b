//! Runs any range of any spec's layers on any backend.
//!
//! - `forward_pass`: a step's way through the layers, which yields whenever it needs its caller.
//! - `program`: the phases of one layer, and the gathers that a tensor group makes between them.
//! - `layer`: runs those phases. `mixer` and `feed_forward` hold its two blocks.
//! - `gather`, `waiting`: the parts that ranks exchange, and what a rank does meanwhile.
//! - `expert_rows`: the order in which a rank runs the chosen experts.
//! - `head`, `mtp`: the LM head, and the drafts of a multi-token prediction head.
//! - `workspace`: the buffers of a forward pass.
//! - `step`: what a step asks for, and what comes of it.
//! - `kv`, `pages`, `block_heads`: the state that the layers keep of each sequence.
//! - `load`, `experts`: read weights onto the backend, by layer or one expert at a time.
//! - `parallel_load`: loads layers side by side, on several threads.
//! - `weight_bytes`: the resident size of weights on a backend.
//! - `error`: why a load or a step failed.

mod block_heads;
mod error;
mod expert_rows;
mod experts;
mod feed_forward;
mod forward_pass;
mod gather;
pub(crate) mod head;
pub(crate) mod kv;
pub(crate) mod layer;
pub(crate) mod load;
mod mixer;
mod mtp;
pub(crate) mod pages;
mod parallel_load;
mod program;
mod step;
mod waiting;
pub(crate) mod weight_bytes;
pub(crate) mod workspace;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex, PoisonError};

use covey_backend::{Backend, KvType};
use covey_cache::CacheLayout;
use covey_formats::TensorSource;
pub use error::{LoadError, RunError};
pub use experts::ExpertSource;
pub use feed_forward::ExpertOutput;
pub use forward_pass::{ForwardPass, RoutedRows, Yield};
pub use gather::{Outgoing, PartError, RankSet, Recipients};
use head::Head;
pub use kv::{KvStore, NoSuchBlock};
use layer::Layer;
pub use load::ExpertLocation;
use load::Loader;
use mtp::Mtp;
use parallel_load::Job;
pub use program::gather_row_bytes;
pub use step::{Output, Readout, Sample, Span, SpanResult, Step, TokenReadout};

use crate::spec::{self, Columns, CrossingKv, Rank, Spec};

/// What an executor is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExecutorConfig {
    /// The most tokens in one step.
    pub max_rows: usize,
    /// The plan's context length. It picks between the rope factors of a model that has two sets.
    pub context: u32,
    /// Where the layers' routed experts are.
    pub experts: ExpertLocation,
    /// Whether the last stage holds the model's MTP head, if it has one.
    pub mtp: bool,
}

/// One stage of a model: a range of layers, with the embedding if they are the first and the head
/// if they are the last. It is the whole stage, or one rank of a tensor group. A sequence's
/// state is not here but in a [`KvStore`].
pub struct Executor<B: Backend> {
    backend: Arc<B>,
    source: Arc<dyn TensorSource>,
    spec: Spec,
    rank: Rank,
    /// The model with only the rank's rows and heads.
    share: Spec,
    config: ExecutorConfig,
    /// The layers that are ready to run. The range is empty until a load has finished.
    range: Range<usize>,
    /// The shared KV that arrives with the activations, and that which leaves with them.
    kv_inputs: Vec<CrossingKv>,
    kv_outputs: Vec<CrossingKv>,
    /// The rank's own columns of each of `kv_inputs`.
    kv_input_columns: Vec<Columns>,
    layers: BTreeMap<usize, Layer<B>>,
    head: Option<Head<B>>,
    mtp: Option<Mtp<B>>,
}

impl<B: Backend> Executor<B> {
    /// Makes an executor that holds no layer yet. This reads no weight. The backend need only be able to
    /// run the layers that are loaded.
    pub fn new(
        backend: Arc<B>,
        source: Arc<dyn TensorSource>,
        config: ExecutorConfig,
    ) -> Result<Self, LoadError> {
        Self::for_rank(backend, source, config, Rank::default())
    }

    /// Makes an executor as [`new`](Self::new) does, for one rank of a tensor group.
    pub fn for_rank(
        backend: Arc<B>,
        source: Arc<dyn TensorSource>,
        config: ExecutorConfig,
        rank: Rank,
    ) -> Result<Self, LoadError> {
        let spec = Spec::from_header(source.header())?;
        let limit = spec.max_ranks();
        if rank.count() > limit.ranks {
            return Err(LoadError::Ranks { ranks: rank.count(), limit });
        }
        if config.experts == ExpertLocation::Apart && !rank.is_alone() {
            return Err(LoadError::RankWithoutExperts);
        }
        Ok(Self {
            backend,
            source,
            share: spec.shard(&rank),
            spec,
            rank,
            config,
            range: 0..0,
            kv_inputs: Vec::new(),
            kv_outputs: Vec::new(),
            kv_input_columns: Vec::new(),
            layers: BTreeMap::new(),
            head: None,
            mtp: None,
        })
    }

    /// The whole model's spec.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The executor's place in its tensor group.
    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// The backend that the layers run on.
    pub fn backend(&self) -> &Arc<B> {
        &self.backend
    }

    /// What the executor was made for.
    pub fn config(&self) -> ExecutorConfig {
        self.config
    }

    /// Whether the weights that are loaded would be the same under another configuration.
    pub fn suits(&self, config: ExecutorConfig) -> bool {
        ExecutorConfig { max_rows: config.max_rows, ..self.config } == config
    }

    /// Changes the most tokens that a step may have.
    pub fn set_max_rows(&mut self, max_rows: usize) {
        self.config.max_rows = max_rows;
    }

    /// The layers that are ready to run.
    pub fn layers(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Frees what lies outside `range`, and only then loads what is missing from it.
    ///
    /// `progress` gets the bytes read so far and in all, every few rows, and may abandon the load.
    /// After that or an error the executor runs nothing, but keeps its whole layers for the next load.
    pub fn load(
        &mut self,
        range: Range<usize>,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()> + Send,
    ) -> Result<(), LoadError> {
        let Self { backend, source, spec, rank, share, layers, head, mtp, .. } = self;
        let count = spec.layers.len();
        let is_last = range.end == count;
        if range.is_empty() || range.end > count {
            return Err(LoadError::Range { range, count });
        }
        self.range = 0..0;
        layers.retain(|index, _| range.contains(index));
        if !is_last {
            *head = None;
            *mtp = None;
        }

        let missing: Vec<_> = range.clone().filter(|index| !layers.contains_key(index)).collect();
        let needs_head = is_last && head.is_none();
        let ExecutorConfig { context, experts, .. } = self.config;
        let needs_mtp = is_last && self.config.mtp && mtp.is_none();
        let new_mtp = if needs_mtp { spec.mtp.as_deref() } else { None };
        let file_bytes = |layer: &spec::Layer| match layer.feed_forward.experts() {
            Some(routed) if experts == ExpertLocation::Apart => {
                layer.file_bytes() - routed.first.file_bytes() * routed.count() as u64
            }
            _ => layer.file_bytes(),
        };
        let total = missing.iter().map(|&index| file_bytes(&share.layers[index])).sum::<u64>()
            + if needs_head { share.head.output.file_bytes() } else { 0 }
            + new_mtp
                .and(share.mtp.as_deref())
                .map_or(0, |mtp| mtp.layer.file_bytes() + mtp.eh_proj.file_bytes());
        let mut done = 0;
        let mut on_read = |bytes| {
            done += bytes;
            progress(done, total)
        };
        let backend = &**backend;
        let source = &**source;
        let mut loader = Loader { backend, source, context, experts, on_read: &mut on_read };
        let spec = &*spec;
        let rank = &*rank;
        let layers = &Mutex::new(layers);
        let mut jobs: Vec<Job<'_, B>> = Vec::new();
        // The head is often the largest part, so it must not be the last to start.
        if needs_head {
            jobs.push(Box::new(|loader| {
                Head::load_share(loader, &spec.head, rank).map(|new| *head = Some(new))
            }));
        }
        for index in missing {
            jobs.push(Box::new(move |loader| {
                let layer = Layer::load_share(loader, &spec.layers[index], rank)?;
                layers.lock().unwrap_or_else(PoisonError::into_inner).insert(index, layer);
                Ok(())
            }));
        }
        if let Some(spec) = new_mtp {
            jobs.push(Box::new(|loader| Mtp::load(loader, spec, rank).map(|new| *mtp = Some(new))));
        }
        loader.run_all(jobs)?;

        self.kv_inputs = self.spec.crossing(range.start);
        self.kv_outputs = self.spec.crossing(range.end);
        let own_columns = |&CrossingKv { layer, width }: &CrossingKv| {
            let units = self.spec.state_units(layer);
            Columns::of_heads(units.held(&self.rank), units.pieces(), width / units.pieces())
        };
        self.kv_input_columns = self.kv_inputs.iter().map(own_columns).collect();
        self.range = range;
        Ok(())
    }

    /// Frees every layer.
    pub fn unload(&mut self) {
        self.range = 0..0;
        self.layers = BTreeMap::new();
        self.head = None;
        self.mtp = None;
    }

    /// Makes the KV store of the loaded layers. A page or a slot takes memory only once written.
    pub fn new_kv(&self, ty: KvType, layout: &CacheLayout) -> Result<KvStore<B>, LoadError> {
        let heads = |layer| self.spec.state_units(layer).held(&self.rank);
        KvStore::new(&*self.backend, self.states(ty), heads, self.layers(), ty, layout)
    }

    fn states(&self, ty: KvType) -> impl Iterator<Item = (usize, spec::State)> {
        self.share.stage_states(self.layers(), ty, self.config.mtp)
    }

    fn check(&self, kv: &KvStore<B>, step: &Step<'_>) -> Result<(), RunError> {
        if self.range.is_empty() {
            return Err(RunError::NotLoaded);
        }
        if !kv.suits(&self.range, |ty| self.states(ty)) {
            return Err(RunError::ForeignKv);
        }
        let rows = step.rows();
        if rows > self.config.max_rows {
            return Err(RunError::TooManyRows { rows, most: self.config.max_rows });
        }
        let shared_kv: usize = self.kv_inputs.iter().map(|input| 2 * input.width).sum();
        let expected =
            if self.range.start == 0 { 0 } else { rows * (self.spec.hidden_size() + shared_kv) };
        if step.activations.len() != expected {
            return Err(RunError::Activations { found: step.activations.len(), expected });
        }
        step.check(self.spec.vocabulary_size(), kv.layout())
    }
}
