//! A node's actors, wired together.
//!
//! - `home`: the data folder, and the cluster that the node belongs to.
//! - `serve`: a node that opens ports and runs until it is stopped.

mod home;
mod serve;

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use axum::Router;
use covey_actors::{Histories, Identity, Network, Secret, StageConfig, StageWorker, WeightStore};
use covey_core::{Coordinator, CoordinatorConfig};
use covey_cpu::Cpu;
use covey_gateway::{Gateway, GatewayConfig};
use covey_proto::{admin::DescribeNodeResponse, peer::NodeCard};
pub use serve::serve;
use tonic::service::Routes;

use crate::{
    client::{Admin, Api},
    settings::{Settings, memory},
};

/// What a node's two servers serve. Its actors run for as long as these are held.
struct Services {
    admin: Routes,
    api: Router,
    usage: Usage,
}

/// Saves the experts' usage history when it is dropped.
pub struct Usage(Arc<Histories>);

impl Drop for Usage {
    fn drop(&mut self) {
        self.0.save();
    }
}

/// A one-node cluster inside this process. It opens no port, and stores nothing but its caches and
/// the experts' usage.
pub fn embed(settings: &Settings) -> Result<(Admin, Api, Usage)> {
    let network = Network::alone(Identity::generate().id());
    let token = Secret::generate().admin_token();
    let services = start(settings, network, &token, None, DescribeNodeResponse::default())?;
    let Services { admin, api, usage } = services;
    Ok((Admin::in_process(admin, &token), Api::in_process(api, token), usage))
}

fn start(
    settings: &Settings,
    network: Network,
    admin_token: &str,
    catalog_dir: Option<PathBuf>,
    description: DescribeNodeResponse,
) -> Result<Services> {
    let memory_bytes = memory::for_models(settings.memory_cap_bytes)?;
    let card = NodeCard {
        name: settings.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        memory_bytes,
        threads: settings.threads.try_into()?,
        cpu: settings.isa.to_string(),
        incarnation: rand::random(),
    };
    let mesh = network.mesh().clone();
    let weights = WeightStore::start(settings.weights.clone(), mesh.clone());
    let cpu = Cpu::new(settings.threads, settings.isa)?;
    let usage = Usage(Arc::new(Histories::new(&settings.data_dir)));
    let stage = StageConfig {
        cpu,
        memory_bytes,
        data_dir: settings.data_dir.clone(),
        histories: Arc::clone(&usage.0),
        headroom_bytes: Box::new(memory::headroom()),
    };
    let reports = StageWorker::launch(stage, mesh.clone(), weights.clone())?;
    let config = CoordinatorConfig { card, data_dir: catalog_dir };
    let coordinator = Coordinator::start(config, network, reports)?;
    let config = GatewayConfig::new(settings.api_keys.clone(), admin_token.into());
    let gateway = Gateway::start(config, mesh, weights, coordinator.view());
    let admin = covey_core::admin::routes(coordinator, admin_token.into(), description);
    Ok(Services { admin, api: gateway.router(), usage })
}
