//! How nodes become a cluster, and what keeps them out.

use covey_integration::{Cluster, Launch, Namespaces, covey, refusal};
use covey_model::Synthetic;

use crate::support::{ModelFile, await_serving};

fn outsider_launch() -> Launch {
    Launch { secret: Some("07".repeat(32)), ..Launch::named("outsider") }
}

#[tokio::test]
async fn an_invite_alone_joins_a_new_cluster_and_a_duplicate_name_gets_a_suffix() {
    let unjoined = Launch { secret: None, ..Launch::named("pc") };
    let founder = unjoined.clone().start().await.unwrap();
    let invite = founder.run(&["node", "invite"]).unwrap();
    assert!(invite.starts_with("covey1") && invite.split_whitespace().count() == 1);
    founder.await_log(&invite).await.unwrap();

    let joiner = unjoined.with(&[invite.trim()]).start().await.unwrap();
    joiner.await_nodes(2).await.unwrap();
    let nodes = &joiner.status().unwrap()["nodes"];
    assert_ne!(nodes[0]["name"], nodes[1]["name"]);
}

#[tokio::test]
async fn a_node_with_another_secret_stays_outside_and_is_told_why() {
    let member = Launch::named("a").start().await.unwrap();
    let outsider =
        outsider_launch().with(&["--peer", member.listen_address()]).start().await.unwrap();
    outsider.await_log("different cluster secret").await.unwrap();
    assert_eq!(member.status().unwrap()["nodes"].as_array().unwrap().len(), 1);

    let mut status = member.command(&["status"]).unwrap();
    let message = refusal(status.env("COVEY_SECRET", outsider_launch().secret.unwrap())).unwrap();
    assert!(message.contains("another cluster"), "{message}");
}

#[tokio::test]
async fn a_node_from_a_copied_data_folder_is_rejected_and_nothing_else_changes() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let [a, b] = &cluster.nodes[..] else { unreachable!() };
    let model = ModelFile::synthetic(Synthetic::dense());
    a.load(&model.path, &["--split", "pipeline"]).unwrap();
    let before = a.status().unwrap();

    let copy = tempfile::tempdir().unwrap();
    for file in ["identity", "secret", "peers"] {
        std::fs::copy(b.data_dir().join(file), copy.path().join(file)).unwrap();
    }
    let mut join = covey(&[]).unwrap();
    join.args(["node", "join", "--no-mdns"]).env("COVEY_DATA_DIR", copy.path());
    join.envs(["COVEY_LISTEN", "COVEY_API", "COVEY_ADMIN"].map(|name| (name, "127.0.0.1:0")));
    let message = refusal(&mut join).unwrap();
    assert!(message.contains("is a copy") && message.contains("identity"), "{message}");

    let after = b.status().unwrap();
    assert_eq!((&after["term"], &after["nodes"]), (&before["term"], &before["nodes"]));
    assert_eq!(after["models"][0]["failovers"], 0);
}

#[tokio::test]
async fn a_busy_port_names_its_flag() {
    let node = Launch::named("a").start().await.unwrap();
    let data = tempfile::tempdir().unwrap();
    let taken = [("--listen", node.listen_address()), ("--api", node.api_address())];
    for (flag, address) in taken.into_iter().chain([("--admin", node.api_address())]) {
        let mut join = covey(&[]).unwrap();
        join.args(["node", "join", "--no-mdns", flag, address]).env("COVEY_DATA_DIR", data.path());
        join.envs(["COVEY_LISTEN", "COVEY_API", "COVEY_ADMIN"].map(|name| (name, "127.0.0.1:0")));
        let message = refusal(&mut join).unwrap();
        assert!(message.contains(flag) && message.contains("in use"), "{message}");
    }
}

#[tokio::test]
async fn a_restarted_node_serves_its_models_again_but_not_the_unloaded() {
    let model = ModelFile::synthetic(Synthetic::dense());
    let node = &mut Cluster::named(&["a"]).await.unwrap().nodes[0];
    node.load(&model.path, &[]).unwrap();
    node.run(&["model", "load", &model.path, "--as", "other"]).unwrap();
    node.run(&["model", "unload", "other"]).unwrap();
    node.restart().await.unwrap();
    await_serving(node).await;
    assert_eq!(node.status().unwrap()["models"].as_array().unwrap().len(), 1);
}

#[tokio::test]
#[ignore = "needs root and iproute2"]
async fn nodes_find_each_other_by_multicast_with_only_the_secret() {
    let network = Namespaces::new(3).unwrap();
    let mut nodes = Vec::new();
    for (index, launch) in
        [Launch::named("a"), Launch::named("b"), outsider_launch()].into_iter().enumerate()
    {
        nodes.push(network.host(index, launch).start().await.unwrap());
    }
    nodes[2].await_log("different cluster secret").await.unwrap();
    for (node, count) in nodes.iter().zip([2, 2, 1]) {
        node.await_nodes(count).await.unwrap();
    }
    let model = ModelFile::synthetic(Synthetic::dense());
    nodes[0].load(&model.path, &["--split", "pipeline"]).unwrap();
    nodes[1].run(&["run", "m", "Hello", "--max-tokens", "4"]).unwrap();
}
