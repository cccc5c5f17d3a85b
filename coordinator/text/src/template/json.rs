//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with no HTML escapes.
//! The same writer gives Python's `repr` of lists and dictionaries.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use crate::json::dumps::python_float;

/// This is deeper than any request that the JSON parser allows. The limit is needed because a
/// namespace can contain itself.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;
const BYTES_PER_FUEL: usize = 16;

/// An integer too long for 64 bits, which templates can only print.
#[derive(Debug)]
pub(super) struct Digits(pub String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The filter `tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`.
pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    kwargs: Kwargs,
) -> Result<String, Error> {
    let argument = |name: &str, positional: Option<Value>| -> Result<Option<Value>, Error> {
        Ok(kwargs.get::<Option<Value>>(name)?.or(positional).filter(|value| !value.is_none()))
    };
    let ensure_ascii = argument("ensure_ascii", ensure_ascii)?.is_some_and(|on| on.is_true());
    let sort_keys = argument("sort_keys", None)?.is_some_and(|on| on.is_true());
    let indent = argument("indent", indent)?.map(indent_text).transpose()?;
    let (comma, colon) = match argument("separators", None)? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    kwargs.assert_all_used()?;

    let mut writer = Writer { ensure_ascii, sort_keys, indent, comma, colon, ..Writer::new(state) };
    writer.value(value, 0)?;
    Ok(writer.out)
}

/// Writes a value as Python's `repr` does.
pub(super) fn repr(state: &State, value: &Value) -> Result<String, Error> {
    let mut writer = Writer { is_python: true, ..Writer::new(state) };
    writer.value(value, 0)?;
    Ok(writer.out)
}

fn indent_text(indent: Value) -> Result<String, Error> {
    match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) if text.len() <= MAX_INDENT => Ok(text.into()),
        (_, Some(width)) if width <= MAX_INDENT => Ok(" ".repeat(width)),
        _ => Err(invalid(format!("tojson's indent must be 0 to {MAX_INDENT}"))),
    }
}

fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem)
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    out: String,
    is_python: bool,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl<'a, 'template, 'env> Writer<'a, 'template, 'env> {
    fn new(state: &'a State<'template, 'env>) -> Self {
        Self {
            state,
            out: String::new(),
            is_python: false,
            ensure_ascii: false,
            sort_keys: false,
            indent: None,
            comma: ", ".into(),
            colon: ": ".into(),
        }
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("tojson's value is nested too deeply".into()));
        }
        if let Some(Digits(digits)) = value.downcast_object_ref() {
            return self.write(digits);
        }
        match value.kind() {
            ValueKind::None | ValueKind::Bool | ValueKind::String | ValueKind::Undefined
                if self.is_python =>
            {
                self.write(&format!("{value:?}"))
            }
            ValueKind::None => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.write(&value.to_string()),
            ValueKind::Number => {
                self.write(&python_float(value.clone().try_into()?).replace("inf", "Infinity"))
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let brackets =
                    if self.is_python && value.is_tuple() { ["(", ")"] } else { ["[", "]"] };
                self.container(brackets, value.try_iter()?, depth, |writer, item| {
                    writer.value(&item, depth + 1)
                })
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(["{", "}"], keys, depth, |writer, key| {
                    if writer.is_python {
                        writer.value(&key, depth + 1)?
                    } else {
                        writer.string(&key.to_string())?
                    }
                    writer.write(&writer.colon.clone())?;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })
            }
            kind => Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        }
    }

    fn container(
        &mut self,
        [open, close]: [&str; 2],
        items: impl IntoIterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.write(open)?;
        let mut empty = true;
        for item in items {
            if !std::mem::take(&mut empty) {
                self.write(&self.comma.clone())?;
            }
            self.new_line(depth + 1)?;
            write_item(self, item)?;
        }
        if !empty {
            self.new_line(depth)?;
        }
        self.write(close)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        match &self.indent {
            Some(indent) => self.write(&format!("\n{}", indent.repeat(depth))),
            None => Ok(()),
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.write(&quoted);
        }
        let mut ascii = String::with_capacity(quoted.len());
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7F) => ascii.push(byte.into()),
                _ => ascii.push_str(&format!("\\u{unit:04x}")),
            }
        }
        self.write(&ascii)
    }

    /// Appends text and charges fuel for it, because a list that holds another many times over is
    /// small until it is written.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(text.len().div_ceil(BYTES_PER_FUEL) as u64)?;
        self.out.push_str(text);
        Ok(())
    }
}
