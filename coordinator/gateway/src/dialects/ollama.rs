//! Ollama's API.
//!
//! - `read`: turns the bodies of `/api/chat` and `/api/generate` into requests.
//! - `write`: turns events into chunks.
//! - `embed`: the two routes for embeddings.
//! - `models`: lists, describes and pulls models.

mod embed;
mod models;
mod read;
mod write;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use covey_text::ZonedDateTime;
use serde_json::{Value, json};

use super::{Dialect, common::deliver::deliver};
use crate::{
    error::ApiError,
    service::{Service, Translate},
};

/// The release of Ollama whose API this follows. Clients compare it as dotted integers.
const VERSION: &str = "0.12.6";

/// What a reply must know of its request.
struct ReplyOptions {
    stream: bool,
    is_chat: bool,
}

pub(super) const DIALECT: Dialect =
    Dialect { path_prefix: "/api/", routes, error_body: |error| OllamaError::from(error).body() };

fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/api/chat", post(|service, request| answer(service, request, read::chat)))
        .route("/api/generate", post(|service, request| answer(service, request, read::generate)))
        .route("/api/embed", post(embed::many))
        .route("/api/embeddings", post(embed::one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::running))
        .route("/api/show", post(models::show))
        .route("/api/pull", post(models::pull))
        .route("/api/version", get(async || Json(json!({"version": VERSION}))))
}

async fn answer(
    State(service): State<Arc<Service>>,
    request: Request,
    translate: Translate<ReplyOptions>,
) -> Result<Response, OllamaError> {
    let (reply, options) = service.generate(request, translate).await?;
    let writer = write::Chunks::new(reply.model(), options.is_chat);
    // A request with no prompt asks only that the model be loaded.
    let streams = options.stream && reply.choice_count() > 0;
    Ok(deliver(reply, writer, streams.then_some(service.keep_alive)).await?)
}

fn now() -> String {
    ZonedDateTime::now().timestamp().to_string()
}

struct OllamaError(ApiError);

impl From<ApiError> for OllamaError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl OllamaError {
    fn body(&self) -> Value {
        json!({"error": self.0.message})
    }
}

impl IntoResponse for OllamaError {
    fn into_response(self) -> Response {
        self.0.kind.respond(self.body())
    }
}
