//! Admin calls to the coordinator, for the dashboard, the cluster's metrics and Ollama's
//! `/api/pull`.

use std::time::Duration;

use covey_proto::{
    admin::{StatusRequest, StatusResponse},
    peer::{admin_call::Request, admin_reply::Reply},
};
use futures::{StreamExt, stream::BoxStream};
use tokio::time::timeout;

use super::Service;
use crate::error::{ApiError, ErrorKind};

/// A coordinator gives its status at once, so one that takes this long is frozen or gone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

impl Service {
    /// Makes an admin call, and gives its progress and then its final reply.
    pub fn admin_call(&self, request: Request) -> BoxStream<'static, Reply> {
        (self.admin)(request)
    }

    /// Makes an admin call, and gives only its final reply.
    pub async fn admin_reply(&self, request: Request) -> Result<Reply, ApiError> {
        match self.admin_call(request).fold(None, async |_, reply| Some(reply)).await {
            Some(Reply::Failure(failure)) => Err(failure.into()),
            reply => reply.ok_or_else(unexpected_reply),
        }
    }

    /// Asks the coordinator for the cluster's status.
    pub async fn cluster_status(&self) -> Result<StatusResponse, ApiError> {
        // A node that has no coordinator says so without waiting for the timeout.
        self.models.list()?;
        let reply = timeout(STATUS_TIMEOUT, self.admin_reply(Request::Status(StatusRequest {})));
        match reply.await {
            Ok(Ok(Reply::Status(status))) => Ok(status),
            Ok(Ok(_)) => Err(unexpected_reply()),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(ApiError::no_coordinator("the coordinator does not answer")),
        }
    }
}

/// The error for a reply that does not belong to the call that was made.
pub(crate) fn unexpected_reply() -> ApiError {
    ApiError::new(ErrorKind::Internal, "the coordinator sent an unexpected reply")
}
