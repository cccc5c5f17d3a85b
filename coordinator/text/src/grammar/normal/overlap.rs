//! Whether the options of a `oneOf` exclude each other, so that it means the same as `anyOf`.

use serde_json::Value;

use super::resolved;
use crate::json::schema::required;

/// After this many comparisons in one schema, an overlap is assumed.
const MAX_COMPARISONS: usize = 200_000;

/// How deep in an object the property that tells two options apart may lie.
const MAX_LEVELS: usize = 2;

/// Whether two options of any union may allow the same value. Each union is a list of options, and
/// each option a list of branches.
pub(super) fn may_overlap(unions: &[Vec<Vec<Value>>], definitions: &[Value]) -> bool {
    let mut comparison = Comparison { definitions, count: 0 };
    unions.iter().any(|options| {
        options.iter().enumerate().any(|(index, option)| {
            option.iter().any(|one| {
                let mut others = options[..index].iter().flatten();
                others.any(|other| comparison.schemas_overlap(one, other, MAX_LEVELS))
            })
        })
    })
}

struct Comparison<'d> {
    definitions: &'d [Value],
    count: usize,
}

impl Comparison<'_> {
    fn schemas_overlap(&mut self, one: &Value, other: &Value, levels: usize) -> bool {
        let definitions = self.definitions;
        resolved(one, definitions).any(|one| {
            resolved(other, definitions).any(|other| self.branches_overlap(one, other, levels))
        })
    }

    fn branches_overlap(&mut self, one: &Value, other: &Value, levels: usize) -> bool {
        let types = [one, other].map(|branch| match branch["type"].as_str() {
            Some("integer") => Some("number"),
            ty => ty,
        });
        let [Some(ty), Some(other_type)] = types else { return true };
        if self.is_spent(1) {
            return true;
        }
        if ty != other_type {
            return false;
        }
        if let (Some(values), Some(others)) = (one["enum"].as_array(), other["enum"].as_array()) {
            let is_same =
                |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
            return self.is_spent(values.len() * others.len())
                || values.iter().any(|value| others.iter().any(|other| is_same(value, other)));
        }
        if ty != "object" || levels == 0 {
            return true;
        }
        required(one).chain(required(other)).all(|key| {
            let [mine, theirs] = [one, other].map(|branch| match branch["properties"].get(key) {
                Some(schema) => schema,
                None if branch["patternProperties"].is_null() => &branch["additionalProperties"],
                None => &Value::Null,
            });
            self.is_spent(1) || self.schemas_overlap(mine, theirs, levels - 1)
        })
    }

    fn is_spent(&mut self, comparisons: usize) -> bool {
        self.count += comparisons;
        self.count > MAX_COMPARISONS
    }
}
