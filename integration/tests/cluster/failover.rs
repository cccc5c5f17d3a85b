//! What a cluster does when it loses a node.

use covey_integration::{Cluster, Events};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::support::{ModelFile, answers, await_serving, completion};

/// Long enough that the stream is still running when its first token has been read.
const TOKENS: u32 = 3000;

async fn pipeline(names: &[&str]) -> (Cluster, ModelFile) {
    let cluster = Cluster::named(names).await.unwrap();
    let model = ModelFile::synthetic(Synthetic { context: 4096, ..Synthetic::dense() });
    cluster.nodes[0].load(&model.path, &["--split", "pipeline"]).unwrap();
    for node in &cluster.nodes {
        await_serving(node).await;
    }
    (cluster, model)
}

/// Each token with its log-probability. `meanwhile` runs after the first event.
async fn tokens(mut events: Events, meanwhile: impl FnOnce()) -> Vec<(Value, Value)> {
    let first = events.next().await.unwrap().unwrap();
    meanwhile();
    let rest: Vec<_> = events.try_collect().await.unwrap();
    let mut tokens = Vec::new();
    for event in [first].iter().chain(&rest) {
        assert!(event["error"].is_null(), "{event}");
        let column = |name| event["choices"][0]["logprobs"][name].as_array().cloned();
        let [ids, logprobs] =
            ["tokens", "token_logprobs"].map(column).map(Option::unwrap_or_default);
        tokens.extend(ids.into_iter().zip(logprobs));
    }
    assert_eq!(tokens.len(), TOKENS as usize);
    tokens
}

/// Streams through the first node twice: in peace, and then through `fault`.
async fn a_stream_outlives(cluster: &Cluster, fault: impl FnOnce()) {
    let api = cluster.nodes[0].api();
    let start =
        async || api.stream("/v1/completions", completion("Once", TOKENS, 1.0)).await.unwrap();
    let calm = tokens(start().await, || {}).await;
    assert!(tokens(start().await, fault).await == calm);
}

#[tokio::test]
async fn killing_the_coordinator_costs_a_stream_nothing_and_gives_a_new_one() {
    let (mut cluster, _model) = pipeline(&["a", "b", "c"]).await;
    let mut old = cluster.take_coordinator().unwrap();
    let term = old.status().unwrap()["term"].as_u64().unwrap();
    a_stream_outlives(&cluster, || old.kill().unwrap()).await;
    for node in &cluster.nodes {
        await_serving(node).await;
        let status = node.status().unwrap();
        assert!(status["coordinator"] != old.name() && status["term"].as_u64().unwrap() > term);
    }
}

#[tokio::test]
async fn two_nodes_survive_the_loss_of_the_follower() {
    let (mut cluster, _model) = pipeline(&["a", "b"]).await;
    let coordinator = cluster.take_coordinator().unwrap();
    let mut follower = std::mem::replace(&mut cluster.nodes[0], coordinator);
    a_stream_outlives(&cluster, || follower.kill().unwrap()).await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_frozen_coordinator_is_replaced_and_does_no_harm_when_it_thaws() {
    let (mut cluster, _model) = pipeline(&["a", "b"]).await;
    let old = cluster.take_coordinator().unwrap();
    let before = answers(&old.api()).await;
    a_stream_outlives(&cluster, || old.signal("STOP").unwrap()).await;
    old.signal("CONT").unwrap();
    for node in [&cluster.nodes[0], &old] {
        node.await_nodes(2).await.unwrap();
        await_serving(node).await;
        assert_eq!(answers(&node.api()).await, before);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn an_expert_worker_that_freezes_or_dies_costs_a_stream_nothing() {
    let model = ModelFile::synthetic(Synthetic { context: 4096, ..Synthetic::moe() });
    for signal in ["STOP", "KILL"] {
        let cluster = Cluster::named(&["a", "b"]).await.unwrap();
        let flags = ["--split", "experts", "--layers", "a=4"];
        let plan = cluster.nodes[0].load(&model.path, &flags).unwrap();
        assert_eq!(plan["expert_workers"][0]["node"], "b");
        a_stream_outlives(&cluster, || cluster.nodes[1].signal(signal).unwrap()).await;
    }
}
