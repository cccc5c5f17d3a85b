//! The grammar of arguments that are not written in JSON: between tags, or in Gemma's notation.
//!
//! The schema is in normal form. The grammar may allow less than the schema does. Where it may
//! allow more, it notes the keyword that it leaves out.

use std::collections::{HashMap, HashSet};

use llguidance::regex_to_lark;
use serde_json::Value;

use super::lark::{Lark, TEXT, quoted};
use super::schema::{Schema, standalone, unlisted};
use crate::json::literal::GEMMA_QUOTE;
use crate::json::schema::{Branch, branches, listed, required, resolve};
use crate::markup::formats::Tags;

const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
const FREE_KEY: &str = "/[a-zA-Z0-9_][a-zA-Z0-9_.-]*/";
const INTEGER: &str = "/0|-?[1-9][0-9]{0,14}/";
const FRACTION: &str = r"/-?(0|[1-9][0-9]{0,14})\.[0-9]{1,15}/";

/// The schema that allows anything.
static ANY: Value = Value::Null;

struct Member<'s> {
    key: &'s str,
    schema: &'s Value,
    is_required: bool,
}

/// One form that a value between tags may take.
struct TaggedValue {
    is_string: bool,
    /// The grammar of the value and its closing tag.
    value: String,
}

/// Writes the grammar of one tool's arguments.
pub(super) struct Arguments<'a, 'l, 's> {
    lark: &'a mut Lark<'l>,
    schema: &'s Schema<'s>,
    root: &'s Value,
    /// The characters that the format cannot write in a key.
    reserved: &'static [char],
    /// The rule of each branch so far, by its address, since a schema may contain itself.
    rules: HashMap<*const Value, String>,
}

impl<'a, 'l, 's> Arguments<'a, 'l, 's> {
    pub fn new(lark: &'a mut Lark<'l>, schema: &'s Schema<'s>) -> Self {
        Self {
            lark,
            schema,
            root: &schema.normal,
            reserved: &['<', '>', '"', '\n'],
            rules: HashMap::new(),
        }
    }

    pub fn tagged(mut self, tags: &Tags) -> Result<String, String> {
        let objects = branches(self.root, self.root);
        // A parser types an argument by its name alone, whichever branch it is written under.
        if objects.len() > 1 && !tags.typed {
            self.schema.note_unenforced("anyOf");
        }
        let alternatives = objects.iter().map(|object| {
            let members = self.tagged_object(tags, object.schema)?;
            Ok(self.lark.rule(&members))
        });
        let alternatives = alternatives.collect::<Result<Vec<_>, String>>()?;
        Ok(self.lark.rule(&alternatives.join(" | ")))
    }

    fn tagged_object(&mut self, tags: &Tags, schema: &'s Value) -> Result<String, String> {
        let Some(members) = self.members(schema)? else {
            let key = self.free_key(schema);
            let value = self.tagged_value(tags, unlisted(schema).schema)?;
            let min = u64::from(!schema["minProperties"].is_null());
            let entry = format!("{} {key} {value}", self.lark.literal(tags.key.open));
            return Ok(format!("({entry}){}", count(min, None)));
        };
        let mut items = Vec::new();
        for Member { key, schema, is_required } in members {
            let key = self.lark.literal(&format!("{}{key}", tags.key.open));
            let value = self.tagged_value(tags, schema)?;
            items.push(format!("({key} {value}){}", if is_required { "" } else { "?" }));
            self.lark.check_size()?;
        }
        Ok(items.join(" "))
    }

