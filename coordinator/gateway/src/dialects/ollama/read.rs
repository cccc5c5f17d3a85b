//! Turns the bodies of `/api/chat` and `/api/generate` into requests.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::ReplyOptions;
use crate::{
    dialects::common::{
        content::Content,
        conversation::Conversation,
        options::{Unsupported, read_draft_depth, read_sampling, read_stops, reject_unsupported},
        thinking::Thinking,
    },
    error::ApiError,
    http::{field::Field, fields::Fields},
    service::request::{OutputRequirements, Prompt, Request, ResponseSchema, Transcript},
};

/// Keeps the search for each result's call from being quadratic in a body's size.
const MAX_SEARCHED_CALLS: usize = 256;

/// Ollama's default for `repeat_last_n`.
const PENALTY_WINDOW: u32 = 64;

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported { fields: &["images"], is_harmless: is_empty, reason: "the model takes text only" },
    Unsupported {
        fields: &["suffix", "template"],
        is_harmless: is_empty,
        reason: "write the whole prompt yourself, and set `raw`",
    },
    Unsupported {
        fields: &["logprobs"],
        is_harmless: |value| value == false,
        reason: "ask /v1/chat/completions for log-probabilities",
    },
];

pub(super) fn is_empty(value: &Value) -> bool {
    value == "" || value.as_array().is_some_and(Vec::is_empty)
}

pub(super) fn chat(fields: Fields) -> Result<(Request, ReplyOptions), ApiError> {
    let mut chat = Conversation::default();
    let mut unanswered = VecDeque::new();
    for (index, message) in fields.field("messages").items()?.enumerate() {
        add_message(&mut chat, index, &message, &mut unanswered)?;
    }
    for function in fields.field("tools").items()?.map(|tool| tool.get("function")) {
        let name = function.get("name").text()?;
        let about = function.get("description");
        chat.add_tool(name, about.text_or_empty()?, &function.get("parameters").object()?, false);
    }
    let (prompt, requirements) = finish(chat, &fields)?;
    request(fields, "messages", prompt, requirements)
}

pub(super) fn generate(mut fields: Fields) -> Result<(Request, ReplyOptions), ApiError> {
    let prompt: String = fields.take("prompt")?.unwrap_or_default();
    let system: String = fields.take("system")?.unwrap_or_default();
    let context: Vec<u32> = fields.take("context")?.unwrap_or_default();
    let is_raw = fields.take_flag("raw")?;
    if is_raw && !context.is_empty() {
        return Err(ApiError::invalid(
            "context",
            "it cannot be used with `raw`; leave out one of the two",
        ));
    }
    if is_raw || prompt.is_empty() {
        let (_, requirements) = finish(Conversation::default(), &fields)?;
        let raw = (!prompt.is_empty()).then_some(Prompt::Text(prompt));
        return request(fields, "prompt", raw, requirements);
    }
    let turn_after = |answer: &str| {
        let mut chat = Conversation::default();
        if !context.is_empty() {
            chat.add_text("user", "Ready?".into());
            chat.add_text("assistant", answer.into());
        }
        if !system.is_empty() {
            chat.add_text("system", system.clone());
        }
        chat.add_text("user", prompt.clone());
        finish(chat, &fields)
    };
    let (turn, requirements) = turn_after(Transcript::ANSWER)?;
    let alternate =
        if context.is_empty() { None } else { turn_after(Transcript::ALTERNATE_ANSWER)?.0 };
    let transcript =
        alternate.map(|alternate| Transcript { tokens: context, field: "context", alternate });
    let (request, options) = request(fields, "prompt", turn, requirements)?;
    Ok((Request { transcript, returns_transcript: true, ..request }, options))
}

/// A call of the latest turn that has no result yet.
struct Unanswered {
    id: String,
    name: String,
}

