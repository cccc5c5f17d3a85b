//! Runs whole synthetic models in every way that must not change a bit.

mod costs;
mod group;
mod invariance;
mod layouts;
mod ranks;
mod refusals;

use std::ops::ControlFlow;
use std::sync::Arc;

use covey_backend::{Backend, KvType, PAGE_TOKENS, Slots};
use covey_cache::{BlockCopy, CacheGroup, CacheKind};
use covey_cpu::{Cpu, Isa};
use covey_formats::TensorSource;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::synthetic::VOCABULARY_SIZE;
use crate::*;

const LIMITS: ExecutorConfig =
    ExecutorConfig { max_rows: 512, context: 512, experts: ExpertLocation::WithLayer, mtp: false };
const PAGES: u32 = 8;

/// A full group, a group of slots and, if `has_window`, a group for windowed layers.
fn layout(has_window: bool) -> CacheLayout {
    let window = has_window.then_some(CacheKind::Window { tokens: u32::MAX });
    let kinds = [CacheKind::Full, CacheKind::Slot].into_iter().chain(window);
    CacheLayout::new(kinds.map(|kind| CacheGroup { kind, blocks: PAGES }).collect()).unwrap()
}

fn cpu(threads: usize) -> Arc<Cpu> {
    Arc::new(Cpu::new(threads, Isa::best()).unwrap())
}

fn build(recipe: &Synthetic) -> Arc<dyn TensorSource> {
    Arc::new(recipe.build().unwrap())
}

fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    (0..count).map(|_| rng.random_range(0..VOCABULARY_SIZE)).collect()
}

/// A text whose every token but the first is scored, and the state that it has been given.
struct Sequence {
    tokens: Vec<u32>,
    pages: Vec<u32>,
    slots: Slots,
    position: usize,
    scores: Vec<Token>,
}

impl Sequence {
    /// Sequences of different numbers have different pages, in no natural order.
    fn new(number: u32, tokens: &[u32]) -> Self {
        assert!(tokens.len() <= 2 * PAGE_TOKENS);
        let pages = vec![2 * number + 1, 2 * number];
        Self {
            tokens: tokens.to_vec(),
            pages,
            slots: Slots { from: number, to: number, ..Slots::default() },
            position: 0,
            scores: Vec::new(),
        }
    }

    fn left(&self) -> usize {
        self.tokens.len() - 1 - self.position
    }

    /// The sequence's tables for [`layout`]. The last is that of the window group.
    fn tables(&self) -> [BlockTable<'_>; 3] {
        let pages = BlockTable::pages(&self.pages);
        [pages, BlockTable::Slots(self.slots), pages]
    }

    fn span<'a>(&'a self, rows: usize, tables: &'a [BlockTable<'a>]) -> Span<'a> {
        let start = self.position;
        let end = self.position + rows.min(self.left());
        Span {
            position: start as u32,
            tokens: &self.tokens[start..end],
            tables,
            readout: Readout::score(&self.tokens[start + 1..=end], 2),
            ..Span::default()
        }
    }
}

struct Pipeline<B: Backend>(Vec<(Executor<B>, KvStore<B>)>, ForwardPass<B>);

impl<B: Backend> Pipeline<B> {
    /// Loads a pipeline in which a new stage begins at each of `cuts`.
    fn new(backend: &Arc<B>, model: &Arc<dyn TensorSource>, cuts: &[usize]) -> Self {
        Self::with_layout(backend, model, cuts, &layout(true))
    }

    fn with_layout(
        backend: &Arc<B>,
        model: &Arc<dyn TensorSource>,
        cuts: &[usize],
        layout: &CacheLayout,
    ) -> Self {
        let count = Spec::from_header(model.header()).unwrap().layers.len();
        let edges = [&[0], cuts, &[count]].concat();
        let stage = |edges: &[usize]| {
            let mut executor = Executor::new(backend.clone(), model.clone(), LIMITS).unwrap();
            executor.load(edges[0]..edges[1], |_, _| ControlFlow::Continue(())).unwrap();
            let kv = executor.new_kv(KvType::F16, layout).unwrap();
            (executor, kv)
        };
        Self(edges.windows(2).map(stage).collect(), ForwardPass::new(backend))
    }

    fn run(&mut self, step: Step<'_>) -> Result<Vec<SpanResult>, RunError> {
        let mut activations = Vec::new();
        for (executor, kv) in &mut self.0 {
            match executor.run(kv, &Step { activations: &activations, ..step }, &mut self.1)? {
                Output::Activations(values) => activations = values.to_vec(),
                Output::Tokens(all) => return Ok(all.into_iter().map(Result::unwrap).collect()),
            }
        }
        unreachable!("the last stage gives tokens")
    }

    /// Runs one step, with up to the given number of rows of each sequence that has any left.
    fn advance(&mut self, sequences: &mut [(&mut Sequence, usize)]) {
        let unfinished = sequences.iter().filter(|(sequence, _)| sequence.left() > 0);
        let groups = self.0[0].1.layout().groups().len();
        let tables: Vec<_> = unfinished.clone().map(|(sequence, _)| sequence.tables()).collect();
        let spans: Vec<_> = (unfinished.zip(&tables))
            .map(|((sequence, rows), tables)| sequence.span(*rows, &tables[..groups]))
            .collect();
        let results = self.run(Step { spans: &spans, ..Step::default() }).unwrap();
        let unfinished = sequences.iter_mut().filter(|(sequence, _)| sequence.left() > 0);
        for ((sequence, _), result) in unfinished.zip(results) {
            sequence.position += result.scored.len();
            sequence.slots.from = sequence.slots.to;
            sequence.scores.extend(result.scored);
        }
    }

    fn finish(&mut self, mut sequence: Sequence, chunk: usize) -> Vec<Token> {
        while sequence.left() > 0 {
            self.advance(&mut [(&mut sequence, chunk)]);
        }
        sequence.scores
    }

    fn score(&mut self, tokens: &[u32], chunk: usize) -> Vec<Token> {
        self.finish(Sequence::new(0, tokens), chunk)
    }
}
