//! Detects reasoning that is stuck in a loop.

use std::collections::{HashMap, HashSet};

/// How many of the latest tokens are examined.
const WINDOW: usize = 2048;
/// Nothing counts as a loop before there are this many tokens.
const MIN_TOKENS: usize = 1024;
const CHECK_EVERY: usize = 32;

const MAX_PERIOD: usize = 512;
const MIN_COMPARISONS: usize = 768;
/// A period holds if it fails in at most one comparison of this many.
const COMPARISONS_PER_MISS: usize = 50;

const PHRASE_LENGTHS: [usize; 3] = [8, 16, 32];
const MAX_STUCK_IDS: usize = 32;

#[derive(Debug, Default)]
pub(super) struct RepetitionDetector {
    tokens: Vec<u32>,
}

impl RepetitionDetector {
    /// Takes a token of reasoning, and says whether the reasoning is now seen to loop.
    pub fn push(&mut self, token: u32) -> bool {
        self.tokens.push(token);
        if self.tokens.len() < MIN_TOKENS || !self.tokens.len().is_multiple_of(CHECK_EVERY) {
            return false;
        }
        self.tokens.drain(..self.tokens.len().saturating_sub(WINDOW));
        let window = &self.tokens[..];
        has_period(window)
            || PHRASE_LENGTHS.into_iter().any(|length| has_repeated_phrase(window, length))
            || is_stuck(window)
    }
}

/// Whether the window repeats itself, almost exactly, with some period.
fn has_period(window: &[u32]) -> bool {
    (1..=MAX_PERIOD.min(window.len() - MIN_COMPARISONS)).any(|period| {
        let pairs = window.iter().zip(&window[period..]);
        let allowed_misses = pairs.len() / COMPARISONS_PER_MISS;
        pairs.filter(|(early, late)| early != late).nth(allowed_misses).is_none()
    })
}

/// Where one phrase has occurred in the window so far.
#[derive(Default)]
struct Occurrences {
    /// How many tokens the occurrences cover.
    covered: usize,
    /// Where the latest occurrence ends.
    end: usize,
}

/// Whether the repeats of one phrase cover half of the window.
fn has_repeated_phrase(window: &[u32], length: usize) -> bool {
    let mut phrases = HashMap::<&[u32], Occurrences>::with_capacity(window.len());
    window.windows(length).enumerate().any(|(start, phrase)| {
        let Occurrences { covered, end } = phrases.entry(phrase).or_default();
        *covered += length.min(start + length - *end);
        *end = start + length;
        2 * *covered >= window.len()
    })
}

/// Whether the latest tokens use only a few distinct ids.
fn is_stuck(window: &[u32]) -> bool {
    window[window.len() - MIN_TOKENS..].iter().collect::<HashSet<_>>().len() <= MAX_STUCK_IDS
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// How many tokens it takes to see a loop.
    fn seen_after(mut token: impl FnMut(u32, &mut StdRng) -> u32) -> Option<u32> {
        let mut repetition = RepetitionDetector::default();
        let mut rng = StdRng::seed_from_u64(1);
        (1..=4096).find(|count| repetition.push(token(count - 1, &mut rng)))
    }

    #[test]
    fn each_kind_of_loop_is_seen_as_soon_as_the_rules_allow() {
        assert_eq!(seen_after(|at, _| at % 100), Some(1024));
        assert_eq!(seen_after(|at, _| at % 512), Some(1280));
        assert_eq!(
            seen_after(|at, _| if at % 151 == 0 { 9000 + at } else { at % 100 }),
            Some(1024)
        );
        let refrain = |at: u32, _: &mut StdRng| if at % 24 < 16 { at % 24 } else { 9000 + at };
        assert_eq!(seen_after(refrain), Some(1024));
        assert_eq!(seen_after(|_, rng| rng.random_range(0..32)), Some(1024));
    }

    #[test]
    fn varied_reasoning_is_left_alone_even_if_it_repeats_a_long_passage() {
        assert_eq!(seen_after(|_, rng| rng.random_range(0..33)), None);
        assert_eq!(seen_after(|at, _| at % 513), None);
        assert_eq!(seen_after(|at, _| if at % 40 < 16 { at % 40 } else { 9000 + at }), None);
    }
}
