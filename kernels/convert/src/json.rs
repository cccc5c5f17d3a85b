//! Reads a checkpoint's JSON config files as leniently as Python does.

use std::path::Path;
use std::sync::LazyLock;
use std::{fs, io};

use regex::{Captures, Regex};
use serde_json::Value;

use crate::ConvertError;

/// Matches a string, which is kept whole, or one of the numbers that Python writes and JSON lacks.
static STRING_OR_NOT_FINITE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|-?Infinity|NaN"#).expect("the pattern compiles")
});

/// Parses JSON in which `Infinity` and `NaN` become the objects that transformers 5 writes for
/// them. They are then harmless in a setting that nothing reads, and refused by name in one that
/// must be a number.
pub(crate) fn parse(text: &str) -> serde_json::Result<Value> {
    let text = text.trim_start_matches('\u{FEFF}');
    let strict = STRING_OR_NOT_FINITE.replace_all(text, |found: &Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        number => format!(r#"{{"__float__":"{number}"}}"#),
    });
    serde_json::from_str(&strict)
}

/// Reads a finite number, even if an editor has put it in quotes.
pub(crate) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| number.is_finite())
}

/// Reads a [`number`] that is whole, even if it has a decimal point.
pub(crate) fn whole_number(value: &Value) -> Option<i32> {
    number(value).filter(|&number| f64::from(number as i32) == number).map(|number| number as i32)
}

/// Reads a JSON file, or gives `None` if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Option<Value>, ConvertError> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| ConvertError::reading(path, error))?,
    };
    let invalid = |source| ConvertError::Json { path: path.to_owned(), source };
    parse(&text).map(Some).map_err(invalid)
}
