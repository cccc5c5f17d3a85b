//! Carries a request's trace from node to node, as W3C `traceparent` strings in the messages.
//!
//! The spans are held, and never entered: their work is done a little at a time on several threads.
//! A node that exports nothing passes on the parents that it was given, so the trace stays whole.

use std::collections::HashMap;

use opentelemetry::{propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The `tracing` target of the spans that are exported. No log event has it.
pub const TARGET: &str = "exported";

const TRACEPARENT: &str = "traceparent";

/// Makes a new span the child of one in another process. A malformed parent is ignored.
pub fn adopt(span: &Span, traceparent: &str, tracestate: &str) {
    if span.is_disabled() {
        return;
    }
    let headers = [(TRACEPARENT, traceparent), ("tracestate", tracestate)];
    let headers = HashMap::from(headers.map(|(name, value)| (name.to_owned(), value.to_owned())));
    span.set_parent(TraceContextPropagator::new().extract(&headers)).ok();
}

/// The `traceparent` that identifies a span to other nodes, if the span is being recorded.
pub fn traceparent(span: &Span) -> Option<String> {
    let context = span.context();
    if !context.span().span_context().is_sampled() {
        return None;
    }
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&context, &mut headers);
    headers.remove(TRACEPARENT)
}

/// Renames a span. Its `otel.name` field has no effect once it has a child.
pub fn rename(span: &Span, name: String) {
    span.context().span().update_name(name);
}

/// Makes a new span the child of a message's parent, and the parent of whatever follows from it.
pub fn interpose(span: &Span, parent: &mut String) {
    adopt(span, parent, "");
    if let Some(own) = traceparent(span) {
        *parent = own;
    }
}

/// The spans of one piece of work that several requests share. Each request's trace gets one, which
/// ends when this is dropped.
pub(crate) struct Shared {
    parents: Vec<String>,
    spans: Vec<Span>,
}

impl Shared {
    /// Starts a span under each of `parents`, and replaces each parent with its new span.
    pub fn begin(parents: &mut [String], make: impl Fn() -> Span) -> Self {
        let given = parents.to_vec();
        let spans = parents.iter_mut().map(|parent| {
            let span = make();
            interpose(&span, parent);
            span
        });
        Self { parents: given, spans: spans.collect() }
    }

    /// Sets a field that the spans were made with.
    pub fn record(&self, field: &str, value: u64) {
        for span in &self.spans {
            span.record(field, value.cast_signed());
        }
    }

    /// Takes the original parents, for the work that comes next.
    pub fn take_parents(&mut self) -> Vec<String> {
        std::mem::take(&mut self.parents)
    }
}
