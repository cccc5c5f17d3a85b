//! Generated text to an answer, reasoning and tool calls.
//!
//! The parser takes one character at a time, so where tokens divide the text cannot matter.
//!
//! - `finish`: the end of the output.

mod finish;

use std::mem::take;
use std::sync::Arc;

use super::call::CallReader;
use super::draft::Draft;
use super::fence::Fence;
use super::formats::{Body, MAX_HEAD_BYTES, PYTHON_TAG, ToolFormat, harmony};
use super::output::Output;
use super::{Ending, Markup, Parsed, Progress, Tool};
use crate::Tokenizer;
use crate::decoder::StopStrings;

#[derive(Debug, Clone)]
enum State {
    Prose,
    /// Among calls: only markers and white space are expected.
    Between,
    /// Inside a call, of whose arguments this many bytes have been sent.
    Call {
        reader: Box<CallReader>,
        sent: usize,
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
    /// It says nothing that is not known already, as the end of a call does.
    Redundant,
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
    /// All that was taken for a call, to be given back as text if it is none.
    taken: String,
    /// How many of the first bytes of `taken` and `held` came from the prompt, and are not sent.
    prompt_bytes: usize,
    /// The reasoning since its first whole call.
    draft: Option<Draft>,
    fence: Fence,
    output: Output,
}

impl OutputParser {
    /// With no `tools` nothing is a call. `in_reasoning` says that the prompt opened the reasoning.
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
            taken: String::new(),
            prompt_bytes: 0,
            draft: None,
            fence: Fence::default(),
            output,
        }
    }

    /// The output goes on from this text, with which the prompt ends.
    #[must_use]
    pub fn continuing(mut self, text: &str) -> Self {
        if !text.is_empty() {
            self.state = State::Prose;
            self.read(text);
            self.output.forget();
            self.draft = None;
            self.prompt_bytes = self.taken.len() + self.held.len();
        }
        self
    }

    /// The output ends before the first of these strings in its answer. They stop neither
    /// reasoning nor a call.
    #[must_use]
    pub fn with_stops(mut self, stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.output.set_stops(StopStrings::new(stops));
        self
    }

    /// The stop string that ended the output.
    pub fn stop_string(&self) -> Option<&str> {
        self.output.stop_string()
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

    /// Whether the text so far ends inside the reasoning, and not in a call or just after one.
    pub fn in_reasoning(&self) -> bool {
        let follows_call = self.draft.as_ref().is_some_and(Draft::ends_with_call);
        self.in_reasoning && matches!(self.state, State::Prose) && !follows_call
    }

    /// Whether reasoning has begun, and has had neither its closing marker nor a whole call.
    pub(crate) fn has_open_reasoning(&self) -> bool {
        self.in_reasoning && self.draft.is_none()
    }

    /// Whether the reasoning has had a whole call that it may yet reject, and no other is open.
    pub(crate) fn is_past_draft(&self) -> bool {
        self.draft.is_some() && self.taken.is_empty()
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
            State::Call { reader, .. } if reader.is_offered() => {
                Some(format.opening(reader.name()?) + reader.written_arguments())
            }
            State::Between | State::Call { .. } if !format.is_bare() && !self.taken.is_empty() => {
                Some([&*self.taken, &self.held].concat())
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
        self.markup.tools.filter(|_| !self.tools.is_empty())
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
                    self.taken.push(c);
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
            match find(&self.held, self.prose_markers()) {
                Some(Some(marker @ (Marker::OpenReasoning | Marker::CloseReasoning))) => {
                    self.obey(marker);
                }
                Some(Some(marker)) if !self.fence.is_open() => self.obey(marker),
                Some(None) => break,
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
        let may_open = !has_answered && self.draft.is_none();
        let may_close =
            !has_answered || has_headers || self.in_reasoning || self.output.has_called();
        let format = self.format().filter(|_| !has_headers);
        let may_be_bare = !has_answered && format.is_some_and(ToolFormat::is_bare);
        [
            (if may_open { open } else { "" }, Marker::OpenReasoning),
            (if may_close { close } else { "" }, Marker::CloseReasoning),
            (format.map_or("", |format| format.section[0].trim()), Marker::OpenSection),
            (format.map_or("", ToolFormat::other_opening), Marker::OpenSection),
            (format.map_or("", |format| format.call[0].trim()), Marker::OpenCall),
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
                '[' => !self.taken.is_empty(),
                // Models write one brace too many.
                '}' => self.taken.is_empty(),
                _ => matches!(c, ']' | ',' | ';'),
            };
            if c.is_whitespace() || (holds_objects && is_separator) {
                return self.pass_markup(c.encode_utf8(&mut [0; 4]));
            }
        }
        self.held.push(c);
        let markers = [
            (format.section[0].trim(), Marker::OpenSection),
            (format.other_opening(), Marker::OpenSection),
            (format.section[1].trim(), Marker::CloseSection),
            (format.call[0].trim(), Marker::OpenCall),
            (format.call[1].trim(), Marker::Redundant),
        ];
        match find(&self.held, markers) {
            Some(Some(marker)) => self.obey(marker),
            Some(None) => {}
            None => {
                let held = take(&mut self.held);
                self.put_back(&held);
                self.give_back();
            }
        }
    }

    /// Keeps the markup around a call for as long as it may yet turn out to be text.
    fn pass_markup(&mut self, markup: &str) {
        match &mut self.draft {
            _ if !self.taken.is_empty() => self.taken += markup,
            Some(draft) => draft.push_markup(markup),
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
            self.taken = take(&mut self.held);
            self.give_back();
        }
    }

    /// Acts on the marker that `held` spells.
    fn obey(&mut self, marker: Marker) {
        let spelling = take(&mut self.held);
        match marker {
            Marker::OpenReasoning | Marker::CloseReasoning => {
                self.prompt_bytes = 0;
                if let Some(draft) = self.draft.take() {
                    self.write(&draft.into_text());
                }
                self.in_reasoning = matches!(marker, Marker::OpenReasoning);
                self.fence = Fence::default();
                self.output.pass_marker();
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
                self.begin_call();
            }
            Marker::Redundant => self.pass_markup(&spelling),
            Marker::CloseSection => {
                self.pass_markup(&spelling);
                self.give_back();
            }
        }
    }

    fn begin_call(&mut self) {
        if let Some(format) = self.format() {
            self.state = State::Call { reader: Box::new(CallReader::new(format)), sent: 0 };
        }
    }

    /// A tool that was not offered is still a call, so that the agent can tell the model so; but it
    /// is sent only when complete, and unmarked JSON with such a name is an answer.
    fn follow_call(&mut self, progress: Progress) {
        let is_bare = self.format().is_some_and(ToolFormat::is_bare);
        let State::Call { reader, sent } = &mut self.state else { return };
        let unread = match progress {
            Progress::Unfinished => None,
            Progress::Complete { unread } if !is_bare || reader.is_offered() => Some(unread),
            Progress::Complete { .. } | Progress::Malformed => return self.give_back(),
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
        let written = take(&mut self.taken);
        if self.in_reasoning {
            let written = written.get(self.prompt_bytes..written.len() - unread.len());
            self.draft.get_or_insert_default().push_call(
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

    /// What was taken for a call is text. It is read again from where it closes the reasoning, or
    /// from where it ends in the beginning of a marker.
    fn give_back(&mut self) {
        if let State::Call { sent: 1.., .. } = std::mem::replace(&mut self.state, State::Prose) {
            self.output.end_call(Ending::Malformed);
        }
        let taken = take(&mut self.taken);
        let reasoning = self.markup.reasoning.filter(|_| self.in_reasoning);
        let close = reasoning.and_then(|format| taken.find(format.close));
        let markers = self.prose_markers();
        let mut starts = taken.char_indices().skip(1).map(|(start, _)| start);
        let marker =
            close.or_else(|| starts.find(|&start| find(&taken[start..], markers).is_some()));
        let (text, rest) = taken.split_at(marker.unwrap_or(taken.len()));
        self.write(text);
        self.put_back(rest);
    }

    fn write(&mut self, text: &str) {
        text.chars().for_each(|c| self.write_char(c));
    }

    fn write_char(&mut self, c: char) {
        self.fence.push(c);
        match &mut self.draft {
            _ if self.output.stop_string().is_some() => {}
            _ if self.prompt_bytes > 0 => {
                self.prompt_bytes = self.prompt_bytes.saturating_sub(c.len_utf8());
            }
            Some(draft) => draft.push_prose(c),
            None if self.in_reasoning => self.output.reasoning(c),
            None => self.output.answer(c),
        }
    }
}

/// The marker that `text` is; or `Some(None)` if it only begins one.
fn find<const N: usize>(text: &str, markers: [(&str, Marker); N]) -> Option<Option<Marker>> {
    let whole = markers.iter().find(|(spelling, _)| *spelling == text).map(|it| it.1);
    markers.iter().any(|(spelling, _)| spelling.starts_with(text)).then_some(whole)
}
