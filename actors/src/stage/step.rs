//! One step, from the wire's types to the executor's, and back.

use bytes::Bytes;
use covey_backend::Slots;
use covey_model::{
    LogitBias, Output, PageCopy, PenaltyWindow, RunError, SampleError, Sampling, Span, SpanResult,
    Step, Token, TokenCount, TokenMask,
};
use covey_proto::{Body, Failure, FailureKind, peer};

use crate::traces;

/// Begins this stage's span in the trace of each sequence that shows the step.
pub(super) fn begin_trace(step: &mut peer::Step) -> traces::Shared {
    traces::Shared::begin(&mut step.traceparents, || {
        tracing::info_span!(
            target: traces::TARGET, parent: None, "stage",
            covey.step = step.id.cast_signed(),
            covey.sequences = step.spans.len() as i64,
            covey.rows = step.spans.iter().map(|span| span.tokens.len() as i64).sum::<i64>(),
        )
    })
}

/// Replaces the contents of `values` with the step's activations, which it gives up.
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

/// Calls `work` with the step as an executor takes it.
pub(super) fn with_step<T>(
    step: &peer::Step,
    activations: &[f32],
    work: impl FnOnce(&Step<'_>) -> T,
) -> T {
    let copy = |copy: &peer::PageCopy| PageCopy { from: copy.from, to: copy.to };
    let copies: Vec<_> = step.copies.iter().map(copy).collect();
    let spans: Vec<_> = step.spans.iter().map(span).collect();
    work(&Step { copies: &copies, spans: &spans, activations })
}

/// The step for the next stage, or the result if this is the last.
pub(super) fn onward(mut step: peer::Step, output: Output<'_>) -> Body {
    match output {
        Output::Activations(values) => {
            const { assert!(cfg!(target_endian = "little")) };
            step.activations = Bytes::copy_from_slice(bytemuck::cast_slice(values));
            // What one stage sends, the next receives.
            let bytes = step.activations.len() as u64;
            let hop = peer::Traffic { transfer_us: 0, sent_bytes: bytes, received_bytes: bytes };
            step.stats.get_or_insert_default().traffic.get_or_insert_default().add(hop);
            step.into()
        }
        Output::Tokens(results) => {
            let is_probe = step.requests == 0;
            let failed = |error| peer::SpanResult {
                failure: Some(sample_failure(error, is_probe)),
                ..peer::SpanResult::default()
            };
            let spans = results.into_iter().map(|result| result.map_or_else(failed, span_result));
            let spans = spans.collect();
            let peer::Step { epoch, id, stats, .. } = step;
            peer::StepResult { epoch, id, spans, failure: None, stats }.into()
        }
    }
}

fn span(span: &peer::Span) -> Span<'_> {
    let count = |it: &peer::TokenCount| TokenCount { token: it.token, in_output: it.in_output };
    Span {
        position: span.position,
        tokens: &span.tokens,
        pages: &span.pages,
        window_pages: &span.window_pages,
        tail_pages: &span.tail_pages,
        first_tail_page: span.first_tail_page,
        slots: Slots {
            from: span.from_slot,
            to: span.to_slot,
            replayed: span.replayed,
            undoable: span.undoable,
        },
        checked: span.checked as usize,
        wanted_drafts: span.wanted_drafts as usize,
        next_token: span.next_token,
        draw: span.draw,
        scored: &span.scored,
        sampling: span
            .sampling
            .as_ref()
            .map(|it| sampling(it, &span.token_mask))
            .unwrap_or_default(),
        counts: span.counts.iter().map(count).collect(),
        penalty_window: span.penalty_window.as_ref().map(|window| PenaltyWindow {
            size: window.size as usize,
            tokens: &window.tokens,
            prompt_len: window.prompt_len as usize,
        }),
        pooled: span.pooled as usize,
    }
}

fn sampling(wire: &peer::Sampling, token_mask: &Option<peer::TokenMask>) -> Sampling {
    let peer::TokenMask { allowed, allowed_bits, replaced, replacement } =
        token_mask.clone().unwrap_or_default();
    let bias = |it: &peer::LogitBias| LogitBias { token: it.token, bias: it.bias };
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
    SpanResult { scored, agreed, drafts, drawn, pooled }: SpanResult,
) -> peer::SpanResult {
    peer::SpanResult {
        scored: scored.into_iter().map(token).collect(),
        agreed: agreed.into_iter().map(token).collect(),
        drafts: drafts.iter().map(|it| it.id).collect(),
        drawn: drawn.map(token),
        pooled,
        failure: None,
    }
}

fn token(Token { id, logprob, top }: Token) -> peer::Token {
    let top = top.iter().map(|it| peer::TokenLogprob { id: it.id, logprob: it.logprob });
    peer::Token { id, logprob, top: top.collect() }
}

pub(super) fn run_failure(error: RunError) -> Failure {
    let kind = match error {
        RunError::Read(_) => FailureKind::Unavailable,
        _ => FailureKind::Internal,
    };
    Failure::new(kind, error)
}

/// A model whose probe gave finite logits is sound, so a later overflow is its request's own.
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
