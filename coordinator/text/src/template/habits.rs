//! Fits a conversation to what a template can render. Everything here works on variables whose
//! strings are already escaped, and passes a format's own text through `own`.

use serde_json::{Map, Value, json};

use super::conventions::probe_tools;
use super::turns::{self, append, is_system, text};
use super::{Own, Probe, schemas};
use crate::json::dumps::dumps;
use crate::markup::formats::{Body, NameSuffix, ToolFormat};

/// What a template does with a conversation, as trial renderings show.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Habits {
    /// It renders a system message that comes first.
    pub first_system: bool,
    /// It renders a later system message where it stands.
    pub later_system: bool,
    /// It leaves that first one out unless the user speaks last.
    pub loses_system: bool,
    /// It refuses two messages of the user in a row.
    pub alternates: bool,
    /// It refuses an answer with no text.
    pub refuses_empty: bool,
    /// It refuses a conversation in which the user says nothing.
    pub needs_user: bool,
    /// It refuses or drops a call that comes before the user has said anything.
    pub needs_user_first: bool,
    /// It refuses text in a turn that has calls.
    pub refuses_text_with_calls: bool,
    /// It tells the model which tools there are.
    pub lists_tools: bool,
    /// It writes the calls of earlier turns.
    pub writes_calls: bool,
    /// It refuses or drops a turn's calls after the first.
    pub one_call: bool,
    /// It writes their results.
    pub writes_results: bool,
    /// It writes a result whose call is no longer in the conversation.
    pub writes_lone_results: bool,
    /// The form that calls' ids must have.
    pub ids: Ids,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) enum Ids {
    #[default]
    Any,
    /// Nine letters and digits.
    Short,
    /// The call's own heading, such as `functions.f:0`, by which the model knows its result.
    Heading(&'static str),
}

impl Ids {
    fn of(format: Option<&ToolFormat>, is_taken: impl Fn(Self) -> bool) -> Self {
        match format.map(|format| &format.body) {
            Some(Body::Named { name, suffix: NameSuffix::Index }) => Self::Heading(name[0]),
            _ if !is_taken(Self::Any) && is_taken(Self::Short) => Self::Short,
            _ => Self::Any,
        }
    }

    /// The id of a conversation's call, if the client's will not do.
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
                    index = index + 1;
                }
            }
        }
    }
}

impl Habits {
    /// `probe` takes a request's body here.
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

