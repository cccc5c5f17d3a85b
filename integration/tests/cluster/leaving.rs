//! Nodes that pause, stop, leave or are shut out.

use covey_integration::{Cluster, Launch, refusal};

use crate::{
    streams::{a_stream_outlives, pipeline},
    support::{answers, await_serving, completion, holders, prose, state},
};

#[tokio::test]
async fn a_pause_costs_a_stream_nothing_and_keeps_the_cached_kv() {
    let (mut cluster, _model) = pipeline(&["a", "b", "c"]).await;
    let coordinator = cluster.take_coordinator().unwrap();
    let api = coordinator.api();
    let request = completion(&prose()[..1000], 8, 0.9);
    let first = api.post("/v1/completions", &request).await.unwrap();
    let paused = &cluster.nodes[0];
    a_stream_outlives(&coordinator, || drop(paused.run(&["node", "pause"]).unwrap())).await;

    let status = paused.status().unwrap();
    assert_eq!(state(&status, paused.name()), Some("paused"));
    assert!(!holders(&status["models"][0]).contains(&paused.name()));
    let again = paused.api().post("/v1/completions", &request).await.unwrap();
    assert_eq!(again["choices"], first["choices"]);
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 900);

    paused.run(&["node", "resume"]).unwrap();
    paused.await_status(|status| holders(&status["models"][0]).len() == 3).await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_coordinator_that_is_told_to_stop_hands_over_first() {
    let (mut cluster, _model) = pipeline(&["a", "b"]).await;
    let mut old = cluster.take_coordinator().unwrap();
    a_stream_outlives(&cluster.nodes[0], || old.stop().unwrap()).await;
    assert!(!cluster.nodes[0].log().contains("lost the connection"));
}

#[tokio::test]
async fn a_node_that_leaves_is_gone_from_the_status_and_a_lost_one_can_be_forgotten() {
    let (Cluster { nodes }, _model) = pipeline(&["a", "b", "c"]).await;
    let Ok([a, mut b, mut c]) = <[_; 3]>::try_from(nodes) else { unreachable!() };
    a_stream_outlives(&a, || drop(b.run(&["node", "leave"]).unwrap())).await;
    b.wait().unwrap();
    a.await_status(|status| state(status, "b").is_none()).await.unwrap();

    let forget = || a.command(&["node", "forget", "c"]).unwrap();
    assert!(refusal(&mut forget()).unwrap().contains("is running"));
    c.kill().unwrap();
    a.await_status(|status| state(status, "c") == Some("lost")).await.unwrap();
    assert!(forget().status().unwrap().success());
    a.await_status(|status| state(status, "c").is_none()).await.unwrap();
}

#[tokio::test]
async fn a_new_secret_shuts_out_whoever_is_not_given_it() {
    let unjoined = |name| Launch { secret: None, ..Launch::named(name) };
    let a = unjoined("a").start().await.unwrap();
    let old = a.run(&["node", "invite"]).unwrap();
    let mut b = unjoined("b").with(&[old.trim()]).start().await.unwrap();
    let c = unjoined("c").with(&[old.trim()]).start().await.unwrap();
    for node in [&a, &b, &c] {
        node.await_nodes(3).await.unwrap();
    }
    let model = crate::streams::long_model(covey_model::Synthetic::dense());
    a.load(&model.path, &["--split", "pipeline"]).unwrap();
    let before = answers(&a.api()).await;

    let new = a.run(&["node", "invite", "--rotate", "--without", "c"]).unwrap();
    assert_ne!(new, old);
    c.await_nodes(1).await.unwrap();
    let late = unjoined("late").with(&[old.trim()]).start().await.unwrap();
    late.await_log("different cluster secret").await.unwrap();
    let invited = unjoined("d").with(&[new.trim()]).start().await.unwrap();
    invited.await_nodes(3).await.unwrap();

    // The node starts with the old invite, but has stored the new secret and the catalog.
    drop((a, invited));
    b.restart().await.unwrap();
    await_serving(&b).await;
    assert!(b.log().contains("using the new secret"));
    assert_eq!(answers(&b.api()).await, before);
    assert_eq!(b.status().unwrap()["nodes"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn pausing_the_last_able_node_says_what_that_stops() {
    let (cluster, _model) = pipeline(&["a"]).await;
    let output = cluster.nodes[0].command(&["node", "pause"]).unwrap().output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("m is now unavailable"));
}

#[tokio::test]
async fn a_node_that_is_paused_and_stopped_starts_paused() {
    let mut cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let node = &mut cluster.nodes[1];
    for (command, expected) in [("pause", "paused"), ("resume", "ready")] {
        node.run(&["node", command]).unwrap();
        node.run(&["node", "stop"]).unwrap();
        node.wait().unwrap();
        node.restart().await.unwrap();
        let has_joined = |status: &_| matches!(state(status, "b"), Some("paused" | "ready"));
        assert_eq!(state(&node.await_status(has_joined).await.unwrap(), "b"), Some(expected));
    }
}

#[tokio::test]
async fn a_change_that_cannot_be_stored_says_so_and_is_stored_later() {
    let (mut cluster, _model) = pipeline(&["a"]).await;
    let node = &mut cluster.nodes[0];
    let [clusters, aside] = ["clusters", "aside"].map(|name| node.data_dir().join(name));
    std::fs::rename(&clusters, &aside).unwrap();
    for command in [["model", "unload", "m"].as_slice(), &["node", "pause"]] {
        let message = refusal(&mut node.command(command).unwrap()).unwrap();
        assert!(message.contains("a cannot store its state"), "{message}");
    }
    std::fs::rename(&aside, &clusters).unwrap();
    node.await_log("has stored its state after all").await.unwrap();
    node.restart().await.unwrap();
    let status = node.await_status(|status| state(status, "a") == Some("paused")).await.unwrap();
    assert_eq!(status["models"], serde_json::json!([]));
}
