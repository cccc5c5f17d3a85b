//! minijinja, set up to behave as Jinja2 does under transformers.

use std::collections::BTreeMap;
use std::error::Error as _;

use jiff::ZonedDateTime;
use jiff::fmt::strtime;
use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::json::{self, Digits};
use super::{TemplateError, python, sentinel};
use crate::json::long_integers;

/// One unit of fuel pays for an instruction or for 64 bytes, so it bounds both time and memory.
const BASE_FUEL: u64 = 2_000_000;
/// Long conversations get more: some templates look through all messages for each message.
const FUEL_PER_INPUT_BYTE: u64 = 16;

const NAME: &str = "template";

/// The cause of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

/// Converts JSON to a template's value, and adds the size of its text to `text_bytes`.
fn convert(json: &Json, text_bytes: &mut u64) -> Value {
    match json {
        Json::String(text) => {
            *text_bytes += text.len() as u64;
            Value::from(text.as_str())
        }
        Json::Array(items) => {
            Value::from(items.iter().map(|item| convert(item, text_bytes)).collect::<Vec<_>>())
        }
        Json::Object(object) => {
            if let Some(digits) = long_integers::digits(object) {
                return Value::from_object(Digits(digits.into()));
            }
            *text_bytes += object.keys().map(|key| key.len() as u64).sum::<u64>();
            let pairs =
                object.iter().map(|(key, value)| (key.as_str(), convert(value, text_bytes)));
            Value::from_pairs(pairs.collect::<Vec<_>>())
        }
        scalar => Value::from(minijinja::value::Serde(scalar)),
    }
}

/// Turns a template as published into source for a [`Program`].
pub(super) fn prepare(source: &str) -> String {
    // Jinja2 reads every line ending as `\n`.
    let source = source.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n");
    let lower = |tag| lower_list_method(tag).unwrap_or_else(|| lower_generation_tag(tag));
    source.split("{%").map(lower).collect::<Vec<_>>().join("{%")
}

/// `{% generation %}` tags mark the assistant's text for training and change nothing in the
/// output. They become a block that always runs, which keeps their effect on white space.
fn lower_generation_tag(after_opening: &str) -> String {
    let tag = after_opening.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
    match tag {
        Some("generation") => after_opening.replacen("generation", "if true", 1),
        Some("endgeneration") => after_opening.replacen("endgeneration", "endif", 1),
        _ => after_opening.to_owned(),
    }
}

/// Lists cannot change here, so `set _ = ns.list.append(item)` and `set item = ns.list.pop(0)`
/// become assignments to the namespace.
fn lower_list_method(after_opening: &str) -> Option<String> {
    let statement = after_opening.split_once("%}")?.0.trim_matches(['-', '+']).trim();
    let (target, value) = statement.strip_prefix("set ")?.split_once(" = ")?;
    let is_attribute = |list: &str| {
        list.contains('.') && list.chars().all(|c| c.is_alphanumeric() || matches!(c, '.' | '_'))
    };
    let lowered = match value.strip_suffix(".pop(0)") {
        Some(list) if is_attribute(list) => {
            format!("set {target} = {list}[0] %}}{{% set {list} = {list}[1:]")
        }
        _ => {
            let (list, item) = value.strip_suffix(')')?.split_once(".append(")?;
            is_attribute(list).then(|| format!("set {list} = {list} + [{item}]"))?
        }
    };
    Some(after_opening.replacen(statement, &lowered, 1))
}

/// A compiled template.
pub(super) struct Program<'source> {
    environment: Environment<'static>,
    instructions: Instructions<'source>,
    blocks: BTreeMap<&'source str, Instructions<'source>>,
}

impl<'source> Program<'source> {
    pub fn compile(source: &'source str, now: &ZonedDateTime) -> Result<Self, TemplateError> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let tree = syntax.and_then(|syntax| machinery::parse(source, NAME, syntax));
        let mut generator = CodeGenerator::new(NAME, source);
        generator.compile_stmt(&tree.map_err(|error| TemplateError::Syntax(error.to_string()))?);
        let (mut instructions, blocks) = generator.finish();
        use_pythons_operators(&mut instructions);
        Ok(Self { environment: environment(now.clone()), instructions, blocks })
    }

    pub fn render(&self, variables: &Json) -> Result<String, TemplateError> {
        let mut text_bytes = 0;
        let variables = convert(variables, &mut text_bytes);
        let mut environment: Environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_INPUT_BYTE * text_bytes));
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        let Self { instructions, blocks, .. } = self;
        machinery::eval(
            &environment,
            instructions,
            variables,
            blocks,
            &mut output,
            AutoEscape::None,
        )
        .map_err(describe)?;
        Ok(text)
    }
}

/// minijinja has no setting for operators, so the two that differ become calls of functions.
fn use_pythons_operators(instructions: &mut Instructions) {
    for index in 0.. {
        let Some(instruction) = instructions.get_mut(index) else { break };
        let function = match instruction {
            Instruction::Rem => "%",
            Instruction::StringConcat => "~",
            _ => continue,
        };
        *instruction = Instruction::CallFunction(function, Some(2));
    }
}

fn environment(now: ZonedDateTime) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_unknown_method_callback(python::method);
    environment.set_formatter(|output, state, value| {
        let text = python::string(state, value)?;
        minijinja::escape_formatter(output, state, &text)
    });
    environment.add_function("%", python::percent);
    environment.add_function("~", python::concat);
    environment.add_filter("string", python::string);
    environment.add_function("strftime_now", move |format: &str| {
        strtime::format(format, &now)
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    });
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", |message: Value| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
    });
    // In Python `None` cannot be iterated, and whatever has a length and items is a sequence.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Map | String | Undefined)
    });
    environment
}

fn describe(error: Error) -> TemplateError {
    if error.kind() == ErrorKind::OutOfFuel {
        return TemplateError::TooMuchWork;
    }
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
        Some(Raised(message)) => TemplateError::Refused(sentinel::unescape(message)),
        None => TemplateError::Render(sentinel::unescape(&error.to_string())),
    }
}
