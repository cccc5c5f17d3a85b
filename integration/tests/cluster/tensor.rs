//! Tensor groups give one node's bits, in any shares and whatever happens to their ranks.

use covey_formats::{GgufFile, TensorSource};
use covey_integration::{Cluster, Node};
use covey_model::{Spec, Synthetic};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    speculation::wide,
    streams::{a_stream_outlives, long_model},
    support::{ModelFile, answers, await_serving, completion, prose},
};

/// The nodes of each stage's ranks.
fn ranks(model: &Value) -> Vec<Vec<&str>> {
    let stages = model["stages"].as_array().unwrap().iter();
    stages.map(|stage| stage["ranks"].as_array().unwrap().iter().map(node_name).collect()).collect()
}

fn node_name(rank: &Value) -> &str {
    rank["node"].as_str().unwrap()
}

/// Loads a model on these ranks, as in `a:2+b:1`, and checks that they are the plan's.
fn load_on(node: &Node, model: &ModelFile, group: &str, flags: &[&str]) {
    let spec = Spec::from_header(GgufFile::open(&model.path).unwrap().header()).unwrap();
    let cut = format!("{group}={}", spec.layers.len());
    let plan = node.load(&model.path, &[&["--layers", &cut], flags].concat());
    let names: Vec<_> = group.split('+').map(|rank| &rank[..1]).collect();
    assert_eq!(ranks(&plan.unwrap()), [names]);
}

fn family(model_type: &str) -> Synthetic {
    Synthetic::every_family().find(|recipe| recipe.family.model_type == model_type).unwrap()
}

async fn group(names: &[&str]) -> (Cluster, ModelFile) {
    let cluster = Cluster::named(names).await.unwrap();
    let model = long_model(Synthetic::dense());
    let plan = cluster.nodes[0].load(&model.path, &["--split", "tensor"]).unwrap();
    assert_eq!(ranks(&plan).concat().len(), names.len());
    for node in &cluster.nodes {
        await_serving(node).await;
    }
    (cluster, model)
}

async fn every_share_gives_one_nodes_bits(recipes: impl Iterator<Item = Synthetic>) {
    let cluster = Cluster::named(&["a", "b", "c", "d", "e"]).await.unwrap();
    let node = &cluster.nodes[0];
    let groups = [
        "a:1+b:1",
        "b:1+a:3",
        "a:1+b:1+c:1",
        "c:5+a:2+b:3",
        "a:1+b:1+c:1+d:1+e:1",
        "e:2+d:7+c:1+b:4+a:3",
    ];
    for recipe in recipes {
        let model_type = recipe.family.model_type;
        let model = ModelFile::synthetic(Synthetic { context: 1024, ..recipe });
        load_on(node, &model, "a", &[]);
        let alone = answers(&node.api()).await;
        for group in groups {
            load_on(node, &model, group, &[]);
            assert!(answers(&node.api()).await == alone, "{model_type} on {group}");
        }
    }
}

