//! Turns events into a response's items. Each item is added, gets its deltas, and is done.

use covey_text::{Ending, Parsed};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    OfferedTool, ReplyOptions,
    item::{Item, ItemEvent, Kind},
    merged, settings,
};
use crate::{
    dialects::common::deliver::{Framing, Writer, new_id},
    error::{ApiError, ErrorKind},
    service::{
        event::{Event, FinishReason, Usage},
        reply::Reply,
        unix_time_s,
    },
};

pub(super) struct Response {
    /// The response without its output.
    response: Value,
    tools: Vec<OfferedTool>,
    added_items: usize,
    done: Vec<Value>,
    open: Option<Item>,
    out: Vec<Value>,
    sequence: u64,
}

impl Response {
    pub fn new(reply: &Reply, options: ReplyOptions) -> Self {
        // One schema requires `usage` from the first event on, and the other forbids a null.
        let usage = Usage { prompt_tokens: reply.prompt_tokens(), ..Usage::default() };
        let own = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time_s(),
            "completed_at": null, "model": reply.model(), "status": "in_progress", "error": null,
            "incomplete_details": null, "output": [], "usage": usage_json(&usage),
        });
        let settings = merged(options.settings, settings::of_sampling(reply.sampling()));
        Self {
            response: merged(own, settings),
            tools: options.tools,
            added_items: 0,
            done: Vec::new(),
            open: None,
            out: Vec::new(),
            sequence: 0,
        }
    }

    fn numbered(&mut self, name: &str, fields: Value) -> Value {
        let head = json!({"type": format!("response.{name}"), "sequence_number": self.sequence});
        self.sequence += 1;
        merged(head, fields)
    }

    fn snapshot(&mut self, name: &str) -> Value {
        let response = merged(self.response.clone(), json!({"output": self.done}));
        self.numbered(name, json!({"response": response}))
    }

    fn emit(&mut self, events: impl IntoIterator<Item = ItemEvent>) {
        for ItemEvent { name, fields } in events {
            let event = self.numbered(name, fields);
            self.out.push(event);
        }
    }

    fn begin(&mut self, item: Item) {
        self.end(true);
        self.emit(item.begin());
        self.added_items += 1;
        self.open = Some(item);
    }

    fn extend(&mut self, text: &str) {
        let delta = self.open.as_mut().and_then(|item| item.extend(text));
        self.emit(delta);
    }

    fn end(&mut self, is_complete: bool) {
        if let Some(mut item) = self.open.take() {
            self.emit(item.end(is_complete));
            self.done.push(item.json);
        }
    }

    fn take(&mut self, parsed: Parsed) {
        let open = self.open.as_ref().map(|item| item.kind);
        match parsed {
            Parsed::Text(text) => {
                if open != Some(Kind::Message) {
                    self.begin(Item::message(self.added_items));
                }
                self.extend(&text);
            }
            Parsed::Reasoning(text) => {
                if open != Some(Kind::Reasoning) {
                    self.begin(Item::reasoning(self.added_items));
                }
                self.extend(&text);
            }
            Parsed::CallName(name) => self.begin(Item::call(name, &self.tools, self.added_items)),
            Parsed::CallArguments(fragment) => self.extend(&fragment),
            Parsed::CallEnd(Ending::Complete) => self.end(true),
            // Any text is a valid input to a custom tool, and clients run an item that is done
            // whatever its status, so a broken call is never marked done.
            Parsed::CallEnd(_) if open == Some(Kind::Custom) => self.open = None,
            Parsed::CallEnd(Ending::Cut) => self.end(false),
            Parsed::CallEnd(Ending::Malformed) => {
                let invalidating_suffix = self.open.as_mut().and_then(Item::invalidate);
                self.emit(invalidating_suffix);
                self.end(false);
            }
        }
    }

    fn finish(&mut self, was_cut: bool, usage: Usage) {
        self.end(!was_cut);
        let status = if was_cut { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        if was_cut {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            self.response["completed_at"] = unix_time_s().into();
        }
        self.response["usage"] = usage_json(&usage);
        let last = self.snapshot(status);
        self.out.push(last);
    }
}

impl Writer for Response {
    const FRAMING: Framing = Framing::Events;

    type Message = Value;

    fn open(&mut self) -> Vec<Value> {
        vec![self.snapshot("created"), self.snapshot("in_progress")]
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Output { parsed, .. } => self.take(parsed),
            Event::Finish { reason, usage, .. } => {
                self.finish(reason == FinishReason::Length, usage.unwrap_or_default());
            }
        }
        std::mem::take(&mut self.out)
    }

    fn error(&mut self, error: ApiError) -> Value {
        let code = match error.kind {
            ErrorKind::Overloaded => "rate_limit_exceeded",
            ErrorKind::Invalid | ErrorKind::Unsupported => "invalid_prompt",
            _ => "server_error",
        };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": code, "message": error.message});
        self.snapshot("failed")
    }

    fn keep_alive(&mut self) -> Value {
        self.snapshot("in_progress")
    }

    fn whole(mut self) -> impl Serialize {
        self.response["output"] = self.done.into();
        self.response
    }
}

fn usage_json(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    })
}
