//! Generated text to an answer, reasoning and tool calls.
//!
//! The parser takes one character at a time, so where tokens divide the text cannot matter.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::call::{CallReader, MAX_HEAD_BYTES, Progress};
use super::fence::Fence;
use super::formats::{Body, ToolFormat, harmony};
use super::{Markup, Tool};
use crate::Tokenizer;

/// A piece of a model's output.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    /// Part of the answer.
    Text(String),
    /// Part of the reasoning.
    Reasoning(String),
    /// A call begins. One that is cut short or malformed gets no arguments.
    CallName(String),
    /// All arguments of the latest call, as a JSON object.
    CallArguments(String),
}

impl Parsed {
    /// Joins neighbouring parts of the answer, and of the reasoning.
    pub fn join(pieces: &mut Vec<Self>) {
        pieces.dedup_by(|next, last| match (last, next) {
            (Self::Text(last), Self::Text(next))
            | (Self::Reasoning(last), Self::Reasoning(next)) => {
                *last += next;
                true
            }
            _ => false,
        });
    }
}

#[derive(Debug, Clone)]
enum State {
    Prose,
    /// Among calls: only markers and white space are expected.
    Between,
    Call {
        reader: CallReader,
        is_announced: bool,
    },
    /// Before a Harmony message.
    Header,
}

#[derive(Clone, Copy)]
enum Marker {
    OpenReasoning,
    CloseReasoning,
    OpenSection,
    CloseSection,
    OpenCall,
    CloseCall,
}

/// Reads one choice's text.
#[derive(Debug, Clone)]
pub struct OutputParser {
    markup: Markup,
    tools: Arc<[Tool]>,
    state: State,
    in_reasoning: bool,
    has_answered: bool,
    has_called: bool,
    /// What may be the beginning of a marker.
    held: String,
    /// White space, which is sent only if more text follows it.
    space: String,
    /// Whether a marker came last, so that white space is dropped.
    follows_marker: bool,
    /// All that was taken for a call, to be given back as text if it is none.
    taken: String,
    fence: Fence,
    out: Vec<Parsed>,
}

impl OutputParser {
    /// With no `tools` nothing is a call. `in_reasoning` says that the prompt opened the reasoning.
    pub fn new(markup: Markup, tools: Arc<[Tool]>, in_reasoning: bool) -> Self {
        let has_headers = markup.tools.is_some_and(ToolFormat::is_harmony);
        Self {
            markup,
            tools,
            state: if has_headers && !in_reasoning { State::Header } else { State::Prose },
            in_reasoning,
            has_answered: false,
            has_called: false,
            held: String::new(),
            space: String::new(),
            follows_marker: in_reasoning,
            taken: String::new(),
            fence: Fence::default(),
            out: Vec::new(),
        }
    }

    /// Whether a token's text must be pushed. A control token's must only if it is part of a marker.
    pub fn reads(&self, tokenizer: &Tokenizer, token: u32) -> bool {
        if !tokenizer.is_control(token) {
            return true;
        }
        let spelling = &*String::from_utf8_lossy(tokenizer.token_bytes(token));
        let tools = self.markup.tools.filter(|it| it.is_harmony() || !self.tools.is_empty());
        let mut markers = tools.map(ToolFormat::markers).unwrap_or_default();
        markers.extend(self.markup.reasoning.iter().flat_map(|it| [it.open, it.close]));
        markers.iter().any(|marker| marker.contains(spelling))
    }

    /// Whether the text so far ends inside the reasoning.
    pub fn in_reasoning(&self) -> bool {
        self.in_reasoning && matches!(self.state, State::Prose)
    }

    /// Whether reasoning has begun, and neither its marker nor a whole call has ended it.
    pub(crate) fn has_open_reasoning(&self) -> bool {
        self.in_reasoning
    }

    /// What may be the beginning of a marker.
    pub(crate) fn held(&self) -> &str {
        &self.held
    }

    /// The call that the text so far ends in, spelled for a grammar to take up: as it was written,
    /// or, once its name is known, with the format's usual opening.
    pub(crate) fn open_call(&self) -> Option<String> {
        let format = self.format().filter(|_| self.taken.len() < 2 * MAX_HEAD_BYTES)?;
        match &self.state {
            State::Call { reader, is_announced: true } => {
                reader.named().map(|(name, arguments)| format.opening(name) + arguments)
            }
            State::Between | State::Call { .. } if !format.is_bare() && !self.taken.is_empty() => {
                Some([&*self.taken, &self.held].concat())
            }
            _ => None,
        }
    }

