//! The loops that all ways of computing a record's integer dot products share.

use std::ops::Range;

use crate::kernels::unpacked::Unpacked;
use crate::kernels::{Operand, Q8Block};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;
use crate::weight::layout::QUADS;

/// The number of input rows in a tile. Their eight partial sums hide a dot product's latency, and
/// fit in any instruction set's registers.
pub const TILE_ROWS: usize = 4;

/// A way to compute the exact integer dot products of a record with rows of input.
pub trait Method<S: Simd> {
    /// The number of words that one row's block of 32 codes takes in a tile.
    const WORDS: usize;

    /// Writes the codes of a tile's row.
    fn pack(simd: S, block: &Q8Block, row: usize, tile: &mut [i32]);

    /// Prepares the record's codes, and passes them to [`Pass::run`].
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, S, GROUPS, HAS_OFFSET>);
}

/// A record's codes, as a method has prepared them.
pub trait Prepared<S: Simd> {
    /// The [`Method::WORDS`] of the tiles that these codes multiply.
    const WORDS: usize;

    /// Returns the dot products over these quads with the first `T` rows of a tile.
    fn dots<const T: usize>(&self, simd: S, quads: Range<usize>, tile: &[i32]) -> [[S::I; 2]; T];
}

/// A method, compiled for one scheme.
#[derive(Clone, Copy)]
pub struct Routines<S: Simd> {
    pub(super) tile_words: usize,
    /// Writes these rows' tiles for each record in turn.
    pub(super) pack: fn(S, Operand<'_>, Range<usize>, &mut [i32]),
    /// Adds a chunk's products to each row's sums.
    pub(super) add: fn(S, Chunk<'_, S>, &mut [f32]),
}

/// Some consecutive records of a panel.
pub struct Chunk<'a, S: Simd> {
    pub records: &'a [Unpacked<S>],
    /// The tiles of input, from those of the first record on.
    pub tiles: &'a [i32],
    /// The weights that are prefetched while these are multiplied.
    pub ahead: *const u8,
    /// The number of bytes that are prefetched for each record.
    pub record_bytes: usize,
}

impl<S: Simd> Routines<S> {
    pub fn of<M: Method<S>, const GROUPS: usize, const HAS_OFFSET: bool>() -> Self {
        Self {
            tile_words: tile_words(M::WORDS, GROUPS, HAS_OFFSET),
            pack: |simd, input, rows, tiles| {
                compiled!(simd, pack::<S, M, GROUPS, HAS_OFFSET>(simd, input, rows, tiles))
            },
            add: |simd, chunk, sums| {
                compiled!(simd, add::<S, M, GROUPS, HAS_OFFSET>(simd, chunk, sums))
            },
        }
    }
}

/// Returns the size of a tile. It has its rows' codes, then their scales, and then, if the weight
/// has offsets, each group's sums of codes times the scales.
const fn tile_words(words: usize, groups: usize, has_offset: bool) -> usize {
    TILE_ROWS * (words + 1 + if has_offset { groups } else { 0 })
}

#[inline(always)]
fn pack<S: Simd, M: Method<S>, const GROUPS: usize, const HAS_OFFSET: bool>(
    simd: S,
    input: Operand<'_>,
    rows: Range<usize>,
    tiles: &mut [i32],
) {
    let tile_words = tile_words(M::WORDS, GROUPS, HAS_OFFSET);
    let record_words = rows.len().div_ceil(TILE_ROWS) * tile_words;
    for (index, first) in rows.clone().step_by(TILE_ROWS).enumerate() {
        // A short last tile repeats its last row.
        let mut sources = [&[][..]; TILE_ROWS];
        for (row, source) in (first..).zip(&mut sources) {
            *source = input.quantized_row(row.min(rows.end - 1));
        }
        for record in 0..sources[0].len() {
            let tile = &mut tiles[record * record_words + index * tile_words..][..tile_words];
            let (codes, terms) = tile.split_at_mut(TILE_ROWS * M::WORDS);
            let terms: &mut [f32] = bytemuck::cast_slice_mut(terms);
            for (row, source) in sources.iter().enumerate() {
                let block = &source[record];
                M::pack(simd, block, row, codes);
                terms[row] = block.scale;
                for group in 0..if HAS_OFFSET { GROUPS } else { 0 } {
                    terms[(1 + group) * TILE_ROWS + row] = block.group_scaled_sum(GROUPS, group);
                }
            }
        }
    }
}

#[inline(always)]
fn add<S: Simd, M: Method<S>, const GROUPS: usize, const HAS_OFFSET: bool>(
    simd: S,
    Chunk { records, tiles, ahead, record_bytes }: Chunk<'_, S>,
    sums: &mut [f32],
) {
    let rows = sums.len() / (2 * S::WIDTH);
    let record_words = rows.div_ceil(TILE_ROWS) * tile_words(M::WORDS, GROUPS, HAS_OFFSET);
    let mut prefetched = 0;
    for (index, record) in records.iter().enumerate() {
        while prefetched < (index + 1) * record_bytes {
            simd.prefetch(ahead.wrapping_add(prefetched));
            prefetched += LINE_BYTES;
        }
        let tiles = &tiles[index * record_words..][..record_words];
        M::add::<GROUPS, HAS_OFFSET>(Pass { simd, record, tiles, sums });
    }
}

/// The pass of all rows over one record.
pub struct Pass<'a, S: Simd, const GROUPS: usize, const HAS_OFFSET: bool> {
    pub simd: S,
    pub record: &'a Unpacked<S>,
    tiles: &'a [i32],
    sums: &'a mut [f32],
}

