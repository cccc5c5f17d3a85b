//! Rewrites any JSON schema in a small normal form, which every writer of grammars can follow.
//!
//! llguidance multiplies out `allOf` and unions with no bound on its memory, and refuses a schema
//! for one keyword that it lacks. Here that work is metered, and nothing is left to intersect.
//!
//! A schema in normal form is `false`, `{}`, one branch, or an `anyOf` of branches. A branch has
//! one `type` and that type's keywords, or is a `$ref` to such a branch in the root's `$defs`. The
//! form may allow less than its source. Where it may allow more, it names the keyword that it
//! dropped.
//!
//! - `scalars`, `arrays`, `objects`: the keywords of each type.
//! - `overlap`: whether the branches of a `oneOf` exclude each other.

mod arrays;
mod objects;
mod overlap;
mod scalars;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Value, json};

use super::cost::CostMeter;
use crate::json::schema::{listed, target};

/// Once unions under one `allOf` have given this many combinations, the rest are left out.
const MAX_COMBINATIONS: usize = 32;

/// The most distinct objects and arrays that a schema may have. A compiler may recurse through all
/// of them.
const MAX_DEFINITIONS: usize = 2048;

/// How deeply references and unions may be nested.
const MAX_DEPTH: usize = 4096;

/// A longer `enum` is defined once, however often it is used.
const MAX_INLINE_VALUES: usize = 16;

const DEFINITIONS: &str = "#/$defs/";

const TYPES: [&str; 7] = ["null", "boolean", "number", "integer", "string", "array", "object"];

/// How much of a schema its grammar is to enforce.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strictness {
    Full,
    /// Patterns and the bounds of numbers are dropped, since the lexer could not take them.
    Structure,
}

pub(super) struct Normal {
    pub schema: Value,
    /// A keyword of the source that a value of `schema` may still break.
    pub unenforced: Option<&'static str>,
}

pub(super) fn normalize(
    root: &Value,
    strictness: Strictness,
    meter: &mut CostMeter,
) -> Result<Normal, String> {
    let mut normalizer = Normalizer {
        root,
        strictness,
        meter,
        definitions: Vec::new(),
        defined: HashMap::new(),
        exclusive: Vec::new(),
        unenforced: None,
        depth: 0,
    };
    let mut schema = normalizer.schema([root])?;
    if schema == false {
        return Err("no value satisfies it".into());
    }
    let Normalizer { definitions, exclusive, mut unenforced, .. } = normalizer;
    if overlap::may_overlap(&exclusive, &definitions) {
        unenforced.get_or_insert("oneOf");
    }
    let named = definitions.into_iter().enumerate();
    schema["$defs"] = named.map(|(index, branch)| (index.to_string(), branch)).collect();
    Ok(Normal { schema, unenforced })
}

struct Normalizer<'s, 'm, 'a> {
    root: &'s Value,
    strictness: Strictness,
    meter: &'m mut CostMeter<'a>,
    /// A definition is null while it is being written.
    definitions: Vec<Value>,
    /// The definition of each type under each list of parts, which are known by their addresses.
    defined: HashMap<(&'static str, Vec<*const Value>), usize>,
    /// The branches of each option of each `oneOf`.
    exclusive: Vec<Vec<Vec<Value>>>,
    unenforced: Option<&'static str>,
    depth: usize,
}

/// Schemas that one value must satisfy together.
#[derive(Clone, Default)]
struct Conjunction<'s> {
    /// The schemas, whose `$ref`, `allOf`, `anyOf` and `oneOf` have been read already.
    parts: Vec<&'s Value>,
    unions: VecDeque<Union<'s>>,
    seen: HashSet<*const Value>,
    is_false: bool,
}

#[derive(Clone)]
struct Union<'s> {
    options: &'s [Value],
    is_exclusive: bool,
    /// Whether this union is read again for each option of another one.
    is_crossed: bool,
}

