//! The buffers of a step. They grow to the largest step so far, and are then reused.

use std::collections::BTreeMap;

use covey_backend::{Backend, Batch, Rope};
use covey_formats::{TensorSource, dequantize};

use super::pages::Batches;
use super::{RunError, Span};
use crate::sampler::Sampler;
use crate::spec::Embedding;

pub(crate) struct Workspace<B: Backend> {
    pub batches: Batches,
    pub cos_sin: CosSinCache<B>,
    pub residual: B::Buffer,
    /// The input of the part that is running.
    pub normed: B::Buffer,
    pub queries: B::Buffer,
    pub keys: B::Buffer,
    pub values: B::Buffer,
    /// The heads' results.
    pub mixed: B::Buffer,
    /// For what a part needs between two of its operations.
    pub spare: [B::Buffer; 3],
    /// The tokens' rows of the main table and of the running layer's own, where layers have one.
    pub embedded: B::Buffer,
    pub per_layer_rows: B::Buffer,
    /// The keys and values of the layers that later ones read.
    pub shared_kv: BTreeMap<usize, [B::Buffer; 2]>,
    pub routes: B::Routes,
    pub guessed: B::Routes,
    /// A row for each of the routes' choices, from experts that are outside.
    pub expert_results: Vec<f32>,
    /// Some rows of another buffer, and which they are.
    pub gathered: B::Buffer,
    pub rows: Vec<u32>,
    /// The span, and the place in it, of each row that gives logits.
    pub asked: Vec<(usize, usize)>,
    pub logits: B::Buffer,
    /// Every row after the final norm, where an MTP head needs that.
    pub hidden: B::Buffer,
    pub sampler: Sampler,
    /// Values on their way to or from the backend.
    pub host: Vec<f32>,
    piece: Vec<f32>,
    embedding_row: Vec<u8>,
}

/// The cosines and sines of a step's positions, worked out once for each distinct rope.
pub(crate) struct CosSinCache<B: Backend> {
    tables: Vec<Table<B>>,
    host: Vec<f32>,
}

struct Table<B: Backend> {
    rope: Rope,
    buffer: B::Buffer,
    is_current: bool,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B) -> Self {
        Self {
            batches: Default::default(),
            cos_sin: CosSinCache { tables: Vec::new(), host: Vec::new() },
            residual: backend.new_buffer(),
            normed: backend.new_buffer(),
            queries: backend.new_buffer(),
            keys: backend.new_buffer(),
            values: backend.new_buffer(),
            mixed: backend.new_buffer(),
            spare: [(); 3].map(|()| backend.new_buffer()),
            embedded: backend.new_buffer(),
            per_layer_rows: backend.new_buffer(),
            shared_kv: BTreeMap::new(),
            routes: B::Routes::default(),
            guessed: B::Routes::default(),
            expert_results: Vec::new(),
            gathered: backend.new_buffer(),
            rows: Vec::new(),
            asked: Vec::new(),
            logits: backend.new_buffer(),
            hidden: backend.new_buffer(),
            sampler: Sampler::default(),
            host: Vec::new(),
            piece: Vec::new(),
            embedding_row: Vec::new(),
        }
    }

    /// Starts a step, whose spans have been checked.
    pub fn begin(&mut self, spans: &[Span<'_>]) {
        self.batches.fill(spans);
        self.cos_sin.tables.iter_mut().for_each(|table| table.is_current = false);
    }

    /// Fills a buffer with the tokens' rows of a table, which is never held.
    pub fn embed(
        &mut self,
        backend: &B,
        source: &dyn TensorSource,
        Embedding { table, scale }: &Embedding,
        spans: &[Span<'_>],
        buffer: fn(&mut Self) -> &mut B::Buffer,
    ) -> Result<(), RunError> {
        let columns = table.shape.columns;
        self.embedding_row.resize(table.shape.row_bytes(), 0);
        self.host.resize(self.batches.all.rows() * columns, 0.0);
        let tokens = spans.iter().flat_map(|span| span.tokens);
        for (&token, row) in tokens.zip(self.host.chunks_mut(columns)) {
            table.read(source, token as usize..token as usize + 1, &mut self.embedding_row)?;
            dequantize(table.shape.ty, &self.embedding_row, row)?;
            row.iter_mut().for_each(|value| *value *= scale);
        }
        let host = std::mem::take(&mut self.host);
        backend.upload(&host, columns, buffer(self));
        self.host = host;
        Ok(())
    }

    /// Narrows the residual stream to the rows that give logits, and says whether there are any.
    pub fn keep_asked(&mut self, backend: &B, spans: &[Span<'_>]) -> bool {
        self.asked.clear();
        self.rows.clear();
        for (index, (span, placed)) in spans.iter().zip(self.batches.all.spans()).enumerate() {
            self.asked.extend(span.asked().map(|place| (index, place)));
            self.rows.extend(span.asked().map(|place| (placed.rows.start + place) as u32));
        }
        if (1..self.batches.all.rows()).contains(&self.rows.len()) {
            backend.gather(&self.residual, &self.rows, &mut self.gathered);
            std::mem::swap(&mut self.residual, &mut self.gathered);
        }
        !self.rows.is_empty()
    }

    /// Keeps the keys and values that this layer has just made.
    pub fn share_kv(&mut self, backend: &B, layer: usize) {
        let [keys, values] =
            self.shared_kv.entry(layer).or_insert_with(|| [(); 2].map(|()| backend.new_buffer()));
        std::mem::swap(keys, &mut self.keys);
        std::mem::swap(values, &mut self.values);
    }

    /// Takes in what [`leave`](Self::leave) gave.
    pub fn enter(
        &mut self,
        backend: &B,
        values: &[f32],
        width: usize,
        crossing: &[(usize, usize)],
    ) {
        let rows = self.batches.all.rows();
        let mut rest = values;
        let mut upload = |width, buffer: &mut B::Buffer| {
            let (plane, after) = rest.split_at(rows * width);
            backend.upload(plane, width, buffer);
            rest = after;
        };
        upload(width, &mut self.residual);
        for &(layer, width) in crossing {
            upload(width, &mut self.keys);
            upload(width, &mut self.values);
            self.share_kv(backend, layer);
        }
    }

    /// All rows of the residual stream, and then of the keys and of the values of each layer that
    /// crosses the cut.
    pub fn leave(&mut self, backend: &B, crossing: &[(usize, usize)]) -> &[f32] {
        backend.read(&self.residual, &mut self.host);
        for buffer in crossing.iter().flat_map(|(layer, _)| &self.shared_kv[layer]) {
            backend.read(buffer, &mut self.piece);
            self.host.extend(&self.piece);
        }
        &self.host
    }
}

impl<B: Backend> CosSinCache<B> {
    pub fn of(&mut self, backend: &B, rope: &Rope, batch: &Batch) -> &B::Buffer {
        let known = self.tables.iter().position(|table| table.rope == *rope);
        let index = known.unwrap_or_else(|| {
            let buffer = backend.new_buffer();
            self.tables.push(Table { rope: rope.clone(), buffer, is_current: false });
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
