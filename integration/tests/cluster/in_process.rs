//! A one-node cluster inside the test's own process, so that the test can supply its devices.

use std::{path::Path, sync::Arc};

use covey_actors::{
    Histories, HubConfig, Identity, Mesh, Network, Secret, StageConfig, StageWorker, WeightStore,
    WeightsConfig, parse_source,
};
use covey_core::{Coordinator, CoordinatorConfig, CoordinatorHandle};
use covey_cpu::{Cpu, Isa};
use covey_device::Device;
use covey_gateway::{Gateway, GatewayConfig};
use covey_integration::{Api, eventually};
use covey_proto::{
    admin::{LoadRequest, Model},
    peer::{LoadOptions, NodeInfo, StageReport, admin_call::Request, admin_reply::Reply},
};
use covey_registry::{ConstraintCompiler, TokenizerRegistry};
use futures::StreamExt;
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch};

use crate::support::{ModelFile, completion};

/// A node named "a", with 1 GiB of memory for models.
pub struct InProcessNode {
    coordinator: CoordinatorHandle,
    pub api: Api,
    _gateway: Gateway,
    _folder: TempDir,
}

impl InProcessNode {
    pub async fn start(accelerators: Vec<Arc<dyn Device>>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let network = Network::alone(Identity::generate().id(), Secret::generate());
        let mesh = network.mesh().clone();
        let (weights, reports) = start_worker(&mesh, folder.path(), accelerators);
        let info = NodeInfo { name: "a".into(), memory_bytes: 1 << 30, ..NodeInfo::default() };
        let gateway_config = GatewayConfig::new(Vec::new(), network.secret());
        let registry = TokenizerRegistry::new(weights.clone());
        let compiler = ConstraintCompiler::new(registry.clone(), gateway_config.memory.clone());
        let config = CoordinatorConfig { info, data_dir: None };
        let coordinator =
            Coordinator::start(config, network.clone(), &weights, compiler, reports).unwrap();
        let gateway = Gateway::start(gateway_config, mesh, registry, coordinator.view());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let api = Api::new(&listener.local_addr().unwrap().to_string());
        actix::spawn(covey_gateway::serve(
            listener,
            gateway.router(),
            None,
            GatewayConfig::default().memory,
        ));
        Self { coordinator, api, _gateway: gateway, _folder: folder }
    }

    /// Makes an admin call, and returns its last reply.
    pub async fn ask(&self, request: Request) -> Reply {
        self.coordinator.call(request).await.collect::<Vec<_>>().await.pop().unwrap()
    }

    /// Loads a model as "m", and waits until it serves.
    pub async fn load(&self, file: &ModelFile, options: LoadOptions) -> Model {
        let options = Some(options);
        let source = parse_source(&file.path, None).ok();
        let loaded =
            self.ask(Request::Load(LoadRequest { name: "m".into(), source, options })).await;
        let Reply::Model(model) = loaded else { panic!("{loaded:?}") };
        let request = completion("a", 1, 0.0);
        eventually(async || self.api.post("/v1/completions", &request).await).await.unwrap();
        model
    }
}

/// Starts a weight store, and a stage worker that has 1 GiB. The receiver has the worker's reports.
pub fn start_worker(
    mesh: &Mesh,
    data_dir: &Path,
    accelerators: Vec<Arc<dyn Device>>,
) -> (WeightStore, watch::Receiver<Vec<StageReport>>) {
    let hub = HubConfig { cache_dir: data_dir.join("hub"), ..HubConfig::default() };
    let config = WeightsConfig {
        cache_dir: data_dir.join("cache"),
        disk_bytes: None,
        hub,
        piece_size: Default::default(),
    };
    let weights = WeightStore::start(config, mesh.clone());
    let config = StageConfig {
        cpu: Cpu::new(1, Isa::best()).unwrap(),
        accelerators,
        budget: covey_actors::Budget::new(1 << 30),
        histories: Arc::new(Histories::new(data_dir)),
        data_dir: data_dir.to_owned(),
        headroom_bytes: Box::new(|| i64::MAX),
    };
    let reports = StageWorker::launch(config, mesh.clone(), weights.clone()).unwrap();
    (weights, reports)
}
