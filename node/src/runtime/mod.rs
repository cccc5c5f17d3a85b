//! Opens a node's devices, starts its actors and wires them together.
//!
//! - `gpus`: opens the GPUs that the node uses.
//! - `threads`: chooses the number of compute threads.
//! - `data_dir`: the data folder, and the cluster that the node belongs to.
//! - `serve`: a node that opens ports and runs until it is stopped.
//! - `awake`: keeps the machine from idle sleep while the node has work.
//! - `traces`: sends spans to an OpenTelemetry receiver.

mod awake;
mod data_dir;
pub mod gpus;
mod serve;
pub mod threads;
mod traces;

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use axum::Router;
use covey_actors::{
    Budget, Histories, Identity, Network, Secret, StageConfig, StageWorker, WeightStore,
};
use covey_core::{Coordinator, CoordinatorConfig, CoordinatorHandle, admin::LocalNode};
use covey_cpu::{Cpu, heap};
use covey_gateway::{AdminCaller, Gateway, GatewayConfig};
use covey_memory::RequestMemory;
use covey_proto::peer::{NodeInfo, StageReport};
use covey_registry::{ConstraintCompiler, TokenizerRegistry};
pub use data_dir::stored_models;
use futures::{FutureExt, StreamExt};
use gpus::Gpus;
pub use serve::serve;
use tokio::sync::watch;
pub use traces::Traces;

use crate::{
    client::{Admin, Api},
    settings::{Settings, memory},
};

/// What a node's HTTP and admin servers serve. The node's actors run for as long as this is held.
struct Services {
    node: LocalNode,
    api: Router,
    gateway: Gateway,
    request_memory: RequestMemory,
    usage: Usage,
    stage_reports: watch::Receiver<Vec<StageReport>>,
}

/// Saves the experts' usage history when it is dropped.
pub struct Usage(Arc<Histories>);

impl Drop for Usage {
    fn drop(&mut self) {
        self.0.save();
    }
}

/// Starts a one-node cluster inside this process. It opens no port, and stores nothing but its caches and
/// the experts' usage.
pub fn embed(settings: &Settings) -> Result<(Admin, Api, Usage)> {
    let secret = Secret::generate();
    let token = secret.admin_token();
    let network = Network::alone(Identity::generate().id(), secret);
    let Services { node, api, usage, .. } = start(settings, network, None, String::new())?;
    Ok((
        Admin::in_process(covey_core::admin::routes(node), &token),
        Api::in_process(api, token),
        usage,
    ))
}

fn start(
    settings: &Settings,
    network: Network,
    catalog_dir: Option<PathBuf>,
    api_address: String,
) -> Result<Services> {
    heap::limit_free_memory();
    let shares = memory::shares(settings.memory_cap_bytes)?;
    let threads = threads::choose(settings);
    let gpus = Gpus::open(settings, shares.model_bytes);
    gpus.announce(settings);
    let Gpus { usable, cards, memory_bytes } = gpus;
    let info = NodeInfo {
        name: settings.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        memory_bytes,
        threads: threads.try_into()?,
        cpu: settings.isa.to_string(),
        incarnation: rand::random(),
        gpus: cards,
    };
    let mesh = network.mesh().clone();
    let weights = WeightStore::start(settings.weights.clone(), mesh.clone());
    let cpu = Cpu::new(threads, settings.isa)?;
    let usage = Usage(Arc::new(Histories::new(&settings.data_dir)));
    // A catalog that cannot be read is the coordinator's to report.
    usage.0.label(&stored_models(settings).unwrap_or_default());
    let budget = Budget::new(memory_bytes);
    let request_memory = RequestMemory::new(shares.request_bytes.try_into()?, &budget, heap::trim);
    let stage = StageConfig {
        cpu,
        accelerators: usable,
        budget,
        data_dir: settings.data_dir.clone(),
        histories: Arc::clone(&usage.0),
        headroom_bytes: Box::new(memory::headroom()),
    };
    let reports = StageWorker::launch(stage, mesh.clone(), weights.clone())?;
    let registry = TokenizerRegistry::new(weights.clone());
    let compiler = ConstraintCompiler::new(registry.clone(), request_memory.clone());
    let config = CoordinatorConfig { info, data_dir: catalog_dir };
    let coordinator =
        Coordinator::start(config, network.clone(), &weights, compiler, reports.clone())?;
    let config = GatewayConfig {
        allowed_hosts: settings.allowed_hosts.clone(),
        allowed_origins: settings.allowed_origins.clone(),
        admin: caller(coordinator.clone()),
        memory: request_memory.clone(),
        ..GatewayConfig::new(settings.api_keys.clone(), network.secret())
    };
    let gateway = Gateway::start(config, mesh, registry, coordinator.view());
    let node = LocalNode {
        name: settings.name.clone(),
        api_address,
        has_given_secret: settings.secret.is_some(),
        network,
        weights,
        coordinator,
        stop: watch::Sender::new(None),
    };
    let api = gateway.router();
    Ok(Services { node, api, gateway, request_memory, usage, stage_reports: reports })
}

fn caller(coordinator: CoordinatorHandle) -> AdminCaller {
    Arc::new(move |request| {
        let coordinator = coordinator.clone();
        async move { coordinator.call(request).await }.flatten_stream().boxed()
    })
}
