//! How models mark their reasoning and their tool calls, and how both are read back.
//!
//! - `formats`: each family's markers, as data.
//! - `parser`: turns generated text into an answer, reasoning and tool calls.
//! - `output`: the parser's events, with the rules for white space and stop strings.
//! - `tentative`: tool calls inside reasoning, which count only if the reasoning is never closed.
//! - `call`: reads one call's name and arguments.
//! - `tagged`: turns arguments that are written between tags into JSON.
//! - `quoted`: follows a call that is quoted inside such an argument.
//! - `typed`: gives such an argument the type that its schema asks for.
//! - `fence`: code fences, in which markers are text.

mod call;
mod fence;
pub(crate) mod formats;
mod output;
mod parser;
mod quoted;
#[cfg(test)]
pub(crate) mod samples;
mod tagged;
mod tentative;
mod typed;

use serde_json::Value;

pub(crate) use formats::{HERMES, REASONING_FORMATS, ReasoningFormat, TOOL_FORMATS, ToolFormat};
pub use output::{Ending, Parsed};
pub use parser::OutputParser;

/// A function that a model may call.
#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    /// The function's name.
    pub name: String,
    /// The JSON schema of its arguments, or null.
    pub parameters: Value,
    /// Whether its arguments must fit the schema even when the call is the model's own choice.
    pub strict: bool,
}

/// How far a reader has come in a tool call.
enum Progress {
    Unfinished,
    /// The call ended before `unread`, which the reader had to see to know that.
    Complete {
        unread: String,
    },
    Malformed,
}

/// How one model marks its tool calls and its reasoning. The default is plain text.
#[derive(Debug, Clone, Copy, Default)]
pub struct Markup {
    pub(crate) tools: Option<&'static ToolFormat>,
    pub(crate) reasoning: Option<&'static ReasoningFormat>,
}

impl Markup {
    /// Detects the formats from the markers in a template's source.
    pub(crate) fn of_template(source: &str) -> Self {
        let fits = |format: &&ToolFormat| {
            format.template_hints.iter().all(|template_hint| source.contains(template_hint))
        };
        Self {
            tools: TOOL_FORMATS.iter().find(fits),
            reasoning: REASONING_FORMATS
                .iter()
                .find(|format| source.contains(format.template_hint)),
        }
    }

    /// Looks the formats up by name. An unknown name gives none.
    pub fn named(tools: &str, reasoning: &str) -> Self {
        Self {
            tools: TOOL_FORMATS.iter().find(|format| format.name == tools),
            reasoning: REASONING_FORMATS.iter().find(|format| format.name == reasoning),
        }
    }

    /// The name of the tool-call format, if the model has one.
    pub fn tool_format(&self) -> Option<&'static str> {
        self.tools.map(|format| format.name)
    }

    /// The name of the reasoning format, if the model can reason before it answers.
    pub fn reasoning_format(&self) -> Option<&'static str> {
        self.reasoning.map(|format| format.name)
    }

    /// Whether a prompt that ends with this text has opened the reasoning for the model.
    pub fn opens_reasoning(&self, prompt_end: &str) -> bool {
        self.reasoning.is_some_and(|format| prompt_end.trim_end().ends_with(format.open))
    }
}

/// Gives the answer in a message's content, which may begin with reasoning in any model's markers.
/// There is no answer while that reasoning is open.
pub fn after_reasoning(content: &str) -> Option<&str> {
    let start = content.trim_start();
    match REASONING_FORMATS.iter().find(|format| start.starts_with(format.open)) {
        Some(format) => start.split_once(format.close).map(|(_, answer)| answer.trim_start()),
        None => Some(content),
    }
}

#[cfg(test)]
pub(crate) mod tests;
