//! Runs any range of any spec's layers on any backend.

mod error;
mod experts;
mod feed_forward;
mod forward_pass;
pub(crate) mod head;
pub(crate) mod kv;
pub(crate) mod layer;
pub(crate) mod load;
mod mixer;
mod mtp;
mod pages;
mod step;
pub(crate) mod workspace;

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use covey_backend::{Backend, KvType};
use covey_cache::CacheLayout;
use covey_formats::TensorSource;
pub use error::{LoadError, RunError};
pub use experts::{ExpertSource, Experts};
pub use forward_pass::{ForwardPass, Stop};
use head::Head;
pub use kv::{KvStore, NoSuchBlock};
use layer::Layer;
use load::Loader;
use mtp::Mtp;
pub use step::{Output, Readout, Sample, Span, SpanResult, Step, TokenReadout};

use crate::{Spec, spec};

/// The bounds that an executor is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most tokens in one step.
    pub max_rows: usize,
    /// The plan's context. A model with rope factors for short and long use takes its pick by this.
    pub context: u32,
    /// Whether it holds its layers' routed experts.
    pub experts: Experts,
    /// Whether the last stage holds the model's MTP head, if it has one.
    pub mtp: bool,
}

/// One stage of a model: a range of layers, with the embedding if they are the first and the head
/// if they are the last. A sequence's state is not here but in a [`KvStore`].
pub struct Executor<B: Backend> {
    backend: Arc<B>,
    source: Arc<dyn TensorSource>,
    spec: Spec,
    limits: Limits,
    /// What it is ready to run; empty until a load has finished.
    range: Range<usize>,
    /// The layers whose keys and values cross the cuts before and after it, with their widths.
    crossing: [Vec<(usize, usize)>; 2],
    layers: BTreeMap<usize, Layer<B>>,
    head: Option<Head<B>>,
    mtp: Option<Mtp<B>>,
}

impl<B: Backend> Executor<B> {
    /// An executor that holds no layer yet. This reads no weight. The backend need only be able to
    /// run the layers that are loaded.
    pub fn new(
        backend: Arc<B>,
        source: Arc<dyn TensorSource>,
        limits: Limits,
    ) -> Result<Self, LoadError> {
        let spec = Spec::from_header(source.header())?;
        Ok(Self {
            backend,
            source,
            spec,
            limits,
            range: 0..0,
            crossing: Default::default(),
            layers: BTreeMap::new(),
            head: None,
            mtp: None,
        })
    }

    /// The whole model's spec.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// What it runs on.
    pub fn backend(&self) -> &Arc<B> {
        &self.backend
    }

    /// What it was made for.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Takes new limits if its weights suit them, and says whether they do.
    pub fn set_limits(&mut self, limits: Limits) -> bool {
        let suits = Limits { max_rows: limits.max_rows, ..self.limits } == limits;
        if suits {
            self.limits = limits;
        }
        suits
    }

    /// The layers that it is ready to run.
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
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<(), LoadError> {
        let Self { backend, source, spec, layers, head, mtp, .. } = self;
        let count = spec.layers.len();
        let is_last = range.end == count;
        if range.is_empty() || range.end > count {
            return Err(LoadError::Range { range, count });
        }
        self.range = 0..0;
        layers.retain(|index, _| range.contains(index));
        head.take_if(|_| !is_last);
        mtp.take_if(|_| !is_last);

        let missing: Vec<_> = range.clone().filter(|index| !layers.contains_key(index)).collect();
        let needs_head = is_last && head.is_none();
        let Limits { context, experts, .. } = self.limits;
        let new_mtp = spec.mtp.as_deref().filter(|_| is_last && self.limits.mtp && mtp.is_none());
        let file_bytes = |layer: &spec::Layer| {
            let outside = layer.feed_forward.experts().filter(|_| experts == Experts::Outside);
            layer.file_bytes() - outside.map_or(0, |it| it.first.file_bytes() * it.count() as u64)
        };
        let total = missing.iter().map(|&index| file_bytes(&spec.layers[index])).sum::<u64>()
            + if needs_head { spec.head.output.file_bytes() } else { 0 }
            + new_mtp.map_or(0, |it| it.layer.file_bytes() + it.eh_proj.file_bytes());
        let mut done = 0;
        let mut on_read = |bytes| {
            done += bytes;
            progress(done, total)
        };
        let backend = &**backend;
        let source = &**source;
        let mut loader = Loader { backend, source, context, experts, on_read: &mut on_read };
        for index in missing {
            layers.insert(index, Layer::load(&mut loader, &spec.layers[index])?);
        }
        if needs_head {
            *head = Some(Head::load(&mut loader, &spec.head)?);
        }
        if let Some(spec) = new_mtp {
            *mtp = Some(Mtp::load(&mut loader, spec)?);
        }
        self.crossing = [range.start, range.end].map(|cut| self.spec.crossing(cut));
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

    /// State for the loaded layers. A page or a slot takes memory only once written.
    pub fn new_kv(&self, ty: KvType, layout: &CacheLayout) -> Result<KvStore<B>, LoadError> {
        KvStore::new(&*self.backend, self.states(ty), self.layers(), ty, layout)
    }

    fn states(&self, ty: KvType) -> impl Iterator<Item = (usize, spec::State)> {
        self.spec.stage_states(self.layers(), ty, self.limits.mtp)
    }

    fn check(&self, kv: &KvStore<B>, step: &Step<'_>) -> Result<(), RunError> {
        if self.range.is_empty() {
            return Err(RunError::NotLoaded);
        }
        if !kv.suits(&self.range, |ty| self.states(ty)) {
            return Err(RunError::ForeignKv);
        }
        let rows = step.rows();
        if rows > self.limits.max_rows {
            return Err(RunError::TooManyRows { rows, most: self.limits.max_rows });
        }
        let shared_kv: usize = self.crossing[0].iter().map(|(_, width)| 2 * width).sum();
        let expected =
            if self.range.start == 0 { 0 } else { rows * (self.spec.hidden_size() + shared_kv) };
        if step.activations.len() != expected {
            return Err(RunError::Activations { found: step.activations.len(), expected });
        }
        step.check(self.spec.vocabulary_size(), kv.layout())
    }
}
