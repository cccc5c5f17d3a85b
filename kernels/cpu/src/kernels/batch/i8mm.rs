//! Batches with ARM's `smmla`, which multiplies two rows of input by two rows of weights, over eight
//! columns.

use std::arch::aarch64::int32x4_t;
use std::ops::Range;

use covey_formats::unpack::{GridType, QuantType, Scheme};

use super::method::{Method, Pass, Prepared, Routines, TILE_ROWS};
use super::{Batching, MIN_GRID_ROWS};
use crate::kernels::Q8Block;
use crate::simd::{Neon, Simd};
use crate::weight::layout::QUADS;

type I8mm = Neon<true>;

/// The number of runs of eight columns in a record.
const OCTETS: usize = QUADS / 2;
/// Bit planes cost about as much to unpack into memory as `smmla` saves on this many rows.
const MIN_PLANE_ROWS: usize = 8;

impl Batching for I8mm {
    fn routines(ty: QuantType, rows: usize) -> Option<Routines<Self>> {
        let min_rows = if GridType::of(ty).is_some() { MIN_GRID_ROWS } else { MIN_PLANE_ROWS };
        (rows >= min_rows).then(|| match ty.scheme() {
            Scheme { groups: 1, has_offset: false, .. } => Routines::of::<Pairs, 1, false>(),
            Scheme { groups: 1, has_offset: true, .. } => Routines::of::<Pairs, 1, true>(),
            Scheme { has_offset: false, .. } => Routines::of::<Pairs, 2, false>(),
            Scheme { has_offset: true, .. } => Routines::of::<Pairs, 2, true>(),
        })
    }
}

/// Each octet's codes, in a vector for each pair of the panel's rows. A tile likewise has a vector
/// for each pair of its rows and each octet.
struct Pairs([[int32x4_t; 4]; OCTETS]);

/// Returns the index of a vector's first word in a tile.
#[inline(always)]
fn vector_at(pair: usize, octet: usize) -> usize {
    4 * (pair * OCTETS + octet)
}

impl Method<I8mm> for Pairs {
    const WORDS: usize = QUADS;

    #[inline(always)]
    fn pack(_simd: I8mm, block: &Q8Block, row: usize, tile: &mut [i32]) {
        for (octet, quads) in block.quads.chunks_exact(2).enumerate() {
            tile[vector_at(row / 2, octet) + row % 2 * 2..][..2].copy_from_slice(quads);
        }
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, I8mm, GROUPS, HAS_OFFSET>) {
        let simd = pass.simd;
        let mut octets = [[simd.splat_int(0); 4]; OCTETS];
        for (pairs, [first, second]) in octets.iter_mut().zip(pass.record.codes.as_chunks().0) {
            [pairs[0], pairs[1]] = simd.interleave_lanes(first[0], second[0]);
            [pairs[2], pairs[3]] = simd.interleave_lanes(first[1], second[1]);
        }
        pass.run(&Self(octets));
    }
}

impl Prepared<I8mm> for Pairs {
    const WORDS: usize = QUADS;

    /// If `T` is odd, the last pair's second row is dropped.
    #[inline(always)]
    fn dots<const T: usize>(
        &self,
        simd: I8mm,
        quads: Range<usize>,
        tile: &[i32],
    ) -> [[int32x4_t; 2]; T] {
        let mut blocks = [[simd.splat_int(0); 4]; TILE_ROWS / 2];
        unrolled!(octet in [0, 1, 2, 3] {
            if quads.contains(&(2 * octet)) {
                for pair in 0..T.div_ceil(2) {
                    let inputs = simd.load_bytes(bytemuck::cast_slice(&tile[vector_at(pair, octet)..]));
                    for (block, &codes) in blocks[pair].iter_mut().zip(&self.0[octet]) {
                        *block = simd.multiply_pairs(*block, inputs, codes);
                    }
                }
            }
        });
        let mut totals = [[simd.splat_int(0); 2]; T];
        for row in 0..T {
            let blocks = blocks[row / 2];
            unrolled!(half in [0, 1] {
                totals[row][half] = simd.interleave_halves(blocks[2 * half], blocks[2 * half + 1])[row % 2];
            });
        }
        totals
    }
}
