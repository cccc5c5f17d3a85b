//! The [`ModelRunner`] of any backend of the generic executor.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use covey_backend::{KvType, PAGE_TOKENS, Route, WeightLayout};
use covey_cache::{BlockRef, CacheLayout};
use covey_formats::TensorSource;
use covey_model::{
    Executor, ExecutorConfig, ExpertLocation, ForwardPass, KvStore, NoSuchBlock, Outgoing, RankSet,
    Readout, RoutedRows, RunError, Span, Step, Yield,
};

use super::{
    ExpertChoice, Finished, ModelRunner, OnProgress, PassId, RunnerError, ShardConfig, Waker,
    backend::{DryStep, ExpertLayer, ExpertStore, RunnerBackend},
    experts::{
        CallId, CallResults, ExpertHits, ExpertRequest, ExpertRunner, ExpertShape, Selections,
    },
};
use crate::error::DeviceError;

type Task<B> = <<B as RunnerBackend>::ExpertStore as ExpertStore<B>>::Task;

/// Runs a model's layers with [`Executor`], on the backend `B`.
pub struct ExecutorRunner<B: RunnerBackend> {
    backend: Arc<B>,
    waker: Waker,
    /// The layout of the weights of `model`.
    layout: WeightLayout,
    model: Option<LoadedModel<B>>,
    kv: Option<KvStore<B>>,
}

/// A model's weights, and the work in progress on them.
struct LoadedModel<B: RunnerBackend> {
    executor: Executor<B>,
    expert_layers: Vec<ExpertLayer>,
    passes: Vec<Pass<B>>,
    /// This is present when the experts are held apart from their layers.
    apart: Option<ExpertsApart<B>>,
    /// The routes that were read last.
    routes: Vec<Route>,
}

struct ExpertsApart<B: RunnerBackend> {
    store: B::ExpertStore,
    /// The experts of the device's share.
    share: Vec<u32>,
    calls: BTreeMap<CallId, Call<B>>,
    next_call: u64,
    /// The experts and the input rows of the request that was read last.
    requested: Vec<u32>,
    rows: Vec<f32>,
}

/// A forward pass, with what it has learnt of its experts.
struct Pass<B: RunnerBackend> {
    forward: ForwardPass<B>,
    log: ChoiceLog<B>,
    hits: ExpertHits,
    /// This device's part of the request that the pass waits for.
    task: Option<Task<B>>,
    expert_results: Vec<f32>,
}

/// Another stage's call.
struct Call<B: RunnerBackend> {
    task: Task<B>,
    input: B::Buffer,
    results: Vec<f32>,
}

/// The choices that one step's routers have made.
struct ChoiceLog<B: RunnerBackend> {
    choices: Vec<ExpertChoice>,
    /// The routes that have yet to reach the host, each with its entries in `choices`. Until they do,
    /// such an entry names its layer's first expert.
    deferred: Vec<(B::PendingRoutes, Range<usize>)>,
}

impl<B: RunnerBackend> ExecutorRunner<B> {
    /// Makes a runner that holds nothing yet.
    pub fn new(backend: Arc<B>, waker: Waker) -> Self {
        Self { backend, waker, layout: WeightLayout::default(), model: None, kv: None }
    }

    fn forward(&self, pass: PassId) -> Option<&ForwardPass<B>> {
        Some(&self.model.as_ref()?.passes.get(pass.0)?.forward)
    }

    fn loaded(&mut self) -> Result<(&mut LoadedModel<B>, &mut KvStore<B>), RunError> {
        self.model.as_mut().zip(self.kv.as_mut()).ok_or(RunError::NotLoaded)
    }
}

fn executor_config(config: &ShardConfig) -> ExecutorConfig {
    let experts =
        if config.experts.is_some() { ExpertLocation::Apart } else { ExpertLocation::WithLayer };
    ExecutorConfig { max_rows: config.max_rows, context: config.context, experts, mtp: config.mtp }
}

