//! Converts a step from its wire form to the one that a model runner takes, and its output back.

use bytes::Bytes;
use covey_cache::BlockTable;
use covey_model::{
    LogitBias, Output, PenaltyWindow, Readout, Sample, SampleError, Sampling, Span, SpanResult,
    Step, Token, TokenCount, TokenMask, TokenReadout,
};
use covey_proto::{Failure, FailureKind, peer};
use tracing::field::Empty;

use crate::{kv, mesh::BufferPool, traces};

/// Begins this stage's span in the trace of each sequence that shows the step.
pub(super) fn begin_trace(step: &mut peer::Step) -> traces::Shared {
    traces::Shared::begin(&mut step.traceparents, || {
        tracing::info_span!(
            target: traces::TARGET, parent: None, "stage",
            covey.step = step.id.cast_signed(),
            covey.sequences = step.spans.len() as i64,
            covey.rows = step.spans.iter().map(|span| span.tokens.len() as i64).sum::<i64>(),
            covey.rank = Empty, covey.ranks = Empty, covey.gather_us = Empty, covey.gather_bytes = Empty,
        )
    })
}

/// Adds the rank, and what its gathers have cost, to the spans that [`begin_trace`] made.
pub(super) fn end_trace(trace: &traces::Shared, rank: usize, ranks: usize, cost: peer::GatherCost) {
    trace.record("covey.rank", rank as u64);
    trace.record("covey.ranks", ranks as u64);
    trace.record("covey.gather_us", cost.wait_us);
    trace.record("covey.gather_bytes", cost.bytes());
}

/// Replaces the contents of `values` with the step's activations, and takes them out of the step.
pub(super) fn take_activations(
    step: &mut peer::Step,
    values: &mut Vec<f32>,
) -> Result<(), Failure> {
    let bytes = std::mem::take(&mut step.activations);
    let (whole, []) = bytes.as_chunks() else {
        return Err(Failure::new(FailureKind::Invalid, "a step's activations are not whole f32s"));
    };
    values.clear();
    values.extend(whole.iter().map(|&value| f32::from_le_bytes(value)));
    Ok(())
}

/// The decoded sampler inputs of a step's spans, in order. Only the rank that samples has any.
#[derive(Default)]
pub(super) struct SamplerInputs {
    /// What a span owns. It is lent to the span for each call, so a token mask is never copied.
    owned: Vec<OwnedInput>,
    /// What a span borrows.
    windows: Vec<Option<peer::PenaltyWindow>>,
}

#[derive(Default)]
struct OwnedInput {
    sampling: Sampling,
    counts: Vec<TokenCount>,
}

impl SamplerInputs {
    pub fn decode(step: &peer::Step) -> Result<Self, Failure> {
        let mut inputs = Self::default();
        for span in &step.spans {
            let input = span.token_readout().map(peer::TokenReadout::decode_sampler_input);
            let peer::SamplerInput { sampling: settings, counts, penalty_window, token_mask } =
                input.transpose()?.unwrap_or_default();
            let count = |peer::TokenCount { token, in_output }| TokenCount { token, in_output };
            inputs.owned.push(OwnedInput {
                sampling: settings.map(|wire| sampling(wire, token_mask)).unwrap_or_default(),
                counts: counts.into_iter().map(count).collect(),
            });
            inputs.windows.push(penalty_window);
        }
        Ok(inputs)
    }
}

