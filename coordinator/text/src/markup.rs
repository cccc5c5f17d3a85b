//! How models mark their reasoning and their tool calls, and how both are read back.
//!
//! - `formats`: each family's markers, as data.
//! - `parser`: generated text to an answer, reasoning and calls.
//! - `output`: the parser's events, with the rules for white space and stop strings.
//! - `draft`: calls inside reasoning, which count only if it is never closed.
//! - `call`: one call's name and arguments.
//! - `tagged`: arguments between tags, to JSON.
//! - `quoted`: a call that such a value quotes.
//! - `typed`: one value between tags, to the type that its schema gives it.
//! - `fence`: code fences, in which markers are text.

mod call;
mod draft;
mod fence;
pub(crate) mod formats;
mod output;
mod parser;
mod quoted;
#[cfg(test)]
pub(crate) mod samples;
mod tagged;
mod typed;

use serde_json::Value;

pub(crate) use formats::{HERMES, REASONING_FORMATS, ReasoningFormat, TOOL_FORMATS, ToolFormat};
pub use output::{Ending, Parsed};
pub use parser::OutputParser;

/// A function that a model may call.
#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    /// Its name.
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

/// The formats of one model's output. The default is plain text.
#[derive(Debug, Clone, Copy, Default)]
pub struct Markup {
    pub(crate) tools: Option<&'static ToolFormat>,
    pub(crate) reasoning: Option<&'static ReasoningFormat>,
}

impl Markup {
    /// The formats whose markers a template's source has.
    pub(crate) fn of_template(source: &str) -> Self {
        let fits = |format: &&ToolFormat| format.signs.iter().all(|sign| source.contains(sign));
        Self {
            tools: TOOL_FORMATS.iter().find(fits),
            reasoning: REASONING_FORMATS.iter().find(|format| source.contains(format.sign)),
        }
    }

    /// The formats of these names. An unknown name gives none.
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

/// The answer in a message's content, which may begin with reasoning in any model's markers. There
/// is none while that reasoning is open.
pub fn after_reasoning(content: &str) -> Option<&str> {
    let start = content.trim_start();
    match REASONING_FORMATS.iter().find(|format| start.starts_with(format.open)) {
        Some(format) => start.split_once(format.close).map(|(_, answer)| answer.trim_start()),
        None => Some(content),
    }
}

#[cfg(test)]
pub(crate) mod tests;
