//! Added tokens, which are found in text by their spelling before BPE sees it.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use covey_formats::vocabulary::TokenType;

use super::{TokenizerError, Vocabulary};

/// A span of ordinary text, and the added token that follows it. A text's last span has none.
pub(crate) struct Segment<'t> {
    pub span: &'t str,
    pub token: Option<u32>,
}

pub(super) struct AddedTokens {
    automaton: AhoCorasick,
    /// The token of each of the automaton's patterns.
    tokens: Vec<u32>,
}

impl AddedTokens {
    pub fn new(
        vocabulary: &Vocabulary,
        wanted: fn(TokenType) -> bool,
    ) -> Result<Self, TokenizerError> {
        let (tokens, spellings): (Vec<u32>, Vec<&str>) = vocabulary
            .entries()
            .filter(|&(_, text, ty)| wanted(ty) && !text.is_empty())
            .map(|(token, text, _)| (token, text))
            .unzip();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // Unlike the DFA, its size stays near that of the spellings.
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(spellings)
            .map_err(|error| TokenizerError::Damaged(error.to_string()))?;
        Ok(Self { automaton, tokens })
    }

    pub fn find_all(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.automaton.find_iter(text).map(|found| (found.range(), self.tokens[found.pattern()]))
    }

    /// Splits text at the added tokens.
    pub fn split<'t>(&self, text: &'t str) -> impl Iterator<Item = Segment<'t>> {
        let found = self.find_all(text).map(|(range, token)| (range, Some(token)));
        let mut start = 0;
        found.chain([(text.len()..text.len(), None)]).map(move |(range, token)| {
            let span = &text[start..range.start];
            start = range.end;
            Segment { span, token }
        })
    }
}
