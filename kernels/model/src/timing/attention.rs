//! Measures the time that each cached token adds to a layer, by attending over random KV. It needs no
//! weights.

use std::time::Instant;

use covey_backend::{Attention, Backend, KvShape, KvType, PAGE_TOKENS};
use covey_cache::{BlockTable, CacheGroup, CacheKind, CacheLayout};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::runs::{DepthTime, PREFILL_ROWS, WORKING_SET_BYTES, median_us};
use crate::executor::kv::LayerState;
use crate::executor::pages::Batches;
use crate::spec::{BlockFormat, Mixer, Spec};
use crate::{LoadError, Span};

/// A time at a depth is compared with that at this many pages, which is about what a packed KV type
/// keeps exact.
const SHALLOW_PAGES: usize = 2;

/// Decode is timed at a depth of this many pages, or as many as the memory and the model allow.
const DECODE_PAGES: usize = 64;

/// Prefill is bound by arithmetic, so a smaller depth shows its speed.
const PREFILL_PAGES: usize = 8;

/// The pages that one query reads of an exact tail.
const TAIL_PAGES: u32 = 4;

pub fn measure<B: Backend>(
    backend: &B,
    spec: &Spec,
    mixer: &Mixer,
    kv_type: KvType,
    budget_bytes: u64,
) -> Result<DepthTime, LoadError> {
    let (Some(attention), BlockFormat::Kv(shape)) =
        (mixer.attention(), mixer.exact_state(kv_type.float()).format)
    else {
        return Ok(DepthTime::default());
    };
    let page_bytes: u64 = mixer.states(kv_type).take(1).map(|state| state.size().block_bytes).sum();
    let room_pages = (WORKING_SET_BYTES.min(budget_bytes / 2) / page_bytes.max(1)) as usize;
    let trained_pages = spec.trained_context as usize / PAGE_TOKENS;
    let pages = room_pages.min(trained_pages).clamp(SHALLOW_PAGES + 2, DECODE_PAGES);
    let sequences = (room_pages / pages).clamp(1, spec.layers.len());

    let groups =
        [(CacheKind::Full, (sequences * pages) as u32), (CacheKind::ExactTail, TAIL_PAGES)];
    let groups = groups.map(|(kind, blocks)| CacheGroup { kind, blocks });
    let layout = CacheLayout::new(groups.into()).expect("the full group is first");
    let mut bench = Bench {
        backend,
        attention: Attention { window: None, ..attention },
        shape,
        state: LayerState::new(backend, mixer.states(kv_type), &layout)?,
        batches: Batches::default(),
        pages,
        sequences,
    };
    bench.fill();
    let mut slope = |rows: usize, pages: usize| {
        let added_us = bench.attend_us(rows, pages) - bench.attend_us(rows, SHALLOW_PAGES);
        added_us.max(0.0) / (rows * (pages - SHALLOW_PAGES) * PAGE_TOKENS) as f64
    };
    Ok(DepthTime {
        decode_us: slope(1, pages),
        prefill_us: slope(PREFILL_ROWS, pages.min(PREFILL_PAGES)),
    })
}

/// One layer's KV for several sequences, which stand for a model's layers: each is read in turn, and
/// has left the processor's caches by its next turn.
struct Bench<'a, B: Backend> {
    backend: &'a B,
    attention: Attention,
    shape: KvShape,
    state: LayerState<B>,
    batches: Batches,
    /// The number of pages in each sequence.
    pages: usize,
    sequences: usize,
}

impl<B: Backend> Bench<'_, B> {
    /// Makes one page of random KV, and copies it to the others. A page that was never written would
    /// take no memory, and so no time to read.
    fn fill(&mut self) {
        let backend = self.backend;
        let KvShape { heads, key_size, value_size, values_in_keys, .. } = self.shape;
        let keys = self.noise(PAGE_TOKENS, heads * key_size);
        let values = self.noise(PAGE_TOKENS, heads * value_size);
        // The first page of a sequence is never packed, so this fills the second.
        self.begin(0, PAGE_TOKENS, PAGE_TOKENS);
        let mut pools = self.state.pages();
        pools.append(backend, &self.batches, &keys, if values_in_keys { &keys } else { &values });
        let count = (self.sequences * self.pages) as u32;
        let mut exact_count = count;
        if let Some(packed) = &mut pools.packed {
            exact_count = TAIL_PAGES;
            let mut bytes = Vec::new();
            backend.read_packed(packed.pages, 1, &mut bytes);
            for page in 0..count {
                backend.write_packed(packed.pages, page, &bytes);
            }
        }
        for page in (0..exact_count).filter(|&page| page != 1) {
            backend.copy_page(pools.exact, 1, page);
        }
    }

    /// Returns the time in which the last `rows` tokens of `pages` pages attend.
    fn attend_us(&mut self, rows: usize, pages: usize) -> f64 {
        let backend = self.backend;
        let queries = self.noise(rows, self.attention.heads * self.shape.key_size);
        let mut output = backend.new_buffer();
        let mut host = Vec::new();
        let mut sequence = 0;
        median_us(|| {
            sequence = (sequence + 1) % self.sequences;
            self.begin(sequence, pages * PAGE_TOKENS - rows, rows);
            let start = Instant::now();
            let pools = self.state.pages();
            pools.attend(backend, self.attention, &self.batches, &queries, None, &mut output);
            backend.read(&output, &mut host);
            start.elapsed()
        })
    }

    /// Makes the batches those of `rows` tokens of a sequence.
    fn begin(&mut self, sequence: usize, position: usize, rows: usize) {
        let tiles = 0..self.pages as u32;
        let full: Vec<_> =
            tiles.clone().map(|tile| (sequence * self.pages) as u32 + tile).collect();
        let tail: Vec<_> = tiles.map(|tile| tile % TAIL_PAGES).collect();
        self.batches.fill(&[Span {
            position: position as u32,
            tokens: &vec![0; rows],
            tables: &[BlockTable::pages(&full), BlockTable::pages(&tail)],
            ..Span::default()
        }]);
    }

    fn noise(&self, rows: usize, columns: usize) -> B::Buffer {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(rows as u64);
        let values: Vec<_> = (0..rows * columns).map(|_| rng.random::<f32>() - 0.5).collect();
        let mut buffer = self.backend.new_buffer();
        self.backend.upload(&values, columns, &mut buffer);
        buffer
    }
}
