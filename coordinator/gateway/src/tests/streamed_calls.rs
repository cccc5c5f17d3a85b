//! A call's arguments on their way to the client, in every dialect.

use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};

use super::{
    fixture::{ids, says},
    harness::{Answer, CHAT, Cluster, found, joined, merge, post, with_timeout},
};
use crate::GatewayConfig;

const OLLAMA: &str = "/api/chat";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// The start of a call, which ends inside a string.
const BEGUN: &str = r#"<tool_call>{"name": "f", "arguments": {"input": "one\ntwo"#;

/// A request that offers the tool `f`.
fn body(route: &str, fields: Value) -> Value {
    let tool = match route {
        MESSAGES => json!({"name": "f"}),
        RESPONSES => json!({"type": "function", "name": "f"}),
        _ => json!({"type": "function", "function": {"name": "f"}}),
    };
    let messages = json!([{"role": "user", "content": "Hi"}]);
    merge(json!({"messages": messages, "input": "Hi", "tools": [tool], "stream": true}), fields)
}

fn custom_tool() -> Value {
    json!({"tools": [{"type": "custom", "name": "f"}]})
}

/// The arguments that a stream has carried.
fn arguments(route: &str, answer: &Answer) -> String {
    let mut events = answer.events();
    events.retain(|event| event["type"] != "response.output_text.delta");
    match route {
        CHAT => joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"),
        MESSAGES => joined(&events, "/delta/partial_json"),
        _ => joined(&events, "/delta"),
    }
}

#[actix::test]
async fn arguments_are_sent_before_the_call_is_complete() {
    let cases = [
        (CHAT, json!({}), r#"{"input":"one\ntwo"#),
        (MESSAGES, json!({}), r#"{"input":"one\ntwo"#),
        (RESPONSES, json!({}), r#"{"input":"one\ntwo"#),
        (RESPONSES, custom_tool(), "one\ntwo"),
    ];
    let mut cluster = Cluster::agent();
    for (route, fields, sent) in cases {
        let (response, submit) = cluster.running(post(route, body(route, fields)), BEGUN).await;
        cluster.fail(&submit, covey_proto::FailureKind::Internal);
        assert_eq!(arguments(route, &Answer::of(response).await), sent, "{route}");
    }
}

#[actix::test]
async fn a_malformed_call_streams_as_json_that_cannot_be_completed() {
    let turn = says(&format!(r#"{BEGUN}", "b": what}}}}</tool_call>"#));
    let mut cluster = Cluster::agent();
    for route in [CHAT, MESSAGES, RESPONSES] {
        let answer = cluster.post(route, body(route, json!({})), &turn).await;
        let error = serde_json::from_str::<Value>(&arguments(route, &answer)).unwrap_err();
        assert!(error.is_syntax(), "{route}: {error}");
        let endings = [r#""finish_reason":"tool_calls""#, r#""stop_reason":"tool_use""#];
        assert!(!endings.iter().any(|ending| answer.text.contains(ending)), "{}", answer.text);
        let mut items = found(&answer.events(), "/item").as_array().unwrap().clone();
        items.retain(|item| item["type"] == "function_call" && item["status"] == "completed");
        assert_eq!(items, [] as [Value; 0]);
    }
    let answer = cluster.post(OLLAMA, body(OLLAMA, json!({})), &turn).await;
    assert_eq!(found(&answer.lines(), "/message/tool_calls"), json!([]));
}

#[actix::test]
async fn a_custom_tools_input_streams_whole_and_is_never_done_if_the_call_breaks() {
    let mut cluster = Cluster::agent();
    let turn = format!(r#"{BEGUN} \"\ud83c\udf50\""}}}}</tool_call>"#);
    let answer = cluster.post(RESPONSES, body(RESPONSES, custom_tool()), &says(&turn)).await;
    assert_eq!(arguments(RESPONSES, &answer), "one\ntwo \"🍐\"");
    assert_eq!(joined(&answer.events(), "/item/input"), "one\ntwo \"🍐\"");
    for broken in [ids(BEGUN), says(BEGUN)] {
        let events =
            cluster.post(RESPONSES, body(RESPONSES, custom_tool()), &broken).await.events();
        let mut done = events.iter().filter(|event| event["type"] == "response.output_item.done");
        assert!(done.all(|event| event["item"]["type"] == "message"), "{events:?}");
    }
}

#[actix::test]
async fn a_cut_call_is_left_out_where_arguments_are_an_object() {
    let mut cluster = Cluster::agent();
    let whole = |route| body(route, json!({"stream": false}));
    let reply = cluster.post(MESSAGES, whole(MESSAGES), &ids(BEGUN)).await.json(200);
    assert_eq!([&reply["content"], &reply["stop_reason"]], [&json!([]), &json!("max_tokens")]);
    let reply = cluster.post(OLLAMA, whole(OLLAMA), &ids(BEGUN)).await.json(200);
    assert_eq!(reply["message"], json!({"role": "assistant", "content": ""}));
    assert_eq!(reply["done_reason"], "length");
}

#[actix::test]
async fn a_long_number_keeps_its_digits_in_every_dialect() {
    const NUMBER: &str = "98765432109876543210987";
    let turn = format!(r#"<tool_call>{{"name": "f", "arguments": {{"n": {NUMBER}}}}}</tool_call>"#);
    let mut cluster = Cluster::agent();
    let whole = [CHAT, MESSAGES, RESPONSES, OLLAMA].map(|route| (route, false));
    for (route, stream) in whole.into_iter().chain([(OLLAMA, true)]) {
        let answer =
            cluster.post(route, body(route, json!({"stream": stream})), &says(&turn)).await;
        assert!(answer.text.contains(&format!(":{NUMBER}}}")), "{}", answer.text);
    }
}

#[actix::test]
async fn ollama_keeps_a_stream_alive_while_it_holds_a_call_back() {
    let keep_alive = Duration::from_millis(50);
    let mut cluster = Cluster::agent_with(GatewayConfig { keep_alive, ..GatewayConfig::default() });
    let (response, submit) = cluster.running(post(OLLAMA, body(OLLAMA, json!({}))), BEGUN).await;
    let mut chunks = with_timeout(response).await.unwrap().into_body().into_data_stream();
    let writing = async {
        for position in submit.prompt.len() + BEGUN.len().. {
            cluster.write(&submit, position, &ids("a"));
            tokio::time::sleep(keep_alive / 10).await;
        }
    };
    tokio::select! {
        chunk = with_timeout(chunks.next()) => {
            let chunk: Value = serde_json::from_slice(&chunk.unwrap().unwrap()).unwrap();
            assert_eq!(chunk["message"], json!({"role": "assistant", "content": ""}));
        }
        () = writing => unreachable!(),
    }
}
