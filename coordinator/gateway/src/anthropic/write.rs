//! Events become a message's content blocks.

use covey_text::Parsed;
use serde_json::{Value, json};

use super::AnthropicError;
use crate::{
    error::ApiError,
    event::{Event, FinishReason, Totals},
    http::deliver::{Framing, Writer, new_id},
    reply::Reply,
};

pub(super) struct Message {
    /// All but its content.
    message: Value,
    blocks: Vec<Value>,
    /// The arguments of the open call so far.
    arguments: String,
}

impl Message {
    pub fn new(reply: &Reply) -> Self {
        let totals = Totals { prompt_tokens: reply.prompt_tokens(), ..Totals::default() };
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": reply.model(),
            "content": [], "stop_reason": null, "stop_sequence": null, "usage": usage(&totals),
        });
        Self { message, blocks: Vec::new(), arguments: String::new() }
    }

    fn begin(&mut self, block: Value, out: &mut Vec<Value>) {
        self.end(out);
        let index = self.blocks.len();
        out.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        self.blocks.push(block);
    }

    fn end(&self, out: &mut Vec<Value>) {
        let index = self.blocks.len().checked_sub(1);
        out.extend(index.map(|index| json!({"type": "content_block_stop", "index": index})));
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta})
    }

    /// A block of type `kind` holds its text under that same name.
    fn extend(&mut self, kind: &str, text: &str, out: &mut Vec<Value>) {
        if self.blocks.last().is_none_or(|block| block["type"] != kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.begin(block, out);
        }
        if let Some(Value::String(all)) = self.blocks.last_mut().map(|block| &mut block[kind]) {
            all.push_str(text);
        }
        out.push(self.delta(json!({"type": format!("{kind}_delta"), kind: text})));
    }

    fn finish(&mut self, reason: FinishReason, totals: &Totals, out: &mut Vec<Value>) {
        let (reason, sequence) = match reason {
            FinishReason::EndToken => ("end_turn", None),
            FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
            FinishReason::Length => ("max_tokens", None),
            FinishReason::ToolCalls => ("tool_use", None),
        };
        self.end(out);
        let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
        out.push(json!({"type": "message_delta", "delta": delta, "usage": usage(totals)}));
        out.push(json!({"type": "message_stop"}));
        self.message["stop_reason"] = reason.into();
        self.message["stop_sequence"] = sequence.into();
        self.message["usage"] = usage(totals);
    }
}

impl Writer for Message {
    const FRAMING: Framing = Framing::Events;

    fn open(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message})]
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        let mut out = Vec::new();
        match event {
            Event::Output { parsed, .. } => match parsed {
                Parsed::Text(text) => self.extend("text", &text, &mut out),
                Parsed::Reasoning(text) => self.extend("thinking", &text, &mut out),
                Parsed::CallName(name) => {
                    let id = new_id("toolu_");
                    let block = json!({"type": "tool_use", "id": id, "name": name, "input": {}});
                    self.begin(block, &mut out);
                }
                Parsed::CallArguments(json) => {
                    self.arguments += &json;
                    out.push(self.delta(json!({"type": "input_json_delta", "partial_json": json})));
                }
                Parsed::CallEnd(_) => {
                    let input = serde_json::from_str(&std::mem::take(&mut self.arguments));
                    if let (Some(block), Ok(input)) = (self.blocks.last_mut(), input) {
                        block["input"] = input;
                    }
                }
            },
            Event::Finish { reason, totals, .. } => {
                self.finish(reason, &totals.unwrap_or_default(), &mut out);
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

    fn whole(mut self) -> Value {
        self.message["content"] = self.blocks.into();
        self.message
    }
}

/// Here cached tokens are counted apart from the input's.
fn usage(totals: &Totals) -> Value {
    json!({
        "input_tokens": totals.prompt_tokens - totals.cached_tokens,
        "cache_read_input_tokens": totals.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": totals.output_tokens,
    })
}
