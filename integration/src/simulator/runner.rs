//! The toy model's runner, and the disk that its experts may wait for.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use covey_backend::KvType;
use covey_cache::{BlockRef, BlockTable, CacheLayout, PAGE_TOKENS};
use covey_device::{
    CallId, CallResults, ExpertHits, ExpertRequest, ExpertRunner, ExpertShape, Finished,
    ModelRunner, OnProgress, PassId, RunnerError, Selections, ShardConfig,
};
use covey_formats::TensorSource;
use covey_model::{
    NoSuchBlock, Outgoing, Output, Rank, RankSet, Recipients, RunError, Step, Yield,
};

use super::{
    model::{EXPERTS, LAYER_EXPERTS, LAYERS, QUERY_HEADS, TOP_K, hash},
    pass::{EMPTY_PAGE, Page, Pass, PassSpan, Phase, sample_span},
};

const HEAD_BYTES: usize = PAGE_TOKENS * size_of::<u32>();

/// A machine's disk. Experts that are held apart sometimes wait for it.
#[derive(Default)]
pub struct Disk {
    finished_rounds: AtomicU64,
    is_wanted: AtomicBool,
}

impl Disk {
    /// Says whether a read has been asked for since the last call.
    pub fn take_wanted(&self) -> bool {
        self.is_wanted.swap(false, Relaxed)
    }

    /// Ends every read that has been asked for.
    pub fn finish_reads(&self) {
        self.finished_rounds.fetch_add(1, Relaxed);
    }
}

/// The toy model's [`ModelRunner`]. A hidden state travels as the bits of one f32.
pub struct ToyRunner {
    disk: Arc<Disk>,
    layers: Range<usize>,
    rank: Rank,
    /// The experts that the runner may be asked for, if they are held apart.
    share: Option<Vec<u32>>,
    layout: Option<CacheLayout>,
    /// The pages that have been written, by layer.
    kv: BTreeMap<usize, BTreeMap<u32, Page>>,
    /// The heads that those pages hold.
    kv_heads: Range<usize>,
    passes: Vec<Pass>,
    /// This device's part of the experts that each pass waits for.
    tasks: Vec<Option<Task>>,
    calls: BTreeMap<CallId, (Task, Vec<f32>)>,
    next_call: u64,
}

struct Task {
    selections: Selections,
    /// The task waits until the disk has finished this many rounds.
    ready_at_round: u64,
}

impl ToyRunner {
    pub fn new(disk: Arc<Disk>) -> Self {
        Self {
            disk,
            layers: 0..0,
            rank: Rank::default(),
            kv_heads: 0..0,
            tasks: Vec::new(),
            share: None,
            layout: None,
            kv: BTreeMap::new(),
            passes: Vec::new(),
            calls: BTreeMap::new(),
            next_call: 0,
        }
    }

    fn task(&self, selections: Selections) -> Result<Task, RunnerError> {
        let share = self.share.as_deref().unwrap_or_default();
        if let Some(&expert) = selections.experts.iter().find(|expert| !share.contains(expert)) {
            return Err(RunnerError::UnknownExpert(expert));
        }
        // The first expert of each layer is always read from disk.
        let misses = selections.experts.iter().any(|expert| expert % LAYER_EXPERTS == 0);
        self.disk.is_wanted.fetch_or(misses, Relaxed);
        let ready_at_round = self.disk.finished_rounds.load(Relaxed) + u64::from(misses);
        Ok(Task { selections, ready_at_round })
    }

    fn holds(&self, layer: usize, block: BlockRef, heads: &Range<usize>) -> bool {
        self.head_bytes(layer, block.group) > 0
            && self.kv_heads.start <= heads.start
            && heads.end <= self.kv_heads.end
            && self.layout.as_ref().is_some_and(|layout| layout.contains(block))
    }
}

impl Task {
    fn compute(&self, disk: &Disk, rows: &[f32], results: &mut [f32]) -> Option<ExpertHits> {
        if disk.finished_rounds.load(Relaxed) < self.ready_at_round {
            return None;
        }
        let Selections { experts, sources, slots } = &self.selections;
        for ((&expert, &source), &slot) in experts.iter().zip(sources).zip(slots) {
            results[slot as usize] = f32::from_bits(hash(rows[source as usize].to_bits(), expert));
        }
        Some(ExpertHits { pinned: experts.len() as u64, ..ExpertHits::default() })
    }
}

impl ModelRunner for ToyRunner {
    fn can_keep(&self, _: &ShardConfig) -> bool {
        true
    }

    fn unload(&mut self) {
        self.layers = 0..0;
    }

    fn load(
        &mut self,
        _: Arc<dyn TensorSource>,
        config: &ShardConfig,
        _: &mut OnProgress<'_>,
    ) -> Result<(), RunnerError> {
        self.layers = config.layers.clone();
        self.rank = config.rank.clone();
        self.share = config.experts.as_ref().map(|share| share.experts.clone());
        self.calls.clear();
        Ok(())
    }

