//! `/v1/chat/completions`.

use covey_text::{Ending, Parsed, ToolChoice};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    logprobs::{ChatLogprobs, TokenNames},
    options::{read_format, read_request, read_top_count},
    respond::{ChoicePart, Endpoint, PartKind},
};
use crate::{
    dialects::common::{
        arguments::PartialArguments, content::Content, conversation::Conversation, deliver::new_id,
        thinking::Thinking,
    },
    error::ApiError,
    http::{field::Field, fields::Fields},
    service::request::{Request, ResponseSchema},
};

pub(super) struct Chat {
    /// How tokens are named in log-probabilities. It is absent unless those are wanted.
    logprobs: Option<TokenNames>,
    /// Whether the request had the older `functions`, and so is answered with `function_call`.
    is_legacy: bool,
    /// The tool calls that each choice has streamed so far.
    calls: Vec<StreamedCalls>,
}

#[derive(Clone, Default)]
struct StreamedCalls {
    begun: usize,
    latest: PartialArguments,
}

#[derive(Serialize)]
pub(super) struct Choice {
    index: usize,
    #[serde(flatten)]
    body: Body,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body {
    Message(Value),
    Delta(Value),
}

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const OPENS_CHOICES: bool = true;

    type Choice = Choice;

    fn read(fields: &mut Fields) -> Result<(Request, Self), ApiError> {
        let ChatBody { chat, is_legacy } = read_body(fields)?;
        let (prompt, requirements) = chat.finish(fields)?;
        let count = read_top_count(fields, "top_logprobs")?;
        let top_logprobs = fields.take_flag("logprobs")?.then_some(count.unwrap_or(0));
        if top_logprobs.is_none() && count.is_some_and(|count| count > 0) {
            return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true"));
        }
        let names = TokenNames::read(fields)?;
        let own =
            Request { top_logprobs, requirements, ..Request::new(None, "messages", vec![prompt]) };
        let request = read_request(fields, own)?;
        let calls = vec![StreamedCalls::default(); request.choices_per_prompt];
        Ok((request, Self { logprobs: top_logprobs.map(|_| names), is_legacy, calls }))
    }

    fn choice(&mut self, part: ChoicePart) -> Choice {
        let ChoicePart { kind, index, output, tokens, finish_reason } = part;
        let body = match (kind, output.first()) {
            (PartKind::Whole, _) => Body::Message(self.message(output)),
            (PartKind::Opening, _) => Body::Delta(json!({"role": "assistant", "content": ""})),
            (_, Some(parsed)) => Body::Delta(self.delta(index, parsed)),
            (_, None) => Body::Delta(json!({})),
        };
        let logprobs = match self.logprobs {
            Some(names) if kind == PartKind::Whole || !tokens.is_empty() => {
                Some(ChatLogprobs::new(tokens, names))
            }
            _ => None,
        };
        let finish_reason = match finish_reason {
            Some("tool_calls") if self.is_legacy => Some("function_call"),
            other => other,
        };
        Choice { index, body, logprobs, finish_reason }
    }
}

