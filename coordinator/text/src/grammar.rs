//! Schemas and tools become the grammar of an output that obeys them, in llguidance's Lark.
//!
//! - `lark`: rules and terminals as text.
//! - `schema`: what a JSON schema needs before llguidance gets it.
//! - `calls`: calls in a tool format.
//! - `values`: arguments that are not written in JSON.

mod calls;
mod lark;
mod schema;
mod values;

use serde_json::{Value, json};

use crate::guide::with_deep_stack;
use crate::markup::formats::{Body, ToolFormat, harmony};
use crate::{GuideError, Lexicon, Markup, Tool};
use calls::Callable;
use lark::Lark;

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

impl From<GuideError> for GrammarError {
    fn from(error: GuideError) -> Self {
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

    /// The grammar, which is known to compile; or none if the output is free.
    pub fn grammar(&self, lexicon: &Lexicon) -> Result<Option<Grammar>, GrammarError> {
        if self.schemas().next().is_none() {
            return Ok(None);
        }
        with_deep_stack(|| {
            let grammar = self.write(lexicon)?;
            lexicon.compile(grammar.lark.clone())?;
            Ok(Some(grammar))
        })?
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

    fn write(&self, lexicon: &Lexicon) -> Result<Grammar, GrammarError> {
        let callable = |(index, tool)| Callable::new(index, tool, self.enforces(tool), lexicon);
        let callables = self.candidates().map(callable).collect::<Result<Vec<_>, _>>()?;
        let format = self.markup.tools.filter(|_| !callables.is_empty());
        self.answer().map(|answer| schema::check(answer, lexicon)).transpose()?;

        let mut lark = Lark::new(lexicon.tokenizer());
        let mut ways = Vec::new();
        match (self.answer(), format) {
            // Both begin with a brace, and only one JSON grammar can tell them apart.
            (Some(answer), Some(format @ ToolFormat { body: Body::Object { key }, .. }))
                if format.is_bare() =>
            {
                ways.push(lark.json(&answer_or_bare_call(answer, key, &callables)));
            }
            (answer, format) => {
                let header = if self.is_harmony() { harmony::FINAL } else { "" };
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

    fn is_harmony(&self) -> bool {
        self.markup.tools.is_some_and(ToolFormat::is_harmony)
    }

    /// What may stand before the answer: reasoning, of which a grammar sees only the markers.
    fn lead(&self, lark: &Lark, lexicon: &Lexicon) -> String {
        let Some(format) = self.markup.reasoning else { return String::new() };
        let gap =
            if self.is_harmony() { lark.literal(harmony::START) } else { r"/\n{1,2}/?".into() };
        if self.markup.opens_reasoning(self.prompt_end) {
            return gap;
        }
        // A model that has no token for the marker was not trained with this template.
        let may_reason = lexicon.encode_markup(format.close).len() == 1
            && !self.prompt_end.trim_end().ends_with(format.close);
        let [open, close] = [format.open, format.close].map(|marker| lark.literal(marker));
        if may_reason { format!("({open} {close} {gap})?") } else { String::new() }
    }
}

fn answer_or_bare_call(answer: &Value, key: &str, callables: &[Callable]) -> Value {
    let mut definitions = json!({"answer": schema::moved(answer, "answer")});
    let mut ways = vec![json!({"$ref": "#/$defs/answer"})];
    for Callable { index, name, parameters } in callables {
        definitions[index.to_string()] = schema::moved(parameters, &index.to_string());
        let properties =
            json!({"name": {"const": name}, key: {"$ref": format!("#/$defs/{index}")}});
        ways.push(json!({"type": "object", "properties": properties, "required": ["name", key],
            "additionalProperties": false}));
    }
    json!({"anyOf": ways, "$defs": definitions})
}

#[cfg(test)]
mod tests;
