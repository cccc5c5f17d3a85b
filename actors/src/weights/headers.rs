//! The headers that a node has, by digest.

use std::{collections::VecDeque, sync::Arc};

use covey_formats::Header;

/// Headers that nobody else holds are dropped, oldest first, once they take more than this.
const MAX_UNUSED_BYTES: u64 = 16 << 20;

/// The BLAKE3 hash of a header's encoding.
pub type Digest = [u8; 32];

/// Computes the digest that identifies a header in a cluster. A checkpoint has the digest of the
/// file that it converts to.
pub fn digest(header: &Header) -> Digest {
    let mut hasher = blake3::Hasher::new();
    header.encode_with(|piece| {
        hasher.update(piece);
    });
    hasher.finalize().into()
}

struct Entry {
    digest: Digest,
    header: Arc<Header>,
    bytes: u64,
}

/// An LRU cache of headers, with the most recently used first.
#[derive(Default)]
pub(super) struct HeaderCache(VecDeque<Entry>);

impl HeaderCache {
    pub(super) fn get(&mut self, digest: &[u8]) -> Option<Arc<Header>> {
        let index = self.0.iter().position(|entry| entry.digest == digest)?;
        let entry = self.0.remove(index)?;
        let header = Arc::clone(&entry.header);
        self.0.push_front(entry);
        Some(header)
    }

    /// Inserts a header, and returns the one copy that this node keeps, which may be an earlier
    /// one.
    pub(super) fn keep(&mut self, digest: Digest, header: Arc<Header>) -> Arc<Header> {
        if let Some(kept) = self.get(&digest) {
            return kept;
        }
        let bytes = header.encoded_len();
        self.0.push_front(Entry { digest, header: Arc::clone(&header), bytes });
        let mut unused_bytes = 0;
        self.0.retain(|entry| {
            let in_use = Arc::strong_count(&entry.header) > 1;
            unused_bytes += if in_use { 0 } else { entry.bytes };
            in_use || unused_bytes <= MAX_UNUSED_BYTES
        });
        header
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_old_headers_that_nobody_holds_are_dropped() {
        let mut headers = HeaderCache::default();
        let mut keep = |id| {
            let mut header = Header::default();
            header.metadata.insert("filler", "x".repeat(MAX_UNUSED_BYTES as usize * 2 / 5));
            headers.keep([id; 32], Arc::new(header))
        };
        let held = keep(0);
        (1..=4).for_each(|id| drop(keep(id)));
        assert!(Arc::ptr_eq(&keep(0), &held));
        let kept: Vec<u8> = (0..=4).filter(|id| headers.get(&[*id; 32]).is_some()).collect();
        assert_eq!(kept, [0, 2, 3, 4]);
    }
}
