//! A last message that the model continues.

use super::Own;
use super::marks;
use crate::markup::formats::{ReasoningFormat, harmony};
use crate::{ChatRequest, Markup};

/// Follows the text to continue through the template, and shows where to cut the rendering. Its
/// space shows whether the template trims that text. The rest is a Unicode noncharacter.
pub(super) const CUT: &str = "\u{FDD4} ";

/// The state in which a prompt leaves the model's output.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OutputStart {
    /// Whether the output begins inside the reasoning.
    pub in_reasoning: bool,
    /// The text of the reasoning, or else of the answer, that the output goes on from.
    pub continued: String,
}

/// What the model is taken to have written already.
#[derive(Debug, Clone, Copy)]
pub(super) struct Prefill<'a> {
    pub reasoning: Option<&'a str>,
    /// It is absent while the reasoning is open.
    pub answer: Option<&'a str>,
    /// Whether the client wrote the reasoning's markers into the content, with their white space.
    pub is_spelled: bool,
}

impl<'a> Prefill<'a> {
    pub fn of(request: &'a ChatRequest, markup: Markup) -> Option<Self> {
        let message = request.messages.last().filter(|_| request.is_continued)?;
        let field = |key| message.get(key)?.as_str().filter(|text| !text.is_empty());
        let answer = field("content");
        let format = markup.reasoning.filter(|_| field("role") == Some("assistant"));
        let spelled = format.and_then(|format| {
            let rest = answer?.trim_start().strip_prefix(format.open)?;
            Some(
                rest.split_once(format.close)
                    .map_or((rest, None), |(reasoning, answer)| (reasoning, Some(answer))),
            )
        });
        Some(match spelled {
            Some((reasoning, answer)) => {
                Self { reasoning: Some(reasoning), answer, is_spelled: true }
            }
            None => Self {
                reasoning: format.and(field("reasoning_content")),
                answer,
                is_spelled: false,
            },
        })
    }

    /// The start of the output, unless the message has nothing to continue.
    pub fn start(self) -> Option<OutputStart> {
        let continued = self.answer.or(self.reasoning)?.to_owned();
        Some(OutputStart { in_reasoning: self.answer.is_none(), continued })
    }

    /// Adds the message to a prompt that opens the assistant's turn, as the model would write it.
    /// `given` prepares the client's text for the prompt.
    pub fn write(self, prompt: &mut String, markup: Markup, own: Own, given: Own) {
        let is_harmony = markup.tools.is_some_and(|format| format.is_harmony());
        if let Some(format) = markup.reasoning.filter(|_| self.reasoning.or(self.answer).is_some())
        {
            let padding = if self.is_spelled { "" } else { format.padding };
            if let Some(reasoning) = self.reasoning {
                remove_reasoning_markers(prompt, format);
                prompt.extend([&own(format.open), padding, &given(reasoning)]);
            }
            let is_open = self.reasoning.is_some() || markup.opens_reasoning(prompt);
            if is_open && self.answer.is_some() {
                let gap = if self.is_spelled { "" } else { format.gap };
                prompt.extend([padding, &own(format.close), &own(gap)]);
            }
        }
        if let Some(answer) = self.answer {
            prompt.extend([own(if is_harmony { harmony::FINAL } else { "" }), given(answer)]);
        }
    }
}

/// Takes off the markers with which a template opens the reasoning, or rules it out.
fn remove_reasoning_markers(prompt: &mut String, format: &ReasoningFormat) {
    for marker in [format.close, format.open] {
        if let Some(before) = prompt.trim_end().strip_suffix(marker) {
            prompt.truncate(marks::without_last_mark(before).len());
        }
    }
}

/// The part of a rendering before [`CUT`], as transformers takes it.
pub(super) fn cut(mut rendered: String) -> Option<String> {
    let (before, after) = rendered.split_at(rendered.rfind(CUT.trim_end())?);
    let kept = if after.starts_with(CUT) { before } else { before.trim_end() };
    rendered.truncate(kept.len());
    Some(rendered)
}
