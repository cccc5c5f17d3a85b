//! Conversions and display for ids, sources and failures.

use std::fmt;

use data_encoding::HEXLOWER;

use crate::{
    Epoch, Failure, FailureKind, NodeId,
    peer::{ModelSource, model_source::Place},
};

impl NodeId {
    /// The id of the node with this ed25519 public key.
    pub fn from_key(key: [u8; 32]) -> Self {
        let (words, _) = key.as_chunks::<8>();
        let [word0, word1, word2, word3] = [0, 1, 2, 3].map(|i| u64::from_be_bytes(words[i]));
        Self { word0, word1, word2, word3 }
    }

    /// The node's ed25519 public key.
    pub fn key(&self) -> [u8; 32] {
        let words = [self.word0, self.word1, self.word2, self.word3].map(u64::to_be_bytes);
        std::array::from_fn(|i| words[i / 8][i % 8])
    }
}

/// The first eight hex digits, which tell a cluster's nodes apart; `{:#}` gives the whole key.
impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = if f.alternate() { 32 } else { 4 };
        f.write_str(&HEXLOWER.encode(&self.key()[..shown]))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeId({self})")
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.term, self.coordinator.unwrap_or_default(), self.counter)
    }
}

/// The path or the hub name, as a user would type it.
impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some(Place::Path(path)) => f.write_str(path),
            Some(Place::Hub(hub)) if self.quant.is_empty() => f.write_str(&hub.repo),
            Some(Place::Hub(hub)) => write!(f, "{}:{}", hub.repo, self.quant),
            None => f.write_str("(no source)"),
        }
    }
}

impl Failure {
    /// A failure whose message names the cause and, where there is one, the remedy.
    pub fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self { kind: kind.into(), message: message.to_string() }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_keep_their_key_and_sort_like_it() {
        let low: [u8; 32] = std::array::from_fn(|i| i as u8);
        let mut high = low;
        high[0] = 1;
        high[7] = 0;
        assert_eq!(NodeId::from_key(low).key(), low);
        assert!(NodeId::from_key(low) < NodeId::from_key(high));
        assert_eq!(NodeId::from_key(low).to_string(), "00010203");
    }

    #[test]
    fn a_later_term_outranks_any_coordinator_or_counter() {
        let epoch = |term, key, counter| Epoch {
            term,
            coordinator: Some(NodeId::from_key([key; 32])),
            counter,
        };
        assert!(epoch(1, 9, 9) < epoch(2, 0, 0));
        assert!(epoch(1, 1, 1) < epoch(1, 1, 2));
    }
}
