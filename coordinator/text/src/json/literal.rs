//! Turns a value as a model writes it into compact JSON, a character at a time.
//!
//! Apart from JSON, the reader accepts the mistakes that have only one meaning: control characters
//! in strings, Python's quotes, constants and tuples, keys without quotes, and trailing commas. It
//! also accepts Gemma's strings. A number keeps its digits, and a string its characters.

use std::mem::take;

use serde_json::{Number, Value};

/// Gemma writes this on both sides of a string, and escapes nothing inside.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// The deepest nesting. A request may have 64 levels, and a call must fit when it comes back in
/// one.
const MAX_DEPTH: usize = 56;

/// The length of the longest number, and of the longest key without quotes.
const MAX_WORD_BYTES: usize = 4096;

/// Reads one value. What it has written is always the beginning of valid JSON.
#[derive(Debug, Clone, Default)]
pub(crate) struct LiteralReader {
    json: String,
    /// The closing bracket of each open object and list, the outermost first.
    closers: Vec<char>,
    expected: Expected,
    token: Token,
    /// The part of the current token that cannot be written yet.
    held: String,
    /// A comma is written only once something follows it.
    owes_comma: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Expected {
    #[default]
    Value,
    Key,
    Colon,
    Comma,
    /// The value is complete.
    End,
    /// The text is not a value.
    Nothing,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Token {
    #[default]
    None,
    /// A number, a constant, or a key without quotes.
    Word,
    Quoted(char),
    GemmaOpening,
    GemmaString,
}

impl LiteralReader {
    /// Gives the JSON of a text, if the text is exactly one value.
    pub fn read(text: &str) -> Option<String> {
        let mut reader = Self::default();
        text.chars().for_each(|c| reader.push(c));
        reader.finish();
        reader.is_complete().then_some(reader.json)
    }

    /// The JSON so far.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// How many objects and lists are open.
    pub fn depth(&self) -> usize {
        self.closers.len()
    }

    pub fn is_complete(&self) -> bool {
        self.expected == Expected::End
    }

    pub fn is_invalid(&self) -> bool {
        self.expected == Expected::Nothing
    }

    pub fn push(&mut self, c: char) {
        if self.is_invalid() || self.step(c).is_none() {
            self.expected = Expected::Nothing;
        }
    }

    /// Ends the text, which completes a lone number or constant.
    pub fn finish(&mut self) {
        if self.token == Token::Word {
            self.push(' ');
        }
    }

    fn step(&mut self, c: char) -> Option<()> {
        match self.token {
            Token::None => return self.step_between(c),
            Token::Word => return self.step_word(c),
            Token::Quoted(quote) if !self.held.is_empty() || c == '\\' => {
                return self.step_escape(c, quote);
            }
            Token::Quoted(quote) if c == quote => self.end_string(),
            Token::Quoted(_) => push_escaped(&mut self.json, c),
            Token::GemmaOpening => {
                self.held.push(c);
                if GEMMA_QUOTE.strip_prefix(&self.held)?.is_empty() {
                    self.held.clear();
                    self.begin_string(Token::GemmaString);
                }
            }
            Token::GemmaString => {
                self.held.push(c);
                while !GEMMA_QUOTE.starts_with(&self.held) {
                    push_escaped(&mut self.json, self.held.remove(0));
                }
                if self.held == GEMMA_QUOTE {
                    self.held.clear();
                    self.end_string();
                }
            }
        }
        Some(())
    }

    fn step_between(&mut self, c: char) -> Option<()> {
        let in_object = self.closers.last() == Some(&'}');
        let item = if in_object { Expected::Key } else { Expected::Value };
        match (self.expected, c) {
            _ if c.is_whitespace() => {}
            (expected, '}' | ']' | ')') if expected == item || expected == Expected::Comma => {
                self.closers.pop().filter(|&closer| closer == c)?;
                self.json.push(if c == '}' { '}' } else { ']' });
                self.owes_comma = false;
                self.end_value();
            }
            (Expected::Comma, ',') => {
                self.owes_comma = true;
                self.expected = item;
            }
            (Expected::Colon, ':') => {
                self.json.push(':');
                self.expected = Expected::Value;
            }
            (Expected::Value, '{' | '[' | '(') if self.depth() < MAX_DEPTH => {
                self.write_comma();
                self.json.push(if c == '{' { '{' } else { '[' });
                self.closers.push(match c {
                    '{' => '}',
                    '[' => ']',
                    _ => ')',
                });
                self.expected = if c == '{' { Expected::Key } else { Expected::Value };
            }
            (Expected::Key | Expected::Value, '"' | '\'') => self.begin_string(Token::Quoted(c)),
            (Expected::Key | Expected::Value, _) if !is_punctuation(c) || c == '<' => {
                self.token = if c == '<' { Token::GemmaOpening } else { Token::Word };
                self.held.push(c);
            }
            _ => return None,
        }
        Some(())
    }

    fn step_word(&mut self, c: char) -> Option<()> {
        let is_key = self.expected == Expected::Key;
        // Gemma writes a key that has spaces or parentheses without quotes too.
        let ends_word = c.is_whitespace() || c == ')';
        if !is_punctuation(c) && (!ends_word || (is_key && matches!(c, ' ' | ')'))) {
            self.held.push(c);
            let may_be_long = is_key || self.held.starts_with(|c| matches!(c, '-' | '0'..='9'));
            let limit = if may_be_long { MAX_WORD_BYTES } else { "false".len() };
            return (self.held.len() <= limit).then_some(());
        }
        let word = take(&mut self.held);
        if is_key {
            self.begin_string(Token::None);
            word.trim_end().chars().for_each(|c| push_escaped(&mut self.json, c));
            self.end_string();
        } else {
            let scalar = scalar(&word)?;
            self.write_comma();
            self.json += scalar;
            self.token = Token::None;
            self.end_value();
        }
        self.step_between(c)
    }

    /// Reads a character of an escape. An escape that JSON lacks, such as `\d`, is an error: the
    /// model then did not escape its backslashes, and a `\n` in the same string would be ambiguous.
    fn step_escape(&mut self, c: char, quote: char) -> Option<()> {
        self.held.push(c);
        let is_python = quote == '\'';
        let length = match self.held.as_bytes() {
            [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
            [_, b'u', ..] => 6,
            [_, b'x', ..] if is_python => 4,
            _ => 2,
        };
        if self.held.len() >= length {
            let escape = match take(&mut self.held) {
                escape if is_python => escape.replace("\\'", "'").replace("\\x", "\\u00"),
                escape => escape,
            };
            let text: String = serde_json::from_str(&format!("\"{escape}\"")).ok()?;
            text.chars().for_each(|c| push_escaped(&mut self.json, c));
        }
        Some(())
    }

    fn write_comma(&mut self) {
        self.json.extend(take(&mut self.owes_comma).then_some(','));
    }

    fn begin_string(&mut self, token: Token) {
        self.write_comma();
        self.json.push('"');
        self.token = token;
    }

    fn end_string(&mut self) {
        self.json.push('"');
        self.token = Token::None;
        match self.expected {
            Expected::Key => self.expected = Expected::Colon,
            _ => self.end_value(),
        }
    }

    fn end_value(&mut self) {
        self.expected = if self.closers.is_empty() { Expected::End } else { Expected::Comma };
    }
}

fn is_punctuation(c: char) -> bool {
    matches!(c, '{' | '}' | '[' | ']' | ',' | ':' | '"' | '<')
}

/// Templates print constants with Python's `str`, and models imitate them.
fn scalar(word: &str) -> Option<&str> {
    match word {
        "true" | "True" => Some("true"),
        "false" | "False" => Some("false"),
        "null" | "None" => Some("null"),
        _ => (is_integer(word) || word.parse::<Number>().is_ok()).then_some(word),
    }
}

/// Whether a text is a JSON integer, of any length.
pub(crate) fn is_integer(text: &str) -> bool {
    match text.strip_prefix('-').unwrap_or(text).as_bytes() {
        [b'0'] => true,
        [b'1'..=b'9', rest @ ..] => rest.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

/// Adds a character to the inside of a JSON string.
pub(crate) fn push_escaped(json: &mut String, c: char) {
    if matches!(c, '"' | '\\' | ..' ') {
        let quoted = Value::from(c.to_string()).to_string();
        json.push_str(&quoted[1..quoted.len() - 1]);
    } else {
        json.push(c);
    }
}