/// Finds the id of the call that a tool result answers. Ids are optional in this API, so a result
/// without one answers the first call of the tool that it names, or else just the first call.
fn answered_id(result: &Field, unanswered: &mut VecDeque<Unanswered>) -> Result<String, ApiError> {
    let id = result.get("tool_call_id").text_or_empty()?;
    let name = result.get("tool_name").text_or_empty()?;
    let calls = || unanswered.iter().take(MAX_SEARCHED_CALLS);
    let by_name = || calls().position(|call| call.name == name);
    let place = calls().position(|call| call.id == id).or_else(by_name);
    Ok(unanswered.remove(place.unwrap_or(0)).map(|call| call.id).unwrap_or_default())
}

fn add_message(
    chat: &mut Conversation,
    index: usize,
    message: &Field,
    unanswered: &mut VecDeque<Unanswered>,
) -> Result<(), ApiError> {
    let mut content = Content::default();
    for image in message.get("images").items()? {
        content.omit(&image, "image");
    }
    content.add_all(&message.get("content"))?;
    match message.get("role").text()?.to_ascii_lowercase().as_str() {
        role @ ("system" | "developer" | "user") => chat.add(json!({"role": role}), content)?,
        "tool" => chat.add_tool_result(&answered_id(message, unanswered)?, content.text()),
        "assistant" => {
            chat.add_text("assistant", content.text());
            if let Some(thinking) = message.get("thinking").optional_text()? {
                chat.append_to_assistant("reasoning_content", thinking);
            }
            unanswered.clear();
            for call in message.get("tool_calls").items()? {
                let made = || format!("call_{index}_{}", unanswered.len());
                let id = call.get("id").optional_text()?.map_or_else(made, str::to_owned);
                let function = call.get("function");
                let name = function.get("name").text()?;
                chat.add_tool_call(&id, name, function.get("arguments").value);
                unanswered.push_back(Unanswered { id, name: name.into() });
            }
        }
        _ => return Err(message.get("role").expected("system, user, assistant or tool")),
    }
    Ok(())
}

/// Adds the format and the settings for reasoning, and makes the prompt. A conversation with no
/// messages has no prompt.
fn finish(
    mut chat: Conversation,
    fields: &Fields,
) -> Result<(Option<Prompt>, OutputRequirements), ApiError> {
    let format = fields.field("format");
    let schema = match format.value {
        Value::Object(_) => Some(format.value.clone()),
        json if json == "json" => Some(json!({"type": "object"})),
        none if none.is_null() || none == "" => None,
        _ => return Err(format.expected(r#""json" or a JSON schema"#)),
    };
    chat.requirements.schema = schema.map(|schema| ResponseSchema { field: "format", schema });
    chat.thinking = Thinking::read(fields)?;
    if chat.messages.is_empty() {
        return Ok((None, chat.requirements));
    }
    chat.finish(fields).map(|(prompt, requirements)| (Some(prompt), requirements))
}

/// Reads the fields that both routes share. `num_ctx` and the other options that Ollama loads a
/// model with are ignored, since the cluster decides them.
fn request(
    mut fields: Fields,
    prompt_field: &'static str,
    prompt: Option<Prompt>,
    requirements: OutputRequirements,
) -> Result<(Request, ReplyOptions), ApiError> {
    reject_unsupported(&mut fields, UNSUPPORTED)?;
    let mut options = fields.take_nested("options")?;
    let limit = options.take_integer("num_predict", -2..=i128::MAX)?;
    let mut sampling = read_sampling(&mut options)?;
    sampling.penalty_window.get_or_insert(PENALTY_WINDOW);
    let request = Request {
        max_tokens: limit.and_then(|limit| limit.try_into().ok()).filter(|&limit| limit > 0),
        sampling,
        stops: read_stops(&mut options, "stop")?,
        draft_depth: read_draft_depth(&mut fields)?,
        requirements,
        ..Request::new(fields.take("model")?, prompt_field, Vec::from_iter(prompt))
    };
    let stream = fields.take("stream")?.unwrap_or(true);
    Ok((request, ReplyOptions { stream, is_chat: prompt_field == "messages" }))
}
