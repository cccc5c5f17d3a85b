//! Turns events into Ollama's chunks.

use std::time::{Duration, Instant};

use covey_text::{Ending, Parsed};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use super::{OllamaError, now};
use crate::{
    dialects::common::deliver::{Framing, StreamMessage, Writer, new_id},
    error::ApiError,
    service::event::{Event, FinishReason, Usage},
};

pub(super) struct Chunks {
    model: String,
    is_chat: bool,
    started: Instant,
    /// Everything that the assistant has written so far.
    message: AssistantMessage,
    /// Arguments are an object in this API, so a call is sent only once it is complete.
    call_name: String,
    call_arguments: String,
    /// The fields that only the last chunk has.
    ending: Value,
}

#[derive(Serialize)]
pub(super) struct Chunk {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<AssistantMessage>,
}

impl StreamMessage for Chunk {}

#[derive(Default, Serialize)]
#[serde(tag = "role", rename = "assistant")]
struct AssistantMessage {
    content: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    thinking: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

#[derive(Clone, Serialize)]
struct Call {
    id: String,
    function: Function,
}

#[derive(Clone, Serialize)]
struct Function {
    index: usize,
    name: String,
    /// The arguments stay as the model wrote them, since parsing would round a long number.
    arguments: Box<RawValue>,
}

impl Chunks {
    pub fn new(model: &str, is_chat: bool) -> Self {
        let mut chunks = Self {
            model: model.into(),
            is_chat,
            started: Instant::now(),
            message: AssistantMessage::default(),
            call_name: String::new(),
            call_arguments: String::new(),
            ending: Value::Null,
        };
        // A request with no prompt gets no event.
        chunks.finish("load", &Usage::default());
        chunks
    }

    fn chunk(&self, message: AssistantMessage, mut fields: Value) -> Chunk {
        fields["model"] = self.model.as_str().into();
        fields["created_at"] = now().into();
        if self.is_chat {
            return Chunk { fields, message: Some(message) };
        }
        fields["response"] = message.content.into();
        if !message.thinking.is_empty() {
            fields["thinking"] = message.thinking.into();
        }
        Chunk { fields, message: None }
    }

    fn complete_call(&mut self) -> Option<Call> {
        let function = Function {
            index: self.message.tool_calls.len(),
            name: std::mem::take(&mut self.call_name),
            arguments: RawValue::from_string(std::mem::take(&mut self.call_arguments)).ok()?,
        };
        Some(Call { id: new_id("call_"), function })
    }

    /// Gives what a piece of output adds to the message, if it adds anything yet.
    fn take(&mut self, parsed: Parsed) -> Option<AssistantMessage> {
        let mut new = AssistantMessage::default();
        match parsed {
            Parsed::Text(text) => new.content = text,
            Parsed::Reasoning(text) => new.thinking = text,
            Parsed::CallName(name) => {
                self.call_name = name;
                self.call_arguments.clear();
                return None;
            }
            Parsed::CallArguments(fragment) => {
                self.call_arguments += &fragment;
                return None;
            }
            Parsed::CallEnd(Ending::Complete) => new.tool_calls.push(self.complete_call()?),
            Parsed::CallEnd(Ending::Malformed | Ending::Cut) => return None,
        }
        self.message.content += &new.content;
        self.message.thinking += &new.thinking;
        self.message.tool_calls.extend_from_slice(&new.tool_calls);
        Some(new)
    }

    fn finish(&mut self, reason: &str, usage: &Usage) {
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        self.ending = json!({
            "done": true,
            "done_reason": reason,
            "total_duration": nanoseconds(self.started.elapsed()),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_time),
            "eval_count": usage.output_tokens,
            "eval_duration": nanoseconds(usage.output_time),
        });
    }
}

impl Writer for Chunks {
    const FRAMING: Framing = Framing::Lines;

    type Message = Chunk;

    fn open(&mut self) -> Vec<Chunk> {
        Vec::new()
    }

    fn event(&mut self, event: Event) -> Vec<Chunk> {
        match event {
            Event::Output { parsed, .. } => {
                let new = self.take(parsed);
                Vec::from_iter(new.map(|new| self.chunk(new, json!({"done": false}))))
            }
            Event::Finish { reason, usage, transcript, .. } => {
                let reason = if reason == FinishReason::Length { "length" } else { "stop" };
                self.finish(reason, &usage.unwrap_or_default());
                if !transcript.is_empty() {
                    self.ending["context"] = transcript.into();
                }
                vec![self.chunk(AssistantMessage::default(), self.ending.clone())]
            }
        }
    }

    fn error(&mut self, error: ApiError) -> Chunk {
        Chunk { fields: OllamaError(error).body(), message: None }
    }

    fn keep_alive(&mut self) -> Chunk {
        self.chunk(AssistantMessage::default(), json!({"done": false}))
    }

    fn whole(mut self) -> impl Serialize {
        let message = std::mem::take(&mut self.message);
        let ending = self.ending.take();
        self.chunk(message, ending)
    }
}
