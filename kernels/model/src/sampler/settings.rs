//! What a request asks of the sampler, and the changes that this makes to logits.

use std::collections::BTreeMap;

use super::{SampleError, TokenMask};

/// Sampling is greedy below this temperature, since dividing by it would leave only the best token,
/// and might overflow.
const GREEDY_TEMPERATURE: f32 = 1e-6;

/// The sampling parameters of a request. The default is greedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// The temperature. 0 means greedy sampling.
    pub temperature: f32,
    /// Only this many of the likeliest tokens are kept. 0 keeps all.
    pub top_k: u32,
    /// Only the likeliest tokens whose probabilities add up to this are kept. 1 keeps all.
    pub top_p: f32,
    /// Only tokens that are at least this share as likely as the best are kept. 0 keeps all.
    pub min_p: f32,
    /// The penalty that divides the positive logits, and multiplies the negative ones, of tokens
    /// that the sequence already has. 1 has no effect.
    pub repeat_penalty: f32,
    /// The amount that is subtracted from a token's logit for each time that the output has the
    /// token.
    pub frequency_penalty: f32,
    /// The amount that is subtracted from a token's logit if the output has the token.
    pub presence_penalty: f32,
    /// The amounts that are added to some logits, before the penalties.
    pub logit_bias: Vec<LogitBias>,
    /// The seed. Random numbers depend only on the seed, the choice and the position.
    pub seed: u64,
    /// Which of a request's choices this is.
    pub choice: u32,
    /// The number of likeliest tokens to report, if log-probabilities are wanted.
    pub top_logprobs: Option<u32>,
    /// The restrictions on this one token, such as a grammar's.
    pub token_mask: TokenMask,
}

/// An amount added to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitBias {
    /// The token's id.
    pub token: u32,
    /// The amount to add. Minus infinity bans the token.
    pub bias: f32,
}

/// A token that the sequence already has, for the penalties.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenCount {
    /// The token's id.
    pub token: u32,
    /// The number of times that the output has the token. It is 0 for a token that only the prompt
    /// has.
    pub in_output: u32,
}

/// The latest tokens of a sequence whose penalties look only so far back.
#[derive(Clone, Copy, Debug)]
pub struct PenaltyWindow<'a> {
    /// The most tokens that the window holds (`repeat_last_n`).
    pub size: usize,
    /// The tokens, oldest first.
    pub tokens: &'a [u32],
    /// The number of those tokens that belong to the prompt.
    pub prompt_len: usize,
}

impl PenaltyWindow<'_> {
    /// Counts the tokens in the window after it has moved over `drafts`, which count as output.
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
