//! A model's chat template, rendered as transformers renders it.
//!
//! - `habits`: a conversation, fitted to what the template can render.
//! - `jinja`: the engine, set up to behave as Jinja2 does under transformers.
//! - `json`: Python's `json.dumps`, for the `tojson` filter.
//! - `marks`: how the template's control tokens are told from text that looks like them.
//! - `turns`: messages, rearranged for templates that take them only in a fixed order.

mod habits;
mod jinja;
mod json;
mod marks;
mod turns;

use covey_formats::vocabulary::keys;
use covey_formats::{Metadata, MetadataError, Strings};
use jiff::ZonedDateTime;
use serde_json::Value;

use crate::chat::Conventions;
use crate::markup::HERMES;
use crate::{ChatRequest, Markup, Tokenizer};
use habits::Habits;

/// Why a chat did not become a prompt.
#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    /// The model's file holds no template.
    #[error(
        "the model has no chat template; use its instruct variant, give one with --chat-template, \
         or send a plain prompt to /v1/completions"
    )]
    Missing,
    /// A key that the template needs has the wrong type.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    /// The template is not valid Jinja.
    #[error("the chat template is not valid Jinja ({0}); give another with --chat-template")]
    Syntax(String),
    /// The template called `raise_exception`: the request is at fault.
    #[error("the model's chat template refuses this conversation: {0}")]
    Refused(String),
    /// The request has tools, and the template no way to call them.
    #[error(
        "the model's chat template has no tool support; use another model, or load this one with \
         --tool-format generic"
    )]
    NoTools,
    /// The template failed on this request, or ran out of fuel.
    #[error("the chat template cannot render this conversation: {0}")]
    Render(String),
}

/// A chat template with the BOS and EOS text of its model.
#[derive(Debug, Clone)]
pub struct ChatTemplate {
    plain: Variant,
    /// The variant that some models publish for requests with tools.
    for_tools: Option<Variant>,
    bos: String,
    eos: String,
}

#[derive(Debug, Clone)]
struct Variant {
    source: String,
    habits: Habits,
    markup: Markup,
}

/// What a rendering is for.
#[derive(Clone, Copy)]
enum Purpose<'a> {
    /// To learn the template's habits.
    Probe,
    Text,
    Tokens(&'a Tokenizer),
}

impl ChatTemplate {
    /// A template from its Jinja source, whose syntax is checked here.
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self, TemplateError> {
        Ok(Self { plain: Variant::new(source)?, for_tools: None, bos: bos.into(), eos: eos.into() })
    }

    /// The model's own template. No tokenizer is built.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, TemplateError> {
        let source = metadata.optional::<&str>(keys::CHAT_TEMPLATE)?;
        let source = source.filter(|source| !source.is_empty()).ok_or(TemplateError::Missing)?;
        let for_tools = metadata.optional(keys::TOOL_CHAT_TEMPLATE)?.map(Variant::new);
        Ok(Self { for_tools: for_tools.transpose()?, ..Self::for_model(source, metadata)? })
    }

    /// Another template in place of the model's own, with the model's BOS and EOS text.
    pub fn for_model(source: &str, metadata: &Metadata) -> Result<Self, TemplateError> {
        let tokens = metadata.optional::<&Strings>(keys::TOKENS)?;
        let text = |key| -> Result<&str, MetadataError> {
            let token = metadata.optional::<u32>(key)?.and_then(|id| tokens?.get(id as usize));
            Ok(token.unwrap_or_default())
        };
        Self::new(source, text(keys::BOS)?, text(keys::EOS)?)
    }

    /// Sets the text of the `bos_token` variable.
    #[must_use]
    pub fn with_bos(self, bos: &str) -> Self {
        Self { bos: bos.into(), ..self }
    }

    /// Sets the text of the `eos_token` variable.
    #[must_use]
    pub fn with_eos(self, eos: &str) -> Self {
        Self { eos: eos.into(), ..self }
    }

    /// Gives Hermes-style tool calls to a template that has no format of its own.
    #[must_use]
    pub fn with_generic_tools(mut self) -> Self {
        self.for_tools.as_mut().unwrap_or(&mut self.plain).markup.tools.get_or_insert(&HERMES);
        self
    }

    /// How the model marks its output, in a conversation with tools or without.
    pub fn markup(&self, has_tools: bool) -> Markup {
        self.variant(has_tools).markup
    }

    /// The template's exact text, for people to read. Tokenizing it would let content pose as
    /// control tokens: [`encode`](Self::encode) does not.
    pub fn render(
        &self,
        request: &ChatRequest,
        now: &ZonedDateTime,
    ) -> Result<String, TemplateError> {
        self.variant(request.has_tools()).run(request, [&self.bos, &self.eos], now, Purpose::Text)
    }

    /// The prompt's tokens. Only the template's own text yields control tokens, and no BOS is
    /// added to what it writes. Tools, calls and results that the template would leave out are
    /// written into the messages.
    pub fn encode(
        &self,
        request: &ChatRequest,
        tokenizer: &Tokenizer,
        now: &ZonedDateTime,
    ) -> Result<Vec<u32>, TemplateError> {
        let variant = self.variant(request.has_tools());
        if request.has_tools() && variant.markup.tools.is_none() {
            return Err(TemplateError::NoTools);
        }
        let marked =
            variant.run(request, [&self.bos, &self.eos], now, Purpose::Tokens(tokenizer))?;
        Ok(marks::encode(&marked, tokenizer))
    }

    fn variant(&self, has_tools: bool) -> &Variant {
        self.for_tools.as_ref().filter(|_| has_tools).unwrap_or(&self.plain)
    }
}

