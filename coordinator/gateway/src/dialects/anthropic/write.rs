//! Turns events into a message's content blocks.

use covey_text::{Ending, Parsed};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use super::AnthropicError;
use crate::{
    dialects::common::{
        arguments::PartialArguments,
        deliver::{Framing, Writer, new_id},
    },
    error::ApiError,
    service::{
        event::{Event, FinishReason, Usage},
        reply::Reply,
    },
};

pub(super) struct Message {
    /// The message without its content.
    message: Value,
    blocks: Vec<Block>,
    /// The JSON text of the latest call.
    arguments: String,
}

#[derive(Serialize)]
struct Block {
    #[serde(flatten)]
    fields: Value,
    /// A complete call's arguments, as the model wrote them: parsing would round a long number.
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct WholeMessage {
    #[serde(flatten)]
    fields: Value,
    content: Vec<Block>,
}

impl Message {
    pub fn new(reply: &Reply) -> Self {
        let usage = Usage { prompt_tokens: reply.prompt_tokens(), ..Usage::default() };
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": reply.model(),
            "stop_reason": null, "stop_sequence": null, "usage": usage_json(&usage),
        });
        Self { message, blocks: Vec::new(), arguments: String::new() }
    }

    fn begin(&mut self, fields: Value, out: &mut Vec<Value>) {
        self.end(out);
        let index = self.blocks.len();
        let mut block = fields.clone();
        if block["type"] == "tool_use" {
            block["input"] = json!({});
        }
        out.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        self.blocks.push(Block { fields, input: None });
    }

    fn end(&self, out: &mut Vec<Value>) {
        let index = self.blocks.len().checked_sub(1);
        out.extend(index.map(|index| json!({"type": "content_block_stop", "index": index})));
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta})
    }

    /// Appends text to a block of type `kind`, which holds its text under a key of the same name.
    fn extend(&mut self, kind: &str, text: &str, out: &mut Vec<Value>) {
        if self.blocks.last().is_none_or(|block| block.fields["type"] != kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.begin(block, out);
        }
        if let Some(Value::String(all)) =
            self.blocks.last_mut().map(|block| &mut block.fields[kind])
        {
            all.push_str(text);
        }
        out.push(self.delta(json!({"type": format!("{kind}_delta"), kind: text})));
    }

    fn extend_call(&mut self, fragment: &str, out: &mut Vec<Value>) {
        self.arguments += fragment;
        out.push(self.delta(json!({"type": "input_json_delta", "partial_json": fragment})));
    }

    fn end_call(&mut self, ending: Ending, out: &mut Vec<Value>) {
        match (ending, self.blocks.last_mut()) {
            (Ending::Complete, Some(block)) => {
                block.input = RawValue::from_string(std::mem::take(&mut self.arguments)).ok();
            }
            (Ending::Malformed, _) => {
                let mut arguments = PartialArguments::default();
                arguments.push(&self.arguments);
                self.extend_call(&arguments.invalidating_suffix(), out);
            }
            // The stop reason tells clients that the call was cut, as it does at Anthropic.
            _ => {}
        }
    }

    fn finish(&mut self, reason: FinishReason, usage: &Usage, out: &mut Vec<Value>) {
        let (reason, sequence) = match reason {
            FinishReason::EndToken => ("end_turn", None),
            FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
            FinishReason::Length => ("max_tokens", None),
            FinishReason::ToolCalls => ("tool_use", None),
        };
        self.end(out);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        out.push(json!({"type": "message_delta", "delta": delta, "usage": usage_json(usage)}));
        out.push(json!({"type": "message_stop"}));
        self.message["stop_reason"] = reason.into();
        self.message["stop_sequence"] = sequence.into();
        self.message["usage"] = usage_json(usage);
    }
}

impl Writer for Message {
    const FRAMING: Framing = Framing::Events;

    type Message = Value;

    fn open(&mut self) -> Vec<Value> {
        let mut message = self.message.clone();
        message["content"] = json!([]);
        vec![json!({"type": "message_start", "message": message})]
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        let mut out = Vec::new();
        match event {
            Event::Output { parsed, .. } => match parsed {
                Parsed::Text(text) => self.extend("text", &text, &mut out),
                Parsed::Reasoning(text) => self.extend("thinking", &text, &mut out),
                Parsed::CallName(name) => {
                    let id = new_id("toolu_");
                    self.arguments.clear();
                    self.begin(json!({"type": "tool_use", "id": id, "name": name}), &mut out);
                }
                Parsed::CallArguments(fragment) => self.extend_call(&fragment, &mut out),
                Parsed::CallEnd(ending) => self.end_call(ending, &mut out),
            },
            Event::Finish { reason, usage, .. } => {
                self.finish(reason, &usage.unwrap_or_default(), &mut out);
            }
        }
        out
    }

    fn error(&mut self, error: ApiError) -> Value {
        AnthropicError(error).body()
    }

    fn keep_alive(&mut self) -> Value {
        json!({"type": "ping"})
    }

    fn whole(mut self) -> impl Serialize {
        // An input is an object, which cannot show that a call is unfinished.
        self.blocks.retain(|block| block.fields["type"] != "tool_use" || block.input.is_some());
        WholeMessage { fields: self.message, content: self.blocks }
    }
}

/// In this API, `input_tokens` leaves out the cached tokens.
fn usage_json(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    })
}
