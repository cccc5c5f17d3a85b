//! Writes JSON and floats as Python does.

use serde_json::Value;

use super::long_integers::digits;

/// Writes a value as `json.dumps` does with its default separators, which is how models have seen
/// JSON in prompts.
pub(crate) fn dumps(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", items.iter().map(dumps).collect::<Vec<_>>().join(", "))
        }
        Value::Object(object) => {
            if let Some(digits) = digits(object) {
                return digits.into();
            }
            let entries = object
                .iter()
                .map(|(key, value)| format!("{}: {}", Value::from(key.as_str()), dumps(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        scalar => match scalar.as_f64() {
            Some(number) if scalar.is_f64() => python_float(number),
            _ => scalar.to_string(),
        },
    }
}

/// Writes a float as Python's `repr` does. Rust's shortest form switches to an exponent where
/// Python's does, but gives it no sign and no padding.
pub(crate) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
