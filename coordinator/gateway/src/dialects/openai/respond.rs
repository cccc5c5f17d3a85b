//! Writes a reply's events in OpenAI's envelope, as one body or as server-sent events.

use std::sync::Arc;

use axum::{
    Json,
    body::Body,
    extract::{Request as HttpRequest, State},
    http::header,
    response::{
        IntoResponse, Response,
        sse::{self, KeepAlive, Sse},
    },
};
use covey_text::Parsed;
use futures::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::{OpenAiError, options::Delivery};
use crate::{
    dialects::common::deliver::new_id,
    error::{ApiError, ErrorKind},
    http::fields::Fields,
    service::{
        Service,
        event::{Event, FinishReason, ScoredToken, Usage},
        reply::{CompleteChoice, Reply},
        request::Request,
        unix_time_s,
    },
};

/// What differs between chat and completions. A value holds one request's options for writing its
/// choices.
pub(super) trait Endpoint: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a stream begins with a [`PartKind::Opening`] for each choice.
    const OPENS_CHOICES: bool;

    type Choice: Serialize;

    fn read(fields: &mut Fields) -> Result<(Request, Self), ApiError>;

    fn choice(&mut self, part: ChoicePart) -> Self::Choice;
}

/// Which part of a choice a [`ChoicePart`] is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PartKind {
    Whole,
    Opening,
    Output,
    Closing,
}

pub(super) struct ChoicePart {
    pub kind: PartKind,
    pub index: usize,
    pub output: Vec<Parsed>,
    pub tokens: Vec<ScoredToken>,
    pub finish_reason: Option<&'static str>,
}

impl ChoicePart {
    fn whole(index: usize, choice: CompleteChoice) -> Self {
        let finish_reason = choice.reason.map(finish_reason);
        Self {
            kind: PartKind::Whole,
            index,
            output: choice.output,
            tokens: choice.tokens,
            finish_reason,
        }
    }

    fn empty(kind: PartKind, index: usize) -> Self {
        Self { kind, index, output: Vec::new(), tokens: Vec::new(), finish_reason: None }
    }
}

/// What a reply must know of its request.
struct ReplyOptions<E> {
    endpoint: E,
    delivery: Delivery,
}

pub(super) async fn answer<E: Endpoint>(
    State(service): State<Arc<Service>>,
    request: HttpRequest,
) -> Result<Response, OpenAiError> {
    let translate = |mut fields: Fields| {
        let (request, endpoint) = E::read(&mut fields)?;
        Ok((request, ReplyOptions { endpoint, delivery: Delivery::read(&mut fields)? }))
    };
    let (reply, ReplyOptions { endpoint, delivery }) = service.generate(request, translate).await?;
    let writer = ReplyWriter {
        endpoint,
        delivery,
        id: new_id(E::ID_PREFIX),
        created: unix_time_s(),
        model: reply.model().to_owned(),
    };
    if writer.delivery.stream {
        return Ok(writer.stream(reply, KeepAlive::new().interval(service.keep_alive)));
    }
    let (choices, usage) = reply.collect().await?;
    if choices.iter().all(|choice| choice.tokens.is_empty()) {
        return Ok(writer.whole(choices, &usage));
    }
    Ok(writer.whole_by_choice(choices, &usage, service)?)
}

struct ReplyWriter<E> {
    endpoint: E,
    delivery: Delivery,
    id: String,
    created: u64,
    model: String,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
}

type Chunk = Result<sse::Event, axum::Error>;

impl<E: Endpoint> ReplyWriter<E> {
    fn whole(mut self, choices: Vec<CompleteChoice>, usage: &Usage) -> Response {
        let parts =
            choices.into_iter().enumerate().map(|(index, choice)| ChoicePart::whole(index, choice));
        let timings = Some(timings(usage));
        let usage = Some(usage_json(usage));
        Json(Envelope { usage, timings, ..self.envelope(E::OBJECT, parts) }).into_response()
    }

    /// Writes the same body as `whole`, one choice at a time as the client reads it, because
    /// log-probabilities can make tens of megabytes of JSON.
    fn whole_by_choice(
        mut self,
        choices: Vec<CompleteChoice>,
        usage: &Usage,
        service: Arc<Service>,
    ) -> Result<Response, ApiError> {
        const OPENING: &str = r#""choices":["#;
        let timings = Some(timings(usage));
        let usage = Some(usage_json(usage));
        let frame = to_json(&Envelope { usage, timings, ..self.envelope(E::OBJECT, None) })?;
        let (head, tail) = frame.split_once(OPENING).unwrap_or_default();
        let parts =
            choices.into_iter().enumerate().map(|(index, choice)| ChoicePart::whole(index, choice));
        let choices =
            stream::try_unfold((self.endpoint, parts), move |(mut endpoint, mut parts)| {
                let service = service.clone();
                let write = move || {
                    let Some(part) = parts.next() else { return Ok(None) };
                    let has_more = parts.len() > 0;
                    let mut json = to_json(&endpoint.choice(part))?;
                    json.extend(has_more.then_some(','));
                    Ok(Some((json, (endpoint, parts))))
                };
                async move { service.run_blocking(write).await }
            });
        let head = stream::iter([Ok([head, OPENING].concat())]);
        let tail = stream::iter([Ok(tail.to_owned())]);
        let body = Body::from_stream(head.chain(choices).chain(tail));
        Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
    }

