//! Text in, tokens out, and back: everything between a request's JSON and a model's token ids.
//!
//! - `tokenizer`: byte-level BPE and SentencePiece vocabularies, built from GGUF metadata.
//! - `chat`: an OpenAI chat request, checked and put in the form that templates expect.
//! - `template`: the model's chat template, rendered to text or to token ids.
//! - `decoder`: generated tokens to whole characters, and an answer cut at stop strings.
//! - `markup`: generated text to an answer, reasoning and tool calls.
//! - `grammar`: schemas and tools to the grammar of an output that obeys them.
//! - `guide`: which tokens may come next, given a grammar and bounds on reasoning.
//! - `suggest`: what a mistyped name was meant to be.

#![forbid(unsafe_code)]

mod chat;
mod decoder;
mod grammar;
mod guide;
mod markup;
mod suggest;
mod template;
mod tokenizer;

#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod reference;

pub use chat::arguments::keep_long_integers;
pub use chat::{ChatRequest, RequestError};
pub use decoder::StreamDecoder;
pub use grammar::cost::{Allowance, compile_bytes};
pub use grammar::{CallChoice, Check, Demand, Enforcement, Grammar, GrammarError};
pub use guide::{
    Allowed, ConstraintError, ConstraintSpec, GrammarVocabulary, OutputConstraint, TokenMask,
};
/// The time that a template's `strftime_now` reports: `ZonedDateTime::now()` outside tests.
pub use jiff::ZonedDateTime;
pub use markup::{Ending, Markup, OutputParser, Parsed, Tool, after_reasoning};
pub use suggest::did_you_mean;
pub use template::{ChatTemplate, Effort, OutputStart, TemplateError};
pub use tokenizer::{Tokenizer, TokenizerError};
