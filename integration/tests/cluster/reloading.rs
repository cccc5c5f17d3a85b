//! A load under the name of a model that is serving.

use covey_integration::{Api, Events, Launch, Node, refusal};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::{
    streams::{long_model, pipeline},
    support::{ModelFile, answers, completion, prose},
};

/// Starts a stream that outlasts a load, and returns once it has given its first event.
async fn start_stream(api: &Api) -> Events {
    let mut events = api.stream("/v1/completions", completion("Once", 4000, 1.0)).await.unwrap();
    events.next().await.unwrap().unwrap();
    events
}

/// The log-probabilities in the rest of a stream, and whether it ended with an error.
async fn rest(events: Events) -> (Vec<Value>, bool) {
    let events: Vec<_> = events.try_collect().await.unwrap();
    let logprobs = events
        .iter()
        .filter_map(|event| event["choices"][0]["logprobs"]["token_logprobs"].as_array().cloned());
    (logprobs.flatten().collect(), events.last().unwrap()["error"].is_object())
}

async fn cached_tokens(node: &Node) -> u64 {
    let request = completion(&prose()[..1000], 1, 0.0);
    let reply = node.api().post("/v1/completions", &request).await.unwrap();
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn a_stream_during_a_reload_keeps_its_settings_or_ends_with_an_error() {
    let (cluster, model) = pipeline(&["a"]).await;
    let node = &cluster.nodes[0];
    let other = long_model(Synthetic { seed: 1, ..Synthetic::dense() });
    let (calm, _) = rest(start_stream(&node.api()).await).await;
    let reloads = [
        (&model, ["--parallel", "3"], false),
        (&model, ["--kv-type", "f32"], true),
        (&other, ["--parallel", "3"], true),
    ];
    for (file, flags, may_fail) in reloads {
        node.load(&model.path, &[]).unwrap();
        let events = start_stream(&node.api()).await;
        node.load(&file.path, &flags).unwrap();
        let (logprobs, has_failed) = rest(events).await;
        assert!(calm.starts_with(&logprobs), "{flags:?}");
        assert!(logprobs.len() == calm.len() || may_fail && has_failed, "{flags:?}");
    }
}

#[tokio::test]
async fn a_load_of_damaged_weights_never_stops_the_model_that_has_the_name() {
    let (cluster, _model) = pipeline(&["a", "b"]).await;
    let node = &cluster.nodes[0];
    let damaged = ModelFile::edited(Synthetic::dense(), |tensor, values| {
        if tensor.name == "blk.3.attn_v.weight" {
            values.fill(f32::NAN);
        }
    });
    cached_tokens(node).await;
    let load = ["model", "load", &damaged.path, "--as", "m", "--split", "pipeline"];
    let message = refusal(&mut node.command(&load).unwrap()).unwrap();
    assert!(message.contains("not finite"), "{message}");
    assert!(cached_tokens(node).await > 900);
}

#[tokio::test]
async fn a_model_is_replaced_where_there_is_no_room_for_both() {
    let recipe = Synthetic { context: 65_536, layers: 32, ..Synthetic::dense() };
    let first = ModelFile::synthetic(recipe.clone());
    let second = ModelFile::synthetic(Synthetic { seed: 1, ..recipe });
    let node = Launch::named("a").with(&["--memory", "200MiB"]).start().await.unwrap();
    // A node profiles a model once, in memory that no stage has reserved.
    node.run(&["plan", &second.path]).unwrap();
    let plan = node.load(&first.path, &[]).unwrap();
    assert!(plan["context"].as_u64().unwrap() < 65_536, "its KV pool must fill the node");
    let before = answers(&node.api()).await;
    node.load(&second.path, &[]).unwrap();
    assert_ne!(answers(&node.api()).await, before);
}
