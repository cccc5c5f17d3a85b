//! Experts on workers and on disk, and their history.

use std::fs;

use covey_integration::{Cluster, Launch, Node, eventually, refusal};
use covey_model::Synthetic;
use futures::future::join_all;
use serde_json::Value;

use crate::support::{GRANITE, ModelFile, answers, await_serving, completion, holders, prose};

/// Gets two answers one after the other, and then four at once.
async fn all_answers(node: &Node) -> Vec<Value> {
    let api = node.api();
    let text = prose();
    let ask = async |index: usize| {
        let request = completion(&text[100 * index..150 * index + 40], 12, 0.8);
        api.post("/v1/completions", &request).await.unwrap()["choices"].take()
    };
    [answers(&api).await, join_all((0..4).map(ask)).await].concat()
}

/// Compares one node's answers with two plans: one in which every other node is an expert worker,
/// and one with two stages that are workers too.
async fn workers_give_one_nodes_bits(cluster: &Cluster, model: &str) {
    let node = &cluster.nodes[0];
    let count = cluster.nodes.len();
    let load =
        |flags: &[&str]| node.load(model, &[&["--context", "1024"], flags].concat()).unwrap();
    let plan = load(&["--split", "experts"]);
    assert_eq!((holders(&plan).len(), workers(node).len()), (1, count - 1), "{plan}");
    let spread = all_answers(node).await;
    assert!(workers(node).iter().all(|worker| worker["selections"].as_u64() > Some(0)));

    let layers = plan["stages"][0]["layers"][1].as_u64().unwrap();
    let cut = format!("b={},a={}", layers / 2, layers - layers / 2);
    assert_eq!(holders(&load(&["--split", "experts", "--layers", &cut])), ["b", "a"]);
    let mixed = all_answers(node).await;

    load(&["--layers", &format!("a={layers}")]);
    assert_eq!(workers(node), [] as [Value; 0]);
    let alone = all_answers(node).await;
    assert!(spread == alone && mixed == alone, "{model}");
}

fn workers(node: &Node) -> Vec<Value> {
    node.status().unwrap()["models"][0]["expert_workers"].as_array().unwrap().clone()
}

fn coverage(node: &Node) -> Value {
    serde_json::from_str(&node.run(&["experts", "coverage", "m", "--json"]).unwrap()).unwrap()
}

#[tokio::test]
async fn every_moe_family_gives_one_nodes_bits_with_experts_on_three_nodes() {
    let cluster = Cluster::named(&["a", "b", "c"]).await.unwrap();
    for recipe in Synthetic::every_moe_family() {
        workers_give_one_nodes_bits(&cluster, &ModelFile::synthetic(recipe).path).await;
    }
}

#[tokio::test]
async fn a_reply_accounts_for_its_rows_each_way() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = ModelFile::synthetic(Synthetic::moe());
    let node = &cluster.nodes[0];
    let timings = async |flags: &[&str]| {
        node.load(&model.path, &[flags, &["--draft", "off"]].concat()).unwrap();
        let reply =
            node.api().post("/v1/completions", &completion(vec![1], 10, 0.0)).await.unwrap();
        ["transfer_ms", "sent_bytes", "received_bytes"]
            .map(|key| reply["timings"][key].as_f64().unwrap())
    };
    assert_eq!(timings(&["--layers", "a=4"]).await, [0.0; 3]);
    // The rows are ten tokens of 64 values, through four layers.
    assert_eq!(timings(&["--layers", "a=2,b=2"]).await[1..], [10.0 * 256.0; 2]);
    let [transfer_ms, sent, received] = timings(&["--split", "experts"]).await;
    let selections = workers(node)[0]["selections"].as_f64().unwrap();
    assert_eq!([sent, received], [10.0 * 4.0 * 72.0, selections * 256.0]);
    assert!(transfer_ms > 0.0);
}

#[cfg(unix)]
#[tokio::test]
async fn usage_is_summed_over_the_nodes_outlives_a_restart_and_is_set_aside_when_corrupt() {
    let mut cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let model = ModelFile::synthetic(Synthetic::moe());
    cluster.nodes[0].load(&model.path, &["--layers", "a=2,b=2"]).unwrap();
    let early = refusal(&mut cluster.nodes[0].command(&["experts", "coverage", "m"]).unwrap());
    assert!(early.unwrap().contains("send it some requests first"));
    answers(&cluster.nodes[0].api()).await;

    let report = coverage(&cluster.nodes[1]);
    let status = cluster.nodes[0].status().unwrap();
    let [own, other] = [0, 1]
        .map(|at| status["models"][0]["stages"][at]["experts"]["selections"].as_u64().unwrap());
    assert_eq!(report["selections"], own + other);
    assert!(report["budgets"]["80"]["coverage"].as_f64() >= Some(0.8));
    assert!(report["knee"]["held_out"].is_f64(), "{report}");
    assert!(cluster.nodes[0].run(&["experts", "coverage", "m"]).unwrap().contains("100% │"));

    cluster.nodes.truncate(1);
    let node = &mut cluster.nodes[0];
    node.stop().unwrap();
    node.restart().await.unwrap();
    eventually(async || node.run(&["experts", "coverage", "m"])).await.unwrap();
    assert_eq!(coverage(node)["selections"], own);

    node.stop().unwrap();
    let file =
        fs::read_dir(node.data_dir().join("experts")).unwrap().next().unwrap().unwrap().path();
    fs::write(&file, "{").unwrap();
    node.restart().await.unwrap();
    await_serving(node).await;
    assert!(node.log().contains("is set aside"));
    assert_eq!(fs::read_to_string(file.with_extension("corrupt")).unwrap(), "{");
}

#[tokio::test]
#[ignore = "needs the hub and Linux"]
async fn granite_gives_the_same_bits_on_workers_and_from_disk_within_600_mib() {
    let model = ModelFile::converted(GRANITE, "q8_0");
    let mut cluster = Cluster::named(&["a", "b", "c"]).await.unwrap();
    workers_give_one_nodes_bits(&cluster, &model.path).await;
    cluster.nodes.truncate(2);
    cluster.nodes[0].await_nodes(2).await.unwrap();
    workers_give_one_nodes_bits(&cluster, &model.path).await;

    let small = Launch::named("a").with(&["--memory", "600MiB", "--threads", "2"]);
    let small = small.start().await.unwrap();
    small.load(&model.path, &["--context", "512"]).unwrap();
    let long = completion(&prose()[..2000], 20, 0.7);
    let mut replies = Vec::new();
    for node in [&small, &cluster.nodes[0]] {
        let mut reply = node.api().post("/v1/completions", &long).await.unwrap();
        replies.push((reply["choices"].take(), all_answers(node).await));
    }
    assert!(replies[0] == replies[1]);
    let peak = small.peak_resident_bytes().unwrap();
    let status = small.status().unwrap();
    let experts = &status["models"][0]["stages"][0]["experts"];
    println!("it peaked at {} MiB, with {experts}", peak >> 20);
    assert!(peak <= 600 << 20 && experts["hit_rates"]["disk"].as_f64() > Some(0.0));
}
