//! Requests that meet a shortage of memory, an overflow, a planned change or a node that stops.

use std::sync::atomic::{AtomicBool, Ordering};

use covey_integration::{Cluster, Launch, eventually};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use crate::{
    streams::pipeline,
    support::{ModelFile, answers, completion, holders},
};

#[tokio::test]
async fn the_default_context_outlives_the_one_node_that_has_room_for_it() {
    let launches = [Launch::named("small").with(&["--memory", "128MiB"]), Launch::named("large")];
    let Cluster { mut nodes } = Cluster::start(launches).await.unwrap();
    let model =
        ModelFile::synthetic(Synthetic { context: 65_536, layers: 32, ..Synthetic::dense() });
    assert_eq!(nodes[0].load(&model.path, &["--layers", "large=32"]).unwrap()["context"], 65_536);
    let before = answers(&nodes[0].api()).await;

    nodes[1].kill().unwrap();
    assert_eq!(answers(&nodes[0].api()).await, before);
    assert_eq!(nodes[0].status().unwrap()["models"][0]["context"], 65_536);
    let long = completion("a", 60_000, 0.0).to_string();
    let refused = nodes[0].api().send("/v1/completions", long).await.unwrap();
    assert_eq!(refused.status(), 503);
    assert!(refused.text().await.unwrap().contains("short of memory"));

    nodes[1].restart().await.unwrap();
    eventually(async || {
        nodes[0].api().stream("/v1/completions", completion("a", 60_000, 0.0)).await
    })
    .await
    .map(drop)
    .unwrap();
}

#[tokio::test]
async fn two_models_share_a_small_survivor_after_a_pause_and_after_a_loss() {
    let launches = [Launch::named("small").with(&["--memory", "160MiB"]), Launch::named("large")];
    let Cluster { mut nodes } = Cluster::start(launches).await.unwrap();
    let model =
        ModelFile::synthetic(Synthetic { context: 65_536, layers: 32, ..Synthetic::dense() });
    for name in ["m", "n"] {
        nodes[0]
            .run(&["model", "load", &model.path, "--as", name, "--layers", "large=32"])
            .unwrap();
    }
    let api = nodes[0].api();
    // Each request needs more than the smallest KV pool.
    let answer_both = async || {
        let mut answers = Vec::new();
        for name in ["m", "n"] {
            let mut request = completion("a".repeat(600), 8, 0.0);
            request["model"] = name.into();
            answers.push(api.post("/v1/completions", &request).await.unwrap()["choices"].take());
        }
        answers
    };
    let before = answer_both().await;

    nodes[1].run(&["node", "pause"]).unwrap();
    assert_eq!(answer_both().await, before);
    nodes[1].run(&["node", "resume"]).unwrap();
    eventually(async || {
        let status = nodes[0].status()?;
        let is_back = |model: &Value| holders(model) == ["large"];
        anyhow::ensure!(status["models"].as_array().unwrap().iter().all(is_back), "{status}");
        Ok(())
    })
    .await
    .unwrap();
    nodes[1].kill().unwrap();
    assert_eq!(answer_both().await, before);
}

#[tokio::test]
async fn a_request_that_overflows_the_cache_fails_alone() {
    // Only `~` has anything in the first channel, which the first layer's values magnify.
    let recipe = Synthetic { context: 4096, ..Synthetic::dense() };
    let model = ModelFile::edited(recipe, |tensor, values| {
        for (index, row) in values.chunks_mut(tensor.row_len() as usize).enumerate() {
            match tensor.name.as_str() {
                "token_embd.weight" => row[0] = f32::from(index == usize::from(b'~')),
                "blk.0.attn_v.weight" => row[0] = 1e6,
                _ => {}
            }
        }
    });
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let node = &cluster.nodes[0];
    node.load(&model.path, &["--split", "pipeline"]).unwrap();
    let api = node.api();
    let sound = |prompt: &str| {
        let mut request = completion(prompt, 400, 0.0);
        request["logit_bias"] = serde_json::json!({b'~'.to_string(): -100});
        request
    };
    let first = sound(&"a".repeat(300));
    let second = sound("b");
    let calm = api.post("/v1/completions", &first).await.unwrap();

    let faulty = completion("~".repeat(300), 5, 0.0);
    let (failed, beside) =
        tokio::join!(api.post("/v1/completions", &faulty), api.post("/v1/completions", &first));
    let message = failed.unwrap_err().to_string();
    assert!(message.contains("--kv-type f32") && !message.contains("damaged"), "{message}");
    assert_eq!(beside.unwrap()["choices"], calm["choices"]);
    // This request writes over the pages that overflowed.
    api.post("/v1/completions", &second).await.unwrap();
    let again = api.post("/v1/completions", &first).await.unwrap();
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 299);
    assert!(!cluster.nodes.iter().any(|node| node.log().contains("stopped")));
}

