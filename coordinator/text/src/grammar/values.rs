//! Arguments that are not written in JSON: between tags, or in Gemma's notation.
//!
//! llguidance has already checked the schema. The grammar may allow less than the schema does, but
//! never more.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::Value;

use super::lark::{Lark, TEXT, quoted};
use super::schema::{UNIONS, required, standalone};
use crate::markup::formats::{GEMMA_QUOTE, Tags};
use crate::markup::values::{Branch, branches, listed, resolve};

/// A part that has references takes a copy of its whole schema, so a grammar can far outgrow it.
const MAX_GRAMMAR_BYTES: usize = 4 << 20;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const BOUNDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const FREE_KEY: &str = "/[a-zA-Z_][a-zA-Z0-9_.-]*/";

/// The schema that allows anything.
static ANY: Value = Value::Null;

struct Member<'s> {
    key: &'s str,
    schema: &'s Value,
    is_required: bool,
}

/// Writes the grammar of one tool's arguments.
pub(super) struct Arguments<'a, 'l, 's> {
    lark: &'a mut Lark<'l>,
    root: &'s Value,
    /// The rule of each schema so far, by its address, since a schema may contain itself.
    rules: HashMap<*const Value, String>,
}

impl<'a, 'l, 's> Arguments<'a, 'l, 's> {
    pub fn new(lark: &'a mut Lark<'l>, root: &'s Value) -> Self {
        Self { lark, root, rules: HashMap::new() }
    }

    pub fn tagged(mut self, tags: &Tags) -> Result<String, String> {
        let schema = resolve(self.root, self.root);
        let Some(members) = members(schema)? else {
            let value = self.tagged_value(tags, &schema["additionalProperties"])?;
            return Ok(format!("({} {FREE_KEY} {value})*", self.lark.literal(tags.key[0])));
        };
        let mut items = Vec::new();
        for Member { key, schema, is_required } in members {
            let key = self.lark.literal(&format!("{}{key}", tags.key[0]));
            let value = self.tagged_value(tags, schema)?;
            items.push(format!("({key} {value}){}", if is_required { "" } else { "?" }));
            if self.lark.len() > MAX_GRAMMAR_BYTES {
                return Err("too many of its `properties` have a `$ref`".into());
            }
        }
        Ok(items.join(" "))
    }

