//! A node's actors in this process, so that a test can hold up the coordinator's thread.

use std::time::Duration;

use actix::Actor;
use covey_actors::{Budget, Network, Secret, parse_source};
use covey_core::{Coordinator, CoordinatorConfig, CoordinatorHandle, stored_models};
use covey_integration::start_worker;
use covey_memory::RequestMemory;
use covey_model::Synthetic;
use covey_proto::{
    Body, Destination, NodeId,
    admin::LoadRequest,
    peer::{
        LoadOptions, NodeInfo, Sampling, Submit, admin_call::Request, admin_reply::Reply,
        generated::Event,
    },
};
use covey_registry::{ConstraintCompiler, TokenizerRegistry};
use futures::StreamExt;
use tokio::{sync::mpsc, time::timeout};

use crate::{drafts::Inbox, support::ModelFile};

const ME: NodeId = NodeId { word0: 1, word1: 1, word2: 1, word3: 1 };
const MEMORY_BYTES: u64 = 1 << 30;
const TOKENS: usize = 40;

/// A wait that takes this long has hung.
const HANG: Duration = Duration::from_secs(60);

async fn load(coordinator: CoordinatorHandle, name: &str, path: String) {
    let request = LoadRequest {
        name: name.into(),
        source: parse_source(&path, None).ok(),
        options: Some(LoadOptions { context: Some(256), ..LoadOptions::default() }),
    };
    let replies: Vec<_> = coordinator.call(Request::Load(request)).await.collect().await;
    assert!(matches!(replies.last(), Some(Reply::Model(_))), "{replies:?}");
}

#[actix::test]
async fn a_model_serves_while_the_coordinators_thread_is_stuck_in_another_models_load() {
    let folder = tempfile::tempdir().unwrap();
    let network = Network::alone(ME, Secret::generate());
    let mesh = network.mesh().clone();
    let (sender, mut gateway) = mpsc::unbounded_channel();
    mesh.register(Destination::Gateway, Inbox(sender).start().recipient());
    let (weights, reports) = start_worker(&mesh, folder.path(), 1 << 30, Vec::new()).unwrap();
    let memory = RequestMemory::new(1 << 20, &Budget::new(0), || {});
    let compiler = ConstraintCompiler::new(TokenizerRegistry::new(weights.clone()), memory);
    let info = NodeInfo { name: "a".into(), memory_bytes: MEMORY_BYTES, ..NodeInfo::default() };
    let config = CoordinatorConfig { info, data_dir: Some(folder.path().to_owned()) };
    let coordinator = Coordinator::start(config, network, &weights, compiler, reports).unwrap();
    let model = ModelFile::synthetic(Synthetic::dense());
    load(coordinator.clone(), "first", model.path.clone()).await;

    // While the view is borrowed, the coordinator's thread blocks as soon as it publishes another. It does
    // that right after it has planned and stored the second model, before it takes any later message.
    let view = coordinator.view();
    let borrowed_view = view.borrow();
    let second_load = actix::spawn(load(coordinator.clone(), "second", model.path.clone()));
    let is_stored = async {
        while stored_models(folder.path()).unwrap().len() < 2 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(HANG, is_stored).await.unwrap();

    let submit = Submit {
        model: "first".into(),
        header_digest: borrowed_view.models[0].header_digest.clone(),
        prompt: vec![1, 2, 3],
        max_tokens: TOKENS as u32,
        sampling: Some(Sampling { top_p: 1.0, repeat_penalty: 1.0, ..Sampling::default() }),
        ..Submit::default()
    };
    mesh.send(ME, submit).unwrap();
    let mut tokens = 0;
    loop {
        let body = timeout(HANG, gateway.recv()).await.unwrap();
        let Some(Body::Generated(reply)) = body else { panic!("{body:?} is no reply") };
        match reply.event.unwrap() {
            Event::Tokens(run) => tokens += run.tokens.len(),
            Event::Finished(_) => break,
            Event::Failed(failure) => panic!("{failure}"),
            Event::Accepted(_) | Event::Started(_) => {}
        }
    }
    assert_eq!(tokens, TOKENS);
    assert!(!second_load.is_finished());

    drop(borrowed_view);
    timeout(HANG, second_load).await.unwrap().unwrap();
}
