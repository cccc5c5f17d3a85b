//! A value inside a body that knows its own path, so that errors can name it.

use serde_json::{Map, Value};

use super::fields::expected;
use crate::error::{ApiError, clip};

/// Null counts as absent.
#[derive(Clone)]
pub(crate) struct Part<'a> {
    pub value: &'a Value,
    pub path: String,
}

impl<'a> Part<'a> {
    pub fn new(path: &str, value: &'a Value) -> Self {
        Self { value, path: path.to_owned() }
    }

    pub fn get(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: format!("{}.{key}", self.path) }
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn text(&self) -> Result<&'a str, ApiError> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn name(&self) -> Result<&'a str, ApiError> {
        let name = self.value.as_str().filter(|name| !name.is_empty());
        name.ok_or_else(|| self.expected("a string that is not empty"))
    }

    pub fn optional_text(&self) -> Result<Option<&'a str>, ApiError> {
        (!self.is_absent()).then(|| self.text()).transpose()
    }

    /// Empty if it is absent.
    pub fn text_or_empty(&self) -> Result<&'a str, ApiError> {
        Ok(self.optional_text()?.unwrap_or_default())
    }

    pub fn flag(&self) -> Result<Option<bool>, ApiError> {
        let flag = || self.value.as_bool().ok_or_else(|| self.expected("true or false"));
        (!self.is_absent()).then(flag).transpose()
    }

    /// Itself, if it is an object or absent.
    pub fn object(self) -> Result<Self, ApiError> {
        if self.value.is_object() || self.is_absent() {
            return Ok(self);
        }
        Err(self.expected("an object"))
    }

    /// None if it is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Part<'a>> + use<'a>, ApiError> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Array(items) => items,
            _ => return Err(self.expected("an array")),
        };
        let path = self.path.clone();
        let item = move |(index, value)| Part { value, path: format!("{path}[{index}]") };
        Ok(items.iter().enumerate().map(item))
    }

    /// A call's arguments: an object, or a string that holds one. A call that was cut has none.
    pub fn arguments(&self) -> Result<Map<String, Value>, ApiError> {
        let arguments = match self.value {
            Value::Null => Some(Map::new()),
            Value::String(text) if text.trim().is_empty() => Some(Map::new()),
            Value::String(text) => serde_json::from_str(text).ok(),
            other => other.as_object().cloned(),
        };
        arguments.ok_or_else(|| self.expected("a JSON object"))
    }

    /// A string, or the texts of an array of parts, a line each.
    pub fn joined_text(&self) -> Result<String, ApiError> {
        if let Some(text) = self.value.as_str() {
            return Ok(text.to_owned());
        }
        let texts = self.items()?.map(|part| match part.get("type").text()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                part.get("text").text()
            }
            "refusal" => part.get("refusal").text(),
            "tool_reference" => part.get("tool_name").text(),
            _ => Err(part.not_text()),
        });
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }

    pub fn not_text(&self) -> ApiError {
        let kind = clip(&self.value["type"]);
        ApiError::unsupported(&self.path, format_args!("the model takes text only, not {kind}"))
    }

    pub fn expected(&self, wanted: &str) -> ApiError {
        expected(&self.path, wanted, self.value)
    }
}
