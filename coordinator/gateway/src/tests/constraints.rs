//! What each dialect requires of an output, as the scheduler's compiled constraint then enforces
//! it.

use covey_proto::peer::Submit;
use covey_text::Allowed;
use serde_json::{Value, json};

use super::{
    fixture::{END, ids, says},
    harness::{CHAT, COMPLETIONS, Cluster, conversation, joined, merge},
};
use crate::limits::MAX_SCHEMA_BYTES;

/// Gives the text that a request's constraint forces after `output`, up to the model's first real
/// choice.
async fn forced(cluster: &mut Cluster, path: &str, fields: Value, output: &str) -> String {
    let body = merge(
        conversation(json!({"input": "Hi", "prompt": (path == COMPLETIONS).then_some("Hi")})),
        fields,
    );
    let answer = cluster.post(path, body, &[END]).await;
    assert_eq!(answer.status, 200, "{}", answer.text);
    let submit = Submit { output: ids(output), ..answer.submits[0].clone() };
    let mut constraint = cluster.compile(&submit).await.unwrap();
    let mut text = String::new();
    while let Allowed::Listed(tokens) = constraint.token_mask().unwrap().allowed
        && let [token @ ..END] = tokens[..]
    {
        constraint.push(token).unwrap();
        text.push(token as u8 as char);
    }
    text
}

/// Each dialect's way to ask for an answer under a schema, and the field that is then at fault.
fn answers(schema: &Value) -> [(&'static str, Value, &'static str); 5] {
    let format = json!({"type": "json_schema", "schema": schema});
    let chat =
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    [
        (CHAT, chat.clone(), "response_format"),
        (COMPLETIONS, chat, "response_format"),
        ("/v1/responses", json!({"text": {"format": format}}), "text.format"),
        ("/v1/messages", json!({"output_config": {"format": format}}), "output_config.format"),
        ("/api/chat", json!({"format": schema}), "format"),
    ]
}

/// Each dialect's way to force a call of the tool `f`, and the field that is then at fault.
fn calls(schema: &Value) -> [(&'static str, Value, &'static str); 4] {
    let function = json!({"name": "f", "parameters": schema});
    let own = json!([{"type": "function", "function": function}]);
    let hosted =
        json!([{"type": "web_search"}, merge(function.clone(), json!({"type": "function"}))]);
    let anthropic = json!([{"name": "f", "input_schema": schema}]);
    [
        (CHAT, json!({"tools": own, "tool_choice": "required"}), "tools[0].function.parameters"),
        (
            CHAT,
            json!({"functions": [function], "function_call": {"name": "f"}}),
            "functions[0].parameters",
        ),
        (
            "/v1/responses",
            json!({"tools": hosted, "tool_choice": {"type": "function", "name": "f"}}),
            "tools[1].parameters",
        ),
        (
            "/v1/messages",
            json!({"tools": anthropic, "tool_choice": {"type": "any"}}),
            "tools[0].input_schema",
        ),
    ]
}

#[actix::test]
async fn every_dialects_schema_and_tool_choice_is_enforced() {
    let mut cluster = Cluster::agent();
    for (path, fields, _) in answers(&json!({"const": "pear"})) {
        assert_eq!(forced(&mut cluster, path, fields, "\"").await, "pear\"", "{path}");
    }
    for (path, fields, _) in calls(&json!({"type": "object"})) {
        let text = forced(&mut cluster, path, fields, "").await;
        assert_eq!(text, "<tool_call>\n{\"name\": \"f\", \"arguments\": {", "{path}");
    }
    let json_mode = json!({"response_format": {"type": "json_object"}, "ignore_eos": true});
    let submit = &cluster.chat(json_mode, &[END]).await.submits[0];
    assert!(submit.end_tokens == [END] && submit.constraint.as_ref().unwrap().is_whole);
}

