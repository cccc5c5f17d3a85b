//! Tool calls inside reasoning. A model may sketch a call there and reject it, or make a call and
//! forget to close the reasoning. Only what follows tells which, so both readings are kept until
//! then.

/// The output since the first complete tool call in reasoning that is still open.
#[derive(Debug, Clone, Default)]
pub(super) struct TentativeCalls {
    text: String,
    parts: Vec<Part>,
    ends_with_call: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Part {
    /// The arguments are JSON that lacks its closing brace.
    Call {
        name: String,
        arguments: String,
    },
    Prose(String),
}

impl TentativeCalls {
    /// Adds a call. `written` is its text as the model wrote it.
    pub fn push_call(&mut self, name: &str, arguments: &str, written: &str) {
        self.text += written;
        self.parts.push(Part::Call { name: name.into(), arguments: arguments.into() });
        self.ends_with_call = true;
    }

    /// Adds the markers and the white space that follow a call.
    pub fn push_markup(&mut self, markup: &str) {
        self.text += markup;
    }

    pub fn push_prose(&mut self, c: char) {
        self.text.push(c);
        self.ends_with_call &= c.is_whitespace();
        match self.parts.last_mut() {
            Some(Part::Prose(prose)) => prose.push(c),
            _ => self.parts.push(Part::Prose(c.into())),
        }
    }

    pub fn ends_with_call(&self) -> bool {
        self.ends_with_call
    }

    /// Gives the reading for reasoning that is closed later, in which all of it is text.
    pub fn into_text(self) -> String {
        self.text
    }

    /// Gives the reading for reasoning that is never closed, in which the calls count.
    pub fn into_parts(self) -> Vec<Part> {
        self.parts
    }
}
