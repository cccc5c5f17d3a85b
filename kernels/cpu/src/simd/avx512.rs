//! AVX-512 with VNNI.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{MAX_WIDTH, Simd, avx2, intrinsics, read};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const WIDTH: usize = 16;
    const TILE_ROWS: usize = 8;
    const REGISTERS: usize = 32;
    const CENTRES_BYTES: bool = false;

    type F = __m512;
    type I = __m512i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            super::align_stack();
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> __m512i {
        read(bytes)
    }

    #[inline(always)]
    fn store(self, vector: __m512, values: &mut [f32]) {
        values[..16].copy_from_slice(&cast::<_, [f32; 16]>(vector));
    }

    intrinsics! {
        fn prefetch(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn load_i8(self, bytes: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(read(bytes)) }
        fn load_u16(self, bytes: &[u8]) -> __m512i { _mm512_cvtepu16_epi32(read(bytes)) }
        fn load_f16(self, bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(read(bytes)) }

        fn splat_int(self, value: i32) -> __m512i { _mm512_set1_epi32(value) }
        fn add_bytes(self, a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi8(a, b) }
        fn and(self, a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(self, a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn shift(self, a: __m512i, bits: i32) -> __m512i {
            let by = _mm512_set1_epi32(bits.abs());
            if bits < 0 { _mm512_srlv_epi32(a, by) } else { _mm512_sllv_epi32(a, by) }
        }
        fn look_up(self, table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), indices)
        }
        fn zip_bytes(self, low: __m512i, high: __m512i) -> [__m512i; 2] {
            [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
        }
        fn mul_int(self, a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn to_float(self, a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn as_float(self, a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
        fn as_int(self, a: __m512) -> __m512i { _mm512_castps_si512(a) }

        fn add(self, a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(self, a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(self, a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn reduce(self, a: __m512, combine: impl Fn(__m512, __m512) -> __m512) -> f32 {
            let a = combine(a, _mm512_shuffle_f32x4::<0b1110>(a, a));
            let a = combine(a, _mm512_shuffle_f32x4::<1>(a, a));
            let a = combine(a, _mm512_permute_ps::<0b1110>(a));
            _mm512_cvtss_f32(combine(a, _mm512_permute_ps::<1>(a)))
        }
        fn transpose(self, rows: &mut [__m512; MAX_WIDTH]) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let old = *rows;
                for row in 0..8 {
                    rows[2 * row] = _mm512_permutex2var_ps(old[row], low, old[row + 8]);
                    rows[2 * row + 1] = _mm512_permutex2var_ps(old[row], high, old[row + 8]);
                }
            }
        }

        fn largest_magnitude(self, values: &[f32; 32]) -> f32 { avx2::largest_magnitude(values) }
        fn sum_halves(self, bytes: &[i8; 32]) -> [i32; 2] { avx2::sum_halves(bytes) }

        fn dot(self, _bits: usize, partial: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(partial, codes, inputs)
        }
    }
}
