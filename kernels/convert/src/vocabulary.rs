//! A checkpoint's tokenizer files to GGUF metadata.
//!
//! - `pipeline`: `tokenizer.json`, and the name of the pre-tokenizer that it spells out.
//! - `sentencepiece`, `tiktoken`: the files of checkpoints that have no `tokenizer.json`.
//! - `settings`: added and special tokens, end tokens and chat templates.

mod pipeline;
mod sentencepiece;
mod settings;
mod tiktoken;

use std::io;
use std::path::{Path, PathBuf};

use covey_formats::vocabulary::{TokenType, keys};
use covey_formats::{Metadata, Strings};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use settings::Settings;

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

/// Four times the largest published vocabulary. The row count is checked against it before memory
/// is taken.
const MAX_TOKENS: usize = 1 << 20;

/// Why a checkpoint's tokenizer cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum VocabularyError {
    /// No file holds a vocabulary.
    #[error(
        "{0} has no tokenizer.json, tokenizer.model or tiktoken.model; copy the model's tokenizer \
         files there"
    )]
    Missing(PathBuf),
    /// A file exists and cannot be read.
    #[error("cannot read {path}: {source}")]
    Read {
        /// The file.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// A file is not what its name says, or contradicts the model.
    #[error("{file} is damaged: {problem}; download it again")]
    Damaged {
        /// The file's name.
        file: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// A file of settings, which people edit, is not JSON.
    #[error("{file} is not valid JSON: {source}; correct it, or download it again")]
    Json {
        /// The file's name.
        file: &'static str,
        /// What is wrong, and where.
        source: serde_json::Error,
    },
    /// The tokenizer has a step that cannot be reproduced. Guessing would spoil every answer.
    #[error("the tokenizer's {0} is not supported; use a model of a supported family")]
    Unsupported(String),
}

/// The `tokenizer.*` keys of the checkpoint in `folder`, whatever its architecture.
pub fn read_vocabulary(folder: &Path) -> Result<Metadata, VocabularyError> {
    let mut metadata = Metadata::new();
    write_vocabulary(folder, Settings::read(folder)?.vocabulary_size()?, &mut metadata)?;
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
    let settings = Settings::read(folder)?;
    let mut table = Table::new(rows);
    if let Some(tokenizer) = read_json(folder, pipeline::FILE)? {
        pipeline::convert(tokenizer, &mut table, metadata)?;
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

/// A token that is found by its spelling, as transformers stores it.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Clone)]
struct Token {
    text: String,
    ty: TokenType,
}

/// The tokens by id. A row that no file fills is padding.
struct Table {
    rows: Vec<Option<Token>>,
    strip_before: Vec<u32>,
    strip_after: Vec<u32>,
}

impl Table {
    fn new(rows: usize) -> Self {
        Self { rows: vec![None; rows], strip_before: Vec::new(), strip_after: Vec::new() }
    }

    fn set(&mut self, file: &'static str, id: usize, token: Token) -> Result<(), VocabularyError> {
        let rows = self.rows.len();
        let beyond = || damaged(file, format!("it has token {id}, and the model only {rows}"));
        *self.rows.get_mut(id).ok_or_else(beyond)? = Some(token);
        Ok(())
    }

    /// One beyond the table, such as an image token of a text-only model, is left out.
    fn add(&mut self, added: AddedToken) {
        let Some(row) = self.rows.get_mut(added.id) else { return };
        let text = added.content;
        // DeepSeek and others leave their role markers unflagged.
        let bracketed = |(open, close)| text.starts_with(open) && text.ends_with(close);
        let is_markup = added.special || [("<|", "|>"), ("<｜", "｜>")].into_iter().any(bracketed);
        let ty = match row.as_ref().map(|token| token.ty) {
            Some(kept @ (TokenType::Unknown | TokenType::Control | TokenType::Byte)) => kept,
            _ if is_markup => TokenType::Control,
            // Gemma lists its runs of spaces here in the pieces' own spelling.
            Some(_) if text.starts_with('▁') => return,
            _ => TokenType::UserDefined,
        };
        *row = Some(Token { text, ty });
        self.strip_before.extend(added.lstrip.then_some(added.id as u32));
        self.strip_after.extend(added.rstrip.then_some(added.id as u32));
    }

    fn id(&self, text: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.as_ref().is_some_and(|token| token.text == text))
    }

    fn write(self, metadata: &mut Metadata) {
        let mut texts = Strings::default();
        let mut types = Vec::new();
        for (id, row) in self.rows.into_iter().enumerate() {
            // llama.cpp needs every spelling to be distinct.
            let padding = || Token { text: format!("[PAD{id}]"), ty: TokenType::Unused };
            let token = row.unwrap_or_else(padding);
            texts.push(&token.text);
            types.push(token.ty as i32);
        }
        metadata.insert(keys::TOKENS, texts);
        metadata.insert(keys::TYPES, types);
        metadata.insert(keys::STRIP_BEFORE, self.strip_before);
        metadata.insert(keys::STRIP_AFTER, self.strip_after);
    }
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