    fn open_kv(&mut self, _: KvType, layout: &CacheLayout) -> Result<Vec<usize>, RunnerError> {
        let is_alike = self.layout.replace(layout.clone()).as_ref() == Some(layout);
        let heads = QUERY_HEADS.held(&self.rank);
        let is_alike = std::mem::replace(&mut self.kv_heads, heads.clone()) == heads && is_alike;
        self.kv.retain(|layer, _| is_alike && self.layers.contains(layer));
        let mut new_layers: Vec<_> = self.layers.clone().collect();
        new_layers.retain(|layer| !self.kv.contains_key(layer));
        self.kv.extend(new_layers.iter().map(|&layer| (layer, BTreeMap::new())));
        Ok(new_layers)
    }

    fn close_kv(&mut self) {
        self.kv.clear();
    }

    fn warm_up(&mut self, max_passes: usize) -> Result<usize, RunnerError> {
        self.passes.resize_with(max_passes, Pass::default);
        self.tasks.resize_with(max_passes, || None);
        Ok(max_passes)
    }

    fn cache_layers(&self) -> Vec<usize> {
        self.kv.keys().copied().collect()
    }

    fn state_heads(&self, _: usize) -> Range<usize> {
        self.kv_heads.clone()
    }

    fn head_bytes(&self, layer: usize, group: u32) -> usize {
        if group == 0 && self.kv.contains_key(&layer) { HEAD_BYTES } else { 0 }
    }

    fn read_heads(
        &self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        if !self.holds(layer, block, &heads) {
            return Err(NoSuchBlock);
        }
        let page = self.kv[&layer].get(&block.block).unwrap_or(&EMPTY_PAGE);
        for head in heads {
            bytes.extend(page.iter().flat_map(|kv| kv[head].to_le_bytes()));
        }
        Ok(())
    }

    fn write_heads(
        &mut self,
        layer: usize,
        block: BlockRef,
        heads: Range<usize>,
        bytes: &[u8],
    ) -> Result<(), NoSuchBlock> {
        if !self.holds(layer, block, &heads) || bytes.len() != heads.len() * HEAD_BYTES {
            return Err(NoSuchBlock);
        }
        let page = self.kv.entry(layer).or_default().entry(block.block).or_insert(EMPTY_PAGE);
        for (head, bytes) in heads.zip(bytes.chunks(HEAD_BYTES)) {
            for (kv, &word) in page.iter_mut().zip(bytes.as_chunks().0) {
                kv[head] = u32::from_le_bytes(word);
            }
        }
        Ok(())
    }

    fn begin(&mut self, pass: PassId, step: &Step<'_>) -> Result<(), RunnerError> {
        let layout = self.layout.as_ref().ok_or(RunError::NotLoaded)?;
        let mut begun =
            Pass { layer: self.layers.start, copies: step.copies.into(), ..Pass::default() };
        for (index, span) in step.spans.iter().enumerate() {
            let checked = layout.check_tables(span.tables, span.position, span.tokens.len());
            checked.map_err(|error| RunError::Table { index, error })?;
            let Some(BlockTable::Pages(table)) = span.tables.first() else { continue };
            let first_row = begun.hidden.len();
            begun.hidden.extend(span.tokens.iter().map(|&token| f32::from_bits(token)));
            let rows = first_row..begun.hidden.len();
            let pages = table.by_tile().collect();
            begun.spans.push(PassSpan { position: span.position as usize, rows, pages });
        }
        if self.layers.start > 0 {
            let found = step.activations.len();
            let expected = begun.hidden.len();
            if found != expected {
                return Err(RunError::Activations { found, expected }.into());
            }
            begun.hidden.copy_from_slice(step.activations);
        }
        self.passes[pass.0] = begun;
        self.tasks[pass.0] = None;
        Ok(())
    }

    fn resume(&mut self, pass: PassId, layer_limit: usize) -> Result<Yield, RunnerError> {
        let pass = &mut self.passes[pass.0];
        loop {
            match pass.phase {
                Phase::Before if pass.layer >= self.layers.end => return Ok(Yield::Done),
                Phase::Before if pass.layer >= layer_limit => return Ok(Yield::Blocked),
                Phase::Before => {
                    pass.attend(
                        self.kv.get_mut(&pass.layer).ok_or(RunError::ForeignKv)?,
                        &self.rank,
                    );
                    pass.phase = Phase::Gathering;
                    if !self.rank.is_alone() {
                        return Ok(Yield::Gather);
                    }
                }
                Phase::Gathering if !pass.gather.awaited.is_empty() => return Ok(Yield::Gather),
                Phase::Gathering => {
                    pass.close_gather();
                    pass.phase = Phase::Routed;
                    if pass.route() && self.share.is_some() {
                        return Ok(Yield::NeedsExperts);
                    }
                    pass.run_resident_experts();
                }
                Phase::Routed => {
                    pass.combine_experts();
                    pass.layer += 1;
                    pass.phase = Phase::Before;
                }
                Phase::ReadOut => return Ok(Yield::Done),
            }
        }
    }