    /// Writes everything that follows a key. A value that may be a string is one terminal, since
    /// its type is not known until it ends.
    fn tagged_value(&mut self, tags: &Tags, schema: &'s Value) -> Result<String, String> {
        let mut texts = Vec::new();
        let mut words = Vec::new();
        let mut has_constrained_values = false;
        for Branch { ty, schema } in branches(schema, self.root) {
            let is_plain = schema.as_object().is_none_or(|keywords| keywords.len() == 1);
            match (ty, listed(schema)) {
                (None | Some("string"), _) => {
                    texts.push(text(schema));
                    continue;
                }
                (Some("null"), _) => words.push(quoted("null")),
                (_, Some(values)) => {
                    words.extend(values.iter().map(|value| quoted(&value.to_string())));
                }
                (Some("boolean"), _) => words.push("/true|false/".into()),
                (Some("integer"), _) => words.push(INTEGER.into()),
                (Some("number"), _) => words.extend([INTEGER, FRACTION].map(String::from)),
                (Some(_), _) => {}
            }
            has_constrained_values |= !is_plain;
        }
        let close = tags.value.close.trim_end();
        let mut alternatives = Vec::new();
        if texts.is_empty() {
            let json = self.lark.json(&standalone(schema, self.root));
            alternatives.push(TaggedValue {
                is_string: false,
                value: format!("{json} {}", self.lark.literal(close)),
            });
        } else {
            // Text that reads as a value of another type is taken for one, whatever its bounds.
            if has_constrained_values {
                self.schema.note_unenforced("anyOf");
            }
            alternatives.push(TaggedValue {
                is_string: true,
                value: self.lark.until(&texts.join(" | "), close),
            });
            if !words.is_empty() {
                alternatives.push(TaggedValue {
                    is_string: false,
                    value: self.lark.until(&words.join(" | "), close),
                });
            }
        }
        let alternative = |TaggedValue { is_string, value }| {
            let attribute =
                if tags.typed { format!(r#" string="{is_string}""#) } else { String::new() };
            let after_key = self.lark.marker(tags.key.close);
            let open = attribute + tags.value.open;
            format!(r#"{after_key} {} {value} "\n"?"#, self.lark.literal(&open))
        };
        let alternatives: Vec<_> = alternatives.into_iter().map(alternative).collect();
        Ok(self.lark.rule(&alternatives.join(" | ")))
    }

    pub fn gemma(mut self) -> Result<String, String> {
        self.reserved = &['<', '>', '"', '\n', '{', '}', '[', ']', ',', ':'];
        self.gemma_value(self.root)
    }

    fn gemma_value(&mut self, schema: &'s Value) -> Result<String, String> {
        let schema = resolve(schema, self.root);
        let is_any = schema["type"].is_null() && schema["anyOf"].is_null();
        let schema = if is_any { &ANY } else { schema };
        if let Some(rule) = self.rules.get(&std::ptr::from_ref(schema)) {
            return Ok(rule.clone());
        }
        let rule = self.lark.new_name();
        self.rules.insert(schema, rule.clone());
        let alternatives = match (schema["anyOf"].as_array(), schema["type"].as_str()) {
            (Some(options), _) => options.iter().map(|option| self.gemma_value(option)).collect(),
            (None, Some(ty)) => self.gemma_branch(ty, schema).map(|alternative| vec![alternative]),
            (None, None) => TYPES.iter().map(|ty| self.gemma_branch(ty, schema)).collect(),
        };
        self.lark.define(&rule, &alternatives?.join(" | "));
        self.lark.check_size()?;
        Ok(rule)
    }

    fn gemma_branch(&mut self, ty: &str, schema: &'s Value) -> Result<String, String> {
        match ty {
            "string" => {
                let content = self.lark.until(&text(schema), GEMMA_QUOTE);
                Ok(format!("{} {content}", self.lark.literal(GEMMA_QUOTE)))
            }
            "array" => self.gemma_array(schema),
            "object" => self.gemma_object(schema),
            _ => {
                let mut scalar = Value::Object(schema.as_object().cloned().unwrap_or_default());
                scalar["type"] = ty.into();
                Ok(self.lark.compact_json(&scalar))
            }
        }
    }

    fn gemma_array(&mut self, schema: &'s Value) -> Result<String, String> {
        self.note_unenforced(schema, &["enum"]);
        let prefix = schema["prefixItems"].as_array().map_or(&[][..], Vec::as_slice);
        let min = schema["minItems"].as_u64().unwrap_or(0);
        let max = schema["maxItems"].as_u64();
        // The first item has no comma before it, so it is written out even if there is no prefix.
        let written = prefix.len().max(1) as u64;
        let mut later = match max {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(max) if max <= written => String::new(),
            _ => {
                let more = count(min.saturating_sub(written), max.map(|max| max - written));
                format!(r#"("," {}) {more}"#, self.gemma_value(&schema["items"])?)
            }
        };
        for index in (0..written).rev() {
            let item = self.gemma_value(prefix.get(index as usize).unwrap_or(&schema["items"]))?;
            let comma = if index > 0 { r#"",""# } else { "" };
            let optional = if index < min { "" } else { "?" };
            later = self.lark.rule(&format!("({comma} {item} {later}){optional}"));
        }
        Ok(format!(r#""[" {later} "]""#))
    }

    fn gemma_object(&mut self, schema: &'s Value) -> Result<String, String> {
        let Some(mut members) = self.members(schema)? else {
            let key = self.free_key(schema);
            let entry = format!(r#"{key} ":" {}"#, self.gemma_value(unlisted(schema).schema)?);
            let optional = if schema["minProperties"].is_null() { "?" } else { "" };
            return Ok(format!(r#""{{" ({entry} ("," {entry})*){optional} "}}""#));
        };
        // Gemma's template sorts them, so this is the order that the model knows.
        members.sort_by_cached_key(|member| member.key.to_lowercase());
        // `first` matches the remaining members when none came before them, and `later` when one
        // did.
        let empty = self.lark.rule("");
        let mut first = empty.clone();
        let mut later = empty;
        for Member { key, schema, is_required } in members.into_iter().rev() {
            let entry = format!("{} {}", quoted(&format!("{key}:")), self.gemma_value(schema)?);
            let (skipped, optional) =
                if is_required { (String::new(), "") } else { (format!("| {first}"), "?") };
            first = self.lark.rule(&format!("{entry} {later} {skipped}"));
            later = self.lark.rule(&format!(r#"("," {entry}){optional} {later}"#));
        }
        Ok(format!(r#""{{" {first} "}}""#))
    }

    /// Lists the members that an object will have, or gives `None` if the model chooses their
    /// names.
    fn members(&self, schema: &'s Value) -> Result<Option<Vec<Member<'s>>>, String> {
        self.note_unenforced(schema, &["maxProperties", "enum"]);
        let listed = schema["properties"].as_object();
        let required: HashSet<_> = required(schema).collect();
        let mut members = Vec::new();
        for (key, schema) in listed.into_iter().flatten().filter(|(_, schema)| **schema != false) {
            let is_required = required.contains(key.as_str());
            if key.trim() == key && !key.is_empty() && !key.contains(self.reserved) {
                members.push(Member { key, schema, is_required });
            } else if is_required {
                return Err(format!("{key:?} among its `properties` cannot be written in a call"));
            }
        }
        let others = unlisted(schema).schema;
        let is_open = others.is_object() || (others.is_null() && listed.is_none());
        if is_open && listed.is_none_or(|listed| listed.is_empty()) {
            return Ok(None);
        }
        self.note_unenforced(schema, &["minProperties"]);
        Ok(Some(members))
    }

    /// The terminal of a name that the model chooses.
    fn free_key(&mut self, object: &Value) -> String {
        match unlisted(object).name_pattern {
            Some(pattern) => self.lark.terminal(&format!("{FREE_KEY} & {}", expression(pattern))),
            None => FREE_KEY.into(),
        }
    }

    fn note_unenforced(&self, schema: &Value, keywords: &[&'static str]) {
        if let Some(keyword) = keywords.iter().find(|&&keyword| !schema[keyword].is_null()) {
            self.schema.note_unenforced(keyword);
        }
    }
}

/// The regular expression of a string that is written as it is.
fn text(schema: &Value) -> String {
    let mut parts = Vec::new();
    if let Some(values) = listed(schema) {
        let texts: Vec<_> = values.iter().filter_map(Value::as_str).map(quoted).collect();
        parts.push(format!("({})", texts.join(" | ")));
    }
    let min = schema["minLength"].as_u64();
    let max = schema["maxLength"].as_u64();
    if min.or(max).is_some() {
        parts.push(format!("/(?s:.){}/", count(min.unwrap_or(0), max)));
    }
    let holders = schema["allOf"].as_array().into_iter().flatten().chain([schema]);
    parts.extend(holders.filter_map(|holder| holder["pattern"].as_str()).map(expression));
    if parts.is_empty() { TEXT.into() } else { format!("({})", parts.join(" & ")) }
}

fn expression(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, "dw"))
}

fn count(min: u64, max: Option<u64>) -> String {
    format!("{{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default())
}
