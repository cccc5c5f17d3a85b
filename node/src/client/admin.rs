//! A client of the admin service, which reaches a node over TCP or this process's own with no
//! socket.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, anyhow};
use axum::http;
use covey_proto::{
    admin::{
        DescribeNodeRequest, DescribeNodeResponse, ExpertUsageRequest, ExpertUsageResponse,
        ForgetRequest, LoadProgress, LoadRequest, Model, PlanRequest, PullRequest, RemoveRequest,
        RotateSecretRequest, RotateSecretResponse, SetPresenceRequest, StatusRequest,
        StatusResponse, UnloadRequest, admin_client::AdminClient, load_event::Event,
    },
    peer::{ModelSource, Presence, Progress},
};
use tonic::{Code, Status, body::Body, service::Routes, transport::Endpoint};
use tower::{BoxError, Service, ServiceExt, util::BoxCloneService};

use super::{Api, base_url};
use crate::terminal::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A load may be silent for minutes, so a frozen node is found by HTTP/2 pings.
const PING_INTERVAL: Duration = Duration::from_secs(10);

type Transport = BoxCloneService<http::Request<Body>, http::Response<Body>, BoxError>;

#[derive(Clone)]
pub struct Admin {
    client: AdminClient<Transport>,
    token: String,
}

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    message: String,
    code: Code,
}

impl CallError {
    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.code == Code::Unavailable
    }

    pub fn is_not_found(&self) -> bool {
        self.code == Code::NotFound
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        // Only a status that was made on this side, from a broken connection, has a source.
        let message = match std::error::Error::source(&status) {
            Some(cause) => format!(
                "the node stopped answering ({}); check its log, and that --admin is its admin port",
                root_cause(cause)
            ),
            None => status.message().into(),
        };
        Self { message, code: status.code() }
    }
}

impl Admin {
    /// Connects to a node. This fails only when nothing listens there; a wrong token shows at the
    /// first call.
    pub async fn connect(address: SocketAddr, token: &str) -> Result<Self> {
        let endpoint = Endpoint::from_shared(format!("http://{}", reachable(address)))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL);
        let channel = endpoint.connect().await.map_err(|error| {
            anyhow!(
                "no node answers at {address} ({}); start one with `covey node join`, or give its \
                 --admin address",
                root_cause(&error)
            )
        })?;
        Ok(Self::over(channel, token))
    }

    pub fn in_process(routes: Routes, token: &str) -> Self {
        Self::over(routes, token)
    }

    fn over<S>(service: S, token: &str) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<Body>> + Clone + Send + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send,
    {
        let bearer =
            http::HeaderValue::try_from(format!("Bearer {token}")).expect("the token is hex");
        let service =
            service.map_err(Into::into).map_request(move |mut call: http::Request<Body>| {
                call.headers_mut().insert(http::header::AUTHORIZATION, bearer.clone());
                call
            });
        Self { client: AdminClient::new(Transport::new(service)), token: token.into() }
    }

    pub async fn describe_node(&mut self) -> Result<DescribeNodeResponse, CallError> {
        Ok(self.client.describe_node(DescribeNodeRequest {}).await?.into_inner())
    }

    /// Returns a client of the HTTP API of the node that was reached at `admin`.
    pub async fn api(&mut self, admin: SocketAddr) -> Result<Api> {
        let mut address: SocketAddr = self.describe_node().await?.api_address.parse()?;
        if address.ip().is_unspecified() && !reachable(admin).ip().is_loopback() {
            address.set_ip(admin.ip());
        }
        let url = base_url(&reachable(address).to_string()).map_err(anyhow::Error::msg)?;
        Api::over_http(url, Some(self.token.clone()))
    }

    pub async fn status(&mut self) -> Result<StatusResponse, CallError> {
        Ok(self.client.status(StatusRequest {}).await?.into_inner())
    }

    pub async fn plan(&mut self, request: LoadRequest) -> Result<Model, CallError> {
        let LoadRequest { name, source, options } = request;
        Ok(self.client.plan(PlanRequest { name, source, options }).await?.into_inner())
    }

    /// Loads a model, and returns once it serves.
    pub async fn load(
        &mut self,
        request: LoadRequest,
        mut progress: impl FnMut(LoadProgress),
    ) -> Result<Model, CallError> {
        let mut events = self.client.load(request).await?.into_inner();
        while let Some(event) = events.message().await? {
            match event.event {
                Some(Event::Ready(model)) => return Ok(model),
                Some(Event::Progress(work)) => progress(work),
                None => {}
            }
        }
        Err(Status::unavailable("the node stopped before the model was ready; see its log").into())
    }

    pub async fn expert_usage(&mut self, name: String) -> Result<ExpertUsageResponse, CallError> {
        Ok(self.client.expert_usage(ExpertUsageRequest { name }).await?.into_inner())
    }

    pub async fn pull(
        &mut self,
        source: ModelSource,
        progress: impl Fn(Progress),
    ) -> Result<(), CallError> {
        let mut events = self.client.pull(PullRequest { source: Some(source) }).await?.into_inner();
        while let Some(event) = events.message().await? {
            progress(event);
        }
        Ok(())
    }

    pub async fn remove(
        &mut self,
        name: String,
        source: Option<ModelSource>,
    ) -> Result<Vec<String>, CallError> {
        Ok(self.client.remove(RemoveRequest { name, source }).await?.into_inner().notes)
    }

    pub async fn set_presence(&mut self, presence: Presence) -> Result<Vec<String>, CallError> {
        Ok(self
            .client
            .set_presence(SetPresenceRequest { presence: presence.into() })
            .await?
            .into_inner()
            .notes)
    }

    pub async fn rotate_secret(
        &mut self,
        without: Vec<String>,
    ) -> Result<RotateSecretResponse, CallError> {
        Ok(self.client.rotate_secret(RotateSecretRequest { without }).await?.into_inner())
    }

    pub async fn forget(&mut self, name: String) -> Result<(), CallError> {
        Ok(self.client.forget(ForgetRequest { name }).await.map(drop)?)
    }

    pub async fn unload(&mut self, name: String) -> Result<Vec<String>, CallError> {
        Ok(self.client.unload(UnloadRequest { name }).await?.into_inner().notes)
    }
}

/// Replaces a wildcard address with loopback. A wildcard can be listened on, but Windows cannot
/// connect to one.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        let v4 = address.is_ipv4();
        address.set_ip(if v4 { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
