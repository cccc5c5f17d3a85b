//! The LM head, which makes tokens and embeddings of the last layer's output.
//!
//! In a tensor group each rank computes some of the logits, and only rank 0 gets them all. It alone
//! scores, samples and pools.

use std::ops::Range;
use std::sync::Arc;

use covey_backend::{Backend, Projection};

use super::gather::{Gather, Recipients};
use super::load::{Loader, Norm};
use super::program::{BufferId, Plane};
use super::workspace::{HeadPhase, OutputRow, Workspace};
use super::{LoadError, Span, SpanResult};
use crate::sampler::{SampleError, Sampler, Sampling, TokenCount, TokenMask};
use crate::spec::{self, Rank};

/// At most this many rows of logits exist at once. A whole step's would outweigh all other scratch together.
pub const LOGIT_ROWS: usize = 16;

/// The value 1 in the fixed point of pooled sums. A million rows of values up to 2,048 still fit.
const POOLED_UNIT: f32 = (1u64 << 32) as f32;

pub(crate) struct Head<B: Backend> {
    pub(super) norm: Norm<B>,
    pub(super) output: B::Weight,
    gather: Arc<Gather>,
    vocabulary_size: usize,
    divisor: f32,
    soft_cap: Option<f32>,
}

impl<B: Backend> Head<B> {
    /// Loads the whole head.
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Head) -> Result<Self, LoadError> {
        Self::load_share(loader, spec, &Rank::default())
    }

    /// Loads what one rank holds of the head.
    pub fn load_share(
        loader: &mut Loader<'_, B>,
        spec: &spec::Head,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        let logits = Plane::product(BufferId::Logits, &spec.output);
        Ok(Self {
            norm: loader.norm(&spec.norm)?,
            output: loader.matrix(&spec.output.shard(rank))?,
            gather: Gather::new(&[logits], Recipients::First, rank),
            vocabulary_size: spec.output.shape.rows,
            divisor: spec.divisor,
            soft_cap: spec.soft_cap,
        })
    }

    /// Scores, samples and pools, from a residual stream that has been narrowed to the output rows.
    /// It gives nothing if the pass must yield for a gather, and is then called again. Ranks other
    /// than the first end with no results.
    pub fn answer(
        &self,
        backend: &B,
        work: &mut Workspace<B>,
        spans: &[Span<'_>],
    ) -> Option<Vec<Result<SpanResult, SampleError>>> {
        let rank = &self.gather.rank;
        let is_first = rank.index() == 0;
        let rows = work.output_rows.len();
        let group = |first: usize| first..rows.min(first + LOGIT_ROWS);
        let needs_logits = |work: &Workspace<B>, first| {
            work.output_rows[group(first)].iter().any(|row| spans[row.span].pooled_rows() == 0)
        };
        while work.exchange.close() {
            match work.head_phase {
                HeadPhase::Start => {
                    let count = if is_first { spans.len() } else { 0 };
                    work.results = vec![Ok(SpanResult::default()); count];
                    work.head_phase = HeadPhase::Project(0);
                }
                HeadPhase::Project(first) if first >= rows => {
                    work.head_phase = HeadPhase::Start;
                    return Some(std::mem::take(&mut work.results));
                }
                HeadPhase::Project(first) => {
                    self.normalise(backend, work, group(first));
                    if is_first {
                        pool_rows(backend, work, spans, group(first));
                    }
                    work.head_phase = HeadPhase::Sample(first);
                    if needs_logits(work, first) && self.project(backend, work) {
                        break;
                    }
                }
                HeadPhase::Sample(first) => {
                    if is_first && needs_logits(work, first) {
                        self.read_logits(backend, work);
                        self.answer_rows(work, spans, group(first));
                    }
                    if group(first).end == rows {
                        work.head_phase = HeadPhase::Project(rows);
                        continue;
                    }
                    if is_first {
                        choose_next_group(work, group(first).end);
                    }
                    work.head_phase = HeadPhase::Follow(first);
                    if work.exchange.send_choices(1, rank) {
                        break;
                    }
                }
                HeadPhase::Follow(first) => {
                    let chosen = work.exchange.choices[0] as usize;
                    work.head_phase = HeadPhase::Project(chosen.max(group(first).end));
                }
            }
        }
        None
    }

    /// Scores and samples some output rows, whose logits are in the workspace's `host`.
    fn answer_rows(&self, work: &mut Workspace<B>, spans: &[Span<'_>], rows: Range<usize>) {
        let Workspace { output_rows, host, results, sampler, .. } = work;
        let logits = host.chunks(self.vocabulary_size);
        for (&OutputRow { span, offset }, logits) in output_rows[rows].iter().zip(logits) {
            if let Ok(result @ SpanResult { sampled: None, .. }) = &mut results[span]
                && let Err(error) = answer_row(sampler, logits, &spans[span], offset, result)
            {
                results[span] = Err(error);
            }
        }
    }

    /// Puts some rows of the residual stream, after the final norm, in the workspace's `normed`.
    pub fn normalise(&self, backend: &B, work: &mut Workspace<B>, rows: Range<usize>) {
        work.gather_rows.clear();
        work.gather_rows.extend(rows.map(|row| row as u32));
        backend.gather(&work.residual, &work.gather_rows, &mut work.gathered);
        self.norm.apply(backend, &work.gathered, &mut work.normed);
    }

    /// Computes the rank's logits of the workspace's `normed`, and says whether that opened a gather.
    pub fn project(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        backend.matmul(&work.normed, &mut [Projection::new(&self.output, &mut work.logits)]);
        if let Some(cap) = self.soft_cap {
            backend.soft_cap(cap * self.divisor, &mut work.logits);
        }
        work.send(backend, &self.gather)
    }

    /// Puts the logits, once they are whole, in the workspace's `host`.
    pub fn read_logits(&self, backend: &B, Workspace { logits, host, .. }: &mut Workspace<B>) {
        backend.read(logits, host);
        if self.divisor != 1.0 {
            for logit in host {
                *logit /= self.divisor;
            }
        }
    }
}

/// Chooses the first group from the row `next` on that still matters. After a draft that is wrong,
/// the rest of its span counts for nothing.
fn choose_next_group<B: Backend>(work: &mut Workspace<B>, next: usize) {
    let Workspace { output_rows, results, exchange, .. } = work;
    let is_open =
        |row: &OutputRow| matches!(results[row.span], Ok(SpanResult { sampled: None, .. }));
    let groups = output_rows[next..].chunks(LOGIT_ROWS);
    let skipped = groups.take_while(|group| !group.iter().any(is_open)).count();
    exchange.choices.clear();
    exchange.choices.push((next + skipped * LOGIT_ROWS) as u32);
}

/// Adds those of some output rows that are pooled to their spans' sums. The rows are in the
/// workspace's `normed`.
fn pool_rows<B: Backend>(
    backend: &B,
    work: &mut Workspace<B>,
    spans: &[Span<'_>],
    rows: Range<usize>,
) {
    let group = &work.output_rows[rows];
    let is_pooled = |row: &OutputRow| spans[row.span].pooled_rows() > 0;
    if !group.iter().any(is_pooled) {
        return;
    }
    backend.read(&work.normed, &mut work.host);
    for (row, hidden_state) in group.iter().zip(work.host.chunks(work.host.len() / group.len())) {
        if is_pooled(row) {
            pool_row(hidden_state, &mut work.results[row.span]);
        }
    }
}

fn pool_row(row: &[f32], result: &mut Result<SpanResult, SampleError>) {
    match result {
        Ok(SpanResult { pooled, .. }) if row.iter().all(|value| value.is_finite()) => {
            pooled.resize(row.len(), 0);
            for (sum, value) in pooled.iter_mut().zip(row) {
                *sum = sum.wrapping_add((value * POOLED_UNIT) as i64);
            }
        }
        _ => *result = Err(SampleError::NotFinite),
    }
}

fn answer_row(
    sampler: &mut Sampler,
    logits: &[f32],
    span: &Span<'_>,
    offset: usize,
    result: &mut SpanResult,
) -> Result<(), SampleError> {
    let Some(readout) = span.token_readout() else { return Ok(()) };
    if let Some(&next) = readout.scored.get(offset) {
        let top_logprobs = readout.sampling.top_logprobs.unwrap_or(0);
        result.scored.push(sampler.score(logits, next, top_logprobs)?);
    }
    let Some(sample) = &readout.sample else { return Ok(()) };
    let Some(first) = span.first_sampled_row().filter(|&first| offset >= first) else {
        return Ok(());
    };
    let position = span.position + offset as u32 + 1;
    let drafts = &span.tokens[first + 1..=offset];
    let counts = match &sample.penalty_window {
        Some(window) => window.counts(drafts),
        None => with_drafts(&sample.counts, drafts),
    };
    let token = if offset == first {
        sampler.sample(logits, &readout.sampling, &counts, position)?
    } else {
        let sampling = Sampling { token_mask: TokenMask::default(), ..readout.sampling.clone() };
        sampler.sample(logits, &sampling, &counts, position)?
    };
    if span.tokens.get(offset + 1) == Some(&token.id) {
        result.accepted.push(token);
    } else {
        result.sampled = Some(token);
    }
    Ok(())
}

/// The penalties' counts once some drafts have become output. There are none if no penalty is on.
fn with_drafts(counts: &[TokenCount], drafts: &[u32]) -> Vec<TokenCount> {
    if counts.is_empty() {
        return Vec::new();
    }
    let mut counts = counts.to_vec();
    for &token in drafts {
        match counts.iter_mut().find(|count| count.token == token) {
            Some(count) => count.in_output = count.in_output.saturating_add(1),
            None => counts.push(TokenCount { token, in_output: 1 }),
        }
    }
    counts
}
