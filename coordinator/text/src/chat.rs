//! An OpenAI chat request, checked and put in the form that chat templates expect.
//!
//! - `arguments`: the arguments of an earlier call, as an object.
//! - `effort`: the levels of reasoning effort.

pub(crate) mod arguments;
mod effort;

use serde_json::{Map, Value};

use crate::Tool;
pub use effort::Effort;

/// Some templates build a control token from the role, so a role cannot be free text.
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

/// The template variables that come from the request's own fields or from the model.
const RESERVED: [&str; 4] = ["messages", "tools", "bos_token", "eos_token"];

/// A field of a chat request that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{param}` {problem}")]
pub struct RequestError {
    /// The field's path, as OpenAI's errors give it: `messages[1].content`.
    pub param: String,
    /// What is wrong with the field.
    pub problem: String,
}

fn invalid(param: impl Into<String>, problem: impl Into<String>) -> RequestError {
    RequestError { param: param.into(), problem: problem.into() }
}

/// The parts of a chat request that decide its prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct ChatRequest {
    pub(crate) messages: Vec<Map<String, Value>>,
    pub(crate) tools: Vec<Value>,
    pub(crate) add_generation_prompt: bool,
    /// Whether the output continues the last message. Otherwise it begins a new turn.
    pub(crate) is_continued: bool,
    pub(crate) effort: Option<Effort>,
    pub(crate) kwargs: Map<String, Value>,
}

impl ChatRequest {
    /// Reads `messages`, `tools`, `add_generation_prompt`, `continue_final_message` and
    /// `chat_template_kwargs` from a request's body, and ignores its other fields.
    pub fn from_json(body: &Value) -> Result<Self, RequestError> {
        let messages = match body.get("messages") {
            Some(Value::Array(messages)) if !messages.is_empty() => messages,
            _ => return Err(invalid("messages", "must be an array of at least one message")),
        };
        let messages: Vec<_> = messages
            .iter()
            .enumerate()
            .map(|(index, message)| read_message(&format!("messages[{index}]"), message))
            .collect::<Result<_, _>>()?;
        let tools = match &body["tools"] {
            Value::Null => Vec::new(),
            Value::Array(tools) => tools.clone(),
            _ => return Err(invalid("tools", "must be an array of objects")),
        };
        tools.iter().enumerate().try_for_each(|(index, tool)| check_tool(index, tool))?;
        let add_generation_prompt = read_flag(body, "add_generation_prompt")?;
        let is_continued = is_continued(body, &messages, add_generation_prompt)?;
        let add_generation_prompt = add_generation_prompt.unwrap_or(!is_continued);
        let kwargs = match &body["chat_template_kwargs"] {
            Value::Null => Map::new(),
            Value::Object(kwargs) => kwargs.clone(),
            _ => return Err(invalid("chat_template_kwargs", "must be an object")),
        };
        if let Some(name) = RESERVED.into_iter().find(|&name| kwargs.contains_key(name)) {
            let param = format!("chat_template_kwargs.{name}");
            return Err(invalid(param, "is set by the server; leave it out"));
        }
        Ok(Self { messages, tools, add_generation_prompt, is_continued, effort: None, kwargs })
    }

    /// Whether the request offers the model any tools.
    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty()
    }

    /// Lists the texts that every template renders: messages' content, tool calls' arguments and
    /// tools' descriptions.
    pub fn shown_texts(&self) -> impl Iterator<Item = &str> {
        let contents = self.messages.iter().filter_map(|message| message.get("content")?.as_str());
        // Templates drop the reasoning that a client has left in an earlier answer.
        let contents = contents.filter_map(|content| content.rsplit("</think>").next());
        let calls =
            self.messages.iter().filter_map(|message| message.get("tool_calls")?.as_array());
        let arguments = calls.flatten().filter_map(|call| call["function"]["arguments"].as_str());
        let tools = self.tools.iter().filter_map(|tool| tool["function"]["description"].as_str());
        let continued = self.continued_message();
        let reasoning = continued.and_then(|last| last.get("reasoning_content")?.as_str());
        contents.chain(arguments).chain(tools).chain(reasoning)
    }

    /// The last message, if the output continues it.
    pub(crate) fn continued_message(&self) -> Option<&Map<String, Value>> {
        if self.is_continued { self.messages.last() } else { None }
    }

    /// Lists every value that a template is given.
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().flat_map(Map::values).chain(&self.tools).chain(self.kwargs.values())
    }

    /// The tools that the request offers.
    pub fn tools(&self) -> Vec<Tool> {
        let tool = |function: &Value| Tool {
            name: function["name"].as_str().unwrap_or_default().into(),
            parameters: function["parameters"].clone(),
            strict: function["strict"] == true,
        };
        self.tools.iter().map(|entry| tool(&entry["function"])).collect()
    }

    /// Gives the template a variable, unless `chat_template_kwargs` has set it.
    pub fn suggest(&mut self, name: &str, value: impl Into<Value>) {
        self.kwargs.entry(name).or_insert_with(|| value.into());
    }

    /// Turns the model's reasoning on or off, unless `chat_template_kwargs` has done so.
    pub fn set_thinking(&mut self, is_enabled: bool) {
        self.suggest("enable_thinking", is_enabled);
        self.suggest("thinking", is_enabled);
    }

    /// Asks for a level of effort. The template gets the nearest level that it takes.
    pub fn set_effort(&mut self, effort: Effort) {
        self.effort = Some(effort);
    }
}

