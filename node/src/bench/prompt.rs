//! Prompts that no prefix cache has seen.

use rand::{Rng, seq::IndexedRandom};

/// Common words, each of which is one token in an English vocabulary.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or one \
    had not but what all were when we there can an your which their said if do will each about how \
    up out them then she many some so these would other into has more her two like him see time \
    could no make than first been its who now people my made over did down only way find use may \
    water long little very after words called just where most know get through back much before go \
    good new write our used me man too any day same right look think also around another came come \
    work three word must because does part even place well such here take why things help put years";

/// Returns words in a random order. Two prompts share their first word less than once in a hundred
/// times, so no prefix cache helps.
pub fn random(words: u32, rng: &mut impl Rng) -> String {
    let choices: Vec<_> = WORDS.split(' ').collect();
    let chosen: Vec<_> = (0..words).filter_map(|_| choices.choose(rng).copied()).collect();
    chosen.join(" ")
}

/// How a server's token count grows with the words of a prompt. Vocabularies differ, and a server
/// adds tokens of its own: a BOS, or a whole chat template.
#[derive(Clone, Copy, Debug)]
pub struct PromptCalibration {
    tokens_per_word: f64,
    added_tokens: f64,
}

/// The measured length of one prompt.
#[derive(Clone, Copy, Debug)]
pub struct PromptLength {
    pub words: u32,
    pub tokens: u32,
}

impl PromptCalibration {
    /// Fits a line through two prompts. It returns `None` unless the longer one has more tokens.
    pub fn through(short: PromptLength, long: PromptLength) -> Option<Self> {
        let tokens_per_word =
            f64::from(long.tokens.checked_sub(short.tokens)?) / f64::from(long.words - short.words);
        let added_tokens = f64::from(short.tokens) - tokens_per_word * f64::from(short.words);
        (tokens_per_word > 0.0).then_some(Self { tokens_per_word, added_tokens })
    }

    /// The words that make a prompt of about this many tokens.
    pub fn words(self, tokens: u32) -> u32 {
        ((f64::from(tokens) - self.added_tokens) / self.tokens_per_word).round().max(1.0) as u32
    }
}
