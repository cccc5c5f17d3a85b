//! AVX2, with or without the 256-bit integer dot product.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{MAX_WIDTH, Simd, intrinsics, read};

/// The AVX2 instruction set. Without `VNNI`, a dot product's partial sums are two i16 values in
/// each lane.
#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Self(()))
    }
}

/// Makes a result happen at this point in the program. LLVM otherwise regroups a tile's additions until
/// its products overflow the 16 registers.
#[target_feature(enable = "avx2")]
#[inline]
fn in_order(mut result: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment, and holds no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) result, options(nomem, nostack, preserves_flags)) }
    result
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn largest_magnitude(values: &[f32; 32]) -> f32 {
    let mut largest = _mm256_setzero_si256();
    for bits in cast::<_, [__m256i; 4]>(*values) {
        largest = _mm256_max_epu32(largest, _mm256_and_si256(bits, _mm256_set1_epi32(i32::MAX)));
    }
    let four =
        _mm_max_epu32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256::<1>(largest));
    let two = _mm_max_epu32(four, _mm_unpackhi_epi64(four, four));
    _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epu32(two, _mm_srli_epi64::<32>(two))))
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn sum_halves(bytes: &[i8; 32]) -> [i32; 2] {
    let unsigned = _mm256_xor_si256(cast(*bytes), _mm256_set1_epi8(i8::MIN));
    let quarters = _mm256_sad_epu8(unsigned, _mm256_setzero_si256());
    let halves = _mm256_add_epi32(quarters, _mm256_unpackhi_epi64(quarters, quarters));
    [_mm256_extract_epi32::<0>(halves) - 16 * 128, _mm256_extract_epi32::<4>(halves) - 16 * 128]
}

/// The operations from which batches build their dot products. A word has 16 bits, and additions
/// wrap.
impl Avx2<false> {
    intrinsics! {
        /// Multiplies unsigned by signed bytes, and adds each pair into a word, with saturation.
        pub fn multiply_bytes(self, unsigned: __m256i, signed: __m256i) -> __m256i {
            _mm256_maddubs_epi16(unsigned, signed)
        }
        /// Multiplies signed words, and adds each pair into a lane.
        pub fn multiply_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
        /// Widens the even and the odd signed bytes into words.
        pub fn split_bytes(self, a: __m256i) -> [__m256i; 2] {
            [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(a)), _mm256_srai_epi16::<8>(a)]
        }
        pub fn abs_bytes(self, a: __m256i) -> __m256i { _mm256_abs_epi8(a) }
        pub fn add_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        pub fn subtract_words(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi16(a, b) }
        pub fn subtract_ints(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        pub fn add_ints(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        /// Keeps the compiler from moving the operation that gives `result`.
        pub fn in_order(self, result: __m256i) -> __m256i { in_order(result) }
        pub fn has_negative_word(self, a: __m256i) -> bool {
            _mm256_testz_si256(a, _mm256_set1_epi16(i16::MIN)) == 0
        }
    }
}

#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut a: __m256) -> __m256 {
    // SAFETY: the assembly is only a comment, and holds no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) a, options(nostack, preserves_flags)) }
    a
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const WIDTH: usize = 8;
    const TILE_ROWS: usize = 4;
    const REGISTERS: usize = 16;
    const CENTRES_BYTES: bool = !VNNI;
    const READS_IN_STREAMS: bool = !VNNI;

    type F = __m256;
    type I = __m256i;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn plain<R>(work: impl FnOnce() -> R) -> R {
            super::align_stack();
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn vnni<R>(work: impl FnOnce() -> R) -> R {
            super::align_stack();
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { vnni(work) } else { plain(work) } }
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> __m256i {
        read(bytes)
    }

    #[inline(always)]
    fn store(self, vector: __m256, values: &mut [f32]) {
        values[..8].copy_from_slice(&cast::<_, [f32; 8]>(vector));
    }

    /// One dot product adds at most `2 * 127 << bits` to an i16.
    #[inline(always)]
    fn dot_run(bits: usize) -> usize {
        if VNNI { 8 } else { (128 >> bits).max(1) }
    }

    intrinsics! {
        fn prefetch(self, address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn load_i8(self, bytes: &[u8]) -> __m256i {
            _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(bytes)))
        }
        fn load_u16(self, bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(read(bytes)) }
        fn load_f16(self, bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(read(bytes)) }

        fn splat_int(self, value: i32) -> __m256i { _mm256_set1_epi32(value) }
        fn add_bytes(self, a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi8(a, b) }
        fn and(self, a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(self, a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn shift(self, a: __m256i, bits: i32) -> __m256i {
            let by = _mm256_set1_epi32(bits.abs());
            if bits < 0 { _mm256_srlv_epi32(a, by) } else { _mm256_sllv_epi32(a, by) }
        }
        fn look_up(self, table: &[u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), indices)
        }
        fn zip_bytes(self, low: __m256i, high: __m256i) -> [__m256i; 2] {
            [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
        }
        fn mul_int(self, a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn to_float(self, a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn as_float(self, a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn as_int(self, a: __m256) -> __m256i { _mm256_castps_si256(a) }

        fn add(self, a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(self, a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn pin(self, a: __m256) -> __m256 { pin(a) }
        fn reduce(self, a: __m256, combine: impl Fn(__m256, __m256) -> __m256) -> f32 {
            let a = combine(a, _mm256_permute2f128_ps::<1>(a, a));
            let a = combine(a, _mm256_permute_ps::<0b1110>(a));
            _mm256_cvtss_f32(combine(a, _mm256_permute_ps::<1>(a)))
        }
        fn transpose(self, rows: &mut [__m256; MAX_WIDTH]) {
            // Two rounds transpose each quarter, and then two of the quarters change places.
            for _ in 0..2 {
                let old = *rows;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    rows[to] = _mm256_unpacklo_ps(old[from], old[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_ps(old[from], old[from + 2]);
                }
            }
            let old = *rows;
            for row in 0..4 {
                rows[row] = _mm256_permute2f128_ps::<0x20>(old[row], old[row + 4]);
                rows[row + 4] = _mm256_permute2f128_ps::<0x31>(old[row], old[row + 4]);
            }
        }

        fn largest_magnitude(self, values: &[f32; 32]) -> f32 { largest_magnitude(values) }
        fn sum_halves(self, bytes: &[i8; 32]) -> [i32; 2] { sum_halves(bytes) }

        fn dot(self, bits: usize, partial: __m256i, codes: __m256i, inputs: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(partial, codes, inputs)
            } else if bits == 8 {
                // Whole bytes would saturate, so the code's sign moves to the input.
                let centred = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                let signed = _mm256_sign_epi8(inputs, centred);
                in_order(_mm256_add_epi16(partial, _mm256_maddubs_epi16(_mm256_abs_epi8(centred), signed)))
            } else {
                in_order(_mm256_add_epi16(partial, _mm256_maddubs_epi16(codes, inputs)))
            }
        }
        fn open_dot(self, total: __m256i) -> __m256i {
            if VNNI { total } else { _mm256_setzero_si256() }
        }
        fn close_dot(self, total: __m256i, partial: __m256i) -> __m256i {
            let widened = _mm256_madd_epi16(partial, _mm256_set1_epi16(1));
            if VNNI { partial } else { in_order(_mm256_add_epi32(total, widened)) }
        }
    }
}
