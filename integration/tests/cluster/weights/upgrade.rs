//! Nodes that start from the data folders of version 0.1.0, which `tests/data/README.md` describes.

use std::{fs, path::Path};

use covey_integration::{Launch, Node};
use serde_json::{Value, json};

use super::{files, pieces};
use crate::support::holders;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/0.1.0");

/// Creates two stopped nodes with the stored data folders, which are all that they know of each
/// other.
async fn stopped_pair() -> [Node; 2] {
    let launch = |name| Launch { secret: None, ..Launch::named(name) };
    let mut nodes = [launch("a").start().await.unwrap(), launch("b").start().await.unwrap()];
    let [a, b] = nodes.each_ref().map(|node| node.listen_address().to_owned());
    for node in &mut nodes {
        node.kill().unwrap();
        for file in files(node.data_dir()) {
            fs::remove_file(file).unwrap();
        }
        let stored = Path::new(STORED).join(node.name());
        for file in files(&stored) {
            let copy = node.data_dir().join(file.strip_prefix(&stored).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(file, copy).unwrap();
        }
        let peers = node.data_dir().join("peers");
        let text = fs::read_to_string(&peers).unwrap();
        fs::write(peers, text.replace("127.0.0.1:41710", &a).replace("127.0.0.1:41720", &b))
            .unwrap();
    }
    nodes
}

/// Starts the nodes, and checks that their keys, catalog and histories are whole.
async fn start_and_check(nodes: &mut [Node; 2]) {
    for node in &mut *nodes {
        node.restart().await.unwrap();
    }
    let a = &nodes[0];
    a.await_nodes(2).await.unwrap();
    let is_ready = |status: &Value| {
        let models = status["models"].as_array().unwrap();
        models.len() == 2
            && models.iter().all(|model| model["state"] == "ready")
            && holders(&models[1]) == ["a", "b"]
    };
    let status = a.await_status(is_ready).await.unwrap();
    assert_eq!(
        (&status["models"][1]["name"], &status["models"][1]["context"]),
        (&"m".into(), &96.into())
    );
    let shown = status["nodes"].to_string();
    assert!(shown.contains("bc7cbcb5") && shown.contains("55154f42"), "{shown}");

    let mut load = a.command(&["model", "load", "/proc/self/cwd/moe", "--quant", "f16"]).unwrap();
    covey_integration::stdout_of(load.args(["--as", "unloaded"]).current_dir(a.data_dir()))
        .unwrap();
    for (name, stored) in [("m", 216), ("converted", 448), ("unloaded", 792)] {
        let coverage = a.run(&["experts", "coverage", name, "--json"]).unwrap();
        let selections = serde_json::from_str::<Value>(&coverage).unwrap()["selections"].as_u64();
        // The step that tests each new plan selects a few more.
        assert!((stored..stored + 40).contains(&selections.unwrap()), "{name}: {selections:?}");
    }
    let request = json!({"model": "m", "prompt": "cab", "max_tokens": 20, "temperature": 0});
    let api = nodes[1].api();
    let ask = async || api.post("/v1/completions", &request).await;
    let reply = covey_integration::eventually(ask).await.unwrap();
    assert_eq!(reply["choices"][0]["text"], "aaaababababababababababababababbab");
}

#[tokio::test]
async fn keys_peers_catalog_histories_and_pieces_open_whole() {
    let mut nodes = stopped_pair().await;
    let before = pieces(&nodes[1]);
    start_and_check(&mut nodes).await;
    // A piece that was fetched again would have another time.
    let after = Vec::from_iter(pieces(&nodes[1]).into_values());
    assert!(before.values().all(|piece| after.contains(piece)));
    assert!(before.keys().all(|file| !file.exists()), "the model revision has not been renamed");
}

#[tokio::test]
async fn histories_outlive_the_upgrade_without_the_cache_folders() {
    let mut nodes = stopped_pair().await;
    for node in &nodes {
        fs::remove_dir_all(node.data_dir().join("cache")).unwrap();
    }
    start_and_check(&mut nodes).await;
}
