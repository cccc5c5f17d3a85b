//! Assistant prefill: a last message that the model continues.

use super::TextFilter;
use super::sentinel;
use crate::markup::formats::{ReasoningFormat, harmony};
use crate::{ChatRequest, Markup};

/// This is appended to the text to continue, and shows where to cut the rendering. Its space shows
/// whether the template trims that text. The rest is a Unicode noncharacter.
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
    /// The answer is absent while the reasoning is open.
    pub answer: Option<&'a str>,
    /// Whether the client wrote the reasoning's markers into the content, with their white space.
    pub has_inline_markers: bool,
}

impl<'a> Prefill<'a> {
    pub fn of(request: &'a ChatRequest, markup: Markup) -> Option<Self> {
        let message = request.continued_message()?;
        let field = |key| message.get(key)?.as_str().filter(|text| !text.is_empty());
        let answer = field("content");
        let format = if field("role") == Some("assistant") { markup.reasoning } else { None };
        let spelled = format.and_then(|format| {
            let rest = answer?.trim_start().strip_prefix(format.open)?;
            Some(
                rest.split_once(format.close)
                    .map_or((rest, None), |(reasoning, answer)| (reasoning, Some(answer))),
            )
        });
        Some(match spelled {
            Some((reasoning, answer)) => {
                Self { reasoning: Some(reasoning), answer, has_inline_markers: true }
            }
            None => Self {
                reasoning: format.and(field("reasoning_content")),
                answer,
                has_inline_markers: false,
            },
        })
    }

    /// Gives the state in which the output starts, unless the message has nothing to continue.
    pub fn start(self) -> Option<OutputStart> {
        let continued = self.answer.or(self.reasoning)?.to_owned();
        Some(OutputStart { in_reasoning: self.answer.is_none(), continued })
    }

    /// Adds the message to a prompt that opens the assistant's turn, as the model would write it.
    /// `trusted` prepares the format's markers for the prompt, and `untrusted` the client's text.
    pub fn write(
        self,
        prompt: &mut String,
        markup: Markup,
        trusted: TextFilter,
        untrusted: TextFilter,
    ) {
        let is_harmony = markup.tools.is_some_and(|format| format.is_harmony());
        if let Some(format) = markup.reasoning
            && self.reasoning.or(self.answer).is_some()
        {
            let padding = if self.has_inline_markers { "" } else { format.padding };
            if let Some(reasoning) = self.reasoning {
                remove_reasoning_markers(prompt, format);
                prompt.extend([&trusted(format.open), padding, &untrusted(reasoning)]);
            }
            let is_open = self.reasoning.is_some() || markup.opens_reasoning(prompt);
            if is_open && self.answer.is_some() {
                let gap = if self.has_inline_markers { "" } else { format.gap };
                prompt.extend([padding, &trusted(format.close), &trusted(gap)]);
            }
        }
        if let Some(answer) = self.answer {
            prompt
                .extend([trusted(if is_harmony { harmony::FINAL } else { "" }), untrusted(answer)]);
        }
    }
}

/// Removes the markers with which a template opens the reasoning, or opens and closes it at once.
fn remove_reasoning_markers(prompt: &mut String, format: &ReasoningFormat) {
    for marker in [format.close, format.open] {
        if let Some(before) = prompt.trim_end().strip_suffix(marker) {
            prompt.truncate(sentinel::strip_last_sentinel(before).len());
        }
    }
}

/// Cuts a rendering at [`CUT`], as transformers does for `continue_final_message`.
pub(super) fn cut(mut rendered: String) -> Option<String> {
    let (before, after) = rendered.split_at(rendered.rfind(CUT.trim_end())?);
    let kept = if after.starts_with(CUT) { before } else { before.trim_end() };
    rendered.truncate(kept.len());
    Some(rendered)
}
