//! The one request that every dialect is translated into.

use covey_text::{CallChoice, ChatRequest};
use serde_json::Value;

use super::{models::Fallback, sampling::SamplingOptions};

#[derive(Debug)]
pub(crate) struct Request {
    /// May be absent while the cluster has exactly one model, or a default.
    pub model: Option<String>,
    pub fallback: Fallback,
    pub prompts: Vec<Prompt>,
    /// The earlier turns that the prompt follows.
    pub transcript: Option<Transcript>,
    /// A choice's finish has the tokens of its prompt and its output.
    pub returns_transcript: bool,
    /// The dialect's name for the field that the prompts came from, for errors.
    pub prompt_field: &'static str,
    /// Choice `c` of prompt `p` has the index `p * choices_per_prompt + c`.
    pub choices_per_prompt: usize,
    /// Absent: as many as the context has room for.
    pub max_tokens: Option<u32>,
    pub sampling: SamplingOptions,
    pub stops: Vec<String>,
    /// The model's end tokens end nothing.
    pub ignore_eos: bool,
    /// Fixes the drafts in a window. 0 is none.
    pub draft_depth: Option<u32>,
    /// Present when log-probabilities are wanted: how many of the likeliest tokens come with each.
    pub top_logprobs: Option<u32>,
    /// Each choice begins with its prompt.
    pub echo: bool,
    /// A text that is embedded may be cut to fit the context.
    pub may_cut: bool,
    /// A text that is embedded may be empty.
    pub may_be_blank: bool,
    pub demands: Demands,
}

impl Request {
    /// One choice for each prompt, with every setting left to the model.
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
            may_cut: false,
            may_be_blank: false,
            demands: Demands::default(),
        }
    }
}

#[derive(Debug)]
pub(crate) enum Prompt {
    /// Rendered by the model's template. Its content never yields control tokens.
    Chat(ChatRequest),
    /// Control tokens are parsed, and BOS is added if the model expects it.
    Text(String),
    /// Taken as they are.
    Tokens(Vec<u32>),
}

/// The tokens of a chat's earlier turns, as in Ollama's `context`. They end with the last word of the
/// last answer.
///
/// Only the template knows what comes between that word and the next answer. So the request's prompt
/// begins with a made-up exchange, and `alternate` is the same prompt with another answer there. The
/// tokens that both end with are those that follow any answer.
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

/// What the output must be like.
#[derive(Debug, Default)]
pub(crate) struct Demands {
    pub call: CallChoice,
    /// The answer ends with its first call.
    pub one_call: bool,
    /// The answer's JSON schema, and the field that it came from.
    pub schema: Option<(&'static str, Value)>,
    /// The most tokens of reasoning.
    pub reasoning_budget: Option<u32>,
    /// The path of each tool's schema in the body.
    pub tool_paths: Vec<String>,
}
