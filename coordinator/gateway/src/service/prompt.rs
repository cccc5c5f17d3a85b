//! Tokenizes a request's prompts, and checks that they fit the model and the limits.

use std::{fmt::Display, sync::Arc};

use covey_memory::Workspace;
use covey_proto::peer::ServedModel;
use covey_registry::ModelAssets;
use covey_text::{TemplateError, ZonedDateTime};

use super::request::{Prompt, Request, Transcript};
use crate::{
    error::{ApiError, ErrorKind, clip},
    limits::MAX_PROMPT_TOKENS,
};

/// The memory of a prompt token. It has four copies: one kept for a resubmission, one in transit,
/// the scheduler's and the drafter's.
pub(crate) const BYTES_PER_TOKEN: usize = 16;

/// Counts the tokens of a request's prompts, even if they exceed the context.
pub(crate) fn count(
    request: &Request,
    _: &ServedModel,
    assets: &Arc<ModelAssets>,
    _: &Workspace,
) -> Result<usize, ApiError> {
    let lengths = request
        .prompts
        .iter()
        .map(|prompt| Ok(encode(prompt, request.prompt_field, assets)?.len()));
    lengths.sum()
}

/// Tokenizes a prompt. `field` is the request's field that errors name.
pub(crate) fn encode(
    prompt: &Prompt,
    field: &str,
    assets: &ModelAssets,
) -> Result<Vec<u32>, ApiError> {
    let tokens = match prompt {
        Prompt::Chat(chat) => {
            let template =
                assets.template.as_ref().map_err(|cause| ApiError::invalid("model", cause))?;
            let tokens = template.encode(chat, &assets.tokenizer, &ZonedDateTime::now());
            tokens.map_err(|cause| match cause {
                TemplateError::NoTools => ApiError::unsupported("tools", cause),
                _ => ApiError::invalid(field, clip(cause)),
            })?
        }
        Prompt::Text(prompt) => assets.tokenizer.encode_prompt(prompt),
        Prompt::Tokens(tokens) => {
            check_ids(field, tokens.iter().copied(), assets)?;
            tokens.clone()
        }
    };
    if tokens.is_empty() {
        return Err(ApiError::invalid(field, "it has no tokens, and the model needs at least one"));
    }
    Ok(tokens)
}

/// Gives the tokens of the earlier turns, followed by those of the new turn that ends `prompt`.
pub(crate) fn continue_transcript(
    transcript: &Transcript,
    prompt: &[u32],
    assets: &ModelAssets,
) -> Result<Vec<u32>, ApiError> {
    check_ids(transcript.field, transcript.tokens.iter().copied(), assets)?;
    let alternate = encode(&transcript.alternate, transcript.field, assets)?;
    let pairs = prompt.iter().rev().zip(alternate.iter().rev());
    let shared = pairs.take_while(|(own, other)| own == other).count();
    Ok([&transcript.tokens, &prompt[prompt.len() - shared..]].concat())
}

pub(crate) fn check_total(request: &Request, tokens: usize) -> Result<(), ApiError> {
    if tokens <= MAX_PROMPT_TOKENS {
        return Ok(());
    }
    let problem = format_args!(
        "the prompts of all choices come to over {MAX_PROMPT_TOKENS} tokens; divide them among \
         several requests"
    );
    Err(ApiError::invalid(request.prompt_field, problem))
}

pub(crate) fn check_ids(
    field: &str,
    mut ids: impl Iterator<Item = u32>,
    assets: &ModelAssets,
) -> Result<(), ApiError> {
    let size = assets.tokenizer.vocabulary_size();
    ids.find(|&id| id as usize >= size).map_or(Ok(()), |id| {
        let problem = format_args!("token {id} is outside the model's vocabulary of {size}");
        Err(ApiError::invalid(field, problem))
    })
}

/// Gives the number of tokens that may follow the prompt. A prompt is never truncated to make room.
pub(crate) fn fit(
    request: &Request,
    prompt_len: usize,
    model: &ServedModel,
) -> Result<u32, ApiError> {
    let wanted = request.max_tokens.unwrap_or(u32::MAX);
    match (model.context as usize).checked_sub(prompt_len) {
        Some(room) if room > 0 || wanted == 0 => Ok(wanted.min(room as u32)),
        _ => Err(context_exceeded(prompt_len, request.prompt_field, model)),
    }
}

pub(crate) fn context_exceeded(length: impl Display, field: &str, model: &ServedModel) -> ApiError {
    // Agents look for "maximum context length" to know that they should compact.
    let message = format_args!(
        "the prompt has {length} tokens, which leaves no room in this model's maximum context \
         length of {}; shorten it, or load the model with a larger --context",
        model.context
    );
    ApiError::new(ErrorKind::ContextExceeded, message).at(field)
}
