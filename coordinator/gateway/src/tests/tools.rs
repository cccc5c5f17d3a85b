//! Tool calls and reasoning in OpenAI's chat.

use covey_proto::peer::Manners;
use serde_json::{Value, json};

use super::{
    fixture::{BUSY_HISTORY, BUSY_TURN, END, says},
    harness::{CHAT, Cluster, conversation, found, joined, merge, post},
};

fn with_tool(fields: Value) -> Value {
    merge(json!({"tools": [{"type": "function", "function": {"name": "f"}}]}), fields)
}

#[actix::test]
async fn a_reply_with_reasoning_and_two_calls_is_valid_as_history() {
    let mut cluster = Cluster::agent();
    let reply = cluster.chat(with_tool(json!({})), &says(BUSY_TURN)).await.json(200);
    let choice = &reply["choices"][0];
    let message = &reply["choices"][0]["message"];
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm.", "Wait."]);
    assert_eq!(
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
        "Hm.</think>".len()
    );

    let result = |index: usize, text| json!({"role": "tool", "tool_call_id": message["tool_calls"][index]["id"], "content": text});
    let messages = json!([message, result(0, "one"), result(1, "two")]);
    let answer = cluster.chat(with_tool(json!({"messages": messages})), &[END]).await;
    assert_eq!(answer.prompt(), format!("[f]{BUSY_HISTORY}"));
}

#[actix::test]
async fn streamed_calls_have_indexes_and_ids_and_their_names_come_early() {
    let mut cluster = Cluster::agent();
    let events = cluster.chat(with_tool(json!({"stream": true})), &says(BUSY_TURN)).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/reasoning_content"), "Hm.");
    let column = |name| found(&events, &format!("/choices/0/delta/tool_calls/0/{name}"));
    let mut arguments = [String::new(), String::new()];
    for call in found(&events, "/choices/0/delta/tool_calls/0").as_array().unwrap() {
        let index = call["index"].as_u64().unwrap() as usize;
        arguments[index] += call["function"]["arguments"].as_str().unwrap();
    }
    assert_eq!(arguments, [r#"{"a":1}"#, r#"{"a":2}"#]);
    assert!(column("id")[0] != column("id")[1] && column("id")[1].is_string());
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");

    let cut = with_tool(json!({"stream": true, "max_tokens": BUSY_TURN.find('1')}));
    let events = cluster.chat(cut, &says(BUSY_TURN)).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/function/name"), "f");
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"), r#"{"a":"#);
    assert_eq!(joined(&events, "/choices/0/delta/content"), "Wait.");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "length");
}

#[actix::test]
async fn a_streamed_call_that_breaks_has_arguments_that_no_client_can_run() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"a": one}}</tool_call>"#;
    let events =
        Cluster::agent().chat(with_tool(json!({"stream": true})), &says(text)).await.events();
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"), r#"{"a":]"#);
    assert_eq!(joined(&events, "/choices/0/delta/content"), text);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
}

#[actix::test]
async fn a_stop_string_in_the_reasoning_leaves_the_answer_to_come() {
    let script = says("<think>Wait for END.</think>Yes. END No.");
    let choice =
        &Cluster::agent().chat(json!({"stop": "END"}), &script).await.json(200)["choices"][0];
    assert_eq!(choice["message"]["reasoning_content"], "Wait for END.");
    assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], ["Yes. ", "stop"]);
}

#[actix::test]
async fn continued_reasoning_goes_on_as_reasoning() {
    let last = json!({"role": "assistant", "reasoning_content": "First,"});
    let messages = json!([{"role": "user", "content": "Hi"}, last]);
    let answer =
        Cluster::agent().chat(json!({"messages": messages}), &says(" greet.</think>Hello")).await;
    assert_eq!(answer.prompt(), "<user:Hi><think>\nFirst,");
    let message = &answer.json(200)["choices"][0]["message"];
    assert_eq!([&message["reasoning_content"], &message["content"]], [" greet.", "Hello"]);
}

#[actix::test]
async fn a_whole_reply_has_a_malformed_call_as_text_alone_in_every_dialect() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"a": one}}</tool_call>"#;
    let flat = json!({"tools": [{"type": "function", "name": "f"}]});
    let cases = [
        (CHAT, with_tool(json!({})), "/choices/0/message/content"),
        ("/api/chat", with_tool(json!({"stream": false})), "/message/content"),
        ("/v1/responses", merge(flat, json!({"input": "Hi"})), "/output/0/content/0/text"),
        ("/v1/messages", json!({"tools": [{"name": "f"}]}), "/content/0/text"),
    ];
    let mut cluster = Cluster::agent();
    for (route, fields, pointer) in cases {
        let answer = cluster.post(route, conversation(fields), &says(text)).await;
        assert_eq!(answer.json(200).pointer(pointer).unwrap(), text, "{route}");
        let calls = [r#""tool_calls""#, "function_call", "tool_use"];
        assert!(!calls.iter().any(|word| answer.text.contains(word)), "{}", answer.text);
    }
}