impl<B: RunnerBackend> ModelRunner for ExecutorRunner<B> {
    fn can_keep(&self, config: &ShardConfig) -> bool {
        self.model.as_ref().is_some_and(|model| {
            model.executor.suits(executor_config(config))
                && *model.executor.rank() == config.rank
                && (B::FREES_SINGLE_WEIGHTS || model.is_part_of(config))
                && self.layout == config.layout
                && self.check().is_ok()
        })
    }

    fn unload(&mut self) {
        self.model = None;
    }

    fn load(
        &mut self,
        source: Arc<dyn TensorSource>,
        config: &ShardConfig,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        if !self.can_keep(config) {
            self.unload();
        }
        self.layout = config.layout;
        let model = match &mut self.model {
            Some(model) => model,
            empty => {
                let backend = self.backend.for_model(config.layout);
                let rank = config.rank.clone();
                let executor = Executor::for_rank(backend, source, executor_config(config), rank)?;
                empty.insert(LoadedModel::new(executor, &self.waker)?)
            }
        };
        model.load(config, progress)
    }

    fn open_kv(&mut self, ty: KvType, layout: &CacheLayout) -> Result<Vec<usize>, RunnerError> {
        let model = self.model.as_ref().ok_or(RunError::NotLoaded)?;
        let mut kv = model.executor.new_kv(ty, layout)?;
        let new_layers = match self.kv.take() {
            Some(old) => kv.inherit(old),
            None => kv.cache_layers(),
        };
        self.kv = Some(kv);
        Ok(new_layers)
    }

    fn close_kv(&mut self) {
        self.kv = None;
    }

    fn warm_up(&mut self, max_passes: usize) -> Result<usize, RunnerError> {
        let (model, kv) = self.loaded()?;
        let backend = Arc::clone(model.executor.backend());
        let max_rows = model.executor.config().max_rows;
        let count = if model.executor.allows_overlap() { max_passes } else { 1 };
        model.passes.clear();
        for _ in 0..count {
            let mut pass = Pass::new(&*backend);
            backend.prepare_pass(max_rows, &mut |step| model.dry_run(kv, &mut pass, step))?;
            model.passes.push(pass);
        }
        backend.sync()?;
        Ok(count)
    }

    fn check(&self) -> Result<(), DeviceError> {
        self.model.as_ref().map_or(Ok(()), |model| model.executor.backend().sync())
    }

    fn cache_layers(&self) -> Vec<usize> {
        self.kv.as_ref().map(KvStore::cache_layers).unwrap_or_default()
    }

    fn state_heads(&self, layer: usize) -> Range<usize> {
        self.kv.as_ref().map_or(0..0, |kv| kv.heads(layer))
    }

    fn head_bytes(&self, layer: usize, group: u32) -> usize {
        self.kv.as_ref().map_or(0, |kv| kv.head_bytes(layer, group))
    }

    fn read_heads(
        &self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        let (model, kv) = self.model.as_ref().zip(self.kv.as_ref()).ok_or(NoSuchBlock)?;
        kv.read_heads(model.executor.backend(), layer, block, heads, bytes)
    }

    fn write_heads(
        &mut self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &[u8],
    ) -> Result<(), NoSuchBlock> {
        let (model, kv) = self.loaded().map_err(|_| NoSuchBlock)?;
        kv.write_heads(model.executor.backend(), layer, block, heads, bytes)
    }

    fn begin(&mut self, pass: PassId, step: &Step<'_>) -> Result<(), RunnerError> {
        let (model, kv) = self.loaded()?;
        let pass = &mut model.passes[pass.0];
        pass.log.choices.clear();
        pass.log.deferred.clear();
        pass.hits = ExpertHits::default();
        pass.task = None;
        Ok(model.executor.begin(kv, step, &mut pass.forward)?)
    }