#[tokio::test]
async fn two_three_and_five_ranks_give_one_nodes_bits() {
    every_share_gives_one_nodes_bits([Synthetic::dense(), Synthetic::moe()].into_iter()).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn two_three_and_five_ranks_give_one_nodes_bits_in_every_family() {
    every_share_gives_one_nodes_bits(Synthetic::every_family()).await;
}

#[tokio::test]
async fn groups_in_a_pipeline_keep_the_bits_of_batches_drafts_grammars_and_cached_prefixes() {
    let cluster = Cluster::named(&["a", "b", "c", "d"]).await.unwrap();
    let node = &cluster.nodes[0];
    let api = node.api();
    let text = prose();
    let ask = async |index: usize| {
        let mut request = completion(&text[..300 + 40 * index], 40, 0.8);
        if index == 0 {
            let schema = json!({"type": "array", "items": {"type": "integer"}, "minItems": 50});
            request["ignore_eos"] = false.into();
            request["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "list", "schema": schema}});
        }
        api.post("/v1/completions", &request).await.unwrap()
    };
    // The second family has recurrent layers and an MTP head, which drafts.
    for recipe in [Synthetic::moe(), family("qwen3_5_text")] {
        let model = long_model(wide(recipe));
        let calm_flags = ["--parallel", "1", "--no-prefix-cache", "--draft", "off"];
        load_on(node, &model, "a", &[&calm_flags[..], &["--kv-type", "kvarn4"]].concat());
        let calm = join_all((0..5).map(&ask)).await;
        assert!(calm[0]["choices"][0]["text"].as_str().unwrap().starts_with('['));

        let flags = ["--layers", "a+b=1,c:2+d:1=3", "--kv-type", "kvarn4", "--draft-depth", "3"];
        assert_eq!(ranks(&node.load(&model.path, &flags).unwrap()).concat().len(), 4);
        for (calm, crowded) in calm.iter().zip(join_all((0..5).map(&ask)).await) {
            assert_eq!(calm["choices"], crowded["choices"]);
        }
        let again = ask(4).await;
        assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(200));
        assert_eq!(again["choices"], calm[4]["choices"]);
    }
}

#[tokio::test]
async fn a_draft_model_on_a_group_changes_no_token_and_status_has_the_time_in_gathers() {
    let (cluster, model) = group(&["a", "b"]).await;
    let node = &cluster.nodes[0];
    let expected = answers(&node.api()).await;
    node.load(&model.path, &["--split", "tensor", "--draft", &model.path, "--draft-depth", "3"])
        .unwrap();
    node.await_status(|status| status["models"][1]["state"] == "ready").await.unwrap();
    assert_eq!(answers(&node.api()).await, expected);
    let reply = node.api().post("/v1/completions", &completion("Once", 100, 0.0)).await.unwrap();
    assert!(reply["timings"]["draft_n_accepted"].as_u64() > Some(50), "{}", reply["timings"]);
    let has_gathered =
        |status: &Value| status["models"][0]["work"]["gather_us"][0].as_u64() > Some(0);
    node.await_status(has_gathered).await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_stream_outlives_a_rank_that_freezes_and_then_one_that_dies() {
    let (mut cluster, _model) = group(&["a", "b", "c"]).await;
    let coordinator = cluster.take_coordinator().unwrap();
    for (lost, (signal, survivors)) in cluster.nodes.iter().zip([("STOP", 2), ("KILL", 1)]) {
        a_stream_outlives(&coordinator, || lost.signal(signal).unwrap()).await;
        assert_eq!(ranks(&coordinator.status().unwrap()["models"][0]).concat().len(), survivors);
    }
}

#[tokio::test]
async fn a_stream_outlives_the_rank_that_samples_and_coordinates() {
    let (mut cluster, _model) = group(&["a", "b", "c"]).await;
    let mut old = cluster.take_coordinator().unwrap();
    a_stream_outlives(&cluster.nodes[0], || old.kill().unwrap()).await;
}

/// With the first of three ranks gone, the third needs heads that the second gives up.
#[tokio::test]
async fn pauses_move_each_kind_of_state_between_shares() {
    let cases = [
        ("llama", "f16"),
        ("qwen3_5_text", "q8_0"),
        ("gemma4_text", "f16"),
        ("deepseek_v3", "f16"),
    ];
    for (model_type, kv_type) in cases {
        let cluster = Cluster::named(&["a", "b", "c"]).await.unwrap();
        let [a, b, c] = &cluster.nodes[..] else { unreachable!() };
        let recipe = Synthetic { hidden_size: 192, heads: 6, kv_heads: 6, ..family(model_type) };
        let model = long_model(recipe);
        load_on(c, &model, "a:1+b:1+c:1", &["--split", "tensor", "--kv-type", kv_type]);
        let request = completion(&prose()[..1000], 8, 0.9);
        let first = c.api().post("/v1/completions", &request).await.unwrap();
        for (paused, survivors) in [(a, 2), (b, 1)] {
            let pause = || drop(paused.run(&["node", "pause"]).unwrap());
            // A long stream on three ranks is slow, so only the plainest state is moved under one.
            if model_type == "llama" && survivors == 2 {
                a_stream_outlives(c, pause).await;
            } else {
                pause();
            }
            assert_eq!(ranks(&c.status().unwrap()["models"][0]).concat().len(), survivors);
            let again = c.api().post("/v1/completions", &request).await.unwrap();
            assert_eq!(again["choices"], first["choices"], "{model_type} on {survivors}");
            let cached_tokens = again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
            assert!(cached_tokens > Some(800), "{model_type} on {survivors}: {cached_tokens:?}");
        }
    }
}
