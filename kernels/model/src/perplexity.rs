//! How well a model predicts a text, and how far a KV type moves its predictions from another's.

use covey_backend::{Backend, KvType, PAGE_TOKENS};
use covey_cache::{BlockTable, CacheGroup, CacheKind, CacheLayout, PageTable, Slots};

use crate::executor::head::LOGIT_ROWS;
use crate::{Executor, ForwardPass, KvStore, LoadError, Readout, RunError, Span, Step};

/// Scores passages with a whole model. It holds one passage's KV, and logits for a few rows.
pub struct Scorer<'a, B: Backend> {
    executor: &'a Executor<B>,
    runs: Vec<(KvStore<B>, ForwardPass<B>)>,
    scores: Vec<Scores>,
    /// Whether the last run is a reference with which the others are compared.
    has_reference: bool,
}

/// One KV type's scores, summed over every token but the first of each passage.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// The number of tokens that were scored.
    pub tokens: u64,
    /// The total negative log-likelihood of those tokens.
    pub loss: f64,
    /// For each token, the KL divergence of this type's prediction from the reference's.
    pub divergences: Vec<f32>,
    /// The number of tokens for which this type's likeliest token is the reference's.
    pub agreements: u64,
}

impl Scores {
    /// The exponential of the mean loss.
    pub fn perplexity(&self) -> f64 {
        libm::exp(self.loss / self.tokens as f64)
    }
}

/// The exact tail has a page for the first tile, and a ring for the tile before a step of `rows`
/// tokens and those that the step touches.
fn tail_pages(rows: usize) -> u32 {
    rows.div_ceil(PAGE_TOKENS) as u32 + 3
}

impl<'a, B: Backend> Scorer<'a, B> {
    /// Makes a scorer for these KV types, and perhaps a reference type to compare them with. The
    /// executor must hold every layer.
    pub fn new(
        backend: &B,
        executor: &'a Executor<B>,
        types: &[KvType],
        against: Option<KvType>,
    ) -> Result<Self, LoadError> {
        let config = executor.config();
        let pages = (config.context as usize).div_ceil(PAGE_TOKENS);
        let groups = vec![
            CacheGroup { kind: CacheKind::Full, blocks: pages as u32 },
            CacheGroup { kind: CacheKind::ExactTail, blocks: tail_pages(config.max_rows) },
            CacheGroup { kind: CacheKind::Slot, blocks: 1 },
        ];
        let layout = CacheLayout::new(groups).expect("the full group comes first");
        let run = |ty| Ok((executor.new_kv(ty, &layout)?, ForwardPass::new(backend)));
        let runs: Vec<_> =
            types.iter().copied().chain(against).map(run).collect::<Result<_, LoadError>>()?;
        let scores = vec![Scores::default(); runs.len()];
        Ok(Self { executor, runs, scores, has_reference: against.is_some() })
    }

    /// The scores so far, for each KV type and then for the reference.
    pub fn scores(&self) -> &[Scores] {
        &self.scores
    }

    /// Scores a passage that fits the executor's context.
    pub fn score(&mut self, tokens: &[u32]) -> Result<(), RunError> {
        let Some((kv, _)) = self.runs.first() else { return Ok(()) };
        let rows = self.executor.config().max_rows;
        let pages: Vec<u32> = (0..kv.layout().kv_pages()).collect();
        let ring = |&tile: &u32| if tile == 0 { 0 } else { 1 + tile % (tail_pages(rows) - 1) };
        let tails: Vec<u32> = pages.iter().map(ring).collect();
        for start in (0..tokens.len().saturating_sub(1)).step_by(rows) {
            let end = (start + rows).min(tokens.len() - 1);
            let skipped = CacheKind::ExactTail.first_tile_read(start);
            let tail = tails.get(skipped..end.div_ceil(PAGE_TOKENS)).unwrap_or_default();
            let tables = [
                BlockTable::pages(&pages),
                BlockTable::Pages(PageTable { skipped: skipped as u32, sink: 0, pages: tail }),
                BlockTable::Slots(Slots::default()),
            ];
            let span = Span {
                position: start as u32,
                tokens: &tokens[start..end],
                tables: &tables,
                readout: Readout::score(&tokens[start + 1..=end], 0),
                ..Span::default()
            };
            self.run(span)?;
        }
        Ok(())
    }

    fn run(&mut self, span: Span<'_>) -> Result<(), RunError> {
        let executor = self.executor;
        let scored = span.scored();
        let spans = [span];
        let step = Step { spans: &spans, ..Step::default() };
        let size = executor.spec().vocabulary_size();
        for (kv, pass) in &mut self.runs {
            executor.run_layers(kv, &step, pass)?;
        }
        for (first, tokens) in (0..).step_by(LOGIT_ROWS).zip(scored.chunks(LOGIT_ROWS)) {
            let each = self
                .runs
                .iter_mut()
                .map(|(_, pass)| executor.logits(pass, first..first + tokens.len()));
            let logits = each.collect::<Result<Vec<_>, _>>()?;
            for (row, &token) in tokens.iter().enumerate() {
                let rows: Vec<_> =
                    logits.iter().map(|all| Row::new(&all[row * size..][..size])).collect();
                for (scores, row) in self.scores.iter_mut().zip(&rows) {
                    scores.tokens += 1;
                    scores.loss -= row.logprob(token as usize);
                }
                if self.has_reference
                    && let Some((reference, others)) = rows.split_last()
                {
                    reference.compare(others, &mut self.scores);
                }
            }
        }
        Ok(())
    }
}

struct Row<'a> {
    logits: &'a [f32],
    best: usize,
    /// The logarithm of the sum of the logits' exponentials.
    log_total: f64,
}

impl<'a> Row<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let best =
            (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
        let total: f64 =
            logits.iter().map(|logit| f64::from(libm::expf(logit - logits[best]))).sum();
        Self { logits, best, log_total: f64::from(logits[best]) + libm::log(total) }
    }

    fn logprob(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }

    fn compare(&self, others: &[Row<'_>], scores: &mut [Scores]) {
        let probabilities: Vec<_> =
            (0..self.logits.len()).map(|at| libm::expf(self.logprob(at) as f32)).collect();
        for (other, scores) in others.iter().zip(scores) {
            let term = |(at, &probability): (usize, &f32)| {
                f64::from(probability) * (self.logprob(at) - other.logprob(at))
            };
            scores
                .divergences
                .push(probabilities.iter().enumerate().map(term).sum::<f64>().abs() as f32);
            scores.agreements += u64::from(other.best == self.best);
        }
    }
}
