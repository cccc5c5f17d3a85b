//! What a request must satisfy. A value that a stage refused would fail its whole step, and with it
//! other people's sequences, so all of it is checked here.

use covey_proto::{
    Failure, FailureKind,
    peer::{Pooling, Sampling, Submit},
};

use super::{config::SchedulerConfig, draft_calls::DraftRequest};

const MAX_TOP_LOGPROBS: u32 = 20;

/// Refuses a request that this model could never serve, or that its pool cannot hold for now.
pub(super) fn check(submit: &Submit, config: &SchedulerConfig) -> Result<(), Failure> {
    if submit.prompt.is_empty() {
        return Err(invalid("the prompt is empty; give it at least one token".into()));
    }
    let wants_tokens = submit.max_tokens > 0 || submit.score_prompt || !submit.output.is_empty();
    if submit.pooling() != Pooling::None && wants_tokens {
        return Err(invalid("a prompt that is embedded has no output and no scores".into()));
    }
    check_length(submit, config.context as usize)?;
    let Some(sampling) = &submit.sampling else {
        return Err(invalid("the request has no sampling settings".into()));
    };
    let size = config.vocabulary_size;
    check_ids("the prompt", submit.prompt.iter().copied(), size)?;
    check_ids("the output", submit.output.iter().copied(), size)?;
    check_ids("logit_bias", sampling.logit_bias.iter().map(|bias| bias.token), size)?;
    check_sampling(sampling)?;
    check_room(promised_tokens(submit, config.context as usize), config)
}

/// Whether a draft model can take a call. The caller's scheduler has checked the sampling settings, but the
/// draft model may have a shorter context, a smaller pool, and fewer special tokens.
pub(super) fn can_draft(request: &DraftRequest, config: &SchedulerConfig) -> bool {
    let DraftRequest { text, prompt_len, count, sampling, .. } = request;
    let context = config.context as usize;
    let biased = sampling.logit_bias.iter().map(|bias| bias.token);
    (1..=text.len()).contains(prompt_len)
        && text.len() < context
        && context.min(text.len() + count) <= config.pool_tokens()
        && text.iter().copied().chain(biased).max() < Some(config.vocabulary_size)
}

/// The tokens that the pool must have room for before a request is taken. One that is resumed, or
/// whose only limit is the context, may end long before that limit, so it runs as far as it can.
fn promised_tokens(submit: &Submit, context: usize) -> usize {
    let limit = submit.prompt.len() + submit.max_tokens as usize;
    if submit.is_resumed || limit >= context {
        submit.prompt.len() + submit.output.len()
    } else {
        limit
    }
}

/// Refuses a sequence of `tokens` that the whole pool cannot hold. Within the context, that happens only
/// while the cluster is short of memory.
pub(super) fn check_room(tokens: usize, config: &SchedulerConfig) -> Result<(), Failure> {
    let pool_tokens = config.pool_tokens();
    if tokens <= pool_tokens {
        return Ok(());
    }
    Err(Failure::new(
        FailureKind::Unavailable,
        format!(
            "the cluster is short of memory: for now it holds {pool_tokens} tokens of the model's \
             context of {}, and this request needs {tokens}; bring back the node that is away, or \
             shorten the prompt or the answer",
            config.context
        ),
    ))
}

fn check_length(submit: &Submit, context: usize) -> Result<(), Failure> {
    let length = submit.prompt.len() + submit.output.len();
    let problem = if length > context {
        "more than"
    } else if submit.prompt.len() == context && submit.max_tokens > 0 {
        "which leaves no room for an answer in"
    } else {
        return Ok(());
    };
    Err(Failure::new(
        FailureKind::ContextExceeded,
        format!(
            "the prompt has {length} tokens, {problem} the model's context of {context}; \
             shorten it, or load the model with a larger --context"
        ),
    ))
}

fn check_ids(place: &str, mut ids: impl Iterator<Item = u32>, size: u32) -> Result<(), Failure> {
    match ids.find(|&id| id >= size) {
        Some(id) => Err(invalid(format!(
            "{place} has token id {id}, but this model's ids are below {size}"
        ))),
        None => Ok(()),
    }
}

fn check_sampling(sampling: &Sampling) -> Result<(), Failure> {
    let require = |name: &str, value: f32, in_range: bool, range: &str| {
        if value.is_finite() && in_range {
            return Ok(());
        }
        Err(invalid(format!("{name} is {value}, but must be {range}")))
    };
    let Sampling { temperature, top_p, min_p, repeat_penalty, .. } = *sampling;
    require("temperature", temperature, temperature >= 0.0, "0 or more")?;
    require("top_p", top_p, (0.0..=1.0).contains(&top_p), "from 0 to 1")?;
    require("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
    // The sampler refuses a subnormal divisor too.
    require("repeat_penalty", repeat_penalty, repeat_penalty >= f32::MIN_POSITIVE, "above 0")?;
    require("frequency_penalty", sampling.frequency_penalty, true, "finite")?;
    require("presence_penalty", sampling.presence_penalty, true, "finite")?;
    for entry in &sampling.logit_bias {
        require("a logit_bias", entry.bias, true, "finite")?;
    }
    match sampling.top_logprobs {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            Err(invalid(format!("top_logprobs is {count}, but must be at most {MAX_TOP_LOGPROBS}")))
        }
        _ => Ok(()),
    }
}

fn invalid(message: String) -> Failure {
    Failure::new(FailureKind::Invalid, message)
}
