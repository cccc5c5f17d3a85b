//! Converts `tiktoken.model`, which Kimi publishes. Each line has one token in base64, and its
//! rank.

use std::collections::HashSet;

use covey_formats::vocabulary::{TokenType, keys, spell_bytes};
use covey_formats::{Metadata, Strings};

use super::{Table, Token, TokenizerConfig, VocabularyError, damaged};

pub(super) const FILE: &str = "tiktoken.model";

/// Tokens are limited to this length, since finding a token's merges takes quadratic time.
const MAX_TOKEN_BYTES: usize = 1024;

pub(super) fn convert(
    bytes: &[u8],
    settings: &TokenizerConfig,
    table: &mut Table,
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    // The pattern is in the checkpoint's Python code, which only its name identifies.
    let code = settings.tokenizer_code();
    if !code.starts_with("tokenization_kimi.") {
        return Err(VocabularyError::Unsupported(format!("code {code:?}")));
    }
    let text = std::str::from_utf8(bytes).map_err(|error| damaged(FILE, error))?;
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.is_empty()) {
        let problem = || damaged(FILE, format!("line {} is not a token and a rank", index + 1));
        let (bytes, rank) = parse(line).ok_or_else(problem)?;
        table.set(FILE, rank, Token { text: spell_bytes(&bytes), ty: TokenType::Normal })?;
    }
    metadata.insert(keys::MODEL, "gpt2");
    metadata.insert(keys::PRE, "kimi-k2");
    metadata.insert(keys::MERGES, merges(table));
    metadata.insert(keys::ADD_BOS, false);
    for added in settings.added_tokens() {
        table.add(added);
    }
    Ok(())
}

fn parse(line: &str) -> Option<(Vec<u8>, usize)> {
    let (token, rank) = line.split_once(' ')?;
    let bytes = data_encoding::BASE64.decode(token.as_bytes()).ok()?;
    Some((bytes, rank.parse().ok()?)).filter(|(bytes, _)| bytes.len() <= MAX_TOKEN_BYTES)
}

/// Derives the merges. tiktoken joins the neighbours that make the token of lowest rank, so every
/// way to cut a token into two others is a merge.
fn merges(table: &Table) -> Strings {
    let tokens = || table.rows.iter().flatten().map(|token| token.text.as_str());
    let known: HashSet<_> = tokens().collect();
    tokens()
        .flat_map(|token| token.char_indices().map(|(cut, _)| token.split_at(cut)))
        .filter(|(left, right)| known.contains(left) && known.contains(right))
        .map(|(left, right)| format!("{left} {right}"))
        .collect()
}
