//! OpenAI's Responses API, without stored state.
//!
//! - `read`: turns a body into a request.
//! - `settings`: what a response repeats of its request.
//! - `write`, `item`: turn events into a response and its items.

mod item;
mod read;
mod settings;
mod write;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    response::Response,
    routing::post,
};
use serde_json::Value;

use super::{Dialect, common::deliver::deliver, openai::OpenAiError};
use crate::service::Service;

/// What a response must know of its request.
struct ReplyOptions {
    stream: bool,
    tools: Vec<OfferedTool>,
    /// The settings that a response repeats.
    settings: Value,
}

/// A tool of the request. The model sees every tool as a plain function.
struct OfferedTool {
    /// The name that the model sees, which includes the namespace.
    function: String,
    name: String,
    namespace: Option<String>,
    /// Whether the tool takes one free text, which the model writes as the argument `input`.
    is_custom: bool,
}

pub(super) const DIALECT: Dialect = Dialect {
    path_prefix: "/v1/responses",
    routes,
    error_body: |error| OpenAiError::from(error).body(),
};

fn routes() -> Router<Arc<Service>> {
    Router::new().route("/v1/responses", post(answer))
}

async fn answer(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OpenAiError> {
    let (reply, options) = service.generate(request, read::request).await?;
    let keep_alive = options.stream.then_some(service.keep_alive);
    let writer = write::Response::new(&reply, options);
    Ok(deliver(reply, writer, keep_alive).await?)
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
