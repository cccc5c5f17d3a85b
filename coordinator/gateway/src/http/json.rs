//! Parses a body's JSON, within bounds on the stack and the memory that it takes.

use std::fmt::Display;

use serde_json::{Map, Value};

use crate::{
    error::{ApiError, ErrorKind},
    limits::{MAX_JSON_DEPTH, MAX_JSON_VALUES},
};

/// These estimate the memory of parsed JSON: an object's first table, an array's first buffer, each
/// further slot in either, and the heap blocks of a member's key and short text.
const OBJECT_BYTES: usize = 400;
const ARRAY_BYTES: usize = 310;
const PLACE_BYTES: usize = 110;
const MEMBER_BYTES: usize = 64;

/// Estimates the memory that a body takes once it is parsed, apart from the bytes of its strings. A
/// body that is past the limits is an error.
pub(crate) fn tree_bytes(body: &[u8]) -> Result<usize, ApiError> {
    check_shape(body, &mut 0)?;
    let mut total_bytes = 0;
    let mut string_start = None;
    // This says whether the open string, or else the next one, holds a tool call's JSON arguments.
    let mut is_arguments = false;
    let mut bytes = body.iter().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match (byte, string_start) {
            (b'"', None) => {
                string_start = Some(index + 1);
                is_arguments &= body.get(index + 1).is_some_and(|first| b"{[ \\".contains(first));
            }
            (b'"', Some(start)) => {
                string_start = None;
                is_arguments = matches!(&body[start..index], b"arguments" | b"input");
            }
            (b'\\', Some(_)) => _ = bytes.next(),
            (_, Some(_)) if !is_arguments => {}
            (b'{', _) => total_bytes += OBJECT_BYTES,
            (b'[', _) => total_bytes += ARRAY_BYTES,
            (b',', _) => total_bytes += PLACE_BYTES,
            (b':', _) => total_bytes += MEMBER_BYTES,
            _ => {}
        }
    }
    Ok(total_bytes)
}

/// Estimates the memory that a value takes.
pub(crate) fn value_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => {
            ARRAY_BYTES + items.iter().map(|item| PLACE_BYTES + value_bytes(item)).sum::<usize>()
        }
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| {
                PLACE_BYTES + MEMBER_BYTES + key.len() + value_bytes(value)
            };
            OBJECT_BYTES + members.iter().map(member).sum::<usize>()
        }
        _ => 0,
    }
}

pub(super) fn parse_object(json: &[u8]) -> Result<Map<String, Value>, ApiError> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut values = 0;
    check_shape(json, &mut values)?;
    let mut body = parse_lossy(json).map_err(|error| {
        // The lines after the first show the input around the fault.
        let error = error.to_string();
        malformed(format_args!("is not valid JSON: {}", error.lines().next().unwrap_or_default()))
    })?;
    check_arguments(&mut body, &mut values)?;
    covey_text::keep_long_integers(&mut body, json);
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

/// A tool call's arguments are JSON inside a string, which is parsed later. They count against the
/// body's limits, and their broken characters are repaired as the body's are.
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
    let mut depth = 0_usize;
    let mut in_string = false;
    let mut bytes = body.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => {
                depth += 1;
                *values += 1;
            }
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
