//! Names for blocks that depend on their contents alone.
//!
//! Block ids mean something only to the scheduler that gave them out. A key means the same on every
//! node and under every plan: two blocks with one key hold the same values for all that a sequence
//! can read of them. Keys form a BLAKE3 chain that starts from all that decides the values beside
//! the prompt, and takes in one tile of tokens at each link.

use std::fmt;

use blake3::Hasher;

use crate::CacheKind;

/// The arithmetic that computed a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic<'a> {
    /// Every stage gives the bits of the scalar reference, so the placement does not matter.
    Exact,
    /// Some stage rounds in its own way. The bytes say which devices ran which layers.
    Approximate(&'a [u8]),
}

/// Identifies the first tokens of a sequence under one model and its settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixKey([u8; 32]);

/// Identifies the contents of one block, in each layer that has a state in the block's group.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockKey(pub [u8; 32]);

impl PrefixKey {
    /// The key of the empty prefix. `settings_digest` covers the weights, the KV type and the choice
    /// of rope factors.
    pub fn root(settings_digest: &[u8], arithmetic: Arithmetic<'_>) -> Self {
        let mut hasher = Hasher::new_derive_key("covey kv root 1");
        update_with_length(&mut hasher, settings_digest);
        if let Arithmetic::Approximate(devices) = arithmetic {
            update_with_length(&mut hasher, devices);
        }
        Self(hasher.finalize().into())
    }

    /// The key of this prefix, which ends at a tile's edge, followed by the `tokens` of the next
    /// tile or of its start. `media` has the digests of the images and sounds that those tokens
    /// stand for, since a placeholder's id says nothing of its KV.
    pub fn extend(&self, tokens: &[u32], media: &[[u8; 32]]) -> Self {
        let mut hasher = Hasher::new_keyed(&self.0);
        hasher.update(b"tile").update(&(tokens.len() as u64).to_le_bytes());
        for token in tokens {
            hasher.update(&token.to_le_bytes());
        }
        hasher.update(media.as_flattened());
        Self(hasher.finalize().into())
    }

    /// The key of the block of a group of this `kind` that holds the prefix's last token.
    ///
    /// `lag` is 0 for a page. For a slot it is how many of the prefix's tokens are only in the
    /// slot's log, and not yet in its state.
    pub fn block(&self, kind: CacheKind, lag: u32) -> BlockKey {
        // The group decides which layers have a state in the block, so each kind has its own keys.
        let (name, window): (&[u8; 4], u32) = match kind {
            CacheKind::Full => (b"full", 0),
            CacheKind::Window { tokens } => (b"wind", tokens),
            CacheKind::ExactTail => (b"tail", 0),
            CacheKind::Slot => (b"slot", 0),
        };
        let mut hasher = Hasher::new_keyed(&self.0);
        hasher.update(name).update(&window.to_le_bytes()).update(&lag.to_le_bytes());
        BlockKey(hasher.finalize().into())
    }
}

fn update_with_length(hasher: &mut Hasher, bytes: &[u8]) {
    hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
}

impl fmt::Debug for BlockKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from(self.0).to_hex()[..12])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn all_that_decides_a_blocks_values_changes_its_key() {
        let root = PrefixKey::root(b"model", Arithmetic::Exact);
        let prefix = root.extend(&[1, 2], &[]);
        let prefixes = [
            prefix,
            PrefixKey::root(b"other", Arithmetic::Exact).extend(&[1, 2], &[]),
            PrefixKey::root(b"model", Arithmetic::Approximate(b"")).extend(&[1, 2], &[]),
            PrefixKey::root(b"model", Arithmetic::Approximate(b"gpu")).extend(&[1, 2], &[]),
            root.extend(&[1], &[]),
            root.extend(&[1, 3], &[]),
            root.extend(&[1, 2], &[[0; 32]]),
            prefix.extend(&[1, 2], &[]),
        ];
        let mut keys: Vec<_> = prefixes.iter().map(|key| key.block(CacheKind::Full, 0)).collect();
        keys.push(prefix.block(CacheKind::Window { tokens: 8 }, 0));
        keys.push(prefix.block(CacheKind::ExactTail, 0));
        keys.extend([0, 1].map(|lag| prefix.block(CacheKind::Slot, lag)));
        assert_eq!(keys.iter().collect::<BTreeSet<_>>().len(), keys.len());
        assert_eq!(root.extend(&[1, 2], &[]).block(CacheKind::Full, 0), keys[0]);
    }
}
