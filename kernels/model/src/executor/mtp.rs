//! Drafts from a model's own MTP head, on the last stage.
//!
//! The head's KV at a position comes from that position's state and the token after it. Every row of
//! every step passes its attention, so that the KV has no gaps. A span that wants drafts goes on from
//! the row that sampled, with the head's own state and its best token each time.
//!
//! Only rank 0 of a tensor group has logits, so it makes each choice and the other ranks follow it.

use std::sync::Arc;

use covey_backend::{Backend, Projection};
use covey_cache::BlockTable;

use super::gather::{Gather, PartError, Recipients};
use super::head::{Head, LOGIT_ROWS};
use super::layer::Layer;
use super::load::{Loader, Norm};
use super::program::{BufferId, Phase, Plane};
use super::workspace::Workspace;
use super::{Executor, ExpertLocation, KvStore, LoadError, RunError, Span, SpanResult};
use crate::sampler::{SampleError, Sampler, Sampling};
use crate::spec::{self, Rank};

/// The choice that a span has no chain, or that its chain ends.
const NO_CHAIN: u32 = u32::MAX;

pub(super) struct Mtp<B: Backend> {
    embedding_norm: Norm<B>,
    hidden_norm: Norm<B>,
    eh_proj: B::Weight,
    /// The gather of the product of `eh_proj`.
    gather: Arc<Gather>,
    layer: Layer<B>,
    norm: Norm<B>,
}