#[actix::test]
async fn a_schema_that_cannot_be_enforced_is_a_400_that_names_its_field_and_keyword() {
    let schema = json!({"properties": {"a": {"type": "array", "maxItems": "few"}}});
    let mut cluster = Cluster::agent();
    for (path, fields, field) in answers(&schema).into_iter().chain(calls(&schema)) {
        let prompt = (path == COMPLETIONS).then_some("Hi");
        let body = merge(conversation(json!({"input": "Hi", "prompt": prompt})), fields);
        let answer = cluster.post(path, body, &[]).await;
        let names = |word: &str| answer.text.contains(word);
        assert!(
            answer.status == 400 && names(&format!("`{field}`")) && names("maxItems"),
            "{}",
            answer.text
        );
    }
    let loose =
        json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]});
    assert_eq!(cluster.chat(loose, &[END]).await.status, 200);
}

#[actix::test]
async fn a_finished_value_that_breaks_what_no_grammar_follows_is_an_error_in_every_dialect() {
    let schema = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let mut cluster = Cluster::agent();
    let answers = answers(&schema).map(|case| (case, "VALUE"));
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": VALUE}\n</tool_call>";
    for ((path, fields, field), output) in
        answers.into_iter().chain(calls(&schema).map(|case| (case, call)))
    {
        let prompt = (path == COMPLETIONS).then_some("Hi");
        let body = json!({"input": "Hi", "prompt": prompt, "echo": true, "stream": false});
        let body = merge(conversation(body), fields);
        let script = |value| says(&output.replace("VALUE", value));
        let answer = cluster.post(path, body.clone(), &script(r#"{"a": [1, 2]}"#)).await;
        assert_eq!(answer.status, 200, "{}", answer.text);
        let answer = cluster.post(path, body, &script(r#"{"a": [1, 1]}"#)).await;
        let names = |word: &str| answer.text.contains(word);
        assert!(answer.status == 400 && names(field) && names("at /a"), "{}", answer.text);
    }
}

#[actix::test]
async fn a_streamed_call_that_breaks_its_schema_never_becomes_valid_json() {
    let [(_, fields, _), ..] = calls(&json!({"properties": {"a": {"not": {"const": 1}}}}));
    let script = says("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>");
    let answer = Cluster::agent().chat(merge(fields, json!({"stream": true})), &script).await;
    let events = answer.events();
    let arguments = joined(&events, "/choices/0/delta/tool_calls/0/function/arguments");
    assert!(arguments.ends_with("1]") && !arguments.contains('}'), "{arguments}");
    assert!(events.last().unwrap()["error"].is_object() && !answer.text.contains("[DONE]"));
}

#[actix::test]
async fn schemas_past_the_limit_are_refused_with_it() {
    let [(_, fields, _), ..] = answers(&json!({"description": "x".repeat(MAX_SCHEMA_BYTES / 2)}));
    let answer = Cluster::start().chat(merge(fields, json!({"n": 2})), &[]).await;
    assert_eq!(answer.json(400)["error"]["param"], "response_format");
    assert!(answer.text.contains(&MAX_SCHEMA_BYTES.to_string()));
}

#[actix::test]
async fn a_strict_tool_and_a_budget_hold_from_where_they_begin() {
    let mut cluster = Cluster::agent();
    let strict =
        json!({"tools": [{"type": "function", "function": {"name": "f", "strict": true}}]});
    assert_eq!(forced(&mut cluster, CHAT, strict.clone(), "Well").await, "");
    assert!(forced(&mut cluster, CHAT, strict, "Well<tool_call>").await.contains("\"f\""));
    let thinking = json!({"thinking": {"type": "enabled", "budget_tokens": 3}});
    assert_eq!(forced(&mut cluster, "/v1/messages", thinking, "<think>Hm.").await, "</think>");
    assert_eq!(Cluster::start().chat(json!({}), &[END]).await.submits[0].constraint, None);
}

#[actix::test]
async fn every_dialect_takes_a_draft_depth() {
    let mut cluster = Cluster::start();
    for route in [CHAT, "/v1/responses", "/v1/messages", "/api/chat"] {
        let body = |depth: u32| conversation(json!({"input": "Hi", "draft_depth": depth}));
        assert_eq!(cluster.post(route, body(3), &[END]).await.submits[0].draft_depth, Some(3));
        let answer = cluster.post(route, body(64), &[]).await;
        assert!(answer.status == 400 && answer.text.contains("`draft_depth`"), "{route}");
    }
}
