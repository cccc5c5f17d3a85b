//! Drafts from a model's own MTP head, on the last stage.
//!
//! The head's KV at a position comes from that position's state and the token after it. Every row of
//! every step passes its attention, so that the KV has no gaps. A span that wants drafts goes on from
//! the row that drew, with the head's own state and its best token each time.

use covey_backend::{Backend, Projection};
use covey_cache::BlockTable;

use super::kv::LayerState;
use super::layer::Layer;
use super::load::{Loader, Norm};
use super::workspace::Workspace;
use super::{Executor, Experts, KvStore, LoadError, RunError, Span, SpanResult};
use crate::sampler::{SampleError, Sampling};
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
    span: usize,
    /// Of the row that gives the next.
    position: u32,
    token: [u32; 1],
}

impl<B: Backend> Mtp<B> {
    /// Its experts are always inside.
    pub fn load(loader: &mut Loader<'_, B>, spec: &spec::Mtp) -> Result<Self, LoadError> {
        loader.experts = Experts::Inside;
        Ok(Self {
            embedding_norm: loader.norm(&spec.embedding_norm)?,
            hidden_norm: loader.norm(&spec.hidden_norm)?,
            eh_proj: loader.matrix(&spec.eh_proj)?,
            layer: Layer::load(loader, &spec.layer)?,
            norm: loader.norm(&spec.norm)?,
        })
    }

    /// From the workspace's `hidden` and `embedded`, as far as the layer's attention.
    fn mix(&self, backend: &B, state: &mut LayerState<B>, work: &mut Workspace<B>) {
        let Workspace { hidden, embedded, residual, spare: [first, second, both], .. } = work;
        self.embedding_norm.apply(backend, embedded, first);
        self.hidden_norm.apply(backend, hidden, second);
        backend.concat_heads(1, [first, second], both);
        backend.matmul(both, &mut [Projection::new(&self.eh_proj, residual)]);
        self.layer.mix(backend, state, work);
    }

    /// Takes the workspace's `rows` on from there to its `normed`.
    fn finish(&self, backend: &B, work: &mut Workspace<B>) {
        backend.gather(&work.residual, &work.rows, &mut work.gathered);
        std::mem::swap(&mut work.residual, &mut work.gathered);
        self.layer.route(backend, work);
        self.layer.finish(backend, work);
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
        let mut chains = Vec::new();
        let mut following = Vec::new();
        work.rows.clear();
        for (index, (span, result)) in spans.iter().zip(&*results).enumerate() {
            let start = following.len();
            following.extend(span.tokens[1..].iter().chain([&span.next_token]));
            let Ok(SpanResult { accepted, sampled: Some(sampled), .. }) = result else { continue };
            let place = span.first_sampled_row().unwrap_or(0) + accepted.len();
            following[start + place] = sampled.id;
            if mtp_drafts(span) > 0 {
                work.rows.push((start + place) as u32);
                chains.push(Chain {
                    span: index,
                    position: span.position + place as u32,
                    token: [0],
                });
            }
        }
        let embed = |work: &mut Workspace<B>, spans: &[Span<'_>]| {
            work.embed(backend, &*self.source, &self.spec.embedding, spans, |it| &mut it.embedded)
        };
        embed(work, &[Span { tokens: &following, ..Span::default() }])?;
        mtp.mix(backend, state, work);

        // So few chains go on that their logits fit.
        chains.truncate(super::head::LOGIT_ROWS);
        work.rows.truncate(chains.len());
        while !chains.is_empty() {
            mtp.finish(backend, work);
            head.logits(backend, work);
            work.rows.clear();
            let mut rows = (0..).zip(work.host.chunks(self.spec.vocabulary_size()));
            chains.retain_mut(|chain| {
                let (span, Some((row, logits))) = (&spans[chain.span], rows.next()) else {
                    return false;
                };
                let best = Sampling {
                    temperature: 0.0,
                    top_logprobs: span.token_readout().and_then(|readout| readout.sampling.top_logprobs),
                    ..Sampling::default()
                };
                let (Ok(result), Ok(token)) =
                    (&mut results[chain.span], work.sampler.sample(logits, &best, &[], 0))
                else {
                    return false;
                };
                chain.position = chain.position + 1;
                chain.token = [token.id];
                result.drafts.push(token);
                let goes_on = result.drafts.len() < mtp_drafts(span)
                    && matches!(span.tables[0], BlockTable::Pages(table) if u64::from(chain.position) < table.end());
                work.rows.extend(goes_on.then_some(row));
                goes_on
            });
            if chains.is_empty() {
                break;
            }
            backend.gather(&work.normed, &work.rows, &mut work.hidden);
            let next: Vec<_> = (chains.iter())
                .map(|it| Span {
                    position: it.position,
                    tokens: &it.token,
                    tables: &spans[it.span].tables[..1],
                    ..Span::default()
                })
                .collect();
            work.begin(&next);
            embed(work, &next)?;
            mtp.mix(backend, state, work);
            work.rows.clear();
            work.rows.extend(0..chains.len() as u32);
        }
        Ok(())
    }
}

fn mtp_drafts(span: &Span<'_>) -> usize {
    span.sample().map_or(0, |sample| sample.mtp_drafts)
}
