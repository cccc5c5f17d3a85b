//! A one-node cluster inside the test's own process, so that the test can supply its devices.

use std::sync::Arc;

use covey_actors::{Identity, Network, Secret, parse_source};
use covey_core::{Coordinator, CoordinatorConfig, CoordinatorHandle};
use covey_device::Device;
use covey_gateway::{Gateway, GatewayConfig};
use covey_integration::{Api, eventually, start_worker};
use covey_proto::{
    admin::{LoadRequest, Model},
    peer::{LoadOptions, NodeInfo, admin_call::Request, admin_reply::Reply},
};
use covey_registry::{ConstraintCompiler, TokenizerRegistry};
use futures::StreamExt;
use tempfile::TempDir;
use tokio::net::TcpListener;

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
        let (weights, reports) = start_worker(&mesh, folder.path(), 1 << 30, accelerators).unwrap();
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
