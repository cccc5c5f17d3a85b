//! Why a request was refused or cut short, before any dialect has given it a form.

use std::fmt::Display;

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use covey_memory::MemoryError;
use covey_proto::{Failure, FailureKind};
use covey_registry::LoadError;
use covey_text::RequestError;
use serde_json::Value;

const MAX_QUOTED_CHARS: usize = 200;

/// What the client can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// The request is wrong, and will be wrong again.
    Invalid,
    /// The request is well formed, but honouring it takes a feature that Covey lacks.
    Unsupported,
    ContextExceeded,
    Unauthorized,
    Forbidden,
    UnknownModel,
    UnknownRoute,
    WrongMethod,
    /// The client sent its body, or read its reply, too slowly.
    SlowClient,
    TooLarge,
    /// Too much work is waiting; try again later.
    Overloaded,
    /// The cluster cannot serve it now; try again later.
    Unavailable,
    /// The server is at fault.
    Internal,
}

impl ErrorKind {
    /// Makes the error response, around a body in some dialect's form.
    pub fn respond(self, body: Value) -> Response {
        let mut response = (self.status(), Json(body)).into_response();
        let headers = response.headers_mut();
        if let Some(seconds) = self.retry_after_s() {
            headers.insert(header::RETRY_AFTER, seconds.into());
        }
        if self == Self::Unauthorized {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }

    /// SDKs retry 429 and 5xx by themselves, so a client's mistake never gets one of those.
    fn status(self) -> StatusCode {
        match self {
            Self::Invalid | Self::Unsupported | Self::ContextExceeded => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::UnknownModel | Self::UnknownRoute => StatusCode::NOT_FOUND,
            Self::WrongMethod => StatusCode::METHOD_NOT_ALLOWED,
            Self::SlowClient => StatusCode::REQUEST_TIMEOUT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The seconds after which the same request may succeed.
    fn retry_after_s(self) -> Option<u32> {
        match self {
            Self::Overloaded => Some(1),
            Self::Unavailable => Some(2),
            _ => None,
        }
    }
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub(crate) kind: ErrorKind,
    /// The cause and the remedy, for a person.
    pub message: String,
    /// The path of the field at fault, such as `messages[1].role`.
    pub field: Option<String>,
}

impl ApiError {
    /// Whether the request was longer than its model's context.
    pub fn is_context_exceeded(&self) -> bool {
        self.kind == ErrorKind::ContextExceeded
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), field: None }
    }

    pub(crate) fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, format_args!("invalid `{field}`: {problem}")).at(field)
    }

    pub(crate) fn unsupported(field: &str, problem: impl Display) -> Self {
        Self::new(ErrorKind::Unsupported, format_args!("unsupported `{field}`: {problem}"))
            .at(field)
    }

    /// The error of a node that has no coordinator. `why` is empty if the cause is not known.
    pub(crate) fn no_coordinator(why: &str) -> Self {
        let usual = "this node knows no coordinator yet; try again shortly";
        Self::new(ErrorKind::Unavailable, if why.is_empty() { usual } else { why })
    }

    /// Names the field at fault.
    pub(crate) fn at(self, field: &str) -> Self {
        Self { field: Some(field.to_owned()), ..self }
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        Self::new(ErrorKind::Invalid, &error).at(&error.param)
    }
}

impl From<MemoryError> for ApiError {
    fn from(error: MemoryError) -> Self {
        let kind = match error {
            MemoryError::Busy => ErrorKind::Overloaded,
            MemoryError::TooLarge { .. } => ErrorKind::TooLarge,
            MemoryError::WorkerFailed(_) => ErrorKind::Internal,
        };
        Self::new(kind, error)
    }
}

impl From<LoadError> for ApiError {
    fn from(error: LoadError) -> Self {
        let kind = if error.is_transient() { ErrorKind::Unavailable } else { ErrorKind::Internal };
        Self::new(kind, error)
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let kind = match failure.kind() {
            FailureKind::Internal => ErrorKind::Internal,
            FailureKind::Invalid => ErrorKind::Invalid,
            FailureKind::NotFound => ErrorKind::UnknownModel,
            FailureKind::Unavailable | FailureKind::Moving | FailureKind::Replaced => {
                ErrorKind::Unavailable
            }
            FailureKind::Overloaded => ErrorKind::Overloaded,
            FailureKind::ContextExceeded => ErrorKind::ContextExceeded,
        };
        Self { kind, message: failure.message, field: None }
    }
}

/// Cuts text that came from a client, and may be megabytes long, to suit an error message.
pub(crate) fn clip(text: impl Display) -> String {
    let text = text.to_string();
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