impl<'s> Normalizer<'s, '_, '_> {
    /// Gives the normal form of the intersection of `schemas`.
    fn schema(&mut self, schemas: impl IntoIterator<Item = &'s Value>) -> Result<Value, String> {
        let mut conjunction = Conjunction::default();
        for schema in schemas {
            self.add(&mut conjunction, schema)?;
        }
        let mut branches = Vec::new();
        self.distribute(conjunction, &mut branches)?;
        Ok(match branches.len() {
            _ if branches.iter().any(is_any) => json!({}),
            0 => false.into(),
            1 => branches.swap_remove(0),
            _ => Value::from_iter([("anyOf", branches)]),
        })
    }

    fn add(&mut self, conjunction: &mut Conjunction<'s>, schema: &'s Value) -> Result<(), String> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) | Value::Null => {
                conjunction.is_false |= *schema == false;
                return Ok(());
            }
            _ => return Err("each schema in it must be an object, true or false".into()),
        };
        self.meter.spend(1 + keywords.len() / 4)?;
        if !conjunction.seen.insert(schema) {
            return Ok(());
        }
        self.descend()?;
        for (keyword, value) in keywords.iter().filter(|(_, value)| !value.is_null()) {
            match keyword.as_str() {
                "$ref" => self.add(conjunction, self.target(value)?)?,
                "allOf" => {
                    for part in list(keyword, value)? {
                        self.add(conjunction, part)?;
                    }
                }
                "anyOf" | "oneOf" => conjunction.unions.push_back(Union {
                    options: list(keyword, value)?,
                    is_exclusive: keyword == "oneOf",
                    is_crossed: false,
                }),
                // A part takes its place here, so that properties keep the order of the text.
                "properties" => conjunction.parts.push(schema),
                "not" if is_any(value) => conjunction.is_false = true,
                _ => self.unenforced = self.unenforced.or(unenforceable_keyword(schema, keyword)),
            }
        }
        if schema["properties"].is_null() {
            conjunction.parts.push(schema);
        }
        self.depth -= 1;
        Ok(())
    }

    fn descend(&mut self) -> Result<(), String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("`$ref` leads to over {MAX_DEPTH} levels"));
        }
        Ok(())
    }

    fn target(&self, reference: &Value) -> Result<&'s Value, String> {
        target(reference, self.root)
            .ok_or_else(|| format!("`$ref` {reference} is not in the schema"))
    }

    /// Adds the branches of a conjunction, taking each option of each union in turn.
    fn distribute(
        &mut self,
        mut conjunction: Conjunction<'s>,
        branches: &mut Vec<Value>,
    ) -> Result<(), String> {
        if conjunction.is_false {
            return Ok(());
        }
        let Some(union) = conjunction.unions.pop_front() else {
            return self.merge(&conjunction.parts, branches);
        };
        for other in &mut conjunction.unions {
            other.is_crossed = true;
        }
        self.descend()?;
        let first = branches.len();
        let mut options = Vec::new();
        for option in union.options {
            if union.is_crossed && branches.len() > first && branches.len() >= MAX_COMBINATIONS {
                if union.is_exclusive {
                    self.note_unenforced("oneOf");
                }
                break;
            }
            self.meter.spend(1 + conjunction.seen.len() / 8)?;
            let mut chosen = conjunction.clone();
            self.add(&mut chosen, option)?;
            let start = branches.len();
            self.distribute(chosen, branches)?;
            if union.is_exclusive {
                self.meter.spend(branches[start..].iter().map(size).sum())?;
                options.push(branches[start..].to_vec());
            }
        }
        if options.len() > 1 {
            self.exclusive.push(options);
        }
        self.depth -= 1;
        Ok(())
    }

    /// Adds a branch for each type that all parts allow.
    fn merge(&mut self, parts: &[&'s Value], branches: &mut Vec<Value>) -> Result<(), String> {
        self.meter.spend(1 + parts.len() / 2)?;
        let mut types = TYPES.to_vec();
        for part in parts {
            let allowed = read_types(&part["type"])?;
            let forbidden = forbidden_types(&part["not"]).unwrap_or_default();
            types.retain(|ty| allowed.contains(ty) && !forbidden.contains(ty));
        }
        let is_free = |ty: &&str| !parts.iter().any(|part| concerns(part, ty));
        if types == TYPES && types.iter().all(is_free) {
            branches.push(json!({}));
            return Ok(());
        }
        if types.contains(&"number") {
            types.retain(|&ty| ty != "integer");
        }
        for ty in types {
            let parts: Vec<_> = parts.iter().copied().filter(|part| concerns(part, ty)).collect();
            let branch = self.shared_branch(ty, &parts)?;
            branches.extend((branch != false).then_some(branch));
        }
        Ok(())
    }

    /// Writes a branch. A large one is defined once and referred to, which also ends the recursion
    /// of a schema that contains itself.
    fn shared_branch(&mut self, ty: &'static str, parts: &[&'s Value]) -> Result<Value, String> {
        let is_long = |values: &[Value]| values.len() > MAX_INLINE_VALUES;
        let is_large =
            |part: &&Value| listed(part).map_or(matches!(ty, "array" | "object"), is_long);
        if !parts.iter().any(is_large) {
            return self.branch(ty, parts);
        }
        let key = (ty, parts.iter().map(|&part| std::ptr::from_ref(part)).collect());
        let next = self.definitions.len();
        let index = *self.defined.entry(key).or_insert(next);
        if index == next {
            if index == MAX_DEFINITIONS {
                return Err(format!("it has over {MAX_DEFINITIONS} kinds of objects and arrays"));
            }
            self.definitions.push(Value::Null);
            self.descend()?;
            self.definitions[index] = self.branch(ty, parts)?;
            self.depth -= 1;
        }
        Ok(match self.definitions[index] {
            Value::Bool(_) => false.into(),
            _ => json!({"$ref": format!("{DEFINITIONS}{index}")}),
        })
    }

    fn branch(&mut self, ty: &'static str, parts: &[&'s Value]) -> Result<Value, String> {
        let values = self.common_values(ty, parts)?;
        let mut branch = match (ty, &values) {
            (_, Some(values)) if values.is_empty() => false.into(),
            ("string", _) => self.string(parts, values.is_some())?,
            ("number" | "integer", _) => self.number(ty, parts)?,
            ("array", None) => self.array(parts)?,
            ("object", None) => self.object(parts)?,
            _ => {
                let is_used = |keyword: &&&str| parts.iter().any(|part| !part[**keyword].is_null());
                self.unenforced = self.unenforced.or(keywords(ty).iter().find(is_used).copied());
                json!({"type": ty})
            }
        };
        if let Some(values) = values
            && branch != false
        {
            branch["enum"] = values.into();
        }
        self.meter.spend(2)?;
        Ok(branch)
    }

    /// Gives the values of a type that every `enum` and `const` of the parts has, or `None` if no
    /// part has either keyword.
    fn common_values(&mut self, ty: &str, parts: &[&Value]) -> Result<Option<Vec<Value>>, String> {
        let mut lists = parts.iter().flat_map(|part| {
            let constant = part.get("const").map(std::slice::from_ref);
            constant.into_iter().chain(part["enum"].as_array().map(Vec::as_slice))
        });
        let Some(first) = lists.next() else { return Ok(None) };
        let mut values: Vec<_> = first.iter().filter(|value| has_type(value, ty)).collect();
        let values_size: usize = values.iter().copied().map(size).sum();
        self.meter.spend(values_size + first.len() / 64)?;
        for list in lists {
            self.meter.spend(values_size * list.len() / 64)?;
            values.retain(|value| list.contains(value));
        }
        Ok(Some(values.into_iter().cloned().collect()))
    }

    fn note_unenforced(&mut self, keyword: &'static str) {
        self.unenforced.get_or_insert(keyword);
    }
}

