//! The one request that every dialect is translated into.

use covey_text::{ChatRequest, ToolChoice};
use serde_json::Value;

use super::{models::Fallback, sampling::SamplingOptions};

/// What a client asks for, in no dialect's terms.
#[derive(Debug)]
pub(crate) struct Request {
    /// The model's name. It may be absent while the cluster has exactly one model, or a default
    /// one.
    pub model: Option<String>,
    pub fallback: Fallback,
    pub prompts: Vec<Prompt>,
    /// The earlier turns that the prompt follows.
    pub transcript: Option<Transcript>,
    /// Whether a choice's finish carries the tokens of its prompt and its output.
    pub returns_transcript: bool,
    /// The dialect's name for the field that the prompts came from, for errors.
    pub prompt_field: &'static str,
    /// Choice `c` of prompt `p` has the index `p * choices_per_prompt + c`.
    pub choices_per_prompt: usize,
    /// The most tokens to generate. If it is absent, the output may fill the context.
    pub max_tokens: Option<u32>,
    pub sampling: SamplingOptions,
    pub stops: Vec<String>,
    /// Whether generation goes on past the model's end tokens.
    pub ignore_eos: bool,
    /// Fixes the number of draft tokens in a speculation window. 0 turns speculation off.
    pub draft_depth: Option<u32>,
    /// How many of the likeliest tokens are reported with each token. It is absent unless
    /// log-probabilities are wanted.
    pub top_logprobs: Option<u32>,
    /// Whether each choice begins with its prompt.
    pub echo: bool,
    /// Whether a text to embed is truncated to fit the context.
    pub truncate: bool,
    /// Whether a text to embed may be empty.
    pub allow_empty: bool,
    pub requirements: OutputRequirements,
}

impl Request {
    /// Makes a request with one choice for each prompt, and every setting left to the model.
    pub fn new(model: Option<String>, prompt_field: &'static str, prompts: Vec<Prompt>) -> Self {
        Self {
            model,
            fallback: Fallback::DefaultModel,
            prompts,
            transcript: None,
            returns_transcript: false,
            prompt_field,
            choices_per_prompt: 1,
            max_tokens: None,
            sampling: SamplingOptions::default(),
            stops: Vec::new(),
            ignore_eos: false,
            draft_depth: None,
            top_logprobs: None,
            echo: false,
            truncate: false,
            allow_empty: false,
            requirements: OutputRequirements::default(),
        }
    }
}

#[derive(Debug)]
pub(crate) enum Prompt {
    /// Messages, which the model's template renders. Their content never yields control tokens.
    Chat(ChatRequest),
    /// Raw text. Control tokens in it are parsed, and BOS is added if the model expects it.
    Text(String),
    /// Token ids, which are taken as they are.
    Tokens(Vec<u32>),
}

/// The tokens of a chat's earlier turns, as in Ollama's `context`. They end with the last word of
/// the last answer.
///
/// Only the template knows what comes between that word and the next answer. So the request's
/// prompt begins with a made-up exchange, and `alternate` is the same prompt with another answer
/// there. The tokens that both end with are those that follow any answer.
#[derive(Debug)]
pub(crate) struct Transcript {
    pub tokens: Vec<u32>,
    /// The dialect's name for the field that the tokens came from.
    pub field: &'static str,
    pub alternate: Prompt,
}

impl Transcript {
    /// The made-up answer in the request's prompt.
    pub const ANSWER: &str = "Yes";
    /// The made-up answer in the alternate prompt.
    pub const ALTERNATE_ANSWER: &str = "No";
}

/// What a request requires of its output, beyond sampling.
#[derive(Debug, Default)]
pub(crate) struct OutputRequirements {
    pub tool_choice: ToolChoice,
    /// Whether the output ends with its first tool call.
    pub single_call: bool,
    /// The schema that the answer must fit.
    pub schema: Option<ResponseSchema>,
    /// The most tokens of reasoning.
    pub reasoning_budget: Option<u32>,
    /// The path of each tool's schema in the body.
    pub tool_paths: Vec<String>,
}

/// The JSON schema of an answer.
#[derive(Debug)]
pub(crate) struct ResponseSchema {
    /// The dialect's name for the field that the schema came from, for errors.
    pub field: &'static str,
    pub schema: Value,
}
