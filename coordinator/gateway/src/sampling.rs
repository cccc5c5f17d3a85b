//! Sampling settings: the request's, then the model's, then llama.cpp's defaults.

use std::ops::RangeInclusive;

use covey_formats::{Metadata, Strings, vocabulary::keys};
use covey_proto::peer::{LogitBias, Sampling};

pub(crate) const TEMPERATURE: RangeInclusive<f32> = 0.0..=100.0;
pub(crate) const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
pub(crate) const REPEAT_PENALTY: RangeInclusive<f32> = 0.01..=100.0;
pub(crate) const COUNT_PENALTY: RangeInclusive<f32> = -2.0..=2.0;

/// llama.cpp's defaults, which are what people expect of a file that recommends nothing.
const DEFAULT_TEMPERATURE: f32 = 0.8;
const DEFAULT_TOP_K: u32 = 40;
const DEFAULT_TOP_P: f32 = 0.95;
const DEFAULT_MIN_P: f32 = 0.05;

/// Settings that may each be left out. A dialect checks them against the ranges above.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SamplingOptions {
    pub temperature: Option<f32>,
    /// 0 is off.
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
    /// What the model's maker recommends. An unusable value is passed over, since it would
    /// otherwise fail requests that did nothing wrong.
    pub fn recommended(metadata: &Metadata) -> Self {
        let get = |name: &str| metadata.get(&format!("general.sampling.{name}"));
        let number = |name, range: RangeInclusive<f32>| {
            get(name)?.as_f32().filter(|number| range.contains(number))
        };
        Self {
            temperature: number("temp", TEMPERATURE),
            top_k: get("top_k").and_then(|value| value.as_integer()?.max(0).try_into().ok()),
            top_p: number("top_p", PROBABILITY),
            min_p: number("min_p", PROBABILITY),
            repeat_penalty: number("penalty_repeat", REPEAT_PENALTY),
            logit_bias: suppressed(metadata),
            ..Self::default()
        }
    }

    /// Makes every setting explicit, the seed too, so that any coordinator draws the same tokens.
    pub fn resolve(self, model: &Self) -> Sampling {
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
            logit_bias: [&self.logit_bias[..], &model.logit_bias].concat(),
            seed: self.seed.unwrap_or_else(rand::random),
            ..Sampling::default()
        }
    }
}

/// A ban on each token that the model's maker suppresses, such as the markers of images and sound.
fn suppressed(metadata: &Metadata) -> Vec<LogitBias> {
    let size = metadata.required::<&Strings>(keys::TOKENS).map_or(0, Strings::len);
    let mut tokens: Vec<i64> = metadata.required(keys::SUPPRESS).unwrap_or_default();
    tokens.retain(|token| (0..size as i64).contains(token));
    tokens.sort_unstable();
    tokens.dedup();
    tokens.into_iter().map(|token| LogitBias { token: token as u32, bias: f32::MIN }).collect()
}
