//! The keywords of arrays.

use serde_json::{Value, json};

use super::{Bounds, Normalizer, is_any, lengths};

pub(super) const KEYWORDS: [&str; 8] = [
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
];

/// What one schema says of an array's items.
struct Items<'s> {
    prefix: &'s [Value],
    rest: &'s Value,
}

impl<'s> Items<'s> {
    /// Before the draft of 2020, a tuple was a list under `items`.
    fn of(part: &'s Value) -> Self {
        match &part["items"] {
            Value::Array(prefix) => Self { prefix, rest: &part["additionalItems"] },
            rest => {
                Self { prefix: part["prefixItems"].as_array().map_or(&[], Vec::as_slice), rest }
            }
        }
    }
}

impl<'s> Normalizer<'s, '_, '_> {
    pub(super) fn array(&mut self, parts: &[&'s Value]) -> Result<Value, String> {
        let Bounds { min, mut max } = lengths(parts, "minItems", "maxItems")?;
        let all: Vec<_> = parts.iter().copied().map(Items::of).collect();
        let mut prefix = Vec::new();
        for index in 0..all.iter().map(|items| items.prefix.len()).max().unwrap_or(0) {
            self.meter.spend(parts.len())?;
            let item = |items: &Items<'s>| items.prefix.get(index).unwrap_or(items.rest);
            prefix.push(self.schema(all.iter().map(item))?);
        }
        let is_evaluated = all.iter().any(|items| !items.rest.is_null());
        let unevaluated_parts = if is_evaluated { &[] } else { parts };
        let unevaluated = unevaluated_parts.iter().map(|&part| &part["unevaluatedItems"]);
        let rest = self.schema(all.iter().map(|items| items.rest).chain(unevaluated))?;
        if let Some(end) = prefix.iter().chain([&rest]).position(|item| *item == false) {
            max = Some(max.map_or(end as u64, |max| max.min(end as u64)));
        }
        if max.is_some_and(|max| max < min) {
            return Ok(false.into());
        }
        for part in parts {
            if part["uniqueItems"] == true && max.is_none_or(|max| max > 1) {
                self.note_unenforced("uniqueItems");
            }
            let is_unbounded = part["minContains"] == 0 && part["maxContains"].is_null();
            if !part["contains"].is_null() && !is_unbounded {
                self.note_unenforced("contains");
            }
            // Which items count as evaluated depends on where among the parts the keyword stands.
            if parts.len() > 1 && !is_any(&part["unevaluatedItems"]) {
                self.note_unenforced("unevaluatedItems");
            }
        }
        let mut branch = json!({"type": "array"});
        if min > 0 {
            branch["minItems"] = min.into();
        }
        if let Some(max) = max {
            branch["maxItems"] = max.into();
            prefix.truncate(max as usize);
        }
        if !prefix.is_empty() {
            branch["prefixItems"] = prefix.into();
        }
        branch["items"] = rest;
        Ok(branch)
    }
}
