//! Everything between a request's JSON and a model's token ids, in both directions. Nothing here
//! does I/O or is async.
//!
//! Imports run one way, from the top of this list to the bottom:
//!
//! - `constraint`: which tokens may come next, given a grammar and bounds on reasoning.
//! - `grammar`: turns JSON schemas and tools into the grammar of an output that obeys them.
//! - `template`: renders the model's chat template, to text or to token ids.
//! - `chat`: an OpenAI chat request, checked and put in the form that templates expect.
//! - `markup`: each family's tool-call and reasoning markers, and the parser that reads them.
//! - `decoder`: turns generated tokens into whole characters, and cuts an answer at stop strings.
//! - `tokenizer`: byte-level BPE and SentencePiece tokenizers, built from GGUF metadata.
//! - `json`: reads and writes JSON as models do, and walks JSON schemas.
//! - `suggest`: guesses what a mistyped name was meant to be.
//!
//! ```
//! use covey_text::{ChatRequest, ChatTemplate, OutputParser, Parsed, ZonedDateTime};
//! use serde_json::json;
//!
//! let source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: <think>";
//! let template = ChatTemplate::new(source, "<s>", "</s>")?;
//! let request = ChatRequest::from_json(&json!({"messages": [{"role": "user", "content": "Hi"}]}))?;
//! let prompt = template.render(&request, &ZonedDateTime::now())?;
//! assert_eq!(prompt, "user: Hi\nassistant: <think>");
//!
//! // The template tells how the model marks its output, and that the prompt has opened the reasoning.
//! let start = template.output_start(&request, &prompt);
//! let mut parser = OutputParser::new(template.markup(false), [].into(), start.in_reasoning);
//! let output = parser.push("A greeting.</think>Hello!");
//! assert_eq!(output, [Parsed::Reasoning("A greeting.".into()), Parsed::Text("Hello!".into())]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod chat;
mod constraint;
mod decoder;
mod grammar;
mod json;
mod markup;
mod suggest;
mod template;
mod tokenizer;

#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod reference;

pub use chat::{ChatRequest, Effort, RequestError};
pub use constraint::{Allowed, ConstraintError, ConstraintSpec, OutputConstraint, TokenMask};
pub use decoder::StreamDecoder;
pub use grammar::cost::{Allowance, compile_bytes};
pub use grammar::vocabulary::GrammarVocabulary;
pub use grammar::{
    ArgumentTypes, Enforcement, Grammar, GrammarError, GrammarRequest, SchemaCheck, ToolChoice,
};
/// The time that a template's `strftime_now` reports: `ZonedDateTime::now()` outside tests.
pub use jiff::ZonedDateTime;
pub use json::long_integers::keep_long_integers;
pub use markup::{Ending, Markup, OutputParser, Parsed, Tool, after_reasoning};
pub use suggest::did_you_mean;
pub use template::{ChatTemplate, OutputStart, TemplateError};
pub use tokenizer::{Tokenizer, TokenizerError};
