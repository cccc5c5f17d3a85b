//! A request becomes token ids and explicit settings. This is the part that takes CPU time.

use std::{fmt::Display, sync::Arc};

use covey_memory::Workspace;
use covey_proto::peer::{Sampling, ServedModel, Submit};
use covey_registry::ModelAssets;
use covey_text::{TemplateError, ZonedDateTime};

use crate::{
    choice::{Choice, Echo},
    error::{ApiError, ErrorKind, clip},
    guidance::{Output, guide},
    limits::{MAX_PROMPT_TOKENS, MAX_UNREAD_UPDATES},
    request::{Prompt, Request},
};

/// What a sequence holds beside its tokens: its parser, its flight and its place in a scheduler.
const SEQUENCE_BYTES: usize = 8 << 10;

/// A prompt's token is held for a resubmission, on its way, by the scheduler and by its drafter.
pub(crate) const BYTES_PER_TOKEN: usize = 16;

/// An update that a reply has yet to read, without the likeliest tokens of eight bytes each.
const UPDATE_BYTES: usize = 256;

/// A request that is ready to submit: one `Submit` and one `Choice` for each choice.
pub(crate) struct Job {
    pub model: String,
    pub submits: Vec<Submit>,
    pub choices: Vec<Choice>,
}

pub(crate) fn prepare(
    request: &Request,
    model: &ServedModel,
    text: &Arc<ModelAssets>,
    workspace: &Workspace,
) -> Result<Job, ApiError> {
    let biased = request.sampling.logit_bias.iter().map(|bias| bias.token);
    check_ids("logit_bias", biased, text)?;
    let sampling = request.sampling.clone().resolve(&text.generation_config);

    let mut job = Job { model: model.name.clone(), submits: Vec::new(), choices: Vec::new() };
    let mut total_tokens = 0;
    for prompt in &request.prompts {
        let mut tokens = encode(prompt, request.prompt_field, text)?;
        if let Some(transcript) = &request.transcript {
            tokens = transcript.followed_by(&tokens, text)?;
        }
        let max_tokens = fit(request, tokens.len(), model)?;
        total_tokens += tokens.len() * request.choices_per_prompt;
        check_total(request, total_tokens)?;
        workspace.keep(request.choices_per_prompt * sequence_bytes(request, tokens.len()))?;
        let echo = request.echo.then(|| Arc::new(Echo::new(prompt, &tokens, &text.tokenizer)));
        let Output { parser, gatherer, guidance } =
            guide(request, prompt, &tokens, text, workspace)?;
        // A grammar that is complete allows nothing but an end token.
        let has_grammar = guidance.as_ref().is_some_and(|it| !it.grammar.is_empty());
        let is_endless = request.ignore_eos && !has_grammar;
        let end_tokens = if is_endless { &[] } else { text.tokenizer.end_tokens() };
        // Choices are numbered within their prompt, so a prompt's answers do not depend on its
        // place in a list.
        for choice in 0..request.choices_per_prompt as u32 {
            let top_logprobs = request.top_logprobs;
            let submit = Submit {
                model: model.name.clone(),
                header_digest: model.header_digest.clone(),
                prompt: tokens.clone(),
                sampling: Some(Sampling { choice, top_logprobs, ..sampling.clone() }),
                max_tokens,
                end_tokens: end_tokens.to_vec(),
                score_prompt: request.echo && top_logprobs.is_some(),
                constraint: guidance.clone(),
                draft_depth: request.draft_depth,
                ..Submit::default()
            };
            job.choices.push(Choice::new(
                &submit,
                request,
                parser.clone(),
                gatherer.clone(),
                echo.clone(),
                text.clone(),
            ));
            job.submits.push(submit);
        }
    }
    // A client that is slow to read leaves log-probabilities waiting.
    if let Some(count) = request.top_logprobs {
        let outputs: usize = job.submits.iter().map(|submit| submit.max_tokens as usize).sum();
        let scored = if request.echo { total_tokens } else { 0 };
        let unread = outputs.min(MAX_UNREAD_UPDATES) + scored;
        workspace.keep(unread * (UPDATE_BYTES + 8 * count as usize))?;
    }
    Ok(job)
}

/// The memory of one choice for as long as it runs, on this node and on the coordinator.
fn sequence_bytes(request: &Request, prompt_len: usize) -> usize {
    let stop_bytes: usize = request.stops.iter().map(String::len).sum();
    let tokens = prompt_len + 2 * request.sampling.logit_bias.len() + stop_bytes;
    SEQUENCE_BYTES + BYTES_PER_TOKEN * tokens
}

/// The tokens of a request's prompts, however many there are.
pub(crate) fn count(
    request: &Request,
    _: &ServedModel,
    text: &Arc<ModelAssets>,
    _: &Workspace,
) -> Result<usize, ApiError> {
    let lengths =
        request.prompts.iter().map(|it| Ok(encode(it, request.prompt_field, text)?.len()));
    lengths.sum()
}

pub(crate) fn encode(
    prompt: &Prompt,
    field: &str,
    text: &ModelAssets,
) -> Result<Vec<u32>, ApiError> {
    let tokens = match prompt {
        Prompt::Chat(chat) => {
            let template =
                text.template.as_ref().map_err(|cause| ApiError::invalid("model", cause))?;
            let tokens = template.encode(chat, &text.tokenizer, &ZonedDateTime::now());
            tokens.map_err(|cause| match cause {
                TemplateError::NoTools => ApiError::unsupported("tools", cause),
                _ => ApiError::invalid(field, clip(cause)),
            })?
        }
        Prompt::Text(prompt) => text.tokenizer.encode_prompt(prompt),
        Prompt::Tokens(tokens) => {
            check_ids(field, tokens.iter().copied(), text)?;
            tokens.clone()
        }
    };
    if tokens.is_empty() {
        return Err(ApiError::invalid(field, "it has no tokens, and the model needs one"));
    }
    Ok(tokens)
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
    text: &ModelAssets,
) -> Result<(), ApiError> {
    let size = text.tokenizer.vocabulary_size();
    ids.find(|&id| id as usize >= size).map_or(Ok(()), |id| {
        let problem = format_args!("token {id} is outside the model's vocabulary of {size}");
        Err(ApiError::invalid(field, problem))
    })
}

/// How many tokens may follow the prompt. A prompt is never cut to make room.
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
