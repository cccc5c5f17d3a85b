//! OpenAI's Responses API, without stored state.
//!
//! - `read`: a body to a request.
//! - `settings`: what a response repeats of its request.
//! - `write`, `item`: events to a response and its items.

mod item;
mod read;
mod settings;
mod write;

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    response::Response,
};
use serde_json::Value;

use crate::{http::deliver::deliver, openai::OpenAiError, service::Service};

/// What a response must know of its request.
struct Asked {
    stream: bool,
    tools: Vec<OfferedTool>,
    /// The settings that a response repeats.
    settings: Value,
}

/// The model sees every tool as a plain function.
struct OfferedTool {
    function: String,
    name: String,
    namespace: Option<String>,
    /// It takes one free text, which the model writes as the argument `input`.
    is_custom: bool,
}

pub(crate) async fn answer(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, OpenAiError> {
    let (reply, asked) = service.generate(request, read::request).await?;
    let keep_alive = asked.stream.then_some(service.keep_alive);
    let writer = write::Response::new(&reply, asked);
    Ok(deliver(reply, writer, keep_alive).await?)
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
