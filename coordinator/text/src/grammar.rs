//! Schemas and tools become the grammar of an output that obeys them, in llguidance's Lark.
//!
//! - `schema`: one schema of a request.
//! - `normal`: a schema in the small form that the writers follow.
//! - `pattern`, `string_formats`: what strings must look like, as regular expressions.
//! - `lark`: rules and terminals as text.
//! - `calls`: calls in a tool format.
//! - `values`: arguments that are not written in JSON.
//! - `check`: finished values, where a grammar enforces only a part of its schema.
//! - `vocabulary`: a tokenizer in the form that llguidance compiles grammars against.
//! - `cost`: the memory and the work that all this may take.

mod calls;
mod check;
#[cfg(test)]
mod corpus;
pub(crate) mod cost;
mod lark;
mod normal;
mod pattern;
mod schema;
mod string_formats;
mod values;
pub(crate) mod vocabulary;

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::markup::formats::{Body, ToolFormat, harmony};
use crate::{Markup, OutputStart, Tool};
use calls::Callable;
pub use check::Check;
use cost::{Allowance, Meter, check_compile_bytes, compile_bytes};
use lark::Lark;
use normal::Rigor;
use schema::Schema;
use vocabulary::{GrammarVocabulary, MatcherError, with_deep_stack};

/// How a demand is enforced.
#[derive(Debug)]
pub struct Enforcement {
    /// It is known to compile.
    pub grammar: Grammar,
    /// The schemas that the grammar enforces only in part.
    pub checks: Vec<Check>,
    /// Tools by their indexes, with the schemas by which the output's parser must type their
    /// arguments to read them as the grammar means them.
    pub argument_types: Vec<(usize, Value)>,
}

/// What an output must fit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grammar {
    /// Its source.
    pub lark: String,
    /// Whether it covers all but the reasoning, where otherwise it holds once a call has begun.
    pub is_whole: bool,
}

/// Whether a model calls a tool.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum CallChoice {
    /// It decides.
    #[default]
    Auto,
    /// It is shown no tools, and so calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

impl CallChoice {
    /// Whether the output must be calls, and nothing else.
    pub fn is_demanded(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// What a request demands of an output.
#[derive(Debug, Clone, Copy)]
pub struct Demand<'a> {
    /// The JSON schema of the answer.
    pub schema: Option<&'a Value>,
    /// The tools on offer.
    pub tools: &'a [Tool],
    /// Whether they must be called.
    pub call: &'a CallChoice,
    /// Whether the first call is the last.
    pub one_call: bool,
    /// How the model marks its output.
    pub markup: Markup,
    /// The prompt's last few tokens, spelled out.
    pub prompt_end: &'a str,
    /// Where in a turn the output begins.
    pub start: &'a OutputStart,
}

/// A demand that cannot be enforced.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct GrammarError {
    /// The index of the tool at fault, if one is.
    pub tool: Option<usize>,
    /// What is wrong, with the keyword.
    pub problem: String,
}

impl From<MatcherError> for GrammarError {
    fn from(error: MatcherError) -> Self {
        error.to_string().into()
    }
}

impl From<String> for GrammarError {
    fn from(problem: String) -> Self {
        Self { tool: None, problem }
    }
}

