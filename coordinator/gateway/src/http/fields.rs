//! A JSON body, taken apart a field at a time so that every error can name its field.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    field::{Field, expected},
    json,
};
use crate::error::{ApiError, clip};

/// The fields of an object that have not been taken yet. A null field counts as absent.
pub(crate) struct Fields {
    fields: Map<String, Value>,
    /// The path of the object itself, with a trailing dot. It is empty for a body.
    prefix: String,
}

impl Fields {
    /// Reads a body, which must be a JSON object.
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        Ok(Self { fields: json::parse_object(body)?, prefix: String::new() })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Borrows a field without taking it.
    pub fn field(&self, name: &str) -> Field<'_> {
        Field::new(&self.path(name), self.fields.get(name).unwrap_or(&Value::Null))
    }

    /// Takes the fields of an inner object. An absent object has none.
    pub fn take_nested(&mut self, name: &str) -> Result<Self, ApiError> {
        Ok(Self { fields: self.take(name)?.unwrap_or_default(), prefix: self.path(name) + "." })
    }

    pub fn take_value(&mut self, name: &str) -> Option<Value> {
        self.fields.swap_remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        self.take_value(name).map(|value| convert(&self.path(name), value)).transpose()
    }

    /// Takes a boolean that is false unless it is given.
    pub fn take_flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn take_number(
        &mut self,
        name: &str,
        range: RangeInclusive<f32>,
    ) -> Result<Option<f32>, ApiError> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        match value.as_f64().map(|number| number as f32) {
            Some(number) if range.contains(&number) => Ok(Some(number)),
            _ => {
                let (low, high) = range.into_inner();
                Err(expected(
                    &self.path(name),
                    format_args!("a number from {low} to {high}"),
                    &value,
                ))
            }
        }
    }

    /// Takes an integer. `16.0` is one too, since some clients' languages have no other kind of
    /// number.
    pub fn take_integer(
        &mut self,
        name: &str,
        range: RangeInclusive<i128>,
    ) -> Result<Option<i128>, ApiError> {
        let Some(value) = self.take_value(name) else { return Ok(None) };
        let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|n| n as i128);
        match value.as_number().and_then(|number| number.as_i128()).or_else(whole) {
            Some(integer) if range.contains(&integer) => Ok(Some(integer)),
            _ => Err(match range.into_inner() {
                (low, i128::MAX) => {
                    expected(&self.path(name), format_args!("an integer of {low} or more"), &value)
                }
                (low, high) => expected(
                    &self.path(name),
                    format_args!("an integer from {low} to {high}"),
                    &value,
                ),
            }),
        }
    }
}

/// Converts the value of the field `name`. An error names the innermost part at fault.
pub(crate) fn convert<T: DeserializeOwned>(name: &str, value: Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = match clip(error.path()) {
            path if path == "." => name.to_owned(),
            path if path.starts_with('[') => format!("{name}{path}"),
            path => format!("{name}.{path}"),
        };
        ApiError::invalid(&path, clip(error.inner()))
    })
}
