//! Translates a schema's `pattern` into plain regular expressions, which a lexer can follow.
//!
//! A pattern is searched for, and may have anchors and look-around. A lexer matches whole strings,
//! and knows neither. What has no translation is left out, which can only allow more.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Hir, HirKind, Look};

const ANY: &str = "(?s:.*)";

/// What stands in the place of a look-around, so that a quantifier after it keeps its subject.
const NOTHING: &str = "(?:)";

pub(super) struct Translation {
    /// The whole string matches each of these.
    pub expressions: Vec<String>,
    /// Whether every string that does so also matches the pattern.
    pub is_exact: bool,
}

/// What lies on one side of a part of a pattern.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    /// The pattern ends there, so any text may follow unless an anchor forbids it.
    Edge,
    Inner,
}

struct LookAround<'p> {
    /// One of `(?=`, `(?!`, `(?<=` and `(?<!`.
    opening: &'static str,
    body: &'p str,
    /// Whether only `^` and other look-arounds come before it.
    is_leading: bool,
}

pub(super) fn translate(pattern: &str) -> Translation {
    let mut translation = Translation { expressions: Vec::new(), is_exact: true };
    // Python spells the end of the text `\Z`.
    let python = pattern.strip_suffix(r"\Z").filter(|rest| !rest.ends_with('\\'));
    let pattern = python.map_or_else(|| pattern.to_owned(), |rest| format!("{rest}$"));
    let (rest, look_arounds) = split_look_arounds(&pattern);
    translation.require(&rest);
    for LookAround { opening, body, is_leading } in look_arounds {
        let body = body.strip_prefix('^').unwrap_or(body);
        if is_leading && opening == "(?=" {
            translation.require(&format!("^(?:{body})"));
        } else if is_leading
            && opening == "(?!"
            && let Some(other) = outside_class(body)
        {
            translation.expressions.push(format!("{ANY}{other}{ANY}"));
        } else {
            translation.is_exact = false;
        }
    }
    translation
}

impl Translation {
    fn require(&mut self, pattern: &str) {
        match parse(pattern) {
            Some(hir) => {
                let expression = self.whole(&hir, Side::Edge, Side::Edge);
                self.expressions.push(expression);
            }
            None => self.is_exact = false,
        }
    }

    fn whole(&mut self, hir: &Hir, start: Side, end: Side) -> String {
        let free = |side| if side == Side::Edge { ANY } else { "" };
        let inner = match hir.kind() {
            _ if hir.properties().look_set().is_empty() => format!("(?:{hir})"),
            HirKind::Look(Look::Start) if start == Side::Edge => return free(end).into(),
            HirKind::Look(Look::End) if end == Side::Edge => return free(start).into(),
            HirKind::Capture(capture) => return self.whole(&capture.sub, start, end),
            HirKind::Alternation(alternatives) => {
                let alternatives: Vec<_> = alternatives
                    .iter()
                    .map(|alternative| self.whole(alternative, start, end))
                    .collect();
                return format!("(?:{})", alternatives.join("|"));
            }
            HirKind::Concat(parts) => {
                let write = |(index, part)| {
                    let start = if index == 0 { start } else { Side::Inner };
                    let end = if index + 1 == parts.len() { end } else { Side::Inner };
                    self.whole(part, start, end)
                };
                return parts.iter().enumerate().map(write).collect();
            }
            HirKind::Repetition(repetition) => {
                let part = self.whole(&repetition.sub, Side::Inner, Side::Inner);
                let max = repetition.max.map(|max| max.to_string()).unwrap_or_default();
                format!("(?:{part}){{{},{max}}}", repetition.min)
            }
            _ => {
                self.is_exact = false;
                String::new()
            }
        };
        format!("{}{inner}{}", free(start), free(end))
    }
}

/// Parses a pattern, with `\d` and `\w` limited to ASCII as in JavaScript.
fn parse(pattern: &str) -> Option<Hir> {
    regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()
}

/// A string that fails `[class]*$` has a character outside the class. This gives those characters.
fn outside_class(body: &str) -> Option<Hir> {
    let hir = parse(body)?;
    let HirKind::Concat(parts) = hir.kind() else { return None };
    let [first, last] = &parts[..] else { return None };
    let HirKind::Repetition(repetition) = first.kind() else { return None };
    let HirKind::Class(class) = repetition.sub.kind() else { return None };
    let is_whole = repetition.min == 0
        && repetition.max.is_none()
        && matches!(last.kind(), HirKind::Look(Look::End));
    let mut class = class.clone();
    class.negate();
    (is_whole && class.is_utf8()).then(|| Hir::class(class))
}

/// Splits a pattern into its outermost look-arounds and the rest.
fn split_look_arounds(pattern: &str) -> (String, Vec<LookAround<'_>>) {
    let mut rest = String::new();
    let mut found = Vec::new();
    let mut copied = 0;
    // This holds the position of each open group's parenthesis, with its opening if the group is a
    // look-around.
    let mut groups: Vec<(usize, Option<&'static str>)> = Vec::new();
    let mut in_class = false;
    let mut has_alternatives = false;
    let mut bytes = pattern.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'[' | b']' => in_class = byte == b'[',
            _ if in_class => {}
            b'|' => has_alternatives |= groups.is_empty(),
            b'(' => {
                let mut openings = ["(?=", "(?!", "(?<=", "(?<!"].into_iter();
                let opening = openings.find(|opening| pattern[index..].starts_with(opening));
                let is_outermost = groups.iter().all(|(_, opening)| opening.is_none());
                groups.push((index, if is_outermost { opening } else { None }));
            }
            b')' => {
                let Some((start, Some(opening))) = groups.pop() else { continue };
                rest += &pattern[copied..start];
                copied = index + 1;
                let is_leading = rest.trim_end_matches(NOTHING) == "^"
                    && !pattern[copied..].starts_with(['?', '*', '{']);
                let body = &pattern[start + opening.len()..index];
                found.push(LookAround { opening, body, is_leading });
                rest += NOTHING;
            }
            _ => {}
        }
    }
    for look_around in &mut found {
        look_around.is_leading &= !has_alternatives;
    }
    (rest + &pattern[copied..], found)
}
