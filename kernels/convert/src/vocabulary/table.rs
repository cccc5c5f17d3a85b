//! The vocabulary's tokens by id, while the tokenizer files are being read.

use covey_formats::vocabulary::{TokenType, keys};
use covey_formats::{Metadata, Strings};
use serde::Deserialize;

use super::{VocabularyError, damaged};

/// An added token, as transformers stores it. Such a token is matched by its text before BPE runs.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct AddedToken {
    pub id: usize,
    pub content: String,
    pub special: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

#[derive(Clone)]
pub(super) struct Token {
    pub text: String,
    pub ty: TokenType,
}

/// The tokens by id. A row that no file fills is padding.
pub(super) struct Table {
    pub rows: Vec<Option<Token>>,
    strip_before: Vec<u32>,
    strip_after: Vec<u32>,
}

impl Table {
    pub fn new(rows: usize) -> Self {
        Self { rows: vec![None; rows], strip_before: Vec::new(), strip_after: Vec::new() }
    }

    pub fn set(
        &mut self,
        file: &'static str,
        id: usize,
        token: Token,
    ) -> Result<(), VocabularyError> {
        let rows = self.rows.len();
        let beyond =
            || damaged(file, format!("it has token {id}, but the model has only {rows} tokens"));
        *self.rows.get_mut(id).ok_or_else(beyond)? = Some(token);
        Ok(())
    }

    /// Adds an added token. One whose id is beyond the table, such as an image token of a text-only
    /// model, is left out.
    pub fn add(&mut self, added: AddedToken) {
        let Some(row) = self.rows.get_mut(added.id) else { return };
        let text = added.content;
        // DeepSeek and others do not flag their role markers as special.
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
        if added.lstrip {
            self.strip_before.push(added.id as u32);
        }
        if added.rstrip {
            self.strip_after.push(added.id as u32);
        }
    }

    pub fn id(&self, text: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.as_ref().is_some_and(|token| token.text == text))
    }

    pub fn write(self, metadata: &mut Metadata) {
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
