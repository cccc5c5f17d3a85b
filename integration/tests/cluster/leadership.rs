//! Where leadership moves, and what a node that holds no stage can cost the others.

use covey_integration::{Launch, Node};
use covey_model::Synthetic;
use serde_json::Value;

use crate::{
    speculation::wide,
    streams::long_model,
    support::{completion, prose, state},
};

/// Starts two nodes. The laptop creates the cluster, and so leads it.
async fn laptop_and_desk() -> [Node; 2] {
    let laptop = Launch::named("laptop").start().await.unwrap();
    laptop.await_nodes(1).await.unwrap();
    let desk = Launch::named("desk").with(&["--peer", laptop.listen_address()]);
    let desk = desk.start().await.unwrap();
    desk.await_nodes(2).await.unwrap();
    assert_eq!(desk.status().unwrap()["coordinator"], "laptop");
    [laptop, desk]
}

async fn ask(node: &Node) -> Value {
    node.api().post("/v1/completions", &completion(&prose()[..1000], 8, 0.9)).await.unwrap()
}

async fn assert_cached(node: &Node, first: &Value) {
    let again = ask(node).await;
    assert_eq!(again["choices"], first["choices"]);
    let cached = again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached > 800, "{cached}");
}

#[tokio::test]
async fn leadership_and_the_prefix_cache_go_to_the_node_that_holds_the_model() {
    // The second model has exact tails and recurrent slots beside its pages.
    let is_hybrid = |recipe: &Synthetic| {
        recipe.header().unwrap().tensors.iter().any(|tensor| tensor.name.contains("ssm"))
    };
    let hybrid = wide(Synthetic::every_family().find(is_hybrid).unwrap());
    for (recipe, kv_type) in [(Synthetic::dense(), "f16"), (hybrid, "q8_0")] {
        let [_laptop, desk] = laptop_and_desk().await;
        let model = long_model(recipe);
        let path = model.path.as_str();
        // A second model keeps the laptop the coordinator until the first has a cache.
        desk.run(&["model", "load", path, "--as", "other", "--layers", "laptop=4"]).unwrap();
        desk.load(path, &["--layers", "desk=4", "--kv-type", kv_type]).unwrap();
        let first = ask(&desk).await;
        assert_eq!(desk.status().unwrap()["coordinator"], "laptop");
        desk.run(&["model", "unload", "other"]).unwrap();
        desk.await_status(|status| status["coordinator"] == "desk").await.unwrap();
        assert_cached(&desk, &first).await;
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_first_node_that_holds_nothing_and_falls_silent_costs_the_other_nothing() {
    let [laptop, desk] = laptop_and_desk().await;
    let model = long_model(Synthetic::dense());
    desk.load(&model.path, &["--layers", "desk=4"]).unwrap();
    let first = ask(&desk).await;
    desk.await_status(|status| status["coordinator"] == "desk").await.unwrap();
    for _ in 0..3 {
        laptop.signal("STOP").unwrap();
        desk.await_status(|status| state(status, "laptop") == Some("lost")).await.unwrap();
        laptop.signal("CONT").unwrap();
        laptop.await_nodes(2).await.unwrap();
        assert_cached(&desk, &first).await;
    }
    let status = desk.status().unwrap();
    assert_eq!(
        (&status["coordinator"], &status["models"][0]["failovers"]),
        (&"desk".into(), &0.into())
    );
}
