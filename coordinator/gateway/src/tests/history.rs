//! What every dialect makes of a conversation: its earlier turns, its last one, and its settings.

use serde_json::{Value, json};

use super::{
    fixture::{END, says},
    harness::{CHAT, Cluster, merge},
};

const NOTE: &str = "[image omitted: this model reads only text]";

/// A dialect's route, and the field that holds its messages.
const DIALECTS: [(&str, &str); 4] = [
    (CHAT, "messages"),
    ("/v1/responses", "input"),
    ("/v1/messages", "messages"),
    ("/api/chat", "messages"),
];

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// A user's message of an image and a word, in each dialect.
fn pictures() -> [Value; 4] {
    let parts = |kind| said("user", json!([{"type": kind}, {"type": "text", "text": "See?"}]));
    let ollama = json!({"role": "user", "images": ["AA=="], "content": "See?"});
    [parts("image_url"), parts("input_image"), parts("image"), ollama]
}

#[actix::test]
async fn an_image_is_refused_while_it_awaits_an_answer_and_is_a_note_afterwards() {
    let mut cluster = Cluster::start();
    for ((route, field), picture) in DIALECTS.into_iter().zip(pictures()) {
        for messages in [json!([picture]), json!([picture, said("assistant", "It is")])] {
            let answer = cluster.post(route, json!({field: messages}), &[END]).await;
            assert!(answer.status == 400 && answer.text.contains("text only"), "{route}");
        }
        let body = json!({field: [picture, said("user", "Never mind.")]});
        let prompt = cluster.post(route, body, &[END]).await.prompt();
        assert_eq!(prompt, format!("<user\n{NOTE}\nSee?><user\nNever mind.><assistant\n"));
    }
}

#[actix::test]
async fn an_image_in_a_result_or_just_after_one_is_a_note() {
    let calls = json!([{"id": "c", "function": {"name": "f", "arguments": {}}}]);
    let call = json!({"role": "assistant", "tool_calls": calls});
    let result = |fields| merge(json!({"role": "tool", "tool_call_id": "c"}), fields);
    let block = json!({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]});
    let turns = [
        json!([call, result(json!({"content": [{"type": "image_url"}]}))]),
        json!([
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
        ]),
        json!([
            said("assistant", json!([{"type": "tool_use", "id": "c", "name": "f", "input": {}}])),
            said("user", json!([block])),
        ]),
        json!([call, result(json!({"images": ["AA=="]}))]),
    ];
    let mut cluster = Cluster::agent();
    for (((route, field), mut turn), picture) in DIALECTS.into_iter().zip(turns).zip(pictures()) {
        turn.as_array_mut().unwrap().push(picture);
        let prompt = cluster.post(route, json!({field: turn}), &[END]).await.prompt();
        assert!(prompt.contains(&format!("<tool:{NOTE}><user:{NOTE}\nSee?>")), "{route}: {prompt}");
    }
}