    fn stream(mut self, reply: Reply, keep_alive: KeepAlive) -> Response {
        let opened = if E::OPENS_CHOICES { reply.choice_count() } else { 0 };
        let open = |index| self.chunk(Some(ChoicePart::empty(PartKind::Opening, index)), None);
        let opening: Vec<_> = (0..opened).map(open).collect();
        let rest = reply.into_stream().flat_map(move |event| stream::iter(self.chunks(event)));
        let events = Sse::new(stream::iter(opening).chain(rest)).keep_alive(keep_alive);
        // nginx would otherwise hold chunks back until its buffer is full.
        ([("x-accel-buffering", "no")], events).into_response()
    }

    /// Gives the chunks of one event. An error is the stream's last event. No finish and no
    /// `[DONE]` follow it, so that a client that does not know error events still sees a broken
    /// stream.
    fn chunks(&mut self, event: Result<Event, ApiError>) -> Vec<Chunk> {
        match event {
            Err(error) => vec![sse::Event::default().json_data(OpenAiError::from(error).body())],
            Ok(Event::Output { choice, parsed, tokens }) => {
                let part = ChoicePart {
                    output: vec![parsed],
                    tokens,
                    ..ChoicePart::empty(PartKind::Output, choice)
                };
                vec![self.chunk(Some(part), None)]
            }
            Ok(Event::Finish { choice, reason, usage, .. }) => {
                let finish_reason = Some(finish_reason(reason));
                let part = Some(ChoicePart {
                    finish_reason,
                    ..ChoicePart::empty(PartKind::Closing, choice)
                });
                let done = || Ok(sse::Event::default().data("[DONE]"));
                match usage {
                    None => vec![self.chunk(part, None)],
                    Some(_) if self.delivery.include_usage => {
                        vec![self.chunk(part, None), self.chunk(None, usage), done()]
                    }
                    Some(_) => vec![self.chunk(part, usage), done()],
                }
            }
        }
    }

    /// Makes one chunk. Only the last one has `usage`.
    fn chunk(&mut self, part: Option<ChoicePart>, usage: Option<Usage>) -> Chunk {
        sse::Event::default().json_data(Envelope {
            usage: self.delivery.include_usage.then(|| usage.as_ref().map(usage_json).into()),
            timings: usage.as_ref().map(timings),
            ..self.envelope(E::CHUNK_OBJECT, part)
        })
    }

    fn envelope(
        &mut self,
        object: &'static str,
        parts: impl IntoIterator<Item = ChoicePart>,
    ) -> Envelope<'_, E::Choice> {
        let choices = parts.into_iter().map(|part| self.endpoint.choice(part)).collect();
        let Self { id, created, model, .. } = self;
        Envelope { id, object, created: *created, model, choices, usage: None, timings: None }
    }
}

fn to_json(value: &impl Serialize) -> Result<String, ApiError> {
    serde_json::to_string(value).map_err(|cause| ApiError::new(ErrorKind::Internal, cause))
}

fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::EndToken | FinishReason::StopString(_) => "stop",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
    }
}

fn usage_json(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

/// Gives llama.cpp's `timings` fields, and then the traffic between nodes.
fn timings(usage: &Usage) -> Value {
    let prompt_n = usage.prompt_tokens - usage.cached_tokens;
    let prompt_ms = usage.prompt_time.as_micros() as f64 / 1e3;
    let predicted_ms = usage.output_time.as_micros() as f64 / 1e3;
    let ratio = |above: f64, below: f64| if below > 0.0 { above / below } else { 0.0 };
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": prompt_n,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, prompt_n as f64),
        "prompt_per_second": ratio(1e3 * prompt_n as f64, prompt_ms),
        "predicted_n": usage.output_tokens,
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, usage.output_tokens as f64),
        "predicted_per_second": ratio(1e3 * usage.output_tokens as f64, predicted_ms),
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
        "transfer_ms": usage.traffic.transfer_us as f64 / 1e3,
        "sent_bytes": usage.traffic.sent_bytes,
        "received_bytes": usage.traffic.received_bytes,
    })
}
