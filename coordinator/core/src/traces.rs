//! Keeps a trace span open for each traced request, for as long as an engine has the request.

use std::collections::{BTreeMap, HashMap};

use covey_actors::traces;
use covey_proto::{
    NodeId,
    peer::{Generated, Submit, generated::Event},
};
use tracing::{Span, field::Empty};

/// The open trace spans of one engine, by gateway and request id.
#[derive(Default)]
pub struct RequestTraces(HashMap<(NodeId, u64), OpenSpan>);

struct OpenSpan {
    span: Span,
    /// The serial of the link that the request came on. This node's own gateway uses no link.
    link: Option<u64>,
}

impl RequestTraces {
    /// Opens a request's span, and makes that the parent of the request's steps.
    pub fn begin(&mut self, gateway: NodeId, link: Option<u64>, submit: &mut Submit) {
        let span = tracing::info_span!(
            target: traces::TARGET, parent: None, "schedule",
            covey.resumed_tokens = submit.output.len() as i64,
            covey.cached_tokens = Empty, covey.prefill_us = Empty, covey.decode_us = Empty,
            otel.status_code = Empty, "error.type" = Empty,
        );
        traces::interpose(&span, &mut submit.traceparent);
        self.0.insert((gateway, submit.request), OpenSpan { span, link });
    }

    /// Takes a reply that goes to a gateway, and ends the request's span if that reply is the last.
    pub fn record(&mut self, gateway: NodeId, generated: &Generated) {
        let key = (gateway, generated.request);
        match &generated.event {
            Some(Event::Finished(finished)) => {
                if let Some(OpenSpan { span, .. }) = self.0.remove(&key) {
                    span.record("covey.cached_tokens", i64::from(finished.cached_tokens));
                    span.record("covey.prefill_us", finished.prompt_us.cast_signed());
                    span.record("covey.decode_us", finished.predicted_us.cast_signed());
                }
            }
            Some(Event::Failed(failure)) => {
                // The failure's message is left out, since it may quote the request.
                if let Some(OpenSpan { span, .. }) = self.0.remove(&key) {
                    span.record("otel.status_code", "error");
                    span.record("error.type", failure.kind().as_str_name());
                }
            }
            _ => {}
        }
    }

    /// Ends the spans of the requests whose links have broken. Those get no last reply.
    pub fn follow_links(&mut self, links: &BTreeMap<NodeId, u64>) {
        self.0.retain(|(gateway, _), open| links.get(gateway) == open.link.as_ref());
    }
}