impl<S: Simd, const GROUPS: usize, const HAS_OFFSET: bool> Pass<'_, S, GROUPS, HAS_OFFSET> {
    #[inline(always)]
    pub fn run<P: Prepared<S>>(self, codes: &P) {
        let Self { simd, record, tiles, sums } = self;
        let row_len = 2 * S::WIDTH;
        let tile_words = tile_words(P::WORDS, GROUPS, HAS_OFFSET);
        let mut whole = sums.chunks_exact_mut(TILE_ROWS * row_len);
        for (sums, tile) in (&mut whole).zip(tiles.chunks_exact(tile_words)) {
            Self::add_tile::<P, TILE_ROWS>(simd, record, codes, tile, sums);
        }
        let sums = whole.into_remainder();
        let tile = &tiles[tiles.len() - tile_words..][..tile_words];
        if sums.len() >= 3 * row_len {
            Self::add_tile::<P, 3>(simd, record, codes, tile, sums);
        } else if sums.len() >= 2 * row_len {
            Self::add_tile::<P, 2>(simd, record, codes, tile, sums);
        } else if sums.len() >= row_len {
            Self::add_tile::<P, 1>(simd, record, codes, tile, sums);
        }
    }

    #[inline(always)]
    fn add_tile<P: Prepared<S>, const T: usize>(
        simd: S,
        record: &Unpacked<S>,
        codes: &P,
        tile: &[i32],
        sums: &mut [f32],
    ) {
        let quads = QUADS / GROUPS;
        let terms = &tile[TILE_ROWS * P::WORDS..];
        unrolled!(group in [0, 1] {
            if group < GROUPS {
                let dots = codes.dots::<T>(simd, group * quads..(group + 1) * quads, tile);
                for row in 0..T {
                    let input_scale = simd.as_float(simd.splat_int(terms[row]));
                    unrolled!(half in [0, 1] {
                        let place = &mut sums[(2 * row + half) * S::WIDTH..];
                        let scale = simd.mul(record.scales[group][half], input_scale);
                        let mut sum = simd.mul_add(simd.to_float(dots[row][half]), scale, simd.load(place));
                        if HAS_OFFSET {
                            let scaled_sum = simd.splat_int(terms[(1 + group) * TILE_ROWS + row]);
                            sum = simd.mul_add(record.offsets[group][half], simd.as_float(scaled_sum), sum);
                        }
                        simd.store(sum, place);
                    });
                }
            }
        });
    }
}