/// Calls `work` with the step as an executor takes it.
pub(super) fn with_step<T>(
    step: &peer::Step,
    activations: &[f32],
    SamplerInputs { owned, windows }: &mut SamplerInputs,
    work: impl FnOnce(&Step<'_>) -> T,
) -> T {
    let copies: Vec<_> = kv::wire::copies(step).collect();
    let mut tables = Vec::with_capacity(step.spans.iter().map(|span| span.tables.len()).sum());
    tables.extend(step.spans.iter().flat_map(|span| &span.tables).map(kv::wire::table));
    let mut later_tables = &tables[..];
    let mut spans = Vec::with_capacity(step.spans.len());
    for (index, wire) in step.spans.iter().enumerate() {
        let (own, later) = later_tables.split_at(wire.tables.len());
        later_tables = later;
        spans.push(span(wire, own, windows.get(index).and_then(Option::as_ref)));
    }
    swap_owned_inputs(&mut spans, owned);
    let outcome = work(&Step { copies: &copies, spans: &spans, activations });
    swap_owned_inputs(&mut spans, owned);
    outcome
}

fn swap_owned_inputs(spans: &mut [Span<'_>], inputs: &mut [OwnedInput]) {
    for (span, input) in spans.iter_mut().zip(inputs) {
        let Readout::Tokens(readout) = &mut span.readout else { continue };
        std::mem::swap(&mut readout.sampling, &mut input.sampling);
        if let Some(sample) = &mut readout.sample {
            std::mem::swap(&mut sample.counts, &mut input.counts);
        }
    }
}

/// A stage's output for one step, in its wire form.
pub(super) enum Payload {
    Activations(Bytes),
    Results(Vec<peer::SpanResult>),
}

impl Payload {
    pub fn new(step: &peer::Step, output: Output<'_>, buffers: &mut BufferPool) -> Self {
        match output {
            Output::Activations(values) => {
                const { assert!(cfg!(target_endian = "little")) };
                Self::Activations(buffers.copy(bytemuck::cast_slice(values)))
            }
            Output::Tokens(results) => {
                let failed = |error| peer::SpanResult {
                    failure: Some(sample_failure(error, step.is_probe())),
                    ..peer::SpanResult::default()
                };
                let convert = |result: Result<_, _>| result.map_or_else(failed, span_result);
                Self::Results(results.into_iter().map(convert).collect())
            }
        }
    }
}

/// Converts a span, without what [`OwnedInput`] has.
fn span<'a>(
    wire: &'a peer::Span,
    tables: &'a [BlockTable<'a>],
    window: Option<&'a peer::PenaltyWindow>,
) -> Span<'a> {
    let readout = match &wire.readout {
        None => Readout::Nothing,
        Some(peer::span::Readout::PooledRows(rows)) => Readout::Pooled { rows: *rows as usize },
        Some(peer::span::Readout::TokenReadout(readout)) => Readout::Tokens(TokenReadout {
            sampling: Sampling::default(),
            scored: &readout.scored,
            sample: readout.sample.map(|wire| sample(wire, window)),
        }),
    };
    Span {
        position: wire.position,
        tokens: &wire.tokens,
        tables,
        readout,
        next_token: wire.next_token,
    }
}

fn sample(wire: peer::Sample, window: Option<&peer::PenaltyWindow>) -> Sample<'_> {
    Sample {
        num_drafts: wire.num_drafts as usize,
        mtp_drafts: wire.mtp_drafts as usize,
        counts: Vec::new(),
        penalty_window: window.map(|window| PenaltyWindow {
            size: window.size as usize,
            tokens: &window.tokens,
            prompt_len: window.prompt_len as usize,
        }),
    }
}

fn sampling(wire: peer::Sampling, token_mask: Option<peer::TokenMask>) -> Sampling {
    let peer::TokenMask { allowed, allowed_bits, replaced, replacement } =
        token_mask.unwrap_or_default();
    let bias = |&peer::LogitBias { token, bias }| LogitBias { token, bias };
    Sampling {
        temperature: wire.temperature,
        top_k: wire.top_k,
        top_p: wire.top_p,
        min_p: wire.min_p,
        repeat_penalty: wire.repeat_penalty,
        frequency_penalty: wire.frequency_penalty,
        presence_penalty: wire.presence_penalty,
        logit_bias: wire.logit_bias.iter().map(bias).collect(),
        seed: wire.seed,
        choice: wire.choice,
        top_logprobs: wire.top_logprobs,
        token_mask: TokenMask { allowed, allowed_bits: allowed_bits.into(), replaced, replacement },
    }
}

fn span_result(
    SpanResult { scored, accepted, drafts, sampled, pooled }: SpanResult,
) -> peer::SpanResult {
    peer::SpanResult {
        scored: scored.into_iter().map(token).collect(),
        accepted: accepted.into_iter().map(token).collect(),
        drafts: drafts.iter().map(|draft| draft.id).collect(),
        sampled: sampled.map(token),
        pooled,
        failure: None,
    }
}

fn token(Token { id, logprob, top }: Token) -> peer::Token {
    let top = top.iter().map(|entry| peer::TokenLogprob { id: entry.id, logprob: entry.logprob });
    peer::Token { id, logprob, top: top.collect() }
}

/// Words a sampler's error. A model whose probe gave finite logits is sound, so a later overflow is
/// blamed on the request.
fn sample_failure(error: SampleError, is_probe: bool) -> Failure {
    match error {
        SampleError::NotFinite if is_probe => Failure::new(FailureKind::Internal, error),
        SampleError::NotFinite => Failure::new(
            FailureKind::Internal,
            "this request's values overflowed in the model, most likely in its f16 KV cache; change \
             the request, or load the model with --kv-type f32",
        ),
        _ => Failure::new(FailureKind::Invalid, error),
    }
}
