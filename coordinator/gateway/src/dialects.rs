//! The APIs that clients speak.
//!
//! A dialect only translates. It reads a JSON body into the service's one `Request`, and writes the
//! service's `Event`s in its own form. It never tokenizes, and never talks to the cluster.
//!
//! To add one, write a module here with a `DIALECT` constant, and list that in [`DIALECTS`].
//! `anthropic` is the shortest example: its `read` builds a `common::conversation::Conversation`,
//! and its `write` implements `common::deliver::Writer`.
//!
//! - `responses`: OpenAI's Responses API.
//! - `openai`: OpenAI's chat, completions, embeddings and models.
//! - `anthropic`: Anthropic's Messages API.
//! - `ollama`: Ollama's API.
//! - `common`: what the dialects read and write alike.

mod anthropic;
pub(crate) mod common;
mod ollama;
pub(crate) mod openai;
mod responses;

use std::sync::Arc;

use axum::{Router, response::Response};
use serde_json::Value;

use crate::{error::ApiError, service::Service};

/// What the router needs to know of a dialect.
struct Dialect {
    /// Every path of the dialect begins with this.
    path_prefix: &'static str,
    routes: fn() -> Router<Arc<Service>>,
    /// Writes an error in the form that the dialect's clients parse.
    error_body: fn(ApiError) -> Value,
}

/// A path belongs to the first dialect whose prefix it has, so longer prefixes come first.
const DIALECTS: &[Dialect] =
    &[responses::DIALECT, anthropic::DIALECT, ollama::DIALECT, openai::DIALECT];

/// The routes of all dialects.
pub(crate) fn routes() -> Router<Arc<Service>> {
    DIALECTS.iter().fold(Router::new(), |router, dialect| router.merge((dialect.routes)()))
}

/// Whether a path belongs to a dialect, even if it is no route.
pub(crate) fn has_path(path: &str) -> bool {
    dialect_of(path).is_some()
}

/// Answers with an error in the form of the path's dialect. Any other path gets OpenAI's form.
pub(crate) fn error_response(path: &str, error: ApiError) -> Response {
    let error_body = dialect_of(path).unwrap_or(&openai::DIALECT).error_body;
    error.kind.respond(error_body(error))
}

fn dialect_of(path: &str) -> Option<&'static Dialect> {
    DIALECTS.iter().find(|dialect| path.starts_with(dialect.path_prefix))
}