fn read_flag(body: &Value, name: &str) -> Result<Option<bool>, RequestError> {
    match body[name] {
        Value::Null => Ok(None),
        Value::Bool(flag) => Ok(Some(flag)),
        _ => Err(invalid(name, "must be true or false")),
    }
}

/// Whether the last message is continued. An assistant's is, unless it has tool calls or the
/// request says otherwise.
fn is_continued(
    body: &Value,
    messages: &[Map<String, Value>],
    add_generation_prompt: Option<bool>,
) -> Result<bool, RequestError> {
    const FIELD: &str = "continue_final_message";
    let has_calls = messages.last().is_some_and(|last| last.contains_key("tool_calls"));
    let is_assistants = messages.last().is_some_and(|last| last["role"] == "assistant");
    match read_flag(body, FIELD)? {
        Some(true) if add_generation_prompt == Some(true) => {
            Err(invalid(FIELD, "cannot be true together with `add_generation_prompt`"))
        }
        Some(true) if has_calls => {
            Err(invalid(FIELD, "cannot continue a message with tool calls; send their results"))
        }
        Some(is_continued) => Ok(is_continued),
        None => Ok(is_assistants && !has_calls && add_generation_prompt.is_none()),
    }
}

fn read_message(path: &str, message: &Value) -> Result<Map<String, Value>, RequestError> {
    let Value::Object(fields) = message else {
        return Err(invalid(path, "must be an object with a role and content"));
    };
    let Some(role) = message["role"].as_str().filter(|role| ROLES.contains(role)) else {
        let problem = format!("must be one of {}", ROLES.join(", "));
        return Err(invalid(format!("{path}.role"), problem));
    };
    let content = match &message["content"] {
        Value::String(text) => text.as_str().into(),
        Value::Array(parts) => join_parts(path, parts)?.into(),
        Value::Null if role == "assistant" => Value::Null,
        Value::Null if role != "user" => "".into(),
        _ => {
            let problem = "must be a string or an array of text parts";
            return Err(invalid(format!("{path}.content"), problem));
        }
    };
    // Clients send back every field of an earlier answer, null or not, while templates ask
    // `'tool_calls' in message`.
    let mut fields = fields.clone();
    fields.retain(|_, value| !value.is_null());
    fields.insert("content".into(), content);
    match &message["tool_calls"] {
        Value::Null => {}
        Value::Array(calls) if calls.is_empty() => drop(fields.shift_remove("tool_calls")),
        Value::Array(calls) => {
            for (index, call) in calls.iter().enumerate() {
                check_call(&format!("{path}.tool_calls[{index}].function"), &call["function"])?;
            }
        }
        _ => return Err(invalid(format!("{path}.tool_calls"), "must be an array of calls")),
    }
    // Clients have three names for earlier reasoning. A template later gets the one that it reads.
    let reasoning =
        ["reasoning_content", "reasoning", "thinking"].map(|key| fields.shift_remove(key));
    if let Some(reasoning) = reasoning.into_iter().flatten().find(Value::is_string) {
        fields.insert("reasoning_content".into(), reasoning);
    }
    Ok(fields)
}

fn check_tool(index: usize, tool: &Value) -> Result<(), RequestError> {
    let function = &tool["function"];
    let (field, problem) = if !function.is_object() {
        ("", r#"must be {"type": "function", "function": {...}}"#)
    } else if function["name"].as_str().is_none_or(str::is_empty) {
        (".function.name", "must be a string that is not empty")
    } else if !matches!(function["parameters"], Value::Null | Value::Object(_)) {
        (".function.parameters", "must be a JSON schema")
    } else {
        return Ok(());
    };
    Err(invalid(format!("tools[{index}]{field}"), problem))
}

fn check_call(path: &str, function: &Value) -> Result<(), RequestError> {
    match function["name"] {
        Value::String(_) => Ok(()),
        _ => Err(invalid(format!("{path}.name"), "must be a string")),
    }
}

fn join_parts(path: &str, parts: &[Value]) -> Result<String, RequestError> {
    let texts = parts.iter().enumerate().map(|(index, part)| {
        let text = match part["type"].as_str() {
            Some(kind @ ("text" | "refusal")) => part[kind].as_str(),
            _ => None,
        };
        text.ok_or_else(|| {
            let problem = r#"must be {"type": "text", "text": "..."}: the model takes text only"#;
            invalid(format!("{path}.content[{index}]"), problem)
        })
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

#[cfg(test)]
mod tests;
