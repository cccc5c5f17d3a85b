//! A header's keys, in order, with typed getters.

use crate::{Array, MetadataError, Strings, Value};

/// Keys and their values, in the order of the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub(crate) entries: Vec<(String, Value)>,
}

/// A type that a value can be read as: a number, `bool`, `&str`, `&Strings`, or a `Vec` of numbers
/// or of `bool`. Integers are read from any width that holds them.
pub trait FromValue<'a>: Sized {
    /// The type, as an error names it.
    const EXPECTED: &'static str;

    /// Converts the value to this type, if it can be read as one.
    fn from_value(value: &'a Value) -> Option<Self>;
}

impl Metadata {
    /// Makes metadata with no keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key. A key that is already there keeps its place in the order.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        let key = key.into();
        let value = value.into();
        match self.entries.iter_mut().find(|(name, _)| *name == key) {
            Some((_, old)) => *old = value,
            None => self.entries.push((key, value)),
        }
    }

    /// Removes a key, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let index = self.entries.iter().position(|(name, _)| name == key)?;
        Some(self.entries.remove(index).1)
    }

    /// Returns a key's value, whatever its type.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    /// Returns the value of a key that must be there.
    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, MetadataError> {
        self.optional(key)?.ok_or_else(|| MetadataError::Missing(key.to_owned()))
    }

    /// Returns the value of a key that may be absent. A value of the wrong type is still an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, MetadataError> {
        let Some(value) = self.get(key) else { return Ok(None) };
        T::from_value(value).map(Some).ok_or_else(|| MetadataError::Mistyped {
            key: key.to_owned(),
            expected: T::EXPECTED,
            found: value.to_string(),
        })
    }

    /// The keys and values, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }
}

macro_rules! from_value {
    ($($item:ty, $one:literal, $many:literal, $read:expr;)*) => {$(
        impl FromValue<'_> for $item {
            const EXPECTED: &'static str = $one;

            fn from_value(value: &Value) -> Option<Self> {
                $read(value)
            }
        }

        impl FromValue<'_> for Vec<$item> {
            const EXPECTED: &'static str = $many;

            fn from_value(value: &Value) -> Option<Self> {
                let Value::Array(array) = value else { return None };
                array.iter().map(|item| $read(&item)).collect()
            }
        }
    )*};
}

from_value! {
    u32, "an integer from 0 to 2^32", "an array of integers from 0 to 2^32", integer;
    i32, "a 32-bit integer", "an array of 32-bit integers", integer;
    u64, "an integer from 0 up", "an array of integers from 0 up", integer;
    i64, "an integer", "an array of integers", integer;
    usize, "an integer from 0 up", "an array of integers from 0 up", integer;
    f32, "a number", "an array of numbers", Value::as_f32;
    bool, "true or false", "an array of true and false", flag;
}

fn integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    value.as_integer()?.try_into().ok()
}

fn flag(value: &Value) -> Option<bool> {
    if let Value::Bool(flag) = value { Some(*flag) } else { None }
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text) } else { None }
    }
}

impl<'a> FromValue<'a> for &'a Strings {
    const EXPECTED: &'static str = "an array of strings";

    fn from_value(value: &'a Value) -> Option<Self> {
        if let Value::Array(Array::String(items)) = value { Some(items) } else { None }
    }
}
