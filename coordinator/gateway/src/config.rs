//! The settings that a node gives its gateway.

use std::{sync::Arc, time::Duration};

use covey_actors::{Budget, Secret};
use covey_memory::RequestMemory;
use covey_proto::{
    Failure, FailureKind,
    peer::{admin_call::Request, admin_reply::Reply},
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

/// The memory for requests, if the node gives no budget of its own.
const DEFAULT_MEMORY_BYTES: usize = 512 << 20;

/// Makes an admin call, and gives the coordinator's replies up to its final one.
pub type AdminCaller = Arc<dyn Fn(Request) -> BoxStream<'static, Reply> + Send + Sync>;

/// A gateway's settings. It has no `Debug`, so that keys cannot reach a log.
#[derive(Clone)]
pub struct GatewayConfig {
    /// The keys that clients may present. With none, the API is open.
    pub api_keys: Vec<String>,
    /// The cluster's secret. Its admin token is accepted wherever an API key is, so that the
    /// `covey` command needs no second credential.
    pub secret: watch::Receiver<Secret>,
    /// The names that a request may have as its Host, beside `localhost` and addresses. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// The web pages that may call the API, beside the node's own. `*` is any.
    pub allowed_origins: Vec<String>,
    /// Reaches the coordinator, for the dashboard, the cluster's metrics and `/api/pull`.
    pub admin: AdminCaller,
    /// How long a stream may be silent before it gets a keep-alive.
    pub keep_alive: Duration,
    /// The memory budget that requests and their replies draw on.
    pub memory: RequestMemory,
}

impl GatewayConfig {
    /// Makes a configuration with these credentials, and with defaults for the rest.
    pub fn new(api_keys: Vec<String>, secret: watch::Receiver<Secret>) -> Self {
        Self { api_keys, secret, ..Self::default() }
    }
}

impl Default for GatewayConfig {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            secret: watch::channel(Secret::generate()).1,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            admin: Arc::new(|_| {
                let failure =
                    Failure::new(FailureKind::Unavailable, "this node has no coordinator");
                stream::iter([Reply::Failure(failure)]).boxed()
            }),
            keep_alive: Duration::from_secs(10),
            memory: RequestMemory::new(DEFAULT_MEMORY_BYTES, &Budget::new(0), || ()),
        }
    }
}
