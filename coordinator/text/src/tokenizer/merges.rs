//! The BPE model, which turns one word into its tokens.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use covey_formats::vocabulary::TokenType;
use tokenizers::Model;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::TokenizerError;
use super::vocabulary::{Pair, Vocabulary};

/// The model caches 10,000 words at 32 bytes a letter. Long words would make that 80 MB, so the
/// cache is emptied each time that this much text in long words has passed.
const LONG_WORD_BYTES: usize = 24;
const MAX_LONG_TEXT_BYTES: usize = 64 << 10;

pub(super) struct Merges {
    model: BPE,
    long_text_bytes: AtomicUsize,
}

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
        let model = model.map_err(|error| TokenizerError::Damaged(error.to_string()))?;
        Ok(Self { model, long_text_bytes: AtomicUsize::new(0) })
    }

    /// Appends a word's tokens. A character that the vocabulary cannot spell is skipped, as in
    /// transformers.
    pub fn encode(&self, word: &str, tokens: &mut Vec<u32>) {
        if word.len() > LONG_WORD_BYTES
            && self.long_text_bytes.fetch_add(word.len(), Relaxed) > MAX_LONG_TEXT_BYTES
        {
            self.long_text_bytes.store(0, Relaxed);
            self.model.clear_cache();
        }
        // The model fails only for an unknown-token that it lacks, and it is given none.
        tokens.extend(self.model.tokenize(word).into_iter().flatten().map(|token| token.id));
    }
}
