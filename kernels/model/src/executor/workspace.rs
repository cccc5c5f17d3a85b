//! The buffers of a forward pass. They grow to the largest step so far, and are then reused.

use std::collections::BTreeMap;
use std::sync::Arc;

use covey_backend::{Backend, Batch, Rope};
use covey_formats::{TensorSource, dequantize};

use super::error::RunError;
use super::expert_rows::ExpertRows;
use super::gather::{Cargo, Exchange, Gather, PartError};
use super::pages::Batches;
use super::program::BufferId;
use super::step::{Span, SpanResult};
use crate::sampler::{SampleError, Sampler};
use crate::spec::{Columns, CrossingKv, Embedding};

/// Every value that one phase leaves for another has a buffer of its own here.
pub(crate) struct Workspace<B: Backend> {
    pub batches: Batches,
    /// The token of each row.
    pub tokens: Vec<u32>,
    pub cos_sin: CosSinCache<B>,
    pub residual: B::Buffer,
    /// The normed input of the mixer or the feed-forward block that is running.
    pub normed: B::Buffer,
    pub queries: B::Buffer,
    pub keys: B::Buffer,
    pub values: B::Buffer,
    /// The result of the mixer's heads, and later that of a feed-forward block that has a post-norm.
    pub block_output: B::Buffer,
    /// The result of a dense MLP beside routed experts, which waits here while the experts run.
    pub dense_output: B::Buffer,
    /// The activations between the halves of the MLP that every token passes, in a tensor group.
    pub dense_hidden: B::Buffer,
    /// The same for the routed experts, with a row for each choice, as `expert_rows` orders them.
    pub expert_hidden: B::Buffer,
    pub expert_rows: ExpertRows,
    pub router_logits: B::Buffer,
    pub exchange: Exchange,
    /// Buffers for values that do not outlive a phase. Each phase names those that it uses.
    pub temporaries: [B::Buffer; 3],
    /// The tokens' rows of the main embedding table, for per-layer embeddings and the MTP head.
    pub embedded: B::Buffer,
    /// The tokens' rows of the running layer's own embedding table.
    pub per_layer_rows: B::Buffer,
    /// This step's keys and values in each layer whose KV crosses a cut.
    pub shared_kv: BTreeMap<usize, SharedKv<B>>,
    pub routes: B::Routes,
    pub predicted_routes: B::Routes,
    /// The rows that `gather_rows` lists, copied from another buffer.
    pub gathered: B::Buffer,
    pub gather_rows: Vec<u32>,
    /// The rows that give logits or are pooled, in order.
    pub output_rows: Vec<OutputRow>,
    /// Whether the residual stream has been narrowed to the output rows.
    pub is_narrowed: bool,
    pub logits: B::Buffer,
    /// Every row after the final norm, which is the MTP head's input.
    pub hidden: B::Buffer,
    pub sampler: Sampler,
    /// What the head does next, and the results that it has so far.
    pub head_phase: HeadPhase,
    pub results: Vec<Result<SpanResult, SampleError>>,
    /// Values on their way to or from the backend.
    pub host: Vec<f32>,
    /// One buffer of shared KV, on its way to the end of `host`.
    host_piece: Vec<f32>,
    embedding_row: Vec<u8>,
}

/// One stretch of the head's work. It takes the output rows in groups, and each phase here has the
/// index of its group's first row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadPhase {
    Start,
    /// Pools the group's rows, and computes the rank's share of their logits.
    Project(usize),
    /// Scores and samples the group's rows on rank 0, which then chooses the next group.
    Sample(usize),
    /// Goes to the group that rank 0 chose.
    Follow(usize),
}

/// A row whose final hidden state a span needs.
#[derive(Clone, Copy)]
pub(crate) struct OutputRow {
    /// The index of the span in the step.
    pub span: usize,
    /// The index of the row's token in the span.
    pub offset: usize,
}

pub(crate) struct SharedKv<B: Backend> {
    pub keys: B::Buffer,
    pub values: B::Buffer,
}

/// The cosines and sines of a step's positions, worked out once for each distinct rope.
pub(crate) struct CosSinCache<B: Backend> {
    tables: Vec<CosSinTable<B>>,
    host: Vec<f32>,
}

