//! Sends a reply of one choice, as one body or as a stream of JSON messages.

use std::time::Duration;

use axum::{
    Json,
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::{
    error::ApiError,
    service::{event::Event, reply::Reply},
};

/// Writes a reply in a dialect's form. A reply that is not streamed is built from the same events
/// as a stream.
pub(crate) trait Writer: Send + 'static {
    const FRAMING: Framing;

    type Message: StreamMessage;

    /// Gives the messages that come before the first event.
    fn open(&mut self) -> Vec<Self::Message>;
    /// Takes an event, and gives the messages that it adds to a stream.
    fn event(&mut self, event: Event) -> Vec<Self::Message>;
    /// Gives the last message of a stream that has failed.
    fn error(&mut self, error: ApiError) -> Self::Message;
    /// Gives a keep-alive. It must be a real message: some clients' idle timers ignore comments,
    /// and some clients parse every line.
    fn keep_alive(&mut self) -> Self::Message;
    /// Gives the body of a reply that is not streamed, once every event has been taken.
    fn whole(self) -> impl Serialize;
}

/// One message of a stream.
pub(crate) trait StreamMessage: Serialize + Send + 'static {
    /// The message's name as a server-sent event.
    fn name(&self) -> &str {
        ""
    }
}

impl StreamMessage for Value {
    fn name(&self) -> &str {
        self["type"].as_str().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Framing {
    /// Server-sent events, each named by its `type`.
    Events,
    /// One JSON value a line.
    Lines,
}

/// Sends a reply through a dialect's writer. `keep_alive` is absent for a reply that is not
/// streamed.
pub(crate) async fn deliver<W: Writer>(
    reply: Reply,
    mut writer: W,
    keep_alive: Option<Duration>,
) -> Result<Response, ApiError> {
    let opening = writer.open();
    let Some(keep_alive) = keep_alive else {
        let (choices, usage) = reply.collect().await?;
        for (choice, whole) in choices.into_iter().enumerate() {
            let output = |parsed| Event::Output { choice, parsed, tokens: Vec::new() };
            let transcript = whole.transcript;
            let finish = |reason| Event::Finish { choice, reason, usage: Some(usage), transcript };
            for event in whole.output.into_iter().map(output).chain(whole.reason.map(finish)) {
                writer.event(event);
            }
        }
        return Ok(Json(writer.whole()).into_response());
    };
    let rest = stream::unfold(Some((reply, writer)), move |state| async move {
        let (mut reply, mut writer) = state?;
        // An event that makes no message leaves the client waiting, so it does not move the
        // deadline.
        let deadline = Instant::now() + keep_alive;
        let mut messages = Vec::new();
        while messages.is_empty() {
            messages = match timeout_at(deadline, reply.next()).await {
                Ok(Ok(event)) => writer.event(event?),
                Ok(Err(error)) => return Some((vec![writer.error(error)], None)),
                Err(_) => vec![writer.keep_alive()],
            };
        }
        Some((messages, Some((reply, writer))))
    });
    Ok(W::FRAMING.respond(stream::iter(opening).chain(rest.flat_map(stream::iter))))
}

impl Framing {
    pub fn respond<M: StreamMessage>(
        self,
        messages: impl Stream<Item = M> + Send + 'static,
    ) -> Response {
        let frame = move |message: M| {
            serde_json::to_string(&message).map(|json| match self {
                Self::Events => format!("event: {}\ndata: {json}\n\n", message.name()),
                Self::Lines => format!("{json}\n"),
            })
        };
        let content_type = match self {
            Self::Events => "text/event-stream",
            Self::Lines => "application/x-ndjson",
        };
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")];
        let body = Body::from_stream(messages.map(frame));
        // nginx would otherwise hold chunks back until its buffer is full.
        (headers, [("x-accel-buffering", "no")], body).into_response()
    }
}

/// Makes a random id for a reply, an item or a tool call.
pub(crate) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", rand::random::<u128>() >> 32)
}
