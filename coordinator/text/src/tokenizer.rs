//! Turns text into tokens and tokens into bytes, with the vocabulary in a GGUF file's metadata.
//!
//! - `vocabulary`: the metadata, checked and borrowed.
//! - `added_tokens`: control and user-defined tokens, which are found by their spelling.
//! - `byte_level`, `sentencepiece`: the two ways from the remaining text to BPE's words.
//! - `merges`: the BPE model that both use.

mod added_tokens;
mod byte_level;
mod merges;
mod sentencepiece;
mod vocabulary;

use covey_formats::vocabulary::{Scheme, SchemeError, TokenType};
use covey_formats::{Metadata, MetadataError};

use added_tokens::AddedTokens;
pub(crate) use added_tokens::Segment;
use byte_level::ByteLevel;
use sentencepiece::SentencePiece;
use vocabulary::{Vocabulary, fallback_byte};

/// Text is tokenized a window at a time. That bounds scratch memory, and the backtracking of the
/// regex engine, which panics past its limit.
const WINDOW_BYTES: usize = 64 << 10;

/// Why a model's vocabulary cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    /// A key is absent or has the wrong type.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    /// The kind of tokenizer is not supported.
    #[error(transparent)]
    Scheme(#[from] SchemeError),
    /// The keys contradict each other.
    #[error("the model's vocabulary is damaged: {0}; download or convert the model again")]
    Damaged(String),
}

enum Encoder {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
}

impl Encoder {
    fn encode(&self, text: &str, begins_span: bool, tokens: &mut Vec<u32>) {
        match self {
            Self::ByteLevel(encoder) => encoder.encode(text, tokens),
            Self::SentencePiece(encoder) => encoder.encode(text, begins_span, tokens),
        }
    }
}

/// A model's tokenizer. Build it once and share it: every method takes `&self`.
pub struct Tokenizer {
    encoder: Encoder,
    control: AddedTokens,
    user_defined: AddedTokens,
    types: Vec<TokenType>,
    /// Every token's bytes, concatenated. Token `i` is `bytes[offsets[i]..offsets[i + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    added_bos: Option<u32>,
    added_eos: Option<u32>,
    end_tokens: Vec<u32>,
    /// The tokens that strip the white space before them, and those that strip the white space
    /// after them.
    strip_before: Vec<u32>,
    strip_after: Vec<u32>,
}

impl Tokenizer {
    /// Checks that the vocabulary is of a supported kind and consistent, without building it.
    pub fn check(metadata: &Metadata) -> Result<(), TokenizerError> {
        Vocabulary::read(metadata).map(drop)
    }

