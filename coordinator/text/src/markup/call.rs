//! Reads one tool call a character at a time, from just after its opening marker.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::formats::{Body, CALL_ID, Delimiters, MAX_HEAD_BYTES, NameSuffix, ToolFormat, is_name};
use super::tagged::TaggedReader;
use super::{Progress, Tool};
use crate::json::literal::LiteralReader;
use crate::json::schema::parameter_names;

/// The keys under which a call that is one JSON object has its arguments.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// The other keys that such an object may have.
const ENVELOPE_KEYS: [&str; 3] = ["name", "type", "id"];

#[derive(Debug, Clone)]
pub(super) struct CallReader {
    format: &'static ToolFormat,
    name: Option<String>,
    /// The index of the tool of that name, if it was offered.
    tool: Option<usize>,
    /// The text before the arguments until the name is known, and after that the text of the
    /// arguments.
    written: String,
    arguments: Arguments,
}

#[derive(Debug, Clone)]
enum Arguments {
    /// One object, the envelope, holds the name and the arguments. `place` is where in its JSON the
    /// arguments are.
    Enveloped {
        envelope: LiteralReader,
        place: Option<Range<usize>>,
        are_open: bool,
    },
    Object(LiteralReader),
    Tagged(TaggedReader),
}

impl CallReader {
    pub fn new(format: &'static ToolFormat) -> Self {
        let arguments = match &format.body {
            Body::Object { .. } => Arguments::Enveloped {
                envelope: LiteralReader::default(),
                place: None,
                are_open: false,
            },
            Body::Named { .. } => Arguments::Object(LiteralReader::default()),
            Body::Tagged(tags) => Arguments::Tagged(TaggedReader::new(format, tags)),
        };
        Self { format, name: None, tool: None, written: String::new(), arguments }
    }

