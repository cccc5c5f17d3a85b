//! Converts a checkpoint's tokenizer files to GGUF metadata.
//!
//! - `tokenizer_json`: `tokenizer.json`, and the name of the pre-tokenizer that it spells out.
//! - `sentencepiece`, `tiktoken`: the files of checkpoints that have no `tokenizer.json`.
//! - `config`: added and special tokens, end tokens and chat templates.
//! - `table`: the tokens by id, which all of those fill.

mod config;
mod sentencepiece;
mod table;
mod tiktoken;
mod tokenizer_json;

use std::io;
use std::path::Path;

use config::TokenizerConfig;
use covey_formats::Metadata;
use serde::de::DeserializeOwned;
use table::{AddedToken, Table, Token};

use crate::VocabularyError;

/// The files of a checkpoint that [`write_vocabulary`] reads, where they exist.
pub const VOCABULARY_FILES: [&str; 10] = [
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
];

/// This is four times the largest published vocabulary. The row count is checked against it before
/// memory is allocated.
const MAX_TOKENS: usize = 1 << 20;

/// Returns the `tokenizer.*` keys of the checkpoint in `folder`, whatever its architecture.
pub fn read_vocabulary(folder: &Path) -> Result<Metadata, VocabularyError> {
    let mut metadata = Metadata::new();
    write_vocabulary(folder, TokenizerConfig::read(folder)?.vocabulary_size()?, &mut metadata)?;
    Ok(metadata)
}

/// Adds the `tokenizer.*` keys for the checkpoint in `folder`, whose embedding table has `rows`
/// rows. The vocabulary is padded to that size.
pub fn write_vocabulary(
    folder: &Path,
    rows: usize,
    metadata: &mut Metadata,
) -> Result<(), VocabularyError> {
    if rows > MAX_TOKENS {
        return Err(VocabularyError::Unsupported(format!("size of {rows} tokens")));
    }
    let settings = TokenizerConfig::read(folder)?;
    let mut table = Table::new(rows);
    if let Some(tokenizer) = read_json(folder, tokenizer_json::FILE)? {
        tokenizer_json::convert(tokenizer, &mut table, metadata)?;
        for token in settings.added_tokens() {
            if table.rows.get(token.id).is_some_and(Option::is_none) {
                table.add(token);
            }
        }
    } else if let Some(bytes) = read(folder, sentencepiece::FILE)? {
        sentencepiece::convert(&bytes, &settings, &mut table, metadata)?;
    } else if let Some(bytes) = read(folder, tiktoken::FILE)? {
        tiktoken::convert(&bytes, &settings, &mut table, metadata)?;
    } else {
        return Err(VocabularyError::Missing(folder.to_owned()));
    }
    settings.write(&mut table, metadata);
    table.write(metadata);
    Ok(())
}

fn damaged(file: &'static str, problem: impl ToString) -> VocabularyError {
    VocabularyError::Damaged { file, problem: problem.to_string() }
}

fn read(folder: &Path, file: &str) -> Result<Option<Vec<u8>>, VocabularyError> {
    let path = folder.join(file);
    match std::fs::read(&path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(source) => Err(VocabularyError::Read { path, source }),
    }
}

fn read_text(folder: &Path, file: &'static str) -> Result<Option<String>, VocabularyError> {
    let Some(bytes) = read(folder, file)? else { return Ok(None) };
    let text = std::str::from_utf8(&bytes).map_err(|error| damaged(file, error))?;
    Ok(Some(text.trim_start_matches('\u{FEFF}').to_owned()))
}

fn read_json<T: DeserializeOwned>(
    folder: &Path,
    file: &'static str,
) -> Result<Option<T>, VocabularyError> {
    let text = read_text(folder, file)?;
    text.map(|text| serde_json::from_str(&text).map_err(|error| damaged(file, error))).transpose()
}
