//! The arguments of an earlier call, as the object that templates expect.

use serde_json::{Value, json};

use crate::json::literal::LiteralReader;
use crate::json::long_integers::restore_integers;

/// Arguments that are not an object, such as those of a call that was cut short, are shown under
/// this key. Rejecting them would end the conversation, since the client sends them with every
/// later turn.
const INVALID_KEY: &str = "invalid_arguments";

/// Makes an object of whatever a client sent as a tool call's arguments.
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
