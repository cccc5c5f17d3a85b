//! Arguments that a model does not write in JSON.

use serde_json::{Map, Value};

use super::formats::{GEMMA_QUOTE, Tags};

/// Bounds a walk through a schema, which may refer to itself.
const MAX_SCHEMA_VISITS: usize = 256;

/// Reads `{key:<|"|>text<|"|>,other:[1,true]}` by rewriting it as JSON.
pub(super) fn gemma_object(text: &str) -> Option<Map<String, Value>> {
    let mut json = String::new();
    for (index, part) in text.split(GEMMA_QUOTE).enumerate() {
        if index % 2 == 1 {
            json += &Value::from(part).to_string();
            continue;
        }
        for piece in part.split_inclusive(['{', '}', '[', ']', ',', ':']) {
            match piece.strip_suffix(':').map(str::trim) {
                Some(key) if !key.is_empty() => json += &format!("{}:", Value::from(key)),
                _ => json += &from_python(piece),
            }
        }
    }
    serde_json::from_str(&json).ok()
}

/// Reads a series of tagged arguments, typed by the schema of the tool.
pub(super) fn tagged_object(text: &str, tags: &Tags, schema: &Value) -> Option<Map<String, Value>> {
    let mut object = Map::new();
    for argument in text.split_terminator(tags.value[1].trim()) {
        let (key, rest) = argument.split_once(tags.key[0])?.1.split_once(tags.key[1].trim())?;
        let (attributes, mut raw) = rest.split_once(tags.value[0].trim())?;
        if tags.value[0] == "\n" {
            raw = raw.strip_prefix('\n').unwrap_or(raw);
            raw = raw.strip_suffix('\n').unwrap_or(raw);
        }
        let key = key.trim();
        let value = match tags.typed.then(|| attributes.contains("true")) {
            Some(true) => raw.into(),
            Some(false) => typed(raw, &[]),
            None => typed(raw, &branches(&resolve(schema, schema)["properties"][key], schema)),
        };
        object.insert(key.to_owned(), value);
    }
    Some(object)
}

/// Text stays text unless it reads as a value of another type that the schema allows.
fn typed(raw: &str, branches: &[Branch]) -> Value {
    let word = raw.trim();
    let parsed = serde_json::from_str(word).or_else(|_| serde_json::from_str(&from_python(word)));
    let allows = |name| branches.iter().any(|branch| branch.ty.is_none_or(|ty| ty == name));
    let is_allowed = |value: &Value| match value {
        Value::String(_) => false,
        _ if !allows("string") => true,
        Value::Number(number) => allows("number") || (allows("integer") && !number.is_f64()),
        other => allows(type_of(other)),
    };
    parsed.ok().filter(is_allowed).unwrap_or_else(|| raw.into())
}

/// Templates print these with Python's `str`, and models imitate them.
fn from_python(word: &str) -> String {
    word.replace("True", "true").replace("False", "false").replace("None", "null")
}

/// One alternative of a schema, and the one type that it allows, if it says.
pub(crate) struct Branch<'a> {
    pub ty: Option<&'a str>,
    pub schema: &'a Value,
}

/// What `$ref` points to within `root`, or the schema itself.
pub(crate) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let target = |schema: &&Value| root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?);
    let chain = std::iter::successors(Some(schema), target).take(MAX_SCHEMA_VISITS);
    chain.last().unwrap_or(schema)
}

/// The alternatives of a schema, through references, unions and lists of types.
pub(crate) fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<Branch<'a>> {
    let (mut found, mut waiting) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_SCHEMA_VISITS {
        let Some(schema) = waiting.pop().map(|schema| resolve(schema, root)) else { break };
        let lone = || schema["allOf"].as_array().filter(|all| all.len() == 1);
        let union = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or_else(lone);
        let mut types: Vec<_> = match (&schema["type"], union) {
            (Value::String(ty), _) => vec![Some(ty.as_str())],
            (Value::Array(types), _) => types.iter().map(Value::as_str).collect(),
            (_, Some(union)) => {
                waiting.extend(union.iter().rev());
                continue;
            }
            _ => match listed(schema) {
                Some(values) => values.iter().map(|value| Some(type_of(value))).collect(),
                None => vec![None],
            },
        };
        types.sort_unstable();
        types.dedup();
        found.extend(types.into_iter().map(|ty| Branch { ty, schema }));
    }
    found
}

/// The only values that a schema allows, if it lists them.
pub(crate) fn listed(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
