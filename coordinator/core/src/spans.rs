//! A span for each traced request, for as long as this node's scheduler has it.

use std::collections::{BTreeMap, HashMap};

use covey_actors::traces;
use covey_proto::{
    NodeId,
    peer::{Generated, Submit, generated::Event},
};
use tracing::{Span, field::Empty};

/// By gateway and request. One from another node has the serial of the link that it came on.
#[derive(Default)]
pub struct Spans(HashMap<(NodeId, u64), (Span, Option<u64>)>);

impl Spans {
    /// Makes the request's steps the children of its span here.
    pub fn begin(&mut self, gateway: NodeId, link: Option<u64>, submit: &mut Submit) {
        let span = tracing::info_span!(
            target: traces::TARGET, parent: None, "schedule",
            covey.resumed_tokens = submit.output.len() as i64,
            covey.cached_tokens = Empty, covey.prefill_us = Empty, covey.decode_us = Empty,
            otel.status_code = Empty, "error.type" = Empty,
        );
        traces::interpose(&span, &mut submit.traceparent);
        self.0.insert((gateway, submit.request), (span, link));
    }

    /// Ends a request's span at its last event.
    pub fn note(&mut self, gateway: NodeId, generated: &Generated) {
        let mut end = || self.0.remove(&(gateway, generated.request)).map(|(span, _)| span);
        match &generated.event {
            Some(Event::Finished(finished)) => end().iter().for_each(|span| {
                span.record("covey.cached_tokens", i64::from(finished.cached_tokens));
                span.record("covey.prefill_us", finished.prompt_us.cast_signed());
                span.record("covey.decode_us", finished.predicted_us.cast_signed());
            }),
            // The message may quote the request.
            Some(Event::Failed(failure)) => end().iter().for_each(|span| {
                span.record("otel.status_code", "error");
                span.record("error.type", failure.kind().as_str_name());
            }),
            _ => {}
        }
    }

    /// Ends the spans of requests whose links broke, which get no last event.
    pub fn follow_links(&mut self, links: &BTreeMap<NodeId, u64>) {
        self.0.retain(|(gateway, _), (_, link)| links.get(gateway) == link.as_ref());
    }
}