/// The keywords that constrain values of one type, and no others.
fn keywords(ty: &str) -> &'static [&'static str] {
    match ty {
        "string" => &scalars::STRING_KEYWORDS,
        "number" | "integer" => &scalars::NUMBER_KEYWORDS,
        "array" => &arrays::KEYWORDS,
        "object" => &objects::KEYWORDS,
        _ => &[],
    }
}

fn concerns(part: &Value, ty: &str) -> bool {
    listed(part).is_some() || keywords(ty).iter().any(|&keyword| !part[keyword].is_null())
}

/// Gives the keyword back if it forbids something in a way that no grammar can follow.
fn unenforceable_keyword(schema: &Value, keyword: &str) -> Option<&'static str> {
    let value = &schema[keyword];
    let has_entries = || value.as_object().is_some_and(|entries| !entries.is_empty());
    match keyword {
        "not" if *value != false && forbidden_types(value).is_none() => Some("not"),
        "if" if !is_any(&schema["then"]) || !is_any(&schema["else"]) => Some("if"),
        "dependencies" if has_entries() => Some("dependencies"),
        "dependentRequired" if has_entries() => Some("dependentRequired"),
        "dependentSchemas" if has_entries() => Some("dependentSchemas"),
        "$dynamicRef" => Some("$dynamicRef"),
        "$recursiveRef" => Some("$recursiveRef"),
        _ => None,
    }
}

