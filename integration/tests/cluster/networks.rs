//! Clusters on networks like those of homes and offices. The times that the tests print are only
//! for information.

use std::time::{Duration, Instant};

use covey_integration::{Impairment, Launch, Namespaces, Node, eventually, refusal};
use covey_model::Synthetic;
use serde_json::Value;

use crate::support::{ModelFile, SMOLLM, holders, prose};

/// Starts a node on each host, with no multicast, and tells it only of `peer`.
async fn cluster(network: &Namespaces, hosts: usize, listen: &str, peer: &str) -> Vec<Node> {
    let mut nodes = Vec::new();
    for (host, name) in ["a", "b", "c"].into_iter().take(hosts).enumerate() {
        let launch = Launch::named(name).with(&["--listen", listen, "--peer", peer]);
        nodes.push(network.place(host, launch).start().await.unwrap());
    }
    for node in &nodes {
        node.await_nodes(hosts).await.unwrap();
    }
    nodes
}

async fn ipv4_cluster(network: &Namespaces, hosts: usize) -> Vec<Node> {
    cluster(network, hosts, "0.0.0.0:7470", "10.77.0.1:7470").await
}

/// Loads a pipeline whose weights and long prompts cross the network.
fn assert_serves(nodes: &[Node]) {
    let model = ModelFile::synthetic(Synthetic::dense());
    let plan = nodes[0].load_own_copy(&model.path, &["--split", "pipeline"]).unwrap();
    assert_eq!(holders(&plan).len(), nodes.len());
    nodes[1].run(&["run", "m", &prose()[..1000], "--max-tokens", "4"]).unwrap();
}

fn links(status: &Value) -> impl Iterator<Item = &Value> {
    status["links"].as_array().into_iter().flatten()
}

fn delay(one_way_us: u64) -> Impairment {
    Impairment { delay: Duration::from_micros(one_way_us), ..Impairment::default() }
}

#[tokio::test]
#[ignore = "needs root, iproute2 and VDE"]
async fn the_faster_of_two_paths_is_chosen() {
    let mut network = Namespaces::new(2).unwrap();
    network.add_lan(1).unwrap();
    network.impair(1, delay(10_000)).await.unwrap();
    let nodes = ipv4_cluster(&network, 2).await;
    let is_fast = |link: &&Value| link["address"].as_str().unwrap().starts_with("10.77.1.");
    nodes[0].await_status(|status| links(status).filter(is_fast).count() == 2).await.unwrap();
    assert_serves(&nodes);
}

#[tokio::test]
#[ignore = "needs root and iproute2"]
async fn a_network_with_only_ipv6_and_one_with_an_mtu_of_1280_serve() {
    let network = Namespaces::new(2).unwrap();
    for host in 0..2 {
        network.run(host, "ip link set eth0 mtu 1280").unwrap();
    }
    assert_serves(&ipv4_cluster(&network, 2).await);
    for host in 0..2 {
        network.run(host, "ip -4 address flush dev eth0").unwrap();
        network.run(host, &format!("ip address add fd77::{}/64 dev eth0 nodad", host + 1)).unwrap();
    }
    assert_serves(&cluster(&network, 2, "[::]:7470", "[fd77::1]:7470").await);
}

#[tokio::test]
#[ignore = "needs root and iproute2"]
async fn either_node_can_change_its_address() {
    let network = Namespaces::new(2).unwrap();
    let nodes = ipv4_cluster(&network, 2).await;
    assert_serves(&nodes);
    for (host, node) in nodes.iter().enumerate() {
        let address = format!("10.77.0.{}", host + 101);
        let start = Instant::now();
        network.run(host, "ip -4 address flush dev eth0").unwrap();
        network.run(host, &format!("ip address add {address}/24 dev eth0")).unwrap();
        let is_new = |link: &Value| link["address"] == format!("{address}:7470");
        node.await_status(|status| links(status).any(is_new)).await.unwrap();
        node.await_nodes(2).await.unwrap();
        println!("it was back in {:.1?}", start.elapsed());
        eventually(async || node.run(&["run", "m", "Hi", "--max-tokens", "2"])).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs root, iproute2, nftables and curl"]
async fn a_node_that_is_blocked_one_way_from_the_coordinator_names_the_link() {
    let network = Namespaces::new(3).unwrap();
    let nodes = ipv4_cluster(&network, 3).await;
    assert_serves(&nodes);
    let status = nodes[0].status().unwrap();
    let leader = nodes.iter().position(|node| status["coordinator"] == node.name()).unwrap();
    let cut_off = (leader + 1) % 3;
    let start = Instant::now();
    network.block(leader, cut_off).unwrap();
    let url = nodes[cut_off].api();
    let body = r#"{"model":"m","prompt":"a","max_tokens":1}"#;
    let ask = format!("curl -si --noproxy * {}/v1/completions --json {body}", url.url());
    let reply = network.run(cut_off, &ask).unwrap();
    println!("it answered in {:.1?}", start.elapsed());
    let link =
        format!("from {} to the coordinator {}", nodes[cut_off].name(), nodes[leader].name());
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains(&link), "{reply}");
    assert!(refusal(&mut nodes[cut_off].command(&["status"]).unwrap()).unwrap().contains(&link));
    let other = &nodes[(leader + 2) % 3];
    eventually(async || other.run(&["run", "m", "Hi", "--max-tokens", "2"])).await.unwrap();
}

#[tokio::test]
#[ignore = "needs root, iproute2 and VDE"]
async fn experts_that_fit_stay_with_their_stage_behind_a_slow_link() {
    let mut network = Namespaces::new(2).unwrap();
    network.impair(1, delay(2500)).await.unwrap();
    let nodes = ipv4_cluster(&network, 2).await;
    let model = ModelFile::synthetic(Synthetic::moe());
    let plan = nodes[0].load(&model.path, &[]).unwrap();
    assert_eq!((holders(&plan).len(), &plan["expert_workers"]), (1, &Value::Array(Vec::new())));
    assert!(plan["unused"][0]["reason"].as_str().unwrap().contains("round trip"), "{plan}");
}

#[tokio::test]
#[ignore = "needs root, iproute2 and the hub"]
async fn a_node_receives_little_more_than_its_layers_before_it_is_ready() {
    let network = Namespaces::new(2).unwrap();
    let model = ModelFile::converted(SMOLLM, "q8_0");
    let nodes = ipv4_cluster(&network, 2).await;
    let is_measured = |link: &&Value| link["bytes_per_second"].is_number();
    nodes[0].await_status(|status| links(status).filter(is_measured).count() == 2).await.unwrap();
    let received = || {
        let count = network.run(1, "cat /sys/class/net/eth0/statistics/rx_bytes").unwrap();
        count.trim().parse::<f64>().unwrap()
    };
    let before = received();
    nodes[0].load_own_copy(&model.path, &["--layers", "a=15,b=15", "--no-protect"]).unwrap();
    let ratio = (received() - before) / model.last_stage_bytes(15);
    println!("it received {ratio:.3} times its weights");
    assert!((1.0..1.1).contains(&ratio));
}
