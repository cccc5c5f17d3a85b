//! Validates a finished value against a schema that its grammar enforces only in part.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use jsonschema::{Draft, Keyword, PatternOptions, ValidationError, Validator};
use serde_json::{Value, json};

use super::cost::CostMeter;
use super::vocabulary::with_deep_stack;
use crate::json::schema::children;

/// The most objects that a schema may have. This also bounds how deep a compiler can recurse.
const MAX_OBJECTS: usize = 8192;

/// References may lead to one part of a value in exponentially many ways, so a check counts them.
const MAX_VISITS: usize = 200_000;
const MAX_STACK_BYTES: usize = 4 << 20;
const VISIT: &str = "x-covey-visit";

const REFERENCES: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];

const MAX_REGEX_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 100_000;

/// These estimate the memory of a validator: a fixed part, and a part for each byte of its schema,
/// for each pattern and for each byte of the value.
const VALIDATOR_BYTES: usize = 1 << 20;
const BYTES_PER_SCHEMA_BYTE: usize = 128;
const BYTES_PER_PATTERN: usize = 256 << 10;
const BYTES_PER_VALUE_BYTE: usize = 128;

/// A schema that finished values are checked against. It holds only the schema's text.
#[derive(Debug)]
pub struct SchemaCheck {
    /// The index of the tool whose arguments are checked. It is `None` for the check of the answer.
    pub tool: Option<usize>,
    schema: String,
    /// A keyword that the grammar leaves out.
    keyword: &'static str,
    /// Whether the validator may be asked where a violation is. Its error for a union holds those
    /// of all options, which references can multiply without bound.
    can_explain: bool,
}

impl SchemaCheck {
    /// Makes a check, and rejects a schema that no validator can be built from. It needs a deep
    /// stack.
    pub(super) fn new(
        tool: Option<usize>,
        schema: &Value,
        keyword: &'static str,
        meter: &mut CostMeter,
    ) -> Result<Self, String> {
        if count_objects(schema) > MAX_OBJECTS {
            return Err(format!("it has over {MAX_OBJECTS} objects"));
        }
        let check = Self {
            tool,
            schema: schema.to_string(),
            keyword,
            can_explain: !refers_in_union(schema, false),
        };
        meter.cover(check.memory_bytes(""))?;
        meter.spend(check.memory_bytes("") >> 10)?;
        check.validator(&Visits::from_here()).map(|_| check)
    }

    /// The memory that the check holds while it is not running.
    pub fn held_bytes(&self) -> usize {
        self.schema.len()
    }

    /// An upper estimate of the memory that checking a text takes.
    pub fn memory_bytes(&self, text: &str) -> usize {
        VALIDATOR_BYTES
            + BYTES_PER_SCHEMA_BYTE * self.schema.len()
            + BYTES_PER_PATTERN * self.schema.matches("\"pattern").count()
            + BYTES_PER_VALUE_BYTE * text.len()
    }

    /// Says how the JSON in a text breaks the schema, if it does.
    pub fn verify(&self, text: &str) -> Result<(), String> {
        let value: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let verdict = with_deep_stack(|| {
            let visits = Visits::from_here();
            let validator = self.validator(&visits)?;
            let is_valid = validator.is_valid(&value);
            if visits.count.load(Relaxed) > MAX_VISITS {
                return Err("its `$ref`s are too many to follow".into());
            }
            if is_valid {
                return Ok(());
            }
            if !self.can_explain {
                return Err(format!(
                    "it breaks a rule that cannot be enforced during generation, such as `{}`",
                    self.keyword
                ));
            }
            validator.validate(&value).map_err(|error| match error.instance_path().as_str() {
                "" => error.masked().to_string(),
                path => format!("at {path}, {}", error.masked()),
            })
        });
        verdict.map_err(|error| error.to_string())?
    }