/// Gives the types that a `not` forbids, if it does nothing else. A grammar cannot forbid only one
/// of numbers and integers.
fn forbidden_types(not: &Value) -> Option<Vec<&'static str>> {
    not.as_object().filter(|keywords| keywords.len() == 1 && !not["type"].is_null())?;
    let types = read_types(&not["type"]).ok()?;
    (types.contains(&"number") == types.contains(&"integer")).then_some(types)
}

fn read_types(value: &Value) -> Result<Vec<&'static str>, String> {
    let names = match value {
        Value::Null => return Ok(TYPES.to_vec()),
        Value::Array(names) => names,
        name => std::slice::from_ref(name),
    };
    if names.len() > TYPES.len() || names.iter().any(|name| TYPES.iter().all(|ty| name != ty)) {
        return Err(format!("`type` must be among {}", TYPES.join(", ")));
    }
    let is_named =
        |ty: &&str| names.iter().any(|name| name == ty || (name == "number" && *ty == "integer"));
    Ok(TYPES.into_iter().filter(is_named).collect())
}

fn has_type(value: &Value, ty: &str) -> bool {
    match value {
        Value::Null => ty == "null",
        Value::Bool(_) => ty == "boolean",
        Value::Number(_) if ty == "integer" => value.as_f64().is_some_and(|n| n.fract() == 0.0),
        Value::Number(_) => ty == "number",
        Value::String(_) => ty == "string",
        Value::Array(_) => ty == "array",
        Value::Object(_) => ty == "object",
    }
}

/// Whether a schema is absent, `true` or `{}`.
fn is_any(schema: &Value) -> bool {
    schema.is_null() || *schema == true || schema.as_object().is_some_and(|all| all.is_empty())
}

fn list<'v>(keyword: &str, value: &'v Value) -> Result<&'v [Value], String> {
    value.as_array().map(Vec::as_slice).ok_or_else(|| format!("`{keyword}` must be an array"))
}

/// The inclusive bounds on a length or a count.
struct Bounds {
    min: u64,
    max: Option<u64>,
}

/// Gives the tightest bounds that the parts put on a length, under these two keywords.
fn lengths(parts: &[&Value], min_keyword: &str, max_keyword: &str) -> Result<Bounds, String> {
    let read = |keyword: &str| -> Result<Vec<u64>, String> {
        let given = parts.iter().map(|part| &part[keyword]).filter(|value| !value.is_null());
        let whole = |value: &Value| value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0);
        let counts: Option<_> = given.map(|value| whole(value).map(|n| n as u64)).collect();
        counts.ok_or_else(|| format!("`{keyword}` must be an integer of 0 or more"))
    };
    // No output is as long as a bound that passes 32 bits.
    let max = read(max_keyword)?.into_iter().min().filter(|&max| max < i32::MAX as u64);
    Ok(Bounds { min: read(min_keyword)?.into_iter().max().unwrap_or(0), max })
}

/// The cost of copying a value, in the meter's steps.
fn size(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 128,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(members) => {
            members.iter().map(|(key, value)| key.len() / 128 + size(value)).sum()
        }
        _ => 0,
    }
}

/// The branches of a schema in normal form, with its references followed.
fn resolved<'v>(schema: &'v Value, definitions: &'v [Value]) -> impl Iterator<Item = &'v Value> {
    let branches = schema["anyOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice);
    branches.iter().filter(|&branch| *branch != false).map(|branch| {
        let index = branch["$ref"].as_str().and_then(|name| name.strip_prefix(DEFINITIONS));
        index.and_then(|index| definitions.get(index.parse::<usize>().ok()?)).unwrap_or(branch)
    })
}
