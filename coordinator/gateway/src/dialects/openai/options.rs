//! The fields that chat and completions share, and the fields that they refuse.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    dialects::common::options::{
        Unsupported, read_draft_depth, read_max_tokens, read_sampling, read_stops,
        reject_unsupported,
    },
    error::ApiError,
    http::{field::Field, fields::Fields},
    limits::{MAX_CHOICES, MAX_TOP_LOGPROBS},
    service::request::Request,
};

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported {
        fields: &[
            "grammar",
            "json_schema",
            "structured_outputs",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
        ],
        is_harmless: |value| value == "",
        reason: "give a JSON schema as `response_format`",
    },
    Unsupported {
        fields: &["modalities"],
        is_harmless: |value| {
            value.as_array().is_some_and(|all| all.iter().all(|one| one == "text"))
        },
        reason: "models answer in text only",
    },
    Unsupported {
        fields: &["audio"],
        is_harmless: |_| false,
        reason: "models answer in text only",
    },
    Unsupported {
        fields: &["web_search_options"],
        is_harmless: |_| false,
        reason: "models cannot search the web; leave it out",
    },
    Unsupported {
        fields: &["suffix"],
        is_harmless: |value| value == "",
        reason: "write the model's fill-in-the-middle tokens into the prompt instead",
    },
];

/// How the client wants its reply delivered, on either route.
pub(super) struct Delivery {
    pub stream: bool,
    pub include_usage: bool,
}

impl Delivery {
    pub fn read(fields: &mut Fields) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        let options = fields.take::<StreamOptions>("stream_options")?;
        let include_usage = options.and_then(|options| options.include_usage).unwrap_or(false);
        Ok(Self { stream: fields.take_flag("stream")?, include_usage })
    }
}

/// Adds the shared fields to `own`, which holds what the route has read itself. The `max_tokens` of
/// `own` is the route's default.
pub(super) fn read_request(fields: &mut Fields, own: Request) -> Result<Request, ApiError> {
    reject_unsupported(fields, UNSUPPORTED)?;
    let n = fields.take_integer("n", 1..=MAX_CHOICES as i128)?.unwrap_or(1);
    if fields.take_integer("best_of", 1..=i128::MAX)?.is_some_and(|best_of| best_of > n) {
        return Err(ApiError::unsupported("best_of", "choices are not ranked; use `n`"));
    }
    if own.prompts.len() * n as usize > MAX_CHOICES {
        let problem = format_args!("prompts times `n` may be {MAX_CHOICES} at most");
        return Err(ApiError::invalid(own.prompt_field, problem));
    }
    let limit = read_max_tokens(fields, &["max_completion_tokens", "max_tokens"], own.echo)?;
    Ok(Request {
        model: fields.take("model")?,
        choices_per_prompt: n as usize,
        max_tokens: limit.or(own.max_tokens),
        sampling: read_sampling(fields)?,
        stops: read_stops(fields, "stop")?,
        ignore_eos: fields.take_flag("ignore_eos")?,
        draft_depth: read_draft_depth(fields)?,
        ..own
    })
}

pub(super) fn read_top_count(fields: &mut Fields, name: &str) -> Result<Option<u32>, ApiError> {
    Ok(fields.take_integer(name, 0..=MAX_TOP_LOGPROBS.into())?.map(|count| count as u32))
}

/// Reads the schema that a response format asks for. `holder` is the object that has its `schema`
/// field.
pub(crate) fn read_format(format: &Field, holder: &Field) -> Result<Option<Value>, ApiError> {
    let schema = holder.get("schema");
    match format.value["type"].as_str() {
        _ if format.is_absent() => Ok(None),
        Some("text") => Ok(None),
        // llama.cpp's clients put a schema beside `json_object`.
        Some("json_object") if format.value["schema"].is_object() => {
            Ok(Some(format.value["schema"].clone()))
        }
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") if schema.value.is_object() => Ok(Some(schema.value.clone())),
        Some("json_schema") => Err(schema.expected("a JSON schema")),
        _ => Err(format.expected("an object whose type is text, json_object or json_schema")),
    }
}