    /// Builds a validator with the newest draft of JSON Schema that can read the schema, as the
    /// grammar does. No reference is ever fetched.
    fn validator(&self, visits: &Visits) -> Result<Validator, String> {
        let mut schema: Value =
            serde_json::from_str(&self.schema).map_err(|error| error.to_string())?;
        if let Some(keywords) = schema.as_object_mut() {
            keywords.shift_remove("$schema");
        }
        count_visits(&mut schema);
        let build = |draft| {
            let visits = visits.clone();
            let patterns = PatternOptions::fancy_regex()
                .backtrack_limit(MAX_BACKTRACKS)
                .size_limit(MAX_REGEX_BYTES)
                .dfa_size_limit(BYTES_PER_PATTERN / 2);
            jsonschema::options()
                .offline()
                .with_draft(draft)
                .should_validate_formats(false)
                .with_pattern_options(patterns)
                .with_keyword(VISIT, move |_, _, _| Ok(Box::new(visits.clone())))
                .build(&schema)
        };
        build(Draft::Draft202012).or_else(|error| {
            let older = build(Draft::Draft201909).or_else(|_| build(Draft::Draft4));
            older.map_err(|_| format!("at {}, {}", error.instance_path(), error.masked()))
        })
    }
}

/// A custom keyword that stands before each reference and counts the visits. Past the bound on
/// visits or on stack it fails, which ends the check.
#[derive(Clone)]
struct Visits {
    count: Arc<AtomicUsize>,
    stack_start: usize,
}

impl Visits {
    fn from_here() -> Self {
        Self { count: Arc::default(), stack_start: stack_position() }
    }
}

impl<'i> Keyword<'i> for Visits {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.is_valid(value) { Ok(()) } else { Err(ValidationError::custom(VISIT)) }
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        if self.stack_start.abs_diff(stack_position()) > MAX_STACK_BYTES {
            self.count.fetch_max(MAX_VISITS, Relaxed);
        }
        self.count.fetch_add(1, Relaxed) < MAX_VISITS
    }
}

fn stack_position() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

/// Moves each reference into an `allOf`, behind a visit.
fn count_visits(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(count_visits),
        Value::Object(keywords) => {
            keywords.values_mut().for_each(count_visits);
            for keyword in REFERENCES {
                if keywords.get(keyword).is_some_and(Value::is_string)
                    && let Some(reference) = keywords.shift_remove(keyword)
                    && let Value::Array(parts) = keywords.entry("allOf").or_insert(json!([]))
                {
                    parts.extend([json!({VISIT: true}), json!({keyword: reference})]);
                }
            }
        }
        _ => {}
    }
}

fn refers_in_union(schema: &Value, in_union: bool) -> bool {
    let Value::Object(keywords) = schema else {
        return children(schema).any(|child| refers_in_union(child, in_union));
    };
    keywords.iter().any(|(keyword, value)| {
        (in_union && REFERENCES.contains(&keyword.as_str()))
            || refers_in_union(value, in_union || keyword == "anyOf" || keyword == "oneOf")
    })
}

fn count_objects(value: &Value) -> usize {
    usize::from(value.is_object()) + children(value).map(count_objects).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(schema: &Value) -> Result<SchemaCheck, String> {
        with_deep_stack(|| SchemaCheck::new(None, schema, "not", &mut CostMeter::new(&|_| true)))
            .unwrap()
    }

    #[test]
    fn a_violation_is_reported_with_its_place_in_any_draft() {
        let set = json!({"type": "array", "uniqueItems": true});
        let tuple = json!({"items": [{"$ref": "#/definitions/set"}], "definitions": {"set": set}});
        let tuple = check(&tuple).unwrap();
        assert_eq!(tuple.verify("[[1, 2]]"), Ok(()));
        assert!(tuple.verify("[[1, 1]]").unwrap_err().starts_with("at /0, "));
    }

    #[test]
    fn a_reference_to_another_document_is_refused() {
        let problem = check(&json!({"not": {"$ref": "other.json"}})).unwrap_err();
        assert!(problem.contains("other.json"), "{problem}");
    }

    #[test]
    fn references_that_double_or_go_in_circles_end_the_check() {
        let twice = |n: usize| {
            let next = json!({"$ref": format!("#/$defs/{}", n + 1)});
            (n.to_string(), json!({"anyOf": [next, next]}))
        };
        let mut schema =
            json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..60).map(twice))});
        for last in [json!(false), json!({"type": "string", "$ref": "#"})] {
            schema["$defs"]["60"] = last;
            assert!(check(&schema).unwrap().verify("1").is_err());
        }
    }
}
