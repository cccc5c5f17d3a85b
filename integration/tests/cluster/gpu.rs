//! Nodes on the first adapter, which in CI is lavapipe.

use std::sync::Arc;

use covey_gpu::{GpuDevice, WgpuDevice};
use covey_integration::{Cluster, Launch, Node, covey};
use covey_model::Synthetic;
use covey_proto::{
    admin::Model,
    peer::{LoadOptions, admin_call::Request, admin_reply::Reply},
};
use serde_json::Value;

use crate::{
    in_process::InProcessNode,
    streams,
    support::{GRANITE, ModelFile, SMOLLM},
};

const ON_GPU: [&str; 2] = ["--device", "gpu"];

/// Whether each of a model's stages is on a GPU.
fn on_gpus(model: &Value) -> Vec<bool> {
    model["stages"].as_array().unwrap().iter().map(|stage| stage["device"] != "cpu").collect()
}

fn assert_knows_paris(node: &Node) {
    let question = "What is the capital of France?";
    let answer = node.run(&["run", "m", question, "--temperature", "0", "--max-tokens", "9"]);
    assert!(answer.as_ref().unwrap().contains("Paris"), "{answer:?}");
}

/// What `covey doctor` says first of GPUs, when one is asked for.
fn gpu_finding(wrapper: &[String]) -> Value {
    let mut doctor = covey(wrapper).unwrap();
    let data = tempfile::tempdir().unwrap();
    doctor.args(["doctor", "--json", "--no-mdns"]).env("COVEY_DATA_DIR", data.path());
    let output = doctor.env("COVEY_DEVICE", "gpu").output().unwrap();
    let profiles: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    profiles.into_iter().find(|finding| finding["check"] == "gpu").unwrap()
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_doctor_checks_a_gpu() {
    let finding = gpu_finding(&[]);
    assert!(finding["found"].as_str().unwrap().contains("agrees with the CPU"), "{finding}");
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_machine_with_no_driver_starts_and_serves_even_if_a_gpu_is_asked_for() {
    let wrapper = ["env", "VK_DRIVER_FILES=/dev/null", "VK_ICD_FILENAMES=/dev/null"];
    let launch = Launch { wrapper: wrapper.map(String::from).into(), ..Launch::named("a") };
    let node = launch.with(&ON_GPU).start().await.unwrap();
    let model = node.load(&ModelFile::synthetic(Synthetic::dense()).path, &[]).unwrap();
    assert_eq!(on_gpus(&model), [false]);
    assert!(node.log().contains("the CPU does all the work: no GPU with a"));
    assert_eq!(gpu_finding(&wrapper.map(String::from))["grade"], "warn");
}

#[tokio::test]
#[ignore = "needs the hub, Linux, and a GPU or lavapipe"]
async fn smollm_answers_on_a_gpu_and_in_a_pipeline_with_a_cpu() {
    let a = Launch::named("a").with(&ON_GPU).with(&["--memory", "700MiB"]);
    let cluster =
        Cluster::start([a, Launch::named("b").with(&["--device", "auto"])]).await.unwrap();
    let a = &cluster.nodes[0];
    let file = ModelFile::converted(SMOLLM, "q8_0");
    let nodes = a.status().unwrap()["nodes"].take();
    assert!(nodes[1]["gpus"].as_array().unwrap().iter().all(|gpu| gpu["kind"] != "software"));

    let alone = a.load(&file.path, &["--context", "512"]).unwrap();
    assert_eq!((on_gpus(&alone), &alone["stages"][0]["node"]), (vec![true], &"a".into()));
    assert_eq!(alone["stages"][0]["device"], nodes[0]["gpus"][0]["name"]);
    assert_knows_paris(a);

    let flags = ["--context", "512", "--layers", "a=12,b/cpu=18", "--kv-type", "q8_0"];
    assert_eq!(on_gpus(&a.load(&file.path, &flags).unwrap()), [true, false]);
    assert_knows_paris(a);
    let peak = a.peak_resident_bytes().unwrap();
    assert!(peak <= 700 << 20, "{peak}");
}

#[tokio::test]
#[ignore = "needs the hub, and a GPU or lavapipe"]
async fn granite_answers_with_its_experts_divided_between_a_gpu_and_a_cpu() {
    let launch = Launch::named("a").with(&ON_GPU).with(&["--gpu-memory", "600MiB"]);
    let node = launch.start().await.unwrap();
    let file = ModelFile::converted(GRANITE, "q8_0");
    assert_eq!(on_gpus(&node.load(&file.path, &["--context", "512"]).unwrap()), [true]);
    assert_knows_paris(&node);
    let status = node.status().unwrap();
    let model = &status["models"][0];
    let holders = [&model["stages"][0]["experts"], &model["expert_workers"][0]];
    assert!(holders.iter().all(|holder| holder["selections"].as_u64() > Some(0)), "{model}");
    assert_eq!(holders[1]["device"], "cpu");
    assert!(status["nodes"][0]["gpus"][0]["planned_bytes"].as_u64().unwrap() <= 600 << 20);
}

/// Starts a node whose GPU offers 256 MiB, and really has `memory_bytes`.
async fn node_with_gpu(memory_bytes: u64) -> (InProcessNode, Arc<WgpuDevice>) {
    let adapter = &covey_gpu::adapters()[0];
    let gpu = adapter.open(adapter.options(memory_bytes)).unwrap();
    let device = GpuDevice::new(Arc::clone(&gpu), 256 << 20, true);
    (InProcessNode::start(vec![Arc::new(device)]).await, gpu)
}

fn kv_tokens(tokens: u32) -> LoadOptions {
    LoadOptions { kv_tokens: Some(tokens), ..LoadOptions::default() }
}

#[actix::test]
#[ignore = "needs a GPU or lavapipe"]
async fn a_stream_outlives_the_loss_of_its_gpu() {
    let (node, gpu) = node_with_gpu(256 << 20).await;
    let file = streams::long_model(Synthetic::dense());
    assert_ne!(node.load(&file, kv_tokens(4096)).await.stages[0].device, "cpu");
    streams::tokens(streams::start(&node.api).await, || gpu.destroy()).await;

    let Reply::Status(status) = node.ask(Request::Status(Default::default())).await else {
        panic!("no status")
    };
    let Model { stages, unused, .. } = &status.models[0];
    assert_eq!((stages.len(), &stages[0].device[..], &unused[0].node[..]), (1, "cpu", "a/gpu"));
    assert!(unused[0].reason.contains("it was lost"), "{unused:?}");
}

#[actix::test]
#[ignore = "needs a GPU or lavapipe"]
async fn a_gpu_that_gives_less_memory_than_it_offered_gets_fewer_layers() {
    // Each of the four layers has 32 MiB of KV.
    let (node, gpu) = node_with_gpu(120 << 20).await;
    let file = ModelFile::synthetic(Synthetic::dense());
    let stages = node.load(&file, kv_tokens(1 << 18)).await.stages;
    let own = stages.iter().find(|stage| stage.device != "cpu").unwrap();
    assert_eq!((gpu.counts().refusals, own.end_layer - own.first_layer), (1, 2));
}