    fn resume(&mut self, pass: PassId, layer_limit: usize) -> Result<Yield, RunnerError> {
        let (LoadedModel { executor, expert_layers, passes, apart, routes }, kv) = self.loaded()?;
        let Pass { forward, log, hits, task, expert_results } = &mut passes[pass.0];
        if let Some(apart) = apart
            && let Some(task) = task.take()
        {
            executor.supply_experts(forward, |output| {
                apart.store.combine(task, expert_results, output)
            });
        }
        let backend = executor.backend();
        let count_resident = |routed: RoutedRows<'_, B>| {
            let entries = log.add_entries(&routed, &expert_layers[routed.layer]);
            hits.pinned += entries.len() as u64;
            if let Some(pending) = backend.defer_routes(routed.routes) {
                log.deferred.push((pending, entries));
            } else {
                backend.read_routes(routed.routes, routes);
                fill_entries(&mut log.choices[entries], routes);
            }
        };
        Ok(executor.advance(kv, forward, layer_limit, count_resident)?)
    }

    fn frontier(&self, pass: PassId) -> usize {
        self.model.as_ref().map_or(0, |model| model.passes[pass.0].forward.frontier())
    }

    fn read_out(&mut self, pass: PassId, step: &Step<'_>) -> Result<Yield, RunnerError> {
        let (model, kv) = self.loaded()?;
        Ok(model.executor.read_out(kv, step, &mut model.passes[pass.0].forward)?)
    }

    fn outgoing(&self, pass: PassId) -> Option<Outgoing<'_>> {
        self.forward(pass)?.outgoing()
    }

    fn receive(&mut self, pass: PassId, from: usize, part: &[u8]) -> Result<(), RunnerError> {
        let (model, _) = self.loaded()?;
        Ok(model.executor.receive(&mut model.passes[pass.0].forward, from, part)?)
    }

    fn awaited(&self, pass: PassId) -> RankSet {
        self.forward(pass).map(ForwardPass::awaited).unwrap_or_default()
    }

    fn prefetch(&mut self, pass: PassId) -> bool {
        let Ok((model, kv)) = self.loaded() else { return false };
        model.executor.prefetch(kv, &mut model.passes[pass.0].forward)
    }

    fn finish(&mut self, pass: PassId, step: &Step<'_>) -> Result<Finished<'_>, RunnerError> {
        let (LoadedModel { executor, passes, routes, .. }, kv) = self.loaded()?;
        let Pass { forward, log, hits, .. } = &mut passes[pass.0];
        let output = executor.finish(kv, step, forward)?;
        let backend = executor.backend();
        backend.sync()?;
        for (pending, entries) in log.deferred.drain(..) {
            backend.read_deferred_routes(pending, routes);
            fill_entries(&mut log.choices[entries], routes);
        }
        Ok(Finished { output, choices: &log.choices, hits: *hits })
    }

    fn experts(&mut self) -> Option<&mut dyn ExpertRunner> {
        let model = self.model.as_mut()?;
        model.apart.is_some().then_some(model)
    }
}

impl<B: RunnerBackend> LoadedModel<B> {
    fn new(executor: Executor<B>, waker: &Waker) -> Result<Self, RunnerError> {
        let apart = match executor.config().experts {
            ExpertLocation::WithLayer => None,
            ExpertLocation::Apart => Some(ExpertsApart {
                store: B::ExpertStore::new(&executor, waker)?,
                share: Vec::new(),
                calls: BTreeMap::new(),
                next_call: 0,
                requested: Vec::new(),
                rows: Vec::new(),
            }),
        };
        let expert_layers = ExpertLayer::all(executor.spec());
        Ok(Self { executor, expert_layers, passes: Vec::new(), apart, routes: Vec::new() })
    }

    /// Whether `config` needs every weight that is in memory.
    fn is_part_of(&self, config: &ShardConfig) -> bool {
        let held = self.executor.layers();
        let held_share = self.apart.as_ref().map(|apart| &apart.share);
        !held.is_empty()
            && config.layers.start <= held.start
            && held.end <= config.layers.end
            && held_share == config.experts.as_ref().map(|share| &share.experts)
    }

