//! The points on which templates disagree about the form of their input. Probe renderings tell
//! which form a template takes, since its source can test for a form that it then fails on.

use serde_json::{Map, Value, json};

use super::Probe;
use super::turns::text;
use crate::ChatRequest;
use crate::chat::arguments;
use crate::json::dumps::dumps;

/// The keys under which templates look for earlier reasoning. Every template is given the first.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The form in which one template takes its input.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Conventions {
    /// What `content` must be in a turn that has tool calls and no text.
    no_text: EmptyContent,
    /// Whether content is a list of one text part, as the templates of multimodal models want it.
    text_parts: bool,
    /// Whether the template knows the `developer` role. Otherwise that becomes `system`.
    developer_role: bool,
    /// Whether a tool call's arguments are JSON text. Otherwise they are an object.
    pub text_arguments: bool,
    /// Whether `tools` must be null when there are none. Otherwise it is undefined.
    null_tools: bool,
    /// The key under which the template reads earlier reasoning, if it renders any.
    reasoning_key: Option<&'static str>,
    /// Whether the template renders only one text before a tool call, so that the reasoning must
    /// join the content.
    one_text: bool,
    /// Whether the template renders the reasoning of a final assistant message.
    pub writes_last_reasoning: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum EmptyContent {
    #[default]
    Empty,
    Null,
    /// The template accepts both null and the empty string.
    AsSent,
}

/// The tools of every probe conversation that has tool calls.
pub(super) fn probe_tools() -> Value {
    let parameters = json!({"type": "object", "properties": {}, "required": []});
    let function = json!({"name": "probe_tool", "description": "d", "parameters": parameters});
    json!([{"type": "function", "function": function}])
}

impl Conventions {
    pub fn probe(probe: Probe) -> Self {
        let user = json!({"role": "user", "content": "@question@"});
        let part = json!({"role": "user", "content": [{"type": "text", "text": "@question@"}]});
        let shows = |message: &Value| probe(json!({"messages": [message]})).contains("@question@");
        let text_parts = !shows(&user) && shows(&part);
        let round_trip = |mut turn: Value, arguments: &Value| {
            let function = json!({"name": "probe_call", "arguments": arguments});
            turn["role"] = "assistant".into();
            turn["tool_calls"] =
                json!([{"id": "call00000", "type": "function", "function": function}]);
            let result =
                json!({"role": "tool", "tool_call_id": "call00000", "content": "@result@"});
            probe(json!({"messages": [user, turn, result], "tools": probe_tools()}))
        };
        let object = json!({"probe_key": 1});
        let as_text = Value::from(dumps(&object));
        let with_empty_or_null = |arguments| {
            [json!(""), Value::Null]
                .map(|content| round_trip(json!({"content": content}), arguments))
        };
        let shows_arguments =
            |prompt: &String| prompt.contains("probe_key") && !prompt.contains("'probe_key'");
        let with_object = with_empty_or_null(&object);
        let with_text = with_empty_or_null(&as_text);
        let text_arguments =
            !with_object.iter().any(shows_arguments) && with_text.iter().any(shows_arguments);
        let (arguments, [empty, null]) =
            if text_arguments { (&as_text, with_text) } else { (&object, with_object) };
        let is_null_sound = !null.is_empty()
            && null.matches("None").count() <= empty.matches("None").count()
            && (null.contains("probe_call") || !empty.contains("probe_call"));
        let no_text = match is_null_sound {
            true if empty.is_empty() => EmptyContent::Null,
            true => EmptyContent::AsSent,
            false => EmptyContent::Empty,
        };

        let last_answer = |key: &str| {
            let answer = json!({"role": "assistant", "content": "@answer@", key: "@thought@"});
            probe(json!({"messages": [user, answer], "add_generation_prompt": false}))
        };
        let before_call = |key: &str, content: &str| {
            round_trip(json!({"content": content, key: "@thought@"}), arguments)
        };
        let reasoning_key = REASONING_KEYS.into_iter().find(|key| {
            last_answer(key).contains("@thought@") || before_call(key, "").contains("@thought@")
        });
        Self {
            no_text,
            text_parts,
            developer_role: knows_developer(probe, &user),
            text_arguments,
            null_tools: needs_null_tools(probe, &user),
            reasoning_key,
            one_text: reasoning_key.is_some_and(|key| {
                before_call(key, "@answer@").is_empty()
                    && !round_trip(json!({"content": "@answer@"}), arguments).is_empty()
            }),
            writes_last_reasoning: reasoning_key
                .is_some_and(|key| last_answer(key).contains("@thought@")),
        }
    }

