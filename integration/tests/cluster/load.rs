//! Many clients, clients that hang up, and requests that cannot be served.

use covey_integration::{Cluster, Launch, eventually, refusal};
use covey_model::Synthetic;
use futures::{StreamExt, TryStreamExt, future::join_all};
use serde_json::Value;

use crate::support::{ModelFile, completion, prose};

#[tokio::test]
async fn two_hundred_clients_of_whom_a_third_hang_up_leave_every_page_free() {
    let cluster = Cluster::named(&["a", "b"]).await.unwrap();
    let node = &cluster.nodes[0];
    let api = cluster.nodes[0].api();
    let model = ModelFile::synthetic(Synthetic { context: 8192, ..Synthetic::dense() });
    node.load(&model.path, &["--split", "pipeline"]).unwrap();
    let text = prose();
    let client = async |index: usize| {
        let hangs_up = index.is_multiple_of(3);
        let request = completion(&text[index..index + 60], if hangs_up { 8000 } else { 12 }, 1.0);
        let mut events = api.stream("/v1/completions", request).await.unwrap();
        if hangs_up {
            events.next().await.unwrap().unwrap();
        } else {
            let events: Vec<_> = events.try_collect().await.unwrap();
            assert!(events.iter().any(|event| event["choices"][0]["finish_reason"] == "length"));
        }
    };
    join_all((0..200).map(client)).await;

    let is_idle = async || {
        let activity = &node.status()?["models"][0]["activity"];
        let is_free = activity["free_pages"] == activity["total_pages"];
        anyhow::ensure!(
            activity["running"] == 0 && activity["queued"] == 0 && is_free,
            "{activity}"
        );
        Ok(())
    };
    eventually(is_idle).await.unwrap();
}

#[tokio::test]
async fn a_bad_request_gets_an_error_in_openais_form_and_the_node_goes_on() {
    let node = Launch::named("a").start().await.unwrap();
    let model = ModelFile::synthetic(Synthetic::dense());
    node.load(&model.path, &["--context", "128"]).unwrap();
    let requests = [
        (r#"{"model": "m", "prompt": "#.to_owned(), 400, "JSON"),
        (r#"{"model": "n", "prompt": "a"}"#.to_owned(), 404, "m"),
        (completion(vec![1_000_000], 1, 0.0).to_string(), 400, "1000000"),
        (completion(vec![1; 200], 1, 0.0).to_string(), 400, "128"),
    ];
    for (body, status, named) in requests {
        let response = node.api().send("/v1/completions", body).await.unwrap();
        assert_eq!(response.status(), status);
        let reply: Value = response.json().await.unwrap();
        assert!(reply["error"]["message"].as_str().unwrap().contains(named), "{reply}");
    }
    node.api().post("/v1/completions", &completion("a", 1, 0.0)).await.unwrap();
}

#[tokio::test]
async fn a_model_that_does_not_fit_gets_the_shortfall_and_is_not_kept() {
    let node = Launch::named("a").with(&["--memory", "100MiB"]).start().await.unwrap();
    let model = ModelFile::synthetic(Synthetic::dense());
    let load = ["model", "load", &model.path, "--kv-tokens", "1000000"];
    let message = refusal(&mut node.command(&load).unwrap()).unwrap();
    assert!(message.contains(" bytes ") && message.contains("--kv-tokens"), "{message}");
    assert_eq!(node.run(&["model", "list", "--json"]).unwrap().trim(), "[]");
}
