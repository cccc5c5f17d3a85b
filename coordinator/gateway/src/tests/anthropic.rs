//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{
    fixture::{BUSY_HISTORY, BUSY_TURN, END, says},
    harness::{Cluster, broken_stream, conversation, found, joined, keep_alive, merge, post},
};

const ROUTE: &str = "/v1/messages?beta=true";

fn with_tool(fields: Value) -> Value {
    let tools =
        json!([{"name": "f", "input_schema": {"type": "object"}}, {"type": "web_search_20250305"}]);
    conversation(merge(json!({"tools": tools, "max_tokens": 500}), fields))
}

#[actix::test]
async fn a_message_has_a_block_for_each_part_and_is_valid_as_history() {
    let mut cluster = Cluster::agent();
    let reply = cluster.post(ROUTE, with_tool(json!({})), &says(BUSY_TURN)).await.json(200);
    let blocks = reply["content"].as_array().unwrap();
    assert_eq!(found(blocks, "/type"), json!(["thinking", "text", "tool_use", "tool_use"]));
    assert_eq!(found(blocks, "/input"), json!([{"a": 1}, {"a": 2}]));
    assert_eq!(reply["stop_reason"], "tool_use");
    assert_eq!(
        [&reply["usage"]["input_tokens"], &reply["usage"]["cache_read_input_tokens"]],
        [15, 2]
    );

    let result = |index: usize, content| json!({"type": "tool_result", "tool_use_id": blocks[index]["id"], "content": content});
    let results = [result(2, json!("one")), result(3, json!([{"type": "text", "text": "two"}]))];
    let messages =
        json!([{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]);
    let answer = cluster.post(ROUTE, with_tool(json!({"messages": messages})), &[END]).await;
    assert_eq!(answer.prompt(), format!("[f]{BUSY_HISTORY}False"));
}

#[actix::test]
async fn a_stream_starts_and_stops_each_block_under_its_own_event_names() {
    let answer =
        Cluster::agent().post(ROUTE, with_tool(json!({"stream": true})), &says(BUSY_TURN)).await;
    let events = answer.events();
    let mut names: Vec<_> =
        answer.text.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
    assert_eq!(found(&events, "/type"), json!(names));
    names.dedup();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        names,
        [&["message_start"][..], &block.repeat(4), &["message_delta", "message_stop"]].concat()
    );
    let deltas = ["thinking", "text", "partial_json", "stop_reason"]
        .map(|key| joined(&events, &format!("/delta/{key}")));
    assert_eq!(deltas, ["Hm.", "Wait.", r#"{"a":1}{"a":2}"#, "tool_use"]);
}

#[actix::test]
async fn claude_codes_request_gives_one_prompt_whatever_its_billing_line_and_can_be_counted() {
    let mut cluster = Cluster::agent();
    for bill in ["cch=1a2b;", "cch=9f8e;"] {
        let system = json!([
            {"type": "text", "text": format!("x-anthropic-billing-header: {bill}")},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]);
        let messages =
            json!([{"role": "user", "content": "Hi"}, {"role": "system", "content": "Now."}]);
        let thinking = json!({"type": "enabled", "budget_tokens": 2000});
        let body = json!({"system": system, "messages": messages, "thinking": thinking});
        let prompt = cluster.post(ROUTE, body.clone(), &[END]).await.prompt();
        assert_eq!(prompt, "<system:Be brief.><user:Hi><system:Now.>True2000");
        let counted = cluster.post("/v1/messages/count_tokens?beta=true", body, &[]).await;
        assert_eq!(counted.json(200), json!({"input_tokens": prompt.len()}));
        assert!(counted.submits.is_empty());
    }
}

#[actix::test]
async fn a_conversation_that_ends_with_an_answer_is_counted_as_it_would_be_run() {
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]);
    let mut cluster = Cluster::agent();
    let body = json!({"messages": messages});
    let counted = cluster.post("/v1/messages/count_tokens", body.clone(), &[]).await.json(200);
    assert_eq!(counted["input_tokens"], cluster.post(ROUTE, body, &[END]).await.prompt().len());
}

#[actix::test]
async fn each_way_to_stop_has_its_reason() {
    let cases = [
        (json!({}), json!(["end_turn", null])),
        (json!({"max_tokens": 1}), json!(["max_tokens", null])),
        (json!({"stop_sequences": ["b"]}), json!(["stop_sequence", "b"])),
    ];
    let mut cluster = Cluster::start();
    for (fields, ending) in cases {
        let reply = cluster.post(ROUTE, conversation(fields), &says("abc")).await.json(200);
        assert_eq!(json!([reply["stop_reason"], reply["stop_sequence"]]), ending);
    }
}

#[actix::test]
async fn a_bad_request_is_refused_in_anthropics_form_and_names_its_field() {
    let said = |content| json!({"messages": [{"role": "user", "content": content}]});
    let cases = [
        (json!({"messages": []}), "`messages`"),
        (said(json!([{"type": "image"}])), "`messages[0].content[0]`: the model takes text only"),
        (said(json!("a".repeat(3000))), "prompt is too long"),
        (json!({"max_tokens": 0}), "`max_tokens`"),
        (json!({"tools": [{"type": "web_search_20250305"}]}), "`tools[0]`: only Anthropic's"),
        (json!({"tools": [{}]}), "`tools[0].name`"),
        (json!({"tools": [{"name": ""}]}), "`tools[0].name`"),
        (json!({"thinking": {"type": "enabled", "budget_tokens": -2}}), "`thinking.budget_tokens`"),
    ];
    let mut cluster = Cluster::agent();
    for (fields, words) in cases {
        let answer = cluster.post(ROUTE, conversation(fields), &[]).await;
        let reply = answer.json(400);
        assert_eq!([&reply["type"], &reply["error"]["type"]], ["error", "invalid_request_error"]);
        assert!(answer.text.contains(words), "{reply}");
    }
}

#[actix::test]
async fn a_silent_stream_pings_and_a_broken_one_ends_with_an_error() {
    let request = || post(ROUTE, conversation(json!({"stream": true})));
    assert_eq!(keep_alive(request(), 1).await, "event: ping\ndata: {\"type\":\"ping\"}\n\n");
    let answer = broken_stream(request()).await;
    assert_eq!(answer.events().last().unwrap()["error"]["type"], "api_error");
    assert!(!answer.text.contains("message_stop"));
}