    /// All that follows a key. A value that may be a string is one terminal, since nothing says
    /// what it is until it ends.
    fn tagged_value(&mut self, tags: &Tags, schema: &'s Value) -> Result<String, String> {
        let (mut texts, mut words) = (Vec::new(), Vec::new());
        for Branch { ty, schema } in branches(schema, self.root) {
            let is_bounded = BOUNDS.iter().any(|keyword| schema.get(keyword).is_some());
            match ty {
                None | Some("string") => texts.push(text(schema)?),
                _ if is_bounded || listed(schema).is_some() && ty != Some("null") => {}
                Some("null") => words.push(r#""null""#),
                Some("boolean") => words.push("/true|false/"),
                Some("integer" | "number") => words.push("/0|-?[1-9][0-9]{0,14}/"),
                Some(_) => {}
            }
        }
        let close = tags.value[1].trim_end();
        let mut ways = Vec::new();
        if texts.is_empty() {
            let json = self.lark.json(&standalone(schema, self.root));
            ways.push((false, format!("{json} {}", self.lark.literal(close))));
        } else {
            ways.push((true, self.lark.until(&texts.join(" | "), close)));
            ways.extend(
                (!words.is_empty()).then(|| (false, self.lark.until(&words.join(" | "), close))),
            );
        }
        let way = |(is_string, value): (bool, String)| {
            let attribute =
                if tags.typed { format!(r#" string="{is_string}""#) } else { String::new() };
            let (after_key, open) = (self.lark.marker(tags.key[1]), attribute + tags.value[0]);
            format!(r#"{after_key} {} {value} "\n"?"#, self.lark.literal(&open))
        };
        let ways: Vec<_> = ways.into_iter().map(way).collect();
        Ok(self.lark.rule(&ways.join(" | ")))
    }

    pub fn gemma(mut self) -> Result<String, String> {
        self.gemma_object(resolve(self.root, self.root))
    }

    fn gemma_value(&mut self, schema: &'s Value) -> Result<String, String> {
        let schema = Some(resolve(schema, self.root)).filter(|it| it.is_object()).unwrap_or(&ANY);
        if let Some(rule) = self.rules.get(&std::ptr::from_ref(schema)) {
            return Ok(rule.clone());
        }
        let rule = self.lark.new_name();
        self.rules.insert(schema, rule.clone());
        let mut ways = Vec::new();
        for Branch { ty, schema } in branches(schema, self.root) {
            for ty in ty.as_ref().map_or(&TYPES[..], std::slice::from_ref) {
                ways.push(match *ty {
                    "string" => {
                        let content = self.lark.until(&text(schema)?, GEMMA_QUOTE);
                        format!("{} {content}", self.lark.literal(GEMMA_QUOTE))
                    }
                    "array" => self.gemma_array(schema)?,
                    "object" => self.gemma_object(schema)?,
                    _ => {
                        refuse(schema, &[])?;
                        let mut scalar =
                            Value::Object(schema.as_object().cloned().unwrap_or_default());
                        scalar["type"] = (*ty).into();
                        self.lark.compact_json(&standalone(&scalar, self.root))
                    }
                });
            }
        }
        self.lark.define(&rule, &ways.join(" | "));
        Ok(rule)
    }

    fn gemma_array(&mut self, schema: &'s Value) -> Result<String, String> {
        refuse(schema, &["prefixItems", "additionalItems", "enum", "const"])?;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        if most == Some(0) || schema["items"] == false || schema["items"].is_array() && least == 0 {
            return Ok(r#""[" "]""#.into());
        }
        refuse(schema, if schema["items"].is_array() { &["items"] } else { &[] })?;
        let item = self.gemma_value(&schema["items"])?;
        let more = match most {
            Some(1) => String::new(),
            _ => {
                format!(r#"("," {item}){}"#, count(least.saturating_sub(1), most.map(|it| it - 1)))
            }
        };
        Ok(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    fn gemma_object(&mut self, schema: &'s Value) -> Result<String, String> {
        let Some(mut members) = members(schema)? else {
            let entry =
                format!(r#"{FREE_KEY} ":" {}"#, self.gemma_value(&schema["additionalProperties"])?);
            return Ok(format!(r#""{{" ({entry} ("," {entry})*)? "}}""#));
        };
        // Gemma's template sorts them, so this is the order that the model knows.
        members.sort_by_key(|member| member.key.to_lowercase());
        // The members from here on: with nothing before them, and after another.
        let empty = self.lark.rule("");
        let (mut first, mut later) = (empty.clone(), empty);
        for Member { key, schema, is_required } in members.into_iter().rev() {
            let entry = format!("{} {}", quoted(&format!("{key}:")), self.gemma_value(schema)?);
            let (skipped, optional) =
                if is_required { (String::new(), "") } else { (format!("| {first}"), "?") };
            first = self.lark.rule(&format!("{entry} {later} {skipped}"));
            later = self.lark.rule(&format!(r#"("," {entry}){optional} {later}"#));
        }
        Ok(format!(r#""{{" {first} "}}""#))
    }
}

/// The members that an object will have, or none if the model names them.
fn members(schema: &Value) -> Result<Option<Vec<Member<'_>>>, String> {
    refuse(schema, &["patternProperties", "minProperties", "maxProperties", "enum", "const"])?;
    let (listed, others) = (schema["properties"].as_object(), &schema["additionalProperties"]);
    let unlisted = required(schema).filter(|&key| schema["properties"].get(key).is_none());
    let all = listed.into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let mut members = Vec::new();
    for (key, own) in all.filter(|it| *it.1 != false).chain(unlisted.map(|key| (key, others))) {
        if key.trim() != key || key.is_empty() || key.contains(|c| "<>\"{}[],:\n".contains(c)) {
            return Err(format!("{key:?} among its `properties` cannot be written in a call"));
        }
        members.push(Member {
            key,
            schema: own,
            is_required: required(schema).any(|it| it == key),
        });
    }
    let is_open = others.is_object() || *others == true || (others.is_null() && listed.is_none());
    Ok(Some(members).filter(|members| !members.is_empty() || !is_open))
}

/// The regular expression of a string that is written as it is.
fn text(schema: &Value) -> Result<String, String> {
    refuse(schema, &["format"])?;
    let mut parts = vec![TEXT.to_owned()];
    if let Some(values) = listed(schema) {
        let texts: Vec<_> = values.iter().filter_map(Value::as_str).map(quoted).collect();
        parts.push(format!("({})", texts.join(" | ")));
    }
    let (least, most) = (schema["minLength"].as_u64(), schema["maxLength"].as_u64());
    if least.or(most).is_some() {
        parts.push(format!("/(?s:.){}/", count(least.unwrap_or(0), most)));
    }
    if let Some(pattern) = schema["pattern"].as_str() {
        let (before, rest) = pattern.strip_prefix('^').map_or((TEXT, pattern), |rest| ("", rest));
        let anchored = rest.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let (after, rest) = anchored.map_or((TEXT, rest), |rest| ("", rest));
        parts.push(format!("({before} /(?:{})/ {after})", regex_to_lark(rest, "dw")));
    }
    Ok(format!("({})", parts[usize::from(parts.len() > 1)..].join(" & ")))
}

fn count(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// Refuses these keywords, and unions that `branches` has left standing.
fn refuse(schema: &Value, keywords: &[&str]) -> Result<(), String> {
    match keywords.iter().chain(&UNIONS).find(|&keyword| schema.get(keyword).is_some()) {
        Some(keyword) => Err(format!("`{keyword}` cannot be enforced in this model's tool format")),
        None => Ok(()),
    }
}
