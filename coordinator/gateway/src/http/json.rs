//! Parses a body's JSON, within bounds on the stack and the memory that it takes.

use std::fmt::Display;

use serde_json::{Map, Value};

use crate::{
    error::{ApiError, ErrorKind},
    limits::{MAX_JSON_DEPTH, MAX_JSON_VALUES},
};

pub(super) fn parse_object(body: &[u8]) -> Result<Map<String, Value>, ApiError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut values = 0;
    check_shape(body, &mut values)?;
    let mut body = parse_lossy(body).map_err(|error| {
        // The lines after the first draw the input around the fault.
        let error = error.to_string();
        malformed(format_args!("is not valid JSON: {}", error.lines().next().unwrap_or_default()))
    })?;
    check_arguments(&mut body, &mut values)?;
    match body {
        Value::Object(fields) => Ok(fields),
        _ => Err(malformed("must be a JSON object")),
    }
}

/// Half a surrogate pair or invalid UTF-8 becomes U+FFFD: clients cut strings anywhere, and a
/// refusal would block every later turn of the same chat.
fn parse_lossy(json: &[u8]) -> sonic_rs::Result<Value> {
    let mut parser = sonic_rs::Deserializer::from_slice(json).utf8_lossy();
    parser.deserialize().and_then(|value| parser.end().map(|()| value))
}

/// A call's arguments are JSON inside a string, which is parsed later. They count against the
/// body's limits, and are mended as it is.
fn check_arguments(value: &mut Value, values: &mut usize) -> Result<(), ApiError> {
    let key = if value["type"] == "tool_use" { "input" } else { "arguments" };
    if let Some(Value::String(text)) = value.get_mut(key) {
        check_shape(text.as_bytes(), values)?;
        if serde_json::from_str::<Value>(text).is_err()
            && let Ok(mended) = parse_lossy(text.as_bytes())
        {
            *text = mended.to_string();
        }
    }
    let check = |inner| check_arguments(inner, values);
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(check),
        Value::Object(fields) => fields.values_mut().try_for_each(check),
        _ => Ok(()),
    }
}

fn malformed(problem: impl Display) -> ApiError {
    ApiError::new(ErrorKind::Invalid, format_args!("the request body {problem}"))
}

/// Bounds the stack and the memory that parsing will take, before it takes them.
fn check_shape(body: &[u8], values: &mut usize) -> Result<(), ApiError> {
    let (mut depth, mut in_string) = (0_usize, false);
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => (depth, *values) = (depth + 1, *values + 1),
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b',', false) => *values += 1,
            _ => {}
        }
        if depth > MAX_JSON_DEPTH {
            return Err(malformed(format_args!("is nested over {MAX_JSON_DEPTH} levels deep")));
        }
    }
    if *values > MAX_JSON_VALUES {
        let message = format_args!(
            "the request body holds {values} JSON values, and the limit is {MAX_JSON_VALUES}; \
             send a shorter one"
        );
        return Err(ApiError::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}
