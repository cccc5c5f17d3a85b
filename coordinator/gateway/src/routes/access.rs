//! Who may call the API: the Host, the Origin and the key.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{auth::Keys, dashboard};
use crate::{
    config::GatewayConfig,
    dialects::error_response,
    error::{ApiError, ErrorKind, clip},
};

pub(crate) struct Access {
    keys: Keys,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Access {
    pub fn new(config: &GatewayConfig) -> Self {
        let origins =
            config.allowed_origins.iter().map(|origin| origin.trim_end_matches('/').to_owned());
        let hosts = config.allowed_hosts.iter().map(|host| match host.parse::<Authority>() {
            Ok(authority) => authority.host().to_owned(),
            Err(_) => host.clone(),
        });
        Self { keys: Keys::new(config), hosts: hosts.collect(), origins: origins.collect() }
    }

    /// Whether the request may change the cluster.
    pub fn is_admin(&self, headers: &HeaderMap) -> bool {
        self.keys.is_admin(headers)
    }

    /// A web page can point its own name at this node's address, and then counts as the same
    /// origin. It cannot do that with an address, so every address is accepted.
    fn check_host(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(host) = headers.get(header::HOST) else { return Ok(()) };
        let authority = Authority::try_from(host.as_bytes()).ok();
        let name = authority.as_ref().map_or("", Authority::host).trim_end_matches('.');
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || name.eq_ignore_ascii_case("localhost") || is_listed(name, &self.hosts) {
            return Ok(());
        }
        let name = clip(name);
        let message = format_args!(
            "this node does not answer to the name `{name}`; use its address, or start it with \
             --allow-host {name}"
        );
        Err(ApiError::new(ErrorKind::Forbidden, message))
    }

    fn check_origin(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
        let origin = String::from_utf8_lossy(origin.as_bytes());
        let is_own = (origin.split_once("://").zip(headers.get(header::HOST)))
            .is_some_and(|((_, authority), host)| host == authority);
        if is_own || is_listed(&origin, &self.origins) {
            return Ok(());
        }
        let origin = clip(origin);
        let message = format_args!(
            "pages from {origin} may not call this node; start it with --allow-origin {origin}"
        );
        Err(ApiError::new(ErrorKind::Forbidden, message))
    }
}

/// Whether a path needs no key. The dashboard's files reveal nothing, and must load before they can
/// ask for one.
fn is_public(path: &str) -> bool {
    path == "/health" || dashboard::has_file(path)
}

fn is_listed(name: &str, allowed: &[String]) -> bool {
    allowed.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

/// The middleware that checks every request's Host, Origin and key, and adds the CORS headers.
pub(super) async fn guard(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let path = request.uri().path();
    if let Err(error) = access.check_host(headers).and_then(|()| access.check_origin(headers)) {
        return error_response(path, error);
    }
    let origin = headers.get(header::ORIGIN).cloned();
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if !is_public(path)
        && let Err(error) = access.keys.check(headers)
    {
        error_response(path, error)
    } else {
        next.run(request).await
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().append(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// Answers a CORS preflight request, with which browsers send no key.
fn preflight(headers: &HeaderMap) -> Response {
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST")),
        (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.unwrap_or(HeaderValue::from_static(""))),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600")),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}