    /// Builds the tokenizer from the `tokenizer.ggml.*` keys.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, TokenizerError> {
        let vocabulary = Vocabulary::read(metadata)?;
        let encoder = match vocabulary.scheme {
            Scheme::ByteLevel(pre) => Encoder::ByteLevel(ByteLevel::new(&vocabulary, pre)?),
            Scheme::SentencePiece(prefix) => {
                Encoder::SentencePiece(SentencePiece::new(&vocabulary, prefix)?)
            }
        };
        let mut bytes = Vec::new();
        let mut offsets = Vec::with_capacity(vocabulary.tokens.len() + 1);
        offsets.push(0);
        for (_, text, ty) in vocabulary.entries() {
            match (ty, &encoder) {
                (TokenType::Unused, _) => {}
                (TokenType::Byte, _) => bytes.extend(fallback_byte(text)),
                (TokenType::Normal, Encoder::ByteLevel(_)) => byte_level::decode(text, &mut bytes),
                (TokenType::Normal, Encoder::SentencePiece(_)) => {
                    sentencepiece::decode(text, &mut bytes);
                }
                _ => bytes.extend_from_slice(text.as_bytes()),
            }
            offsets.push(bytes.len());
        }
        bytes.shrink_to_fit();
        Ok(Self {
            encoder,
            control: AddedTokens::new(&vocabulary, is_control)?,
            user_defined: AddedTokens::new(&vocabulary, |ty| ty == TokenType::UserDefined)?,
            bytes,
            offsets,
            added_bos: vocabulary.added_bos,
            added_eos: vocabulary.added_eos,
            end_tokens: vocabulary.end_tokens,
            strip_before: vocabulary.strip_before,
            strip_after: vocabulary.strip_after,
            types: vocabulary.types,
        })
    }

    /// Tokenizes text in which nothing is a control token, whatever it spells. Adds no BOS.
    pub fn encode_text(&self, text: &str) -> Vec<u32> {
        let mut tokens = Vec::new();
        self.append(text, None, &mut tokens);
        tokens
    }

    /// Tokenizes text in which a control token's spelling is that token. Adds no BOS.
    pub fn encode_with_control(&self, text: &str) -> Vec<u32> {
        let mut tokens = Vec::new();
        for Segment { span, token: control } in self.control.split(text) {
            self.append(span, control, &mut tokens);
        }
        tokens
    }

    /// Tokenizes a completion's prompt: control tokens are parsed, and BOS comes first, once, if
    /// the model expects it.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        let mut tokens = self.encode_with_control(text);
        if let Some(bos) = self.added_bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// The number of tokens, padding included.
    pub fn vocabulary_size(&self) -> usize {
        self.types.len()
    }

    /// The BOS token, if the model expects one before a prompt.
    pub fn added_bos(&self) -> Option<u32> {
        self.added_bos
    }

    /// The token that the model expects after a text that it embeds, if any.
    pub fn added_eos(&self) -> Option<u32> {
        self.added_eos
    }

    /// The tokens that end generation, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Whether a token is markup for the model, and no part of its answer's text.
    pub fn is_control(&self, token: u32) -> bool {
        self.types.get(token as usize).copied().is_some_and(is_control)
    }

    /// A token's bytes, which need not be whole characters. A control token has its spelling;
    /// padding and ids beyond the vocabulary have none.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        match self.offsets.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// Gives the text of a list of tokens, with control tokens spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|&token| self.token_bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Splits text at its control tokens.
    pub(crate) fn split_control<'t>(&self, text: &'t str) -> Vec<Segment<'t>> {
        self.control.split(text).collect()
    }

    /// Tokenizes text from the middle of an output: no space is added to it or taken from it.
    pub(crate) fn encode_fragment(&self, text: &str) -> Vec<u32> {
        let mut tokens = Vec::new();
        for Segment { span, token: user_defined } in self.user_defined.split(text) {
            // A first token keeps SentencePiece from taking this for the start of a text.
            let mut own = vec![0];
            for window in windows(span) {
                self.encoder.encode(window, false, &mut own);
            }
            tokens.extend(own.into_iter().skip(1).chain(user_defined));
        }
        tokens
    }

    /// Finds the byte offset of each control token in `text`.
    pub(crate) fn control_starts(&self, text: &str) -> Vec<usize> {
        self.control.find_all(text).map(|(range, _)| range.start).collect()
    }

    /// The control token that `text` begins with, and the text after it.
    pub(crate) fn strip_control<'t>(&self, text: &'t str) -> Option<(u32, &'t str)> {
        let (range, token) = self.control.find_all(text).next()?;
        (range.start == 0).then(|| (token, &text[range.end..]))
    }

    /// Appends the tokens of text that holds no control token, and then the one that follows it.
    pub(crate) fn append(&self, text: &str, control: Option<u32>, tokens: &mut Vec<u32>) {
        for Segment { mut span, token: user_defined } in self.user_defined.split(text) {
            let next = user_defined.or(control);
            if tokens.last().is_some_and(|token| self.strip_after.contains(token)) {
                span = span.trim_start();
            }
            if next.is_some_and(|token| self.strip_before.contains(&token)) {
                span = span.trim_end();
            }
            for (index, window) in windows(span).enumerate() {
                self.encoder.encode(window, index == 0, tokens);
            }
            tokens.extend(next);
        }
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.types.len()).finish_non_exhaustive()
    }
}

fn is_control(ty: TokenType) -> bool {
    matches!(ty, TokenType::Control | TokenType::Unknown)
}

/// Cuts text into windows at places that no token spans. A window with no such place is cut at its
/// end: its tokens still spell the text.
fn windows(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut end = text.floor_char_boundary(WINDOW_BYTES);
        if end < text.len() {
            let mut cuts = text[..end].char_indices().rev().map(|(cut, _)| cut);
            end = cuts.find(|&cut| is_token_boundary(&text[..cut], &text[cut..])).unwrap_or(end);
        }
        let (window, rest) = text.split_at(end);
        text = rest;
        (!window.is_empty()).then_some(window)
    })
}

/// Whether no token spans this place. That holds at the end of a word, and, for scripts without
/// spaces, before a letter that follows a single line break.
fn is_token_boundary(before: &str, after: &str) -> bool {
    match before.strip_suffix('\n') {
        Some(line) => {
            line.ends_with(|c: char| !c.is_whitespace()) && after.starts_with(char::is_alphabetic)
        }
        None => after.starts_with([' ', '\n']) && before.ends_with(char::is_alphabetic),
    }
}

#[cfg(test)]
mod tests;