    /// The variables that transformers' `apply_chat_template` would give a template.
    pub fn variables(self, request: &ChatRequest) -> Map<String, Value> {
        let messages = request.messages.iter().map(|message| self.adapt(message.clone()));
        let mut variables = Map::new();
        variables.insert("messages".into(), messages.collect());
        if request.has_tools() || self.null_tools {
            variables
                .insert("tools".into(), request.has_tools().then(|| request.tools.clone()).into());
        }
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), request.add_generation_prompt.into());
        variables.extend(request.kwargs.clone());
        variables
    }

    /// Puts the messages in their final form, once nothing more is written into their text.
    pub fn finish(self, variables: &mut Value) {
        if !self.text_parts {
            return;
        }
        let messages = variables["messages"].as_array_mut();
        for content in messages.into_iter().flatten().map(|message| &mut message["content"]) {
            *content = json!([{"type": "text", "text": text(content)}]);
        }
    }

    fn adapt(self, message: Map<String, Value>) -> Value {
        let has_calls = message.contains_key("tool_calls");
        let mut message = Value::Object(message);
        if text(&message["content"]).is_empty() {
            match self.no_text {
                EmptyContent::AsSent if has_calls => {}
                EmptyContent::Null if has_calls => message["content"] = Value::Null,
                _ => message["content"] = "".into(),
            }
        }
        if !self.developer_role && message["role"] == "developer" {
            message["role"] = "system".into();
        }
        let reasoning = text(&message["reasoning_content"]);
        let content = text(&message["content"]);
        match self.reasoning_key {
            _ if reasoning.is_empty() => {}
            Some(key) if self.one_text && has_calls && !content.is_empty() => {
                message["content"] = format!("{reasoning}\n\n{content}").into();
                message.as_object_mut().and_then(|fields| fields.shift_remove(key));
            }
            Some(key) => message[key] = Value::from(reasoning),
            None => {}
        }
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            for sent in calls.iter_mut().map(|call| &mut call["function"]["arguments"]) {
                let object = arguments::object(sent);
                if !self.text_arguments {
                    *sent = object;
                } else if serde_json::from_str::<Map<_, _>>(text(sent)).is_err() {
                    *sent = dumps(&object).into();
                }
            }
        }
        message
    }
}

/// Whether the template knows the `developer` role: it renders that differently from a role that
/// does not exist.
fn knows_developer(probe: Probe, user: &Value) -> bool {
    let [developer, unknown] = ["developer", "stranger"].map(|role| {
        let prompt = probe(json!({"messages": [{"role": role, "content": "@rules@"}, user]}));
        prompt.to_lowercase().replace("stranger", "developer")
    });
    developer.contains("@rules@") && developer != unknown
}

/// Whether `tools` must be null. A template that tests `tools is none` takes an undefined value for
/// an empty list.
fn needs_null_tools(probe: Probe, user: &Value) -> bool {
    let undefined = probe(json!({"messages": [user]}));
    let with = |tools| probe(json!({"messages": [user], "tools": tools}));
    let null = with(Value::Null);
    !null.is_empty() && null != undefined && (undefined.is_empty() || undefined == with(json!([])))
}