impl Chat {
    fn message(&self, output: Vec<Parsed>) -> Value {
        let mut text = String::new();
        let mut reasoning = String::new();
        let mut calls = Vec::new();
        for parsed in output {
            match (parsed, calls.last_mut()) {
                (Parsed::Text(more), _) => text += &more,
                (Parsed::Reasoning(more), _) => reasoning += &more,
                (Parsed::CallName(name), _) => calls.push(new_call(&name)),
                (Parsed::CallArguments(more), Some(call)) => {
                    if let Value::String(arguments) = &mut call["function"]["arguments"] {
                        *arguments += &more;
                    }
                }
                (Parsed::CallArguments(_), None) | (Parsed::CallEnd(_), _) => {}
            }
        }
        let content = (!text.is_empty() || calls.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        match calls.first() {
            Some(call) if self.is_legacy => message["function_call"] = call["function"].clone(),
            Some(_) => message["tool_calls"] = calls.into(),
            None => {}
        }
        message
    }

    fn delta(&mut self, choice: usize, parsed: &Parsed) -> Value {
        let calls = &mut self.calls[choice];
        let mut call = match parsed {
            Parsed::Text(text) => return json!({"content": text}),
            Parsed::Reasoning(text) => return json!({"reasoning_content": text}),
            Parsed::CallName(name) => {
                calls.begun += 1;
                calls.latest = PartialArguments::default();
                new_call(name)
            }
            Parsed::CallArguments(fragment) => {
                calls.latest.push(fragment);
                json!({"function": {"arguments": fragment}})
            }
            Parsed::CallEnd(Ending::Malformed) => {
                json!({"function": {"arguments": calls.latest.invalidating_suffix()}})
            }
            Parsed::CallEnd(Ending::Complete | Ending::Cut) => return json!({}),
        };
        if self.is_legacy {
            return json!({"function_call": call["function"]});
        }
        call["index"] = calls.begun.saturating_sub(1).into();
        json!({"tool_calls": [call]})
    }
}

fn new_call(name: &str) -> Value {
    json!({"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}})
}

struct ChatBody {
    chat: Conversation,
    /// Whether the tools came as the older `functions`.
    is_legacy: bool,
}

/// Reads the messages, the tools and what is required of the output.
fn read_body(fields: &mut Fields) -> Result<ChatBody, ApiError> {
    let mut chat = Conversation::default();
    let mut messages: Vec<Value> = fields.take("messages")?.unwrap_or_default();
    modernize(&mut messages);
    for (index, message) in messages.into_iter().enumerate() {
        if message["content"].is_array() {
            let path = format!("messages[{index}].content");
            let content = Content::read(&Field::new(&path, &message["content"]))?;
            chat.add(message, content)?;
        } else {
            chat.messages.push(message);
        }
    }
    chat.tools = fields.take("tools")?.unwrap_or_default();
    let functions = fields.take::<Vec<Map<String, Value>>>("functions")?.unwrap_or_default();
    let is_legacy = chat.tools.is_empty() && !functions.is_empty();
    let paths = (0..chat.tools.len()).map(|index| format!("tools[{index}].function.parameters"));
    let older = (0..functions.len()).map(|index| format!("functions[{index}].parameters"));
    chat.requirements.tool_paths = paths.chain(older).collect();
    chat.tools
        .extend(functions.iter().map(|function| json!({"type": "function", "function": function})));

    let choices = ["tool_choice", "function_call"].map(|name| fields.field(name));
    if let Some(choice) = choices.iter().find(|choice| !choice.is_absent()) {
        let name = choice.value["function"]["name"].as_str().or(choice.value["name"].as_str());
        chat.requirements.tool_choice = match (choice.value.as_str(), name) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => ToolChoice::Named(name.into()),
            _ if choice.value["type"] == "allowed_tools" => chat
                .allow_only(&choice.get("allowed_tools"), |tool| {
                    tool.get("function").get("name").text().map(str::to_owned)
                })?,
            _ => return Err(choice.expected("auto, none, required or a function")),
        };
    }
    chat.requirements.single_call = is_legacy || fields.take("parallel_tool_calls")? == Some(false);
    let format = fields.field("response_format");
    let schema = read_format(&format, &format.get("json_schema"))?;
    chat.requirements.schema =
        schema.map(|schema| ResponseSchema { field: "response_format", schema });
    chat.thinking = Thinking::read(fields)?;
    Ok(ChatBody { chat, is_legacy })
}

/// Turns a history's `function_call` fields and `function` roles into calls and their results.
fn modernize(messages: &mut [Value]) {
    let mut id = String::new();
    for (index, message) in messages.iter_mut().enumerate() {
        if message["function_call"].is_object() {
            id = format!("call_{index}");
            let function = message["function_call"].take();
            message["tool_calls"] = json!([{"id": id, "type": "function", "function": function}]);
        } else if message["role"] == "function" {
            message["role"] = "tool".into();
            message["tool_call_id"] = id.as_str().into();
        }
    }
}
