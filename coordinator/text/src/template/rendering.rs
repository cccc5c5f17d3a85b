//! Renders one request with one template. If the template fails, the request is fitted to it a step
//! at a time, because a client sends its history and its tools again with every turn: rejecting
//! them once would end the conversation.

use jiff::ZonedDateTime;
use serde_json::{Value, json};

use super::conventions::probe_tools;
use super::jinja::Program;
use super::prefill::{self, Prefill};
use super::turns::text;
use super::{ChatTemplate, TemplateError, Variant, schemas, sentinel};
use crate::markup::HERMES;
use crate::{ChatRequest, Tokenizer};

pub(super) struct Rendering<'a> {
    pub template: &'a ChatTemplate,
    pub variant: &'a Variant,
    pub request: &'a ChatRequest,
    pub now: &'a ZonedDateTime,
    /// With a tokenizer, the text has sentinels and is meant for that tokenizer. Without one, it is
    /// meant for people.
    pub tokenizer: Option<&'a Tokenizer>,
}

/// What becomes of the last message.
#[derive(Clone, Copy, PartialEq)]
enum Last {
    Kept,
    /// The message's content is followed by [`prefill::CUT`], at which the rendering is cut.
    WithCut,
    Removed,
}

/// How earlier turns are given to the template, from the most faithful way to the safest.
#[derive(Clone, Copy, PartialEq)]
enum History {
    AsProbed,
    TextArguments,
    /// The template gets only alternating user and assistant texts, with tool calls and results
    /// written into them.
    Plain,
}

impl Rendering<'_> {
    pub fn run(&self) -> Result<String, TemplateError> {
        let source = self.trusted(&self.variant.source);
        let program = Program::compile(&source, self.now)?;
        let markup = self.variant.markup;
        let Some(prefill) = Prefill::of(self.request, markup) else {
            return self.fit(&program, Last::Kept);
        };
        let keeps_reasoning =
            self.variant.conventions.writes_last_reasoning && !prefill.has_inline_markers;
        if prefill.answer.is_some()
            && (prefill.reasoning.is_none() || keeps_reasoning)
            && let Some(prompt) = self.fit(&program, Last::WithCut).ok().and_then(prefill::cut)
        {
            return Ok(prompt);
        }
        let mut prompt = self.fit(&program, Last::Removed)?;
        prefill
            .write(&mut prompt, markup, &|text| self.trusted(text), &|text| self.untrusted(text));
        Ok(prompt)
    }

    /// Prepares text that the model's makers wrote.
    fn trusted(&self, text: &str) -> String {
        self.tokenizer.map_or_else(|| text.into(), |tokenizer| sentinel::tag(text, tokenizer))
    }

    /// Prepares text that the client wrote.
    fn untrusted(&self, text: &str) -> String {
        if self.tokenizer.is_some() { sentinel::escape(text) } else { text.into() }
    }

    /// Renders the request in the most faithful form that the template accepts. If it accepts none,
    /// the error is the one for the request as it was sent.
    fn fit(&self, program: &Program, last: Last) -> Result<String, TemplateError> {
        let error = match program.render(&self.variables(History::AsProbed, last)) {
            Err(error @ (TemplateError::Refused(_) | TemplateError::Render(_))) => error,
            outcome => return outcome,
        };
        let mut tools = None;
        for history in [History::AsProbed, History::TextArguments, History::Plain] {
            let mut variables = self.variables(history, last);
            if self.request.has_tools() {
                let fitted = tools.get_or_insert_with(|| fit_tools(program, &mut variables));
                variables["tools"] = Value::clone(fitted);
            } else if history == History::AsProbed {
                continue;
            }
            match program.render(&variables) {
                Ok(prompt) => return Ok(prompt),
                Err(TemplateError::TooMuchWork) => break,
                Err(_) => {}
            }
        }
        Err(error)
    }

    fn variables(&self, history: History, last: Last) -> Value {
        let Variant { conventions, caps, levels, markup, .. } = self.variant;
        let mut conventions = *conventions;
        conventions.text_arguments |= history == History::TextArguments;
        let caps = if history == History::Plain { caps.minimal() } else { *caps };
        let mut variables = conventions.variables(self.request);
        levels.apply(self.request.effort, &mut variables);
        let mut variables = Value::Object(variables);
        if self.tokenizer.is_some() {
            sentinel::escape_json(&mut variables);
        }
        let mut messages = match variables["messages"].take() {
            Value::Array(messages) => messages,
            _ => Vec::new(),
        };
        match (last, messages.last_mut()) {
            (Last::WithCut, Some(message)) => {
                message["content"] = [text(&message["content"]), prefill::CUT].concat().into();
            }
            (Last::Removed, _) => {
                messages.pop();
                variables["add_generation_prompt"] = true.into();
            }
            _ => {}
        }
        if self.tokenizer.is_some() || history == History::Plain {
            let tools = variables.get_mut("tools").and_then(Value::as_array_mut);
            let tools = tools.map(Vec::as_mut_slice).unwrap_or_default();
            let format = markup.tools.unwrap_or(&HERMES);
            caps.add_tools(&mut messages, tools, format, &|text| self.trusted(text));
        }
        caps.arrange(&mut messages, self.request.has_tools());
        variables["messages"] = messages.into();
        conventions.finish(&mut variables);
        variables["bos_token"] = self.trusted(&self.template.bos).into();
        variables["eos_token"] = self.trusted(&self.template.eos).into();
        variables
    }
}

/// Fits each tool to the template by itself, so that one odd schema changes neither the other tools
/// nor the history.
fn fit_tools(program: &Program, variables: &mut Value) -> Value {
    let mut tools = variables["tools"].take();
    let trial = |tool: &Value| {
        json!({"messages": [{"role": "user", "content": "?"}], "tools": [tool],
            "add_generation_prompt": true, "bos_token": "", "eos_token": ""})
    };
    let is_rendered = |tool: &Value| program.render(&trial(tool)).is_ok();
    if is_rendered(&probe_tools()[0]) {
        for tool in tools.as_array_mut().into_iter().flatten() {
            schemas::fit(tool, is_rendered);
        }
    }
    tools
}
