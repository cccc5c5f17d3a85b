//! One schema of a request, and ways to cut and join schemas that are in normal form.

use std::borrow::Cow;
use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::cost::Meter;
use super::normal::{Normal, Rigor, normalize};
use super::{Check, GrammarError};
use crate::json::schema::{branches, children, required};

/// What an answer, or the arguments of one tool, are held to.
pub(super) struct Schema<'a> {
    /// The tool's index.
    pub tool: Option<usize>,
    pub source: Cow<'a, Value>,
    pub normal: Value,
    /// A keyword that the grammar does not enforce. A writer that meets one notes it here.
    pub unenforced: Cell<Option<&'static str>>,
}

impl<'a> Schema<'a> {
    pub fn new(
        tool: Option<usize>,
        source: Cow<'a, Value>,
        rigor: Rigor,
        meter: &mut Meter,
    ) -> Result<Self, GrammarError> {
        let Normal { schema, unenforced } =
            normalize(&source, rigor, meter).map_err(|problem| GrammarError { tool, problem })?;
        Ok(Self { tool, source, normal: schema, unenforced: Cell::new(unenforced) })
    }

    pub fn leave_out(&self, keyword: &'static str) {
        self.unenforced.set(self.unenforced.get().or(Some(keyword)));
    }

    /// The check that a finished value needs, once the grammar has been written.
    pub fn check(&self, meter: &mut Meter) -> Result<Option<Check>, GrammarError> {
        let Some(keyword) = self.unenforced.get() else { return Ok(None) };
        Check::new(self.tool, &self.source, keyword, meter).map(Some).map_err(|problem| {
            let problem = format!("its `{keyword}` cannot be checked: {problem}");
            GrammarError { tool: self.tool, problem }
        })
    }

    /// The schema by which a parser gives types to arguments that are written between tags. It has
    /// the properties of all branches in one list.
    pub fn argument_types(&self) -> Value {
        let mut properties = Map::new();
        let mut others = Vec::new();
        for branch in branches(&self.normal, &self.normal) {
            for (key, schema) in branch.schema["properties"].as_object().into_iter().flatten() {
                let union = properties.entry(key).or_insert_with(|| json!({"anyOf": []}));
                if let Some(options) = union["anyOf"].as_array_mut() {
                    options.push(schema.clone());
                }
            }
            others.push(unlisted(branch.schema).1);
        }
        json!({"properties": properties, "additionalProperties": {"anyOf": others},
            "$defs": self.normal["$defs"]})
    }
}

/// The pattern of the names that an object does not list, if it has one, and their values' schema.
pub(super) fn unlisted(object: &Value) -> (Option<&str>, &Value) {
    match object["patternProperties"].as_object().and_then(|patterns| patterns.iter().next()) {
        Some((pattern, schema)) => (Some(pattern), schema),
        None => (None, &object["additionalProperties"]),
    }
}

/// A schema as it must read once it is the definition `name` of another.
pub(super) fn moved(schema: &Value, name: &str) -> Value {
    let mut schema = schema.clone();
    move_references(&mut schema, name);
    schema
}

/// A part of `root`, with the definitions that it leads to.
pub(super) fn standalone(part: &Value, root: &Value) -> Value {
    let mut definitions = Map::new();
    let mut waiting = vec![part];
    while let Some(value) = waiting.pop() {
        waiting.extend(children(value));
        let name = value["$ref"].as_str().and_then(|name| name.strip_prefix("#/$defs/"));
        if let Some(name) = name.filter(|&name| !definitions.contains_key(name)) {
            definitions.insert(name.into(), root["$defs"][name].clone());
            waiting.push(&root["$defs"][name]);
        }
    }
    let mut schema = part.clone();
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    schema
}

/// A tool's parameters as an object's schema. A plain list of them is taken to be complete, or a
/// weak model would invent more.
pub(super) fn parameters(given: &Value) -> Value {
    let mut schema = if given.is_object() { given.clone() } else { json!({"properties": {}}) };
    schema["type"] = "object".into();
    let opens = ["additionalProperties", "patternProperties", "propertyNames", "minProperties"];
    let joins = ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"];
    let is_plain = opens.iter().chain(&joins).all(|keyword| schema[keyword].is_null());
    let is_listed = |key: &str| schema["properties"].get(key).is_some();
    if is_plain && schema["properties"].is_object() && required(&schema).all(is_listed) {
        schema["additionalProperties"] = false.into();
    }
    schema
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
