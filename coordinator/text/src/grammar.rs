//! Turns JSON schemas and tools into the grammar of an output that obeys them, in llguidance's
//! Lark.
//!
//! - `schema`: one schema of a request.
//! - `normal`: rewrites a schema in the small form that grammars are written from.
//! - `pattern`, `string_formats`: what strings must look like, as regular expressions.
//! - `lark`: writes rules and terminals as text.
//! - `calls`: the grammar of tool calls in a given format.
//! - `values`: the grammar of arguments that are not written in JSON.
//! - `check`: validates finished values, where a grammar enforces only a part of its schema.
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
pub use check::SchemaCheck;
use cost::{Allowance, CostMeter, check_compile_bytes, compile_bytes};
use lark::Lark;
use normal::Strictness;
use schema::Schema;
use vocabulary::{GrammarVocabulary, MatcherError, with_deep_stack};

/// The grammar and the checks that together enforce a [`GrammarRequest`].
#[derive(Debug)]
pub struct Enforcement {
    /// The grammar, which is known to compile.
    pub grammar: Grammar,
    /// The schemas that the grammar enforces only in part.
    pub checks: Vec<SchemaCheck>,
    /// The schemas by which the output's parser must type tools' arguments, to read them as the
    /// grammar means them.
    pub argument_types: Vec<ArgumentTypes>,
}

/// The schema by which one tool's arguments are typed.
#[derive(Debug)]
pub struct ArgumentTypes {
    /// The tool's index.
    pub tool: usize,
    /// What takes the place of the tool's `parameters`.
    pub schema: Value,
}

/// A grammar that an output must fit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grammar {
    /// The grammar's source.
    pub lark: String,
    /// Whether the grammar covers the whole output but its reasoning. Otherwise it applies only
    /// once a tool call has begun.
    pub is_whole: bool,
}

/// Whether a model may or must call a tool, as in OpenAI's `tool_choice`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The model is shown no tools, and so calls none.
    None,
    /// The model must call at least one tool.
    Required,
    /// The model must call this tool, once.
    Named(String),
}

impl ToolChoice {
    /// Whether the output must be tool calls, and nothing else.
    pub fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

/// Everything that decides the grammar of one output.
#[derive(Debug, Clone, Copy)]
pub struct GrammarRequest<'a> {
    /// The JSON schema of the answer.
    pub schema: Option<&'a Value>,
    /// The tools on offer.
    pub tools: &'a [Tool],
    /// Whether the tools must be called.
    pub tool_choice: &'a ToolChoice,
    /// Whether the first call is the last.
    pub single_call: bool,
    /// How the model marks its output.
    pub markup: Markup,
    /// The text of the prompt's last few tokens.
    pub prompt_end: &'a str,
    /// Where in a turn the output begins.
    pub start: &'a OutputStart,
}

/// A schema or a tool choice that cannot be enforced.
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

