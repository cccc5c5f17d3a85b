//! Generated tokens to text that is safe to send: whole characters, and nothing of a stop string.

use crate::Tokenizer;

/// Turns one stream's tokens into text.
///
/// The text that comes out depends only on the bytes that go in, never on where tokens divide
/// them. Bytes that are not UTF-8 become U+FFFD, as in [`String::from_utf8_lossy`]. The stream is
/// cut before the stop string that is complete first; of two that end together, the longer.
#[derive(Debug, Clone, Default)]
pub struct StreamDecoder {
    stops: Vec<String>,
    /// The first bytes of an unfinished character.
    partial: Vec<u8>,
    /// Text that may yet turn out to begin a stop string.
    held: String,
    stopped_at: Option<usize>,
}

impl StreamDecoder {
    /// A decoder that ends at any of `stops`. Empty strings stop nothing.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// Takes a token and returns the text that is now certain, which may be empty.
    /// Control tokens have no text.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> String {
        if tokenizer.is_control(token) {
            return String::new();
        }
        self.push_bytes(tokenizer.token_bytes(token))
    }

    /// As [`push`](Self::push), for a token's bytes. After a stop string it returns nothing.
    pub fn push_bytes(&mut self, bytes: &[u8]) -> String {
        if self.is_stopped() {
            return String::new();
        }
        self.partial.extend_from_slice(bytes);
        let whole = self.partial.len() - unfinished_len(&self.partial);
        self.held.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
        self.release()
    }

    /// Ends the stream and returns what was held back for a stop string that never came.
    pub fn finish(&mut self) -> String {
        self.held.push_str(&String::from_utf8_lossy(&self.partial));
        self.partial.clear();
        self.release() + &std::mem::take(&mut self.held)
    }

    /// Whether a stop string has ended the stream.
    pub fn is_stopped(&self) -> bool {
        self.stopped_at.is_some()
    }

    /// The stop string that ended the stream.
    pub fn stop_string(&self) -> Option<&str> {
        self.stopped_at.map(|index| self.stops[index].as_str())
    }

    fn release(&mut self) -> String {
        if let Some((start, index)) = self.first_stop() {
            self.stopped_at = Some(index);
            self.partial.clear();
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_begin_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_stop);
        self.held.drain(..certain.unwrap_or(self.held.len())).collect()
    }

    /// Where in the held text the first complete stop string starts, and which one it is.
    fn first_stop(&self) -> Option<(usize, usize)> {
        self.stops
            .iter()
            .enumerate()
            // A search prepares its whole needle, so a long stop string would tax every token.
            .filter(|(_, stop)| stop.len() <= self.held.len())
            .filter_map(|(index, stop)| {
                self.held.find(stop.as_str()).map(|start| (start + stop.len(), start, index))
            })
            .min()
            .map(|(_, start, index)| (start, index))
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
