//! `/v1/completions`.

use covey_text::Parsed;
use serde::Serialize;

use super::{
    logprobs::{CompletionLogprobs, TokenNames},
    options::{read_format, read_request, read_top_count},
    respond::{ChoicePart, Endpoint, PartKind},
};
use crate::{
    dialects::common::options::read_prompts,
    error::ApiError,
    http::fields::Fields,
    service::request::{OutputRequirements, Request, ResponseSchema},
};

/// OpenAI's default for `max_tokens` on this route.
const DEFAULT_MAX_TOKENS: u32 = 16;

pub(super) struct Completions {
    /// How tokens are named in log-probabilities. It is absent unless those are wanted.
    logprobs: Option<TokenNames>,
}

#[derive(Serialize)]
pub(super) struct Choice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const OPENS_CHOICES: bool = false;

    type Choice = Choice;

    fn read(fields: &mut Fields) -> Result<(Request, Self), ApiError> {
        let prompts = read_prompts(fields, "prompt")?;
        let top_logprobs = read_top_count(fields, "logprobs")?;
        let names = TokenNames::read(fields)?;
        let format = fields.field("response_format");
        let schema = read_format(&format, &format.get("json_schema"))?;
        let route = Request {
            top_logprobs,
            echo: fields.take_flag("echo")?,
            max_tokens: Some(DEFAULT_MAX_TOKENS),
            requirements: OutputRequirements {
                schema: schema.map(|schema| ResponseSchema { field: "response_format", schema }),
                ..OutputRequirements::default()
            },
            ..Request::new(None, "prompt", prompts)
        };
        Ok((read_request(fields, route)?, Self { logprobs: top_logprobs.map(|_| names) }))
    }

    fn choice(&mut self, part: ChoicePart) -> Choice {
        let ChoicePart { kind, index, output, tokens, finish_reason } = part;
        // Nothing is parsed out of a completion.
        let text = |parsed| if let Parsed::Text(text) = parsed { text } else { String::new() };
        let text = output.into_iter().map(text).collect();
        let logprobs = match self.logprobs {
            Some(names) if kind == PartKind::Whole || !tokens.is_empty() => {
                Some(CompletionLogprobs::new(tokens, names))
            }
            _ => None,
        };
        Choice { index, text, logprobs, finish_reason }
    }
}
