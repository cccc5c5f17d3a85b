//! Times and traces each request. Nothing that a client or a model wrote is recorded.

use std::time::Instant;

use covey_actors::traces;
use covey_proto::peer::Submit;
use tracing::{Span, field::Empty};

use super::tracker::Update;
use crate::metrics::{Metrics, ModelMeters};

tokio::task_local! {
    static ARRIVAL: Arrival;
}

/// When an HTTP request came, and its span, which lasts as long as any of its sequences.
#[derive(Clone)]
pub(crate) struct Arrival {
    at: Instant,
    span: Span,
}

impl Arrival {
    /// Runs a request's handler, which may then ask for [`Arrival::current`].
    pub async fn scope<T>(span: Span, handler: impl Future<Output = T>) -> T {
        ARRIVAL.scope(Self { at: Instant::now(), span }, handler).await
    }

    /// That of the request which this task answers.
    pub fn current() -> Self {
        ARRIVAL.try_with(Self::clone).unwrap_or(Self { at: Instant::now(), span: Span::none() })
    }
}

/// Follows one sequence, until it is dropped.
pub(crate) struct Watch {
    meters: ModelMeters,
    span: Span,
    prompt_tokens: usize,
    /// The scored prompt tokens that are still to come before the output.
    unscored: usize,
    output_tokens: usize,
    /// When the last token came, or else the request.
    since: Instant,
    is_submitted: bool,
    outcome: &'static str,
}

impl Watch {
    /// Makes the sequence's span the parent of what the coordinator does for it.
    pub fn begin(metrics: &Metrics, arrival: &Arrival, submit: &mut Submit) -> Self {
        let prompt_tokens = submit.prompt.len();
        let span = tracing::info_span!(
            target: traces::TARGET, parent: &arrival.span, "sequence",
            gen_ai.request.model = submit.model, gen_ai.usage.input_tokens = prompt_tokens as i64,
            gen_ai.usage.output_tokens = Empty, covey.first_token_us = Empty,
            covey.outcome = Empty, otel.status_code = Empty,
        );
        submit.traceparent = traces::traceparent(&span).unwrap_or_default();
        Self {
            meters: metrics.of_model(&submit.model),
            span,
            prompt_tokens,
            unscored: if submit.score_prompt { prompt_tokens.saturating_sub(1) } else { 0 },
            output_tokens: 0,
            since: arrival.at,
            is_submitted: false,
            outcome: "abandoned",
        }
    }

    /// The sequence is being sent to a coordinator.
    pub fn note_submit(&mut self) {
        if std::mem::replace(&mut self.is_submitted, true) {
            self.meters.resubmissions.add(1);
        }
    }

    pub fn note(&mut self, update: &Update) {
        match update {
            Update::Accepted => self.meters.prompt_tokens.add(self.prompt_tokens as u64),
            Update::Tokens(tokens) => self.note_tokens(tokens.len()),
            Update::Finished(finished) => {
                self.outcome = "finished";
                self.meters.cached_tokens.add(finished.cached_tokens.into());
                self.meters.drafted_tokens.add(finished.drafted.into());
                self.meters.accepted_tokens.add(finished.accepted.into());
            }
            Update::Failed(_) => {
                self.outcome = "failed";
                self.span.record("otel.status_code", "error");
            }
        }
    }

    /// Tokens that come together, as right drafts do, share the wait for them.
    fn note_tokens(&mut self, count: usize) {
        let scored = count.min(self.unscored);
        self.unscored -= scored;
        let count = count - scored;
        let now = Instant::now();
        if count == 0 {
            return;
        }
        let wait = now - std::mem::replace(&mut self.since, now);
        if self.output_tokens == 0 {
            self.meters.first_token.observe(wait.as_secs_f64());
            self.span.record("covey.first_token_us", wait.as_micros() as i64);
        } else {
            let each = wait.as_secs_f64() / count as f64;
            (0..count).for_each(|_| self.meters.between_tokens.observe(each));
        }
        self.output_tokens += count;
        self.meters.output_tokens.add(count as u64);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.meters.count_outcome(self.outcome);
        self.span.record("covey.outcome", self.outcome);
        self.span.record("gen_ai.usage.output_tokens", self.output_tokens as i64);
    }
}
