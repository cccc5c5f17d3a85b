//! What the last stage must be told of a sequence's tokens, to apply its repetition penalties.

use std::collections::BTreeMap;

use covey_proto::peer::{PenaltyWindow, SamplerInput, Sampling, TokenCount};

pub enum Penalties {
    Off,
    /// The penalties see every token. This has each distinct one, with how often the output has it.
    All(BTreeMap<u32, u32>),
    /// The penalties see only this many of the latest tokens.
    Latest(usize),
}

impl Penalties {
    /// The penalties of a sequence with these `tokens`, of which the first `prompt_len` are its prompt.
    pub fn new(sampling: &Sampling, tokens: &[u32], prompt_len: usize, context: u32) -> Self {
        let is_on = sampling.repeat_penalty != 1.0
            || sampling.frequency_penalty != 0.0
            || sampling.presence_penalty != 0.0;
        if !is_on {
            return Self::Off;
        }
        if let Some(size) = sampling.penalty_window.filter(|&size| size < context) {
            return Self::Latest(size as usize);
        }
        let (prompt, output) = tokens.split_at(prompt_len);
        let mut penalties = Self::All(prompt.iter().map(|&token| (token, 0)).collect());
        for &token in output {
            penalties.count(token);
        }
        penalties
    }

    /// Counts a token of the output.
    pub fn count(&mut self, token: u32) {
        if let Self::All(counts) = self {
            *counts.entry(token).or_default() += 1;
        }
    }

    /// Fills in the penalties of a sample that follows `text`. Its first `known` tokens have been
    /// counted, and the rest are drafts.
    pub fn fill(&self, input: &mut SamplerInput, text: &[u32], known: usize, prompt_len: usize) {
        match self {
            Self::Off => {}
            Self::All(counts) => {
                let mut counts = counts.clone();
                for &draft in &text[known..] {
                    *counts.entry(draft).or_default() += 1;
                }
                let count = |(token, in_output)| TokenCount { token, in_output };
                input.counts = counts.into_iter().map(count).collect();
            }
            &Self::Latest(size) => {
                let oldest = text.len().saturating_sub(size);
                input.penalty_window = Some(PenaltyWindow {
                    size: size as u32,
                    tokens: text[oldest..].to_vec(),
                    prompt_len: prompt_len.saturating_sub(oldest) as u32,
                });
            }
        }
    }
}
