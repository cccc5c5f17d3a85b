//! Walks JSON schemas, to find their alternatives and the types that those allow.

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Bounds a walk through a schema, which may refer to itself.
const MAX_SCHEMA_VISITS: usize = 256;

/// The names of the parameters that a tool's schema lists.
pub(crate) fn parameter_names(root: &Value) -> Vec<&str> {
    let objects = branches(root, root).into_iter();
    let listings = objects.filter_map(|object| object.schema["properties"].as_object());
    listings.flat_map(|properties| properties.keys().map(String::as_str)).collect()
}

/// The alternatives that a tool's schema gives one argument.
pub(crate) fn argument_branches<'a>(root: &'a Value, key: &str) -> Vec<Branch<'a>> {
    let whole = resolve(root, root);
    let objects = branches(root, root).into_iter().map(|object| object.schema);
    let listed =
        std::iter::once(whole).chain(objects).find_map(|object| object["properties"].get(key));
    branches(listed.unwrap_or(&whole["additionalProperties"]), root)
}

/// One alternative of a schema. `ty` is the one type that it allows, or `None` if it names no type.
pub(crate) struct Branch<'a> {
    pub ty: Option<&'a str>,
    pub schema: &'a Value,
}

/// Finds the part of `root` that a reference names. A reference is a URI's fragment, and so may be
/// percent-encoded.
pub(crate) fn target<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    let pointer = reference.as_str()?.strip_prefix('#')?;
    root.pointer(pointer).or_else(|| root.pointer(&percent_decode_str(pointer).decode_utf8().ok()?))
}

/// Follows a schema's `$ref`s within `root`. A schema that has none is its own result.
pub(crate) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let next = |schema: &&Value| target(&schema["$ref"], root);
    let chain = std::iter::successors(Some(schema), next).take(MAX_SCHEMA_VISITS);
    chain.last().unwrap_or(schema)
}

/// Lists the alternatives of a schema, through references, unions and lists of types.
pub(crate) fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<Branch<'a>> {
    let mut found = Vec::new();
    let mut waiting = vec![schema];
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

/// Gives the values of a schema's `const` or `enum`, if it has one.
pub(crate) fn listed(schema: &Value) -> Option<&[Value]> {
    let constant = schema.get("const").map(std::slice::from_ref);
    constant.or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The names in a schema's `required`.
pub(crate) fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The members of an object, or the items of an array.
pub(crate) fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    members.chain(value.as_array().into_iter().flatten())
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
