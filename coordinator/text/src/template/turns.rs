//! Rearranges turns for templates that take them only in a fixed order. A conversation that is
//! already in that order stays as it is.

use std::collections::HashMap;
use std::mem::take;

use serde_json::{Value, json};

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Adds a paragraph to a message's content.
pub(super) fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::String(content) if !content.is_empty() => content.extend(["\n\n", more]),
        content => *content = more.into(),
    }
}

fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn is_system(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

/// Adds an empty message of the user to a conversation that has none, as when an agent's task is
/// in its system prompt. With `before_calls`, one that comes after a call does not count.
pub(super) fn begin_with_user(messages: &mut Vec<Value>, before_calls: bool) {
    let is_query = |message: &Value| {
        message["role"] == "user"
            && !text(&message["content"]).trim_start().starts_with("<tool_response>")
    };
    let mut early =
        messages.iter().take_while(|message| !before_calls || calls(message).is_empty());
    if !early.any(is_query) {
        let place = messages.iter().take_while(|message| is_system(message)).count();
        messages.insert(place, json!({"role": "user", "content": ""}));
    }
}

/// Drops the text of turns that have tool calls. A model whose template rejects the two together
/// never saw them together.
pub(super) fn drop_text_beside_calls(messages: &mut [Value]) {
    for message in messages.iter_mut().filter(|message| !calls(message).is_empty()) {
        if message["content"].is_string() {
            message["content"] = "".into();
        }
    }
}

/// Sorts each turn's tool results into the order of their calls. Clients list results as their
/// tools finish, and most templates show no ids.
pub(super) fn order_results(messages: &mut [Value]) {
    for turn in messages.chunk_by_mut(|_, next| next["role"] == "tool") {
        let [calling, results @ ..] = turn else { continue };
        let ids = calls(calling).iter().map(|call| text(&call["id"]));
        let places: HashMap<_, _> = ids.zip(0..).collect();
        let place = |result: &Value| places.get(text(&result["tool_call_id"])).copied();
        results.sort_by_cached_key(|result| place(result).unwrap_or(usize::MAX));
    }
}

/// Gives each call a turn of its own, with its result after it.
pub(super) fn separate_calls(messages: &mut Vec<Value>) {
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let later = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => calls.split_off(1),
            _ => Vec::new(),
        };
        let content = if message["content"].is_null() { Value::Null } else { "".into() };
        messages.push(message);
        for call in later {
            messages.extend(rest.next_if(|next| next["role"] == "tool"));
            messages.push(json!({"role": "assistant", "content": content, "tool_calls": [call]}));
        }
    }
}

/// Drops assistant messages with no text and no calls. An answer is empty when it reached its token
/// limit during the reasoning.
pub(super) fn drop_empty_answers(messages: &mut Vec<Value>) {
    messages.retain(|message| {
        let is_empty = text(&message["content"]).is_empty() && calls(message).is_empty();
        message["role"] != "assistant" || !is_empty
    });
}

/// Makes user and assistant messages alternate, the user's first. Tool calls and results do not
/// count as turns, so what the user says before the next answer joins the last result.
pub(super) fn alternate(messages: &mut Vec<Value>) {
    let mut awaits_answer = false;
    for mut message in take(messages) {
        let role = text(&message["role"]);
        let content = text(&message["content"]);
        match (role, messages.last_mut()) {
            ("user", Some(last)) if awaits_answer => match calls(last).first() {
                None => append(last, content),
                Some(call) => {
                    let id = call["id"].clone();
                    messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
                }
            },
            ("user", _) => {
                awaits_answer = true;
                messages.push(message);
            }
            ("assistant", Some(last)) if last["role"] == "assistant" && !awaits_answer => {
                append(last, content);
                if !calls(&message).is_empty() {
                    last["tool_calls"] = message["tool_calls"].take();
                    awaits_answer = true;
                }
            }
            ("assistant", _) => {
                if !awaits_answer {
                    messages.push(json!({"role": "user", "content": ""}));
                }
                awaits_answer = !calls(&message).is_empty();
                messages.push(message);
            }
            _ => messages.push(message),
        }
    }
}
