//! Byte-level BPE: regexes cut the text into words, and each byte of a word is one letter.
//!
//! The `tokenizers` pipeline would keep an offset for every byte through every step. Nothing here
//! needs offsets, so its regexes and its model are applied to plain slices.

use covey_formats::vocabulary::{BYTE_LETTERS, PreTokenizer, spell_bytes};
use tokenizers::NormalizedString;
use tokenizers::models::bpe::BPE;
use tokenizers::utils::SysRegex;

use super::merges::Merges;
use super::{TokenizerError, Vocabulary};

/// The byte of each letter, by code point.
const BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[BYTE_LETTERS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) struct ByteLevel {
    nfc: bool,
    splits: Vec<SysRegex>,
    merges: Merges,
}

impl ByteLevel {
    pub fn new(vocabulary: &Vocabulary, pre: PreTokenizer) -> Result<Self, TokenizerError> {
        let compile = |split: &&str| SysRegex::new(split).expect("the table's regexes compile");
        let options = BPE::builder().ignore_merges(pre.whole_words);
        Ok(Self {
            nfc: pre.nfc,
            splits: pre.splits.iter().map(compile).collect(),
            merges: Merges::new(vocabulary, vocabulary.pairs(), options)?,
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) {
        if self.nfc && !text.is_ascii() {
            self.split(NormalizedString::from(text).nfc().get(), &self.splits, tokens);
        } else {
            self.split(text, &self.splits, tokens);
        }
    }

    /// Cuts around each match of the first regex, and passes matches and gaps alike to the rest.
    fn split(&self, text: &str, splits: &[SysRegex], tokens: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        let Some((regex, later)) = splits.split_first() else {
            return self.merges.encode(&spell_bytes(text.as_bytes()), tokens);
        };
        let mut done = 0;
        for (start, end) in regex.find_iter(text) {
            self.split(&text[done..start], later, tokens);
            self.split(&text[start..end], later, tokens);
            done = end;
        }
        self.split(&text[done..], later, tokens);
    }
}

/// Appends a piece's bytes. A character outside the alphabet stands for itself.
pub(super) fn decode(piece: &str, bytes: &mut Vec<u8>) {
    for letter in piece.chars() {
        match BYTES.get(letter as usize) {
            Some(&Some(byte)) => bytes.push(byte),
            _ => bytes.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}
