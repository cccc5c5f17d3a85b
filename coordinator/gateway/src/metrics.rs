//! The Prometheus metrics of the requests that came to this node, and of the whole cluster.
//!
//! - `cluster`: the cluster's metrics, rebuilt from its status at each scrape.
//! - `total`: counters, in the text format that every Prometheus reads.

mod cluster;
mod total;

use axum::http::StatusCode;
use covey_proto::admin::StatusResponse;
use prometheus_client::{
    encoding::text::encode_registry,
    metrics::{
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use self::total::Total;

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Total>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// The metrics of this node's requests.
pub(crate) struct Metrics {
    registry: Registry,
    responses: Counters,
    sequences: Counters,
    first_token: Histograms,
    between_tokens: Histograms,
    prompt_tokens: Counters,
    cached_tokens: Counters,
    output_tokens: Counters,
    drafted_tokens: Counters,
    accepted_tokens: Counters,
    resubmissions: Counters,
}

/// One model's series, resolved once for a sequence so that a token costs no look-up.
pub(crate) struct ModelMetrics {
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub prompt_tokens: Total,
    pub cached_tokens: Total,
    pub output_tokens: Total,
    pub drafted_tokens: Total,
    pub accepted_tokens: Total,
    pub resubmissions: Total,
    sequences: Counters,
    labels: Labels,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("covey");
        let mut times = |name, help, make: fn() -> Histogram| {
            register(&mut registry, name, help, Family::new_with_constructor(make))
        };
        let first_token = times(
            "first_token_seconds",
            "The time from a request's arrival to a sequence's first token",
            || Histogram::new(exponential_buckets(0.01, 2.0, 17)),
        );
        let between_tokens =
            times("between_tokens_seconds", "The time between two tokens of a sequence", || {
                Histogram::new(exponential_buckets(0.001, 2.0, 15))
            });
        let mut total = |name, help| register(&mut registry, name, help, Counters::default());
        Self {
            responses: total("http_responses_total", "Answers to the API's POST requests"),
            sequences: total(
                "sequences_total",
                "Sequences that finished, failed or were abandoned",
            ),
            first_token,
            between_tokens,
            prompt_tokens: total("prompt_tokens_total", "The tokens of accepted prompts"),
            cached_tokens: total("cached_tokens_total", "Prompt tokens from the prefix cache"),
            output_tokens: total("output_tokens_total", "Tokens that were generated"),
            drafted_tokens: total("drafted_tokens_total", "Drafts that were checked"),
            accepted_tokens: total("accepted_drafts_total", "Drafts that were right"),
            resubmissions: total("resubmissions_total", "Sequences sent again after a loss"),
            registry,
        }
    }

    /// Writes this node's metrics and the cluster's in Prometheus's text format.
    pub fn encode(&self, status: Option<&StatusResponse>) -> String {
        let mut text = String::new();
        for registry in [&self.registry, &cluster::registry(status)] {
            encode_registry(&mut text, registry).expect("writing to a string cannot fail");
        }
        text
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&vec![("code", status.as_str().into())]).add(1);
    }

    /// Gives a model's series. `name` must be that of a loaded model, because series are never
    /// removed.
    pub fn of_model(&self, name: &str) -> ModelMetrics {
        let labels = vec![("model", name.to_owned())];
        ModelMetrics {
            first_token: self.first_token.get_or_create_owned(&labels),
            between_tokens: self.between_tokens.get_or_create_owned(&labels),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(&labels),
            cached_tokens: self.cached_tokens.get_or_create_owned(&labels),
            output_tokens: self.output_tokens.get_or_create_owned(&labels),
            drafted_tokens: self.drafted_tokens.get_or_create_owned(&labels),
            accepted_tokens: self.accepted_tokens.get_or_create_owned(&labels),
            resubmissions: self.resubmissions.get_or_create_owned(&labels),
            sequences: self.sequences.clone(),
            labels,
        }
    }
}

impl ModelMetrics {
    pub fn count_outcome(&self, outcome: &str) {
        let labels = [&self.labels[..], &[("outcome", outcome.into())]].concat();
        self.sequences.get_or_create(&labels).add(1);
    }
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}
