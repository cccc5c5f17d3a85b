//! A toy model and its runner, with hashing in place of arithmetic.
//!
//! A row's hidden state is one word. Its KV in a layer is a hash of that word and of the KV before it,
//! and some layers also hash it through the experts that it chooses. One stale, missing or misplaced
//! value therefore changes the rest of an answer.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use covey_backend::KvType;
use covey_cache::{BlockCopy, BlockRef, BlockTable, CacheLayout, PAGE_TOKENS};
use covey_device::{
    CallId, CallResults, ExpertChoice, ExpertHits, ExpertRequest, ExpertRunner, ExpertShape,
    Finished, ModelRunner, OnProgress, PassId, RunnerError, Selections, ShardConfig,
};
use covey_formats::{FormatError, Header, TensorInfo, TensorSource};
use covey_model::{NoSuchBlock, Output, RunError, Span, SpanResult, Step, Token, Yield};

pub const LAYERS: usize = 8;
pub const VOCABULARY: u32 = 1000;

/// The layers that have routed experts, how many each has, and how many of them a row chooses.
pub const EXPERT_LAYERS: [usize; 2] = [2, 7];
pub const LAYER_EXPERTS: u32 = 8;
pub const TOP_K: usize = 2;
pub const EXPERTS: usize = EXPERT_LAYERS.len() * LAYER_EXPERTS as usize;

/// Answers use few tokens, so that they repeat themselves and are drafted.
const ANSWER_TOKENS: u32 = 4;

type Page = [u32; PAGE_TOKENS];

/// What one node in peace would answer.
pub fn answer(prompt: &[u32], length: u32) -> Vec<u32> {
    let mut kv: [u32; LAYERS] = std::array::from_fn(|layer| layer as u32);
    let mut next_token = |token: u32| {
        let mut hidden = token;
        for (layer, kv) in kv.iter_mut().enumerate() {
            *kv = hash(*kv, hidden);
            hidden = hash(hidden, *kv);
            if let Some(experts) = route(layer, hidden) {
                hidden = combine(hidden, experts.map(|expert| hash(hidden, expert)));
            }
        }
        sample(hidden)
    };
    let first = prompt.iter().fold(0, |_, &token| next_token(token));
    std::iter::successors(Some(first), |&token| Some(next_token(token)))
        .take(length as usize)
        .collect()
}

fn hash(state: u32, value: u32) -> u32 {
    (state.rotate_left(13) ^ value).wrapping_add(1).wrapping_mul(0x9E37_79B1)
}

/// The distinct experts that a row chooses, if the layer has any.
fn route(layer: usize, hidden: u32) -> Option<[u32; TOP_K]> {
    let first = EXPERT_LAYERS.iter().position(|&other| other == layer)? as u32 * LAYER_EXPERTS;
    Some(std::array::from_fn(|rank| first + ((hidden >> 16) + 3 * rank as u32) % LAYER_EXPERTS))
}

fn combine(hidden: u32, results: impl IntoIterator<Item = u32>) -> u32 {
    results.into_iter().fold(hidden, hash)
}

fn sample(hidden: u32) -> u32 {
    (hidden >> 16) % ANSWER_TOKENS
}

/// The toy model's file, which has no tensors.
#[derive(Default)]
pub struct NoWeights(Header);

impl TensorSource for NoWeights {
    fn header(&self) -> &Header {
        &self.0
    }

    fn read(&self, _: &TensorInfo, _: u64, _: &mut [u8]) -> Result<(), FormatError> {
        Err(std::io::Error::from(std::io::ErrorKind::NotFound).into())
    }
}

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
    /// The experts that the runner may be asked for, if they are held apart.
    share: Option<Vec<u32>>,
    layout: Option<CacheLayout>,
    /// The pages that have been written, by layer.
    kv: BTreeMap<usize, BTreeMap<u32, Page>>,
    passes: Vec<Pass>,
    calls: BTreeMap<CallId, (Task, Vec<f32>)>,
    next_call: u64,
}

#[derive(Default)]
struct Pass {
    layer: usize,
    /// Whether the pass has written the layer's KV, and waits for its experts.
    is_routed: bool,
    copies: Vec<BlockCopy>,
    spans: Vec<PassSpan>,
    hidden: Vec<f32>,
    requested: Vec<u32>,
    results: Vec<f32>,
    task: Option<Task>,
    choices: Vec<ExpertChoice>,
    hits: ExpertHits,
}

struct PassSpan {
    position: usize,
    rows: Range<usize>,
    pages: Vec<u32>,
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

