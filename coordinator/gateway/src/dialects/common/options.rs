//! Reads the fields that the dialects spell alike.

use std::collections::BTreeMap;

use covey_proto::{MAX_DRAFT_DEPTH, peer::LogitBias};
use covey_registry::generation::{PROBABILITY, REPEAT_PENALTY, TEMPERATURE};
use serde_json::Value;

use crate::{
    error::{ApiError, clip},
    http::{
        field::expected,
        fields::{Fields, convert},
    },
    limits::{MAX_EMBEDDINGS, MAX_LOGIT_BIASES, MAX_STOP_BYTES, MAX_STOP_STRINGS},
    service::{
        models::Fallback,
        request::{Prompt, Request},
        sampling::{COUNT_PENALTY, SamplingOptions},
    },
};

/// Fields that Covey does not support, and that would change what an answer means, so that ignoring
/// them would mislead.
pub(crate) struct Unsupported {
    pub fields: &'static [&'static str],
    /// Whether a value asks for no more than Covey does anyway.
    pub is_harmless: fn(&Value) -> bool,
    pub reason: &'static str,
}

pub(crate) fn reject_unsupported(
    fields: &mut Fields,
    unsupported: &[Unsupported],
) -> Result<(), ApiError> {
    for group in unsupported {
        for name in group.fields {
            if fields.take_value(name).is_some_and(|value| !(group.is_harmless)(&value)) {
                return Err(ApiError::unsupported(name, group.reason));
            }
        }
    }
    Ok(())
}

/// Reads the limit on output tokens from the first of `names` that is present.
pub(crate) fn read_max_tokens(
    fields: &mut Fields,
    names: &[&str],
    allows_zero: bool,
) -> Result<Option<u32>, ApiError> {
    for name in names {
        match fields.take_integer(name, -1..=i128::MAX)? {
            None => {}
            Some(0) if !allows_zero => {
                return Err(ApiError::invalid(name, "use 1 or more, or -1 for no limit"));
            }
            Some(count) => return Ok(Some(count.try_into().unwrap_or(u32::MAX))),
        }
    }
    Ok(None)
}

pub(crate) fn read_sampling(fields: &mut Fields) -> Result<SamplingOptions, ApiError> {
    let top_k = fields.take_integer("top_k", -1..=i128::MAX)?;
    let seed = fields.take_integer("seed", i64::MIN.into()..=u64::MAX.into())?;
    let repeat_penalty = fields.take_number("repeat_penalty", REPEAT_PENALTY)?;
    let vllm_spelling = fields.take_number("repetition_penalty", REPEAT_PENALTY)?;
    let penalty_window = fields.take_integer("repeat_last_n", -1..=i128::MAX)?;
    Ok(SamplingOptions {
        temperature: fields.take_number("temperature", TEMPERATURE)?,
        top_k: top_k.map(|count| count.try_into().unwrap_or(0)),
        top_p: fields.take_number("top_p", PROBABILITY)?,
        min_p: fields.take_number("min_p", PROBABILITY)?,
        repeat_penalty: repeat_penalty.or(vllm_spelling),
        frequency_penalty: fields.take_number("frequency_penalty", COUNT_PENALTY)?,
        presence_penalty: fields.take_number("presence_penalty", COUNT_PENALTY)?,
        penalty_window: penalty_window.map(|size| size.try_into().unwrap_or(u32::MAX)),
        logit_bias: read_logit_bias(fields)?,
        seed: seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
    })
}

fn read_logit_bias(fields: &mut Fields) -> Result<Vec<LogitBias>, ApiError> {
    const NAME: &str = "logit_bias";
    let biases = fields.take::<BTreeMap<String, f32>>(NAME)?.unwrap_or_default();
    if biases.len() > MAX_LOGIT_BIASES {
        let problem = format_args!("it may have {MAX_LOGIT_BIASES} entries at most");
        return Err(ApiError::invalid(NAME, problem));
    }
    let read = |(key, bias): (String, f32)| match key.parse() {
        Ok(token) if (-100.0..=100.0).contains(&bias) => Ok(LogitBias { token, bias }),
        Ok(_) => Err(ApiError::invalid(NAME, format_args!("{bias} is not from -100 to 100"))),
        Err(_) => Err(ApiError::invalid(NAME, format_args!("`{}` is not a token id", clip(key)))),
    };
    biases.into_iter().map(read).collect()
}

pub(crate) fn read_stops(fields: &mut Fields, name: &str) -> Result<Vec<String>, ApiError> {
    let path = &fields.path(name);
    let stops: Vec<String> = match fields.take_value(name) {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(stops @ Value::Array(_)) => convert(path, stops)?,
        Some(other) => return Err(expected(path, "a string or an array of strings", &other)),
    };
    if stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let problem =
            format_args!("the limit is {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each");
        return Err(ApiError::invalid(path, problem));
    }
    Ok(stops)
}

/// Reads a string, an array of token ids, or an array of either. An array's first item tells its
/// kind.
pub(crate) fn read_prompts(fields: &mut Fields, name: &str) -> Result<Vec<Prompt>, ApiError> {
    let prompt = fields.take_value(name).unwrap_or_default();
    Ok(match (&prompt, &prompt[0]) {
        (Value::String(_), _) => vec![Prompt::Text(convert(name, prompt)?)],
        (_, Value::Number(_)) => vec![Prompt::Tokens(convert(name, prompt)?)],
        (_, Value::String(_)) => {
            convert::<Vec<_>>(name, prompt)?.into_iter().map(Prompt::Text).collect()
        }
        (_, Value::Array(_)) => {
            convert::<Vec<_>>(name, prompt)?.into_iter().map(Prompt::Tokens).collect()
        }
        _ => {
            let wanted = "a string, an array of token ids, or an array of either";
            return Err(expected(name, wanted, &prompt));
        }
    })
}

pub(crate) fn read_draft_depth(fields: &mut Fields) -> Result<Option<u32>, ApiError> {
    let depth = fields.take_integer("draft_depth", 0..=MAX_DRAFT_DEPTH.into())?;
    Ok(depth.map(|depth| depth as u32))
}

/// Makes the request to embed `prompts`, which came from the field `name`. It also gives the number
/// of dimensions to keep.
pub(crate) fn read_embedding_request(
    fields: &mut Fields,
    name: &'static str,
    prompts: Vec<Prompt>,
) -> Result<(Request, Option<usize>), ApiError> {
    if prompts.len() > MAX_EMBEDDINGS {
        return Err(ApiError::invalid(
            name,
            format_args!("it may have {MAX_EMBEDDINGS} texts at most"),
        ));
    }
    let dimensions = fields.take_integer("dimensions", 1..=u32::MAX.into())?;
    let request = Request {
        // Another model's vectors would corrupt the client's index, and nobody would notice.
        fallback: Fallback::None,
        max_tokens: Some(0),
        truncate: fields.take_flag("truncate")?,
        ..Request::new(fields.take("model")?, name, prompts)
    };
    Ok((request, dimensions.map(|count| count as usize)))
}
