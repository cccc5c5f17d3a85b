//! Counts and traces the dialects' requests. Nothing that a client or a model wrote is recorded.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::Method,
    middleware::Next,
    response::Response,
};
use covey_actors::traces;
use tracing::field::Empty;

use crate::{dialects, metrics::Metrics, service::observer::Arrival};

/// The middleware that counts and traces POST requests to the dialects. It passes all others
/// through.
pub(super) async fn request(
    State(metrics): State<Arc<Metrics>>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    if request.method() != Method::POST || !dialects::has_path(uri.path()) {
        return next.run(request).await;
    }
    let span = tracing::info_span!(
        target: traces::TARGET, parent: None, "POST",
        otel.kind = "server", otel.status_code = Empty,
        http.request.method = "POST", http.route = Empty, http.response.status_code = Empty,
    );
    let headers = request.headers();
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    traces::adopt(&span, header("traceparent"), header("tracestate"));
    let response = Arrival::scope(span.clone(), next.run(request)).await;

    let status = response.status();
    metrics.count_response(status);
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.record("otel.status_code", "error");
    }
    // With these statuses the path may be anything that the client made up, so it is not recorded.
    if !matches!(status.as_u16(), 401 | 403 | 404 | 405) {
        span.record("http.route", uri.path());
        traces::rename(&span, format!("POST {}", uri.path()));
    }
    response
}
