//! What a JSON schema needs before llguidance gets it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::lark::Lark;
use crate::Lexicon;

/// The levels of JSON in all that a schema's references point to. One inside another, they are the
/// deepest that a compiler can recurse.
const MAX_REFERENCED_LEVELS: usize = 4096;

/// Refuses a schema that llguidance cannot enforce, in its words.
pub(super) fn check(schema: &Value, lexicon: &Lexicon) -> Result<(), String> {
    let mut references = BTreeSet::new();
    collect_references(schema, &mut references);
    let mut levels = 0;
    for reference in references {
        let target = reference.strip_prefix('#').and_then(|pointer| schema.pointer(pointer));
        levels += depth(target.ok_or_else(|| format!("`$ref` {reference} is not in the schema"))?);
        if levels > MAX_REFERENCED_LEVELS {
            return Err(format!("`$ref` leads to over {MAX_REFERENCED_LEVELS} levels in all"));
        }
    }
    let mut lark = Lark::new(lexicon.tokenizer());
    let start = lark.json(schema);
    lexicon.compile(lark.finish(&start)).map(drop).map_err(|error| {
        // The place is one in a grammar that the user has never seen.
        let error = error.to_string();
        let cause = error.split_once("JSON schema: ").map_or(&*error, |(_, cause)| cause);
        match cause.split("; ").find_map(|line| line.strip_prefix("error: ")) {
            Some(fault) if cause.starts_with("regex") => format!("in a `pattern`, {fault}"),
            _ if cause.starts_with("NoExtension") => "no value satisfies it".into(),
            _ if cause.starts_with("panic") => "a keyword has a value that it cannot take".into(),
            _ => cause.split("; ").next().unwrap_or(cause).to_owned(),
        }
    })
}

/// A schema as it must read once it is the definition `name` of another.
pub(super) fn moved(schema: &Value, name: &str) -> Value {
    let mut schema = schema.clone();
    move_references(&mut schema, name);
    schema
}

/// A part of `root`, with all that it refers to.
pub(super) fn standalone(part: &Value, root: &Value) -> Value {
    let mut references = BTreeSet::new();
    collect_references(part, &mut references);
    if references.is_empty() {
        return part.clone();
    }
    let definitions = json!({"part": moved(part, "root"), "root": moved(root, "root")});
    json!({"$ref": "#/$defs/part", "$defs": definitions})
}

/// A tool's parameters as an object's schema. A plain list of them is taken to be complete, or a
/// weak model would invent more.
pub(super) fn parameters(given: &Value) -> Value {
    let mut schema = if given.is_object() { given.clone() } else { json!({"properties": {}}) };
    schema["type"] = "object".into();
    let opens = ["additionalProperties", "patternProperties", "minProperties", "$ref"];
    let is_plain = opens.iter().chain(&UNIONS).all(|keyword| schema.get(keyword).is_none());
    let is_listed = |key: &str| schema["properties"].get(key).is_some();
    if is_plain && schema["properties"].is_object() && required(&schema).all(is_listed) {
        schema["additionalProperties"] = false.into();
    }
    schema
}

pub(super) const UNIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

pub(super) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    members.chain(value.as_array().into_iter().flatten())
}

fn depth(value: &Value) -> usize {
    1 + children(value).map(depth).max().unwrap_or(0)
}

fn collect_references<'a>(schema: &'a Value, found: &mut BTreeSet<&'a str>) {
    found.extend(schema["$ref"].as_str());
    children(schema).for_each(|child| collect_references(child, found));
}

fn move_references(schema: &mut Value, name: &str) {
    match schema {
        Value::Object(object) => {
            object.values_mut().for_each(|child| move_references(child, name));
            if let Some(Value::String(reference)) = object.get_mut("$ref") {
                *reference = reference.replacen('#', &format!("#/$defs/{name}"), 1);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|child| move_references(child, name)),
        _ => {}
    }
}
