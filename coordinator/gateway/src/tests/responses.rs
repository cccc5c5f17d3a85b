//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{
    fixture::{BUSY_HISTORY, BUSY_TURN, END, says},
    harness::{Cluster, broken_stream, found, joined, keep_alive, merge, post},
};

const ROUTE: &str = "/v1/responses";

fn with_tool(fields: Value) -> Value {
    merge(json!({"input": "Hi", "tools": [{"type": "function", "name": "f"}]}), fields)
}

#[actix::test]
async fn a_response_has_an_item_for_each_part_and_is_valid_as_input() {
    let mut cluster = Cluster::agent();
    let reply = cluster.post(ROUTE, with_tool(json!({})), &says(BUSY_TURN)).await.json(200);
    let mut items = reply["output"].as_array().unwrap().clone();
    assert_eq!(
        found(&items, "/type"),
        json!(["reasoning", "message", "function_call", "function_call"])
    );
    assert_eq!(reply["status"], "completed");
    assert_eq!(reply["usage"]["input_tokens_details"]["cached_tokens"], 2);

    for (index, text) in [(2, "one"), (3, "two")] {
        items.push(json!({"type": "function_call_output", "call_id": items[index]["call_id"], "output": text}));
    }
    let fields = json!({"input": items, "instructions": "Be brief.", "reasoning": {"effort": "medium"}, "store": false});
    let answer = cluster.post(ROUTE, with_tool(fields), &[END]).await;
    assert_eq!(answer.prompt(), format!("[f]<system:Be brief.>{BUSY_HISTORY}Truemedium"));
}

#[actix::test]
async fn a_stream_adds_fills_and_finishes_each_item_and_then_completes() {
    let fields = with_tool(json!({"stream": true}));
    let events = Cluster::agent().post(ROUTE, fields, &says(BUSY_TURN)).await.events();
    assert_eq!(found(&events, "/sequence_number"), json!((0..events.len()).collect::<Vec<_>>()));
    let mut names: Vec<_> =
        events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    names.dedup();
    let item = |inner: String| format!("output_item.added {inner} output_item.done");
    let text = |part, stem| item(format!("{part}.added {stem}.delta {stem}.done {part}.done"));
    let call = item("function_call_arguments.delta function_call_arguments.done".into());
    let reasoning = text("reasoning_summary_part", "reasoning_summary_text");
    let answer = text("content_part", "output_text");
    assert_eq!(
        names.join(" "),
        format!("created in_progress {reasoning} {answer} {call} {call} completed")
    );
    assert_eq!(joined(&events, "/delta"), r#"Hm.Wait.{"a":1}{"a":2}"#);
    let done: Vec<_> = events
        .iter()
        .filter(|event| event["type"] == "response.output_item.done")
        .cloned()
        .collect();
    assert_eq!(found(&done, "/item"), events.last().unwrap()["response"]["output"]);
}

#[actix::test]
async fn custom_tools_are_run_namespaces_unpacked_and_hosted_tools_skipped() {
    let tools = json!([
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
    ]);
    let turn = r#"<tool_call>{"name": "patch", "arguments": {"input": "a\nb"}}</tool_call>
        <tool_call>{"name": "files__read", "arguments": {}}</tool_call>"#;
    let mut cluster = Cluster::agent();
    let reply =
        cluster.post(ROUTE, json!({"input": "Hi", "tools": tools}), &says(turn)).await.json(200);
    let patch = &reply["output"][0];
    let read = &reply["output"][1];
    assert_eq!([&patch["type"], &patch["input"]], ["custom_tool_call", "a\nb"]);
    assert_eq!([&read["namespace"], &read["name"]], ["files", "read"]);
    let answer =
        cluster.post(ROUTE, json!({"input": reply["output"], "tools": tools}), &[END]).await;
    let history = r#"<assistant:<tool_call>patch{"input": "a\nb"}<tool_call>files__read{}>"#;
    assert_eq!(answer.prompt(), format!("[patch][files__read]{history}"));
}

#[actix::test]
async fn tools_may_come_among_the_input() {
    let tools = json!([{"type": "function", "name": "g"}]);
    let input = json!([
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"role": "user", "content": "Hi"},
    ]);
    let answer = Cluster::agent().post(ROUTE, with_tool(json!({"input": input})), &[END]).await;
    assert_eq!(answer.prompt(), "[f][g]<user:Hi>");
}

#[actix::test]
async fn a_response_repeats_its_settings_as_they_were_applied() {
    let tools = json!([{"type": "web_search"}, {"type": "function", "name": "f"}]);
    let body = json!({"input": "Hi", "instructions": "Be brief.", "tools": tools,
        "temperature": 0.3, "max_output_tokens": 5, "reasoning": {"effort": "high"}});
    let answer = Cluster::agent().post(ROUTE, body, &[END]).await;
    let tool = json!({"type": "function", "name": "f", "description": null, "parameters": null,
        "strict": false});
    let expected = json!({"instructions": "Be brief.", "tools": [tool], "tool_choice": "auto",
        "temperature": 0.3, "max_output_tokens": 5, "metadata": {}, "previous_response_id": null,
        "reasoning": {"effort": "high", "summary": null}, "text": {"format": {"type": "text"}}});
    let reply = answer.json(200);
    assert_eq!(merge(reply.clone(), expected), reply);
    let top_p = answer.submits[0].sampling.as_ref().unwrap().top_p;
    assert_eq!(reply["top_p"].as_f64().unwrap() as f32, top_p);
    assert!(reply["completed_at"].is_u64());
}

#[actix::test]
async fn a_response_that_is_cut_short_is_incomplete() {
    let body = json!({"input": "Hi", "max_output_tokens": 1});
    let reply = Cluster::start().post(ROUTE, body, &says("ab")).await.json(200);
    assert_eq!(
        [&reply["status"], &reply["incomplete_details"]["reason"]],
        ["incomplete", "max_output_tokens"]
    );
}

#[actix::test]
async fn a_bad_field_is_a_400_that_names_it() {
    let cases = [
        (json!({"input": null}), "input"),
        (
            json!({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}),
            "input[0].content[0]",
        ),
        (json!({"input": [{"type": "function_call_output"}]}), "input[0].call_id"),
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"tools": {}}), "tools"),
        (json!({"tools": [{"type": "function", "name": ""}]}), "tools[0].name"),
        (json!({"reasoning": {"effort": "heroic"}}), "reasoning.effort"),
    ];
    let mut cluster = Cluster::agent();
    for (fields, field) in cases {
        assert_eq!(
            cluster.post(ROUTE, with_tool(fields), &[]).await.json(400)["error"]["param"],
            field
        );
    }
}

#[actix::test]
async fn a_silent_stream_sends_real_events_and_a_broken_one_fails() {
    let request = || post(ROUTE, json!({"input": "Hi", "stream": true}));
    assert!(keep_alive(request(), 2).await.starts_with("event: response.in_progress\ndata: {"));
    let events = broken_stream(request()).await.events();
    let last = events.last().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["error"]["message"]],
        ["response.failed", "it went wrong"]
    );
}
