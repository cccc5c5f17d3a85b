//! Events become Ollama's chunks.

use std::time::{Duration, Instant};

use covey_text::{Ending, Parsed};
use serde_json::{Value, json};

use super::{OllamaError, now};
use crate::{
    error::ApiError,
    event::{Event, FinishReason, Totals},
    http::deliver::{Framing, Writer, new_id},
};

pub(super) struct Chunks {
    model: String,
    is_chat: bool,
    started: Instant,
    said: Said,
    /// A call is sent in one piece, so its name waits for its arguments.
    call_name: String,
    call_arguments: String,
    ending: (&'static str, Totals),
    /// The tokens that a later request may go on from.
    context: Vec<u32>,
}

#[derive(Default)]
struct Said {
    text: String,
    thinking: String,
    calls: Vec<Value>,
}

impl Chunks {
    pub fn new(model: &str, is_chat: bool) -> Self {
        Self {
            model: model.into(),
            is_chat,
            started: Instant::now(),
            said: Said::default(),
            call_name: String::new(),
            call_arguments: String::new(),
            ending: ("load", Totals::default()),
            context: Vec::new(),
        }
    }

    fn chunk(&self, said: &Said) -> Value {
        let mut chunk = json!({"model": self.model, "created_at": now(), "done": false});
        let holder = if self.is_chat {
            chunk["message"] = json!({"role": "assistant", "content": said.text});
            &mut chunk["message"]
        } else {
            chunk["response"] = said.text.as_str().into();
            &mut chunk
        };
        if !said.thinking.is_empty() {
            holder["thinking"] = said.thinking.as_str().into();
        }
        if !said.calls.is_empty() {
            holder["tool_calls"] = said.calls.as_slice().into();
        }
        chunk
    }

    fn last_chunk(&self, said: &Said) -> Value {
        let (mut chunk, (reason, totals)) = (self.chunk(said), self.ending);
        let nanoseconds = |time: Duration| Value::from(time.as_nanos() as u64);
        chunk["done"] = true.into();
        chunk["done_reason"] = reason.into();
        if !self.context.is_empty() {
            chunk["context"] = self.context.as_slice().into();
        }
        chunk["total_duration"] = nanoseconds(self.started.elapsed());
        chunk["load_duration"] = 0.into();
        chunk["prompt_eval_count"] = totals.prompt_tokens.into();
        chunk["prompt_eval_cached_count"] = totals.cached_tokens.into();
        chunk["prompt_eval_duration"] = nanoseconds(totals.prompt_time);
        chunk["eval_count"] = totals.output_tokens.into();
        chunk["eval_duration"] = nanoseconds(totals.output_time);
        chunk
    }
}

impl Writer for Chunks {
    const FRAMING: Framing = Framing::Lines;

    fn open(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn event(&mut self, event: Event) -> Vec<Value> {
        let mut new = Said::default();
        match event {
            Event::Output { parsed: Parsed::Text(text), .. } => new.text = text,
            Event::Output { parsed: Parsed::Reasoning(text), .. } => new.thinking = text,
            Event::Output { parsed: Parsed::CallName(name), .. } => {
                self.call_name = name;
                return Vec::new();
            }
            Event::Output { parsed: Parsed::CallArguments(part), .. } => {
                self.call_arguments += &part;
                return Vec::new();
            }
            Event::Output { parsed: Parsed::CallEnd(ending), .. } => {
                let json = std::mem::take(&mut self.call_arguments);
                if ending != Ending::Complete {
                    return Vec::new();
                }
                let arguments = serde_json::from_str::<Value>(&json).unwrap_or_default();
                let index = self.said.calls.len();
                let function =
                    json!({"index": index, "name": self.call_name, "arguments": arguments});
                new.calls.push(json!({"id": new_id("call_"), "function": function}));
            }
            Event::Finish { reason, totals, transcript, .. } => {
                self.context = transcript;
                let reason = if reason == FinishReason::Length { "length" } else { "stop" };
                self.ending = (reason, totals.unwrap_or_default());
                return vec![self.last_chunk(&new)];
            }
        }
        let chunk = self.chunk(&new);
        self.said.text += &new.text;
        self.said.thinking += &new.thinking;
        self.said.calls.extend(new.calls);
        vec![chunk]
    }

    fn error(&mut self, error: ApiError) -> Value {
        OllamaError(error).body()
    }

    fn keep_alive(&mut self) -> Value {
        self.chunk(&Said::default())
    }

    fn whole(self) -> Value {
        self.last_chunk(&self.said)
    }
}
