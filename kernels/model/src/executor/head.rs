//! The LM head, which makes tokens and embeddings of the last layer's output.

use std::ops::Range;

use covey_backend::{Backend, Projection};

use super::load::{Loader, Norm};
use super::workspace::{OutputRow, Workspace};
use super::{LoadError, Span, SpanResult};
use crate::sampler::{SampleError, Sampler, Sampling, TokenCount, TokenMask};
use crate::spec;

/// At most this many rows of logits exist at once. A whole step's would outweigh all other scratch together.
pub const LOGIT_ROWS: usize = 16;

/// The value 1 in the fixed point of pooled sums. A million rows of values up to 2,048 still fit.
const POOLED_UNIT: f32 = (1u64 << 32) as f32;

pub(crate) struct Head<B: Backend> {
    pub(super) norm: Norm<B>,
    output: B::Weight,
    vocabulary_size: usize,
    divisor: f32,
    soft_cap: Option<f32>,
}

impl<B: Backend> Head<B> {
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Head) -> Result<Self, LoadError> {
        Ok(Self {
            norm: loader.norm(&spec.norm)?,
            output: loader.matrix(&spec.output)?,
            vocabulary_size: spec.output.shape.rows,
            divisor: spec.divisor,
            soft_cap: spec.soft_cap,
        })
    }

    /// Scores, samples and pools, from a residual stream that has been narrowed to the output rows.
    pub fn answer(
        &self,
        backend: &B,
        work: &mut Workspace<B>,
        spans: &[Span<'_>],
    ) -> Vec<Result<SpanResult, SampleError>> {
        let mut results = vec![Ok(SpanResult::default()); spans.len()];
        let output_rows = std::mem::take(&mut work.output_rows);
        for (first, group) in (0..).step_by(LOGIT_ROWS).zip(output_rows.chunks(LOGIT_ROWS)) {
            // After a draft that is wrong, the rest of its span counts for nothing.
            let is_open =
                |row: &OutputRow| matches!(results[row.span], Ok(SpanResult { sampled: None, .. }));
            if !group.iter().any(is_open) {
                continue;
            }
            self.normalise(backend, work, first..first + group.len());
            let is_pooled = |row: &OutputRow| spans[row.span].pooled_rows() > 0;
            if group.iter().any(is_pooled) {
                backend.read(&work.normed, &mut work.host);
                let hidden_states = work.host.chunks(work.host.len() / group.len());
                for (row, hidden_state) in group.iter().zip(hidden_states) {
                    if is_pooled(row) {
                        pool_row(hidden_state, &mut results[row.span]);
                    }
                }
            }
            if group.iter().all(is_pooled) {
                continue;
            }
            self.logits(backend, work);
            for (&OutputRow { span: index, offset }, logits) in
                group.iter().zip(work.host.chunks(self.vocabulary_size))
            {
                if let Ok(result @ SpanResult { sampled: None, .. }) = &mut results[index]
                    && let Err(error) =
                        answer_row(&mut work.sampler, logits, &spans[index], offset, result)
                {
                    results[index] = Err(error);
                }
            }
        }
        work.output_rows = output_rows;
        results
    }

    /// Puts some rows of the residual stream, after the final norm, in the workspace's `normed`.
    pub fn normalise(&self, backend: &B, work: &mut Workspace<B>, rows: Range<usize>) {
        work.gather_rows.clear();
        work.gather_rows.extend(rows.map(|row| row as u32));
        backend.gather(&work.residual, &work.gather_rows, &mut work.gathered);
        self.norm.apply(backend, &work.gathered, &mut work.normed);
    }

    /// Puts the logits of the workspace's `normed` in its `host`.
    pub fn logits(&self, backend: &B, Workspace { normed, logits, host, .. }: &mut Workspace<B>) {
        backend.matmul(normed, &mut [Projection::new(&self.output, logits)]);
        if let Some(cap) = self.soft_cap {
            backend.soft_cap(cap * self.divisor, logits);
        }
        backend.read(logits, host);
        if self.divisor != 1.0 {
            for logit in host {
                *logit /= self.divisor;
            }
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
