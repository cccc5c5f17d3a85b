//! Small vocabularies for tests.

use covey_formats::vocabulary::{BYTE_LETTERS, TokenType, keys};
use covey_formats::{Metadata, Strings};

use crate::Tokenizer;

/// A byte-level vocabulary in which a byte's id is the byte. `merges`' results follow the bytes,
/// then `control`, then `user_defined`.
pub fn byte_level(merges: &[&str], control: &[&str], user_defined: &[&str]) -> Metadata {
    let normal = BYTE_LETTERS.iter().map(char::to_string);
    let normal = normal.chain(merges.iter().map(|pair| pair.replace(' ', "")));
    let tokens = normal
        .map(|text| (text, TokenType::Normal))
        .chain(control.iter().map(|&text| (text.into(), TokenType::Control)))
        .chain(user_defined.iter().map(|&text| (text.into(), TokenType::UserDefined)));
    let mut metadata = with_tokens("gpt2", tokens);
    metadata.insert(keys::PRE, "qwen2");
    metadata.insert(keys::MERGES, merges.iter().copied().collect::<Strings>());
    metadata
}

/// A SentencePiece vocabulary: 256 bytes, `<s>`, `</s>`, then `pieces`, best first.
pub fn sentencepiece(pieces: &[&str]) -> Metadata {
    let tokens = (0..256)
        .map(|byte| (format!("<0x{byte:02X}>"), TokenType::Byte))
        .chain(["<s>", "</s>"].map(|text| (text.into(), TokenType::Control)))
        .chain(pieces.iter().map(|&text| (text.into(), TokenType::Normal)));
    let mut metadata = with_tokens("llama", tokens);
    let scores: Vec<f32> = (0..258 + pieces.len()).map(|id| -(id as f32)).collect();
    metadata.insert(keys::SCORES, scores);
    metadata.insert(keys::BOS, 256_u32);
    metadata.insert(keys::EOS, 257_u32);
    metadata
}

fn with_tokens(model: &str, tokens: impl Iterator<Item = (String, TokenType)>) -> Metadata {
    let (texts, types): (Vec<String>, Vec<i32>) =
        tokens.map(|(text, ty)| (text, ty as i32)).unzip();
    let mut metadata = Metadata::new();
    metadata.insert(keys::MODEL, model);
    metadata.insert(keys::TOKENS, texts);
    metadata.insert(keys::TYPES, types);
    metadata
}

/// A tokenizer of bytes, `<|im_start|>` (256), `<|im_end|>` (257), `<|user|>` (258) and `<think>`
/// (259).
pub fn chatml() -> Tokenizer {
    let metadata = byte_level(&[], &["<|im_start|>", "<|im_end|>", "<|user|>"], &["<think>"]);
    Tokenizer::from_metadata(&metadata).unwrap()
}

/// Gives each token's text.
pub fn pieces(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    tokens.iter().map(|&token| tokenizer.decode(&[token])).collect()
}