#[cfg(unix)]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn requests_wait_through_pauses_resumes_loads_and_a_change_of_coordinator() {
    let (mut cluster, model) = pipeline(&["a", "b", "c"]).await;
    let mut coordinator = cluster.take_coordinator().unwrap();
    let api = cluster.nodes[0].api();
    let is_over = std::sync::Arc::new(AtomicBool::new(false));
    let seen = is_over.clone();
    let client = tokio::spawn(async move {
        let request = completion("Once", 4, 0.0);
        let calm = api.post("/v1/completions", &request).await.unwrap();
        while !seen.load(Ordering::SeqCst) {
            let reply = api.post("/v1/completions", &request).await.unwrap();
            assert_eq!(reply["choices"], calm["choices"]);
            // A model is planned again for a node that returns only while it is idle.
            tokio::time::sleep(std::time::Duration::from_millis(30)).await;
        }
    });
    let other = &cluster.nodes[1];
    other.run(&["node", "pause"]).unwrap();
    other.run(&["node", "resume"]).unwrap();
    other.await_status(|status| holders(&status["models"][0]).len() == 3).await.unwrap();
    other.run(&["model", "load", &model.path, "--as", "second"]).unwrap();
    other.load(&model.path, &["--split", "pipeline", "--parallel", "3"]).unwrap();
    coordinator.stop().unwrap();
    is_over.store(true, Ordering::SeqCst);
    client.await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_stream_whose_own_node_is_told_to_stop_finishes_or_gets_an_error() {
    let model = ModelFile::synthetic(Synthetic { context: 65_536, ..Synthetic::dense() });
    let mut node = Launch::named("a").start().await.unwrap();
    node.load(&model.path, &[]).unwrap();
    let mut streams = Vec::new();
    for tokens in [65_000, 100] {
        let mut request = completion("Once", tokens, 1.0);
        request["logprobs"] = Value::Null;
        let mut events = node.api().stream("/v1/completions", request).await.unwrap();
        events.next().await.unwrap().unwrap();
        streams.push(events.try_collect::<Vec<_>>());
    }
    node.signal("TERM").unwrap();
    let mut streams = futures::future::try_join_all(streams).await.unwrap();
    let [long, short] = [0, 1].map(|index| streams[index].pop().unwrap());
    assert!(long["error"]["message"].as_str().unwrap().contains("shutting down"), "{long}");
    assert_eq!(short["choices"][0]["finish_reason"], "length");
    node.wait().unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_node_that_joins_fetches_its_layers_before_the_model_moves() {
    let model = crate::streams::long_model(Synthetic::dense());
    let a = Launch::named("a").start().await.unwrap();
    a.load_own_copy(&model.path, &["--split", "pipeline"]).unwrap();
    let before = answers(&a.api()).await;
    let b = Launch::named("b").with(&["--peer", a.listen_address()]).start().await.unwrap();
    a.await_status(|status| holders(&status["models"][0]).len() == 2).await.unwrap();
    assert_eq!(answers(&a.api()).await, before);
    let log = b.log();
    let [fetched, loaded] =
        ["fetched a part of m", "holding a part of m"].map(|text| log.find(text));
    assert!(fetched.is_some() && fetched < loaded, "{log}");
}