struct CosSinTable<B: Backend> {
    rope: Rope,
    buffer: B::Buffer,
    /// Whether the buffer holds the positions of the running step.
    is_current: bool,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B) -> Self {
        Self {
            batches: Default::default(),
            tokens: Vec::new(),
            cos_sin: CosSinCache { tables: Vec::new(), host: Vec::new() },
            residual: backend.new_buffer(),
            normed: backend.new_buffer(),
            queries: backend.new_buffer(),
            keys: backend.new_buffer(),
            values: backend.new_buffer(),
            block_output: backend.new_buffer(),
            dense_output: backend.new_buffer(),
            dense_hidden: backend.new_buffer(),
            expert_hidden: backend.new_buffer(),
            expert_rows: ExpertRows::default(),
            router_logits: backend.new_buffer(),
            exchange: Exchange::default(),
            temporaries: std::array::from_fn(|_| backend.new_buffer()),
            embedded: backend.new_buffer(),
            per_layer_rows: backend.new_buffer(),
            shared_kv: BTreeMap::new(),
            routes: B::Routes::default(),
            predicted_routes: B::Routes::default(),
            gathered: backend.new_buffer(),
            gather_rows: Vec::new(),
            output_rows: Vec::new(),
            is_narrowed: false,
            logits: backend.new_buffer(),
            hidden: backend.new_buffer(),
            sampler: Sampler::default(),
            head_phase: HeadPhase::Start,
            results: Vec::new(),
            host: Vec::new(),
            host_piece: Vec::new(),
            embedding_row: Vec::new(),
        }
    }

    /// Starts a step, whose spans have been checked.
    pub fn begin(&mut self, spans: &[Span<'_>]) {
        self.batches.fill(spans);
        self.tokens.clear();
        self.output_rows.clear();
        self.is_narrowed = false;
        self.head_phase = HeadPhase::Start;
        for (index, span) in spans.iter().enumerate() {
            self.tokens.extend(span.tokens);
            self.output_rows.extend(span.asked().map(|offset| OutputRow { span: index, offset }));
        }
        for table in &mut self.cos_sin.tables {
            table.is_current = false;
        }
    }

    /// Whether any row is left to compute.
    pub fn has_rows(&self) -> bool {
        if self.is_narrowed { !self.output_rows.is_empty() } else { !self.tokens.is_empty() }
    }

    /// The index of the span that each row of the residual stream belongs to.
    pub fn row_spans(&self) -> impl Iterator<Item = usize> {
        let all = self.batches.all.spans().enumerate();
        let all = all.flat_map(|(index, span)| span.rows.map(move |_| index));
        let kept = self.output_rows.iter().map(|row| row.span);
        let (all, kept) = if self.is_narrowed { (None, Some(kept)) } else { (Some(all), None) };
        all.into_iter().flatten().chain(kept.into_iter().flatten())
    }

    /// Fills a buffer with the tokens' rows of an embedding table. A table is never held in memory.
    pub fn embed(
        &mut self,
        backend: &B,
        source: &dyn TensorSource,
        Embedding { table, scale }: &Embedding,
        buffer: fn(&mut Self) -> &mut B::Buffer,
    ) -> Result<(), RunError> {
        let columns = table.shape.columns;
        self.embedding_row.resize(table.shape.row_bytes(), 0);
        self.host.resize(self.tokens.len() * columns, 0.0);
        for (&token, row) in self.tokens.iter().zip(self.host.chunks_mut(columns)) {
            table.read(source, token as usize..token as usize + 1, &mut self.embedding_row)?;
            dequantize(table.shape.ty, &self.embedding_row, row)?;
            for value in row {
                *value *= scale;
            }
        }
        let host = std::mem::take(&mut self.host);
        backend.upload(&host, columns, buffer(self));
        self.host = host;
        Ok(())
    }

    /// Narrows the residual stream to the output rows.
    pub fn keep_output_rows(&mut self, backend: &B) {
        self.is_narrowed = true;
        if self.output_rows.is_empty() || self.output_rows.len() == self.tokens.len() {
            return;
        }
        let batch = &self.batches.all;
        let index = |row: &OutputRow| (batch.span(row.span).rows.start + row.offset) as u32;
        self.gather_rows.clear();
        self.gather_rows.extend(self.output_rows.iter().map(index));
        self.gather_residual(backend);
    }

    /// Narrows the residual stream to the rows that `gather_rows` lists.
    pub fn gather_residual(&mut self, backend: &B) {
        backend.gather(&self.residual, &self.gather_rows, &mut self.gathered);
        std::mem::swap(&mut self.residual, &mut self.gathered);
    }

    /// Sets aside the keys and values that `layer` has just made.
    pub fn share_kv(&mut self, backend: &B, layer: usize) {
        let empty = || SharedKv { keys: backend.new_buffer(), values: backend.new_buffer() };
        let shared = self.shared_kv.entry(layer).or_insert_with(empty);
        std::mem::swap(&mut shared.keys, &mut self.keys);
        std::mem::swap(&mut shared.values, &mut self.values);
    }

    /// Takes in what [`read_activations`](Self::read_activations) gave on the stage before.
    pub fn upload_activations(
        &mut self,
        backend: &B,
        activations: &[f32],
        hidden_size: usize,
        crossing: &[CrossingKv],
    ) {
        let rows = self.tokens.len();
        let mut rest = activations;
        let mut upload = |width, buffer: &mut B::Buffer| {
            let (plane, after) = rest.split_at(rows * width);
            backend.upload(plane, width, buffer);
            rest = after;
        };
        upload(hidden_size, &mut self.residual);
        for &CrossingKv { layer, width } in crossing {
            upload(width, &mut self.keys);
            upload(width, &mut self.values);
            self.share_kv(backend, layer);
        }
    }

    /// Reads all rows of the residual stream, and then all rows of the keys and of the values of
    /// each layer whose KV crosses the cut.
    pub fn read_activations(&mut self, backend: &B, crossing: &[CrossingKv]) -> &[f32] {
        backend.read(&self.residual, &mut self.host);
        for CrossingKv { layer, .. } in crossing {
            let SharedKv { keys, values } = &self.shared_kv[layer];
            for buffer in [keys, values] {
                backend.read(buffer, &mut self.host_piece);
                self.host.extend(&self.host_piece);
            }
        }
        &self.host
    }
}

