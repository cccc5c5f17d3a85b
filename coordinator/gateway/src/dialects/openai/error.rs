//! OpenAI's error form.

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{ApiError, ErrorKind};

pub(crate) struct OpenAiError(ApiError);

impl From<ApiError> for OpenAiError {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl OpenAiError {
    /// Gives the body of an error response, which is also the data of a stream's error event.
    pub fn body(&self) -> Value {
        const REQUEST: &str = "invalid_request_error";
        let (family, code) = match self.0.kind {
            ErrorKind::Invalid => (REQUEST, "invalid_value"),
            ErrorKind::Unsupported => (REQUEST, "unsupported_parameter"),
            ErrorKind::ContextExceeded => (REQUEST, "context_length_exceeded"),
            ErrorKind::Unauthorized => (REQUEST, "invalid_api_key"),
            ErrorKind::Forbidden => (REQUEST, "forbidden"),
            ErrorKind::UnknownModel => (REQUEST, "model_not_found"),
            ErrorKind::UnknownRoute => (REQUEST, "unknown_url"),
            ErrorKind::WrongMethod => (REQUEST, "method_not_allowed"),
            ErrorKind::SlowClient => (REQUEST, "client_too_slow"),
            ErrorKind::TooLarge => (REQUEST, "request_too_large"),
            ErrorKind::Overloaded => ("rate_limit_error", "rate_limit_exceeded"),
            ErrorKind::Unavailable => ("server_error", "service_unavailable"),
            ErrorKind::Internal => ("server_error", "internal_error"),
        };
        let ApiError { message, field, .. } = &self.0;
        json!({"error": {"message": message, "type": family, "param": field, "code": code}})
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        self.0.kind.respond(self.body())
    }
}
