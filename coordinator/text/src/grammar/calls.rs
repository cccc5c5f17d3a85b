//! The grammar of tool calls in a given format.

use super::GrammarError;
use super::lark::Lark;
use super::schema::Schema;
use super::values::Arguments;
use crate::markup::formats::{Body, CALL_ID, Delimiters, NameSuffix, ToolFormat, is_name};

/// This is as long as any API allows, and well within what the output's parser takes for a name.
const MAX_NAME_BYTES: usize = 256;

/// A tool, and the schema that its arguments are held to.
pub(super) struct Callable<'a> {
    pub name: &'a str,
    pub schema: &'a Schema<'a>,
}

impl<'a> Callable<'a> {
    pub fn new(name: &'a str, schema: &'a Schema<'a>) -> Result<Self, GrammarError> {
        let is_awkward = |c: char| c.is_whitespace() || c.is_control() || "{[\\".contains(c);
        if !is_name(name) || name.contains(is_awkward) || name.len() > MAX_NAME_BYTES {
            let problem = "its `name` cannot be written in a call".into();
            return Err(GrammarError { tool: schema.tool, problem });
        }
        Ok(Self { name, schema })
    }
}

/// Writes the grammar of one call if `is_single`, or else of any number of calls.
pub(super) fn write(
    lark: &mut Lark,
    format: &ToolFormat,
    callables: &[Callable],
    is_single: bool,
) -> Result<String, GrammarError> {
    let mut alternatives = Vec::new();
    for callable in callables {
        let blame = |problem| GrammarError { tool: callable.schema.tool, problem };
        alternatives.push(write_call(lark, format, callable).map_err(blame)?);
        lark.check_size()?;
    }
    let call = lark.rule(&alternatives.join(" | "));
    // Harmony and bare calls end the turn, so they cannot be repeated.
    let is_single = is_single || format.is_harmony() || format.is_bare();
    let series = |item: &str, separator: &str| {
        if is_single { item.to_owned() } else { format!("{item} ({separator} {item})*") }
    };
    let mut open = lark.literal(format.section.open);
    let close = lark.literal(format.section.close);
    if !format.other_opening().is_empty() {
        open = format!("({open} | {})", lark.literal(format.other_opening()));
    }
    Ok(match (format.grouped, &format.body) {
        (false, _) => series(&lark.rule(&format!("{open} {call} {close}")), r#""\n"?"#),
        (true, Body::Object { .. }) => {
            format!(r#"{open} "[" {} "]" {close}"#, series(&call, r#"", ""#))
        }
        (true, _) => format!("{open} {} {close}", series(&call, "")),
    })
}

fn write_call(lark: &mut Lark, format: &ToolFormat, callable: &Callable) -> Result<String, String> {
    let Callable { name, schema } = callable;
    let Delimiters { open, close } = format.call;
    Ok(match &format.body {
        Body::Object { key } => {
            let head = lark.literal(&format!(r#"{{"name": "{name}", "{key}": "#));
            format!(r#"{head} {} "}}""#, lark.json(&schema.normal))
        }
        Body::Named { name: Delimiters { open: before, close: after }, suffix } => {
            let head = lark.marker(&format!("{open}{before}{name}"));
            let suffix = match suffix {
                NameSuffix::Nothing => String::new(),
                NameSuffix::Index => "/:[0-9]{1,4}/".into(),
                NameSuffix::Id => format!("({} /[a-zA-Z0-9]{{9}}/)?", lark.literal(CALL_ID)),
            };
            let arguments = if format.has_gemma_strings() {
                Arguments::new(lark, schema).gemma()?
            } else {
                lark.json(&schema.normal)
            };
            format!("{head} {suffix} {} {arguments} {}", lark.literal(after), lark.literal(close))
        }
        Body::Tagged(tags) => {
            let head = lark.marker(&format!("{open}{name}{}", tags.after_name));
            let arguments = Arguments::new(lark, schema).tagged(tags)?;
            format!("{head} {arguments} {}", lark.marker(close))
        }
    })
}
