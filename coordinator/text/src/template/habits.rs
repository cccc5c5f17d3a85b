//! Fits a conversation to what a template can render. Everything here works on variables whose
//! strings are already escaped, and passes a format's own text through `own`.

use serde_json::{Map, Value, json};

use crate::markup::ToolFormat;
use crate::template::json::dumps;

type Own<'a> = &'a dyn Fn(&str) -> String;

/// What a template does with a conversation, as trial renderings and its source show.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Habits {
    /// It renders a system message that comes first.
    pub first_system: bool,
    /// It renders a later system message where it stands.
    pub later_system: bool,
    /// It tells the model which tools there are.
    pub lists_tools: bool,
    /// It writes the calls of earlier turns.
    pub writes_calls: bool,
    /// It writes their results.
    pub writes_results: bool,
    /// It refuses call ids that are not nine characters long.
    pub short_ids: bool,
}

impl Habits {
    /// `render` gives the text for a request, or nothing if the template fails on it.
    pub fn probe(source: &str, render: impl Fn(Value) -> String) -> Self {
        let say = |role, text| json!({"role": role, "content": text});
        let (system, user) = (say("system", "@rules@"), say("user", "@question@"));
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let function = json!({"name": "probe_tool", "description": "d", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let function = json!({"name": "probe_call", "arguments": {}});
        let call = json!({"id": "probe0001", "type": "function", "function": function});
        let calling = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let result = json!({"role": "tool", "tool_call_id": "probe0001", "content": "@result@"});

        let first = render(json!({"messages": [system, user], "tools": tools}));
        let later = render(json!({"messages": [user, system], "tools": tools}));
        let round_trip = render(json!({"messages": [user, calling, result], "tools": tools}));
        Self {
            first_system: first.contains("@rules@"),
            later_system: later.split_once("@question@").is_some_and(|it| it.1.contains("@rules@")),
            lists_tools: render(json!({"messages": [user], "tools": tools})).contains("probe_tool"),
            writes_calls: round_trip.contains("probe_call"),
            writes_results: round_trip.contains("@result@"),
            short_ids: source.contains("length != 9"),
        }
    }

    /// A system message that the template would refuse, drop or move becomes the user's text, in
    /// its place, so that the prompt before it stays cached.
    pub fn place_system_messages(&self, messages: &mut Vec<Value>) {
        let mut placed: Vec<Value> = Vec::with_capacity(messages.len());
        let mut last_was_moved = false;
        for mut message in std::mem::take(messages) {
            let is_rendered = if placed.is_empty() { self.first_system } else { self.later_system };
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
        for function in tools.iter_mut().filter_map(|tool| tool["function"].as_object_mut()) {
            function.entry("description").or_insert("".into());
            function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
        }
        if !self.lists_tools && !tools.is_empty() {
            if !messages.first().is_some_and(is_system) {
                messages.insert(0, json!({"role": "system", "content": ""}));
            }
            append(&mut messages[0], &instructions(tools, format, own));
        }
        if self.short_ids {
            shorten_ids(messages);
        }
        if !self.writes_calls {
            messages.iter_mut().for_each(|message| write_calls(message, format, own));
        }
        if !self.writes_results {
            write_results(messages);
        }
    }
}

fn is_system(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::String(content) if !content.is_empty() => content.extend(["\n\n", more]),
        content => *content = more.into(),
    }
}

fn instructions(tools: &[Value], format: &ToolFormat, own: Own) -> String {
    let listing: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
    let example = format.write(&[("TOOL_NAME".into(), r#"{"ARGUMENT": "VALUE"}"#.into())], own);
    format!(
        "You can call these tools:\n{listing}\nTo call one, write this, with the tool's name and \
         its arguments in JSON:\n{example}\nIf no tool is needed, answer directly."
    )
}

fn shorten_ids(messages: &mut [Value]) {
    let mut short = Map::new();
    let mut shorten = |id: &mut Value| {
        let next = format!("call{:05}", short.len());
        *id = short.entry(text(id)).or_insert(next.into()).clone();
    };
    for message in messages {
        if message["role"] == "tool" {
            shorten(&mut message["tool_call_id"]);
        } else if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            calls.iter_mut().for_each(|call| shorten(&mut call["id"]));
        }
    }
}

fn write_calls(message: &mut Value, format: &ToolFormat, own: Own) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    let parts = |call: &Value| {
        let arguments = &call["function"]["arguments"];
        let arguments = arguments.as_str().map_or_else(|| dumps(arguments), str::to_owned);
        (text(&call["function"]["name"]).to_owned(), arguments)
    };
    append(message, &format.write(&calls.iter().map(parts).collect::<Vec<_>>(), own));
}

/// The results of one turn's calls become one user message.
fn write_results(messages: &mut Vec<Value>) {
    let mut follows_result = false;
    for message in std::mem::take(messages) {
        let is_result = message["role"] == "tool";
        let result = || format!("<tool_response>\n{}\n</tool_response>", text(&message["content"]));
        match messages.last_mut().filter(|_| follows_result) {
            Some(last) if is_result => append(last, &result()),
            _ if is_result => messages.push(json!({"role": "user", "content": result()})),
            _ => messages.push(message),
        }
        follows_result = is_result;
    }
}
