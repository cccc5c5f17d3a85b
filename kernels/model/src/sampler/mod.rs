//! The sampler, which chooses a token from a row of logits with the same bits on every platform.
//!
//! The order is that of transformers: logit bias and penalties, the token mask, temperature, top-k,
//! top-p and min-p. Each of the three filters comes down to a lowest allowed logit, so nothing is
//! sorted, and tokens that tie are kept or dropped together.

mod row;
mod settings;
#[cfg(test)]
mod tests;
mod token_mask;

use row::{Row, RowScratch};
pub use settings::{LogitBias, PenaltyWindow, Sampling, TokenCount};
use token_mask::LOWEST_ALLOWED;
pub use token_mask::TokenMask;

/// The most tokens that may be reported at one position. It bounds the size of a step's result.
pub const MAX_TOP_LOGPROBS: u32 = 256;

/// A token, and the model's own log-probabilities at its position when they were asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// The log-probability before bias, penalties and temperature, or 0 if none was asked for.
    pub logprob: f32,
    /// The likeliest tokens, best first. In a tie, the lower id comes first.
    pub top: Vec<TokenLogprob>,
}

/// One of the likeliest tokens at a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLogprob {
    /// The token's id.
    pub id: u32,
    /// The log-probability before bias, penalties and temperature.
    pub logprob: f32,
}

/// Why no token could be chosen.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SampleError {
    /// A sampling parameter is out of range.
    #[error("{name} is {value}, but must be {allowed}")]
    Setting {
        /// The setting, as requests spell it.
        name: &'static str,
        /// The value that was given.
        value: f32,
        /// What is allowed, in words.
        allowed: &'static str,
    },
    /// The request names a token that the model does not have.
    #[error("token {token} is outside the model's vocabulary of {vocabulary_size}")]
    UnknownToken {
        /// The id that was given.
        token: u32,
        /// The number of tokens in the vocabulary.
        vocabulary_size: usize,
    },
    /// A logit is NaN or infinite, which is the model's fault.
    #[error(
        "the model gave logits that are not finite numbers: its file is damaged, or its values \
         overflow f16; fetch or convert it again, or try bf16 weights and an f32 KV cache"
    )]
    NotFinite,
}

/// Working memory for choosing tokens. It remembers nothing from one call to the next.
#[derive(Default)]
pub struct Sampler {
    adjusted: Vec<f32>,
    scratch: RowScratch,
}

impl Sampler {
    /// The most memory that a sampler takes for a vocabulary of this size.
    pub fn resident_bytes(vocabulary_size: usize) -> u64 {
        // This covers the adjusted logits, and the candidates, whose list grows by doubling.
        (vocabulary_size * (size_of::<f32>() + 2 * size_of::<TokenLogprob>() + 1)) as u64
    }

    /// Chooses the token for absolute `position`, from the logits of the token before it.
    pub fn sample(
        &mut self,
        logits: &[f32],
        sampling: &Sampling,
        counts: &[TokenCount],
        position: u32,
    ) -> Result<Token, SampleError> {
        sampling.check()?;
        let mut row = Row::new(logits, &mut self.scratch)?;
        if sampling.token_mask.masks_any() || !(counts.is_empty() && sampling.logit_bias.is_empty())
        {
            logits.clone_into(&mut self.adjusted);
            sampling.adjust(&mut self.adjusted, counts)?;
            sampling.token_mask.apply(&mut self.adjusted);
            row = Row::new(&self.adjusted, &mut self.scratch)?;
        }
        let id = if sampling.is_greedy() { row.best() } else { draw(row, sampling, position) };
        let id = sampling.token_mask.replace(id);
        match sampling.top_logprobs {
            Some(top) => self.score(logits, id, top),
            None => Ok(Token { id, ..Token::default() }),
        }
    }

    /// Returns the log-probabilities of token `id` and of the `top` likeliest tokens.
    pub fn score(&mut self, logits: &[f32], id: u32, top: u32) -> Result<Token, SampleError> {
        if top > MAX_TOP_LOGPROBS {
            let name = "top_logprobs";
            let allowed = "at most 256";
            return Err(SampleError::Setting { name, value: top as f32, allowed });
        }
        let unknown = SampleError::UnknownToken { token: id, vocabulary_size: logits.len() };
        let logit = *logits.get(id as usize).ok_or(unknown)?;
        let mut row = Row::new(logits, &mut self.scratch)?;
        let max = row.max();
        let log_total = libm::log(row.mass(f32::MIN, 1.0)) as f32;
        let logprob = |logit: f32| (logit - max) - log_total;
        let top = row.top(top as usize).iter();
        let top = top.map(|token| TokenLogprob { id: token.id, logprob: logprob(token.logit) });
        Ok(Token { id, logprob: logprob(logit), top: top.collect() })
    }
}

/// Applies the filters, and draws a token at random from those that are left.
fn draw(mut row: Row<'_>, sampling: &Sampling, position: u32) -> u32 {
    let &Sampling { temperature, top_k, top_p, min_p, seed, choice, .. } = sampling;
    let mut floor = LOWEST_ALLOWED.min(row.max());
    if top_k > 0 {
        floor = row.kth_largest(top_k as usize, floor);
    }
    if top_p < 1.0 {
        floor = row.nucleus_floor(floor, temperature, top_p);
    }
    if min_p > 0.0 {
        floor = floor.max(row.max() + temperature * libm::logf(min_p));
    }
    row.pick(floor, temperature, uniform(seed, choice, position))
}

/// Returns a random number in [0, 1) that depends only on its arguments, so that every node samples
/// the same token.
fn uniform(seed: u64, choice: u32, position: u32) -> f64 {
    let bits = split_mix(split_mix(seed) ^ (u64::from(choice) << 32 | u64::from(position)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// SplitMix64's output function. It is spelled out because no library promises never to change.
fn split_mix(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
