//! SentencePiece's BPE: spaces are `▁`, the text is one word, and rare characters are bytes.

use std::collections::HashMap;

use covey_formats::vocabulary::{SpacePrefix, TokenType};
use tokenizers::models::bpe::BPE;

use super::TokenizerError;
use super::merges::Merges;
use super::vocabulary::{Pair, Vocabulary};

const SPACE: &str = "▁";

/// Finding a piece's merges takes time quadratic in its length. Real pieces are under 100 bytes.
const MAX_MERGED_BYTES: usize = 256;

pub(super) struct SentencePiece {
    prefix: SpacePrefix,
    merges: Merges,
}

impl SentencePiece {
    pub fn new(vocabulary: &Vocabulary, prefix: SpacePrefix) -> Result<Self, TokenizerError> {
        let options = BPE::builder().byte_fallback(true);
        let merges = if vocabulary.merges.is_none() {
            Merges::new(vocabulary, pairs_by_score(vocabulary), options)?
        } else {
            Merges::new(vocabulary, vocabulary.pairs(), options)?
        };
        Ok(Self { prefix, merges })
    }

    pub fn encode(&self, text: &str, begins_span: bool, tokens: &mut Vec<u32>) {
        let mut word = text.replace(' ', SPACE);
        let prefixed = match self.prefix {
            SpacePrefix::Never => false,
            SpacePrefix::EachSpan => begins_span,
            SpacePrefix::FirstSpan => tokens.is_empty() && !word.starts_with(SPACE),
        };
        if prefixed {
            word.insert_str(0, SPACE);
        }
        self.merges.encode(&word, tokens);
    }
}

/// SentencePiece joins the two neighbours that make the best-scoring piece. As a list of merges,
/// that is every way to cut a piece in two, by the piece's score. Ties go as in transformers.
fn pairs_by_score<'a>(vocabulary: &Vocabulary<'a>) -> impl Iterator<Item = Pair<'a>> {
    let pieces = || vocabulary.entries().filter(|&(_, _, ty)| ty == TokenType::Normal);
    let scores: HashMap<&str, f32> =
        pieces().map(|(token, text, _)| (text, vocabulary.scores[token as usize])).collect();
    let mut pairs = Vec::new();
    for (_, text, _) in pieces().filter(|(_, text, _)| text.len() <= MAX_MERGED_BYTES) {
        let cuts = text.char_indices().skip(1).map(|(cut, _)| text.split_at(cut));
        let cuts =
            cuts.filter(|(left, right)| scores.contains_key(left) && scores.contains_key(right));
        pairs.extend(cuts.map(|pair| (scores[text], pair)));
    }
    let lengths = |(left, right): Pair| (left.chars().count(), right.chars().count());
    pairs.sort_by(|&(score, pair), &(other_score, other_pair)| {
        other_score.total_cmp(&score).then_with(|| lengths(other_pair).cmp(&lengths(pair)))
    });
    pairs.into_iter().map(|(_, pair)| pair)
}

pub(super) fn decode(piece: &str, bytes: &mut Vec<u8>) {
    bytes.extend_from_slice(piece.replace(SPACE, " ").as_bytes());
}
