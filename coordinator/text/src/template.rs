//! A model's chat template, rendered as transformers renders it.
//!
//! - `conventions`: the form in which a template takes content, reasoning and arguments.
//! - `effort`: the levels of reasoning effort that a template accepts.
//! - `caps`: what a template can render, and how a conversation is fitted to that.
//! - `jinja`: the engine, set up to behave as Jinja2 does under transformers.
//! - `json`: Python's `json.dumps`, for the `tojson` filter.
//! - `sentinel`: tells the template's control tokens from text that looks like them.
//! - `prefill`: a last message that the model continues.
//! - `python`: Python's floats, operators and string methods.
//! - `rendering`: renders one request, and falls back to simpler forms if the template fails.
//! - `schemas`: tools, rewritten for templates that fail on their schemas.
//! - `turns`: messages, rearranged for templates that take them only in a fixed order.

mod caps;
mod conventions;
mod effort;
mod jinja;
mod json;
mod prefill;
mod python;
mod rendering;
mod schemas;
mod sentinel;
mod turns;

use covey_formats::vocabulary::keys;
use covey_formats::{Metadata, MetadataError, Strings};
use jiff::ZonedDateTime;
use serde_json::{Value, json};

use crate::markup::HERMES;
use crate::{ChatRequest, Markup, Tokenizer};
use caps::TemplateCaps;
use conventions::Conventions;
use effort::EffortLevels;
use jinja::Program;
pub use prefill::OutputStart;
use prefill::Prefill;
use rendering::Rendering;

/// The key under which a JSON file has a template, or a list of named ones.
const SETTINGS_KEY: &str = "chat_template";

/// Renders a probe conversation from a template's variables. The text is empty if the template
/// fails.
type Probe<'a> = &'a dyn Fn(Value) -> String;

/// Prepares text for a prompt, by tagging its control tokens or by escaping it.
type TextFilter<'a> = &'a dyn Fn(&str) -> String;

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
    /// A JSON file was given for a template, and holds none.
    #[error(
        "the JSON given with --chat-template has no `chat_template`, or none named \"default\""
    )]
    NotInSettings,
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
    /// The template failed on this request.
    #[error("the chat template cannot render this conversation: {0}")]
    Render(String),
    /// The template ran out of fuel.
    #[error("the chat template takes too long to render this conversation; shorten it")]
    TooMuchWork,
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

/// One template's source, and what probing has shown about it.
#[derive(Debug, Clone)]
struct Variant {
    source: String,
    conventions: Conventions,
    caps: TemplateCaps,
    levels: EffortLevels,
    markup: Markup,
}

impl ChatTemplate {
    /// Makes a template from its Jinja source, whose syntax is checked here, or from the text of a
    /// `chat_template.json` or a `tokenizer_config.json`.
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self, TemplateError> {
        let settings = read_settings(source);
        let (plain, for_tools) = match settings.as_ref().map(|settings| &settings[SETTINGS_KEY]) {
            None => (Some(source), None),
            Some(Value::Array(listed)) => {
                let named =
                    |name| listed.iter().find(|entry| entry["name"] == name)?["template"].as_str();
                (named("default"), named("tool_use"))
            }
            Some(single) => (single.as_str().filter(|source| !source.trim().is_empty()), None),
        };
        Ok(Self {
            plain: Variant::new(plain.ok_or(TemplateError::NotInSettings)?)?,
            for_tools: for_tools.map(Variant::new).transpose()?,
            bos: bos.into(),
            eos: eos.into(),
        })
    }

    /// Strips a file's text down to what [`new`](Self::new) reads of it, since a tokenizer's other
    /// settings can be large.
    pub fn strip_settings(source: &str) -> String {
        match read_settings(source) {
            Some(settings) => json!({SETTINGS_KEY: settings[SETTINGS_KEY]}).to_string(),
            None => source.into(),
        }
    }

    /// Reads the model's own template. No tokenizer is built.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, TemplateError> {
        let source = metadata.optional::<&str>(keys::CHAT_TEMPLATE)?;
        let source = source.filter(|source| !source.is_empty()).ok_or(TemplateError::Missing)?;
        let for_tools = metadata.optional(keys::TOOL_CHAT_TEMPLATE)?.map(Variant::new);
        Ok(Self { for_tools: for_tools.transpose()?, ..Self::for_model(source, metadata)? })
    }

    /// Makes a template to replace the model's own, with the model's BOS and EOS text.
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

    /// The state in which a request's prompt leaves the output. `prompt_end` is the text of the
    /// prompt's last few tokens.
    pub fn output_start(&self, request: &ChatRequest, prompt_end: &str) -> OutputStart {
        let markup = self.markup(request.has_tools());
        Prefill::of(request, markup).and_then(Prefill::start).unwrap_or_else(|| OutputStart {
            in_reasoning: markup.opens_reasoning(prompt_end),
            continued: String::new(),
        })
    }

    /// Renders the template's exact text, for people to read. Tokenizing that text would let
    /// content pose as control tokens, so use [`encode`](Self::encode) for a model.
    pub fn render(
        &self,
        request: &ChatRequest,
        now: &ZonedDateTime,
    ) -> Result<String, TemplateError> {
        let variant = self.variant(request.has_tools());
        Rendering { template: self, variant, request, now, tokenizer: None }.run()
    }

    /// Renders and tokenizes a prompt. Only the template's own text yields control tokens, and a
    /// model that expects a BOS gets exactly one. Tools, calls and results that the template would
    /// leave out are written into the messages.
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
        let rendering =
            Rendering { template: self, variant, request, now, tokenizer: Some(tokenizer) };
        let mut tokens = sentinel::encode(&rendering.run()?, tokenizer);
        // Some templates put white space before their BOS.
        let is_text = |token: &&u32| !tokenizer.token_bytes(**token).trim_ascii().is_empty();
        if let Some(bos) =
            tokenizer.added_bos().filter(|bos| tokens.iter().find(is_text) != Some(bos))
        {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    fn variant(&self, has_tools: bool) -> &Variant {
        match &self.for_tools {
            Some(for_tools) if has_tools => for_tools,
            _ => &self.plain,
        }
    }
}

/// Parses the text as a JSON object, if it is one.
fn read_settings(source: &str) -> Option<Value> {
    serde_json::from_str(source.trim_start_matches('\u{FEFF}')).ok().filter(Value::is_object)
}

impl Variant {
    fn new(published: &str) -> Result<Self, TemplateError> {
        let source = jinja::prepare(published);
        let markup = Markup::of_template(&source);
        let program = Program::compile(&source, &ZonedDateTime::default())?;
        let probe = |given: Value| {
            let mut variables = json!({"add_generation_prompt": true, "documents": null,
                "bos_token": "", "eos_token": ""});
            for (name, value) in given.as_object().into_iter().flatten() {
                variables[name] = value.clone();
            }
            program.render(&variables).unwrap_or_default()
        };
        let conventions = Conventions::probe(&probe);
        let levels = EffortLevels::probe(&probe);
        let caps = TemplateCaps::probe(markup.tools, &|body| {
            let Ok(request) = ChatRequest::from_json(&body) else { return String::new() };
            let mut variables = conventions.variables(&request).into();
            conventions.finish(&mut variables);
            probe(variables)
        });
        drop(program);
        Ok(Self { source, conventions, caps, levels, markup })
    }
}

#[cfg(test)]
mod tests;
