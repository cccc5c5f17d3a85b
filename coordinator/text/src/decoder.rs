//! Turns generated tokens into text that is safe to send: whole characters, and no part of a stop
//! string.
//!
//! - `stops`: an answer, cut before its first stop string.

mod stops;

pub(crate) use stops::StopStrings;

use crate::Tokenizer;

/// Turns one stream's tokens into whole characters.
///
/// The text that comes out depends only on the bytes that go in, never on where tokens divide
/// them. Bytes that are not UTF-8 become U+FFFD, as in [`String::from_utf8_lossy`].
#[derive(Debug, Clone, Default)]
pub struct StreamDecoder {
    /// The first bytes of an unfinished character.
    partial: Vec<u8>,
}

impl StreamDecoder {
    /// Takes a token and returns the text that is now certain, which may be empty.
    /// Control tokens have no text.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> String {
        if tokenizer.is_control(token) {
            return String::new();
        }
        self.push_bytes(tokenizer.token_bytes(token))
    }

    /// Does the same as [`push`](Self::push), given a token's bytes.
    pub fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let whole = self.partial.len() - unfinished_len(&self.partial);
        String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned()
    }

    /// Ends the stream, and returns U+FFFD if it ends inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}

/// How many bytes at the end are a valid beginning of a character that is not yet complete.
fn unfinished_len(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match std::str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests;
