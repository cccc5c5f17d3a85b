//! The keywords of objects.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{Bounds, Normalizer, is_any, lengths, resolved};
use crate::json::schema::required;

pub(super) const KEYWORDS: [&str; 8] = [
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
];

/// The compiler's work grows with the square of an object's properties, and any optional one may
/// come next.
const MAX_PROPERTIES: usize = 1024;
const MAX_OPTIONAL_PROPERTIES: usize = 500;

/// To count optional properties, llguidance writes the whole object once for each of them.
const MAX_COUNTED_PROPERTIES: u64 = 16;

/// What `propertyNames` allows.
enum Names {
    Any,
    Listed(Vec<String>),
    Pattern(String),
}

impl<'s> Normalizer<'s, '_, '_> {
    /// Writes the branch of an object. It lists every required property. It has `patternProperties`
    /// only with one pattern, no listed properties and no additional ones.
    pub(super) fn object(&mut self, parts: &[&'s Value]) -> Result<Value, String> {
        let names = self.names(parts)?;
        let required_keys: Vec<_> = parts.iter().flat_map(|&part| required(part)).collect();
        let is_required: HashSet<_> = required_keys.iter().copied().collect();
        let named = if let Names::Listed(names) = &names { &names[..] } else { &[] };
        let is_named: HashSet<_> = named.iter().map(String::as_str).collect();
        let listed = parts.iter().flat_map(|&part| entries(&part["properties"]));
        let keys = listed.map(|(key, _)| key).chain(named).map(String::as_str);

        let mut properties = Map::new();
        for key in keys.chain(required_keys) {
            self.meter.spend(parts.len() + key.len() / 128)?;
            if properties.contains_key(key) {
                continue;
            }
            let is_allowed = !matches!(names, Names::Listed(_)) || is_named.contains(key);
            let schema =
                if is_allowed { self.schema(schemas_of(parts, Some(key)))? } else { false.into() };
            if schema == false && is_required.contains(key) {
                return Ok(schema);
            }
            properties.insert(key.into(), schema);
        }
        if properties.len() > MAX_PROPERTIES.min(is_required.len() + MAX_OPTIONAL_PROPERTIES) {
            return Err(format!(
                "an object may have {MAX_PROPERTIES} `properties` at most, with \
                 {MAX_OPTIONAL_PROPERTIES} optional ones"
            ));
        }
        let kept = properties.keys().filter(|key| is_required.contains(key.as_str()));
        let mut branch = json!({"type": "object", "required": kept.collect::<Vec<_>>()});
        if parts.iter().any(|part| part["properties"].is_object()) || !properties.is_empty() {
            branch["properties"] = properties.into();
        }
        self.add_unlisted(&mut branch, parts, names)?;
        self.add_counts(branch, parts)
    }

    fn names(&mut self, parts: &[&'s Value]) -> Result<Names, String> {
        let schema = self.schema(parts.iter().map(|&part| &part["propertyNames"]))?;
        let may_be_string = |branch: &&Value| branch["type"] == "string" || is_any(branch);
        let branches: Vec<_> = resolved(&schema, &self.definitions).filter(may_be_string).collect();
        // Each branch has its `type`, and may have the one keyword that is looked for.
        let has_only = |branch: &Value, keyword: &str| {
            entries(branch).all(|(key, _)| key == "type" || key == keyword)
        };
        if branches.iter().any(|branch| has_only(branch, "type")) {
            return Ok(Names::Any);
        }
        if branches.iter().all(|branch| has_only(branch, "enum")) {
            let values = branches.iter().filter_map(|branch| branch["enum"].as_array()).flatten();
            return Ok(Names::Listed(values.filter_map(Value::as_str).map(Into::into).collect()));
        }
        let is_exact = branches.len() == 1 && has_only(branches[0], "pattern");
        let pattern = if let [only] = branches[..] { only["pattern"].as_str() } else { None };
        let names = pattern.map_or(Names::Any, |pattern| Names::Pattern(pattern.into()));
        if !is_exact {
            self.note_unenforced("propertyNames");
        }
        Ok(names)
    }

    /// Says which properties the model may add to those that the branch lists.
    fn add_unlisted(
        &mut self,
        branch: &mut Value,
        parts: &[&'s Value],
        names: Names,
    ) -> Result<(), String> {
        // Which properties count as evaluated depends on where among the parts the keyword stands.
        if parts.len() > 1 && parts.iter().any(|part| !is_any(&part["unevaluatedProperties"])) {
            self.note_unenforced("unevaluatedProperties");
        }
        let has_listed = entries(&branch["properties"]).next().is_some();
        let patterns: Vec<_> =
            parts.iter().flat_map(|&part| entries(&part["patternProperties"])).collect();
        self.meter.spend(patterns.len())?;
        if let ([(pattern, schema)], [_], Names::Any, false) =
            (&patterns[..], parts, &names, has_listed)
            && let [expression] = &self.pattern(pattern)?[..]
        {
            let schema = self.schema([*schema])?;
            branch["patternProperties"] =
                Value::from_iter([(format!("^(?:{expression})$"), schema)]);
            branch["additionalProperties"] = false.into();
            return Ok(());
        }
        if !patterns.is_empty() {
            self.note_unenforced("patternProperties");
        }
        let others = self.schema(schemas_of(parts, None))?;
        match names {
            Names::Listed(_) => branch["additionalProperties"] = false.into(),
            Names::Pattern(pattern) if !has_listed => {
                branch["patternProperties"] = Value::from_iter([(pattern, others)]);
                branch["additionalProperties"] = false.into();
            }
            names => {
                if matches!(names, Names::Pattern(_)) {
                    self.note_unenforced("propertyNames");
                }
                // Formats without JSON offer unlisted properties only if the schema speaks of them.
                let is_mentioned = |part: &&Value| !part["additionalProperties"].is_null();
                if !is_any(&others) || parts.iter().any(is_mentioned) {
                    branch["additionalProperties"] = others;
                }
            }
        }
        Ok(())
    }

    /// Adds the bounds on the number of properties that forbid something, and can be enforced.
    fn add_counts(&mut self, mut branch: Value, parts: &[&Value]) -> Result<Value, String> {
        let Bounds { min, max } = lengths(parts, "minProperties", "maxProperties")?;
        let listed = entries(&branch["properties"]).filter(|(_, schema)| **schema != false);
        let listed = listed.count() as u64;
        let required = required(&branch).count() as u64;
        let is_closed =
            branch["additionalProperties"] == false && branch["patternProperties"].is_null();
        if max.is_some_and(|max| max < min.max(required)) || (is_closed && listed < min) {
            return Ok(false.into());
        }
        let max = max.filter(|&max| !is_closed || max < listed);
        let can_count = listed == required
            || (is_closed
                && listed <= MAX_COUNTED_PROPERTIES
                && min <= required + 1
                && max.is_none_or(|max| max == required + 1));
        // A model may write one unlisted name twice, which a grammar counts as two.
        if min > required && (!can_count || min > required + 1) {
            self.note_unenforced("minProperties");
        }
        if min > required && can_count {
            branch["minProperties"] = min.into();
        }
        match max {
            Some(max) if can_count => branch["maxProperties"] = max.into(),
            Some(_) => self.note_unenforced("maxProperties"),
            None => {}
        }
        Ok(branch)
    }
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Gives the schemas that the parts have for a property, or with no `key` for any property that
/// none of them lists. A part with `patternProperties` counts only for the properties that it
/// lists.
fn schemas_of<'s>(parts: &[&'s Value], key: Option<&str>) -> Vec<&'s Value> {
    let own = |part: &'s Value| part["properties"].get(key?);
    let is_evaluated =
        parts.iter().any(|&part| own(part).is_some() || !part["additionalProperties"].is_null());
    let mut schemas = Vec::new();
    for &part in parts {
        match own(part) {
            Some(schema) => schemas.push(schema),
            None if entries(&part["patternProperties"]).next().is_some() => {}
            None if is_evaluated => schemas.push(&part["additionalProperties"]),
            None => schemas.push(&part["unevaluatedProperties"]),
        }
    }
    schemas
}
