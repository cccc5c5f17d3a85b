//! Batches on the instruction sets that sum four products of bytes into 32 bits.

use std::ops::Range;

use covey_formats::unpack::{GridType, QuantType};

use super::method::{Method, Pass, Prepared, Routines};
use super::{Batching, MIN_GRID_ROWS};
use crate::kernels::Q8Block;
use crate::simd::{self, Simd};
use crate::weight::layout::QUADS;

/// Multiplies codes that have a zero point of 128. A row of a tile has its quads, and then the
/// zero point's share of the dot product over all of them, the first half and the second half.
struct Quads<S: Simd>([[S::I; 2]; QUADS]);

const WORDS: usize = QUADS + 3;

impl<S: Simd> Method<S> for Quads<S> {
    const WORDS: usize = WORDS;

    #[inline(always)]
    fn pack(_simd: S, block: &Q8Block, row: usize, tile: &mut [i32]) {
        let (quads, shares) = tile[row * WORDS..][..WORDS].split_at_mut(QUADS);
        quads.copy_from_slice(&block.quads);
        shares[0] = 128 * block.minus_sum;
        shares[1] = 128 * block.group_minus_sum(2, 0);
        shares[2] = 128 * block.group_minus_sum(2, 1);
    }

    #[inline(always)]
    fn add<const GROUPS: usize, const HAS_OFFSET: bool>(pass: Pass<'_, S, GROUPS, HAS_OFFSET>) {
        let simd = pass.simd;
        let mut codes = pass.record.codes;
        for code in codes.as_flattened_mut() {
            *code = simd.add_bytes(*code, simd.splat_int(i32::from_ne_bytes([128; 4])));
        }
        pass.run(&Self(codes));
    }
}

impl<S: Simd> Prepared<S> for Quads<S> {
    const WORDS: usize = WORDS;

    #[inline(always)]
    fn dots<const T: usize>(&self, simd: S, quads: Range<usize>, tile: &[i32]) -> [[S::I; 2]; T] {
        let share = if quads.len() == QUADS { 0 } else { 1 + quads.start / quads.len() };
        let mut totals = [[simd.splat_int(0); 2]; T];
        if !S::CENTRES_BYTES {
            for row in 0..T {
                totals[row] = [simd.splat_int(tile[row * WORDS + QUADS + share]); 2];
            }
        }
        unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            if quads.contains(&quad) {
                for row in 0..T {
                    let input = simd.splat_int(tile[row * WORDS + quad]);
                    unrolled!(half in [0, 1] {
                        totals[row][half] = simd.dot(8, totals[row][half], self.0[quad][half], input);
                    });
                }
            }
        });
        totals
    }
}

/// Bit planes unpack in registers for little more than these instruction sets take to load them, so
/// only the types with a grid go in batches.
fn grids_only<S: Simd>(ty: QuantType, rows: usize) -> Option<Routines<S>> {
    (rows >= MIN_GRID_ROWS && GridType::of(ty).is_some()).then(|| match ty.scheme().groups {
        1 => Routines::of::<Quads<S>, 1, false>(),
        _ => Routines::of::<Quads<S>, 2, false>(),
    })
}

macro_rules! batch_grids_only {
    ($($simd:ty),*) => {$(
        impl Batching for $simd {
            fn routines(ty: QuantType, rows: usize) -> Option<Routines<Self>> {
                grids_only(ty, rows)
            }
        }
    )*};
}

batch_grids_only!(simd::Portable);
#[cfg(target_arch = "x86_64")]
batch_grids_only!(simd::Avx2<true>, simd::Avx512);
#[cfg(target_arch = "aarch64")]
batch_grids_only!(simd::Neon<false>);
