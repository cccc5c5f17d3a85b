//! Drafts by copying: finds the longest earlier match of the text's end, and takes what followed it.
//!
//! It costs so little that it guesses every token, used or not. It thus always knows how often a match
//! of each length goes on, and needs no probes.

use std::collections::HashMap;

use super::{
    chance::Chance,
    drafters::{Drafter, Drafts, Outlook},
};

/// The shortest match that counts, and the length beyond which all are alike.
const SHORTEST: usize = 2;
const LONGEST: usize = 64;

/// The most earlier places that one search compares, newest first.
const CANDIDATES: usize = 48;

/// For matches of 2, 4, 8, 16, 32 and 64 tokens or more.
#[derive(Clone, Copy, Debug)]
pub struct Record([Chance; 6]);

impl Default for Record {
    fn default() -> Self {
        Self([0.2, 0.45, 0.7, 0.85, 0.92, 0.96].map(Chance::guessed))
    }
}

fn class(length: usize) -> usize {
    length.min(LONGEST).ilog2() as usize - 1
}

pub struct Suffix {
    pub record: Record,
    /// The last place that follows each pair of tokens.
    latest: HashMap<[u32; SHORTEST], u32>,
    /// For each place, the one before it that follows the same pair; 0 if there is none.
    earlier: Vec<u32>,
}

impl Suffix {
    pub fn new(record: Record) -> Self {
        Self { record, latest: HashMap::new(), earlier: vec![0; SHORTEST] }
    }

    fn index(&mut self, known: &[u32]) {
        for place in self.earlier.len()..known.len() {
            let pair = [known[place - 2], known[place - 1]];
            self.earlier.push(self.latest.insert(pair, place as u32).unwrap_or(0));
        }
    }

    /// The length of the best match, and the place after it.
    fn find(&self, text: &[u32]) -> Option<(usize, usize)> {
        let first = self.latest.get(text.last_chunk()?).copied();
        let places = std::iter::successors(first, |&place| {
            Some(self.earlier[place as usize]).filter(|&it| it > 0)
        });
        let length = |place: usize| {
            let pairs = text[..place].iter().rev().zip(text.iter().rev());
            pairs.take(LONGEST).take_while(|(a, b)| a == b).count()
        };
        places.take(CANDIDATES).map(|place| (length(place as usize), place as usize)).max()
    }
}

impl Drafter for Suffix {
    fn outlook(&mut self, known: &[u32]) -> Option<Outlook> {
        self.index(known);
        let (length, _) = self.find(known)?;
        let chances = std::array::from_fn(|index| self.record.0[class(length + index)].value());
        Some(Outlook { chances, token_us: 0.0, runs_ahead: true })
    }

    /// A copy that reaches the text's end goes on from its own start.
    fn draft(&mut self, text: &[u32], count: usize) -> Drafts {
        let source = self.find(text).map_or(&[][..], |(_, place)| &text[place..]);
        Drafts::Here(source.iter().copied().cycle().take(count).collect())
    }

    fn observe(&mut self, known: &[u32], token: u32, _: Option<bool>) {
        self.index(known);
        if let Some((length, place)) = self.find(known) {
            self.record.0[class(length)].note(known[place] == token);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str, count: usize) -> String {
        let (text, mut suffix): (Vec<_>, _) =
            (text.chars().map(u32::from).collect(), Suffix::new(Record::default()));
        suffix.index(&text);
        let Drafts::Here(tokens) = suffix.draft(&text, count) else { unreachable!() };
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
