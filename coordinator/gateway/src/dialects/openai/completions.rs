//! `/v1/completions`.

use covey_text::Parsed;
use serde::Serialize;

use super::{
    logprobs::{CompletionLogprobs, TokenNames},
    options::{read_format, read_request, read_top_count},
    respond::{Endpoint, Part, Stage},
};
use crate::{
    dialects::common::options::read_prompts,
    error::ApiError,
    http::fields::Fields,
    service::request::{Demands, Request},
};

/// OpenAI's default on this route.
const DEFAULT_MAX_TOKENS: u32 = 16;

pub(super) struct Completions {
    /// Present when log-probabilities are wanted.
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
        let format = fields.part("response_format");
        let schema = read_format(&format, &format.get("json_schema"))?;
        let route = Request {
            top_logprobs,
            echo: fields.take_flag("echo")?,
            max_tokens: Some(DEFAULT_MAX_TOKENS),
            demands: Demands {
                schema: schema.map(|it| ("response_format", it)),
                ..Demands::default()
            },
            ..Request::new(None, "prompt", prompts)
        };
        Ok((read_request(fields, route)?, Self { logprobs: top_logprobs.map(|_| names) }))
    }

    fn choice(&mut self, part: Part) -> Choice {
        let Part { stage, index, output, tokens, finish_reason } = part;
        // Nothing is parsed out of a completion.
        let text = |parsed| if let Parsed::Text(text) = parsed { text } else { String::new() };
        let text = output.into_iter().map(text).collect();
        let names = self.logprobs.filter(|_| stage == Stage::Whole || !tokens.is_empty());
        let logprobs = names.map(|names| CompletionLogprobs::new(tokens, names));
        Choice { index, text, logprobs, finish_reason }
    }
}
