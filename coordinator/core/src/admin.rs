//! The gRPC service `covey.admin.v1.Admin`, with reflection, behind a bearer token.
//!
//! - `local`: the calls that are about the node which receives them.

mod local;

use covey_proto::{
    DESCRIPTORS, Failure, FailureKind,
    admin::{
        DescribeNodeRequest, DescribeNodeResponse, Done, ExpertUsageRequest, ExpertUsageResponse,
        ForgetRequest, LoadEvent, LoadRequest, Model, PlanRequest, PullRequest, RemoveRequest,
        RotateSecretRequest, RotateSecretResponse, SetPresenceRequest, StatusRequest,
        StatusResponse, UnloadRequest,
        admin_server::{Admin, AdminServer},
        load_event::Event,
    },
    peer::{Progress, admin_call::Request as Call, admin_reply::Reply},
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use subtle::ConstantTimeEq;
use tonic::{
    Code, IntoRequest, Request, Response, Status,
    service::{Routes, interceptor::InterceptedService},
};
use tonic_reflection::server::Builder;

pub use self::local::LocalNode;

/// The admin service and both versions of reflection. Reflection tells only what the `.proto` files
/// do, so it needs no token.
pub fn routes(node: LocalNode) -> Routes {
    let secret = node.network.secret();
    let guard = move |request: Request<()>| {
        check_token(&request, &secret.borrow().admin_token()).map(|()| request)
    };
    let admin = InterceptedService::new(AdminServer::new(node), guard);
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

impl LocalNode {
    /// Forwards a call to the coordinator, and streams its progress and then its final answer.
    async fn replies(&self, call: Call) -> BoxStream<'static, Result<Reply, Status>> {
        let replies = self.coordinator.call(call).await.map(|reply| match reply {
            Reply::Failure(failure) => Err(status(failure)),
            reply => Ok(reply),
        });
        replies.boxed()
    }

    async fn answer(&self, call: Call) -> Result<Reply, Status> {
        self.replies(call).await.fold(Err(unexpected()), |_, reply| async { reply }).await
    }

    async fn done(&self, call: Call) -> Result<Response<Done>, Status> {
        match self.answer(call).await? {
            Reply::Done(done) => Ok(done.into()),
            _ => Err(unexpected()),
        }
    }
}

#[tonic::async_trait]
impl Admin for LocalNode {
    type PullStream = BoxStream<'static, Result<Progress, Status>>;
    type LoadStream = BoxStream<'static, Result<LoadEvent, Status>>;

    async fn describe_node(
        &self,
        _: Request<DescribeNodeRequest>,
    ) -> Result<Response<DescribeNodeResponse>, Status> {
        Ok(self.describe().into())
    }

    async fn set_presence(
        &self,
        call: Request<SetPresenceRequest>,
    ) -> Result<Response<Done>, Status> {
        Ok(self.change_presence(call.into_inner().presence()).await.map_err(status)?.into())
    }

    async fn rotate_secret(
        &self,
        call: Request<RotateSecretRequest>,
    ) -> Result<Response<RotateSecretResponse>, Status> {
        let nodes = self.status(StatusRequest {}.into_request()).await?.into_inner().nodes;
        Ok(self.rotate(nodes, &call.into_inner().without).await.map_err(status)?.into())
    }

    async fn pull(&self, call: Request<PullRequest>) -> Result<Response<Self::PullStream>, Status> {
        Ok(self
            .download(call.into_inner().source.unwrap_or_default())
            .map_err(status)
            .boxed()
            .into())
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

    async fn unload(&self, call: Request<UnloadRequest>) -> Result<Response<Done>, Status> {
        self.done(Call::Unload(call.into_inner())).await
    }

    async fn remove(&self, call: Request<RemoveRequest>) -> Result<Response<Done>, Status> {
        self.done(Call::Remove(call.into_inner())).await
    }

    async fn forget(&self, call: Request<ForgetRequest>) -> Result<Response<Done>, Status> {
        self.done(Call::Forget(call.into_inner())).await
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
        FailureKind::Unavailable | FailureKind::Moving | FailureKind::Replaced => Code::Unavailable,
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
