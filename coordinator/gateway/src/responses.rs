//! OpenAI's Responses API, without stored state.
//!
//! - `read`: a body to a request.
//! - `write`: events to a response's items.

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
    repeated: Value,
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
