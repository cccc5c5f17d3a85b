//! Rejects a prompt that is far beyond the context before it is rendered, and before most of it is
//! tokenized. One that is only somewhat too long is counted in full, so its error has the exact
//! number.

use covey_proto::peer::ServedModel;
use covey_text::Tokenizer;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    prompt::context_exceeded,
    request::{Prompt, Request},
};
use crate::error::ApiError;

/// Prompts up to twice the context, and this many tokens more, are counted in full.
const COUNTED_TOKENS: usize = 16_384;

/// Text with fewer bytes than this for each allowed token is not checked here, since it would then
/// be tokenized twice.
const BYTES_PER_TOKEN: usize = 4;

/// Text is tokenized in pieces of this size, until there are too many tokens.
const PIECE_BYTES: usize = 16 << 10;

/// What can be read from a body without building its JSON tree: its model, and how many messages it
/// has.
#[derive(Deserialize)]
pub(crate) struct BodyOutline {
    pub model: Option<String>,
    messages: Vec<IgnoredAny>,
}

impl BodyOutline {
    pub fn read(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }

    /// Rejects more messages than the context has tokens, since every message takes at least one.
    pub fn check(&self, model: &ServedModel) -> Result<(), ApiError> {
        match self.messages.len() {
            count if count <= model.context as usize => Ok(()),
            count => Err(context_exceeded(format_args!("at least {count}"), "messages", model)),
        }
    }
}

/// Rejects a prompt whose text alone has far more tokens than the context.
pub(crate) fn check(
    request: &Request,
    model: &ServedModel,
    tokenizer: &Tokenizer,
) -> Result<(), ApiError> {
    let max_tokens = 2 * model.context as usize + COUNTED_TOKENS;
    for prompt in &request.prompts {
        let texts = match prompt {
            Prompt::Chat(chat) => chat.shown_texts().collect(),
            Prompt::Text(text) => vec![text.as_str()],
            Prompt::Tokens(_) => continue,
        };
        if texts.iter().map(|text| text.len()).sum::<usize>() < BYTES_PER_TOKEN * max_tokens {
            continue;
        }
        let mut tokens = 0;
        // Templates trim the text that they are given.
        for piece in texts.into_iter().map(str::trim).flat_map(pieces) {
            tokens += tokenizer.encode_with_control(piece).len();
            if tokens > max_tokens {
                let length = format_args!("over {max_tokens}");
                return Err(context_exceeded(length, request.prompt_field, model));
            }
        }
    }
    Ok(())
}

fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}
