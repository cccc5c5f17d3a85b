//! A chat that goes on from the tokens of earlier turns, as Ollama's `context` does.

use covey_registry::ModelAssets;

use crate::{
    error::ApiError,
    prepare::{check_ids, encode},
    request::Prompt,
};

/// The tokens of earlier turns, which end with the last answer's last word.
///
/// Only the template knows what comes between that word and the next answer. So the request's
/// prompt begins with a made-up exchange, and a twin of it has another answer there. The tokens
/// that both end with are those that follow any answer.
#[derive(Debug)]
pub(crate) struct Transcript {
    pub tokens: Vec<u32>,
    /// The dialect's name for the field that the tokens came from.
    pub field: &'static str,
    pub twin: Prompt,
}

impl Transcript {
    /// The made-up answers of the prompt and of its twin.
    pub const ANSWERS: [&str; 2] = ["Yes", "No"];

    /// The earlier turns, and then the new turn of `prompt`.
    pub fn followed_by(&self, prompt: &[u32], text: &ModelAssets) -> Result<Vec<u32>, ApiError> {
        check_ids(self.field, self.tokens.iter().copied(), text)?;
        let twin = encode(&self.twin, self.field, text)?;
        let pairs = prompt.iter().rev().zip(twin.iter().rev());
        let shared = pairs.take_while(|(own, other)| own == other).count();
        Ok([&self.tokens, &prompt[prompt.len() - shared..]].concat())
    }
}
