//! The arguments of an earlier call, as the object that templates expect.

use serde_json::{Value, json};

use crate::json::literal::LiteralReader;
use crate::json::long_integers::restore_integers;

/// What is not an object, such as the arguments of a call that was cut short, is shown under this
/// key. Refusing it would end the conversation, since the client sends it with every later turn.
const INVALID_KEY: &str = "invalid_arguments";

/// The object for whatever a client sent as a call's arguments.
pub(crate) fn object(arguments: &Value) -> Value {
    let read = match arguments {
        Value::Null => Some(json!({})),
        Value::String(text) => parse(text),
        other => Some(other.clone()),
    };
    read.filter(Value::is_object).unwrap_or_else(|| json!({INVALID_KEY: arguments}))
}

fn parse(text: &str) -> Option<Value> {
    if text.trim().is_empty() {
        return Some(json!({}));
    }
    let json = LiteralReader::read(text)?;
    let mut value = serde_json::from_str(&json).ok()?;
    match value {
        Value::Null => return Some(json!({})),
        // Some clients encode the text a second time.
        Value::String(inner) => return parse(&inner),
        _ => restore_integers(&mut value, serde_json::from_str(&json).ok()?)?,
    }
    Some(value)
}
