//! Writes a grammar's rules and terminals as text.

use std::fmt::Write;

use serde_json::{Value, json};

use super::cost::{added_compile_bytes, check_compile_bytes};
use crate::tokenizer::{Segment, Tokenizer};

/// The white space that may stand between JSON's tokens: a space, or a line break and its indent.
/// With any more freedom, a weak model writes white space until it is cut off.
const JSON_SPACE: &str = r" |\n[ \t]{0,64}";

/// A terminal that matches any text.
pub(super) const TEXT: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    source: String,
    names: usize,
    compile_bytes: usize,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, source: String::new(), names: 0, compile_bytes: 0 }
    }

    /// Fails once the grammar would be too costly to compile. A grammar can far outgrow its
    /// schemas, so writers call this as they go.
    pub fn check_size(&self) -> Result<(), String> {
        check_compile_bytes(self.compile_bytes)
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.source
    }

    /// Reserves a name for a rule that is yet to be defined.
    pub fn new_name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let body = if body.trim().is_empty() { r#""""# } else { body };
        self.compile_bytes += added_compile_bytes(body);
        _ = writeln!(self.source, "{name}: {body}");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.new_name();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.new_name().to_uppercase();
        self.define(&name, body);
        name
    }

    /// Defines a rule for JSON that fits a schema in normal form.
    pub fn json(&mut self, schema: &Value) -> String {
        self.json_with(schema, json!({"whitespace_pattern": JSON_SPACE}))
    }

    /// Defines a rule for JSON that fits a schema and has no white space.
    pub fn compact_json(&mut self, schema: &Value) -> String {
        self.json_with(schema, json!({"whitespace_flexible": false}))
    }

    fn json_with(&mut self, schema: &Value, options: Value) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        schema.insert("x-guidance".into(), options);
        self.rule(&format!("%json {}", Value::Object(schema)))
    }

    /// Matches a format's own text, in which a control token's spelling is that token.
    pub fn literal(&self, text: &str) -> String {
        let mut items = Vec::new();
        for Segment { span, token: control } in self.tokenizer.split_control(text) {
            items.extend((!span.is_empty()).then(|| quoted(span)));
            items.extend(control.map(|token| format!("<[{token}]>")));
        }
        items.join(" ")
    }

    /// Matches like [`literal`](Self::literal), but a line break at either end may be left out.
    pub fn marker(&self, text: &str) -> String {
        let optional = |is_there: bool| if is_there { r#""\n"?"# } else { "" };
        let inner = self.literal(text.trim_matches('\n'));
        let after = optional(text.ends_with('\n') && text != "\n");
        format!("{} {inner} {after}", optional(text.starts_with('\n')))
    }

    /// Matches text that fits the regular expression `content`, and then `close`, which ends it.
    /// The lexer never backtracks, so the plain beginning of `close` is part of the same terminal.
    pub fn until(&mut self, content: &str, close: &str) -> String {
        let plain = self.tokenizer.split_control(close)[0].span;
        let rest = self.literal(&close[plain.len()..]);
        let has_close = format!("{TEXT} {} {TEXT}", quoted(close.trim()));
        let name = self.terminal(&format!("(({content}) & ~({has_close})) {}", quoted(plain)));
        format!("{name} {rest}")
    }
}

/// Quotes text as a Lark string.
pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
