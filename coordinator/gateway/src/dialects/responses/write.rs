//! Events become a response's items. Each item is added, gets its deltas, and is done.

use covey_text::{Ending, Parsed};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Asked, OfferedTool,
    item::{Item, ItemEvent, Kind},
    merged, settings,
};
use crate::{
    dialects::common::deliver::{Framing, Writer, new_id},
    error::{ApiError, ErrorKind},
    service::{
        event::{Event, FinishReason, Totals},
        reply::Reply,
        unix_time_s,
    },
};

pub(super) struct Response {
    /// All but its output.
    response: Value,
    tools: Vec<OfferedTool>,
    added_items: usize,
    done: Vec<Value>,
    open: Option<Item>,
    out: Vec<Value>,
    sequence: u64,
}

impl Response {
    pub fn new(reply: &Reply, asked: Asked) -> Self {
        // One schema requires `usage` from the first event on, and the other forbids a null.
        let totals = Totals { prompt_tokens: reply.prompt_tokens(), ..Totals::default() };
        let own = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time_s(),
            "completed_at": null, "model": reply.model(), "status": "in_progress", "error": null,
            "incomplete_details": null, "output": [], "usage": usage(&totals),
        });
        let settings = merged(asked.settings, settings::of_sampling(reply.sampling()));
        Self {
            response: merged(own, settings),
            tools: asked.tools,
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

    fn tell(&mut self, events: impl IntoIterator<Item = ItemEvent>) {
        for ItemEvent { name, fields } in events {
            let event = self.numbered(name, fields);
            self.out.push(event);
        }
    }

    fn begin(&mut self, item: Item) {
        self.end(true);
        self.tell(item.begin());
        self.added_items += 1;
        self.open = Some(item);
    }

    fn extend(&mut self, text: &str) {
        let delta = self.open.as_mut().and_then(|item| item.extend(text));
        self.tell(delta);
    }

    fn end(&mut self, is_complete: bool) {
        if let Some(mut item) = self.open.take() {
            self.tell(item.end(is_complete));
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
            // Any text is a valid input, and clients run an item that is done whatever its status.
            Parsed::CallEnd(_) if open == Some(Kind::Custom) => self.open = None,
            Parsed::CallEnd(Ending::Cut) => self.end(false),
            Parsed::CallEnd(Ending::Malformed) => {
                let spoiler = self.open.as_mut().and_then(Item::spoil);
                self.tell(spoiler);
                self.end(false);
            }
        }
    }

    fn finish(&mut self, was_cut: bool, totals: Totals) {
        self.end(!was_cut);
        let status = if was_cut { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        if was_cut {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            self.response["completed_at"] = unix_time_s().into();
        }
        self.response["usage"] = usage(&totals);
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
            Event::Finish { reason, totals, .. } => {
                self.finish(reason == FinishReason::Length, totals.unwrap_or_default());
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

fn usage(totals: &Totals) -> Value {
    json!({
        "input_tokens": totals.prompt_tokens,
        "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": totals.output_tokens,
        "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        "total_tokens": totals.prompt_tokens + totals.output_tokens,
    })
}