    fn frontier(&self, pass: PassId) -> usize {
        let pass = &self.passes[pass.0];
        pass.layer + usize::from(pass.phase != Phase::Before)
    }

    fn outgoing(&self, pass: PassId) -> Option<Outgoing<'_>> {
        let Pass { phase: Phase::Gathering, gather, .. } = &self.passes[pass.0] else {
            return None;
        };
        let recipients = if gather.is_for_first { Recipients::First } else { Recipients::All };
        Some(Outgoing { index: gather.count - 1, recipients, bytes: &gather.part })
    }

    fn receive(&mut self, pass: PassId, from: usize, part: &[u8]) -> Result<(), RunnerError> {
        let gather = &mut self.passes[pass.0].gather;
        let misfit = RunError::Activations { found: part.len(), expected: gather.part.len() };
        if gather.receive(from, part) { Ok(()) } else { Err(misfit.into()) }
    }

    fn awaited(&self, pass: PassId) -> RankSet {
        self.passes[pass.0].gather.awaited.iter().copied().collect()
    }

    fn read_out(&mut self, pass: PassId, _: &Step<'_>) -> Result<Yield, RunnerError> {
        let pass = &mut self.passes[pass.0];
        if self.layers.end == LAYERS && pass.phase == Phase::Before {
            pass.begin_head(&self.rank);
            pass.phase = Phase::Gathering;
            if !self.rank.is_alone() {
                return Ok(Yield::Gather);
            }
        }
        if !pass.gather.awaited.is_empty() {
            return Ok(Yield::Gather);
        }
        if std::mem::replace(&mut pass.phase, Phase::ReadOut) == Phase::Gathering {
            pass.close_gather();
        }
        Ok(Yield::Done)
    }

    fn finish(&mut self, pass: PassId, step: &Step<'_>) -> Result<Finished<'_>, RunnerError> {
        let Pass { spans, hidden, choices, hits, .. } = &self.passes[pass.0];
        let output = if self.layers.end < LAYERS {
            Output::Activations(hidden)
        } else if self.rank.index() == 0 {
            let read =
                |(span, own): (_, &PassSpan)| Ok(sample_span(span, &hidden[own.rows.clone()]));
            Output::Tokens(step.spans.iter().zip(spans).map(read).collect())
        } else {
            Output::Tokens(Vec::new())
        };
        Ok(Finished { output, choices, hits: *hits })
    }

    fn experts(&mut self) -> Option<&mut dyn ExpertRunner> {
        self.share.is_some().then_some(self)
    }
}

impl ExpertRunner for ToyRunner {
    fn shape(&self) -> ExpertShape {
        ExpertShape { count: EXPERTS, width: 1, max_top_k: TOP_K }
    }

    fn load(&mut self, _: i64, _: &mut OnProgress<'_>) -> Result<(), RunnerError> {
        Ok(())
    }

    fn request(&mut self, pass: PassId, with_rows: bool) -> Result<ExpertRequest<'_>, RunnerError> {
        let Pass { requested, hidden, .. } = &self.passes[pass.0];
        let rows = if with_rows { &hidden[..] } else { &[] };
        Ok(ExpertRequest { experts: requested, top_k: TOP_K, rows, takes_int8: false })
    }

    fn start(&mut self, pass: PassId, selections: Selections) -> Result<(), RunnerError> {
        self.tasks[pass.0] = Some(self.task(selections)?);
        Ok(())
    }

    fn poll(&mut self, pass: PassId) -> Result<bool, RunnerError> {
        let Pass { hidden, results, hits, .. } = &mut self.passes[pass.0];
        let task = &self.tasks[pass.0];
        let found = task.as_ref().and_then(|task| task.compute(&self.disk, hidden, results));
        *hits += found.unwrap_or_default();
        Ok(found.is_some())
    }

    fn results(&mut self, pass: PassId) -> &mut [f32] {
        &mut self.passes[pass.0].results
    }

    fn start_call(&mut self, selections: Selections, rows: &[f32]) -> Result<CallId, RunnerError> {
        let id = CallId(self.next_call);
        self.next_call += 1;
        self.calls.insert(id, (self.task(selections)?, rows.into()));
        Ok(id)
    }

    fn poll_call(&mut self, id: CallId) -> Result<Option<CallResults>, RunnerError> {
        let (task, input) = self.calls.get(&id).ok_or(RunError::NotLoaded)?;
        let mut rows = vec![0.0; task.selections.experts.len()];
        let Some(hits) = task.compute(&self.disk, input, &mut rows) else { return Ok(None) };
        self.calls.remove(&id);
        Ok(Some(CallResults { rows, hits }))
    }
}