impl GrammarRequest<'_> {
    /// The schemas that would be enforced.
    pub fn schemas(&self) -> impl Iterator<Item = &Value> {
        let tools = self.candidates().filter(|(_, tool)| self.enforces(tool));
        self.answer().into_iter().chain(tools.map(|(_, tool)| &tool.parameters))
    }

    /// Writes the grammar and the checks. There are none if the output is free.
    pub fn enforce(
        &self,
        vocabulary: &GrammarVocabulary,
        allowance: &dyn Allowance,
    ) -> Result<Option<Enforcement>, GrammarError> {
        if self.schemas().next().is_none() {
            return Ok(None);
        }
        with_deep_stack(|| {
            let meter = &mut CostMeter::new(allowance);
            let mut schemas = self.read_schemas(meter)?;
            let grammar =
                match self.compile(self.write(&schemas, vocabulary)?, vocabulary, meter)? {
                    Ok(grammar) => grammar,
                    Err(_) => {
                        for schema in &mut schemas {
                            self.loosen(schema, vocabulary, meter)?;
                        }
                        self.compile(self.write(&schemas, vocabulary)?, vocabulary, meter)??
                    }
                };
            let checks = schemas.iter().filter_map(|schema| schema.check(meter).transpose());
            let checks = checks.collect::<Result<_, _>>()?;
            Ok(Some(Enforcement { grammar, checks, argument_types: self.argument_types(&schemas) }))
        })?
    }

    /// Normalizes the answer's schema and each tool's. A tool whose schema is not enforced takes
    /// any object.
    fn read_schemas(&self, meter: &mut CostMeter) -> Result<Vec<Schema<'_>>, GrammarError> {
        let answer = self.answer().map(|answer| (None, Cow::Borrowed(answer)));
        let tools = self.candidates().map(|(index, tool)| {
            if self.enforces(tool) {
                (Some(index), Cow::Owned(schema::parameters(&tool.parameters)))
            } else {
                (Some(index), Cow::Owned(json!({"type": "object"})))
            }
        });
        let read = |(tool, source)| Schema::new(tool, source, Strictness::Full, meter);
        answer.into_iter().chain(tools).map(read).collect()
    }

    /// Checks that a grammar compiles. The outer error is final, such as a grammar that costs too
    /// much. The inner error is the compiler's, and a looser grammar may avoid it.
    fn compile(
        &self,
        grammar: Grammar,
        vocabulary: &GrammarVocabulary,
        meter: &mut CostMeter,
    ) -> Result<Result<Grammar, String>, GrammarError> {
        let bytes = compile_bytes(&grammar.lark);
        check_compile_bytes(bytes)?;
        meter.cover(bytes)?;
        let mut compiled = match vocabulary.compile(grammar.lark.clone()) {
            Ok(compiled) => compiled,
            Err(error) => return Ok(Err(explain(error))),
        };
        let has_answer = self.answer().is_some() && self.continues_answer();
        if has_answer && !vocabulary.advance(&mut compiled.matcher, &self.start.continued) {
            let problem =
                "the last message, which the answer continues, does not begin a value that fits it";
            return Err(problem.to_owned().into());
        }
        Ok(Ok(grammar))
    }

    /// Lets a schema's grammar enforce less, if the schema does not compile as it is.
    fn loosen(
        &self,
        schema: &mut Schema,
        vocabulary: &GrammarVocabulary,
        meter: &mut CostMeter,
    ) -> Result<(), GrammarError> {
        let fresh = GrammarRequest { start: &OutputStart::default(), ..*self };
        let alone = |schema: &Schema| fresh.write(std::slice::from_ref(schema), vocabulary);
        if fresh.compile(alone(schema)?, vocabulary, meter)?.is_ok() {
            return Ok(());
        }
        let tool = schema.tool;
        *schema =
            Schema::new(tool, std::mem::take(&mut schema.source), Strictness::Structure, meter)?;
        let compiled = fresh.compile(alone(schema)?, vocabulary, meter)?;
        compiled.map(drop).map_err(|problem| GrammarError { tool, problem })
    }

    fn argument_types(&self, schemas: &[Schema]) -> Vec<ArgumentTypes> {
        let is_tagged = |format: &ToolFormat| matches!(format.body, Body::Tagged(_));
        let types = |schema: &Schema| {
            let index = schema.tool.filter(|&index| self.enforces(&self.tools[index]))?;
            self.markup
                .tools
                .is_some_and(is_tagged)
                .then(|| ArgumentTypes { tool: index, schema: schema.argument_types() })
        };
        schemas.iter().filter_map(types).collect()
    }

    fn answer(&self) -> Option<&Value> {
        if self.tool_choice.is_forced() { None } else { self.schema }
    }

    fn enforces(&self, tool: &Tool) -> bool {
        tool.strict || self.tool_choice.is_forced()
    }

    fn candidates(&self) -> impl Iterator<Item = (usize, &Tool)> {
        self.tools.iter().enumerate().filter(|(_, tool)| match self.tool_choice {
            ToolChoice::Named(name) => tool.name == *name,
            other => *other != ToolChoice::None,
        })
    }

    fn write(
        &self,
        schemas: &[Schema],
        vocabulary: &GrammarVocabulary,
    ) -> Result<Grammar, GrammarError> {
        let callables = schemas
            .iter()
            .filter_map(|schema| Some(Callable::new(&self.tools[schema.tool?].name, schema)));
        let callables = callables.collect::<Result<Vec<_>, _>>()?;
        let format = if callables.is_empty() { None } else { self.markup.tools };
        let answer = schemas.iter().find(|schema| schema.tool.is_none());

        let mut lark = Lark::new(vocabulary.tokenizer());
        let mut alternatives = Vec::new();
        match (answer.map(|answer| &answer.normal), format) {
            // An answer and a bare call both begin with a brace, so only a single JSON grammar can
            // tell them apart.
            (Some(answer), Some(format @ ToolFormat { body: Body::Object { key }, .. }))
                if format.is_bare() =>
            {
                alternatives.push(lark.json(&answer_or_bare_call(answer, key, &callables)));
            }
            (answer, format) => {
                let header =
                    if self.is_harmony() && !self.continues_answer() { harmony::FINAL } else { "" };
                alternatives
                    .extend(answer.map(|answer| lark.literal(header) + " " + &lark.json(answer)));
                if let Some(format) = format {
                    let is_single =
                        self.single_call || matches!(self.tool_choice, ToolChoice::Named(_));
                    alternatives.push(calls::write(&mut lark, format, &callables, is_single)?);
                }
            }
        }
        if alternatives.is_empty() {
            return Err("the model has no way to call a tool".to_owned().into());
        }
        let is_whole = self.tool_choice.is_forced() || self.schema.is_some();
        let lead = if is_whole { self.lead(&lark, vocabulary) } else { String::new() };
        Ok(Grammar {
            lark: lark.finish(&format!("{lead} ({})", alternatives.join(" | "))),
            is_whole,
        })
    }

    fn continues_answer(&self) -> bool {
        !self.start.in_reasoning && !self.start.continued.is_empty()
    }

    fn is_harmony(&self) -> bool {
        self.markup.tools.is_some_and(ToolFormat::is_harmony)
    }

    /// Writes what may stand before the answer: the reasoning, of which a grammar sees only the
    /// markers.
    fn lead(&self, lark: &Lark, vocabulary: &GrammarVocabulary) -> String {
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
        let may_reason = vocabulary.encode_markup(format.close).len() == 1
            && !self.prompt_end.trim_end().ends_with(format.close);
        let [open, close] = [format.open, format.close].map(|marker| lark.literal(marker));
        if may_reason { format!("({open} {close} {gap})?") } else { String::new() }
    }
}

/// Rewords llguidance's error, without its position in a grammar that the user has never seen.
fn explain(error: MatcherError) -> String {
    let error = error.to_string();
    let cause = error.split_once("JSON schema: ").map_or(&*error, |(_, cause)| cause);
    match cause {
        _ if cause.starts_with("NoExtension") => "no value satisfies it".into(),
        _ if cause.starts_with("panic") => "one of its keywords has an invalid value".into(),
        _ => cause.split("; ").next().unwrap_or(cause).to_owned(),
    }
}

fn answer_or_bare_call(answer: &Value, key: &str, callables: &[Callable]) -> Value {
    let mut definitions = json!({"answer": schema::moved(answer, "answer")});
    let mut alternatives = vec![json!({"$ref": "#/$defs/answer"})];
    for (index, Callable { name, schema }) in callables.iter().enumerate() {
        definitions[index.to_string()] = schema::moved(&schema.normal, &index.to_string());
        let properties =
            json!({"name": {"const": name}, key: {"$ref": format!("#/$defs/{index}")}});
        alternatives
            .push(json!({"type": "object", "properties": properties, "required": ["name", key],
            "additionalProperties": false}));
    }
    json!({"anyOf": alternatives, "$defs": definitions})
}

#[cfg(test)]
mod tests;
