//! The keywords of strings and numbers.

use serde_json::{Value, json};

use super::{Bounds, Normalizer, Strictness, lengths};
use crate::grammar::{pattern, string_formats};

pub(super) const STRING_KEYWORDS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
pub(super) const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

const MAX_EXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

const MAX_PATTERN_BYTES: usize = 8192;

/// A class such as `\p{L}` has thousands of bytes once it is written out.
const STEPS_PER_UNICODE_CLASS: usize = 64;

impl Normalizer<'_, '_, '_> {
    /// Writes the branch of a string. Its `pattern` matches the whole string, and any further
    /// patterns are in an `allOf`.
    pub(super) fn string(&mut self, parts: &[&Value], is_listed: bool) -> Result<Value, String> {
        let mut branch = json!({"type": "string"});
        let Bounds { min, max } = lengths(parts, "minLength", "maxLength")?;
        if max.is_some_and(|max| max < min) {
            return Ok(false.into());
        }
        if min > 0 {
            branch["minLength"] = min.into();
        }
        if let Some(max) = max {
            branch["maxLength"] = max.into();
        }
        let mut expressions = Vec::new();
        for part in parts {
            let pattern = part["pattern"].as_str();
            if let Some(pattern) = pattern {
                expressions.extend(self.pattern(pattern)?);
            }
            // zod's times may lack the seconds or the offset that their format demands.
            let is_spelled_out =
                pattern.is_some_and(|all| all.starts_with('^') && all.ends_with('$'));
            let is_replaced =
                |format: &str| is_listed || (format.ends_with("time") && is_spelled_out);
            let format = part["format"].as_str().filter(|format| !is_replaced(format));
            if let Some(expression) = format.and_then(string_formats::expression) {
                self.meter.spend(expression.len() / 128)?;
                expressions.push(expression);
            }
        }
        let mut patterns = expressions.iter().map(|expression| format!("^(?:{expression})$"));
        if let Some(first) = patterns.next() {
            branch["pattern"] = first.into();
        }
        if patterns.len() > 0 {
            let part = |pattern| json!({"type": "string", "pattern": pattern});
            branch["allOf"] = patterns.map(part).collect();
        }
        Ok(branch)
    }

    /// Translates a pattern into the expressions that a whole string must match.
    pub(super) fn pattern(&mut self, pattern: &str) -> Result<Vec<String>, String> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(format!("a `pattern` may have {MAX_PATTERN_BYTES} bytes at most"));
        }
        let classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        self.meter.spend(pattern.len() / 2 + classes * STEPS_PER_UNICODE_CLASS)?;
        if self.strictness == Strictness::Structure {
            self.note_unenforced("pattern");
            return Ok(Vec::new());
        }
        let translation = pattern::translate(pattern);
        if !translation.is_exact {
            self.note_unenforced("pattern");
        }
        Ok(translation.expressions)
    }

    pub(super) fn number(&mut self, ty: &str, parts: &[&Value]) -> Result<Value, String> {
        let mut branch = json!({"type": ty});
        for (part, keyword) in parts.iter().flat_map(|part| NUMBER_KEYWORDS.map(|key| (part, key)))
        {
            let value = match (&part[keyword], keyword) {
                (Value::Null | Value::Bool(false), _) => continue,
                // Draft 4 of JSON Schema had a boolean beside the bound.
                (Value::Bool(true), "exclusiveMinimum") => &part["minimum"],
                (Value::Bool(true), "exclusiveMaximum") => &part["maximum"],
                (value, _) => value,
            };
            let number = value.as_f64().ok_or_else(|| format!("`{keyword}` must be a number"))?;
            // llguidance holds a bound as a float, and an integer's within 64 bits.
            let is_lower = keyword.ends_with("inimum");
            if number.abs() > MAX_EXACT_INTEGER && is_lower == (number > 0.0) {
                self.note_unenforced(keyword);
            }
            let is_tighter = match (branch[keyword].as_f64(), keyword) {
                (None, _) => true,
                (Some(other), "minimum" | "exclusiveMinimum") => number > other,
                (Some(other), "maximum" | "exclusiveMaximum") => number < other,
                (Some(_), _) => {
                    self.note_unenforced(keyword);
                    false
                }
            };
            if is_tighter {
                branch[keyword] = value.clone();
            }
        }
        if let (Some(min), Some(max)) = (branch["minimum"].as_f64(), branch["maximum"].as_f64())
            && max < min
        {
            return Ok(false.into());
        }
        let bound = NUMBER_KEYWORDS.into_iter().find(|&keyword| !branch[keyword].is_null());
        if let Some(keyword) = bound
            && self.strictness == Strictness::Structure
        {
            self.note_unenforced(keyword);
            return Ok(json!({"type": ty}));
        }
        Ok(branch)
    }
}
