//! Drafts by copying: finds the longest earlier match of the text's end, and takes what followed it.
//!
//! That costs so little that it guesses every token, whether or not the guess is used. It thus always knows
//! how often a match of each length goes on, and needs no probes.

use std::collections::HashMap;

use super::{
    acceptance::AcceptanceRate,
    drafters::{Drafter, Drafts, Estimate},
};

/// The shortest match that counts.
const MIN_MATCH: usize = 2;

/// Matches are compared no further back than this.
const MAX_MATCH: usize = 64;

/// One search compares at most this many earlier positions, newest first.
const MAX_CANDIDATES: usize = 48;

/// How often a match has gone on, for matches of at least 2, 4, 8, 16, 32 and 64 tokens.
#[derive(Clone, Copy, Debug)]
pub struct MatchStats([AcceptanceRate; 6]);

impl Default for MatchStats {
    fn default() -> Self {
        Self([0.2, 0.45, 0.7, 0.85, 0.92, 0.96].map(AcceptanceRate::with_prior))
    }
}

impl MatchStats {
    fn for_length(&mut self, length: usize) -> &mut AcceptanceRate {
        &mut self.0[length.min(MAX_MATCH).ilog2() as usize - 1]
    }
}

/// An index of one sequence's known tokens by the pair of tokens before each.
pub struct SuffixDrafter {
    pub stats: MatchStats,
    /// The last position that follows each pair of tokens.
    latest: HashMap<[u32; MIN_MATCH], u32>,
    /// For each position, the one before it that follows the same pair, or 0 if there is none.
    earlier: Vec<u32>,
}

/// An earlier occurrence of the text's end. The greatest is the longest, and then the newest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Match {
    length: usize,
    /// The position of the token that followed it.
    end: usize,
}

impl SuffixDrafter {
    pub fn new(stats: MatchStats) -> Self {
        Self { stats, latest: HashMap::new(), earlier: vec![0; MIN_MATCH] }
    }

    /// Adds the known tokens that are new to the index.
    fn index(&mut self, known: &[u32]) {
        for position in self.earlier.len()..known.len() {
            let pair = [known[position - 2], known[position - 1]];
            self.earlier.push(self.latest.insert(pair, position as u32).unwrap_or(0));
        }
    }

    fn best_match(&self, text: &[u32]) -> Option<Match> {
        let newest = self.latest.get(text.last_chunk()?).map(|&end| end as usize);
        let ends = std::iter::successors(newest, |&end| match self.earlier[end] {
            0 => None,
            earlier => Some(earlier as usize),
        });
        let measure = |end: usize| {
            let pairs = text[..end].iter().rev().zip(text.iter().rev());
            Match { length: pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count(), end }
        };
        ends.take(MAX_CANDIDATES).map(measure).max()
    }
}

impl Drafter for SuffixDrafter {
    fn estimate(&mut self, known: &[u32]) -> Option<Estimate> {
        self.index(known);
        let length = self.best_match(known)?.length;
        // Each draft that is right makes the match one longer.
        let acceptance = std::array::from_fn(|index| self.stats.for_length(length + index).value());
        Some(Estimate { acceptance, token_us: 0.0, runs_ahead: true })
    }

    /// A copy that reaches the text's end goes on from its own start.
    fn draft(&mut self, text: &[u32], count: usize) -> Drafts {
        let source = self.best_match(text).map_or(&[][..], |found| &text[found.end..]);
        Drafts::Ready(source.iter().copied().cycle().take(count).collect())
    }

    fn observe(&mut self, known: &[u32], token: u32, _: Option<bool>) {
        self.index(known);
        if let Some(Match { length, end }) = self.best_match(known) {
            self.stats.for_length(length).record(known[end] == token);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str, count: usize) -> String {
        let text: Vec<_> = text.chars().map(u32::from).collect();
        let mut drafter = SuffixDrafter::new(MatchStats::default());
        drafter.index(&text);
        let Drafts::Ready(tokens) = drafter.draft(&text, count) else { unreachable!() };
        tokens.into_iter().filter_map(char::from_u32).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_newest() {
        assert_eq!(draft("xab12 yab34 xab", 2), "12");
        assert_eq!(draft("xab12 yab34 zab", 2), "34");
        assert_eq!(draft("abcab", 7), "cabcabc");
        assert_eq!([draft("abcb", 2), draft("a", 2)], ["", ""]);
    }
}
