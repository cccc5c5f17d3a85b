//! Gives a value between tags the type that the tool's schema asks for, as early as its text
//! allows.

use crate::json::literal::{LiteralReader, is_integer, push_escaped};
use crate::json::schema::Branch;

/// A list or an object that breaks within this length is passed on as a string, for the tool to
/// complain of. A longer one has been sent in part by then.
const MAX_HELD_JSON_BYTES: usize = 64;

/// The types that a schema allows. Where it allows no string, any value is passed on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Types {
    string: bool,
    integer: bool,
    number: bool,
    boolean: bool,
    null: bool,
    array: bool,
    object: bool,
}

impl Types {
    pub const STRING: Self = Self {
        string: true,
        integer: false,
        number: false,
        boolean: false,
        null: false,
        array: false,
        object: false,
    };

    pub fn of(branches: &[Branch]) -> Self {
        let allows = |name| branches.iter().any(|branch| branch.ty.is_none_or(|ty| ty == name));
        Self {
            string: allows("string"),
            integer: allows("integer"),
            number: allows("number"),
            boolean: allows("boolean"),
            null: allows("null"),
            array: allows("array"),
            object: allows("object"),
        }
    }

    /// Whether a text that reads as this JSON, or as a beginning of it, may be taken for it.
    fn prefer(self, json: &str) -> bool {
        match json.chars().next() {
            None => self != Self::STRING,
            Some('"') => false,
            _ if !self.string => true,
            Some('{') => self.object,
            Some('[') => self.array,
            Some('t' | 'f') => self.boolean,
            Some('n') => self.null,
            Some(_) => self.number || (self.integer && is_integer(json)),
        }
    }
}

/// Reads one value. Its text stays a string unless it reads as a value of another type that is
/// allowed.
#[derive(Debug, Clone)]
pub(super) struct ValueReader {
    types: Types,
    reading: Reading,
    literal: LiteralReader,
    /// Whether the format puts a line break on each side of a value.
    is_padded: bool,
    /// Whether the value began on a line of its own. It is unknown before the first character.
    is_block: Option<bool>,
    /// A line break waits for what follows it, since the last one belongs to the markers.
    holds_line_break: bool,
    is_at_line_start: bool,
}

#[derive(Debug, Clone)]
enum Reading {
    /// Nothing of this text has been written.
    Undecided(String),
    String,
    /// This many bytes of the literal have been written.
    Json(usize),
}

impl ValueReader {
    pub fn new(types: Types, is_padded: bool) -> Self {
        Self {
            types,
            reading: Reading::Undecided(String::new()),
            literal: LiteralReader::default(),
            is_padded,
            is_block: None,
            holds_line_break: false,
            is_at_line_start: true,
        }
    }

    /// Whether the next key may begin here, with no closing tag. After a value on lines of its own,
    /// the next key must begin a line too.
    pub fn may_end_unclosed(&self) -> bool {
        self.is_at_line_start || self.is_block != Some(true)
    }

    pub fn push(&mut self, c: char, json: &mut String) -> Option<()> {
        self.is_at_line_start = c == '\n';
        if self.is_block.is_none() && *self.is_block.insert(self.is_padded && c == '\n') {
            return Some(());
        }
        if std::mem::replace(&mut self.holds_line_break, c == '\n') {
            self.write('\n', json)?;
        }
        if c == '\n' { Some(()) } else { self.write(c, json) }
    }

    fn write(&mut self, c: char, json: &mut String) -> Option<()> {
        match &mut self.reading {
            Reading::String => push_escaped(json, c),
            Reading::Json(written) => {
                self.literal.push(c);
                json.push_str(&self.literal.json()[*written..]);
                *written = self.literal.json().len();
                return (!self.literal.is_invalid()).then_some(());
            }
            Reading::Undecided(text) => {
                text.push(c);
                self.literal.push(c);
                let read = self.literal.json();
                // Parentheses are a tuple only where the value must be a list.
                let must_be_list = self.types.array && !self.types.string;
                let is_prose = read == "[" && c == '(' && !must_be_list;
                if is_prose || self.literal.is_invalid() || !self.types.prefer(read) {
                    self.begin_string(json);
                } else if !self.types.string && read.len() > MAX_HELD_JSON_BYTES {
                    json.push_str(read);
                    self.reading = Reading::Json(read.len());
                }
            }
        }
        Some(())
    }

    fn begin_string(&mut self, json: &mut String) {
        if let Reading::Undecided(text) = std::mem::replace(&mut self.reading, Reading::String) {
            json.push('"');
            text.chars().for_each(|c| push_escaped(json, c));
        }
    }

    pub fn finish(&mut self, is_closed: bool, json: &mut String) -> Option<()> {
        if self.holds_line_break && is_closed && !self.is_padded {
            self.write('\n', json)?;
        }
        self.literal.finish();
        let read = self.literal.json();
        match self.reading {
            Reading::Json(_) => return self.literal.is_complete().then_some(()),
            Reading::Undecided(_) if self.literal.is_complete() && self.types.prefer(read) => {
                json.push_str(read);
            }
            _ => {
                self.begin_string(json);
                json.push('"');
            }
        }
        Some(())
    }
}
