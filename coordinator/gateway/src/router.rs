//! A node's HTTP routes.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{Method, Uri},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

use crate::{
    anthropic::{self, AnthropicError},
    cluster, dashboard,
    error::{ApiError, ErrorKind, clip},
    http::{access, body},
    metrics, observe,
    ollama::{self, OllamaError},
    openai::{self, OpenAiError},
    responses,
    service::Service,
};

/// A running gateway.
#[derive(Clone)]
pub struct GatewayHandle(pub(crate) Arc<Service>);

impl GatewayHandle {
    /// Every route of the HTTP API. It may be served on any tokio runtime, or called in process.
    pub fn router(&self) -> Router {
        Router::new()
            .route("/health", get(health))
            .route("/v1/responses", post(responses::answer))
            .merge(openai::routes())
            .merge(anthropic::routes())
            .merge(ollama::routes())
            .route("/metrics", get(metrics::scrape))
            .merge(cluster::routes())
            .merge(dashboard::routes())
            .method_not_allowed_fallback(wrong_method)
            .fallback(unknown_route)
            .layer(middleware::from_fn_with_state(self.0.clone(), body::lease))
            .layer(middleware::from_fn_with_state(self.0.clone(), access::guard))
            .layer(middleware::from_fn_with_state(self.0.clone(), observe::request))
            .with_state(self.0.clone())
    }
}

/// Needs no key, so it tells nothing but whether a coordinator is known.
async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, OpenAiError> {
    if !service.models.has_coordinator() {
        return Err(ApiError::no_coordinator("").into());
    }
    Ok(Json(json!({"status": "ok"})))
}

/// An error in the form of the dialect that a path belongs to.
pub(crate) fn refusal(path: &str, error: ApiError) -> Response {
    if path.starts_with("/api/") {
        OllamaError::from(error).into_response()
    } else if path.starts_with("/v1/messages") {
        AnthropicError::from(error).into_response()
    } else {
        OpenAiError::from(error).into_response()
    }
}

async fn unknown_route(uri: Uri) -> Response {
    let message = format_args!(
        "there is no route {}; chat is at /v1/chat/completions, /v1/responses, /v1/messages and \
         /api/chat",
        clip(uri.path())
    );
    refusal(uri.path(), ApiError::new(ErrorKind::UnknownRoute, message))
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let path = clip(uri.path());
    let method = clip(method);
    let message = format_args!("{path} does not take {method}; see the Allow header");
    refusal(uri.path(), ApiError::new(ErrorKind::WrongMethod, message))
}