#[actix::test]
async fn a_last_message_from_the_assistant_is_continued() {
    let mut cluster = Cluster::start();
    let messages = json!([said("user", "Count."), said("assistant", "One,")]);
    for (route, field) in DIALECTS {
        for fields in [json!({}), json!({"continue_final_message": true})] {
            let body = merge(json!({field: messages, "stream": false}), fields);
            let answer = cluster.post(route, body, &says(" two")).await;
            assert_eq!(answer.prompt(), "<user\nCount.><assistant\nOne,", "{route}");
            assert!(answer.text.contains(r#"" two""#), "{}", answer.text);
        }
        let body = json!({field: messages, "continue_final_message": false});
        let prompt = cluster.post(route, body, &[END]).await.prompt();
        assert_eq!(prompt, "<user\nCount.><assistant\nOne,><assistant\n", "{route}");
    }
}

#[actix::test]
async fn json_that_is_asked_for_after_a_whole_answer_begins_a_new_turn() {
    let mut cluster = Cluster::start();
    let new_turn = "><assistant\n";
    let whole = ["It is sunny.", "{}", "<b>Sunny</b>", " ", "<think>Hm.</think>Sunny."];
    let cases = whole.map(|answer| (answer, new_turn)).into_iter().chain([(r#"{"sky":"#, "")]);
    for (answer, ending) in cases {
        let messages = json!([said("user", "Weather?"), said("assistant", answer)]);
        let fields = json!({"messages": messages, "response_format": {"type": "json_object"}});
        let prompt = cluster.chat(fields, &[]).await.prompt();
        assert_eq!(prompt, format!("<user\nWeather?><assistant\n{answer}{ending}"));
    }
}

/// A chat that requires a tool call after this message of the assistant.
fn required_call_after(answer: &str) -> Value {
    json!({
        "messages": [said("user", "Hi"), said("assistant", answer)],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "required",
    })
}

#[actix::test]
async fn a_call_that_is_required_after_an_answer_begins_a_new_turn() {
    let mut cluster = Cluster::agent();
    let call = says(r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#);
    for text in ["Hello.", "Run:\n```sh\nls"] {
        let answer = cluster.chat(required_call_after(text), &call).await;
        assert_eq!(answer.prompt(), format!("[f]<user:Hi><assistant:{text}>"));
        assert_eq!(answer.json(200)["choices"][0]["finish_reason"], "tool_calls");
    }
    let fields = merge(required_call_after("Hello."), json!({"continue_final_message": true}));
    let refusal = cluster.chat(fields, &[]).await.json(400);
    assert_eq!(refusal["error"]["param"], "continue_final_message");
}

#[actix::test]
async fn a_call_that_is_required_goes_on_from_reasoning() {
    let mut cluster = Cluster::agent();
    for reasoning in ["<think>First,", "<think>\n\n</think>\n\n"] {
        let prompt = cluster.chat(required_call_after(reasoning), &[END]).await.prompt();
        assert_eq!(prompt, format!("[f]<user:Hi>{reasoning}"));
    }
}

#[actix::test]
async fn a_result_may_be_null_and_arguments_may_be_cut() {
    let function = json!({"name": "f", "arguments": r#"{"a": "b"#});
    let chat = json!([
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": "f", "content": null},
    ]);
    let responses = json!([
        merge(json!({"type": "function_call", "call_id": "c"}), function.clone()),
        {"type": "function_call_output", "call_id": "c", "output": null},
    ]);
    let ollama =
        json!([{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool"}]);
    let mut cluster = Cluster::agent();
    for (dialect, messages) in [(0, chat), (1, responses), (3, ollama)] {
        let (route, field) = DIALECTS[dialect];
        let prompt = cluster.post(route, json!({field: messages}), &[END]).await.prompt();
        assert!(prompt.contains("<tool_call>f{") && prompt.ends_with("<tool:>"), "{prompt}");
    }
}

#[actix::test]
async fn documents_and_search_results_that_are_text_are_shown_as_text() {
    let text = json!([{"type": "text", "text": "Plums keep."}]);
    let blocks = json!([
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Figs do not."}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Fruit", "source": "wiki/fruit", "content": text},
    ]);
    let shown = "Notes\nFigs do not.\nPlums keep.\nFruit\nwiki/fruit\nPlums keep.";
    let result = json!([{"type": "tool_result", "tool_use_id": "c", "content": blocks}]);
    let mut cluster = Cluster::agent();
    for content in [blocks, result] {
        let body = json!({"messages": [said("user", content)]});
        assert!(cluster.post("/v1/messages", body, &[END]).await.prompt().contains(shown));
    }
    let pdf = json!([{"type": "document", "source": {"type": "base64", "data": "AA=="}}]);
    let body = json!({"messages": [said("user", pdf)]});
    assert_eq!(cluster.post("/v1/messages", body, &[]).await.status, 400);
}

#[actix::test]
async fn a_conversation_that_began_on_another_server_goes_on() {
    let blocks = json!([
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "Done."},
    ]);
    let messages = json!({"messages": [said("assistant", blocks), said("user", "Go on.")]});
    let responses = json!({"input": [
        {"type": "mcp_list_tools"},
        {"type": "code_interpreter_call"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        said("assistant", "Done."),
        said("user", "Go on."),
    ]});
    let mut cluster = Cluster::agent();
    for (route, body) in [("/v1/messages", messages), ("/v1/responses", responses)] {
        let prompt = cluster.post(route, body, &[END]).await.prompt();
        assert!(prompt.starts_with("<assistant:<think>Hm.</think>Done.><user:Go on.>"), "{prompt}");
    }
}

#[actix::test]
async fn reasoning_is_set_by_every_spelling_in_every_dialect() {
    let cases = [
        (json!({"enable_thinking": false}), "False"),
        (json!({"enable_thinking": true, "thinking_budget": 7}), "True7"),
        (json!({"think": false}), "False"),
        (json!({"thinking": {"type": "disabled"}}), "False"),
        (json!({"thinking": {"type": "enabled", "budget_tokens": 7}}), "True7"),
        (json!({"reasoning": {"effort": "none"}}), "Falselow"),
        (json!({"reasoning": {"enabled": true, "effort": "Medium"}}), "Truemedium"),
        (json!({"think": true, "reasoning_effort": "default"}), "True"),
        (
            json!({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}),
            "Truehigh",
        ),
    ];
    let mut cluster = Cluster::agent();
    for (route, field) in DIALECTS {
        for (fields, ending) in &cases {
            let body = merge(json!({field: [said("user", "Hi")]}), fields.clone());
            let prompt = cluster.post(route, body, &[END]).await.prompt();
            assert_eq!(prompt, format!("<user:Hi>{ending}"), "{route}: {fields}");
        }
        for level in ["minimal", "low", "medium", "high", "xhigh", "max", "ultra"] {
            let body = json!({field: [said("user", "Hi")], "reasoning": {"effort": level}});
            assert_eq!(cluster.post(route, body, &[END]).await.status, 200, "{route}: {level}");
        }
    }
}
