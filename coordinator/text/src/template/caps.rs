//! What a template can render, and how a conversation is fitted to that.
//!
//! Everything here works on variables whose strings are already escaped, and passes a tool format's
//! own text through `trusted`.

use serde_json::{Map, Value, json};

use super::conventions::probe_tools;
use super::turns::{self, append, is_system, text};
use super::{Probe, TextFilter, schemas};
use crate::json::dumps::dumps;
use crate::markup::formats::{Body, NameSuffix, ToolCall, ToolFormat};

/// A template's capabilities, as probe renderings show them.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct TemplateCaps {
    /// The template renders a system message that comes first.
    pub renders_first_system: bool,
    /// The template renders a later system message where it stands.
    pub renders_later_system: bool,
    /// The template drops the first system message unless the last message is the user's.
    pub drops_system: bool,
    /// The template rejects two user messages in a row.
    pub requires_alternating_roles: bool,
    /// The template rejects an assistant message with no text.
    pub rejects_empty_answers: bool,
    /// The template rejects a conversation with no user message.
    pub requires_user_message: bool,
    /// The template rejects or drops a tool call that comes before any user message.
    pub requires_user_before_calls: bool,
    /// The template rejects text in a turn that has tool calls.
    pub rejects_text_with_calls: bool,
    /// The template tells the model which tools there are.
    pub renders_tools: bool,
    /// The template renders the tool calls of earlier turns.
    pub renders_tool_calls: bool,
    /// The template rejects or drops a turn's tool calls after the first.
    pub single_call_only: bool,
    /// The template renders tool results.
    pub renders_tool_results: bool,
    /// The template renders a tool result whose call is no longer in the conversation.
    pub renders_orphan_results: bool,
    /// The form that calls' ids must have.
    pub ids: CallIdFormat,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) enum CallIdFormat {
    #[default]
    Any,
    /// An id must be nine letters and digits.
    Short,
    /// An id is the call's own heading, such as `functions.f:0`, by which the model recognises its
    /// result.
    Heading(&'static str),
}

impl CallIdFormat {
    fn of(format: Option<&ToolFormat>, is_accepted: impl Fn(Self) -> bool) -> Self {
        match format.map(|format| &format.body) {
            Some(Body::Named { name, suffix: NameSuffix::Index }) => Self::Heading(name.open),
            _ if !is_accepted(Self::Any) && is_accepted(Self::Short) => Self::Short,
            _ => Self::Any,
        }
    }

    /// Makes the id of a conversation's call number `index`, unless the client's id will do.
    fn make(self, index: usize, name: &str) -> Option<String> {
        match self {
            Self::Any => None,
            Self::Short => Some(format!("call{index:05}")),
            Self::Heading(prefix) => Some(format!("{prefix}{name}:{index}")),
        }
    }

    fn rename(self, messages: &mut [Value]) {
        let mut renamed = Map::new();
        let mut index = 0;
        for message in messages {
            if message["role"] == "tool" {
                let known = renamed.get(text(&message["tool_call_id"])).cloned();
                if let Some(id) = known.or_else(|| self.make(index, "").map(Value::from)) {
                    message["tool_call_id"] = id;
                }
            } else if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
                for call in calls {
                    let Some(id) = self.make(index, text(&call["function"]["name"])) else {
                        return;
                    };
                    renamed.insert(text(&call["id"]).into(), id.as_str().into());
                    call["id"] = id.into();
                    index += 1;
                }
            }
        }
    }
}

impl TemplateCaps {
    /// Finds a template's capabilities. Here `probe` takes a request's body, and not template
    /// variables.
    pub fn probe(format: Option<&ToolFormat>, probe: Probe) -> Self {
        let say = |role, text| json!({"role": role, "content": text});
        let system = say("system", "@rules@");
        let user = say("user", "@question@");
        let call = |name| json!({"id": name, "type": "function", "function": {"name": name, "arguments": {}}});
        let calling = |calls| json!({"role": "assistant", "content": "", "tool_calls": calls});
        let once = calling(json!([call("probe_call")]));
        let twice = calling(json!([call("probe_call"), call("probe_again")]));
        let result = json!({"role": "tool", "tool_call_id": "probe_call", "content": "@result@"});

        let mut explained = once.clone();
        explained["content"] = "@answer@".into();

        let render_with = |ids: CallIdFormat, messages: &[&Value]| {
            let mut messages: Vec<_> = messages.iter().copied().cloned().collect();
            ids.rename(&mut messages);
            probe(json!({"messages": messages, "tools": probe_tools()}))
        };
        let ids =
            CallIdFormat::of(format, |ids| !render_with(ids, &[&user, &once, &result]).is_empty());
        let render = |messages: &[&Value]| render_with(ids, messages);
        let answer = say("assistant", "@answer@");
        let asked = render(&[&user]);
        let later = render(&[&user, &system]);
        // A template that only counts turns takes any role in the assistant's place.
        let midway = render(&[&user, &system, &answer, &user]);
        let rejects = |messages: &[&Value]| !asked.is_empty() && render(messages).is_empty();
        let round_trip = render(&[&user, &once, &result]);
        let instructed = render(&[&system, &user, &once, &result]);
        let with_text = render(&[&user, &explained, &result]);
        let renders_tool_calls = round_trip.contains("probe_call")
            && (with_text.is_empty() || with_text.contains("probe_call"));
        let unasked = render(&[&system, &once, &result, &answer, &user]);
        Self {
            renders_first_system: render(&[&system, &user]).contains("@rules@"),
            renders_later_system: !midway.is_empty()
                && later.split_once("@question@").is_some_and(|(_, rest)| rest.contains("@rules@")),
            drops_system: instructed.contains("@result@") && !instructed.contains("@rules@"),
            requires_alternating_roles: rejects(&[&user, &user]),
            rejects_empty_answers: rejects(&[&user, &say("assistant", ""), &user]),
            renders_tools: asked.contains("probe_tool"),
            requires_user_message: !asked.is_empty()
                && probe(json!({"messages": [system]})).is_empty(),
            requires_user_before_calls: renders_tool_calls && !unasked.contains("probe_call"),
            rejects_text_with_calls: renders_tool_calls && with_text.is_empty(),
            renders_tool_calls,
            single_call_only: renders_tool_calls
                && !render(&[&user, &twice, &result]).contains("probe_again"),
            renders_tool_results: round_trip.contains("@result@"),
            renders_orphan_results: render(&[&user, &result]).contains("@result@"),
            ids,
        }
    }

