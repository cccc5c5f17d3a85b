//! How models are listed and found, and what happens while one is not ready.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use covey_proto::{
    Failure, FailureKind,
    peer::{Manners, ModelState, ServedModel},
};
use covey_registry::HeaderSource;
use futures::{FutureExt, future};
use serde_json::json;

use super::{
    fixture::{self, END},
    harness::{COMPLETIONS, CONTEXT, Cluster, joined},
};
use crate::GatewayConfig;

#[actix::test]
async fn models_are_listed_and_found_by_name() {
    let mut cluster = Cluster::start();
    assert_eq!(cluster.chat(json!({"model": null}), &[END]).await.json(200)["model"], "m");
    cluster.view.send_modify(|view| {
        view.models.push(ServedModel { name: "owner/n".into(), ..view.models[0].clone() });
    });
    let list = cluster.get("/v1/models").await.json(200);
    assert_eq!(joined(list["data"].as_array().unwrap(), "/id"), "mowner/n");
    assert_eq!(cluster.get("/v1/models/owner/n").await.json(200)["max_model_len"], CONTEXT);
    assert_eq!(
        cluster.chat(json!({"model": null}), &[]).await.json(400)["error"]["param"],
        "model"
    );

    let unknown = cluster.chat(json!({"model": "x"}), &[]).await;
    assert_eq!(unknown.json(404)["error"]["code"], "model_not_found");
    assert!(unknown.text.contains("`m`, `owner/n`"), "{}", unknown.text);
}

#[actix::test]
async fn a_model_that_is_not_ready_is_a_503_that_says_why() {
    let mut cluster = Cluster::start();
    cluster.view.send_modify(|view| {
        view.models[0].set_state(ModelState::Unavailable);
        view.models[0].detail = "2 GiB short".into();
    });
    let answer = cluster.chat(json!({}), &[]).await;
    assert_eq!(answer.json(503)["error"]["message"], "the model `m` is unavailable: 2 GiB short");
    assert!(answer.headers.contains_key("retry-after"));
}

#[actix::test]
async fn health_needs_a_coordinator_and_a_request_waits_for_the_next_and_for_its_plan() {
    let mut cluster = Cluster::start();
    assert_eq!(cluster.chat(json!({}), &[END]).await.status, 200);
    assert_eq!(cluster.get("/health").await.json(200), json!({"status": "ok"}));
    let ready = cluster.view.send_replace(Default::default());
    assert_eq!(cluster.get("/health").await.status, 503);
    assert_eq!(cluster.get("/v1/models").await.status, 200);
    let during_election = cluster.begin(super::harness::chat(json!({})));
    cluster.view.send_modify(|view| {
        view.clone_from(&ready);
        view.models[0].set_state(ModelState::Loading);
        view.models[0].is_moving = true;
    });
    let during_move = cluster.begin(super::harness::chat(json!({})));
    let early = cluster.submitted().await;
    cluster.fail(&early, FailureKind::Moving);
    cluster.view.send_replace(ready);
    for _ in 0..2 {
        let submit = cluster.submitted().await;
        cluster.play(&submit, &[END]);
    }
    for response in [during_election, during_move] {
        assert_eq!(super::harness::Answer::of(response).await.status, 200);
    }
}

#[actix::test]
async fn a_header_that_could_not_be_fetched_is_fetched_again() {
    let is_reachable = Arc::new(AtomicBool::new(false));
    let seen = is_reachable.clone();
    let headers: HeaderSource = Box::new(move |_| {
        let header = seen.load(Ordering::SeqCst).then(|| Arc::new(fixture::header()));
        future::ready(header.ok_or(Failure::new(FailureKind::Unavailable, "no holder"))).boxed()
    });
    let mut cluster = Cluster::with_headers(GatewayConfig::default(), headers);
    assert_eq!(cluster.chat(json!({}), &[]).await.status, 503);
    is_reachable.store(true, Ordering::SeqCst);
    assert_eq!(cluster.chat(json!({}), &[END]).await.status, 200);
}

#[actix::test]
async fn a_model_without_a_template_serves_only_plain_prompts() {
    let mut header = fixture::header();
    header.metadata.remove("tokenizer.chat_template");
    let mut cluster = Cluster::with(GatewayConfig::default(), header);
    assert_eq!(cluster.chat(json!({}), &[]).await.json(400)["error"]["param"], "model");
    assert_eq!(cluster.post(COMPLETIONS, json!({"prompt": "a"}), &[END]).await.status, 200);
}

#[actix::test]
async fn the_default_model_answers_for_unknown_names_and_for_none() {
    let mut cluster = Cluster::start();
    cluster.view.send_modify(|view| {
        let manners = Some(Manners { is_default: true, ..Manners::default() });
        view.models.push(ServedModel { name: "n".into(), manners, ..view.models[0].clone() });
    });
    for (asked, served) in [(json!("gpt-5"), "n"), (json!(null), "n"), (json!("m"), "m")] {
        assert_eq!(cluster.chat(json!({"model": asked}), &[END]).await.json(200)["model"], served);
    }
}

#[actix::test]
async fn a_name_is_found_in_any_case_unless_only_its_case_tells_two_models_apart() {
    let mut cluster = Cluster::start();
    cluster.view.send_modify(|view| {
        for name in ["Qwen:Q4", "twin", "Twin"] {
            view.models.push(ServedModel { name: name.into(), ..view.models[0].clone() });
        }
    });
    for (asked, served) in [("M:Latest", "m"), ("qwen:q4", "Qwen:Q4"), ("Twin:latest", "Twin")] {
        assert_eq!(cluster.chat(json!({"model": asked}), &[END]).await.json(200)["model"], served);
    }
    assert_eq!(cluster.chat(json!({"model": "TWIN"}), &[]).await.status, 404);
    let tags = cluster.get("/api/tags").await.json(200);
    assert_eq!(tags["models"][1]["name"], "Qwen:Q4");
}
