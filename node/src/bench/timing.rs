//! Speeds from the times at which a client saw its replies.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::client::Usage;

/// One streamed reply, as its client saw it.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub sent: Instant,
    pub first_token: Instant,
    pub last_token: Instant,
    pub usage: Usage,
}

/// One repeat of one test.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub tokens_per_second: f64,
    /// The time to the first token, as the mean over the streams.
    pub first_token_ms: f64,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

impl Sample {
    /// Measures prefill: the prompt tokens that the server computed, over the time to the first
    /// token.
    pub fn prefill(timing: &Timing) -> Self {
        let computed = timing.usage.prompt_tokens.saturating_sub(timing.usage.cached_tokens);
        let seconds = (timing.first_token - timing.sent).as_secs_f64();
        Self::of(std::slice::from_ref(timing), f64::from(computed) / seconds)
    }

    /// Measures decode: the tokens after each stream's first, over the time from the earliest token
    /// to the last. A first token comes from the prefill.
    pub fn decode(timings: &[Timing]) -> Result<Self> {
        let decoded = timings.iter().map(|timing| timing.usage.completion_tokens.saturating_sub(1));
        let tokens: f64 = decoded.map(f64::from).sum();
        let first = timings.iter().map(|timing| timing.first_token).min();
        let last = timings.iter().map(|timing| timing.last_token).max();
        let seconds = first.zip(last).map_or(0.0, |(first, last)| (last - first).as_secs_f64());
        ensure!(
            tokens > 0.0 && seconds > 0.0,
            "the reply came in one piece, so decode cannot be timed; the server must stream its \
             tokens and honour ignore_eos"
        );
        Ok(Self::of(timings, tokens / seconds))
    }

    fn of(timings: &[Timing], tokens_per_second: f64) -> Self {
        let mean =
            |of: fn(&Timing) -> f64| timings.iter().map(of).sum::<f64>() / timings.len() as f64;
        Self {
            tokens_per_second,
            first_token_ms: mean(|timing| (timing.first_token - timing.sent).as_secs_f64() * 1e3),
            prompt_tokens: mean(|timing| timing.usage.prompt_tokens.into()).round() as u32,
            output_tokens: mean(|timing| timing.usage.completion_tokens.into()).round() as u32,
        }
    }
}

/// One test over all its repeats. Single figures are medians, and token counts are for one stream.
#[derive(Debug, Serialize)]
pub struct Summary {
    pub streams: u32,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// The speed of all the streams together.
    pub tokens_per_second: f64,
    pub first_token_ms: f64,
    /// The tokens per second of each repeat, in order.
    pub samples: Vec<f64>,
}

impl Summary {
    /// Summarizes `samples`, which must not be empty.
    pub fn new(streams: u32, samples: &[Sample]) -> Self {
        let median = |of: fn(&Sample) -> f64| {
            let mut values: Vec<_> = samples.iter().map(of).collect();
            values.sort_by(f64::total_cmp);
            values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
        };
        Self {
            streams,
            prompt_tokens: median(|sample| sample.prompt_tokens.into()) as u32,
            output_tokens: median(|sample| sample.output_tokens.into()) as u32,
            tokens_per_second: median(|sample| sample.tokens_per_second),
            first_token_ms: median(|sample| sample.first_token_ms),
            samples: samples.iter().map(|sample| sample.tokens_per_second).collect(),
        }
    }
}
