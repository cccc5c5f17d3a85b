//! Reads a request's settings for reasoning. Each provider has its own spelling, and clients send
//! any of them to any route, so every dialect reads them all.

use covey_text::Effort;
use serde_json::Value;

use crate::{
    error::ApiError,
    http::{field::Field, fields::Fields},
};

/// Each of these fields may be a boolean, a level, or an object of those. Where two disagree, the
/// first wins.
const SETTINGS: [&str; 6] =
    ["enable_thinking", "think", "thinking", "reasoning_effort", "reasoning", "output_config"];

/// These are llama.cpp's, vLLM's and Alibaba's spellings.
const BUDGETS: [&str; 3] = ["thinking_budget_tokens", "thinking_token_budget", "thinking_budget"];

/// A request's settings for reasoning. The template decides whatever the request leaves out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Thinking {
    pub switch: Option<bool>,
    pub effort: Option<Effort>,
    /// The most tokens of reasoning.
    pub budget: Option<u32>,
}

impl Thinking {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let mut thinking = Self::default();
        for name in BUDGETS {
            thinking.add_budget(&fields.field(name))?;
        }
        for name in SETTINGS {
            thinking.add_setting(&fields.field(name))?;
        }
        Ok(thinking)
    }

    /// Whether the model is to reason. A level says so too, unless a switch says otherwise.
    pub fn is_enabled(&self) -> Option<bool> {
        self.switch.or(self.effort.map(|effort| effort != Effort::None))
    }

    fn add_setting(&mut self, setting: &Field) -> Result<(), ApiError> {
        if !setting.value.is_object() {
            return self.add_switch_or_level(setting);
        }
        for key in ["type", "enabled", "effort"] {
            self.add_switch_or_level(&setting.get(key))?;
        }
        for key in ["budget_tokens", "max_tokens"] {
            self.add_budget(&setting.get(key))?;
        }
        Ok(())
    }

    fn add_switch_or_level(&mut self, field: &Field) -> Result<(), ApiError> {
        let unknown =
            || field.expected("true, false, none, minimal, low, medium, high, xhigh or max");
        let word = match field.value {
            Value::Null => return Ok(()),
            Value::Bool(is_on) => is_on.to_string(),
            Value::String(word) => word.to_ascii_lowercase(),
            _ => return Err(unknown()),
        };
        match word.as_str() {
            "" | "auto" | "default" => {}
            "true" | "on" | "enabled" | "adaptive" => self.switch = self.switch.or(Some(true)),
            "false" | "off" | "disabled" | "between_tools" => {
                self.switch = self.switch.or(Some(false))
            }
            "ultra" => self.effort = self.effort.or(Some(Effort::Max)),
            level => self.effort = self.effort.or(Some(Effort::named(level).ok_or_else(unknown)?)),
        }
        Ok(())
    }

    fn add_budget(&mut self, field: &Field) -> Result<(), ApiError> {
        match field.value.as_f64() {
            None if field.is_absent() => {}
            Some(-1.0) => {}
            Some(tokens) if tokens >= 0.0 && tokens.fract() == 0.0 => {
                self.budget = self.budget.or(Some(tokens as u32));
            }
            _ => return Err(field.expected("a number of tokens, or -1 for no limit")),
        }
        Ok(())
    }
}
