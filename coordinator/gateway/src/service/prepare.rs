//! Turns a request into token ids and explicit settings. This is the part that takes CPU time.

use std::sync::Arc;

use covey_memory::Workspace;
use covey_proto::peer::{Sampling, ServedModel, Submit};
use covey_registry::ModelAssets;

use super::{
    choice::{Choice, Echo},
    constraint::{OutputPlan, plan_output},
    prompt::{BYTES_PER_TOKEN, check_ids, check_total, continue_transcript, encode, fit},
    request::Request,
};
use crate::{error::ApiError, limits::MAX_UNREAD_UPDATES};

/// The memory that a sequence holds apart from its tokens: its parser, and its entries in the
/// tracker and in a scheduler.
const SEQUENCE_BYTES: usize = 8 << 10;

/// The memory of an update that a reply has yet to read. Each of its top log-probabilities adds
/// eight bytes.
const UPDATE_BYTES: usize = 256;

/// A request that is ready to submit: one `Submit` and one `Choice` for each choice.
pub(crate) struct PreparedRequest {
    pub model: String,
    pub submits: Vec<Submit>,
    pub choices: Vec<Choice>,
}

pub(crate) fn prepare(
    request: &Request,
    model: &ServedModel,
    assets: &Arc<ModelAssets>,
    workspace: &Workspace,
) -> Result<PreparedRequest, ApiError> {
    let biased = request.sampling.logit_bias.iter().map(|bias| bias.token);
    check_ids("logit_bias", biased, assets)?;
    let sampling = request.sampling.clone().resolve(&assets.generation_config);

    let mut prepared =
        PreparedRequest { model: model.name.clone(), submits: Vec::new(), choices: Vec::new() };
    let mut total_tokens = 0;
    for prompt in &request.prompts {
        let mut tokens = encode(prompt, request.prompt_field, assets)?;
        if let Some(transcript) = &request.transcript {
            tokens = continue_transcript(transcript, &tokens, assets)?;
        }
        let max_tokens = fit(request, tokens.len(), model)?;
        total_tokens += tokens.len() * request.choices_per_prompt;
        check_total(request, total_tokens)?;
        workspace.keep(request.choices_per_prompt * sequence_bytes(request, tokens.len()))?;
        let echo = request.echo.then(|| Arc::new(Echo::new(prompt, &tokens, &assets.tokenizer)));
        let OutputPlan { parser, collector, constraint } =
            plan_output(request, prompt, &tokens, assets, workspace)?;
        // A grammar that is complete allows nothing but an end token.
        let has_grammar = constraint.as_ref().is_some_and(|spec| !spec.grammar.is_empty());
        let is_endless = request.ignore_eos && !has_grammar;
        let end_tokens = if is_endless { &[] } else { assets.tokenizer.end_tokens() };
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
                constraint: constraint.clone(),
                draft_depth: request.draft_depth,
                ..Submit::default()
            };
            prepared.choices.push(Choice::new(
                &submit,
                request,
                parser.clone(),
                collector.clone(),
                echo.clone(),
                assets.clone(),
            ));
            prepared.submits.push(submit);
        }
    }
    // A client that is slow to read leaves log-probabilities waiting.
    if let Some(count) = request.top_logprobs {
        let outputs: usize = prepared.submits.iter().map(|submit| submit.max_tokens as usize).sum();
        let scored = if request.echo { total_tokens } else { 0 };
        let unread = outputs.min(MAX_UNREAD_UPDATES) + scored;
        workspace.keep(unread * (UPDATE_BYTES + 8 * count as usize))?;
    }
    Ok(prepared)
}

/// The memory of one choice for as long as it runs, on this node and on the coordinator.
fn sequence_bytes(request: &Request, prompt_len: usize) -> usize {
    let stop_bytes: usize = request.stops.iter().map(String::len).sum();
    let tokens = prompt_len + 2 * request.sampling.logit_bias.len() + stop_bytes;
    SEQUENCE_BYTES + BYTES_PER_TOKEN * tokens
}
