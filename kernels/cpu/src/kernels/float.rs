//! Multiplies a float panel by a few rows. This is the SIMD version of `arithmetic::dot_float`.

use super::{PREFETCH_BYTES, Sums};
use crate::matrix::LINE_BYTES;
use crate::simd::Simd;

/// A float type that widens to f32 as it is loaded.
pub trait Element {
    const BYTES: usize;

    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::F;
}

macro_rules! elements {
    ($($name:ident, $size:literal, |$simd:ident, $bytes:ident| $load:expr;)*) => {$(
        pub struct $name;

        impl Element for $name {
            const BYTES: usize = $size;

            #[inline(always)]
            fn load<S: Simd>($simd: S, $bytes: &[u8]) -> S::F {
                $load
            }
        }
    )*};
}

elements! {
    F32, 4, |simd, bytes| simd.as_float(simd.load_bytes(bytes));
    F16, 2, |simd, bytes| simd.load_f16(bytes);
    Bf16, 2, |simd, bytes| simd.load_bf16(bytes);
}

/// Adds the panel's product with each row to `sums`. The rows have the same length. A column of the
/// panel has `lanes` elements, and the sums of any further lanes are garbage.
#[inline(always)]
pub fn multiply<S: Simd, E: Element, const T: usize>(
    simd: S,
    panel: &[u8],
    lanes: usize,
    mut rows: [&[f32]; T],
    mut sums: Sums<S, T>,
) -> Sums<S, T> {
    let columns = rows[0].len();
    let half_bytes = S::WIDTH * E::BYTES;
    for row in &mut rows {
        *row = &row[..columns];
    }
    for column in 0..columns {
        let bytes = &panel[column * lanes * E::BYTES..][..2 * half_bytes];
        for line in 0..bytes.len().div_ceil(LINE_BYTES) {
            simd.prefetch(bytes.as_ptr().wrapping_add(T * PREFETCH_BYTES + line * LINE_BYTES));
        }
        let weights = [E::load(simd, bytes), E::load(simd, &bytes[half_bytes..])];
        for (sums, row) in sums.iter_mut().zip(&rows) {
            let input = simd.splat(row[column]);
            unrolled!(half in [0, 1] {
                sums[half] = simd.mul_add(weights[half], input, sums[half]);
            });
        }
    }
    sums
}
