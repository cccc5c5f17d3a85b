//! Turns arguments that are written between tags into a JSON object, a character at a time.
//!
//! Nothing is escaped between tags, so a value may hold any marker. A marker therefore ends a value
//! only together with what follows it, which also lets a value end whose closing tag was dropped.

use std::mem::take;

use serde_json::Value;

use super::Progress;
use super::formats::{Delimiters, MAX_HEAD_BYTES, Tags, ToolFormat};
use super::quoted::QuotedCall;
use super::typed::{Types, ValueReader};
use crate::json::schema::{argument_branches, parameter_names};

/// Reads all that follows a tool's name.
#[derive(Debug, Clone)]
pub(super) struct TaggedReader {
    format: &'static ToolFormat,
    tags: &'static Tags,
    /// The object so far, without its closing brace.
    json: String,
    keys: Vec<Key>,
    place: Place,
    quoted: QuotedCall,
    /// What may be the beginning of a marker.
    held: String,
}

#[derive(Debug, Clone)]
struct Key {
    name: String,
    /// Whether no closing tag came before the key, so that it may have been part of a value.
    is_guessed: bool,
}

#[derive(Debug, Clone)]
enum Place {
    BeforeArguments,
    /// After a key's opening marker, and before its value.
    Key {
        is_guessed: bool,
    },
    Value(ValueReader),
}

/// What the markers that end a value lead to.
enum Next {
    Key,
    /// The call ends, with the marker that begins at this byte of the held text.
    End {
        at: usize,
    },
}

/// How much of a series of markers a text matches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MatchState {
    None,
    Partial,
    Full,
}

/// How well the held text matches an ending of a value, and what that ending leads to.
struct ValueEnd {
    state: MatchState,
    next: Next,
}

