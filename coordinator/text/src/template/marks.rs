//! Tells the template's control tokens from text that looks like them.
//!
//! Hiding control tokens in the request would not do, because templates cut, trim and join what
//! they are given, and can so assemble a token from innocent pieces. The proof goes the other way:
//! each control token in the template's source gets a mark before rendering, the mark is escaped
//! out of every string of the request, and only a marked token of the output counts. The rest is
//! tokenized in the same spans as the plain rendering would be.

use serde_json::Value;

use crate::Tokenizer;

// Unicode's noncharacters: no case, not white space, and never in ordinary text.
const MARK: char = '\u{FDD0}';
const ESCAPE: char = '\u{FDD1}';
/// Follows `ESCAPE` to stand for `MARK`.
const ESCAPED_MARK: char = '\u{FDD2}';

/// How `'<|' + role + '|>'` and `<|{{ role }}|>` begin. A request's roles come from a fixed list.
const ROLE_OPENINGS: [&str; 3] = ["<|'", "<|\"", "<|{{"];

/// Text with no mark in it, from which [`unescape`] recovers the original.
pub(super) fn escape(text: &str) -> String {
    text.replace(ESCAPE, &String::from_iter([ESCAPE, ESCAPE]))
        .replace(MARK, &String::from_iter([ESCAPE, ESCAPED_MARK]))
}

/// Escapes every string, keys too.
pub(super) fn escape_json(json: &mut Value) {
    match json {
        Value::String(text) => *text = escape(text),
        Value::Array(items) => items.iter_mut().for_each(escape_json),
        Value::Object(object) => {
            object.values_mut().for_each(escape_json);
            let entries = std::mem::take(object).into_iter();
            *object = entries.map(|(key, value)| (escape(&key), value)).collect();
        }
        _ => {}
    }
}

/// Undoes [`escape`], and drops marks.
pub(super) fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut chars = text.chars().filter(|&c| c != MARK).peekable();
    while let Some(c) = chars.next() {
        let escaped = chars.next_if(|&next| c == ESCAPE && matches!(next, ESCAPE | ESCAPED_MARK));
        plain.push(if escaped == Some(ESCAPED_MARK) { MARK } else { c });
    }
    plain
}

/// Drops the mark of a control token that has been cut off the end of a text.
pub(super) fn without_last_mark(text: &str) -> &str {
    text.strip_suffix(MARK).unwrap_or(text)
}

/// Marks the control tokens in text that the model's makers wrote.
pub(super) fn mark(text: &str, tokenizer: &Tokenizer) -> String {
    let text = escape(text);
    let openings = ROLE_OPENINGS.iter().flat_map(|opening| text.match_indices(opening));
    let mut starts: Vec<_> = openings.map(|(start, _)| start).collect();
    starts.extend(tokenizer.control_starts(&text));
    starts.sort_unstable();
    starts.dedup();

    let mut marked = String::with_capacity(text.len() + starts.len() * MARK.len_utf8());
    let mut copied = 0;
    for start in starts {
        marked.push_str(&text[copied..start]);
        marked.push(MARK);
        copied = start;
    }
    marked + &text[copied..]
}

/// Tokenizes a rendering of marked source and escaped input.
pub(super) fn encode(rendered: &str, tokenizer: &Tokenizer) -> Vec<u32> {
    let mut tokens = Vec::new();
    let mut sections = rendered.split(MARK).map(unescape);
    let mut text = sections.next().unwrap_or_default();
    for section in sections {
        match tokenizer.strip_control(&section) {
            Some((token, rest)) => {
                tokenizer.append(&text, Some(token), &mut tokens);
                text = rest.to_owned();
            }
            None => text.push_str(&section),
        }
    }
    tokenizer.append(&text, None, &mut tokens);
    tokens
}
