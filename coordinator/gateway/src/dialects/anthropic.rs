//! Anthropic's Messages API.
//!
//! - `read`: turns a body into a request.
//! - `write`: turns events into a message.

mod read;
mod write;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};

use super::{Dialect, common::deliver::deliver};
use crate::{
    error::{ApiError, ErrorKind},
    service::Service,
};

pub(super) const DIALECT: Dialect = Dialect {
    path_prefix: "/v1/messages",
    routes,
    error_body: |error| AnthropicError::from(error).body(),
};

/// What a reply must know of its request.
struct ReplyOptions {
    stream: bool,
}

fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/messages", post(answer))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

async fn answer(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Response, AnthropicError> {
    let (reply, options) = service.generate(request, read::request).await?;
    let writer = write::Message::new(&reply);
    Ok(deliver(reply, writer, options.stream.then_some(service.keep_alive)).await?)
}

async fn count_tokens(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<Json<Value>, AnthropicError> {
    Ok(Json(json!({"input_tokens": service.count(request, read::request).await?})))
}

struct AnthropicError(ApiError);

impl From<ApiError> for AnthropicError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl AnthropicError {
    fn body(&self) -> Value {
        let family = match self.0.kind {
            ErrorKind::Unauthorized => "authentication_error",
            ErrorKind::Forbidden => "permission_error",
            ErrorKind::UnknownModel | ErrorKind::UnknownRoute => "not_found_error",
            ErrorKind::TooLarge => "request_too_large",
            ErrorKind::Overloaded => "rate_limit_error",
            ErrorKind::Unavailable => "overloaded_error",
            ErrorKind::Internal => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code looks for these words to know that it should compact.
        let lead =
            if self.0.kind == ErrorKind::ContextExceeded { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": family, "message": format!("{lead}{}", self.0)}})
    }
}

impl IntoResponse for AnthropicError {
    fn into_response(self) -> Response {
        self.0.kind.respond(self.body())
    }
}
