//! Loops that only read, or only multiply, to measure the machine's roofline.

use std::hint::black_box;

use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// One way to read memory.
#[derive(Clone, Copy)]
struct Pattern {
    /// The number of sequential streams that are read at once.
    streams: usize,
    /// How far ahead each stream is prefetched, or 0 for no prefetching.
    prefetch_bytes: usize,
}

const PATTERNS: [Pattern; 6] = [
    Pattern { streams: 1, prefetch_bytes: 0 },
    Pattern { streams: 1, prefetch_bytes: 1024 },
    Pattern { streams: 1, prefetch_bytes: 2048 },
    Pattern { streams: 2, prefetch_bytes: 1024 },
    Pattern { streams: 4, prefetch_bytes: 0 },
    Pattern { streams: 4, prefetch_bytes: 1024 },
];
pub const READ_PATTERNS: usize = PATTERNS.len();

/// The number of independent dot products in flight, which exceeds any CPU's latency times its
/// issue width.
const CHAINS: usize = 12;
/// The same for fused multiply-adds, where the registers allow it.
const FLOAT_CHAINS: usize = 24;

pub fn read<S: Simd>(simd: S, bytes: &[u8], pattern: usize) {
    const STEP_BYTES: usize = 4 * LINE_BYTES;
    let Pattern { streams, prefetch_bytes } = PATTERNS[pattern];
    let steps = bytes.as_chunks::<STEP_BYTES>().0;
    simd.enter(
        #[inline(always)]
        || {
            let mut seen = simd.splat_int(0);
            let len = steps.len() / streams;
            for index in 0..len {
                for stream in 0..streams {
                    let step = &steps[stream * len + index];
                    if prefetch_bytes > 0 {
                        for line in step.chunks_exact(LINE_BYTES) {
                            simd.prefetch(line.as_ptr().wrapping_add(prefetch_bytes));
                        }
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
                    // The sum is also a factor, since the compiler could hoist a constant product
                    // out of the loop.
                    *sum = simd.dot(4, *sum, *sum, inputs);
                }
            }
            black_box(sums);
        },
    );
    rounds * CHAINS * S::WIDTH * 4 * 2
}

pub fn multiply_adds<S: Simd>(simd: S, rounds: usize) -> usize {
    simd.enter(
        #[inline(always)]
        || {
            let (mut sums, factor) = black_box(([simd.splat(1.0); FLOAT_CHAINS], simd.splat(0.5)));
            let chains = FLOAT_CHAINS.min(S::REGISTERS * 3 / 4);
            for _ in 0..rounds {
                for sum in &mut sums[..chains] {
                    *sum = simd.mul_add(factor, factor, *sum);
                }
            }
            black_box(sums);
            rounds * chains * S::WIDTH * 2
        },
    )
}