/// How far a step's drafting has come.
#[derive(Default)]
pub(super) struct Drafting {
    phase: DraftPhase,
    /// The index of the next phase of the head's layer.
    layer_phase: usize,
    chains: Vec<Chain>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum DraftPhase {
    /// Rank 0 chooses each row's next token, and the row from which each span drafts.
    #[default]
    ChooseChains,
    StartChains,
    /// Projects the workspace's `hidden` and the rows' tokens to the layer's input.
    Input,
    /// Takes every row through the layer's attention.
    Attend,
    /// Takes the chains' rows through the rest of the layer, and through the LM head.
    FeedForward,
    /// Rank 0 chooses each chain's draft.
    ChooseDrafts,
    ExtendChains,
    Done,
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

impl<B: Backend> Mtp<B> {
    /// Loads a rank's share of the head. It always holds its own experts, wherever the other layers' are.
    pub fn load(
        loader: &mut Loader<'_, B>,
        spec: &spec::Mtp,
        rank: &Rank,
    ) -> Result<Self, LoadError> {
        loader.experts = ExpertLocation::WithLayer;
        let input = Plane::product(BufferId::Residual, &spec.eh_proj);
        Ok(Self {
            embedding_norm: loader.norm(&spec.embedding_norm)?,
            hidden_norm: loader.norm(&spec.hidden_norm)?,
            eh_proj: loader.matrix(&spec.eh_proj.shard(rank))?,
            gather: Gather::new(&[input], Recipients::All, rank),
            layer: Layer::load_share(loader, &spec.layer, rank)?,
            norm: loader.norm(&spec.norm)?,
        })
    }

    /// The number of the layer's phases that every row passes. Only drafting rows pass the rest.
    fn attention_phases(&self) -> usize {
        self.layer.phases().iter().take_while(|&&phase| phase != Phase::FeedForwardNorm).count()
    }

    /// Makes the layer's input of the workspace's `hidden` and `embedded`, and says whether that
    /// opened a gather.
    fn project(&self, backend: &B, work: &mut Workspace<B>) -> bool {
        let Workspace { hidden, embedded, residual, temporaries, .. } = work;
        let [embedding_normed, hidden_normed, joined] = temporaries;
        self.embedding_norm.apply(backend, embedded, embedding_normed);
        self.hidden_norm.apply(backend, hidden, hidden_normed);
        backend.concat_heads(1, [embedding_normed, hidden_normed], joined);
        backend.matmul(joined, &mut [Projection::new(&self.eh_proj, residual)]);
        work.send(backend, &self.gather)
    }
}

impl<B: Backend> Executor<B> {
    /// Adds drafts to the results of a step that has been answered, and says whether it is done. If
    /// not, the pass must yield for a gather.
    pub(super) fn draft(
        &self,
        kv: &mut KvStore<B>,
        spans: &[Span<'_>],
        results: &mut [Result<SpanResult, SampleError>],
        Drafting { phase, layer_phase, chains }: &mut Drafting,
        work: &mut Workspace<B>,
    ) -> Result<bool, RunError> {
        let Some((mtp, head)) = self.mtp.as_ref().zip(self.head.as_ref()) else { return Ok(true) };
        let backend = &*self.backend;
        let state = kv.state(self.range.end).ok_or(RunError::ForeignKv)?;
        let is_first = self.rank.index() == 0;
        while work.exchange.close() {
            let must_yield = match *phase {
                DraftPhase::ChooseChains => {
                    choose_chains(spans, results, &mut work.exchange.choices);
                    *phase = DraftPhase::StartChains;
                    work.exchange.send_choices(work.tokens.len() + spans.len(), &self.rank)
                }
                DraftPhase::StartChains => {
                    start_chains(spans, chains, work)?;
                    *phase = DraftPhase::Input;
                    false
                }
                DraftPhase::Input => {
                    if work.tokens.iter().any(|&id| id as usize >= self.spec.vocabulary_size()) {
                        return Err(PartError::Choice.into());
                    }
                    let embedding = &self.spec.embedding;
                    work.embed(backend, &*self.source, embedding, |work| &mut work.embedded)?;
                    *layer_phase = 0;
                    *phase = DraftPhase::Attend;
                    mtp.project(backend, work)
                }
                DraftPhase::Attend => {
                    let end = mtp.attention_phases();
                    if !mtp.layer.run_until(end, layer_phase, backend, state, work) {
                        break;
                    }
                    if chains.is_empty() {
                        *phase = DraftPhase::Done;
                    } else {
                        work.gather_residual(backend);
                        *phase = DraftPhase::FeedForward;
                    }
                    false
                }
                DraftPhase::FeedForward => {
                    let end = mtp.layer.phases().len();
                    if !mtp.layer.run_until(end, layer_phase, backend, state, work) {
                        break;
                    }
                    mtp.norm.apply(backend, &work.residual, &mut work.normed);
                    *phase = DraftPhase::ChooseDrafts;
                    head.project(backend, work)
                }
                DraftPhase::ChooseDrafts => {
                    if is_first {
                        self.choose_drafts(head, spans, chains, results, work);
                    }
                    *phase = DraftPhase::ExtendChains;
                    work.exchange.send_choices(chains.len(), &self.rank)
                }
                DraftPhase::ExtendChains => {
                    extend_chains(backend, spans, chains, work)?;
                    *phase = if chains.is_empty() { DraftPhase::Done } else { DraftPhase::Input };
                    false
                }
                DraftPhase::Done => return Ok(true),
            };
            if must_yield {
                break;
            }
        }
        Ok(false)
    }

    /// Adds each chain's best token to its span's drafts, and chooses it if the chain goes on.
    fn choose_drafts(
        &self,
        head: &Head<B>,
        spans: &[Span<'_>],
        chains: &[Chain],
        results: &mut [Result<SpanResult, SampleError>],
        work: &mut Workspace<B>,
    ) {
        head.read_logits(&self.backend, work);
        work.exchange.choices.clear();
        for (chain, logits) in chains.iter().zip(work.host.chunks(self.spec.vocabulary_size())) {
            let result = results[chain.span].as_mut().ok();
            let draft = |result| chain.draft(&spans[chain.span], logits, &mut work.sampler, result);
            work.exchange.choices.push(result.and_then(draft).unwrap_or(NO_CHAIN));
        }
    }
}

impl Chain {
    /// Adds the best token of `logits` to the span's drafts, and returns it if the chain goes on.
    fn draft(
        &self,
        span: &Span<'_>,
        logits: &[f32],
        sampler: &mut Sampler,
        result: &mut SpanResult,
    ) -> Option<u32> {
        let top_logprobs = span.token_readout().and_then(|readout| readout.sampling.top_logprobs);
        let greedy = Sampling { temperature: 0.0, top_logprobs, ..Sampling::default() };
        let token = sampler.sample(logits, &greedy, &[], 0).ok()?;
        let id = token.id;
        result.drafts.push(token);
        (result.drafts.len() < mtp_drafts(span) && has_page(span, self.position + 1)).then_some(id)
    }
}

/// Lists the token that follows each row, which is the head's input, and then for each span the
/// offset of the row from which it drafts. A rank that has no results lists nothing.
fn choose_chains(
    spans: &[Span<'_>],
    results: &[Result<SpanResult, SampleError>],
    choices: &mut Vec<u32>,
) {
    let sampled = |span: &Span<'_>, result: &Result<SpanResult, SampleError>| {
        let Ok(SpanResult { accepted, sampled: Some(token), .. }) = result else { return None };
        Some((span.first_sampled_row().unwrap_or(0) + accepted.len(), token.id))
    };
    choices.clear();
    for (span, result) in spans.iter().zip(results) {
        let start = choices.len();
        choices.extend(span.tokens[1..].iter().chain([&span.next_token]));
        if let Some((offset, token)) = sampled(span, result) {
            choices[start + offset] = token;
        }
    }
    for (span, result) in spans.iter().zip(results) {
        let first = sampled(span, result).filter(|_| mtp_drafts(span) > 0);
        choices.push(first.map_or(NO_CHAIN, |(offset, _)| offset as u32));
    }
}

/// Follows what [`choose_chains`] listed, and puts the chains' rows in the workspace's `gather_rows`.
fn start_chains<B: Backend>(
    spans: &[Span<'_>],
    chains: &mut Vec<Chain>,
    Workspace { tokens, gather_rows, exchange, batches, .. }: &mut Workspace<B>,
) -> Result<(), PartError> {
    let (next_tokens, offsets) = exchange.choices.split_at(tokens.len());
    tokens.copy_from_slice(next_tokens);
    gather_rows.clear();
    let chosen = offsets.iter().enumerate().filter(|&(_, &offset)| offset != NO_CHAIN);
    // Only so many chains go on as there is room for rows of logits.
    for (span, &offset) in chosen.take(LOGIT_ROWS) {
        let row = batches.all.span(span).rows.nth(offset as usize).ok_or(PartError::Choice)?;
        gather_rows.push(row as u32);
        chains.push(Chain { span, position: spans[span].position + offset, token: [0] });
    }
    Ok(())
}

/// Drops the chains that have ended, and makes a row of the workspace for each of the others.
fn extend_chains<B: Backend>(
    backend: &B,
    spans: &[Span<'_>],
    chains: &mut Vec<Chain>,
    work: &mut Workspace<B>,
) -> Result<(), PartError> {
    work.gather_rows.clear();
    for (row, (chain, &token)) in (0..).zip(chains.iter_mut().zip(&work.exchange.choices)) {
        chain.position += 1;
        chain.token = [token];
        if token != NO_CHAIN {
            work.gather_rows.push(row);
        }
    }
    chains.retain(|chain| chain.token != [NO_CHAIN]);
    if !chains.iter().all(|chain| has_page(&spans[chain.span], chain.position)) {
        return Err(PartError::Choice);
    }
    if chains.is_empty() {
        return Ok(());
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
    work.gather_rows.clear();
    work.gather_rows.extend(0..chains.len() as u32);
    Ok(())
}

fn mtp_drafts(span: &Span<'_>) -> usize {
    span.sample().map_or(0, |sample| sample.mtp_drafts)
}

/// Whether a span's table of full pages, which is where the head's KV is, reaches `position`.
fn has_page(span: &Span<'_>, position: u32) -> bool {
    matches!(span.tables[0], BlockTable::Pages(table) if u64::from(position) < table.end())
}