impl Demand<'_> {
    /// The schemas that would be enforced.
    pub fn schemas(&self) -> impl Iterator<Item = &Value> {
        let tools = self.candidates().filter(|(_, tool)| self.enforces(tool));
        self.answer().into_iter().chain(tools.map(|(_, tool)| &tool.parameters))
    }

    /// How the output is held to the demand, or none if it is free.
    pub fn enforce(
        &self,
        lexicon: &GrammarVocabulary,
        allowance: &dyn Allowance,
    ) -> Result<Option<Enforcement>, GrammarError> {
        if self.schemas().next().is_none() {
            return Ok(None);
        }
        with_deep_stack(|| {
            let meter = &mut Meter::new(allowance);
            let mut schemas = self.read_schemas(meter)?;
            let grammar = match self.compile(self.write(&schemas, lexicon)?, lexicon, meter)? {
                Ok(grammar) => grammar,
                Err(_) => {
                    for schema in &mut schemas {
                        self.loosen(schema, lexicon, meter)?;
                    }
                    self.compile(self.write(&schemas, lexicon)?, lexicon, meter)??
                }
            };
            let checks = schemas.iter().filter_map(|schema| schema.check(meter).transpose());
            let checks = checks.collect::<Result<_, _>>()?;
            Ok(Some(Enforcement { grammar, checks, argument_types: self.argument_types(&schemas) }))
        })?
    }

    /// A tool whose schema is not enforced takes any object.
    fn read_schemas(&self, meter: &mut Meter) -> Result<Vec<Schema<'_>>, GrammarError> {
        let answer = self.answer().map(|answer| (None, Cow::Borrowed(answer)));
        let tools = self.candidates().map(|(index, tool)| match self.enforces(tool) {
            true => (Some(index), Cow::Owned(schema::parameters(&tool.parameters))),
            false => (Some(index), Cow::Owned(json!({"type": "object"}))),
        });
        let read = |(tool, source)| Schema::new(tool, source, Rigor::Full, meter);
        answer.into_iter().chain(tools).map(read).collect()
    }

    /// The outer error says that the grammar costs too much, and the inner one that it is at fault.
    fn compile(
        &self,
        grammar: Grammar,
        lexicon: &GrammarVocabulary,
        meter: &mut Meter,
    ) -> Result<Result<Grammar, String>, GrammarError> {
        let bytes = compile_bytes(&grammar.lark);
        check_compile_bytes(bytes)?;
        meter.cover(bytes)?;
        let mut compiled = match lexicon.compile(grammar.lark.clone()) {
            Ok(compiled) => compiled,
            Err(error) => return Ok(Err(explain(error))),
        };
        let has_answer = self.answer().is_some() && self.continues_answer();
        if has_answer && !lexicon.advance(&mut compiled.matcher, &self.start.continued) {
            let problem =
                "the last message, which the answer continues, does not begin a value of it";
            return Err(problem.to_owned().into());
        }
        Ok(Ok(grammar))
    }

    /// Lets a schema's grammar enforce less, if the schema does not compile as it is.
    fn loosen(
        &self,
        schema: &mut Schema,
        lexicon: &GrammarVocabulary,
        meter: &mut Meter,
    ) -> Result<(), GrammarError> {
        let fresh = Demand { start: &OutputStart::default(), ..*self };
        let alone = |schema: &Schema| fresh.write(std::slice::from_ref(schema), lexicon);
        if fresh.compile(alone(schema)?, lexicon, meter)?.is_ok() {
            return Ok(());
        }
        let tool = schema.tool;
        *schema = Schema::new(tool, std::mem::take(&mut schema.source), Rigor::Structure, meter)?;
        let compiled = fresh.compile(alone(schema)?, lexicon, meter)?;
        compiled.map(drop).map_err(|problem| GrammarError { tool, problem })
    }

    fn argument_types(&self, schemas: &[Schema]) -> Vec<(usize, Value)> {
        let is_tagged = |format: &ToolFormat| matches!(format.body, Body::Tagged(_));
        let types = |schema: &Schema| {
            let index = schema.tool.filter(|&index| self.enforces(&self.tools[index]))?;
            self.markup.tools.is_some_and(is_tagged).then(|| (index, schema.argument_types()))
        };
        schemas.iter().filter_map(types).collect()
    }

    fn answer(&self) -> Option<&Value> {
        self.schema.filter(|_| !self.call.is_demanded())
    }

    fn enforces(&self, tool: &Tool) -> bool {
        tool.strict || self.call.is_demanded()
    }

    fn candidates(&self) -> impl Iterator<Item = (usize, &Tool)> {
        self.tools.iter().enumerate().filter(|(_, tool)| match self.call {
            CallChoice::Named(name) => tool.name == *name,
            other => *other != CallChoice::None,
        })
    }

    fn write(
        &self,
        schemas: &[Schema],
        lexicon: &GrammarVocabulary,
    ) -> Result<Grammar, GrammarError> {
        let callables = schemas
            .iter()
            .filter_map(|schema| Some(Callable::new(&self.tools[schema.tool?].name, schema)));
        let callables = callables.collect::<Result<Vec<_>, _>>()?;
        let format = self.markup.tools.filter(|_| !callables.is_empty());
        let answer = schemas.iter().find(|schema| schema.tool.is_none());

        let mut lark = Lark::new(lexicon.tokenizer());
        let mut ways = Vec::new();
        match (answer.map(|answer| &answer.normal), format) {
            // Both begin with a brace, and only one JSON grammar can tell them apart.
            (Some(answer), Some(format @ ToolFormat { body: Body::Object { key }, .. }))
                if format.is_bare() =>
            {
                ways.push(lark.json(&answer_or_bare_call(answer, key, &callables)));
            }
            (answer, format) => {
                let header =
                    if self.is_harmony() && !self.continues_answer() { harmony::FINAL } else { "" };
                ways.extend(answer.map(|answer| lark.literal(header) + " " + &lark.json(answer)));
                if let Some(format) = format {
                    let is_single = self.one_call || matches!(self.call, CallChoice::Named(_));
                    ways.push(calls::write(&mut lark, format, &callables, is_single)?);
                }
            }
        }
        if ways.is_empty() {
            return Err("the model has no way to call a tool".to_owned().into());
        }
        let is_whole = self.call.is_demanded() || self.schema.is_some();
        let lead = if is_whole { self.lead(&lark, lexicon) } else { String::new() };
        Ok(Grammar { lark: lark.finish(&format!("{lead} ({})", ways.join(" | "))), is_whole })
    }

    fn continues_answer(&self) -> bool {
        !self.start.in_reasoning && !self.start.continued.is_empty()
    }

    fn is_harmony(&self) -> bool {
        self.markup.tools.is_some_and(ToolFormat::is_harmony)
    }

    /// What may stand before the answer: reasoning, of which a grammar sees only the markers.
    fn lead(&self, lark: &Lark, lexicon: &GrammarVocabulary) -> String {
        let Some(format) = self.markup.reasoning else { return String::new() };
        let gap =
            if self.is_harmony() { lark.literal(harmony::START) } else { r"/\n{1,2}/?".into() };
        if self.start.in_reasoning || self.markup.opens_reasoning(self.prompt_end) {
            return gap;
        }
        if self.continues_answer() {
            return r"/\n{1,2}/?".into();
        }
        // A model that has no token for the marker was not trained with this template.
        let may_reason = lexicon.encode_markup(format.close).len() == 1
            && !self.prompt_end.trim_end().ends_with(format.close);
        let [open, close] = [format.open, format.close].map(|marker| lark.literal(marker));
        if may_reason { format!("({open} {close} {gap})?") } else { String::new() }
    }
}

/// llguidance's error, without its place in a grammar that the user has never seen.
fn explain(error: MatcherError) -> String {
    let error = error.to_string();
    let cause = error.split_once("JSON schema: ").map_or(&*error, |(_, cause)| cause);
    match cause {
        _ if cause.starts_with("NoExtension") => "no value satisfies it".into(),
        _ if cause.starts_with("panic") => "a keyword has a value that it cannot take".into(),
        _ => cause.split("; ").next().unwrap_or(cause).to_owned(),
    }
}

fn answer_or_bare_call(answer: &Value, key: &str, callables: &[Callable]) -> Value {
    let mut definitions = json!({"answer": schema::moved(answer, "answer")});
    let mut ways = vec![json!({"$ref": "#/$defs/answer"})];
    for (index, Callable { name, schema }) in callables.iter().enumerate() {
        definitions[index.to_string()] = schema::moved(&schema.normal, &index.to_string());
        let properties =
            json!({"name": {"const": name}, key: {"$ref": format!("#/$defs/{index}")}});
        ways.push(json!({"type": "object", "properties": properties, "required": ["name", key],
            "additionalProperties": false}));
    }
    json!({"anyOf": ways, "$defs": definitions})
}

#[cfg(test)]
mod tests;