    fn load(
        &mut self,
        config: &ShardConfig,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        self.passes.clear();
        self.executor.set_max_rows(config.max_rows);
        if let Some((apart, share)) = self.apart.as_mut().zip(config.experts.as_ref()) {
            apart.calls.clear();
            apart.store.assign(share);
            apart.share.clone_from(&share.experts);
        }
        if config.layers.is_empty() {
            self.executor.unload();
            return Ok(());
        }
        Ok(self.executor.load(config.layers.clone(), progress)?)
    }

    /// Makes every call that a real step would. Nothing is computed, so all spans can share a page.
    fn dry_run(
        &mut self,
        kv: &mut KvStore<B>,
        pass: &mut Pass<B>,
        DryStep { rows, unscored }: DryStep,
    ) -> Result<(), RunError> {
        let executor = &self.executor;
        let backend = executor.backend();
        let input_width = match executor.layers().start {
            0 => 0,
            first => executor.spec().width_before(first),
        };
        let tokens = vec![0; rows];
        let activations = vec![0.0; rows * input_width];
        let tables = &kv.layout().simple_tables(&[0]);
        let spans = tokens.chunks(PAGE_TOKENS).map(|tokens| Span {
            tokens,
            tables,
            readout: Readout::score(&tokens[unscored..], 0),
            ..Span::default()
        });
        let spans: Vec<_> = spans.collect();
        let step = Step { copies: &[], spans: &spans, activations: &activations };
        let defer = |routed: RoutedRows<'_, B>| drop(backend.defer_routes(routed.routes));
        executor.begin(kv, &step, &mut pass.forward)?;
        while executor.advance(kv, &mut pass.forward, usize::MAX, defer)? == Yield::NeedsExperts {
            let apart = self.apart.as_mut().ok_or(RunError::NotLoaded)?;
            let routed = pass.forward.routed_rows();
            let layer = &self.expert_layers[routed.layer];
            backend.read_routed(&routed, &mut self.routes, &mut apart.rows);
            apart.store.dry_run(layer, &routed);
            let results = &mut pass.expert_results;
            results.resize(apart.rows.len() * layer.top_k, 0.0);
            executor.supply_experts(&mut pass.forward, |sum| {
                backend.combine_experts(sum.routes, results, sum.combine, sum.output);
            });
        }
        executor.finish(kv, &step, &mut pass.forward).map(drop)
    }
}

/// [`ExecutorRunner::experts`] lends a model out only if its experts are held apart.
fn held_apart<B: RunnerBackend>(apart: &mut Option<ExpertsApart<B>>) -> &mut ExpertsApart<B> {
    apart.as_mut().expect("the experts are held apart")
}

impl<B: RunnerBackend> ExpertRunner for LoadedModel<B> {
    fn shape(&self) -> ExpertShape {
        let layers = &self.expert_layers;
        ExpertShape {
            count: layers.last().map_or(0, |layer| layer.numbers.end as usize),
            width: self.executor.spec().hidden_size(),
            max_top_k: layers.iter().map(|layer| layer.top_k).max().unwrap_or(0),
        }
    }

    fn load(
        &mut self,
        headroom_bytes: i64,
        progress: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        held_apart(&mut self.apart).store.load(headroom_bytes, progress)
    }

    fn fit_memory(&mut self, headroom_bytes: i64) {
        held_apart(&mut self.apart).store.fit_memory(headroom_bytes);
    }

    fn note_requests(&mut self, requests: u64) {
        held_apart(&mut self.apart).store.note_requests(requests);
    }

