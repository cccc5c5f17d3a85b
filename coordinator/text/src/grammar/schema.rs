//! One schema of a request, and ways to cut and join schemas that are in normal form.

use std::borrow::Cow;
use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::cost::CostMeter;
use super::normal::{Normal, Strictness, normalize};
use super::{GrammarError, SchemaCheck};
use crate::json::schema::{branches, children, required};

/// The schema of an answer, or of one tool's arguments.
pub(super) struct Schema<'a> {
    /// The tool's index. It is `None` for the answer's schema.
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
        strictness: Strictness,
        meter: &mut CostMeter,
    ) -> Result<Self, GrammarError> {
        let Normal { schema, unenforced } = normalize(&source, strictness, meter)
            .map_err(|problem| GrammarError { tool, problem })?;
        Ok(Self { tool, source, normal: schema, unenforced: Cell::new(unenforced) })
    }

    pub fn note_unenforced(&self, keyword: &'static str) {
        self.unenforced.set(self.unenforced.get().or(Some(keyword)));
    }

    /// The check that a finished value needs, once the grammar has been written.
    pub fn check(&self, meter: &mut CostMeter) -> Result<Option<SchemaCheck>, GrammarError> {
        let Some(keyword) = self.unenforced.get() else { return Ok(None) };
        SchemaCheck::new(self.tool, &self.source, keyword, meter).map(Some).map_err(|problem| {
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
            others.push(unlisted(branch.schema).schema);
        }
        json!({"properties": properties, "additionalProperties": {"anyOf": others},
            "$defs": self.normal["$defs"]})
    }
}

/// The properties that an object may have without listing them.
pub(super) struct Unlisted<'a> {
    /// The pattern that their names must match, if there is one.
    pub name_pattern: Option<&'a str>,
    /// The schema of their values.
    pub schema: &'a Value,
}

/// Reads what an object in normal form says of the properties that it does not list.
pub(super) fn unlisted(object: &Value) -> Unlisted<'_> {
    match object["patternProperties"].as_object().and_then(|patterns| patterns.iter().next()) {
        Some((pattern, schema)) => Unlisted { name_pattern: Some(pattern), schema },
        None => Unlisted { name_pattern: None, schema: &object["additionalProperties"] },
    }
}

/// Copies a schema, with its references rewritten for its place as the definition `name` of
/// another.
pub(super) fn moved(schema: &Value, name: &str) -> Value {
    let mut schema = schema.clone();
    move_references(&mut schema, name);
    schema
}

/// Copies a part of `root`, with the definitions that it refers to.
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

/// Gives a tool's parameters as an object's schema. A plain list of them is taken to be complete,
/// or a weak model would invent more.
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
