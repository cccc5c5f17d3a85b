use serde_json::json;

use super::*;

#[test]
fn a_bad_field_is_named() {
    let user = json!({"role": "user", "content": "Hi"});
    let calling = |call| json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    let cases = [
        (json!({"messages": []}), "messages"),
        (json!({"messages": [user, 5]}), "messages[1]"),
        (json!({"messages": [{"role": "im_end", "content": ""}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (json!({"messages": [{"role": "user", "content": [{}]}]}), "messages[0].content[0]"),
        (json!({"messages": [user], "tools": {}}), "tools"),
        (calling(json!({"function": {}})), "messages[0].tool_calls[0].function.name"),
        (
            json!({"messages": [user], "continue_final_message": true, "add_generation_prompt": true}),
            "continue_final_message",
        ),
        (
            json!({"messages": [user], "chat_template_kwargs": {"bos_token": ""}}),
            "chat_template_kwargs.bos_token",
        ),
    ];
    for (body, param) in cases {
        assert_eq!(ChatRequest::from_json(&body).unwrap_err().param, param);
    }
}

#[test]
fn a_reply_sent_back_with_its_nulls_equals_the_bare_message() {
    let read = |message| ChatRequest::from_json(&json!({"messages": [message]})).unwrap();
    let parts = json!([{"type": "text", "text": "Hi"}]);
    assert_eq!(
        read(json!({"role": "assistant", "content": parts, "refusal": null, "tool_calls": []})),
        read(json!({"role": "assistant", "content": "Hi"})),
    );
}