impl TaggedReader {
    pub fn new(format: &'static ToolFormat, tags: &'static Tags) -> Self {
        Self {
            format,
            tags,
            json: "{".into(),
            keys: Vec::new(),
            place: Place::BeforeArguments,
            quoted: QuotedCall::default(),
            held: String::new(),
        }
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    /// Reads a character. `schema` is that of the tool's parameters.
    pub fn push(&mut self, c: char, schema: &Value) -> Progress {
        self.held.push(c);
        let progress = match self.place {
            Place::BeforeArguments => self.read_gap(),
            Place::Key { is_guessed } => self.read_key(is_guessed, schema),
            Place::Value(_) => self.read_value(schema),
        };
        progress.unwrap_or(Progress::Malformed)
    }

    /// Ends a call inside which the model has ended its output. Only now is it known that the
    /// closing markers at the end of an unclosed value, or of a call that the value quotes, were
    /// not part of the value.
    pub fn finish(&mut self) -> Progress {
        let is_ambiguous = self.quoted.is_open() && self.quoted.has_second_key(self.tags);
        if is_ambiguous || self.last_markers() != MatchState::Full {
            return Progress::Malformed;
        }
        let held = take(&mut self.held);
        let after_value = held.strip_prefix(self.tags.value.close.trim());
        match self.end_value(after_value.is_some()) {
            Some(()) => Progress::Complete { unread: after_value.unwrap_or(&held).to_owned() },
            None => Progress::Malformed,
        }
    }

    /// Matches the held text against the markers that an output's last call ends with.
    fn last_markers(&self) -> MatchState {
        let all = [self.tags.value.close, self.format.call.close, self.format.section.close];
        let endings = [&all[..], &all[..2], &all[1..], &all[1..2]];
        endings
            .map(|ending| match_markers(&self.held, ending))
            .into_iter()
            .max()
            .unwrap_or(MatchState::None)
    }

    fn read_gap(&mut self) -> Option<Progress> {
        let marker = self.held.trim_start_matches(['"', '>']).trim_start();
        let key_open = self.tags.key.open;
        let call_close = self.format.call.close.trim();
        if marker == call_close {
            return Some(Progress::Complete { unread: String::new() });
        }
        let may_match = key_open.starts_with(marker) || call_close.starts_with(marker);
        if marker == key_open {
            self.held.clear();
            self.place = Place::Key { is_guessed: false };
        }
        (may_match && self.held.len() < MAX_HEAD_BYTES).then_some(Progress::Unfinished)
    }

    fn read_key(&mut self, is_guessed: bool, schema: &Value) -> Option<Progress> {
        let parts = self.held.split_once(self.tags.key.close.trim());
        let Some((name, attributes)) =
            parts.filter(|(_, rest)| rest.ends_with(self.tags.value.open.trim()))
        else {
            return (self.held.len() < MAX_HEAD_BYTES).then_some(Progress::Unfinished);
        };
        let name = name.trim().to_owned();
        // The key comes a second time, so the first was text, and a value has lost its end.
        if self.keys.iter().any(|key| key.is_guessed && key.name == name) {
            return None;
        }
        let types = match self.tags.typed.then(|| attributes.contains("true")) {
            Some(true) => Types::STRING,
            Some(false) => Types::default(),
            None => Types::of(&argument_branches(schema, &name)),
        };
        self.json.extend((!self.keys.is_empty()).then_some(','));
        self.json += &format!("{}:", Value::from(name.as_str()));
        self.keys.push(Key { name, is_guessed });
        self.held.clear();
        self.quoted = QuotedCall::default();
        self.place = Place::Value(ValueReader::new(types, self.tags.value.open == "\n"));
        Some(Progress::Unfinished)
    }

    fn read_value(&mut self, schema: &Value) -> Option<Progress> {
        while !self.held.is_empty() {
            let value_close = self.tags.value.close.trim();
            let is_closed = self.held.starts_with(value_close);
            let ValueEnd { state, next } = self.match_value_end(schema);
            match (state, next) {
                (MatchState::Full, Next::Key) => {
                    self.end_value(is_closed)?;
                    let (_, key) = self.held.split_once(self.tags.key.open)?;
                    self.held = key.to_owned();
                    self.place = Place::Key { is_guessed: !is_closed };
                    return self.read_key(!is_closed, schema);
                }
                (MatchState::Full, Next::End { at }) => {
                    self.end_value(is_closed)?;
                    return Some(Progress::Complete { unread: self.held.split_off(at) });
                }
                (MatchState::Partial, _) if self.held.len() < MAX_HEAD_BYTES => break,
                _ => {
                    let Place::Value(value) = &mut self.place else { return None };
                    let c = self.held.remove(0);
                    value.push(c, &mut self.json)?;
                    self.quoted.push(c, self.format, self.tags);
                }
            }
        }
        Some(Progress::Unfinished)
    }

    /// Finds the ending of a value that the held text matches best.
    fn match_value_end(&self, schema: &Value) -> ValueEnd {
        let mut nearest = ValueEnd { state: MatchState::None, next: Next::Key };
        if !self.held.starts_with('<') {
            return nearest;
        }
        // Only the end of the output can show that a quoted call's closing markers were the outer
        // one's.
        if self.quoted.is_open() {
            return ValueEnd {
                state: self.last_markers().min(MatchState::Partial),
                next: Next::Key,
            };
        }
        let mut consider = |markers: &[&str], next| {
            let state = match_markers(&self.held, markers);
            if state != MatchState::None && nearest.state != MatchState::Full {
                nearest = ValueEnd { state, next };
            }
        };
        let Delimiters { open: key_open, close: key_close } = self.tags.key;
        let Delimiters { open: call_open, close: call_close } = self.format.call;
        let Delimiters { open: section_open, close: section_close } = self.format.section;
        let value_close = self.tags.value.close.trim();
        let after_close = value_close.len();
        consider(&[value_close, key_open], Next::Key);
        consider(&[value_close, call_close], Next::End { at: after_close });
        consider(&[call_close, call_open], Next::End { at: 0 });
        if !section_close.is_empty() {
            consider(&[value_close, section_close], Next::End { at: after_close });
            consider(&[call_close, section_close, section_open], Next::End { at: 0 });
        }
        if !matches!(&self.place, Place::Value(value) if value.may_end_unclosed()) {
            return nearest;
        }
        match self.held.strip_prefix(key_open).map(|rest| rest.strip_suffix(key_close.trim())) {
            None => consider(&[key_open, key_close], Next::Key),
            Some(None) if !self.held.contains('\n') && !self.is_past_key() => {
                nearest.state = MatchState::Partial;
            }
            Some(Some(name)) if self.awaits(name.trim(), schema) => {
                nearest = ValueEnd { state: MatchState::Full, next: Next::Key };
            }
            Some(_) => {}
        }
        nearest
    }

    fn is_past_key(&self) -> bool {
        self.held[self.tags.key.open.len()..].contains(self.tags.key.close.trim())
    }

    /// Whether the tool may have a parameter of this name, and has not been given it.
    fn awaits(&self, name: &str, schema: &Value) -> bool {
        let names = parameter_names(schema);
        (names.is_empty() || names.contains(&name)) && self.keys.iter().all(|key| key.name != name)
    }

    fn end_value(&mut self, is_closed: bool) -> Option<()> {
        let Place::Value(value) = &mut self.place else { return None };
        value.finish(is_closed, &mut self.json)
    }
}

/// Matches a text against a series of markers. White space may follow each marker.
fn match_markers(mut text: &str, markers: &[&str]) -> MatchState {
    for marker in markers.iter().map(|marker| marker.trim()) {
        match text.strip_prefix(marker) {
            Some(rest) => text = rest.trim_start(),
            None if marker.starts_with(text) => return MatchState::Partial,
            None => return MatchState::None,
        }
    }
    if text.is_empty() { MatchState::Full } else { MatchState::None }
}
