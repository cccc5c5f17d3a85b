//! Reuses the memory of large messages, whose fresh pages would cost more to fault in than to fill.

use bytes::{Bytes, BytesMut};

/// The allocator reuses smaller blocks by itself, and larger ones are too rare to keep.
const POOLED_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=8 << 20;

/// A pool keeps this many buffers, and forgets the one that it used longest ago.
const MAX_BUFFERS: usize = 4;

/// Buffers that can be filled again once every [`Bytes`] of their last contents has been dropped.
#[derive(Debug, Default)]
pub struct BufferPool(Vec<BytesMut>);

impl BufferPool {
    /// Copies `contents` into a buffer.
    pub fn copy(&mut self, contents: &[u8]) -> Bytes {
        let mut buffer = self.take(contents.len());
        buffer.extend_from_slice(contents);
        self.share(buffer)
    }

    /// Gives an empty buffer with room for `bytes`.
    pub(super) fn take(&mut self, bytes: usize) -> BytesMut {
        if !POOLED_BYTES.contains(&bytes) {
            return BytesMut::with_capacity(bytes);
        }
        match self.0.iter_mut().position(|buffer| buffer.try_reclaim(bytes)) {
            Some(index) => self.0.remove(index),
            None => BytesMut::with_capacity(bytes.next_power_of_two()),
        }
    }

    /// Shares the contents of a buffer from [`take`](Self::take), and keeps the buffer for later.
    pub(super) fn share(&mut self, mut buffer: BytesMut) -> Bytes {
        if !POOLED_BYTES.contains(&buffer.len()) {
            return buffer.freeze();
        }
        let contents = buffer.split().freeze();
        if self.0.len() == MAX_BUFFERS {
            self.0.remove(0);
        }
        self.0.push(buffer);
        contents
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pool: &mut BufferPool, value: u8) -> Bytes {
        pool.copy(&vec![value; 1 << 20])
    }

    #[test]
    fn a_buffer_is_reused_only_after_its_contents_are_dropped() {
        let mut pool = BufferPool::default();
        let first = filled(&mut pool, 1);
        let second = filled(&mut pool, 2);
        assert!(first.iter().all(|&byte| byte == 1));
        let address = second.as_ptr();
        drop(second);
        assert_eq!(filled(&mut pool, 3).as_ptr(), address);
        assert_eq!(pool.0.len(), 2);

        let held: Vec<_> = (0..10).map(|value| filled(&mut pool, value)).collect();
        assert!(held.iter().zip(0..).all(|(contents, value)| contents[0] == value));
        assert_eq!(pool.0.len(), MAX_BUFFERS);
    }
}
