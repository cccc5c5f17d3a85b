//! Reads request bodies within one budget of memory.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    extract::Request,
};
use bytes::Bytes;
use futures::TryStreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    error::{ApiError, ErrorKind},
    limits::{BODY_TIMEOUT, MAX_BODY_BYTES, MAX_WAITING_BODY_BYTES},
};

/// A permit for each byte that bodies may hold.
pub(crate) struct BodyReader(Arc<Semaphore>);

/// Bytes that count against the budget until their last clone is dropped.
struct Charged {
    bytes: Vec<u8>,
    permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyReader {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WAITING_BODY_BYTES)))
    }

    /// The Content-Type is not looked at, since curl sends a wrong one by default.
    pub async fn read(&self, request: Request) -> Result<Bytes, ApiError> {
        tokio::time::timeout(BODY_TIMEOUT, self.collect(request.into_body())).await.map_err(
            |_| {
                let message =
                    format_args!("the request body did not arrive within {BODY_TIMEOUT:?}");
                ApiError::new(ErrorKind::SlowClient, message)
            },
        )?
    }

    /// Charges bytes as they arrive, so that a large Content-Length alone takes nothing.
    async fn collect(&self, body: Body) -> Result<Bytes, ApiError> {
        check_size(body.size_hint().lower())?;
        let broken = |cause| {
            ApiError::new(ErrorKind::Invalid, format_args!("cannot read the request body: {cause}"))
        };
        let mut charged = Charged { bytes: Vec::new(), permit: self.charge(0)? };
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            check_size((charged.bytes.len() + chunk.len()) as u64)?;
            charged.permit.merge(self.charge(chunk.len() as u32)?);
            charged.bytes.extend_from_slice(&chunk);
        }
        Ok(Bytes::from_owner(charged))
    }

    /// Never waits: half-read bodies that waited for each other's bytes would deadlock.
    fn charge(&self, bytes: u32) -> Result<OwnedSemaphorePermit, ApiError> {
        self.0.clone().try_acquire_many_owned(bytes).map_err(|_| {
            let message = "this node is busy reading other large requests; try again shortly";
            ApiError::new(ErrorKind::Overloaded, message)
        })
    }
}

fn check_size(bytes: u64) -> Result<(), ApiError> {
    if bytes <= MAX_BODY_BYTES as u64 {
        return Ok(());
    }
    let mebibytes = MAX_BODY_BYTES >> 20;
    let message = format_args!("the request body is over {mebibytes} MiB; send a shorter one");
    Err(ApiError::new(ErrorKind::TooLarge, message))
}
