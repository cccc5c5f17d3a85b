//! One attention layer's KV on a backend, packed or not, and the tables that say which page is whose.

use std::iter;

use covey_backend::{Attention, Backend, Batch, PAGE_TOKENS, Packed, PackedShape};

use super::Span;

/// A step's spans, with their pages in each pool.
#[derive(Default)]
pub(crate) struct Batches {
    pub all: Batch,
    windowed: Batch,
    tail: Batch,
}

impl Batches {
    pub fn fill(&mut self, spans: &[Span<'_>]) {
        [&mut self.all, &mut self.windowed, &mut self.tail].into_iter().for_each(Batch::clear);
        for span in spans {
            let position = span.position as usize;
            let rows = span.tokens.len();
            self.all.push_with(position, rows, span.pages.iter().copied(), span.slots);
            // The pages before those listed are never read, but for the first of a tail.
            let mut push = |batch: fn(&mut Self) -> &mut Batch, first, listed: &[u32]| {
                let behind = (position + rows).div_ceil(PAGE_TOKENS).saturating_sub(listed.len());
                let pages = iter::repeat_n(first, behind).chain(listed.iter().copied());
                batch(self).push_with(position, rows, pages, span.slots);
            };
            push(|all| &mut all.windowed, 0, span.window_pages);
            push(|all| &mut all.tail, span.first_tail_page, span.tail_pages);
        }
    }

    fn paged(&self, is_windowed: bool) -> &Batch {
        if is_windowed { &self.windowed } else { &self.all }
    }
}

/// One layer's pages, for all sequences.
pub(crate) struct Pages<B: Backend> {
    /// All of them, or the tail of those that are packed.
    pub exact: B::Kv,
    pub packed: Option<(B::PackedKv, PackedShape)>,
    /// Whether the main pool's pages are a span's window pages.
    pub is_windowed: bool,
}

impl<B: Backend> Pages<B> {
    /// Brings keys or queries into the basis in which keys are cached.
    pub fn hadamard_keys(&self, backend: &B, keys: &mut B::Buffer) {
        let size = self.packed.as_ref().and_then(|(_, shape)| shape.keys.rotation());
        size.into_iter().for_each(|size| backend.hadamard(size, keys));
    }

    /// The same for values, and back again for their sums.
    pub fn hadamard_values(&self, backend: &B, values: &mut B::Buffer) {
        let size = self.packed.as_ref().and_then(|(_, shape)| shape.values.rotation());
        size.into_iter().for_each(|size| backend.hadamard(size, values));
    }

    pub fn append(&mut self, backend: &B, batches: &Batches, keys: &B::Buffer, values: &B::Buffer) {
        let batch = batches.paged(self.is_windowed);
        let Some((pages, _)) = &mut self.packed else {
            return backend.append_kv(batch, keys, values, &mut self.exact);
        };
        backend.append_kv(&batches.tail, keys, values, &mut self.exact);
        backend.pack_kv(&batches.tail, &self.exact, Packed { pages, batch });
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
        let batch = batches.paged(self.is_windowed);
        let packed = self.packed.as_ref().map(|(pages, _)| Packed { pages, batch });
        let batch = if packed.is_some() { &batches.tail } else { batch };
        backend.attention(attention, batch, queries, (&self.exact, packed), sinks, output);
    }
}
