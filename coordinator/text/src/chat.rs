//! An OpenAI chat request, checked and put in the form that chat templates expect.

use serde_json::{Map, Value};

use crate::Tool;

/// Some templates spell a control token from the role, so a role cannot be free text.
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

/// Variables that come from the request's own fields or from the model.
const RESERVED: [&str; 4] = ["messages", "tools", "bos_token", "eos_token"];

/// A field of a chat request that cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("`{param}` {problem}")]
pub struct RequestError {
    /// The field's path, as OpenAI's errors give it: `messages[1].content`.
    pub param: String,
    /// What is wrong with it.
    pub problem: String,
}

fn invalid(param: impl Into<String>, problem: impl Into<String>) -> RequestError {
    RequestError { param: param.into(), problem: problem.into() }
}

/// The parts of a chat request that decide its prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct ChatRequest {
    messages: Vec<Map<String, Value>>,
    tools: Vec<Value>,
    add_generation_prompt: bool,
    kwargs: Map<String, Value>,
}

/// The points on which templates disagree about their input.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conventions {
    /// Absent content stays null, where otherwise it is the empty string.
    pub null_content: bool,
    /// The `developer` role stays, where otherwise it is `system`.
    pub developer_role: bool,
    /// A tool call's arguments are an object, where otherwise they are JSON text.
    pub parsed_arguments: bool,
    /// Without tools the variable is null, where otherwise it is undefined.
    pub null_tools: bool,
    /// Earlier reasoning is `thinking` as well as `reasoning_content`.
    pub thinking_key: bool,
}

impl ChatRequest {
    /// Reads `messages`, `tools`, `add_generation_prompt` and `chat_template_kwargs` from a
    /// request's body, and ignores its other fields.
    pub fn from_json(body: &Value) -> Result<Self, RequestError> {
        let messages = match body.get("messages") {
            Some(Value::Array(messages)) if !messages.is_empty() => messages,
            _ => return Err(invalid("messages", "must be an array of at least one message")),
        };
        let messages = messages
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
        let add_generation_prompt = match body["add_generation_prompt"] {
            Value::Null => true,
            Value::Bool(add) => add,
            _ => return Err(invalid("add_generation_prompt", "must be true or false")),
        };
        let kwargs = match &body["chat_template_kwargs"] {
            Value::Null => Map::new(),
            Value::Object(kwargs) => kwargs.clone(),
            _ => return Err(invalid("chat_template_kwargs", "must be an object")),
        };
        if let Some(name) = RESERVED.into_iter().find(|&name| kwargs.contains_key(name)) {
            let param = format!("chat_template_kwargs.{name}");
            return Err(invalid(param, "is set by the server; leave it out"));
        }
        Ok(Self { messages, tools, add_generation_prompt, kwargs })
    }

    /// Whether the request offers the model any tools.
    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty()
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

    pub(crate) fn has_tool_calls(&self) -> bool {
        self.messages.iter().any(|message| message.contains_key("tool_calls"))
    }

    /// The variables that transformers' `apply_chat_template` would give a template.
    pub(crate) fn variables(&self, conventions: Conventions) -> Map<String, Value> {
        let messages = self.messages.iter().map(|message| adapt(message.clone(), conventions));
        let mut variables = Map::new();
        variables.insert("messages".into(), messages.collect());
        if self.has_tools() || conventions.null_tools {
            variables.insert("tools".into(), self.has_tools().then(|| self.tools.clone()).into());
        }
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), self.add_generation_prompt.into());
        variables.extend(self.kwargs.clone());
        variables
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
    if let Some(reasoning) = ["reasoning", "thinking"].iter().find_map(|&key| message[key].as_str())
    {
        fields.entry("reasoning_content").or_insert(reasoning.into());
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
    if !function["name"].is_string() {
        return Err(invalid(format!("{path}.name"), "must be a string"));
    }
    let problem = "must be a JSON object, or a string that holds one";
    let arguments = parse_arguments(&function["arguments"]);
    arguments.map(drop).ok_or_else(|| invalid(format!("{path}.arguments"), problem))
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

fn adapt(message: Map<String, Value>, conventions: Conventions) -> Value {
    let mut message = Value::Object(message);
    if !conventions.null_content && message["content"].is_null() {
        message["content"] = "".into();
    }
    if !conventions.developer_role && message["role"] == "developer" {
        message["role"] = "system".into();
    }
    // Harmony's template has room for only one text before a call.
    let has_room = message["content"].as_str().is_none_or(str::is_empty);
    if conventions.thinking_key && has_room && message["reasoning_content"].is_string() {
        message["thinking"] = message["reasoning_content"].clone();
    }
    if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
        for arguments in calls.iter_mut().map(|call| &mut call["function"]["arguments"]) {
            let object = Value::Object(parse_arguments(arguments).unwrap_or_default());
            if conventions.parsed_arguments {
                *arguments = object;
            } else if !arguments.is_string() {
                *arguments = object.to_string().into();
            }
        }
    }
    message
}

/// A call that was cut short has no arguments.
fn parse_arguments(arguments: &Value) -> Option<Map<String, Value>> {
    match arguments {
        Value::Null => Some(Map::new()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new()),
        Value::String(text) => serde_json::from_str(text).ok(),
        other => other.as_object().cloned(),
    }
}

#[cfg(test)]
mod tests;
