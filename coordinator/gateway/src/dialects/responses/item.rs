//! One item of a response's output, and the stream events that describe it.

use serde_json::{Value, json};

use super::{OfferedTool, merged};
use crate::dialects::common::{arguments::PartialArguments, deliver::new_id};

/// How the arguments of a custom tool begin, if the model keeps to its schema.
const INPUT_OPENING: &str = r#"{"input":""#;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Message,
    /// Reasoning is streamed as its own summary. OpenAI and Open Responses agree on the names of a
    /// summary's events, and not on those of the reasoning itself.
    Reasoning,
    Function,
    Custom,
}

/// An event that has no sequence number yet.
pub(super) struct ItemEvent {
    pub name: &'static str,
    pub fields: Value,
}

pub(super) struct Item {
    pub kind: Kind,
    pub json: Value,
    output_index: usize,
    /// The text that the item's deltas have carried.
    text: String,
    /// A custom tool's arguments, and how many of their bytes have gone into deltas.
    arguments: String,
    decoded_bytes: usize,
}

impl Item {
    pub fn message(output_index: usize) -> Self {
        let json =
            json!({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []});
        Self::new(Kind::Message, json, output_index)
    }

    pub fn reasoning(output_index: usize) -> Self {
        let json = json!({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []});
        Self::new(Kind::Reasoning, json, output_index)
    }

    /// Makes the item for a call of `function`, with the name and the type that the request gave
    /// the tool.
    pub fn call(function: String, tools: &[OfferedTool], output_index: usize) -> Self {
        let tool = tools.iter().find(|tool| tool.function == function);
        let (kind, mut json) = if tool.is_some_and(|tool| tool.is_custom) {
            (Kind::Custom, json!({"type": "custom_tool_call", "id": new_id("ctc_"), "input": ""}))
        } else {
            (Kind::Function, json!({"type": "function_call", "id": new_id("fc_"), "arguments": ""}))
        };
        json["call_id"] = new_id("call_").into();
        json["name"] = tool.map_or(function, |tool| tool.name.clone()).into();
        if let Some(namespace) = tool.and_then(|tool| tool.namespace.clone()) {
            json["namespace"] = namespace.into();
        }
        Self::new(kind, json, output_index)
    }

    fn new(kind: Kind, mut json: Value, output_index: usize) -> Self {
        json["status"] = "in_progress".into();
        Self {
            kind,
            json,
            output_index,
            text: String::new(),
            arguments: String::new(),
            decoded_bytes: INPUT_OPENING.len(),
        }
    }

    pub fn begin(&self) -> Vec<ItemEvent> {
        let mut events = vec![self.whole("output_item.added")];
        match self.kind {
            Kind::Message => events.push(self.part("content_part.added")),
            Kind::Reasoning => events.push(self.part("reasoning_summary_part.added")),
            Kind::Function | Kind::Custom => {}
        }
        events
    }

    /// Takes more text, or a fragment of a call's arguments.
    pub fn extend(&mut self, more: &str) -> Option<ItemEvent> {
        if self.kind != Kind::Custom {
            return self.delta(more);
        }
        self.arguments += more;
        if !self.arguments.starts_with(INPUT_OPENING) {
            return None;
        }
        let pending = self.arguments.get(self.decoded_bytes..)?;
        // Text that ends inside an escape waits for the next fragment, and the closing quote waits
        // for the end.
        let text: String = serde_json::from_str(&format!("\"{pending}\"")).ok()?;
        self.decoded_bytes = self.arguments.len();
        self.delta(&text)
    }

    /// Makes a function's streamed arguments invalid, once the call has proved malformed.
    pub fn invalidate(&mut self) -> Option<ItemEvent> {
        let mut arguments = PartialArguments::default();
        arguments.push(&self.text);
        self.delta(&arguments.invalidating_suffix())
    }

    pub fn end(&mut self, is_complete: bool) -> Vec<ItemEvent> {
        let mut events = Vec::new();
        match self.kind {
            Kind::Message => {
                let fields = json!({"text": self.text, "logprobs": []});
                events.push(self.event("output_text.done", fields));
                events.push(self.part("content_part.done"));
                self.json["content"] = json!([self.part_json()]);
            }
            Kind::Reasoning => {
                events.push(self.event("reasoning_summary_text.done", json!({"text": self.text})));
                events.push(self.part("reasoning_summary_part.done"));
                self.json["summary"] = json!([self.part_json()]);
                self.json["content"] = json!([{"type": "reasoning_text", "text": self.text}]);
            }
            Kind::Function => {
                let fields = json!({"name": self.json["name"], "arguments": self.text});
                events.push(self.event("function_call_arguments.done", fields));
                self.json["arguments"] = self.text.as_str().into();
            }
            Kind::Custom => {
                let parsed = serde_json::from_str::<Value>(&self.arguments).unwrap_or_default();
                let input = parsed["input"].as_str().unwrap_or(&self.arguments).to_owned();
                events.extend(input.strip_prefix(&self.text).and_then(|rest| self.delta(rest)));
                events.push(self.event("custom_tool_call_input.done", json!({"input": input})));
                self.json["input"] = input.into();
            }
        }
        self.json["status"] = if is_complete { "completed" } else { "incomplete" }.into();
        events.push(self.whole("output_item.done"));
        events
    }

    fn delta(&mut self, text: &str) -> Option<ItemEvent> {
        self.text += text;
        let mut fields = json!({"delta": text});
        let name = match self.kind {
            Kind::Message => {
                fields["logprobs"] = json!([]);
                "output_text.delta"
            }
            Kind::Reasoning => "reasoning_summary_text.delta",
            Kind::Function => "function_call_arguments.delta",
            Kind::Custom => "custom_tool_call_input.delta",
        };
        (!text.is_empty()).then(|| self.event(name, fields))
    }

    /// The part that holds a message's text, or a summary's.
    fn part_json(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "summary_text", "text": self.text}),
            _ => {
                json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []})
            }
        }
    }

    fn part(&self, name: &'static str) -> ItemEvent {
        self.event(name, json!({"part": self.part_json()}))
    }

    fn whole(&self, name: &'static str) -> ItemEvent {
        ItemEvent { name, fields: json!({"output_index": self.output_index, "item": self.json}) }
    }

    fn event(&self, name: &'static str, fields: Value) -> ItemEvent {
        let mut place = json!({"output_index": self.output_index, "item_id": self.json["id"]});
        match self.kind {
            Kind::Message => place["content_index"] = 0.into(),
            Kind::Reasoning => place["summary_index"] = 0.into(),
            Kind::Function | Kind::Custom => {}
        }
        ItemEvent { name, fields: merged(place, fields) }
    }
}
