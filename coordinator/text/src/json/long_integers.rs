//! Keeps the digits of integers beyond 64 bits, which parsing into a `Value` would round.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::literal::is_integer;

/// A long integer is held as an object with this one key, a Unicode noncharacter, and its digits as
/// a string.
const DIGITS_KEY: &str = "\u{FDD3}";

/// Gives the digits of the long integer that an object stands for, if it stands for one.
pub(crate) fn digits(object: &Map<String, Value>) -> Option<&str> {
    object.get(DIGITS_KEY)?.as_str().filter(|text| object.len() == 1 && is_integer(text))
}

/// Gives a request's `messages` back the integers that were rounded when `json` was parsed into
/// `body`, in a form that only a [`ChatRequest`](crate::ChatRequest) reads. Some APIs send a call's
/// arguments as an object, and a model that is shown a rounded id goes on to use it.
pub fn keep_long_integers(body: &mut Value, json: &[u8]) {
    if let Some(messages) = body.get_mut("messages").filter(|messages| has_large_float(messages))
        && let Ok(fields) = serde_json::from_slice::<HashMap<String, &RawValue>>(json)
        && let Some(raw) = fields.get("messages")
    {
        restore_integers(messages, raw);
    }
}

/// Puts back the integers of `raw` that were rounded when it was parsed into `value`.
pub(crate) fn restore_integers(value: &mut Value, raw: &RawValue) -> Option<()> {
    match value {
        _ if !has_large_float(value) => {}
        Value::Array(items) => {
            let raw_items: Vec<&RawValue> = serde_json::from_str(raw.get()).ok()?;
            for (item, raw) in items.iter_mut().zip(raw_items) {
                restore_integers(item, raw)?;
            }
        }
        Value::Object(members) => {
            let raw_members: HashMap<String, &RawValue> = serde_json::from_str(raw.get()).ok()?;
            for (key, member) in members {
                restore_integers(member, raw_members.get(key)?)?;
            }
        }
        _ if is_integer(raw.get()) => *value = json!({DIGITS_KEY: raw.get()}),
        _ => {}
    }
    Some(())
}

fn has_large_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_large_float),
        Value::Object(members) => members.values().any(has_large_float),
        other => other.is_f64() && other.as_f64().is_some_and(|x| x.abs() >= i64::MAX as f64),
    }
}
