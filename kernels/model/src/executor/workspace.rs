//! The buffers of a step. They grow to the largest step so far, and are then reused.

use covey_backend::{Backend, Batch, Rope};
use covey_formats::{TensorSource, dequantize};

use super::{RunError, Span};
use crate::sampler::Sampler;
use crate::spec::Embedding;

pub(crate) struct Workspace<B: Backend> {
    pub batch: Batch,
    pub turns: Turns<B>,
    pub residual: B::Buffer,
    /// The input of the part that is running.
    pub normed: B::Buffer,
    pub queries: B::Buffer,
    pub keys: B::Buffer,
    pub values: B::Buffer,
    /// The heads' results.
    pub mixed: B::Buffer,
    pub router_logits: B::Buffer,
    pub routes: B::Routes,
    /// Some rows of another buffer, and which they are.
    pub gathered: B::Buffer,
    pub rows: Vec<u32>,
    /// The span, and the place in it, of each row that gives logits.
    pub asked: Vec<(usize, usize)>,
    pub logits: B::Buffer,
    pub sampler: Sampler,
    /// Values on their way to or from the backend.
    pub host: Vec<f32>,
    embedding_row: Vec<u8>,
}

/// The cosines and sines of a step's positions, worked out once for each distinct rope.
pub(crate) struct Turns<B: Backend> {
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
            batch: Batch::default(),
            turns: Turns { tables: Vec::new(), host: Vec::new() },
            residual: backend.new_buffer(),
            normed: backend.new_buffer(),
            queries: backend.new_buffer(),
            keys: backend.new_buffer(),
            values: backend.new_buffer(),
            mixed: backend.new_buffer(),
            router_logits: backend.new_buffer(),
            routes: B::Routes::default(),
            gathered: backend.new_buffer(),
            rows: Vec::new(),
            asked: Vec::new(),
            logits: backend.new_buffer(),
            sampler: Sampler::default(),
            host: Vec::new(),
            embedding_row: Vec::new(),
        }
    }

    /// Starts a step, whose spans have been checked.
    pub fn begin(&mut self, spans: &[Span<'_>]) {
        self.batch.clear();
        for span in spans {
            self.batch.push(span.position as usize, span.tokens.len(), span.pages);
        }
        self.turns.tables.iter_mut().for_each(|table| table.is_current = false);
    }

    /// Starts the residual stream from the tokens' rows of the table, which is never held.
    pub fn embed(
        &mut self,
        backend: &B,
        source: &dyn TensorSource,
        Embedding { table, scale }: &Embedding,
        spans: &[Span<'_>],
    ) -> Result<(), RunError> {
        let columns = table.shape.columns;
        self.embedding_row.resize(table.shape.row_bytes(), 0);
        self.host.resize(self.batch.rows() * columns, 0.0);
        let tokens = spans.iter().flat_map(|span| span.tokens);
        for (&token, row) in tokens.zip(self.host.chunks_mut(columns)) {
            source.read(
                &table.tensor,
                table.row_offset(token as usize),
                &mut self.embedding_row,
            )?;
            dequantize(table.shape.ty, &self.embedding_row, row)?;
            row.iter_mut().for_each(|value| *value *= scale);
        }
        backend.upload(&self.host, columns, &mut self.residual);
        Ok(())
    }

    /// Narrows the residual stream to the rows that give logits, and says whether there are any.
    pub fn keep_asked(&mut self, backend: &B, spans: &[Span<'_>]) -> bool {
        self.asked.clear();
        self.rows.clear();
        for (index, (span, placed)) in spans.iter().zip(self.batch.spans()).enumerate() {
            self.asked.extend(span.asked().map(|place| (index, place)));
            self.rows.extend(span.asked().map(|place| (placed.rows.start + place) as u32));
        }
        if (1..self.batch.rows()).contains(&self.rows.len()) {
            backend.gather(&self.residual, &self.rows, &mut self.gathered);
            std::mem::swap(&mut self.residual, &mut self.gathered);
        }
        !self.rows.is_empty()
    }

    pub fn read_residual(&mut self, backend: &B) -> &[f32] {
        backend.read(&self.residual, &mut self.host);
        &self.host
    }
}

impl<B: Backend> Turns<B> {
    pub fn of(&mut self, backend: &B, rope: &Rope, batch: &Batch) -> &B::Buffer {
        let known = self.tables.iter().position(|table| table.rope == *rope);
        let index = known.unwrap_or_else(|| {
            let buffer = backend.new_buffer();
            self.tables.push(Table { rope: rope.clone(), buffer, is_current: false });
            self.tables.len() - 1
        });
        let table = &mut self.tables[index];
        if !table.is_current {
            rope.turns(batch.positions(), &mut self.host);
            backend.upload(&self.host, rope.rotated_size(), &mut table.buffer);
            table.is_current = true;
        }
        &table.buffer
    }
}
