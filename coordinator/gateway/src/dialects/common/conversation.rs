//! A chat as every dialect assembles it: messages and tools in OpenAI's form.

use std::{collections::HashSet, mem::take};

use covey_text::{ChatRequest, ToolChoice, after_reasoning};
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{content::Content, thinking::Thinking};
use crate::{
    error::{ApiError, clip},
    http::{field::Field, fields::Fields},
    service::request::{OutputRequirements, Prompt},
};

#[derive(Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub thinking: Thinking,
    pub requirements: OutputRequirements,
    /// The latest message of the user that had media.
    latest_media: Option<Media>,
}

/// A user's message that had an image, a sound or a file.
struct Media {
    message: usize,
    error: ApiError,
}

/// Whether one of OpenAI's tools is of a type that only its own servers run.
pub(crate) fn is_hosted(tool: &Value) -> bool {
    tool["type"] != "function" && tool["type"] != "custom"
}

impl Conversation {
    pub fn add_text(&mut self, role: &str, text: String) {
        self.messages.push(json!({"role": role, "content": text}));
    }

    /// Adds a message with this content. `message` must be an object.
    pub fn add(&mut self, mut message: Value, content: Content) -> Result<(), ApiError> {
        message["content"] = content.text().into();
        match (message["role"].as_str(), content.unsupported) {
            (Some("system" | "developer"), Some(error)) => return Err(error),
            (Some("user"), Some(error)) => {
                self.latest_media = Some(Media { message: self.messages.len(), error });
            }
            _ => {}
        }
        self.messages.push(message);
        Ok(())
    }

    /// Adds to the `content` or the `reasoning_content` of the assistant's turn.
    pub fn append_to_assistant(&mut self, key: &str, text: &str) {
        match &mut self.assistant_turn()[key] {
            Value::String(earlier) if !earlier.is_empty() => earlier.extend(["\n", text]),
            empty => *empty = text.into(),
        }
    }

    /// Adds a tool call to the assistant's turn. The `arguments` may be in any form, since they are
    /// fitted to the template later.
    pub fn add_tool_call(&mut self, id: &str, name: &str, arguments: &Value) {
        let function = json!({"name": name, "arguments": arguments});
        let call = json!({"id": id, "type": "function", "function": function});
        match &mut self.assistant_turn()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = json!([call]),
        }
    }

    pub fn add_tool_result(&mut self, id: &str, text: String) {
        self.messages.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    pub fn add_tool(&mut self, name: &str, description: &str, parameters: &Field, strict: bool) {
        self.requirements.tool_paths.push(parameters.path.clone());
        let mut function = json!({"name": name, "description": description});
        if !parameters.is_absent() {
            function["parameters"] = parameters.value.clone();
        }
        if strict {
            function["strict"] = true.into();
        }
        self.tools.push(json!({"type": "function", "function": function}));
    }

    /// Applies OpenAI's `allowed_tools`, so that the model is shown only those. `name` reads the
    /// name of an entry.
    pub fn allow_only(
        &mut self,
        allowed: &Field,
        name: fn(&Field) -> Result<String, ApiError>,
    ) -> Result<ToolChoice, ApiError> {
        let own = allowed.get("tools").items()?.filter(|tool| !is_hosted(tool.value));
        let names = own.map(|tool| name(&tool)).collect::<Result<HashSet<_>, _>>()?;
        let offers = take(&mut self.tools).into_iter().zip(take(&mut self.requirements.tool_paths));
        (self.tools, self.requirements.tool_paths) = offers
            .filter(|(tool, _)| {
                tool["function"]["name"].as_str().is_none_or(|name| names.contains(name))
            })
            .unzip();
        match allowed.get("mode").optional_text()?.unwrap_or("auto") {
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" => Ok(ToolChoice::Required),
            _ => Err(allowed.get("mode").expected("auto, none or required")),
        }
    }

    /// Checks the conversation and makes its prompt, with the template's fields that every dialect
    /// accepts.
    pub fn finish(self, fields: &Fields) -> Result<(Prompt, OutputRequirements), ApiError> {
        self.check_media()?;
        let starts_anew = self.needs_new_turn();
        let Self { messages, tools, thinking, mut requirements, .. } = self;
        requirements.reasoning_budget = thinking.budget;
        let is_offered = |name: &str| tools.iter().any(|tool| tool["function"]["name"] == name);
        match &requirements.tool_choice {
            ToolChoice::Required if tools.is_empty() => {
                return Err(ApiError::invalid(
                    "tool_choice",
                    "a tool call is required, but there are no `tools`",
                ));
            }
            ToolChoice::Named(name) if !is_offered(name) => {
                let problem = format_args!("`{}` is not among the tools", clip(name));
                return Err(ApiError::invalid("tool_choice", problem));
            }
            _ => {}
        }
        let mut body = Map::new();
        body.insert("messages".into(), messages.into());
        if requirements.tool_choice != ToolChoice::None {
            body.insert("tools".into(), tools.into());
        }
        for name in ["add_generation_prompt", "continue_final_message", "chat_template_kwargs"] {
            body.insert(name.into(), fields.field(name).value.clone());
        }
        if starts_anew
            && requirements.tool_choice.is_forced()
            && body["continue_final_message"] == true
        {
            let problem = "a required tool call cannot continue an answer; leave this field out";
            return Err(ApiError::invalid("continue_final_message", problem));
        }
        if starts_anew && body["continue_final_message"].is_null() {
            body["continue_final_message"] = false.into();
        }
        let mut chat = ChatRequest::from_json(&Value::Object(body))?;
        if let Some(enabled) = thinking.is_enabled() {
            chat.set_thinking(enabled);
        }
        if let Some(effort) = thinking.effort {
            chat.set_effort(effort);
        }
        if let Some(budget) = requirements.reasoning_budget {
            chat.suggest("thinking_budget", budget);
        }
        Ok((Prompt::Chat(chat), requirements))
    }

    /// Rejects media in the message that is to be answered, whose sender should learn that the
    /// model cannot see it. Anywhere else it stays a placeholder, since an error would recur in
    /// every later turn.
    fn check_media(&self) -> Result<(), ApiError> {
        let Some(media) = &self.latest_media else { return Ok(()) };
        let later = &self.messages[media.message + 1..];
        let is_past = later.iter().any(|later| later["role"] == "user" || later["role"] == "tool");
        // OpenAI's tool results hold only text, so agents pass a tool's image in a message after
        // them.
        let is_result =
            self.messages[..media.message].last().is_some_and(|last| last["role"] == "tool");
        if is_past || is_result { Ok(()) } else { Err(media.error.clone()) }
    }

    /// Whether the last message is an answer that the required output cannot continue. Agent
    /// frameworks ask for a chat's outcome, as a tool call or as JSON, right after the model's last
    /// words.
    fn needs_new_turn(&self) -> bool {
        let last = self.messages.last().filter(|last| last["role"] == "assistant");
        let answer = last.and_then(|last| after_reasoning(last["content"].as_str()?));
        let Some(answer) = answer.filter(|answer| !answer.is_empty()) else { return false };
        let may_become_json = !answer.trim().is_empty()
            && serde_json::from_str::<IgnoredAny>(answer).is_err_and(|error| error.is_eof());
        self.requirements.tool_choice.is_forced()
            || (self.requirements.schema.is_some() && !may_become_json)
    }

    /// Gives the assistant's current turn, and starts one if there is none. This joins the
    /// reasoning, text and calls that some dialects list separately.
    fn assistant_turn(&mut self) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != "assistant") {
            self.messages.push(json!({"role": "assistant"}));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}
