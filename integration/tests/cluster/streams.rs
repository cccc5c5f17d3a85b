//! Streams that are long enough for something to happen during them.

use covey_integration::{Api, Cluster, Events, Node};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::support::{ModelFile, await_serving, completion};

/// This is long enough that the stream is still running when its first token has been read.
const TOKENS: u32 = 1500;

pub fn long_model(recipe: Synthetic) -> ModelFile {
    ModelFile::synthetic(Synthetic { context: 4096, ..recipe })
}

pub async fn pipeline(names: &[&str]) -> (Cluster, ModelFile) {
    let cluster = Cluster::named(names).await.unwrap();
    let model = long_model(Synthetic::dense());
    cluster.nodes[0].load(&model.path, &["--split", "pipeline"]).unwrap();
    for node in &cluster.nodes {
        await_serving(node).await;
    }
    (cluster, model)
}

pub async fn start(api: &Api) -> Events {
    api.stream("/v1/completions", completion("Once", TOKENS, 1.0)).await.unwrap()
}

/// Collects each token with its log-probability. `meanwhile` runs after the first event.
pub async fn tokens(mut events: Events, meanwhile: impl FnOnce()) -> Vec<(Value, Value)> {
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

/// Streams through a node twice, once undisturbed and once through `fault`, and compares the
/// tokens.
pub async fn a_stream_outlives(node: &Node, fault: impl FnOnce()) {
    let api = node.api();
    let calm = tokens(start(&api).await, || {}).await;
    assert!(tokens(start(&api).await, fault).await == calm);
}
