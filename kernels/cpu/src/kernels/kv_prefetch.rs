//! Brings the next tiles of KV into the cache, at an even pace through the products of the current
//! one.
//!
//! A core reads fastest from a few long streams at once. So each of the next [`STREAMS`] tiles is a
//! stream, of which one part is read now: the first part of the furthest tile, and the last part of
//! the nearest.

use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

pub const STREAMS: usize = 4;

/// Distances are counted in this fraction of a byte.
const UNITS_PER_BYTE: usize = 1 << 20;

pub struct Prefetcher {
    /// The start of each stream's part.
    streams: [*const u8; STREAMS],
    /// How far the streams have come.
    position: usize,
    /// How far they advance for each multiply-add of one lane.
    pace: usize,
}

impl Prefetcher {
    /// Spreads a part of each of the next tiles over this many multiply-adds.
    #[inline(always)]
    pub fn new(tiles: [&[u8]; STREAMS], multiply_adds: usize) -> Self {
        let mut streams = [std::ptr::null(); STREAMS];
        for (part, (stream, tile)) in streams.iter_mut().zip(tiles.iter().rev()).enumerate() {
            *stream = tile[part * tile.len() / STREAMS..].as_ptr();
        }
        let pace = tiles[0].len() / STREAMS * UNITS_PER_BYTE / multiply_adds.max(1);
        Self { streams, position: 0, pace }
    }

    /// Prefetches at once for other work, which takes as long as this many multiply-adds.
    #[inline(always)]
    pub fn cover<S: Simd>(&mut self, simd: S, multiply_adds: usize) {
        let mut offset = (self.position / UNITS_PER_BYTE).next_multiple_of(LINE_BYTES);
        self.position += self.pace * multiply_adds;
        while offset < self.position / UNITS_PER_BYTE {
            for stream in self.streams {
                simd.prefetch(stream.wrapping_add(offset));
            }
            offset += LINE_BYTES;
        }
    }

    /// Returns the prefetches for a loop with this many iterations, and multiply-adds in each.
    #[inline(always)]
    pub fn start(&mut self, iterations: usize, multiply_adds: usize) -> Ahead<'_> {
        let offset = self.position / UNITS_PER_BYTE;
        let step = self.pace * multiply_adds;
        self.position += iterations * step;
        Ahead { streams: &self.streams, offset, step: step.div_ceil(UNITS_PER_BYTE) }
    }
}

/// The prefetches of one loop.
pub struct Ahead<'a> {
    streams: &'a [*const u8; STREAMS],
    offset: usize,
    step: usize,
}

impl Ahead<'_> {
    /// Prefetches this iteration's lines of one stream.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, simd: S, stream: usize, lines: usize) {
        for line in 0..lines {
            simd.prefetch(self.streams[stream].wrapping_add(self.offset + line * LINE_BYTES));
        }
    }

    /// Moves on to the next iteration.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.offset += self.step;
    }
}
