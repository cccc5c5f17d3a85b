//! Nodes that load a GGUF file from the hub.

use std::{fs, path::Path};

use covey_formats::BlockType;
use covey_integration::{Cluster, Launch, eventually};
use covey_model::{Synthetic, synthetic::write_random};
use serde_json::json;
use tempfile::TempDir;

use super::{
    answers_alone, files,
    mock_hub::{Fault, MockHub, REPO},
};
use crate::support::{GRANITE, ModelFile, answers, await_serving};

/// A node that has this hub, and its own hub cache in `home`.
fn launch(name: &str, hub: &MockHub, home: &TempDir) -> Launch {
    let wrapper = vec![
        "env".into(),
        format!("HF_ENDPOINT={}", hub.endpoint),
        format!("HF_HUB_CACHE={}", home.path().join(name).display()),
        "HF_TOKEN=made-up".into(),
    ];
    Launch { wrapper, ..Launch::named(name) }
}

/// Spreads a model's experts over two nodes, each of which then fetches its spare copies.
async fn load_through_faults(model: &ModelFile) {
    let hub = MockHub::start(&model.path);
    hub.served().faults = [(1, Fault::Stall), (2, Fault::Cut), (3, Fault::Limit)].into();
    let home = tempfile::tempdir().unwrap();
    let cluster = Cluster::start(["a", "b"].map(|name| launch(name, &hub, &home))).await.unwrap();
    let a = &cluster.nodes[0];
    let address = format!("https://huggingface.co/{REPO}");
    let shown = a.load(&address, &["--split", "experts", "--context", "1024"]).unwrap();
    assert_eq!(shown["expert_workers"].as_array().unwrap().len(), 1);
    a.await_status(|status| status["models"][0]["protected"] == true).await.unwrap();
    assert_eq!(answers(&a.api()).await, answers_alone(model).await);

    let waited = |node: &covey_integration::Node| node.log().contains("waiting 2 s for the hub's");
    assert!(cluster.nodes.iter().any(waited));
    let served = hub.served();
    let size = fs::metadata(&model.path).unwrap().len();
    println!("{} requests, for {} bytes of a file of {size}", served.requests, served.bytes);
    assert!(served.faults.is_empty() && served.requests < 150, "{} requests", served.requests);
}

#[tokio::test]
async fn two_nodes_load_768_experts_in_few_requests_through_a_cut_a_stall_and_a_429() {
    // These are granite's layers and experts, with matrices just large enough to be a piece each.
    let config = json!({
        "model_type": "granitemoe", "num_hidden_layers": 24, "num_local_experts": 32,
        "num_experts_per_tok": 8, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 512,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024,
    });
    let write = |path: &str| write_random(config, BlockType::Q8_0.into(), Path::new(path)).unwrap();
    load_through_faults(&ModelFile::made_by(write)).await;
}

#[tokio::test]
#[ignore = "needs the hub"]
async fn two_nodes_load_granite_in_few_requests_through_a_cut_a_stall_and_a_429() {
    load_through_faults(&ModelFile::converted(GRANITE, "q4_0")).await;
}

#[tokio::test]
async fn removing_a_repository_keeps_the_file_that_another_name_was_loaded_from() {
    let model = ModelFile::synthetic(Synthetic::dense());
    let hub = MockHub::start(&model.path);
    let home = tempfile::tempdir().unwrap();
    let mut node = launch("a", &hub, &home).start().await.unwrap();
    node.run(&["model", "load", REPO]).unwrap();
    let download =
        files(home.path()).into_iter().find(|file| file.ends_with("model.gguf")).unwrap();
    node.load(download.to_str().unwrap(), &[]).unwrap();
    node.run(&["model", "remove", REPO]).unwrap();
    node.await_log("which a model uses").await.unwrap();

    node.kill().unwrap();
    let mut offline = covey_integration::covey(&[]).unwrap();
    offline.args(["model", "remove", REPO]).env("COVEY_DATA_DIR", node.data_dir());
    offline.env("COVEY_SECRET", "5e".repeat(32)).env("COVEY_ADMIN", node.admin_address());
    covey_integration::stdout_of(&mut offline).unwrap();
    node.restart().await.unwrap();
    await_serving(&node).await;

    node.run(&["model", "unload", "m"]).unwrap();
    node.run(&["model", "remove", REPO]).unwrap();
    eventually(async || {
        anyhow::ensure!(!download.exists());
        Ok(())
    })
    .await
    .unwrap();
}
