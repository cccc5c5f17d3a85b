//! Sends a reply of one choice, whole or as a stream of JSON messages.

use std::{convert::Infallible, time::Duration};

use axum::{
    Json,
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, stream};
use serde_json::Value;

use crate::{error::ApiError, event::Event, reply::Reply};

/// A dialect's form of a reply. The whole reply is built from the same events as the stream.
pub(crate) trait Writer: Send + 'static {
    const FRAMING: Framing;

    /// The messages before the first event.
    fn open(&mut self) -> Vec<Value>;
    fn event(&mut self, event: Event) -> Vec<Value>;
    /// A stream's last message, in place of its normal end.
    fn error(&mut self, error: ApiError) -> Value;
    /// A real message: some clients' idle timers ignore comments, and some parse every line.
    fn keep_alive(&mut self) -> Value;
    /// The body that is not streamed, after every event.
    fn whole(self) -> Value;
}

#[derive(Clone, Copy)]
pub(crate) enum Framing {
    /// Server-sent events, each named by its `type`.
    Events,
    /// One JSON value a line.
    Lines,
}

/// `keep_alive` is absent for a reply that is not streamed.
pub(crate) async fn deliver<W: Writer>(
    reply: Reply,
    mut writer: W,
    keep_alive: Option<Duration>,
) -> Result<Response, ApiError> {
    let opening = writer.open();
    let Some(keep_alive) = keep_alive else {
        let (choices, totals) = reply.collect().await?;
        for (choice, whole) in choices.into_iter().enumerate() {
            let output = |parsed| Event::Output { choice, parsed, tokens: Vec::new() };
            let transcript = whole.transcript;
            let finish =
                |reason| Event::Finish { choice, reason, totals: Some(totals), transcript };
            for event in whole.output.into_iter().map(output).chain(whole.reason.map(finish)) {
                writer.event(event);
            }
        }
        return Ok(Json(writer.whole()).into_response());
    };
    let rest = stream::unfold(Some((reply, writer)), move |state| async move {
        let (mut reply, mut writer) = state?;
        let messages = match tokio::time::timeout(keep_alive, reply.next()).await {
            Ok(Ok(event)) => writer.event(event?),
            Ok(Err(error)) => return Some((vec![writer.error(error)], None)),
            Err(_) => vec![writer.keep_alive()],
        };
        Some((messages, Some((reply, writer))))
    });
    Ok(W::FRAMING.respond(stream::iter(opening).chain(rest.flat_map(stream::iter))))
}

impl Framing {
    pub fn respond(self, messages: impl Stream<Item = Value> + Send + 'static) -> Response {
        let frame = move |message: Value| match (self, message["type"].as_str()) {
            (Self::Events, name) => format!("event: {}\ndata: {message}\n\n", name.unwrap_or("")),
            (Self::Lines, _) => format!("{message}\n"),
        };
        let content_type = match self {
            Self::Events => "text/event-stream",
            Self::Lines => "application/x-ndjson",
        };
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")];
        let body = Body::from_stream(messages.map(frame).map(Ok::<_, Infallible>));
        // nginx would otherwise hold chunks back until its buffer is full.
        (headers, [("x-accel-buffering", "no")], body).into_response()
    }
}

/// An id that no other reply, item or call has.
pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