        let render_with = |ids: Ids, messages: &[&Value]| {
            let mut messages: Vec<_> = messages.iter().copied().cloned().collect();
            ids.rename(&mut messages);
            probe(json!({"messages": messages, "tools": probe_tools()}))
        };
        let ids = Ids::of(format, |ids| !render_with(ids, &[&user, &once, &result]).is_empty());
        let render = |messages: &[&Value]| render_with(ids, messages);
        let answer = say("assistant", "@answer@");
        let asked = render(&[&user]);
        let later = render(&[&user, &system]);
        // A template that only counts turns takes any role in the assistant's place.
        let midway = render(&[&user, &system, &answer, &user]);
        let refuses = |messages: &[&Value]| !asked.is_empty() && render(messages).is_empty();
        let round_trip = render(&[&user, &once, &result]);
        let instructed = render(&[&system, &user, &once, &result]);
        let with_text = render(&[&user, &explained, &result]);
        let writes_calls = round_trip.contains("probe_call")
            && (with_text.is_empty() || with_text.contains("probe_call"));
        let unasked = render(&[&system, &once, &result, &answer, &user]);
        Self {
            first_system: render(&[&system, &user]).contains("@rules@"),
            later_system: !midway.is_empty()
                && later.split_once("@question@").is_some_and(|it| it.1.contains("@rules@")),
            loses_system: instructed.contains("@result@") && !instructed.contains("@rules@"),
            alternates: refuses(&[&user, &user]),
            refuses_empty: refuses(&[&user, &say("assistant", ""), &user]),
            lists_tools: asked.contains("probe_tool"),
            needs_user: !asked.is_empty() && probe(json!({"messages": [system]})).is_empty(),
            needs_user_first: writes_calls && !unasked.contains("probe_call"),
            refuses_text_with_calls: writes_calls && with_text.is_empty(),
            writes_calls,
            one_call: writes_calls && !render(&[&user, &twice, &result]).contains("probe_again"),
            writes_results: round_trip.contains("@result@"),
            writes_lone_results: render(&[&user, &result]).contains("@result@"),
            ids,
        }
    }

    /// The habits of a template that takes nothing but texts of the user and the assistant in turn.
    pub fn of_plainest(&self) -> Self {
        Self {
            first_system: self.first_system,
            loses_system: self.loses_system,
            lists_tools: self.lists_tools,
            alternates: true,
            refuses_empty: true,
            needs_user: true,
            ..Self::default()
        }
    }

    /// Puts the messages in an order that the template takes.
    pub fn arrange(&self, messages: &mut Vec<Value>, has_tools: bool) {
        if self.refuses_empty {
            turns::drop_empty_answers(messages);
        }
        self.place_system_messages(messages, has_tools);
        let before_calls = self.needs_user_first && has_tools;
        if self.needs_user || before_calls || messages.is_empty() {
            turns::begin_with_user(messages, before_calls);
        }
        if self.alternates {
            turns::alternate(messages);
        }
    }

    /// A system message that the template would refuse, drop or move becomes the user's text, in
    /// its place, so that the prompt before it stays cached.
    fn place_system_messages(&self, messages: &mut Vec<Value>, has_tools: bool) {
        // An agent's every turn must begin alike, whatever comes last in it.
        let is_continued = messages.last().is_some_and(|last| last["role"] == "assistant");
        let first_system = self.first_system && !(self.loses_system && (has_tools || is_continued));
        let mut placed: Vec<Value> = Vec::with_capacity(messages.len());
        let mut last_was_moved = false;
        for mut message in std::mem::take(messages) {
            let is_rendered = if placed.is_empty() { first_system } else { self.later_system };
            let is_moved = is_system(&message) && !is_rendered;
            let joins_last = placed.last().is_some_and(|last| match is_moved {
                true => last["role"] != "assistant",
                false => last_was_moved && last["role"] == "user" && message["role"] == "user",
            });
            last_was_moved = is_moved;
            match placed.last_mut().filter(|_| joins_last) {
                Some(last) => append(last, text(&message["content"])),
                None => {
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
        own: Own,
    ) {
        tools.iter_mut().for_each(schemas::complete);
        if !self.lists_tools && !tools.is_empty() {
            if !messages.first().is_some_and(is_system) {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], &instructions(tools, format, own));
        }
        self.ids.rename(messages);
        turns::order_results(messages);
        if self.refuses_text_with_calls {
            turns::drop_text_beside_calls(messages);
        }
        if self.one_call {
            turns::separate_calls(messages);
        }
        write_results(messages, |has_call| {
            !self.writes_results || !(self.writes_lone_results || (has_call && self.writes_calls))
        });
        if !self.writes_calls {
            messages.iter_mut().for_each(|message| write_calls(message, format, own));
        }
    }
}

fn instructions(tools: &[Value], format: &ToolFormat, own: Own) -> String {
    let listing: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
    let example = format.write(&[("TOOL_NAME", &json!({"ARGUMENT": "VALUE"}))], own);
    format!(
        "You can call these tools:\n{listing}\nTo call one, write this, with the tool's name and \
         its arguments in JSON:\n{example}\nIf no tool is needed, answer directly."
    )
}

fn write_calls(message: &mut Value, format: &ToolFormat, own: Own) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls: Vec<_> = functions.map(|call| (text(&call["name"]), &call["arguments"])).collect();
    append(message, &format.write(&calls, own));
}

/// The results of one turn's calls become one user message, if `is_needed` says so of results with
/// a call before them, or without.
fn write_results(messages: &mut Vec<Value>, is_needed: impl Fn(bool) -> bool) {
    let mut follows_result = false;
    let mut has_call = false;
    for message in std::mem::take(messages) {
        if message["role"] != "tool" {
            has_call = message["tool_calls"].is_array();
        }
        let is_result = message["role"] == "tool" && is_needed(has_call);
        let result = || format!("<tool_response>\n{}\n</tool_response>", text(&message["content"]));
        match messages.last_mut().filter(|_| follows_result) {
            Some(last) if is_result => append(last, &result()),
            _ if is_result => messages.push(json!({"role": "user", "content": result()})),
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
}
