//! `covey.admin.v1.Admin`, with reflection, behind a bearer token.

use std::sync::Arc;

use covey_proto::{
    DESCRIPTORS, Failure, FailureKind,
    admin::{
        DescribeNodeRequest, DescribeNodeResponse, ExpertUsageRequest, ExpertUsageResponse,
        LoadEvent, LoadRequest, Model, PlanRequest, StatusRequest, StatusResponse, UnloadRequest,
        UnloadResponse,
        admin_server::{Admin, AdminServer},
        load_event::Event,
    },
    peer::{admin_call::Request as Call, admin_reply::Reply},
};
use futures::{StreamExt, stream::BoxStream};
use subtle::ConstantTimeEq;
use tonic::{
    Code, Request, Response, Status,
    service::{Routes, interceptor::InterceptedService},
};
use tonic_reflection::server::Builder;

use crate::CoordinatorHandle;

/// The admin service and both versions of reflection. Reflection tells only what the `.proto` files
/// do, so it needs no token.
pub fn routes(coordinator: CoordinatorHandle, token: String, node: DescribeNodeResponse) -> Routes {
    let token: Arc<str> = token.into();
    let guard = move |request: Request<()>| check_token(&request, &token).map(|()| request);
    let admin = InterceptedService::new(AdminServer::new(Service { coordinator, node }), guard);
    let reflection = || Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let built_in = "the descriptors were compiled with this program";
    Routes::new(admin)
        .add_service(reflection().build_v1().expect(built_in))
        .add_service(reflection().build_v1alpha().expect(built_in))
}

fn check_token(request: &Request<()>, token: &str) -> Result<(), Status> {
    let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
    let valid = header.and_then(|header| header.split_once(' ')).is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && given.as_bytes().ct_eq(token.as_bytes()).into()
    });
    valid.then_some(()).ok_or_else(|| {
        Status::unauthenticated(
            "the admin token is missing or belongs to another cluster; give the node's --data-dir \
             or its COVEY_SECRET, or send `authorization: Bearer` with what `covey node token` prints",
        )
    })
}

struct Service {
    coordinator: CoordinatorHandle,
    node: DescribeNodeResponse,
}

impl Service {
    /// A call's progress, and then its final answer.
    async fn replies(&self, call: Call) -> BoxStream<'static, Result<Reply, Status>> {
        let answers = self.coordinator.call(call).await;
        let replies = futures::stream::unfold(Some(answers), |answers| async {
            let mut answers = answers?;
            let reply =
                answers.changed().await.ok().and_then(|()| answers.borrow_and_update().clone());
            Some(match reply {
                Some(reply @ Reply::Progress(_)) => (Ok(reply), Some(answers)),
                Some(Reply::Failure(failure)) => (Err(status(failure)), None),
                Some(reply) => (Ok(reply), None),
                None => (Err(Status::unavailable("the node is stopping")), None),
            })
        });
        replies.boxed()
    }

    async fn answer(&self, call: Call) -> Result<Reply, Status> {
        self.replies(call).await.fold(Err(unexpected()), |_, reply| async { reply }).await
    }
}

#[tonic::async_trait]
impl Admin for Service {
    type LoadStream = BoxStream<'static, Result<LoadEvent, Status>>;

    async fn describe_node(
        &self,
        _: Request<DescribeNodeRequest>,
    ) -> Result<Response<DescribeNodeResponse>, Status> {
        Ok(self.node.clone().into())
    }

    async fn status(
        &self,
        call: Request<StatusRequest>,
    ) -> Result<Response<StatusResponse>, Status> {
        match self.answer(Call::Status(call.into_inner())).await? {
            Reply::Status(status) => Ok(status.into()),
            _ => Err(unexpected()),
        }
    }

    async fn plan(&self, call: Request<PlanRequest>) -> Result<Response<Model>, Status> {
        match self.answer(Call::Plan(call.into_inner())).await? {
            Reply::Model(model) => Ok(model.into()),
            _ => Err(unexpected()),
        }
    }

    async fn load(&self, call: Request<LoadRequest>) -> Result<Response<Self::LoadStream>, Status> {
        let events = self.replies(Call::Load(call.into_inner())).await.map(|reply| match reply? {
            Reply::Progress(progress) => Ok(LoadEvent { event: Some(Event::Progress(progress)) }),
            Reply::Model(model) => Ok(LoadEvent { event: Some(Event::Ready(model)) }),
            _ => Err(unexpected()),
        });
        Ok(events.boxed().into())
    }

    async fn unload(
        &self,
        call: Request<UnloadRequest>,
    ) -> Result<Response<UnloadResponse>, Status> {
        match self.answer(Call::Unload(call.into_inner())).await? {
            Reply::Unloaded(done) => Ok(done.into()),
            _ => Err(unexpected()),
        }
    }

    async fn expert_usage(
        &self,
        call: Request<ExpertUsageRequest>,
    ) -> Result<Response<ExpertUsageResponse>, Status> {
        match self.answer(Call::ExpertUsage(call.into_inner())).await? {
            Reply::ExpertUsage(usage) => Ok(usage.into()),
            _ => Err(unexpected()),
        }
    }
}

fn status(failure: Failure) -> Status {
    let code = match failure.kind() {
        FailureKind::Internal => Code::Internal,
        FailureKind::Invalid | FailureKind::ContextExceeded => Code::InvalidArgument,
        FailureKind::NotFound => Code::NotFound,
        FailureKind::Unavailable => Code::Unavailable,
        FailureKind::Overloaded => Code::ResourceExhausted,
    };
    Status::new(code, failure.message)
}

fn unexpected() -> Status {
    Status::internal("the coordinator gave the answer to another kind of call")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_token_as_a_bearer_passes() {
        let passes = |header: &str| {
            let mut request = Request::new(());
            request.metadata_mut().insert("authorization", header.parse().unwrap());
            check_token(&request, "sesame").is_ok()
        };
        assert!(passes("Bearer sesame") && passes("bearer sesame"));
        for header in ["sesame", "Basic sesame", "Bearer sesam", "Bearer sesame2", "Bearer "] {
            assert!(!passes(header), "{header}");
        }
        assert!(check_token(&Request::new(()), "sesame").is_err());
    }
}