#[actix::test]
async fn only_the_allowed_tools_are_offered() {
    let nested = |name| json!({"type": "function", "function": {"name": name}});
    let flat = |name| json!({"type": "function", "name": name});
    let allowed = json!({"mode": "required", "tools": [nested("g")]});
    let chat = json!({"tools": [nested("f"), nested("g")],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}});
    let responses = json!({"input": "Hi", "tools": [flat("f"), flat("g")], "tool_choice":
        {"type": "allowed_tools", "mode": "auto", "tools": [flat("g"), {"type": "web_search"}]}});
    let mut cluster = Cluster::agent();
    for (route, fields, is_required) in [(CHAT, chat, true), ("/v1/responses", responses, false)] {
        let answer = cluster.post(route, conversation(fields), &[END]).await;
        assert_eq!(answer.prompt(), "[g]<user:Hi>");
        assert_eq!(answer.submits[0].constraint.as_ref().unwrap().is_whole, is_required);
    }
}

#[actix::test]
async fn history_may_lack_content_and_have_arguments_in_either_form() {
    let mut cluster = Cluster::agent();
    let calling = |arguments| json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
    let cases = [
        calling(json!({"a": 1})),
        calling(json!(r#"{"a":1}"#)),
        merge(calling(json!({"a": 1})), json!({"content": null})),
    ];
    for message in cases {
        let answer = cluster.chat(json!({"messages": [message], "tools": null}), &[END]).await;
        assert_eq!(answer.prompt(), r#"<assistant:<tool_call>f{"a": 1}>"#);
    }
    let answer = cluster.chat(json!({"messages": [calling(json!("[1]"))]}), &[]).await;
    assert_eq!(answer.prompt(), r#"<assistant:<tool_call>f{"invalid_arguments": "[1]"}>"#);
}

#[actix::test]
async fn a_long_integer_in_an_object_of_arguments_reaches_the_prompt_whole() {
    let digits = "12345678901234567890123";
    let arguments = json!({"id": ["DIGITS"]});
    let function = json!({"name": "f", "arguments": arguments});
    let block = json!({"type": "tool_use", "id": "t", "name": "f", "input": arguments});
    let turns = [
        ("/api/chat", json!({"role": "assistant", "tool_calls": [{"function": function}]})),
        ("/v1/messages", json!({"role": "assistant", "content": [block]})),
    ];
    let mut cluster = Cluster::agent();
    for (route, turn) in turns {
        let body = conversation(json!({"messages": [turn]})).to_string();
        let answer =
            cluster.exchange(post(route, body.replace("\"DIGITS\"", digits)), &[END]).await;
        assert!(
            answer.prompt().contains(&format!(r#"f{{"id": [{digits}]}}"#)),
            "{}",
            answer.prompt()
        );
    }
}

#[actix::test]
async fn the_older_functions_are_read_and_answered_in_their_own_form() {
    let call = json!({"name": "f", "arguments": r#"{"a":1}"#});
    let messages = json!([
        {"role": "assistant", "content": null, "function_call": call},
        {"role": "function", "name": "f", "content": "one"},
    ]);
    let fields =
        json!({"functions": [{"name": "f"}], "function_call": "auto", "messages": messages});
    let answer = Cluster::agent().chat(fields, &says(BUSY_TURN)).await;
    assert_eq!(answer.prompt(), r#"[f]<assistant:<tool_call>f{"a": 1}><tool:one>"#);
    let choice = &answer.json(200)["choices"][0];
    assert_eq!(
        (&choice["message"]["function_call"], &choice["message"]["tool_calls"]),
        (&call, &Value::Null)
    );
    assert_eq!(choice["finish_reason"], "function_call");
}

#[actix::test]
async fn calls_can_be_limited_to_one_or_to_none() {
    let mut cluster = Cluster::agent();
    let reply =
        cluster.chat(with_tool(json!({"parallel_tool_calls": false})), &says(BUSY_TURN)).await;
    assert_eq!(reply.json(200)["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 1);
    let answer = cluster.chat(with_tool(json!({"tool_choice": "none"})), &says(BUSY_TURN)).await;
    assert_eq!(answer.prompt(), "<user:Hi>");
    assert_eq!(answer.json(200)["choices"][0]["finish_reason"], "stop");
}

#[actix::test]
async fn a_stop_string_does_not_turn_a_required_call_into_prose() {
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>";
    let fields = with_tool(json!({"tool_choice": "required", "stop": "\n"}));
    let choice = &Cluster::agent().chat(fields, &says(call)).await.json(200)["choices"][0];
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!(choice["message"]["content"], Value::Null);
}

#[actix::test]
async fn a_template_without_tools_refuses_them_unless_it_has_the_generic_format() {
    let mut cluster = Cluster::start();
    let answer = cluster.chat(with_tool(json!({})), &[]).await;
    assert!(
        answer.json(400)["error"]["param"] == "tools"
            && answer.text.contains("--tool-format generic")
    );
    cluster.set_manners(Manners { generic_tools: true, ..Manners::default() });
    let answer = cluster.chat(with_tool(json!({})), &says(BUSY_TURN)).await;
    assert!(answer.prompt().contains("You can call these tools"));
    assert_eq!(answer.json(200)["choices"][0]["finish_reason"], "tool_calls");
}

#[actix::test]
async fn efforts_switches_and_budgets_reach_the_template() {
    let cases = [
        (json!({"reasoning_effort": "high"}), "Truehigh"),
        (json!({"reasoning_effort": "none"}), "Falselow"),
        (json!({"thinking_budget_tokens": 9}), "9"),
        (
            json!({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false}}),
            "Falselow",
        ),
    ];
    let mut cluster = Cluster::agent();
    for (fields, ending) in cases {
        assert_eq!(cluster.chat(fields, &[END]).await.prompt(), format!("<user:Hi>{ending}"));
    }
}
