//! Loops that only read, or only multiply, for measuring a machine's limits.

use std::hint::black_box;

use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// The streams read at once, and how far ahead they are prefetched.
const PATTERNS: [(usize, usize); 6] = [(1, 0), (1, 1024), (1, 2048), (2, 1024), (4, 0), (4, 1024)];
pub const READ_PATTERNS: usize = PATTERNS.len();

/// More dots in flight than any CPU's latency times its width.
const CHAINS: usize = 12;

pub fn read<S: Simd>(simd: S, bytes: &[u8], pattern: usize) {
    const STEP_BYTES: usize = 4 * LINE_BYTES;
    let (streams, ahead) = PATTERNS[pattern];
    let steps = bytes.as_chunks::<STEP_BYTES>().0;
    simd.enter(
        #[inline(always)]
        || {
            let mut seen = simd.splat_int(0);
            let len = steps.len() / streams;
            for index in 0..len {
                for stream in 0..streams {
                    let step = &steps[stream * len + index];
                    for line in step.chunks_exact(LINE_BYTES).filter(|_| ahead > 0) {
                        simd.prefetch(line.as_ptr().wrapping_add(ahead));
                    }
                    for vector in step.chunks_exact(4 * S::WIDTH) {
                        seen = simd.or(seen, simd.load_bytes(vector));
                    }
                }
            }
            black_box(seen);
        },
    );
}

pub fn dots<S: Simd>(simd: S, rounds: usize) -> usize {
    simd.enter(
        #[inline(always)]
        || {
            let (mut sums, inputs) = black_box(([simd.splat_int(1); CHAINS], simd.splat_int(3)));
            for _ in 0..rounds {
                for sum in &mut sums {
                    // A constant product could be moved out of the loop.
                    *sum = simd.dot(4, *sum, *sum, inputs);
                }
            }
            black_box(sums);
        },
    );
    rounds * CHAINS * S::WIDTH * 4 * 2
}
