//! Receives request bodies within their request's memory. One lease covers a request from its first
//! byte until the last byte of its reply has been sent.

use axum::{
    body::{Body, HttpBody},
    extract::{Request, State},
    http::header,
    middleware::Next,
    response::Response,
};
use bytes::Bytes;
use covey_memory::{Lease, Priority, RequestMemory};
use futures::TryStreamExt;

use crate::{
    error::{ApiError, ErrorKind},
    limits::{BODY_TIMEOUT, MAX_BODY_BYTES},
};

/// A request's body, and the lease that holds it.
pub(crate) struct Received {
    pub body: Bytes,
    pub lease: Lease,
}

/// A chunk of a reply. It keeps its request's lease alive until the socket has taken it.
struct Leased {
    bytes: Bytes,
    _lease: Lease,
}

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// The middleware that gives each request its lease.
pub(crate) async fn attach_lease(
    State(memory): State<RequestMemory>,
    mut request: Request,
    next: Next,
) -> Response {
    let lease = memory.lease();
    request.extensions_mut().insert(lease.clone());
    let response = next.run(request).await;
    if lease.bytes() == 0 || !response.status().is_success() {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    if let Some(length) = body.size_hint().exact() {
        parts.headers.insert(header::CONTENT_LENGTH, length.into());
    }
    let hold = move |bytes| Bytes::from_owner(Leased { bytes, _lease: lease.clone() });
    Response::from_parts(parts, Body::from_stream(body.into_data_stream().map_ok(hold)))
}

/// Reads a request's whole body. The Content-Type is ignored, since curl sends a wrong one by
/// default.
pub(crate) async fn receive(mut request: Request) -> Result<Received, ApiError> {
    let no_lease = || ApiError::new(ErrorKind::Internal, "the request has no memory lease");
    let lease = request.extensions_mut().remove::<Lease>().ok_or_else(no_lease)?;
    let body = tokio::time::timeout(BODY_TIMEOUT, collect(request.into_body(), &lease)).await;
    let body = body.map_err(|_| {
        let message = format_args!("the request body did not arrive within {BODY_TIMEOUT:?}");
        ApiError::new(ErrorKind::SlowClient, message)
    })??;
    Ok(Received { body, lease })
}

/// Charges the lease for bytes as they arrive, so that a large Content-Length alone takes no
/// memory.
async fn collect(body: Body, lease: &Lease) -> Result<Bytes, ApiError> {
    let declared_bytes = body.size_hint().lower();
    check_size(declared_bytes)?;
    let broken = |cause| {
        ApiError::new(ErrorKind::Invalid, format_args!("cannot read the request body: {cause}"))
    };
    let mut bytes = Vec::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
        let length = bytes.len() + chunk.len();
        check_size(length as u64)?;
        lease.grow_to(length, Priority::of_size(length.max(declared_bytes as usize))).await?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes.into())
}

fn check_size(bytes: u64) -> Result<(), ApiError> {
    if bytes <= MAX_BODY_BYTES as u64 {
        return Ok(());
    }
    let mebibytes = MAX_BODY_BYTES >> 20;
    let message = format_args!("the request body is over {mebibytes} MiB; send a shorter one");
    Err(ApiError::new(ErrorKind::TooLarge, message))
}
