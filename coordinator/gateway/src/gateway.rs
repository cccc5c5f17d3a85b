//! Starts a node's gateway, and wires its parts together.

use std::sync::Arc;

use actix::Addr;
use axum::Router;
use covey_actors::Mesh;
use covey_proto::peer::ClusterView;
use covey_registry::TokenizerRegistry;
use tokio::sync::watch;

use crate::{
    config::GatewayConfig,
    metrics::Metrics,
    routes::{self, AppState, access::Access},
    service::{
        Service,
        actor::{self, SequenceActor},
        models::Models,
    },
};

/// A node's running gateway. Clones share it.
#[derive(Clone)]
pub struct Gateway {
    state: AppState,
    actor: Addr<SequenceActor>,
}

impl Gateway {
    /// Starts the gateway's actor on the current arbiter, and registers it with the mesh. `view`
    /// tells the gateway which node coordinates, and which models are served.
    pub fn start(
        config: GatewayConfig,
        mesh: Mesh,
        registry: TokenizerRegistry,
        view: watch::Receiver<ClusterView>,
    ) -> Self {
        let models = Arc::new(Models::new(view.clone(), registry));
        let metrics = Arc::new(Metrics::new());
        let actor = SequenceActor::launch(mesh, models.clone(), metrics.clone(), view);
        let state = AppState {
            service: Arc::new(Service::new(&config, models, actor.clone())),
            access: Arc::new(Access::new(&config)),
            metrics,
            memory: config.memory,
        };
        Self { state, actor }
    }

    /// Every route of the HTTP API. It may be served on any tokio runtime, or called in process.
    pub fn router(&self) -> Router {
        routes::router(self.state.clone())
    }

    /// Refuses new requests, and lets the open ones finish until `grace` completes. The rest then
    /// get an error, so that no client takes a truncated answer for a complete one.
    pub async fn close(&self, grace: impl Future<Output = ()>) {
        actor::drain(&self.actor, grace).await;
    }
}
