//! Sampling settings: the request's, then the model's, then none.

use std::ops::RangeInclusive;

use covey_formats::Metadata;
use covey_proto::peer::{LogitBias, Sampling};

pub(crate) const TEMPERATURE: RangeInclusive<f32> = 0.0..=100.0;
pub(crate) const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
pub(crate) const REPEAT_PENALTY: RangeInclusive<f32> = 0.01..=100.0;
pub(crate) const COUNT_PENALTY: RangeInclusive<f32> = -2.0..=2.0;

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
            top_k: get("top_k").and_then(|value| value.as_integer()?.try_into().ok()),
            top_p: number("top_p", PROBABILITY),
            min_p: number("min_p", PROBABILITY),
            repeat_penalty: number("penalty_repeat", REPEAT_PENALTY),
            ..Self::default()
        }
    }

    /// Makes every setting explicit, the seed too, so that any coordinator draws the same tokens.
    pub fn resolve(self, model: &Self) -> Sampling {
        Sampling {
            temperature: self.temperature.or(model.temperature).unwrap_or(1.0),
            top_k: self.top_k.or(model.top_k).unwrap_or(0),
            top_p: self.top_p.or(model.top_p).unwrap_or(1.0),
            min_p: self.min_p.or(model.min_p).unwrap_or(0.0),
            repeat_penalty: self.repeat_penalty.or(model.repeat_penalty).unwrap_or(1.0),
            frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
            presence_penalty: self.presence_penalty.unwrap_or(0.0),
            penalty_window: self.penalty_window,
            logit_bias: self.logit_bias,
            seed: self.seed.unwrap_or_else(rand::random),
            ..Sampling::default()
        }
    }
}