    /// Takes more text, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<Parsed> {
        if self.markup.reasoning.is_none() && self.format().is_none() {
            return Vec::from_iter((!text.is_empty()).then(|| Parsed::Text(text.into())));
        }
        text.chars().for_each(|c| self.step(c));
        take(&mut self.out)
    }

    /// Ends the text. If a limit cut it short, an unfinished call is dropped; if the model ended
    /// it, such a call is malformed, and comes back as text.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Parsed> {
        let is_bare = self.format().is_some_and(ToolFormat::is_bare);
        let may_be_text = match self.state {
            State::Prose => true,
            State::Between => !was_cut && !self.taken.is_empty(),
            State::Call { is_announced, .. } => !was_cut || (is_bare && !is_announced),
            State::Header => !self.held.contains("<|"),
        };
        let rest = take(&mut self.taken) + &take(&mut self.held);
        if may_be_text {
            self.write(&rest);
        }
        if may_be_text && !self.has_called && !self.in_reasoning && !self.follows_marker {
            let space = take(&mut self.space);
            self.emit(&space);
        }
        take(&mut self.out)
    }

    fn format(&self) -> Option<&'static ToolFormat> {
        self.markup.tools.filter(|_| !self.tools.is_empty())
    }

    fn step(&mut self, c: char) {
        match &mut self.state {
            State::Prose => self.step_prose(c),
            State::Between => self.step_between(c),
            State::Header => self.step_header(c),
            State::Call { reader, is_announced } => {
                self.taken.push(c);
                let (progress, is_announced) = (reader.push(c, &self.tools), *is_announced);
                self.follow_call(progress, is_announced);
            }
        }
    }

    fn step_prose(&mut self, c: char) {
        let is_first = !self.in_reasoning && !self.has_answered && self.held.is_empty();
        if c == '{' && is_first && self.format().is_some_and(ToolFormat::is_bare) {
            self.begin_call(None);
            return self.step(c);
        }
        self.held.push(c);
        while let Some(first) = self.held.chars().next() {
            match find(&self.held, self.prose_markers()) {
                Some(Some(marker)) => self.obey(marker),
                Some(None) => break,
                None => {
                    self.held.remove(0);
                    self.write_char(first);
                }
            }
        }
    }

    fn prose_markers(&self) -> [(&'static str, Marker); 5] {
        let reasoning = self.markup.reasoning.map_or(["", ""], |it| [it.open, it.close]);
        let has_headers = self.markup.tools.is_some_and(ToolFormat::is_harmony);
        // A call inside the reasoning ended it, and the model may still close it.
        let may_close = self.in_reasoning || self.has_called || has_headers || !self.has_answered;
        let format = self.format().filter(|_| !self.fence.is_open() && !has_headers);
        [
            (if self.has_answered { "" } else { reasoning[0] }, Marker::OpenReasoning),
            (if may_close { reasoning[1] } else { "" }, Marker::CloseReasoning),
            (format.map_or("", |it| it.section[0].trim()), Marker::OpenSection),
            (format.map_or("", ToolFormat::other_opening), Marker::OpenSection),
            (format.map_or("", |it| it.call[0].trim()), Marker::OpenCall),
        ]
    }

    fn step_between(&mut self, c: char) {
        let Some(format) = self.format() else { return };
        let holds_objects = matches!(format.body, Body::Object { .. });
        if self.held.is_empty() {
            if c == '{' && holds_objects {
                self.begin_call(None);
                return self.step(c);
            }
            if c.is_whitespace() || (holds_objects && matches!(c, '[' | ']' | ',' | ';')) {
                return self.taken.extend((!self.taken.is_empty()).then_some(c));
            }
        }
        self.held.push(c);
        let markers = [
            (format.section[0].trim(), Marker::OpenSection),
            (format.other_opening(), Marker::OpenSection),
            (format.section[1].trim(), Marker::CloseSection),
            (format.call[0].trim(), Marker::OpenCall),
            (format.call[1].trim(), Marker::CloseCall),
        ];
        match find(&self.held, markers) {
            Some(Some(marker)) => self.obey(marker),
            Some(None) => {}
            None => {
                self.give_back();
                take(&mut self.held).chars().for_each(|c| self.step(c));
            }
        }
    }

    fn step_header(&mut self, c: char) {
        self.held.push(c);
        if self.held.ends_with(harmony::MESSAGE) {
            let header = take(&mut self.held);
            let recipient = header.split_once("to=").and_then(|it| it.1.split([' ', '<']).next());
            match recipient.filter(|_| self.format().is_some()) {
                Some(name) => {
                    let name = name.strip_prefix("functions.").unwrap_or(name);
                    self.begin_call(Some(name.into()));
                    self.follow_call(Progress::Named(name.into()), false);
                }
                None => {
                    (self.state, self.in_reasoning) = (State::Prose, header.contains("analysis"))
                }
            }
        } else if self.held.len() > MAX_HEAD_BYTES {
            self.taken = take(&mut self.held);
            self.give_back();
        }
    }

    /// Acts on the marker that `held` spells.
    fn obey(&mut self, marker: Marker) {
        let spelling = take(&mut self.held);
        match marker {
            Marker::OpenReasoning | Marker::CloseReasoning => {
                self.in_reasoning = matches!(marker, Marker::OpenReasoning);
                (self.follows_marker, self.fence) = (true, Fence::default());
                self.space.clear();
                if !self.in_reasoning && self.markup.tools.is_some_and(ToolFormat::is_harmony) {
                    self.state = State::Header;
                }
            }
            Marker::OpenSection => {
                self.taken += &spelling;
                self.state = State::Between;
            }
            Marker::OpenCall => {
                self.taken += &spelling;
                self.begin_call(None);
            }
            Marker::CloseCall => {}
            Marker::CloseSection => {
                self.taken += if self.taken.is_empty() { "" } else { &spelling };
                self.give_back();
            }
        }
    }

    fn begin_call(&mut self, name: Option<String>) {
        if let Some(format) = self.format() {
            self.state = State::Call { reader: CallReader::new(format, name), is_announced: false };
        }
    }

    /// A tool that was not offered is still a call, so that the agent can tell the model so; but it
    /// is announced only when complete, and unmarked JSON with such a name is an answer.
    fn follow_call(&mut self, progress: Progress, was_announced: bool) {
        let is_offered = |name: &str| self.tools.iter().any(|tool| tool.name == name);
        let is_bare = self.format().is_some_and(ToolFormat::is_bare);
        match progress {
            Progress::Named(name) if is_offered(&name) => {
                self.out.push(Parsed::CallName(name));
                if let State::Call { is_announced, .. } = &mut self.state {
                    *is_announced = true;
                }
            }
            Progress::Unfinished | Progress::Named(_) => {}
            Progress::Done(name, arguments) if !is_bare || is_offered(&name) => {
                self.out.extend((!was_announced).then_some(Parsed::CallName(name)));
                self.out.push(Parsed::CallArguments(Value::Object(arguments).to_string()));
                self.taken.clear();
                (self.has_called, self.in_reasoning) = (true, false);
                self.follows_marker = !self.has_answered;
                self.state = State::Between;
            }
            Progress::Done(..) | Progress::Malformed => self.give_back(),
        }
    }

    fn give_back(&mut self) {
        self.state = State::Prose;
        let taken = take(&mut self.taken);
        self.write(&taken);
    }

    fn write(&mut self, text: &str) {
        text.chars().for_each(|c| self.write_char(c));
    }

    fn write_char(&mut self, c: char) {
        self.fence.push(c);
        if c.is_whitespace() {
            return self.space.push(c);
        }
        let space = take(&mut self.space);
        if !take(&mut self.follows_marker) {
            self.emit(&space);
        }
        self.emit(c.encode_utf8(&mut [0; 4]));
        self.has_answered |= !self.in_reasoning;
    }

    fn emit(&mut self, text: &str) {
        match (self.out.last_mut(), self.in_reasoning) {
            _ if text.is_empty() => {}
            (Some(Parsed::Text(last)), false) | (Some(Parsed::Reasoning(last)), true) => {
                *last += text
            }
            (_, false) => self.out.push(Parsed::Text(text.into())),
            (_, true) => self.out.push(Parsed::Reasoning(text.into())),
        }
    }
}

/// The marker that `text` is; or `Some(None)` if it only begins one.
fn find(text: &str, markers: [(&str, Marker); 5]) -> Option<Option<Marker>> {
    let whole = markers.iter().find(|(spelling, _)| *spelling == text).map(|it| it.1);
    markers.iter().any(|(spelling, _)| spelling.starts_with(text)).then_some(whole)
}
