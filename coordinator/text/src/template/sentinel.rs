//! Tells the template's control tokens from text that looks like them.
//!
//! Hiding control tokens in the request would not be enough, because templates cut, trim and join
//! what they are given, and so can assemble a token from innocent pieces. Instead, each control
//! token in the template's source is tagged with a sentinel before rendering, the sentinel is
//! escaped in every string of the request, and only a tagged token of the output counts. The rest
//! is tokenized in the same spans as the plain rendering would be.

use serde_json::Value;

use crate::Tokenizer;

// These are Unicode noncharacters: they have no case, are not white space, and never occur in
// ordinary text.
const SENTINEL: char = '\u{FDD0}';
const ESCAPE: char = '\u{FDD1}';
/// Follows `ESCAPE` to stand for `SENTINEL`.
const ESCAPED_SENTINEL: char = '\u{FDD2}';

/// How `'<|' + role + '|>'` and `<|{{ role }}|>` begin. A request's roles come from a fixed list.
const ROLE_OPENINGS: [&str; 3] = ["<|'", "<|\"", "<|{{"];

/// Gives text with no sentinel in it, from which [`unescape`] recovers the original.
pub(super) fn escape(text: &str) -> String {
    text.replace(ESCAPE, &String::from_iter([ESCAPE, ESCAPE]))
        .replace(SENTINEL, &String::from_iter([ESCAPE, ESCAPED_SENTINEL]))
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

/// Undoes [`escape`], and drops sentinels.
pub(super) fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut chars = text.chars().filter(|&c| c != SENTINEL).peekable();
    while let Some(c) = chars.next() {
        let escaped =
            chars.next_if(|&next| c == ESCAPE && matches!(next, ESCAPE | ESCAPED_SENTINEL));
        plain.push(if escaped == Some(ESCAPED_SENTINEL) { SENTINEL } else { c });
    }
    plain
}

/// Drops the sentinel of a control token that has been cut off the end of a text.
pub(super) fn strip_last_sentinel(text: &str) -> &str {
    text.strip_suffix(SENTINEL).unwrap_or(text)
}

/// Puts a sentinel before each control token, in text that the model's makers wrote.
pub(super) fn tag(text: &str, tokenizer: &Tokenizer) -> String {
    let text = escape(text);
    let openings = ROLE_OPENINGS.iter().flat_map(|opening| text.match_indices(opening));
    let mut starts: Vec<_> = openings.map(|(start, _)| start).collect();
    starts.extend(tokenizer.control_starts(&text));
    starts.sort_unstable();
    starts.dedup();

    let mut tagged = String::with_capacity(text.len() + starts.len() * SENTINEL.len_utf8());
    let mut copied = 0;
    for start in starts {
        tagged.push_str(&text[copied..start]);
        tagged.push(SENTINEL);
        copied = start;
    }
    tagged + &text[copied..]
}

/// Tokenizes a rendering of tagged source and escaped input.
pub(super) fn encode(rendered: &str, tokenizer: &Tokenizer) -> Vec<u32> {
    let mut tokens = Vec::new();
    let mut sections = rendered.split(SENTINEL).map(unescape);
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
