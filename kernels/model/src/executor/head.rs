//! From the last layer's output to tokens and embeddings.

use covey_backend::{Backend, Projection};

use super::load::{Loader, Norm};
use super::workspace::Workspace;
use super::{LoadError, Span, SpanResult};
use crate::sampler::{SampleError, Sampler};
use crate::spec;

/// Rows of logits that exist at once. A whole step's would outweigh all other scratch together.
pub(crate) const LOGIT_ROWS: usize = 16;

/// One, in the fixed point of pooled sums. A million rows of values up to 2,048 still fit.
const POOLED_UNIT: f32 = (1u64 << 32) as f32;

pub(crate) struct Head<B: Backend> {
    norm: Norm<B>,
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

    /// Scores, draws and pools, from a residual stream that has only the rows asked for.
    pub fn answer(
        &self,
        backend: &B,
        work: &mut Workspace<B>,
        spans: &[Span<'_>],
    ) -> Vec<Result<SpanResult, SampleError>> {
        let Workspace { residual, normed, gathered, rows, asked, logits, sampler, host, .. } = work;
        let mut results = vec![Ok(SpanResult::default()); spans.len()];
        for (first, group) in (0..).step_by(LOGIT_ROWS).zip(asked.chunks(LOGIT_ROWS)) {
            rows.clear();
            rows.extend(first..first + group.len() as u32);
            backend.gather(residual, rows, gathered);
            self.norm.apply(backend, gathered, normed);
            let is_pooled = |&(index, _): &(usize, usize)| spans[index].pooled > 0;
            if group.iter().any(is_pooled) {
                backend.read(normed, host);
                let rows = group.iter().zip(host.chunks(host.len() / group.len()));
                rows.filter(|(asked, _)| is_pooled(asked))
                    .for_each(|(&(index, _), row)| pool_row(row, &mut results[index]));
            }
            if group.iter().all(is_pooled) {
                continue;
            }
            backend.matmul(normed, &mut [Projection::new(&self.output, logits)]);
            self.soft_cap.iter().for_each(|cap| backend.soft_cap(cap * self.divisor, logits));
            backend.read(logits, host);
            if self.divisor != 1.0 {
                host.iter_mut().for_each(|logit| *logit /= self.divisor);
            }
            for (&(index, place), logits) in group.iter().zip(host.chunks(self.vocabulary_size)) {
                if let Ok(result) = &mut results[index]
                    && let Err(error) = answer_row(sampler, logits, &spans[index], place, result)
                {
                    results[index] = Err(error);
                }
            }
        }
        results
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
    place: usize,
    result: &mut SpanResult,
) -> Result<(), SampleError> {
    if let Some(&next) = span.scored.get(place) {
        result.scored.push(sampler.score(logits, next, span.sampling.top_logprobs.unwrap_or(0))?);
    }
    if span.draw && place + 1 == span.tokens.len() {
        let position = span.position + span.tokens.len() as u32;
        result.drawn = Some(sampler.draw(logits, &span.sampling, &span.counts, position)?);
    }
    Ok(())
}
