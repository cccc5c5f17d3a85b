//! Turns generated text into an answer, reasoning and tool calls.
//!
//! The parser takes one character at a time, so where tokens divide the text cannot matter.
//!
//! - `finish`: settles what is still open at the end of the output.

mod finish;

use std::mem::take;
use std::sync::Arc;

use super::call::CallReader;
use super::fence::Fence;
use super::formats::{Body, MAX_HEAD_BYTES, PYTHON_TAG, ToolFormat, harmony};
use super::output::Output;
use super::tentative::TentativeCalls;
use super::{Ending, Markup, Parsed, Progress, Tool};
use crate::Tokenizer;
use crate::decoder::StopStrings;

#[derive(Debug, Clone)]
enum State {
    Prose,
    /// Between tool calls, where only markers and white space are expected.
    Between,
    /// Inside a call, of whose arguments this many bytes have been sent.
    Call {
        reader: Box<CallReader>,
        sent: usize,
    },
    /// Before a Harmony message.
    Header,
}

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    OpenReasoning,
    CloseReasoning,
    OpenSection,
    CloseSection,
    OpenCall,
    /// The marker adds nothing to what is known, like the closing marker of a complete call.
    Redundant,
}

#[derive(Clone, Copy, PartialEq)]
enum MarkerMatch {
    None,
    /// The text is the beginning of a marker.
    Partial,
    Full(Marker),
}

/// Reads one choice's text.
#[derive(Debug, Clone)]
pub struct OutputParser {
    markup: Markup,
    tools: Arc<[Tool]>,
    state: State,
    in_reasoning: bool,
    /// The characters that are to be read before any new one, the next one last.
    unread: Vec<char>,
    /// What may be the beginning of a marker.
    held: String,
    /// The text that is being read as a call. It is emitted as prose if it turns out not to be one.
    call_text: String,
    /// How many of the first bytes of `call_text` and `held` came from the prompt, and are not
    /// sent.
    prompt_bytes: usize,
    /// The reasoning since its first complete tool call.
    tentative: Option<TentativeCalls>,
    fence: Fence,
    output: Output,
}

impl OutputParser {
    /// Makes a parser. With no `tools`, nothing is read as a call. `in_reasoning` says that the
    /// prompt opened the reasoning.
    pub fn new(markup: Markup, tools: Arc<[Tool]>, in_reasoning: bool) -> Self {
        let has_headers = markup.tools.is_some_and(ToolFormat::is_harmony);
        let mut output = Output::default();
        if in_reasoning {
            output.pass_marker();
        }
        Self {
            markup,
            tools,
            state: if has_headers && !in_reasoning { State::Header } else { State::Prose },
            in_reasoning,
            unread: Vec::new(),
            held: String::new(),
            call_text: String::new(),
            prompt_bytes: 0,
            tentative: None,
            fence: Fence::default(),
            output,
        }
    }

    /// Makes the parser continue this text, with which the prompt ends.
    #[must_use]
    pub fn continuing(mut self, text: &str) -> Self {
        if !text.is_empty() {
            self.state = State::Prose;
            self.read(text);
            self.output.discard_prompt_events();
            self.tentative = None;
            self.prompt_bytes = self.call_text.len() + self.held.len();
        }
        self
    }

    /// Makes the output end before the first of these strings in its answer. They stop neither
    /// reasoning nor a tool call.
    #[must_use]
    pub fn with_stops(mut self, stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.output.set_stops(StopStrings::new(stops));
        self
    }

    /// The stop string that ended the output.
    pub fn stop_string(&self) -> Option<&str> {
        self.output.stop_string()
    }

    /// Whether a token's text must be pushed to the parser. For a control token, that is only so if
    /// it is part of a marker.
    pub fn reads(&self, tokenizer: &Tokenizer, token: u32) -> bool {
        if !tokenizer.is_control(token) {
            return true;
        }
        let spelling = &*String::from_utf8_lossy(tokenizer.token_bytes(token));
        let tools =
            self.markup.tools.filter(|format| format.is_harmony() || !self.tools.is_empty());
        let mut markers = tools.map(ToolFormat::markers).unwrap_or_default();
        if let Some(format) = self.markup.reasoning {
            markers.extend([format.open, format.close]);
        }
        markers.iter().any(|marker| marker.contains(spelling))
    }