    fn request(&mut self, pass: PassId, with_rows: bool) -> Result<ExpertRequest<'_>, RunnerError> {
        let ExpertsApart { requested, rows, .. } = held_apart(&mut self.apart);
        let Pass { forward, log, expert_results, .. } = &mut self.passes[pass.0];
        let backend = self.executor.backend();
        let routed = forward.routed_rows();
        if with_rows {
            backend.read_routed(&routed, &mut self.routes, rows);
        } else {
            backend.read_routes(routed.routes, &mut self.routes);
            rows.clear();
        }
        backend.sync()?;
        let layer = &self.expert_layers[routed.layer];
        let entries = log.add_entries(&routed, layer);
        let choices = &mut log.choices[entries];
        fill_entries(choices, &self.routes);
        requested.clear();
        requested.extend(choices.iter().map(|choice| choice.expert));
        expert_results.resize(requested.len() * self.executor.spec().hidden_size(), 0.0);
        Ok(ExpertRequest {
            experts: requested,
            top_k: layer.top_k,
            rows,
            takes_int8: layer.takes_int8,
        })
    }

    fn start(&mut self, pass: PassId, selections: Selections) -> Result<(), RunnerError> {
        let store = &mut held_apart(&mut self.apart).store;
        let Pass { forward, task, .. } = &mut self.passes[pass.0];
        let routed = forward.routed_rows();
        let layer = &self.expert_layers[routed.layer];
        *task = Some(store.start(selections, layer, &routed)?);
        if store.uses_disk() {
            self.executor.predict_next_experts(forward, &mut self.routes);
            store.prefetch(self.routes.iter().map(|route| layer.numbers.end + route.expert));
        }
        Ok(())
    }

    fn poll(&mut self, pass: PassId) -> Result<bool, RunnerError> {
        let store = &mut held_apart(&mut self.apart).store;
        let Pass { forward, task, hits, expert_results, .. } = &mut self.passes[pass.0];
        let Some(task) = task else { return Ok(true) };
        let found = store.poll(task, forward.routed_rows().input, expert_results)?;
        *hits += found.unwrap_or_default();
        Ok(found.is_some())
    }

    fn results(&mut self, pass: PassId) -> &mut [f32] {
        &mut self.passes[pass.0].expert_results
    }

    fn start_call(&mut self, selections: Selections, rows: &[f32]) -> Result<CallId, RunnerError> {
        let apart = held_apart(&mut self.apart);
        let backend = self.executor.backend();
        let width = self.executor.spec().hidden_size();
        let results = vec![0.0; selections.experts.len() * width];
        let task = apart.store.start_call(selections)?;
        let mut input = backend.new_buffer();
        backend.upload(rows, width, &mut input);
        let id = CallId(apart.next_call);
        apart.next_call += 1;
        apart.calls.insert(id, Call { task, input, results });
        Ok(id)
    }

    fn poll_call(&mut self, id: CallId) -> Result<Option<CallResults>, RunnerError> {
        let ExpertsApart { store, calls, .. } = held_apart(&mut self.apart);
        let call = calls.get_mut(&id).ok_or(RunError::NotLoaded)?;
        let polled = store.poll(&mut call.task, &call.input, &mut call.results);
        let Some(outcome) = polled.transpose() else { return Ok(None) };
        let rows = std::mem::take(&mut call.results);
        calls.remove(&id);
        outcome.map(|hits| Some(CallResults { rows, hits }))
    }
}

impl<B: RunnerBackend> Pass<B> {
    fn new(backend: &B) -> Self {
        Self {
            forward: ForwardPass::new(backend),
            log: ChoiceLog { choices: Vec::new(), deferred: Vec::new() },
            hits: ExpertHits::default(),
            task: None,
            expert_results: Vec::new(),
        }
    }
}

impl<B: RunnerBackend> ChoiceLog<B> {
    /// Adds an entry for each of a layer's selections, which names the layer's first expert for now.
    fn add_entries(&mut self, routed: &RoutedRows<'_, B>, layer: &ExpertLayer) -> Range<usize> {
        let start = self.choices.len();
        for span in routed.spans() {
            let choice = ExpertChoice { span: span as u32, expert: layer.numbers.start };
            self.choices.extend(std::iter::repeat_n(choice, layer.top_k));
        }
        start..self.choices.len()
    }
}

/// Makes new entries of a [`ChoiceLog`] name the experts that their routes chose.
fn fill_entries(entries: &mut [ExpertChoice], routes: &[Route]) {
    for (entry, route) in entries.iter_mut().zip(routes) {
        entry.expert += route.expert;
    }
}
