//! The router, its middleware, and the routes that belong to no dialect.
//!
//! A request passes `trace`, then `access`, then gets its memory lease, and then reaches its
//! handler.
//!
//! - `trace`: counts and traces the dialects' requests.
//! - `access`, `auth`: the Host and Origin checks, and API keys.
//! - `dashboard`: the dashboard's files.
//! - `cluster`: the routes that the dashboard calls.

pub(crate) mod access;
mod auth;
mod cluster;
mod dashboard;
mod trace;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{Method, Uri, header},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
    routing::get,
};
use covey_memory::RequestMemory;
use serde_json::{Value, json};

use self::access::Access;
use crate::{
    dialects::{self, error_response, openai::OpenAiError},
    error::{ApiError, ErrorKind, clip},
    http::body,
    metrics::{self, Metrics},
    service::Service,
};

/// What the routes and their middleware share. A dialect's handlers get only the `service`.
#[derive(Clone)]
pub(crate) struct AppState {
    pub service: Arc<Service>,
    pub access: Arc<Access>,
    pub metrics: Arc<Metrics>,
    pub memory: RequestMemory,
}

pub(crate) fn router(state: AppState) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(scrape))
        .merge(dialects::routes().with_state(state.service.clone()))
        .merge(cluster::routes())
        .merge(dashboard::routes().with_state(()))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_route)
        .layer(from_fn_with_state(state.memory.clone(), body::attach_lease))
        .layer(from_fn_with_state(state.access.clone(), access::guard))
        .layer(from_fn_with_state(state.metrics.clone(), trace::request))
        .with_state(state)
}

/// This route needs no key, so it reveals only whether a coordinator is known.
async fn health(State(state): State<AppState>) -> Result<Json<Value>, OpenAiError> {
    if !state.service.models.has_coordinator() {
        return Err(ApiError::no_coordinator("").into());
    }
    Ok(Json(json!({"status": "ok"})))
}

/// Answers Prometheus. A node with no coordinator still reports its own metrics.
async fn scrape(State(state): State<AppState>) -> impl IntoResponse {
    let status = state.service.cluster_status().await.ok();
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], state.metrics.encode(status.as_ref()))
}

async fn unknown_route(uri: Uri) -> Response {
    let message = format_args!(
        "there is no route {}; chat is at /v1/chat/completions, /v1/responses, /v1/messages and \
         /api/chat",
        clip(uri.path())
    );
    error_response(uri.path(), ApiError::new(ErrorKind::UnknownRoute, message))
}

async fn wrong_method(method: Method, uri: Uri) -> Response {
    let path = clip(uri.path());
    let method = clip(method);
    let message = format_args!("{path} does not take {method}; see the Allow header");
    error_response(uri.path(), ApiError::new(ErrorKind::WrongMethod, message))
}
