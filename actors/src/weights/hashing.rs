//! Hashes a whole file, whose bytes come from a function that any thread may call.

use std::{io, ops::Range, thread};

use aws_lc_rs::digest::{Context, SHA256};
use blake3::hazmat::{
    ChainingValue, HasherExt, Mode, left_subtree_len, merge_subtrees_non_root, merge_subtrees_root,
};
use data_encoding::HEXLOWER;

/// Fills the slice with the bytes from an offset on.
pub(super) type Read<'a> = dyn Fn(u64, &mut [u8]) -> io::Result<()> + Sync + 'a;

/// One read is small enough to stay in a core's cache until it is hashed.
const BUFFER_BYTES: u64 = 256 << 10;

/// The threads share out this much of the file at a time. Each then has a long run to read, and
/// together they move through the file in order, which is how a disk reads fastest.
const STRIPE_BYTES: u64 = 256 << 20;

/// A run this short is not worth another thread.
const MIN_SHARED_BYTES: u64 = 4 << 20;

/// This many threads hash faster than a disk reads.
const MAX_THREADS: usize = 8;

/// Returns the SHA-256 of `len` bytes, in hex.
pub(super) fn sha256(len: u64, read: &Read<'_>) -> io::Result<String> {
    let mut hasher = Context::new(&SHA256);
    feed(0..len, read, |bytes| hasher.update(bytes))?;
    Ok(HEXLOWER.encode(hasher.finish().as_ref()))
}

/// Returns the BLAKE3 of `len` bytes, in hex. The hash is a tree, whose branches are hashed on
/// several threads.
pub(super) fn blake3(len: u64, read: &Read<'_>) -> io::Result<String> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let hash = if len <= MIN_SHARED_BYTES {
        leaf(0..len, read)?.finalize()
    } else {
        let [left, right] = children(0..len, threads, read)?;
        merge_subtrees_root(&left, &right, Mode::Hash)
    };
    Ok(hash.to_string())
}

fn subtree(bytes: Range<u64>, threads: usize, read: &Read<'_>) -> io::Result<ChainingValue> {
    if threads == 1 || bytes.end - bytes.start <= MIN_SHARED_BYTES {
        return Ok(leaf(bytes, read)?.finalize_non_root());
    }
    let [left, right] = children(bytes, threads, read)?;
    Ok(merge_subtrees_non_root(&left, &right, Mode::Hash))
}

/// Hashes the two halves of a subtree: side by side if they are equal and within a stripe, and otherwise
/// one after the other, each with all threads.
fn children(bytes: Range<u64>, threads: usize, read: &Read<'_>) -> io::Result<[ChainingValue; 2]> {
    let len = bytes.end - bytes.start;
    let middle = bytes.start + left_subtree_len(len);
    let left = |threads| subtree(bytes.start..middle, threads, read);
    let right = |threads| subtree(middle..bytes.end, threads, read);
    if threads == 1 || len > STRIPE_BYTES || !len.is_power_of_two() {
        return Ok([left(threads)?, right(threads)?]);
    }
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, || right(threads / 2))?;
        let left = left(threads.div_ceil(2));
        let right = helper.join().map_err(|_| io::Error::other("a hashing thread panicked"))?;
        Ok([left?, right?])
    })
}

fn leaf(bytes: Range<u64>, read: &Read<'_>) -> io::Result<blake3::Hasher> {
    let mut hasher = blake3::Hasher::new();
    hasher.set_input_offset(bytes.start);
    feed(bytes, read, |bytes| _ = hasher.update(bytes))?;
    Ok(hasher)
}

fn feed(bytes: Range<u64>, read: &Read<'_>, mut update: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = Vec::new();
    for offset in bytes.clone().step_by(BUFFER_BYTES as usize) {
        buffer.resize(BUFFER_BYTES.min(bytes.end - offset) as usize, 0);
        read(offset, &mut buffer)?;
        update(&buffer);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_give_the_plain_hash_at_every_shape_of_tree() {
        const UNIT: usize = MIN_SHARED_BYTES as usize;
        let mut file = vec![0; 7 * UNIT];
        blake3::Hasher::new().finalize_xof().fill(&mut file);
        let read = |offset: u64, bytes: &mut [u8]| {
            bytes.copy_from_slice(&file[offset as usize..][..bytes.len()]);
            Ok(())
        };
        for len in [0, 1, UNIT, UNIT + 1, 2 * UNIT, 4 * UNIT, 7 * UNIT - 5] {
            let expected = blake3::hash(&file[..len]);
            assert_eq!(blake3(len as u64, &read).unwrap(), expected.to_string());
            for threads in [1, 3, 8].into_iter().filter(|_| len > UNIT) {
                let [left, right] = children(0..len as u64, threads, &read).unwrap();
                assert_eq!(merge_subtrees_root(&left, &right, Mode::Hash), expected, "{len}");
            }
        }
        assert!(blake3(1 << 30, &|_, _| Err(io::ErrorKind::UnexpectedEof.into())).is_err());
    }
}
