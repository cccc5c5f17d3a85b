//! OpenAI's chat, completions, embeddings and models routes.
//!
//! - `chat`, `completions`: each route's own fields, and the shape of its choices.
//! - `options`: the fields that both routes share, and those that are refused.
//! - `respond`: the envelope around choices, whole or as server-sent events.
//! - `logprobs`: the two forms of log-probabilities.
//! - `embeddings`, `models`: the other two routes.
//! - `error`: the error form.

mod chat;
mod completions;
mod embeddings;
mod error;
mod logprobs;
mod models;
mod options;
mod respond;

use std::sync::Arc;

use axum::{
    Router,
    routing::{get, post},
};

pub(crate) use error::OpenAiError;
pub(crate) use options::read_format;

use super::Dialect;
use crate::service::Service;

pub(super) const DIALECT: Dialect =
    Dialect { path_prefix: "/v1/", routes, error_body: |error| OpenAiError::from(error).body() };

fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/chat/completions", post(respond::answer::<chat::Chat>))
        .route("/v1/completions", post(respond::answer::<completions::Completions>))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::describe))
}
