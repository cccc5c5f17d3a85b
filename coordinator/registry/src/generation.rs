//! The sampling settings that a model's file recommends, and the range that each setting may have.

use std::ops::RangeInclusive;

use covey_formats::{Metadata, Strings, vocabulary::keys};

/// The temperatures that a file or a request may give.
pub const TEMPERATURE: RangeInclusive<f32> = 0.0..=100.0;
/// The values of `top_p` and `min_p` that a file or a request may give.
pub const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
/// The repetition penalties that a file or a request may give.
pub const REPEAT_PENALTY: RangeInclusive<f32> = 0.01..=100.0;

/// What a model's maker recommends: GGUF's form of transformers' `generation_config.json`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationConfig {
    /// The recommended temperature.
    pub temperature: Option<f32>,
    /// The recommended `top_k`, where 0 turns it off.
    pub top_k: Option<u32>,
    /// The recommended `top_p`.
    pub top_p: Option<f32>,
    /// The recommended `min_p`.
    pub min_p: Option<f32>,
    /// The recommended repetition penalty.
    pub repeat_penalty: Option<f32>,
    /// Tokens that must never be sampled, such as the markers of images and sound, in ascending
    /// order.
    pub suppress_tokens: Vec<u32>,
}

impl GenerationConfig {
    /// Reads a file's recommendations. An unusable value is ignored, since it would otherwise fail
    /// requests that did nothing wrong.
    pub fn from_metadata(metadata: &Metadata) -> Self {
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
            suppress_tokens: suppress_tokens(metadata),
        }
    }
}

fn suppress_tokens(metadata: &Metadata) -> Vec<u32> {
    let vocabulary_size = metadata.required::<&Strings>(keys::TOKENS).map_or(0, Strings::len);
    let mut tokens: Vec<i64> = metadata.required(keys::SUPPRESS).unwrap_or_default();
    tokens.retain(|token| (0..vocabulary_size as i64).contains(token));
    tokens.sort_unstable();
    tokens.dedup();
    tokens.into_iter().map(|token| token as u32).collect()
}
