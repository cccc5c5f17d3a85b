//! Requests that end early, by the client's doing or the cluster's.

use covey_proto::{FailureKind, peer::finished::Reason};
use serde_json::json;

use super::harness::{Answer, Cluster, broken_stream, chat, joined, keep_alive};
use crate::limits::MAX_UNREAD_UPDATES;

#[actix::test]
async fn a_client_that_hangs_up_frees_its_work() {
    let mut cluster = Cluster::start();
    let (response, submit) = cluster.running(chat(json!({"stream": true})), "a").await;
    drop(response.await.unwrap());
    assert_eq!(cluster.cancelled().await, submit.request);

    let (response, submit) = cluster.running(chat(json!({})), "a").await;
    response.abort();
    assert_eq!(cluster.cancelled().await, submit.request);
}

#[actix::test]
async fn a_stop_string_cancels_the_sequence_and_keeps_its_usage() {
    let mut cluster = Cluster::start();
    let (response, submit) = cluster.running(chat(json!({"stop": "."})), "ab.cd").await;
    assert_eq!(cluster.cancelled().await, submit.request);
    cluster.finish(&submit, Reason::Cancelled);
    let usage = &Answer::of(response).await.json(200)["usage"];
    assert_eq!(usage["completion_tokens"], 3);
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 2);
}

#[actix::test]
async fn a_full_queue_is_a_429_and_the_other_choices_are_cancelled() {
    let mut cluster = Cluster::start();
    let response = cluster.begin(chat(json!({"stream": true, "n": 2})));
    let first = cluster.submitted().await;
    let second = cluster.submitted().await;
    cluster.accept(&first);
    cluster.fail(&second, FailureKind::Overloaded);
    let answer = Answer::of(response).await;
    assert_eq!(answer.json(429)["error"]["type"], "rate_limit_error");
    assert_eq!(answer.headers["retry-after"], "1");
    assert_eq!(cluster.cancelled().await, first.request);
}

#[actix::test]
async fn a_failure_after_the_headers_is_an_error_event_and_no_finish() {
    let answer = broken_stream(chat(json!({"stream": true}))).await;
    let events = answer.events();
    assert_eq!(joined(&events, "/choices/0/delta/content"), "ab");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "");
    assert_eq!(events.last().unwrap()["error"]["message"], "it went wrong");
    assert!(!answer.text.contains("[DONE]"));
}

#[actix::test]
async fn a_request_whose_model_was_replaced_or_whose_node_is_cut_off_is_a_503() {
    let mut cluster = Cluster::start();
    let (response, submit) = cluster.running(chat(json!({})), "ab").await;
    cluster.fail(&submit, FailureKind::Replaced);
    assert_eq!(Answer::of(response).await.status, 503);

    cluster.view.send_modify(|view| {
        view.coordinator = None;
        view.detail = "a link is down".into();
    });
    assert_eq!(cluster.chat(json!({}), &[]).await.json(503)["error"]["message"], "a link is down");
}

#[actix::test]
async fn headers_and_keep_alives_come_before_the_first_token() {
    assert_eq!(keep_alive(chat(json!({"stream": true})), 1).await, ":\n\n");
}

#[actix::test]
async fn a_client_that_stops_reading_loses_its_sequence() {
    let mut cluster = Cluster::start();
    cluster.view.send_modify(|view| view.models[0].context = 1 << 20);
    let (response, submit) = cluster.running(chat(json!({"stream": true})), "").await;
    for index in 0..2 * MAX_UNREAD_UPDATES {
        cluster.write(&submit, submit.prompt.len() + index, &[97]);
    }
    assert_eq!(cluster.cancelled().await, submit.request);
    let events = Answer::of(response).await.events();
    assert_eq!(events.last().unwrap()["error"]["code"], "client_too_slow");
}
