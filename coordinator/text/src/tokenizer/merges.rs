//! The BPE model: one word to its tokens.

use covey_formats::vocabulary::TokenType;
use tokenizers::Model;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::{TokenizerError, Vocabulary};

/// Two pieces that join into a third.
pub(super) type Pair<'a> = (&'a str, &'a str);

pub(super) struct Merges(BPE);

impl Merges {
    /// `pairs` come in the order in which they apply. Control tokens are left out of the model,
    /// and with them the pairs that would make one, so no text can merge into a control token.
    pub fn new<'a>(
        vocabulary: &Vocabulary,
        pairs: impl Iterator<Item = Pair<'a>>,
        options: BpeBuilder,
    ) -> Result<Self, TokenizerError> {
        let mut pieces = Vocab::with_capacity(vocabulary.tokens.len());
        // Where two tokens have one spelling, the normal token is the one that merges mean.
        for wanted in [TokenType::UserDefined, TokenType::Byte, TokenType::Normal] {
            let entries = vocabulary.entries().filter(|&(_, _, ty)| ty == wanted);
            pieces.extend(entries.map(|(token, text, _)| (text.to_owned(), token)));
        }
        let pairs = pairs
            .filter(|&(left, right)| {
                [left, right, &[left, right].concat()].iter().all(|&text| pieces.contains_key(text))
            })
            .map(|(left, right)| (left.to_owned(), right.to_owned()))
            .collect();
        let model = options.vocab_and_merges(pieces, pairs).build();
        model.map(Self).map_err(|error| TokenizerError::Damaged(error.to_string()))
    }

    /// A character that the vocabulary cannot spell is skipped, as in transformers.
    pub fn encode(&self, word: &str, tokens: &mut Vec<u32>) {
        // The model fails only for an unknown-token that it lacks, and it is given none.
        tokens.extend(self.0.tokenize(word).into_iter().flatten().map(|token| token.id));
    }
}
