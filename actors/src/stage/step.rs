//! A loaded stage, and one step through it: from the wire's types to the executor's, and back.

use bytes::Bytes;
use covey_backend::Slots;
use covey_cpu::Cpu;
use covey_model::{
    Executor, LogitBias, Output, PageCopy, RunError, SampleError, Sampling, Span, SpanResult, Step,
    Token, TokenCount,
};
use covey_proto::{Body, Failure, FailureKind, NodeId, peer};

use crate::{budget::Reservation, kv::KvLease, weights::Stamp};

/// Layers in memory. They outlive an order, so that the next one loads only what it lacks.
pub(super) struct Weights {
    pub executor: Executor<Cpu>,
    pub stamp: Stamp,
    /// After the executor, so that the memory is free before it is offered to anyone else.
    pub reservation: Reservation,
}

/// All that runs one order's steps.
pub(super) struct Stage {
    pub weights: Weights,
    pub kv: KvLease,
    pub next: Option<NodeId>,
}

impl Stage {
    /// Gives the step for the next stage, or the result if this is the last. `input` is scratch.
    pub fn run(&mut self, mut step: peer::Step, input: &mut Vec<f32>) -> Result<Body, Failure> {
        let (values, []) = step.activations.as_chunks() else {
            return Err(Failure::new(
                FailureKind::Invalid,
                "a step's activations are not whole f32s",
            ));
        };
        input.clear();
        input.extend(values.iter().map(|&value| f32::from_le_bytes(value)));
        let copy = |copy: &peer::PageCopy| PageCopy { from: copy.from, to: copy.to };
        let copies: Vec<_> = step.copies.iter().map(copy).collect();
        let spans: Vec<_> = step.spans.iter().map(span).collect();
        let work = Step { copies: &copies, spans: &spans, activations: input };

        match self.weights.executor.run(&mut self.kv.store, &work).map_err(run_failure)? {
            Output::Activations(values) => {
                const { assert!(cfg!(target_endian = "little")) };
                step.activations = Bytes::copy_from_slice(bytemuck::cast_slice(values));
                Ok(step.into())
            }
            Output::Tokens(results) => {
                let spans = results.into_iter().map(|result| result.map(span_result));
                let spans = spans.collect::<Result<_, _>>().map_err(sample_failure)?;
                Ok(peer::StepResult { epoch: step.epoch, id: step.id, spans, failure: None }.into())
            }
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
        slots: Slots { from: span.from_slot, to: span.to_slot },
        draw: span.draw,
        scored: &span.scored,
        sampling: span.sampling.as_ref().map(sampling).unwrap_or_default(),
        counts: span.counts.iter().map(count).collect(),
    }
}

fn sampling(wire: &peer::Sampling) -> Sampling {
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
    }
}

fn span_result(SpanResult { scored, drawn }: SpanResult) -> peer::SpanResult {
    peer::SpanResult { scored: scored.into_iter().map(token).collect(), drawn: drawn.map(token) }
}

fn token(Token { id, logprob, top }: Token) -> peer::Token {
    let top = top.iter().map(|it| peer::TokenLogprob { id: it.id, logprob: it.logprob });
    peer::Token { id, logprob, top: top.collect() }
}

fn run_failure(error: RunError) -> Failure {
    let kind = match error {
        RunError::Read(_) => FailureKind::Unavailable,
        _ => FailureKind::Internal,
    };
    Failure::new(kind, error)
}

fn sample_failure(error: SampleError) -> Failure {
    let kind = match error {
        SampleError::NotFinite => FailureKind::Internal,
        _ => FailureKind::Invalid,
    };
    Failure::new(kind, error)
}