impl Variant {
    fn new(published: &str) -> Result<Self, TemplateError> {
        let source = jinja::prepare(published)?;
        let markup = Markup::of_template(&source);
        let mut variant = Self { source, habits: Habits::default(), markup };
        variant.habits = Habits::probe(published, markup.tools, |body| {
            let run = |request| {
                variant.run(&request, ["", ""], &ZonedDateTime::default(), Purpose::Probe).ok()
            };
            ChatRequest::from_json(&body).ok().and_then(run).unwrap_or_default()
        });
        Ok(variant)
    }

    fn run(
        &self,
        request: &ChatRequest,
        [bos, eos]: [&str; 2],
        now: &ZonedDateTime,
        purpose: Purpose,
    ) -> Result<String, TemplateError> {
        let own = |text: &str| match purpose {
            Purpose::Tokens(tokenizer) => marks::mark(text, tokenizer),
            _ => text.to_owned(),
        };
        let attempt = |conventions| {
            let mut variables = Value::Object(request.variables(conventions));
            let mut tools = Vec::new();
            if let Purpose::Tokens(_) = purpose {
                marks::escape_json(&mut variables);
                tools = variables["tools"].as_array().cloned().unwrap_or_default();
            }
            if let Value::Array(messages) = &mut variables["messages"] {
                if matches!(purpose, Purpose::Tokens(_)) {
                    let format = self.markup.tools.unwrap_or(&HERMES);
                    self.habits.add_tools(messages, &mut tools, format, &own);
                }
                if !matches!(purpose, Purpose::Probe) {
                    self.habits.arrange(messages, request.has_tools());
                }
            }
            if !tools.is_empty() {
                variables["tools"] = tools.into();
            }
            variables["bos_token"] = own(bos).into();
            variables["eos_token"] = own(eos).into();
            jinja::render(&own(&self.source), &variables, now)
        };
        let conventions = conventions(&self.source);
        match attempt(conventions) {
            // Most templates take a call's arguments as an object. Those that join them to other
            // text fail on one, and nothing else tells the two kinds apart.
            Err(error @ TemplateError::Render(_)) if request.has_tool_calls() => {
                attempt(Conventions { parsed_arguments: false, ..conventions }).map_err(|_| error)
            }
            outcome => outcome,
        }
    }
}

/// A template is given null content, or the `developer` role, only if it looks for them. The
/// others would fail, print `None` or drop the message.
fn conventions(source: &str) -> Conventions {
    let tests_for_none = |rest: &str| {
        let rest = rest.trim_start_matches(['\'', '"', ']', ')', ' ']);
        rest.starts_with("is none") || rest.starts_with("is not none")
    };
    Conventions {
        null_content: source.split("content").skip(1).any(tests_for_none),
        developer_role: source.contains("'developer'") || source.contains("\"developer\""),
        parsed_arguments: true,
        null_tools: source.split("tools").skip(1).any(tests_for_none),
        thinking_key: source.contains("message.thinking"),
    }
}

#[cfg(test)]
mod tests;