    /// Whether the text so far ends inside the reasoning, and not in a call or just after one.
    pub fn in_reasoning(&self) -> bool {
        let follows_call = self.tentative.as_ref().is_some_and(TentativeCalls::ends_with_call);
        self.in_reasoning && matches!(self.state, State::Prose) && !follows_call
    }

    /// Whether reasoning has begun, and has had neither its closing marker nor a whole call.
    pub(crate) fn has_open_reasoning(&self) -> bool {
        self.in_reasoning && self.tentative.is_none()
    }

    /// Whether the reasoning has had a complete call that the model may yet reject, and no other
    /// call is open.
    pub(crate) fn is_past_tentative_call(&self) -> bool {
        self.tentative.is_some() && self.call_text.is_empty()
    }

    /// What may be the beginning of a marker.
    pub(crate) fn held(&self) -> &str {
        &self.held
    }

    /// Gives the open call's text, for a grammar to take up: as it was written, or, once its name
    /// is known, with the format's usual opening.
    pub(crate) fn open_call(&self) -> Option<String> {
        if self.call_text.len() >= 2 * MAX_HEAD_BYTES {
            return None;
        }
        let format = self.format()?;
        match &self.state {
            State::Call { reader, .. } if reader.is_offered() => {
                Some(format.opening(reader.name()?) + reader.written_arguments())
            }
            State::Between | State::Call { .. }
                if !format.is_bare() && !self.call_text.is_empty() =>
            {
                Some([&*self.call_text, &self.held].concat())
            }
            _ => None,
        }
    }

