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

/// Words in a random order. Two prompts differ from their first words on, but for a chance of one
/// in more than a hundred for each word.
pub fn random(words: u32, rng: &mut impl Rng) -> String {
    let choices: Vec<_> = WORDS.split(' ').collect();
    let chosen: Vec<_> = (0..words).filter_map(|_| choices.choose(rng).copied()).collect();
    chosen.join(" ")
}

/// How a server's token count grows with the words of a prompt. Vocabularies differ, and a server
/// adds tokens of its own: a BOS, or a whole chat template.
#[derive(Clone, Copy, Debug)]
pub struct Ruler {
    tokens_per_word: f64,
    added_tokens: f64,
}

impl Ruler {
    /// The line through two measured (words, tokens) points, the shorter prompt first.
    pub fn through(short: (u32, u32), long: (u32, u32)) -> Option<Self> {
        let tokens_per_word = f64::from(long.1.checked_sub(short.1)?) / f64::from(long.0 - short.0);
        let added_tokens = f64::from(short.1) - tokens_per_word * f64::from(short.0);
        (tokens_per_word > 0.0).then_some(Self { tokens_per_word, added_tokens })
    }

    /// The words that make a prompt of about this many tokens.
    pub fn words(self, tokens: u32) -> u32 {
        ((f64::from(tokens) - self.added_tokens) / self.tokens_per_word).round().max(1.0) as u32
    }
}
