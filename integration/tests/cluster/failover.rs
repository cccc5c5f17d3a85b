//! What a cluster does when it loses a node.

use covey_integration::Cluster;
use covey_model::Synthetic;

use crate::{
    streams::{a_stream_outlives, long_model, pipeline},
    support::{answers, await_serving},
};

#[tokio::test]
async fn killing_the_coordinator_costs_a_stream_nothing_and_gives_a_new_one() {
    let (mut cluster, _model) = pipeline(&["a", "b", "c"]).await;
    let mut old = cluster.take_coordinator().unwrap();
    let term = old.status().unwrap()["term"].as_u64().unwrap();
    a_stream_outlives(&cluster.nodes[0], || old.kill().unwrap()).await;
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
    a_stream_outlives(&cluster.nodes[0], || follower.kill().unwrap()).await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_frozen_coordinator_is_replaced_and_does_no_harm_when_it_thaws() {
    let (mut cluster, _model) = pipeline(&["a", "b"]).await;
    let old = cluster.take_coordinator().unwrap();
    let before = answers(&old.api()).await;
    a_stream_outlives(&cluster.nodes[0], || old.signal("STOP").unwrap()).await;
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
    let model = long_model(Synthetic::moe());
    for signal in ["STOP", "KILL"] {
        let cluster = Cluster::named(&["a", "b"]).await.unwrap();
        let flags = ["--split", "experts", "--layers", "a=4"];
        let plan = cluster.nodes[0].load(&model.path, &flags).unwrap();
        assert_eq!(plan["expert_workers"][0]["node"], "b");
        a_stream_outlives(&cluster.nodes[0], || cluster.nodes[1].signal(signal).unwrap()).await;
    }
}