    /// Takes more text, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<Parsed> {
        self.read(text);
        self.output.take_events()
    }

    fn format(&self) -> Option<&'static ToolFormat> {
        if self.tools.is_empty() { None } else { self.markup.tools }
    }

    fn read(&mut self, text: &str) {
        if self.markup.reasoning.is_none() && self.format().is_none() {
            return self.output.plain_text(text);
        }
        self.put_back(text);
        self.read_unread();
    }

    fn put_back(&mut self, text: &str) {
        self.unread.extend(text.chars().rev());
    }

    fn read_unread(&mut self) {
        while let Some(c) = self.unread.pop() {
            match &mut self.state {
                _ if self.output.stop_string().is_some() => {}
                State::Prose => self.step_prose(c),
                State::Between => self.step_between(c),
                State::Header => self.step_header(c),
                State::Call { reader, .. } => {
                    self.call_text.push(c);
                    let progress = reader.push(c, &self.tools);
                    self.follow_call(progress);
                }
            }
        }
    }

    fn step_prose(&mut self, c: char) {
        let is_first = !self.in_reasoning && !self.output.has_answered() && self.held.is_empty();
        if c == '{' && is_first && self.format().is_some_and(ToolFormat::is_bare) {
            self.begin_call();
            return self.unread.push(c);
        }
        self.held.push(c);
        while let Some(first) = self.held.chars().next() {
            match match_marker(&self.held, self.prose_markers()) {
                MarkerMatch::Full(marker @ (Marker::OpenReasoning | Marker::CloseReasoning)) => {
                    self.apply_marker(marker);
                }
                MarkerMatch::Full(marker) if !self.fence.is_open() => self.apply_marker(marker),
                MarkerMatch::Partial => break,
                _ => {
                    self.held.remove(0);
                    self.write_char(first);
                }
            }
        }
    }

    fn prose_markers(&self) -> [(&'static str, Marker); 6] {
        let [open, close] =
            self.markup.reasoning.map_or(["", ""], |format| [format.open, format.close]);
        let has_headers = self.markup.tools.is_some_and(ToolFormat::is_harmony);
        let has_answered = self.output.has_answered();
        let may_open = !has_answered && self.tentative.is_none();
        let may_close =
            !has_answered || has_headers || self.in_reasoning || self.output.has_called();
        let format = if has_headers { None } else { self.format() };
        let may_be_bare = !has_answered && format.is_some_and(ToolFormat::is_bare);
        [
            (if may_open { open } else { "" }, Marker::OpenReasoning),
            (if may_close { close } else { "" }, Marker::CloseReasoning),
            (format.map_or("", |format| format.section.open.trim()), Marker::OpenSection),
            (format.map_or("", ToolFormat::other_opening), Marker::OpenSection),
            (format.map_or("", |format| format.call.open.trim()), Marker::OpenCall),
            (if may_be_bare { PYTHON_TAG } else { "" }, Marker::Redundant),
        ]
    }

    fn step_between(&mut self, c: char) {
        let Some(format) = self.format() else { return };
        let holds_objects = matches!(format.body, Body::Object { .. });
        if self.held.is_empty() {
            if c == '{' && holds_objects {
                self.begin_call();
                return self.unread.push(c);
            }
            let is_separator = match c {
                // A list opens only after a marker. Elsewhere a bracket may begin Mistral's marker.
                '[' => !self.call_text.is_empty(),
                // Models write one brace too many.
                '}' => self.call_text.is_empty(),
                _ => matches!(c, ']' | ',' | ';'),
            };
            if c.is_whitespace() || (holds_objects && is_separator) {
                return self.pass_markup(c.encode_utf8(&mut [0; 4]));
            }
        }
        self.held.push(c);
        let markers = [
            (format.section.open.trim(), Marker::OpenSection),
            (format.other_opening(), Marker::OpenSection),
            (format.section.close.trim(), Marker::CloseSection),
            (format.call.open.trim(), Marker::OpenCall),
            (format.call.close.trim(), Marker::Redundant),
        ];
        match match_marker(&self.held, markers) {
            MarkerMatch::Full(marker) => self.apply_marker(marker),
            MarkerMatch::Partial => {}
            MarkerMatch::None => {
                let held = take(&mut self.held);
                self.put_back(&held);
                self.abandon_call();
            }
        }
    }

    /// Keeps the markup around a call for as long as it may yet turn out to be text.
    fn pass_markup(&mut self, markup: &str) {
        match &mut self.tentative {
            _ if !self.call_text.is_empty() => self.call_text += markup,
            Some(tentative) => tentative.push_markup(markup),
            None => {}
        }
    }

    fn step_header(&mut self, c: char) {
        self.held.push(c);
        if self.held.ends_with(harmony::MESSAGE) {
            let header = take(&mut self.held);
            let recipient =
                header.split_once("to=").and_then(|(_, rest)| rest.split([' ', '<']).next());
            let name = recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name));
            let call = self.format().zip(name).and_then(|(format, name)| {
                let mut reader = Box::new(CallReader::new(format));
                reader.take_name(name, &self.tools).map(|()| State::Call { reader, sent: 0 })
            });
            self.in_reasoning = call.is_none() && header.contains("analysis");
            self.state = call.unwrap_or(State::Prose);
        } else if self.held.len() > MAX_HEAD_BYTES {
            self.call_text = take(&mut self.held);
            self.abandon_call();
        }
    }

    /// Acts on the marker that `held` spells.
    fn apply_marker(&mut self, marker: Marker) {
        let spelling = take(&mut self.held);
        match marker {
            Marker::OpenReasoning | Marker::CloseReasoning => {
                self.prompt_bytes = 0;
                if let Some(tentative) = self.tentative.take() {
                    self.write(&tentative.into_text());
                }
                self.in_reasoning = matches!(marker, Marker::OpenReasoning);
                self.fence = Fence::default();
                self.output.pass_marker();
                if !self.in_reasoning && self.markup.tools.is_some_and(ToolFormat::is_harmony) {
                    self.state = State::Header;
                }
            }
            Marker::OpenSection => {
                self.call_text += &spelling;
                self.state = State::Between;
            }
            Marker::OpenCall => {
                self.call_text += &spelling;
                self.begin_call();
            }
            Marker::Redundant => self.pass_markup(&spelling),
            Marker::CloseSection => {
                self.pass_markup(&spelling);
                self.abandon_call();
            }
        }
    }

    fn begin_call(&mut self) {
        if let Some(format) = self.format() {
            self.state = State::Call { reader: Box::new(CallReader::new(format)), sent: 0 };
        }
    }

    /// Emits what the reader has made of the open call. A call of a tool that was not offered is
    /// still a call, so that the agent can tell the model so. But it is sent only when complete,
    /// and unmarked JSON with such a name is an answer.
    fn follow_call(&mut self, progress: Progress) {
        let is_bare = self.format().is_some_and(ToolFormat::is_bare);
        let State::Call { reader, sent } = &mut self.state else { return };
        let unread = match progress {
            Progress::Unfinished => None,
            Progress::Complete { unread } if !is_bare || reader.is_offered() => Some(unread),
            Progress::Complete { .. } | Progress::Malformed => return self.abandon_call(),
        };
        let name = reader.name().unwrap_or_default();
        let arguments = reader.arguments();
        let may_send = !self.in_reasoning && (reader.is_offered() || unread.is_some());
        if may_send && !arguments.is_empty() {
            if *sent == 0 {
                self.output.begin_call(name);
            }
            self.output.arguments(&arguments[*sent..]);
            *sent = arguments.len();
        }
        let Some(unread) = unread else { return };
        let written = take(&mut self.call_text);
        if self.in_reasoning {
            let written = written.get(self.prompt_bytes..written.len() - unread.len());
            self.tentative.get_or_insert_default().push_call(
                name,
                arguments,
                written.unwrap_or_default(),
            );
        } else {
            self.output.end_call(Ending::Complete);
        }
        self.prompt_bytes = 0;
        self.state = State::Between;
        self.put_back(&unread);
    }

    /// Emits as prose what was being read as a call. That text is read again from where it closes
    /// the reasoning, or from where it ends in the beginning of a marker.
    fn abandon_call(&mut self) {
        if let State::Call { sent: 1.., .. } = std::mem::replace(&mut self.state, State::Prose) {
            self.output.end_call(Ending::Malformed);
        }
        let call_text = take(&mut self.call_text);
        let reasoning = if self.in_reasoning { self.markup.reasoning } else { None };
        let close = reasoning.and_then(|format| call_text.find(format.close));
        let markers = self.prose_markers();
        let mut starts = call_text.char_indices().skip(1).map(|(start, _)| start);
        let marker = close.or_else(|| {
            starts.find(|&start| match_marker(&call_text[start..], markers) != MarkerMatch::None)
        });
        let (text, rest) = call_text.split_at(marker.unwrap_or(call_text.len()));
        self.write(text);
        self.put_back(rest);
    }

    fn write(&mut self, text: &str) {
        text.chars().for_each(|c| self.write_char(c));
    }

    fn write_char(&mut self, c: char) {
        self.fence.push(c);
        match &mut self.tentative {
            _ if self.output.stop_string().is_some() => {}
            _ if self.prompt_bytes > 0 => {
                self.prompt_bytes = self.prompt_bytes.saturating_sub(c.len_utf8());
            }
            Some(tentative) => tentative.push_prose(c),
            None if self.in_reasoning => self.output.reasoning(c),
            None => self.output.answer(c),
        }
    }
}

/// Compares `text` with each marker's spelling.
fn match_marker<const N: usize>(text: &str, markers: [(&str, Marker); N]) -> MarkerMatch {
    if let Some(&(_, marker)) = markers.iter().find(|(spelling, _)| *spelling == text) {
        MarkerMatch::Full(marker)
    } else if markers.iter().any(|(spelling, _)| spelling.starts_with(text)) {
        MarkerMatch::Partial
    } else {
        MarkerMatch::None
    }
}
