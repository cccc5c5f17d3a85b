//! Compares answers on published weights with those of independent implementations.

use std::process::Command;

use covey_integration::{Cluster, Launch, covey, stdout_of};
use serde_json::{Value, json};

use crate::{
    bits,
    support::{GRANITE, ModelFile, SMOLLM, answers, completion, prose, python},
};

const POSITIONS: usize = 1000;
const QUESTION: &str = "What is the capital of France?";

/// At 99% of positions our log-probabilities are within 0.05 of transformers': for its best token with
/// the default cache, and for its five best with an f32 one. In a MoE, rounding the cache flips close
/// routes, which shows in the unlikely tokens.
async fn agrees_with_transformers(name: &str) {
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("text");
    std::fs::write(&text, prose()).unwrap();
    let mut oracle = python("transformers_logprobs.py");
    oracle.arg(name).arg(text).arg((POSITIONS + 1).to_string());
    let expected: Value = serde_json::from_str(&stdout_of(&mut oracle).unwrap()).unwrap();

    let node = Launch::named("a").with(&["--threads", "2"]).start().await.unwrap();
    for (kv_type, best) in [("f16", 1), ("f32", 5)] {
        node.load(name, &["--quant", "f16", "--context", "1024", "--kv-type", kv_type]).unwrap();
        let mut request = completion(expected["tokens"].clone(), 0, 0.0);
        request["echo"] = json!(true);
        request["logprobs"] = json!(20);
        let reply = node.api().post("/v1/completions", &request).await.unwrap();
        let ours = &reply["choices"][0]["logprobs"]["top_logprobs"];
        let agrees = |&position: &usize| {
            expected["top"][position].as_array().unwrap()[..best].iter().all(|pair| {
                let ours = ours[position + 1][format!("token_id:{}", pair[0])].as_f64();
                ours.is_some_and(|ours| (ours - pair[1].as_f64().unwrap()).abs() <= 0.05)
            })
        };
        let within = (0..POSITIONS).filter(agrees).count();
        println!("{name}, {kv_type} KV, best {best}: {within} positions within 0.05");
        assert!(within * 100 >= POSITIONS * 99);
    }
}

#[tokio::test]
#[ignore = "needs the hub, and Python with transformers"]
async fn smollm_agrees_with_transformers() {
    agrees_with_transformers(SMOLLM).await;
}

#[tokio::test]
#[ignore = "needs the hub, and Python with transformers"]
async fn granite_agrees_with_transformers() {
    agrees_with_transformers(GRANITE).await;
}

#[test]
#[ignore = "needs the hub"]
fn run_answers_from_a_hub_name_and_then_needs_no_network() {
    let data = tempfile::tempdir().unwrap();
    let mut run = covey(&[]).unwrap();
    run.args(["run", SMOLLM, QUESTION, "--temperature", "0"]).env("COVEY_DATA_DIR", data.path());
    let answer = stdout_of(&mut run).unwrap();
    assert!(answer.contains("Paris"), "{answer}");

    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert_eq!(stdout_of(run.env("HF_ENDPOINT", format!("http://{closed}"))).unwrap(), answer);
}

#[tokio::test]
#[ignore = "needs the hub and llama-quantize"]
async fn llama_cpp_quantizes_our_file_and_its_files_give_the_same_bits_everywhere() {
    let f16 = ModelFile::converted(SMOLLM, "f16");
    let cluster = Cluster::named(&["a", "b", "c"]).await.unwrap();
    for quant in ["Q4_0", "Q8_0", "Q4_K_M"] {
        let model = ModelFile::made_by(|path| {
            stdout_of(Command::new("llama-quantize").args([&f16.path, path, quant])).unwrap();
        });
        bits::a_pipeline_gives_one_nodes_bits(&cluster, &model.path).await;
        let run = ["run", "m", QUESTION, "--temperature", "0", "--max-tokens", "30"];
        let answer = cluster.nodes[2].run(&run).unwrap();
        assert!(answer.contains("Paris"), "{quant}: {answer}");
        if quant == "Q4_K_M" {
            // The scalar kernels take a good part of a second for each token of this model.
            bits::every_isa_and_thread_count_agrees(&model.path, &prose()[..200]).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs the hub and Linux"]
async fn two_nodes_serve_a_model_that_neither_can_hold_and_stay_under_their_caps() {
    let launches = ["a", "b"].map(|name| Launch::named(name).with(&["--memory", "1100MiB"]));
    let cluster = Cluster::start(launches).await.unwrap();
    let plan = cluster.nodes[0].load(GRANITE, &["--context", "1024"]).unwrap();
    // The second node may be a stage, a rank or an expert worker, whichever measures fastest.
    let stages = plan["stages"].as_array().unwrap().iter();
    let ranks = stages.flat_map(|stage| stage["ranks"].as_array().unwrap());
    assert_eq!(ranks.chain(plan["expert_workers"].as_array().unwrap()).count(), 2, "{plan}");
    let text = prose();
    for (index, node) in cluster.nodes.iter().enumerate() {
        crate::support::await_serving(node).await;
        answers(&node.api()).await;
        let long = completion(&text[index..4000], 100, 0.7);
        node.api().post("/v1/completions", &long).await.unwrap();
    }
    for node in &cluster.nodes {
        let peak = node.peak_resident_bytes().unwrap();
        println!("{} peaked at {} MiB", node.name(), peak >> 20);
        assert!(peak <= 1100 << 20);
    }
}
