//! The parser's events. White space around markers is dropped here, and the answer is cut at its
//! first stop string.

use std::mem::take;

use crate::decoder::StopStrings;

/// A piece of a model's output.
///
/// A call is its name, at least one part of its arguments, and its end, with nothing between them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    /// Part of the answer.
    Text(String),
    /// Part of the reasoning.
    Reasoning(String),
    /// A call begins.
    CallName(String),
    /// Part of the JSON text of the call's arguments. The object's closing brace is a part of its
    /// own, and only a complete call gets it.
    CallArguments(String),
    /// The call is over.
    CallEnd(Ending),
}

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The arguments are a JSON object, and the call can be run.
    Complete,
    /// The text was not a valid call after all. What the model wrote follows as text.
    Malformed,
    /// The output reached its token limit inside the call.
    Cut,
}

impl Parsed {
    /// Joins neighbouring parts of the answer, of the reasoning, and of a call's arguments.
    pub fn join(pieces: &mut Vec<Self>) {
        pieces.dedup_by(|next, last| last.absorb(next));
    }

    fn absorb(&mut self, next: &Self) -> bool {
        match (self, next) {
            (Self::Text(last), Self::Text(next))
            | (Self::Reasoning(last), Self::Reasoning(next))
            | (Self::CallArguments(last), Self::CallArguments(next)) => {
                *last += next;
                true
            }
            _ => false,
        }
    }
}

/// What came last, before any white space.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum After {
    #[default]
    Nothing,
    /// White space after a marker is dropped.
    Marker,
    Call,
    Text,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Output {
    events: Vec<Parsed>,
    stops: StopStrings,
    /// White space that is held back, and sent only if more text follows it.
    space: String,
    after: After,
    has_answered: bool,
    has_called: bool,
}

impl Output {
    pub fn set_stops(&mut self, stops: StopStrings) {
        self.stops = stops;
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    pub fn has_called(&self) -> bool {
        self.has_called
    }

    pub fn take_events(&mut self) -> Vec<Parsed> {
        take(&mut self.events)
    }

    /// Discards the events so far, which came from the prompt. Only those of a call that is still
    /// open remain.
    pub fn discard_prompt_events(&mut self) {
        let is_past =
            |event: &Parsed| !matches!(event, Parsed::CallName(_) | Parsed::CallArguments(_));
        let past = self.events.iter().rposition(is_past).map_or(0, |last| last + 1);
        self.events.drain(..past);
        self.space.clear();
        self.has_called = false;
    }

    /// Notes that a marker has opened or closed the reasoning.
    pub fn pass_marker(&mut self) {
        self.flush_stops();
        self.space.clear();
        self.after = After::Marker;
    }

    /// Adds to the answer of a model that has no markers.
    pub fn plain_text(&mut self, text: &str) {
        let text = self.stops.push(text);
        self.send_text(text);
    }

    pub fn reasoning(&mut self, c: char) {
        self.space.push(c);
        if !c.is_whitespace() {
            let text = take(&mut self.space);
            let text = if self.after == After::Marker { c.into() } else { text };
            self.after = After::Text;
            self.send(Parsed::Reasoning(text));
        }
    }

    /// Adds a character to the answer. White space is part of the answer, and so may match a stop
    /// string, only once there is text beside it.
    pub fn answer(&mut self, c: char) {
        if self.after != After::Text && c.is_whitespace() {
            return self.space.push(c);
        }
        let mut text = match std::mem::replace(&mut self.after, After::Text) {
            After::Text => String::new(),
            // The indentation of the first line is the answer's own.
            After::Marker => take(&mut self.space).rsplit_once('\n').unwrap_or_default().1.into(),
            After::Nothing | After::Call => take(&mut self.space),
        };
        text.push(c);
        self.has_answered = true;
        let certain = self.stops.push(&text);
        self.send_answer(&certain);
    }

    pub fn begin_call(&mut self, name: &str) {
        self.flush_stops();
        self.send(Parsed::CallName(name.into()));
    }

    pub fn arguments(&mut self, part: &str) {
        if !part.is_empty() {
            self.send(Parsed::CallArguments(part.into()));
        }
    }

    pub fn end_call(&mut self, ending: Ending) {
        if ending == Ending::Complete {
            self.events.push(Parsed::CallArguments("}".into()));
            self.after = if self.has_answered { After::Call } else { After::Marker };
            self.has_called = true;
        }
        self.events.push(Parsed::CallEnd(ending));
    }

    /// Sends what was held back. The white space at the end is sent if it ends an answer.
    pub fn finish(&mut self, ends_in_answer: bool) {
        self.flush_stops();
        let space = take(&mut self.space);
        if ends_in_answer && !self.has_called && self.after != After::Marker {
            self.plain_text(&space);
            let rest = self.stops.flush();
            self.send_text(rest);
        }
    }

    fn flush_stops(&mut self) {
        let held = self.stops.flush();
        self.send_answer(&held);
    }

    fn send_answer(&mut self, certain: &str) {
        let is_last = self.stop_string().is_some();
        let (text, space) =
            certain.split_at(if is_last { certain.len() } else { certain.trim_end().len() });
        if is_last || !text.is_empty() {
            let text = take(&mut self.space) + text;
            self.send_text(text);
        }
        if !is_last {
            self.space += space;
        }
    }

    fn send_text(&mut self, text: String) {
        if !text.is_empty() {
            self.send(Parsed::Text(text));
        }
    }

    fn send(&mut self, event: Parsed) {
        if !self.events.last_mut().is_some_and(|last| last.absorb(&event)) {
            self.events.push(event);
        }
    }
}
