//! Events become a response's items. Each item is added, gets its deltas, and is done.

use covey_text::{Ending, Parsed};
use serde_json::{Value, json};

use super::{Asked, OfferedTool, settings};
use crate::{
    error::{ApiError, ErrorKind},
    event::{Event, FinishReason, Totals},
    http::deliver::{Framing, Writer, new_id},
    reply::Reply,
    service::unix_time_s,
};

pub(super) struct Response {
    /// All but its output.
    response: Value,
    tools: Vec<OfferedTool>,
    done: Vec<Value>,
    open: Option<Item>,
    out: Vec<Value>,
    sequence: u64,
}

struct Item {
    kind: Kind,
    json: Value,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Message,
    Reasoning,
    Function,
    Custom,
}

impl Kind {
    /// The stem of its events' types, and the name of its text in the `done` event.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Message => ("output_text", "text"),
            Self::Reasoning => ("reasoning_text", "text"),
            Self::Function => ("function_call_arguments", "arguments"),
            Self::Custom => ("custom_tool_call_input", "input"),
        }
    }

    /// The content part that holds its text. A call has none.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": []})),
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Function | Self::Custom => None,
        }
    }
}

impl Response {
    pub fn new(reply: &Reply, asked: Asked) -> Self {
        let own = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time_s(),
            "model": reply.model(), "status": "in_progress", "error": null, "incomplete_details": null,
            "output": [], "usage": null, "store": false,
        });
        let response = merged(merged(own, asked.repeated), settings::of_sampling(reply.sampling()));
        Self {
            response,
            tools: asked.tools,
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

    /// An event about the item that is being written.
    fn tell(&mut self, item: &Item, name: &str, fields: Value) {
        let mut place = json!({"output_index": self.done.len(), "item_id": item.json["id"]});
        if item.kind.part("").is_some() {
            place["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            place["logprobs"] = json!([]);
        }
        let event = self.numbered(name, merged(place, fields));
        self.out.push(event);
    }

    fn tell_item(&mut self, name: &str, item: &Value) {
        let event = self.numbered(name, json!({"output_index": self.done.len(), "item": item}));
        self.out.push(event);
    }

    fn begin(&mut self, kind: Kind, json: Value) {
        self.end(false);
        let item = Item {
            kind,
            json: merged(json, json!({"status": "in_progress"})),
            text: String::new(),
        };
        self.tell_item("output_item.added", &item.json);
        if let Some(part) = kind.part("") {
            self.tell(&item, "content_part.added", json!({"part": part}));
        }
        self.open = Some(item);
    }

    fn begin_call(&mut self, function: String) {
        let tool = self.tools.iter().find(|tool| tool.function == function);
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
        self.begin(kind, json);
    }

    fn extend(&mut self, text: &str) {
        let Some(mut item) = self.open.take() else { return };
        item.text += text;
        self.tell(&item, &format!("{}.delta", item.kind.names().0), json!({"delta": text}));
        self.open = Some(item);
    }

    fn end(&mut self, was_cut: bool) {
        let Some(mut item) = self.open.take() else { return };
        let (stem, key) = item.kind.names();
        self.tell(&item, &format!("{stem}.done"), json!({key: item.text}));
        match item.kind.part(&item.text) {
            Some(part) => {
                self.tell(&item, "content_part.done", json!({"part": part}));
                item.json["content"] = json!([part]);
            }
            None => item.json[key] = item.text.as_str().into(),
        }
        let is_whole = !was_cut && !item.text.is_empty();
        item.json["status"] = if is_whole { "completed" } else { "incomplete" }.into();
        self.tell_item("output_item.done", &item.json);
        self.done.push(item.json);
    }

    fn take(&mut self, parsed: Parsed) {
        let open = self.open.as_ref().map(|item| item.kind);
        match parsed {
            Parsed::Text(text) => {
                if open != Some(Kind::Message) {
                    let id = new_id("msg_");
                    let json =
                        json!({"type": "message", "id": id, "role": "assistant", "content": []});
                    self.begin(Kind::Message, json);
                }
                self.extend(&text);
            }
            Parsed::Reasoning(text) => {
                if open != Some(Kind::Reasoning) {
                    let id = new_id("rs_");
                    let json = json!({"type": "reasoning", "id": id, "summary": [], "content": []});
                    self.begin(Kind::Reasoning, json);
                }
                self.extend(&text);
            }
            Parsed::CallName(function) => self.begin_call(function),
            // A custom tool's input is a string inside the arguments, so it waits for all of them.
            Parsed::CallArguments(part) => match &mut self.open {
                Some(item) if item.kind == Kind::Custom => item.text += &part,
                _ => self.extend(&part),
            },
            Parsed::CallEnd(ending) => {
                if let Some(item) = self.open.as_mut().filter(|item| item.kind == Kind::Custom) {
                    let arguments = std::mem::take(&mut item.text);
                    let parsed = serde_json::from_str::<Value>(&arguments).unwrap_or_default();
                    self.extend(parsed["input"].as_str().unwrap_or(&arguments));
                }
                self.end(ending != Ending::Complete);
            }
        }
    }

    fn finish(&mut self, was_cut: bool, totals: Totals) {
        self.end(was_cut);
        let status = if was_cut { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        if was_cut {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        self.response["usage"] = json!({
            "input_tokens": totals.prompt_tokens,
            "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": totals.output_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.prompt_tokens + totals.output_tokens,
        });
        let last = self.snapshot(status);
        self.out.push(last);
    }
}

impl Writer for Response {
    const FRAMING: Framing = Framing::Events;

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

    fn whole(self) -> Value {
        merged(self.response, json!({"output": self.done}))
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
