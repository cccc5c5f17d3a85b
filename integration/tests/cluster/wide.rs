//! The wide weight layout, which a node takes in memory that is to spare.

use std::fs;

use covey_formats::BlockType;
use covey_integration::{Launch, Node};
use covey_model::Synthetic;
use serde_json::{Value, json};

use crate::support::{ModelFile, answers};

/// Rewrites a node's stored times of the wide layout, so that no plan depends on a measurement.
fn make_wide_faster(node: &Node) {
    let mut count = 0;
    for entry in fs::read_dir(node.data_dir().join("profiles")).unwrap() {
        let path = entry.unwrap().path();
        let mut stored: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        if stored["device"].as_str().is_some_and(|device| device.contains(", wide")) {
            stored["layers_us"].as_array_mut().unwrap().fill(json!([0.1, 0.1]));
            stored["head_us"] = json!(0.1);
            fs::write(path, stored.to_string()).unwrap();
            count += 1;
        }
    }
    assert_eq!(count, 1);
}

#[tokio::test]
async fn the_wide_layout_changes_no_bit_and_gives_its_memory_to_the_next_model() {
    let weights = BlockType::Iq2Xxs;
    let low_bit = Synthetic { weights, hidden_size: 512, inner_size: 2048, ..Synthetic::dense() };
    let low_bit = ModelFile::synthetic(low_bit);
    let greedy =
        ModelFile::synthetic(Synthetic { context: 65_536, layers: 32, ..Synthetic::dense() });
    let node = Launch::named("a").with(&["--memory", "200MiB"]).start().await.unwrap();
    for model in [&low_bit, &greedy] {
        node.run(&["plan", &model.path]).unwrap();
    }
    make_wide_faster(&node);

    let compact = node.load(&low_bit.path, &["--context", "1024", "--compact"]).unwrap();
    let expected = answers(&node.api()).await;
    let wide = node.load(&low_bit.path, &["--context", "1024"]).unwrap();
    assert_eq!([&compact["wide_nodes"], &wide["wide_nodes"]], [&json!([]), &json!(["a"])]);
    let weight_bytes = |model: &Value| model["stages"][0]["weight_bytes"].as_u64().unwrap();
    assert!(weight_bytes(&wide) > weight_bytes(&compact) + (1 << 20));
    assert_eq!(answers(&node.api()).await, expected);

    // The second model's default context takes all that the first one's compact weights leave.
    node.run(&["model", "load", &greedy.path, "--as", "other"]).unwrap();
    let is_settled = |status: &Value| {
        let models = status["models"].as_array().unwrap();
        let is_compact =
            |model: &Value| model["state"] == "ready" && model["wide_nodes"] == json!([]);
        models.len() == 2 && models.iter().all(is_compact)
    };
    node.await_status(is_settled).await.unwrap();
    assert_eq!(answers(&node.api()).await, expected);
}
