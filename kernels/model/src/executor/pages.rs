//! A step's block tables in the form that backends take, and attention over one layer's pages.

use std::iter;

use covey_backend::{Attention, Backend, Batch, Packed, PackedShape, Slots};
use covey_cache::BlockTable;

use super::step::Span;

/// A step's spans once for each cache group, with their blocks in that group.
#[derive(Default)]
pub(crate) struct Batches {
    /// The batch of the full group. Every layout has it, so it also gives each span's rows.
    pub all: Batch,
    /// The batches of the groups from 1 on.
    others: Vec<Batch>,
}

impl Batches {
    /// Takes the spans of a new step. Their tables have been checked.
    pub fn fill(&mut self, spans: &[Span<'_>]) {
        let groups = spans.first().map_or(0, |span| span.tables.len());
        if groups > 1 + self.others.len() {
            self.others.resize_with(groups - 1, Batch::default);
        }
        for (group, batch) in iter::once(&mut self.all).chain(&mut self.others).enumerate() {
            batch.clear();
            for span in spans {
                let position = span.position as usize;
                let rows = span.tokens.len();
                match span.tables.get(group) {
                    Some(BlockTable::Pages(table)) => {
                        batch.push_with(position, rows, table.by_tile(), Slots::default());
                    }
                    Some(BlockTable::Slots(slots)) => {
                        batch.push_with(position, rows, iter::repeat(0), *slots);
                    }
                    None => {}
                }
            }
        }
    }

    /// The batch of the cache group with this index.
    pub fn group(&self, group: usize) -> &Batch {
        if group == 0 { &self.all } else { &self.others[group - 1] }
    }
}

/// One attention layer's pools of pages.
pub(crate) struct Pages<'a, B: Backend> {
    /// The float pages: all of the layer's KV, or its exact tail if it also has packed pages.
    pub exact: &'a mut B::Kv,
    pub exact_group: usize,
    pub packed: Option<PackedPool<'a, B>>,
}

/// The pool into which a layer packs each page that fills.
pub(crate) struct PackedPool<'a, B: Backend> {
    pub pages: &'a mut B::PackedKv,
    pub shape: PackedShape,
    pub group: usize,
}

impl<B: Backend> Pages<'_, B> {
    /// Brings keys or queries into the basis in which keys are cached.
    pub fn hadamard_keys(&self, backend: &B, keys: &mut B::Buffer) {
        if let Some(size) = self.packed.as_ref().and_then(|pool| pool.shape.keys.rotation()) {
            backend.hadamard(size, keys);
        }
    }

    /// Brings values into the basis in which they are cached. The transform is its own inverse, so
    /// it also brings attention's results back.
    pub fn hadamard_values(&self, backend: &B, values: &mut B::Buffer) {
        if let Some(size) = self.packed.as_ref().and_then(|pool| pool.shape.values.rotation()) {
            backend.hadamard(size, values);
        }
    }

    /// Stores the step's keys and values, and packs the pages that they fill.
    pub fn append(&mut self, backend: &B, batches: &Batches, keys: &B::Buffer, values: &B::Buffer) {
        let batch = batches.group(self.exact_group);
        backend.append_kv(batch, keys, values, self.exact);
        if let Some(pool) = &mut self.packed {
            let packed = Packed { pages: &mut *pool.pages, batch: batches.group(pool.group) };
            backend.pack_kv(batch, self.exact, packed);
        }
    }

    pub fn attend(
        &self,
        backend: &B,
        attention: Attention,
        batches: &Batches,
        queries: &B::Buffer,
        sinks: Option<&B::Buffer>,
        output: &mut B::Buffer,
    ) {
        let batch = batches.group(self.exact_group);
        let packed = (self.packed.as_ref())
            .map(|pool| Packed { pages: &*pool.pages, batch: batches.group(pool.group) });
        backend.attention(attention, batch, queries, (&*self.exact, packed), sinks, output);
    }
}
