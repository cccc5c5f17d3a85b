//! Drafts from a model's own MTP head, on the last stage.
//!
//! The head's KV at a position comes from that position's state and the token after chain. Every row of
//! every step passes its attention, so that the KV has no gaps. A span that wants drafts goes on from
//! the row that sampled, with the head's own state and its best token each time.

use covey_backend::{Backend, Projection};
use covey_cache::BlockTable;

use super::kv::LayerState;
use super::layer::{Layer, Phase};
use super::load::{Loader, Norm};
use super::workspace::Workspace;
use super::{Executor, ExpertLocation, KvStore, LoadError, RunError, Span, SpanResult};
use crate::sampler::{SampleError, Sampler, Sampling};
use crate::spec;

pub(super) struct Mtp<B: Backend> {
    embedding_norm: Norm<B>,
    hidden_norm: Norm<B>,
    eh_proj: B::Weight,
    layer: Layer<B>,
    norm: Norm<B>,
}

/// A span that wants more drafts.
struct Chain {
    /// The index of the span in the step.
    span: usize,
    /// The position of the row that gives the next draft.
    position: u32,
    /// The latest draft, which is that row's input.
    token: [u32; 1],
}

impl Chain {
    /// Adds the best token of `logits` to the span's drafts, and says whether the chain goes on.
    fn extend(
        &mut self,
        span: &Span<'_>,
        logits: &[f32],
        sampler: &mut Sampler,
        result: &mut SpanResult,
    ) -> bool {
        let top_logprobs = span.token_readout().and_then(|readout| readout.sampling.top_logprobs);
        let greedy = Sampling { temperature: 0.0, top_logprobs, ..Sampling::default() };
        let Ok(token) = sampler.sample(logits, &greedy, &[], 0) else { return false };
        self.position += 1;
        self.token = [token.id];
        result.drafts.push(token);
        result.drafts.len() < mtp_drafts(span) && has_page(span, self.position)
    }
}

impl<B: Backend> Mtp<B> {
    /// Loads the head. It always holds its own experts, wherever the other layers' are.
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Mtp) -> Result<Self, LoadError> {
        loader.experts = ExpertLocation::WithLayer;
        Ok(Self {
            embedding_norm: loader.norm(&spec.embedding_norm)?,
            hidden_norm: loader.norm(&spec.hidden_norm)?,
            eh_proj: loader.matrix(&spec.eh_proj)?,
            layer: Layer::load(loader, &spec.layer)?,
            norm: loader.norm(&spec.norm)?,
        })
    }

    /// The phases of the head's layer that every row passes, and those that only drafting rows do.
    fn phases(&self) -> (&[Phase], &[Phase]) {
        let phases = self.layer.phases();
        phases.split_at(phases.iter().take_while(|&&phase| phase != Phase::FeedForwardNorm).count())
    }

    /// Takes the workspace's `hidden` and `embedded` through the layer's attention.
    fn attend(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        let Workspace { hidden, embedded, residual, temporaries, .. } = work;
        let [embedding_normed, hidden_normed, joined] = temporaries;
        self.embedding_norm.apply(backend, embedded, embedding_normed);
        self.hidden_norm.apply(backend, hidden, hidden_normed);
        backend.concat_heads(1, [embedding_normed, hidden_normed], joined);
        backend.matmul(joined, &mut [Projection::new(&self.eh_proj, residual)]);
        for &phase in self.phases().0 {
            self.layer.run_phase(phase, backend, state, work);
        }
    }

    /// Takes the rows that the workspace's `gather_rows` lists through the rest of the head, and leaves
    /// them in its `normed`.
    fn finish(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        work.gather_residual(backend);
        for &phase in self.phases().1 {
            self.layer.run_phase(phase, backend, state, work);
        }
        self.norm.apply(backend, &work.residual, &mut work.normed);
    }
}

impl<B: Backend> Executor<B> {
    /// Adds drafts to the results of a step that has been answered.
    pub(super) fn draft(
        &self,
        kv: &mut KvStore<B>,
        spans: &[Span<'_>],
        results: &mut [Result<SpanResult, SampleError>],
        work: &mut Workspace<B>,
    ) -> Result<(), RunError> {
        let Some((mtp, head)) = self.mtp.as_ref().zip(self.head.as_ref()) else { return Ok(()) };
        let backend = &*self.backend;
        let state = kv.state(self.range.end).ok_or(RunError::ForeignKv)?;
        let mut chains = start_chains(spans, results, work);
        let embed = |work: &mut Workspace<B>| {
            work.embed(backend, &*self.source, &self.spec.embedding, |work| &mut work.embedded)
        };
        embed(work)?;
        mtp.attend(backend, state, work);

        // Only so many chains go on as there is room for rows of logits.
        chains.truncate(super::head::LOGIT_ROWS);
        work.gather_rows.truncate(chains.len());
        while !chains.is_empty() {
            mtp.finish(backend, state, work);
            head.logits(backend, work);
            work.gather_rows.clear();
            let mut rows = (0..).zip(work.host.chunks(self.spec.vocabulary_size()));
            chains.retain_mut(|chain| {
                let Some((row, logits)) = rows.next() else { return false };
                let Ok(result) = &mut results[chain.span] else { return false };
                let goes_on = chain.extend(&spans[chain.span], logits, &mut work.sampler, result);
                if goes_on {
                    work.gather_rows.push(row);
                }
                goes_on
            });
            if chains.is_empty() {
                break;
            }
            backend.gather(&work.normed, &work.gather_rows, &mut work.hidden);
            let next: Vec<_> = (chains.iter())
                .map(|chain| Span {
                    position: chain.position,
                    tokens: &chain.token,
                    tables: &spans[chain.span].tables[..1],
                    ..Span::default()
                })
                .collect();
            work.begin(&next);
            embed(work)?;
            mtp.attend(backend, state, work);
            work.gather_rows.clear();
            work.gather_rows.extend(0..chains.len() as u32);
        }
        Ok(())
    }
}

/// Starts a chain for each span that wants drafts, and lists their rows in the workspace's
/// `gather_rows`. It also replaces each row's token with the one that follows, which is the head's input.
fn start_chains<B: Backend>(
    spans: &[Span<'_>],
    results: &[Result<SpanResult, SampleError>],
    Workspace { tokens, gather_rows, .. }: &mut Workspace<B>,
) -> Vec<Chain> {
    let mut chains = Vec::new();
    tokens.clear();
    gather_rows.clear();
    for (index, (span, result)) in spans.iter().zip(results).enumerate() {
        let start = tokens.len();
        tokens.extend(span.tokens[1..].iter().chain([&span.next_token]));
        let Ok(SpanResult { accepted, sampled: Some(sampled), .. }) = result else { continue };
        let offset = span.first_sampled_row().unwrap_or(0) + accepted.len();
        tokens[start + offset] = sampled.id;
        if mtp_drafts(span) > 0 {
            gather_rows.push((start + offset) as u32);
            chains.push(Chain { span: index, position: span.position + offset as u32, token: [0] });
        }
    }
    chains
}

fn mtp_drafts(span: &Span<'_>) -> usize {
    span.sample().map_or(0, |sample| sample.mtp_drafts)
}

/// Whether a span's table of full pages, which is where the head's KV is, reaches `position`.
fn has_page(span: &Span<'_>, position: u32) -> bool {
    matches!(span.tables[0], BlockTable::Pages(table) if u64::from(position) < table.end())
}
