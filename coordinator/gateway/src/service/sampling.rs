//! Sampling settings. The request's come first, then the model's, and then llama.cpp's defaults.

use std::ops::RangeInclusive;

use covey_proto::peer::{LogitBias, Sampling};
use covey_registry::generation::GenerationConfig;

/// The frequency and presence penalties that a request may give.
pub(crate) const COUNT_PENALTY: RangeInclusive<f32> = -2.0..=2.0;

/// These are llama.cpp's defaults, which people expect of a file that recommends nothing.
const DEFAULT_TEMPERATURE: f32 = 0.8;
const DEFAULT_TOP_K: u32 = 40;
const DEFAULT_TOP_P: f32 = 0.95;
const DEFAULT_MIN_P: f32 = 0.05;

/// A request's sampling settings, each of which may be left out. The dialect has checked their
/// ranges.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SamplingOptions {
    pub temperature: Option<f32>,
    /// 0 turns top-k off.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    /// How many of the latest tokens the penalties see.
    pub penalty_window: Option<u32>,
    pub logit_bias: Vec<LogitBias>,
    pub seed: Option<u64>,
}

impl SamplingOptions {
    /// Makes every setting explicit, the seed too, so that any coordinator samples the same tokens.
    pub fn resolve(self, model: &GenerationConfig) -> Sampling {
        let bans = model.suppress_tokens.iter().map(|&token| LogitBias { token, bias: f32::MIN });
        Sampling {
            temperature: self.temperature.or(model.temperature).unwrap_or(DEFAULT_TEMPERATURE),
            top_k: self.top_k.or(model.top_k).unwrap_or(DEFAULT_TOP_K),
            top_p: self.top_p.or(model.top_p).unwrap_or(DEFAULT_TOP_P),
            min_p: self.min_p.or(model.min_p).unwrap_or(DEFAULT_MIN_P),
            repeat_penalty: self.repeat_penalty.or(model.repeat_penalty).unwrap_or(1.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            penalty_window: self.penalty_window,
            // The model's bans come last, so that no bias lifts one.
            logit_bias: self.logit_bias.into_iter().chain(bans).collect(),
            seed: self.seed.unwrap_or_else(rand::random),
            ..Sampling::default()
        }
    }
}
