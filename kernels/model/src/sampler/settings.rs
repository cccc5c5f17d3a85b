//! What a request asks of the sampler, and the changes that this makes to logits.

use std::collections::BTreeMap;

use super::{SampleError, TokenMask};

/// Below this, dividing by the temperature leaves only the best token and may overflow.
const GREEDY_TEMPERATURE: f32 = 1e-6;

/// How a token is chosen. The default takes the best one.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the best token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens seen. 1 is off.
    pub repeat_penalty: f32,
    /// Subtracted once for each time that the output has the token.
    pub frequency_penalty: f32,
    /// Subtracted if the output has the token.
    pub presence_penalty: f32,
    /// Added before the penalties.
    pub logit_bias: Vec<LogitBias>,
    /// Random numbers depend on the seed, the choice and the position alone.
    pub seed: u64,
    /// Which of a request's choices this is.
    pub choice: u32,
    /// Present when log-probabilities are wanted: how many of the best tokens to report.
    pub top_logprobs: Option<u32>,
    /// What holds for this one draw.
    pub token_mask: TokenMask,
}

/// An amount added to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitBias {
    /// The token's id.
    pub token: u32,
    /// Minus infinity bans the token.
    pub bias: f32,
}

/// A token that the sequence already has, for the penalties.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount {
    /// The token's id.
    pub token: u32,
    /// 0 for a token that only the prompt has.
    pub in_output: u32,
}

/// The latest tokens of a sequence whose penalties look only so far back.
#[derive(Clone, Copy, Debug)]
pub struct PenaltyWindow<'a> {
    /// The most tokens that it holds.
    pub size: usize,
    /// The tokens, oldest first.
    pub tokens: &'a [u32],
    /// How many of them are the prompt's.
    pub prompt_len: usize,
}

impl PenaltyWindow<'_> {
    /// Counts what the window holds once it has moved over `drafts`, which are output.
    pub fn counts(&self, drafts: &[u32]) -> Vec<TokenCount> {
        let expired = (self.tokens.len() + drafts.len()).saturating_sub(self.size);
        let mut counts = BTreeMap::<u32, u32>::new();
        for (index, &token) in self.tokens.iter().chain(drafts).enumerate().skip(expired) {
            *counts.entry(token).or_default() += u32::from(index >= self.prompt_len);
        }
        counts.into_iter().map(|(token, in_output)| TokenCount { token, in_output }).collect()
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: 0,
            choice: 0,
            top_logprobs: None,
            token_mask: TokenMask::default(),
        }
    }
}

impl Sampling {
    pub(super) fn is_greedy(&self) -> bool {
        self.temperature < GREEDY_TEMPERATURE || self.top_k == 1
    }

    pub(super) fn check(&self) -> Result<(), SampleError> {
        let within = |name, value: f32, range: std::ops::RangeInclusive<f32>, allowed| {
            let error = SampleError::Setting { name, value, allowed };
            if range.contains(&value) { Ok(()) } else { Err(error) }
        };
        within("temperature", self.temperature, 0.0..=f32::MAX, "0 or more")?;
        within("top_p", self.top_p, 0.0..=1.0, "from 0 to 1")?;
        within("min_p", self.min_p, 0.0..=1.0, "from 0 to 1")?;
        within("repeat_penalty", self.repeat_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0")?;
        within("frequency_penalty", self.frequency_penalty, f32::MIN..=f32::MAX, "finite")?;
        within("presence_penalty", self.presence_penalty, f32::MIN..=f32::MAX, "finite")?;
        self.logit_bias.iter().try_for_each(|entry| {
            within("logit_bias", entry.bias, f32::NEG_INFINITY..=f32::INFINITY, "a number")
        })
    }

    /// Applies the bias and the penalties. Finite logits stay finite.
    pub(super) fn adjust(
        &self,
        logits: &mut [f32],
        counts: &[TokenCount],
    ) -> Result<(), SampleError> {
        let vocabulary_size = logits.len();
        let mut change = |token: u32, to: &dyn Fn(f32) -> f32| {
            let unknown = SampleError::UnknownToken { token, vocabulary_size };
            let logit = logits.get_mut(token as usize).ok_or(unknown)?;
            *logit = to(*logit).clamp(f32::MIN, f32::MAX);
            Ok(())
        };
        for &LogitBias { token, bias } in &self.logit_bias {
            change(token, &|logit| logit + bias)?;
        }
        for &TokenCount { token, in_output } in counts {
            let repeat = self.repeat_penalty;
            change(token, &|logit| if logit > 0.0 { logit / repeat } else { logit * repeat })?;
            if in_output > 0 {
                let penalty = in_output as f32 * self.frequency_penalty + self.presence_penalty;
                change(token, &|logit| logit - penalty)?;
            }
        }
        Ok(())
    }
}