/// The workspace's part in a tensor group's gathers.
impl<B: Backend> Workspace<B> {
    fn buffer(&mut self, id: BufferId) -> (&mut B::Buffer, &mut Exchange) {
        let buffer = match id {
            BufferId::Residual => &mut self.residual,
            BufferId::Normed => &mut self.normed,
            BufferId::Queries => &mut self.queries,
            BufferId::Keys => &mut self.keys,
            BufferId::Values => &mut self.values,
            BufferId::BlockOutput => &mut self.block_output,
            BufferId::DenseOutput => &mut self.dense_output,
            BufferId::DenseHidden => &mut self.dense_hidden,
            BufferId::ExpertHidden => &mut self.expert_hidden,
            BufferId::RouterLogits => &mut self.router_logits,
            BufferId::Logits => &mut self.logits,
        };
        (buffer, &mut self.exchange)
    }

    /// Starts to make a gather's buffers whole, and says whether that takes other ranks. Each buffer
    /// gets its whole shape, with only this rank's columns filled.
    pub fn send(&mut self, backend: &B, gather: &Arc<Gather>) -> bool {
        if gather.rank.is_alone() {
            return false;
        }
        let rank = gather.rank.index();
        let mut tokens = 0;
        for plane in &gather.planes {
            let (buffer, Exchange { part, .. }) = self.buffer(plane.buffer);
            let start = part.bytes().len();
            tokens = plane.encode(backend, buffer, rank, part);
            if gather.is_recipient() {
                plane.decode(backend, &part.bytes()[start..], rank, tokens, buffer);
            }
        }
        self.exchange.open(Cargo::Columns { gather: Arc::clone(gather), tokens }, &gather.rank);
        true
    }

    /// Takes in another rank's part of the open gather.
    pub fn receive(&mut self, backend: &B, rank: usize, mut part: &[u8]) -> Result<(), PartError> {
        if let Cargo::Columns { gather, tokens } = self.exchange.accept(rank, part)? {
            for plane in &gather.planes {
                let (own, rest) = part.split_at(plane.part_bytes(rank, tokens));
                plane.decode(backend, own, rank, tokens, self.buffer(plane.buffer).0);
                part = rest;
            }
        }
        Ok(())
    }
}

/// Returns a buffer with some columns of `whole`, which is `part` unless they are all of them.
pub(crate) fn columns_of<'a, B: Backend>(
    backend: &B,
    columns: &Columns,
    whole: &'a B::Buffer,
    part: &'a mut B::Buffer,
    host: &mut Vec<f32>,
) -> &'a B::Buffer {
    if columns.is_whole() {
        return whole;
    }
    backend.view(whole, |values| columns.pick(values, host));
    backend.upload(host, columns.count(), part);
    part
}

/// Leaves only some columns in a buffer, and overwrites `host`.
pub(crate) fn keep_columns<B: Backend>(
    backend: &B,
    columns: &Columns,
    buffer: &mut B::Buffer,
    host: &mut Vec<f32>,
) {
    if !columns.is_whole() {
        backend.view(buffer, |values| columns.pick(values, host));
        backend.upload(host, columns.count(), buffer);
    }
}

impl<B: Backend> CosSinCache<B> {
    /// The table of `rope` at the positions of `batch`.
    pub fn of(&mut self, backend: &B, rope: &Rope, batch: &Batch) -> &B::Buffer {
        let known = self.tables.iter().position(|table| table.rope == *rope);
        let index = known.unwrap_or_else(|| {
            let buffer = backend.new_buffer();
            self.tables.push(CosSinTable { rope: rope.clone(), buffer, is_current: false });
            self.tables.len() - 1
        });
        let table = &mut self.tables[index];
        if !table.is_current {
            rope.cos_sin(batch.positions(), &mut self.host);
            backend.upload(&self.host, rope.rotated_size(), &mut table.buffer);
            table.is_current = true;
        }
        &table.buffer
    }
}