    /// The capabilities to fall back on: those of a template that takes only alternating user and
    /// assistant texts.
    pub fn minimal(&self) -> Self {
        Self {
            renders_first_system: self.renders_first_system,
            drops_system: self.drops_system,
            renders_tools: self.renders_tools,
            requires_alternating_roles: true,
            rejects_empty_answers: true,
            requires_user_message: true,
            ..Self::default()
        }
    }

    /// Puts the messages in an order that the template takes.
    pub fn arrange(&self, messages: &mut Vec<Value>, has_tools: bool) {
        if self.rejects_empty_answers {
            turns::drop_empty_answers(messages);
        }
        self.place_system_messages(messages, has_tools);
        let before_calls = self.requires_user_before_calls && has_tools;
        if self.requires_user_message || before_calls || messages.is_empty() {
            turns::begin_with_user(messages, before_calls);
        }
        if self.requires_alternating_roles {
            turns::alternate(messages);
        }
    }

    /// A system message that the template would refuse, drop or move becomes the user's text, in
    /// its place, so that the prompt before it stays cached.
    fn place_system_messages(&self, messages: &mut Vec<Value>, has_tools: bool) {
        // An agent's every turn must begin alike, whatever comes last in it.
        let is_continued = messages.last().is_some_and(|last| last["role"] == "assistant");
        let renders_first_system =
            self.renders_first_system && !(self.drops_system && (has_tools || is_continued));
        let mut placed: Vec<Value> = Vec::with_capacity(messages.len());
        let mut last_was_moved = false;
        for mut message in std::mem::take(messages) {
            let is_rendered =
                if placed.is_empty() { renders_first_system } else { self.renders_later_system };
            let is_moved = is_system(&message) && !is_rendered;
            let joins_last = placed.last().is_some_and(|last| {
                if is_moved {
                    last["role"] != "assistant"
                } else {
                    last_was_moved && last["role"] == "user" && message["role"] == "user"
                }
            });
            last_was_moved = is_moved;
            match placed.last_mut() {
                Some(last) if joins_last => append(last, text(&message["content"])),
                _ => {
                    if is_moved {
                        message["role"] = "user".into();
                    }
                    placed.push(message);
                }
            }
        }
        *messages = placed;
    }

    /// Writes into the messages whatever the template leaves out of a conversation with tools.
    pub fn add_tools(
        &self,
        messages: &mut Vec<Value>,
        tools: &mut [Value],
        format: &ToolFormat,
        trusted: TextFilter,
    ) {
        tools.iter_mut().for_each(schemas::complete);
        if !self.renders_tools && !tools.is_empty() {
            if !messages.first().is_some_and(is_system) {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], &instructions(tools, format, trusted));
        }
        self.ids.rename(messages);
        turns::order_results(messages);
        if self.rejects_text_with_calls {
            turns::drop_text_beside_calls(messages);
        }
        if self.single_call_only {
            turns::separate_calls(messages);
        }
        write_results(messages, |has_call| {
            !self.renders_tool_results
                || !(self.renders_orphan_results || (has_call && self.renders_tool_calls))
        });
        if !self.renders_tool_calls {
            for message in messages {
                write_calls(message, format, trusted);
            }
        }
    }
}

fn instructions(tools: &[Value], format: &ToolFormat, trusted: TextFilter) -> String {
    let listing: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
    let example = format.write(
        &[ToolCall { name: "TOOL_NAME", arguments: &json!({"ARGUMENT": "VALUE"}) }],
        trusted,
    );
    format!(
        "You can call these tools:\n{listing}\nTo call one, write this, with the tool's name and \
         its arguments in JSON:\n{example}\nIf no tool is needed, answer directly."
    )
}

fn write_calls(message: &mut Value, format: &ToolFormat, trusted: TextFilter) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls: Vec<_> = functions
        .map(|call| ToolCall { name: text(&call["name"]), arguments: &call["arguments"] })
        .collect();
    append(message, &format.write(&calls, trusted));
}

/// Turns the tool results of each turn into one user message, where `is_needed` says so. It is told
/// whether the results follow their call.
fn write_results(messages: &mut Vec<Value>, is_needed: impl Fn(bool) -> bool) {
    let mut follows_result = false;
    let mut has_call = false;
    for message in std::mem::take(messages) {
        if message["role"] != "tool" {
            has_call = message["tool_calls"].is_array();
        }
        let is_result = message["role"] == "tool" && is_needed(has_call);
        let result = || format!("<tool_response>\n{}\n</tool_response>", text(&message["content"]));
        match messages.last_mut() {
            Some(last) if is_result && follows_result => append(last, &result()),
            _ if is_result => messages.push(json!({"role": "user", "content": result()})),
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
}