    fn page_exists(&self, layer: usize, block: BlockRef) -> bool {
        self.block_bytes(layer, block.group) > 0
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

impl Pass {
    /// Does the step's copies in one layer, and takes every row through the layer's KV.
    fn attend(&mut self, pages: &mut BTreeMap<u32, Page>) {
        for copy in &self.copies {
            pages.insert(copy.to, *pages.get(&copy.from).unwrap_or(&[0; PAGE_TOKENS]));
        }
        for span in &self.spans {
            let page_of = |position: usize| span.pages[position / PAGE_TOKENS];
            let mut kv = match span.position.checked_sub(1) {
                Some(last) => pages.get(&page_of(last)).map_or(0, |page| page[last % PAGE_TOKENS]),
                None => self.layer as u32,
            };
            for (position, hidden) in (span.position..).zip(&mut self.hidden[span.rows.clone()]) {
                kv = hash(kv, hidden.to_bits());
                pages.entry(page_of(position)).or_insert([0; PAGE_TOKENS])
                    [position % PAGE_TOKENS] = kv;
                *hidden = f32::from_bits(hash(hidden.to_bits(), kv));
            }
        }
    }

    /// Has every row choose its experts, and says whether any did.
    fn route(&mut self) -> bool {
        self.requested.clear();
        for (index, span) in (0..).zip(&self.spans) {
            for hidden in &self.hidden[span.rows.clone()] {
                let Some(experts) = route(self.layer, hidden.to_bits()) else { return false };
                self.requested.extend(experts);
                self.choices.extend(experts.map(|expert| ExpertChoice { span: index, expert }));
            }
        }
        self.results.clear();
        self.results.resize(self.requested.len(), 0.0);
        !self.requested.is_empty()
    }

    fn run_resident_experts(&mut self) {
        for (slot, (&expert, result)) in self.requested.iter().zip(&mut self.results).enumerate() {
            *result = f32::from_bits(hash(self.hidden[slot / TOP_K].to_bits(), expert));
        }
        self.hits.pinned += self.requested.len() as u64;
    }

    fn combine_experts(&mut self) {
        for (hidden, results) in self.hidden.iter_mut().zip(self.results.chunks(TOP_K)) {
            let results = results.iter().map(|result| result.to_bits());
            *hidden = f32::from_bits(combine(hidden.to_bits(), results));
        }
    }
}

/// Samples in the place of each draft, up to the first that differs.
fn read_out(span: &Span<'_>, hidden: &[f32]) -> SpanResult {
    let mut result = SpanResult::default();
    let Some(request) = span.sample() else { return result };
    for (row, hidden) in hidden.iter().enumerate().skip(hidden.len() - 1 - request.num_drafts) {
        let token = Token { id: sample(hidden.to_bits()), ..Token::default() };
        if span.tokens.get(row + 1) != Some(&token.id) {
            result.sampled = Some(token);
            break;
        }
        result.accepted.push(token);
    }
    result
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
        self.share = config.experts.as_ref().map(|share| share.experts.clone());
        self.calls.clear();
        Ok(())
    }

    fn open_kv(&mut self, _: KvType, layout: &CacheLayout) -> Result<Vec<usize>, RunnerError> {
        let is_alike = self.layout.replace(layout.clone()).as_ref() == Some(layout);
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
        Ok(max_passes)
    }

    fn cache_layers(&self) -> Vec<usize> {
        self.kv.keys().copied().collect()
    }

    fn block_bytes(&self, layer: usize, group: u32) -> usize {
        if group == 0 && self.kv.contains_key(&layer) { size_of::<Page>() } else { 0 }
    }

    fn read_block(
        &self,
        layer: usize,
        block: BlockRef,
        bytes: &mut Vec<u8>,
    ) -> Result<(), NoSuchBlock> {
        if !self.page_exists(layer, block) {
            return Err(NoSuchBlock);
        }
        let page = self.kv[&layer].get(&block.block).unwrap_or(&[0; PAGE_TOKENS]);
        bytes.extend(page.iter().flat_map(|kv| kv.to_le_bytes()));
        Ok(())
    }

    fn write_block(
        &mut self,
        layer: usize,
        block: BlockRef,
        bytes: &[u8],
    ) -> Result<(), NoSuchBlock> {
        if !self.page_exists(layer, block) || bytes.len() != size_of::<Page>() {
            return Err(NoSuchBlock);
        }
        let words = bytes.as_chunks().0;
        let page = std::array::from_fn(|row| u32::from_le_bytes(words[row]));
        self.kv.entry(layer).or_default().insert(block.block, page);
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
        Ok(())
    }

    fn resume(&mut self, pass: PassId, layer_limit: usize) -> Result<Yield, RunnerError> {
        let pass = &mut self.passes[pass.0];
        loop {
            if std::mem::take(&mut pass.is_routed) {
                pass.combine_experts();
                pass.layer += 1;
            }
            if pass.layer >= self.layers.end {
                return Ok(Yield::Done);
            } else if pass.layer >= layer_limit {
                return Ok(Yield::Blocked);
            }
            pass.attend(self.kv.get_mut(&pass.layer).ok_or(RunError::ForeignKv)?);
            pass.is_routed = pass.route();
            if !pass.is_routed {
                pass.layer += 1;
            } else if self.share.is_some() {
                return Ok(Yield::NeedsExperts);
            } else {
                pass.run_resident_experts();
            }
        }
    }

    fn frontier(&self, pass: PassId) -> usize {
        let pass = &self.passes[pass.0];
        pass.layer + usize::from(pass.is_routed)
    }

    fn finish(&mut self, pass: PassId, step: &Step<'_>) -> Result<Finished<'_>, RunnerError> {
        let Pass { spans, hidden, choices, hits, .. } = &self.passes[pass.0];
        let output = if self.layers.end == LAYERS {
            let read = |(span, own): (_, &PassSpan)| Ok(read_out(span, &hidden[own.rows.clone()]));
            Output::Tokens(step.spans.iter().zip(spans).map(read).collect())
        } else {
            Output::Activations(hidden)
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
        self.passes[pass.0].task = Some(self.task(selections)?);
        Ok(())
    }

    fn poll(&mut self, pass: PassId) -> Result<bool, RunnerError> {
        let Pass { task, hidden, results, hits, .. } = &mut self.passes[pass.0];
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
