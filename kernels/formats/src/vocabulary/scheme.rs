//! Which kind of tokenizer a file has, and whether that kind is supported.

use super::{PreTokenizer, keys};
use crate::{Metadata, MetadataError};

/// llama.cpp lists these among its pre-tokenizers, but they are SentencePiece vocabularies that
/// come with merges.
const SENTENCEPIECE_NAMES: [&str; 4] =
    ["gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small"];

/// How text becomes the words that BPE merges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Patterns split the text into words, and each byte is spelled as one character.
    ByteLevel(PreTokenizer),
    /// Spaces become `▁`, the whole text is one word, and rare characters fall back to bytes.
    SentencePiece(SpacePrefix),
}

/// Where SentencePiece puts a space before the text, so that its first word looks like the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpacePrefix {
    /// No space is added.
    Never,
    /// A space is added at the start, and after each control or user-defined token.
    EachSpan,
    /// A space is added at the start only, unless one is already there.
    FirstSpan,
}

/// Why a file's kind of tokenizer cannot be used. Guessing one would silently spoil the model's
/// answers.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SchemeError {
    /// A key is absent or has the wrong type.
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    /// `tokenizer.ggml.model` names a kind of tokenizer that is not supported.
    #[error(
        "the tokenizer model {0:?} is not supported; use a model whose tokenizer is \"gpt2\" \
         (byte-level BPE) or \"llama\" (SentencePiece)"
    )]
    UnknownModel(String),
    /// `tokenizer.ggml.pre` is not in the table.
    #[error("the pre-tokenizer {0:?} is not supported; use another model")]
    UnknownPreTokenizer(String),
    /// The file is older than `tokenizer.ggml.pre`.
    #[error(
        "the file does not name its pre-tokenizer, as those from before May 2024 do not; use a \
         newer conversion of the model, or its checkpoint"
    )]
    NoPreTokenizer,
}

impl Scheme {
    /// Reads the scheme, with the file's own exceptions to what its names imply.
    pub fn read(metadata: &Metadata) -> Result<Self, SchemeError> {
        let flag = |key, usual| metadata.optional(key).map(|flag| flag.unwrap_or(usual));
        let model: &str = metadata.required(keys::MODEL)?;
        let name: Option<&str> = metadata.optional(keys::PRE)?;
        let has_merged_pieces = name.is_some_and(|name| SENTENCEPIECE_NAMES.contains(&name));
        if model == "gpt2" && !has_merged_pieces {
            let name = name.filter(|name| !name.is_empty()).ok_or(SchemeError::NoPreTokenizer)?;
            let unknown = || SchemeError::UnknownPreTokenizer(name.into());
            let pre = PreTokenizer::named(name).ok_or_else(unknown)?;
            let nfc = flag(keys::NFC, pre.nfc)?;
            let whole_words = flag(keys::WHOLE_WORDS, pre.whole_words)?;
            return Ok(Self::ByteLevel(PreTokenizer { nfc, whole_words, ..*pre }));
        }
        if !matches!(model, "gpt2" | "llama" | "gemma4") {
            return Err(SchemeError::UnknownModel(model.into()));
        }
        let has_prefix = flag(keys::ADD_SPACE_PREFIX, model == "llama" && !has_merged_pieces)?;
        Ok(Self::SentencePiece(match metadata.optional(keys::PREPEND_SCHEME)? {
            Some("first") => SpacePrefix::FirstSpan,
            Some("never") => SpacePrefix::Never,
            _ if !has_prefix => SpacePrefix::Never,
            _ if flag(keys::PREFIX_FIRST_ONLY, false)? => SpacePrefix::FirstSpan,
            _ => SpacePrefix::EachSpan,
        }))
    }
}
