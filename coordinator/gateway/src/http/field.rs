//! A value inside a body that knows its own path, so that errors can name it.

use std::fmt::Display;

use serde_json::Value;

use crate::error::{ApiError, clip};

/// A borrowed JSON value, with its path in the body. A null value counts as absent.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

impl<'a> Field<'a> {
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

    /// Reads a string that must not be empty.
    pub fn name(&self) -> Result<&'a str, ApiError> {
        let name = self.value.as_str().filter(|name| !name.is_empty());
        name.ok_or_else(|| self.expected("a string that is not empty"))
    }

    pub fn optional_text(&self) -> Result<Option<&'a str>, ApiError> {
        (!self.is_absent()).then(|| self.text()).transpose()
    }

    /// Reads a string, which is empty if the field is absent.
    pub fn text_or_empty(&self) -> Result<&'a str, ApiError> {
        Ok(self.optional_text()?.unwrap_or_default())
    }

    pub fn flag(&self) -> Result<Option<bool>, ApiError> {
        let flag = || self.value.as_bool().ok_or_else(|| self.expected("true or false"));
        (!self.is_absent()).then(flag).transpose()
    }

    /// Checks that the field is an object or is absent.
    pub fn object(self) -> Result<Self, ApiError> {
        if self.value.is_object() || self.is_absent() {
            return Ok(self);
        }
        Err(self.expected("an object"))
    }

    /// Iterates over an array. An absent field has no items.
    pub fn items(&self) -> Result<impl Iterator<Item = Field<'a>> + use<'a>, ApiError> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Array(items) => items,
            _ => return Err(self.expected("an array")),
        };
        let path = self.path.clone();
        let item = move |(index, value)| Field { value, path: format!("{path}[{index}]") };
        Ok(items.iter().enumerate().map(item))
    }

    pub fn expected(&self, wanted: &str) -> ApiError {
        expected(&self.path, wanted, self.value)
    }
}

pub(crate) fn expected(name: &str, wanted: impl Display, found: &Value) -> ApiError {
    ApiError::invalid(name, format_args!("expected {wanted}, found {}", clip(found)))
}