    /// Names the call, unless the name is only prose that followed a marker.
    pub fn take_name(&mut self, name: &str, tools: &[Tool]) -> Option<()> {
        let name = name.trim();
        self.tool = tools.iter().position(|tool| tool.name == name);
        let is_plausible = is_name(name) && (self.is_offered() || !name.contains([' ', '[']));
        is_plausible.then(|| self.name = Some(name.into()))
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    pub fn is_offered(&self) -> bool {
        self.tool.is_some()
    }

    /// The text of the arguments so far, as the model wrote it.
    pub fn written_arguments(&self) -> &str {
        &self.written
    }

    /// The JSON of the arguments so far. It never has their closing brace.
    pub fn arguments(&self) -> &str {
        match &self.arguments {
            Arguments::Enveloped { envelope, place, .. } => {
                &envelope.json()[place.clone().unwrap_or_default()]
            }
            Arguments::Object(object) => {
                &object.json()[..object.json().len() - usize::from(object.is_complete())]
            }
            Arguments::Tagged(tagged) => tagged.json(),
        }
    }

    pub fn push(&mut self, c: char, tools: &[Tool]) -> Progress {
        self.step(c, tools).unwrap_or(Progress::Malformed)
    }

    /// Ends a call inside which the model has ended its output.
    pub fn finish(&mut self) -> Progress {
        match &mut self.arguments {
            Arguments::Tagged(tagged) => tagged.finish(),
            _ => Progress::Malformed,
        }
    }

    fn step(&mut self, c: char, tools: &[Tool]) -> Option<Progress> {
        let ends_head = match self.format.body {
            _ if self.name.is_some() => false,
            Body::Object { .. } => false,
            Body::Named { .. } => c == '{',
            Body::Tagged(_) => matches!(c, '>' | '<' | '"' | '\n'),
        };
        if ends_head {
            let head = take(&mut self.written);
            let name = match self.format.body {
                Body::Named { name, suffix } => name_in(&head, name, suffix)?,
                _ => &head,
            };
            self.take_name(name, tools)?;
        }
        self.written.push(c);
        match &mut self.arguments {
            Arguments::Enveloped { .. } => self.step_envelope(c, tools),
            _ if self.name.is_none() => {
                (self.written.len() <= MAX_HEAD_BYTES).then_some(Progress::Unfinished)
            }
            Arguments::Object(object) => {
                if object.depth() == 0 && c != '{' {
                    return c.is_whitespace().then_some(Progress::Unfinished);
                }
                object.push(c);
                progress(object)
            }
            Arguments::Tagged(tagged) => {
                let schema = self.tool.map_or(&Value::Null, |tool| &tools[tool].parameters);
                Some(tagged.push(c, schema))
            }
        }
    }

    /// Reads a character of an envelope. Arguments can be streamed only if the name comes before
    /// them.
    fn step_envelope(&mut self, c: char, tools: &[Tool]) -> Option<Progress> {
        let Arguments::Enveloped { envelope, place, are_open } = &mut self.arguments else {
            return None;
        };
        let depth_before = envelope.depth();
        envelope.push(c);
        let progress = progress(envelope)?;
        let json = envelope.json();
        if envelope.is_complete() && has_stray_arguments(json, tools)? {
            return None;
        }
        if let Some(place) = place {
            if *are_open {
                *are_open = envelope.depth() > 1;
                place.end = json.len() - usize::from(!*are_open);
            }
        } else if envelope.is_complete() {
            let (name, object) = open_envelope(json)?;
            self.take_name(&name, tools)?;
            self.arguments = Arguments::Object(object);
        } else if depth_before == 1
            && envelope.depth() == 2
            && json.len() < MAX_HEAD_BYTES
            && let Some(name) = name_before_arguments(json)
        {
            *place = Some(json.len() - 1..json.len());
            *are_open = true;
            self.written = c.into();
            self.take_name(&name, tools)?;
        }
        Some(progress)
    }
}

fn progress(literal: &LiteralReader) -> Option<Progress> {
    if literal.is_complete() {
        return Some(Progress::Complete { unread: String::new() });
    }
    (!literal.is_invalid()).then_some(Progress::Unfinished)
}

/// Finds the name in a partial envelope that ends with the opening brace of its arguments.
fn name_before_arguments(head: &str) -> Option<String> {
    let envelope: Map<String, Value> = serde_json::from_str(&format!("{head}}}}}")).ok()?;
    let last_key = envelope.keys().next_back()?;
    let name = envelope.get("name")?.as_str()?;
    ARGUMENT_KEYS.contains(&last_key.as_str()).then(|| name.into())
}

/// Whether a whole envelope has arguments where the call would lose them: beside its object of
/// arguments, or under a key of another name.
fn has_stray_arguments(json: &str, tools: &[Tool]) -> Option<bool> {
    let envelope: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let name: String = serde_json::from_str(envelope.get("name")?.get()).ok()?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let parameters = tool.map(|tool| parameter_names(&tool.parameters)).unwrap_or_default();
    let has_object = ARGUMENT_KEYS.iter().any(|&key| envelope.contains_key(key));
    let mut others = envelope
        .keys()
        .map(String::as_str)
        .filter(|key| !ARGUMENT_KEYS.contains(key) && !ENVELOPE_KEYS.contains(key));
    Some(others.any(|key| !has_object || parameters.contains(&key)))
}

/// Reads the name and the arguments of a whole envelope. Some models put the arguments in a string.
fn open_envelope(json: &str) -> Option<(String, LiteralReader)> {
    let envelope: HashMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    let name = serde_json::from_str(envelope.get("name")?.get()).ok()?;
    let arguments = ARGUMENT_KEYS.iter().find_map(|&key| envelope.get(key));
    let text = match arguments.map(|raw| raw.get()) {
        None | Some("null" | "\"\"") => "{}".to_owned(),
        Some(raw) => serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned()),
    };
    let mut object = LiteralReader::default();
    text.chars().for_each(|c| object.push(c));
    (object.is_complete() && object.json().starts_with('{')).then_some((name, object))
}

fn name_in(head: &str, around: Delimiters, suffix: NameSuffix) -> Option<&str> {
    let head = head.trim();
    let name = head.strip_prefix(around.open).unwrap_or(head).strip_suffix(around.close.trim())?;
    let cut = match suffix {
        NameSuffix::Nothing => None,
        NameSuffix::Index => name.rfind(':'),
        NameSuffix::Id => name.find(CALL_ID),
    };
    Some(&name[..cut.unwrap_or(name.len())])
}
