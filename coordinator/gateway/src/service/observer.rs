//! Records each sequence's metrics and trace span. Nothing that a client or a model wrote is
//! recorded.

use std::time::Instant;

use covey_actors::traces;
use covey_proto::peer::Submit;
use tracing::{Span, field::Empty};

use super::tracker::Update;
use crate::metrics::{Metrics, ModelMetrics};

tokio::task_local! {
    static ARRIVAL: Arrival;
}

/// When an HTTP request arrived, and its span, which lasts as long as any of its sequences.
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

    /// Gives the arrival of the request that the current task is handling.
    pub fn current() -> Self {
        ARRIVAL.try_with(Self::clone).unwrap_or(Self { at: Instant::now(), span: Span::none() })
    }
}

/// Records one sequence's metrics. Dropping it records the outcome and ends the span.
pub(crate) struct SequenceObserver {
    metrics: ModelMetrics,
    span: Span,
    prompt_tokens: usize,
    /// How many prompt tokens are still to arrive with their log-probabilities, ahead of the
    /// output.
    unscored: usize,
    output_tokens: usize,
    /// When the last token arrived, or before the first one, when the request did.
    since: Instant,
    is_submitted: bool,
    outcome: &'static str,
}

impl SequenceObserver {
    /// Starts the sequence's span, and makes it the parent of what the coordinator does for the
    /// sequence.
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
            metrics: metrics.of_model(&submit.model),
            span,
            prompt_tokens,
            unscored: if submit.score_prompt { prompt_tokens.saturating_sub(1) } else { 0 },
            output_tokens: 0,
            since: arrival.at,
            is_submitted: false,
            outcome: "abandoned",
        }
    }

    /// Notes that the sequence is being sent to a coordinator. Each time after the first is a
    /// resubmission.
    pub fn record_submit(&mut self) {
        if std::mem::replace(&mut self.is_submitted, true) {
            self.metrics.resubmissions.add(1);
        }
    }

    pub fn record(&mut self, update: &Update) {
        match update {
            Update::Accepted => self.metrics.prompt_tokens.add(self.prompt_tokens as u64),
            Update::Tokens(tokens) => self.record_tokens(tokens.len()),
            Update::Finished(finished) => {
                self.outcome = "finished";
                self.metrics.cached_tokens.add(finished.cached_tokens.into());
                self.metrics.drafted_tokens.add(finished.drafted.into());
                self.metrics.accepted_tokens.add(finished.accepted.into());
            }
            Update::Failed(_) => {
                self.outcome = "failed";
                self.span.record("otel.status_code", "error");
            }
        }
    }

    /// Tokens that arrive together, as accepted drafts do, share the time that they took.
    fn record_tokens(&mut self, count: usize) {
        let scored = count.min(self.unscored);
        self.unscored -= scored;
        let count = count - scored;
        let now = Instant::now();
        if count == 0 {
            return;
        }
        let wait = now - std::mem::replace(&mut self.since, now);
        if self.output_tokens == 0 {
            self.metrics.first_token.observe(wait.as_secs_f64());
            self.span.record("covey.first_token_us", wait.as_micros() as i64);
        } else {
            let each = wait.as_secs_f64() / count as f64;
            for _ in 0..count {
                self.metrics.between_tokens.observe(each);
            }
        }
        self.output_tokens += count;
        self.metrics.output_tokens.add(count as u64);
    }
}

impl Drop for SequenceObserver {
    fn drop(&mut self) {
        self.metrics.count_outcome(self.outcome);
        self.span.record("covey.outcome", self.outcome);
        self.span.record("gen_ai.usage.output_tokens", self.output_tokens as i64);
    }
}
