//! How a prompt's output is read, and what is demanded of it.

use covey_text::{Markup, OutputParser};

use crate::{
    error::ApiError,
    models::ModelText,
    request::{CallChoice, Prompt, Request},
};

/// More tokens than any marker has.
const PROMPT_END_TOKENS: usize = 48;

pub(crate) fn guide(
    request: &Request,
    prompt: &Prompt,
    tokens: &[u32],
    text: &ModelText,
) -> Result<OutputParser, ApiError> {
    let (markup, tools) = match (prompt, &text.template) {
        (Prompt::Chat(chat), Ok(template)) => (template.markup(chat.has_tools()), chat.tools()),
        _ => (Markup::default(), Vec::new()),
    };
    let end = text.tokenizer.decode(&tokens[tokens.len().saturating_sub(PROMPT_END_TOKENS)..]);
    let demands = &request.demands;
    let field = match (&demands.schema, &demands.call) {
        (Some((field, _)), _) => field,
        (_, CallChoice::Required | CallChoice::Named(_)) => "tool_choice",
        _ if tools.iter().any(|tool| tool.strict) => "tools",
        _ if markup.has_reasoning() && demands.reasoning_budget.is_some() => "thinking",
        _ => return Ok(OutputParser::new(markup, tools.into(), markup.opens_reasoning(&end))),
    };
    Err(ApiError::unsupported(field, "decoding cannot be constrained; ask in the prompt"))
}
