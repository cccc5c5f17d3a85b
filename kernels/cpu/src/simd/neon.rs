//! NEON with the dot product, and with or without the matrix product of bytes. Four of the
//! instructions have no stable intrinsic.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{MAX_WIDTH, Simd, intrinsics, read};

#[derive(Clone, Copy, Debug)]
pub struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        let found = is_aarch64_feature_detected!("dotprod")
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the function's feature has the instruction, which touches only its operands.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[target_feature(enable = "i8mm")]
#[inline]
fn signed_matrix_product(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the function's feature has the instruction, which touches only its operands.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// The operations from which batches build their dot products.
impl Neon<true> {
    intrinsics! {
        /// Takes each operand as two runs of eight signed bytes, and adds the dot product of run `i`
        /// of `a` and run `j` of `b` to lane `2 * i + j`.
        pub fn multiply_pairs(self, sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            signed_matrix_product(sums, a, b)
        }
        /// Returns `[a0, b0, a1, b1]` and `[a2, b2, a3, b3]`.
        pub fn interleave_lanes(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
            [vzip1q_s32(a, b), vzip2q_s32(a, b)]
        }
        /// Returns `[a0, a1, b0, b1]` and `[a2, a3, b2, b3]`.
        pub fn interleave_halves(self, a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
            cast([vzip1q_s64(cast(a), cast(b)), vzip2q_s64(cast(a), cast(b))])
        }
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const WIDTH: usize = 4;
    const TILE_ROWS: usize = 4;
    const REGISTERS: usize = 32;
    const CENTRES_BYTES: bool = true;

    type F = float32x4_t;
    type I = int32x4_t;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn plain<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn i8mm<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { if I8MM { i8mm(work) } else { plain(work) } }
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8]) -> int32x4_t {
        read(bytes)
    }

    #[inline(always)]
    fn store(self, vector: float32x4_t, values: &mut [f32]) {
        values[..4].copy_from_slice(&cast::<_, [f32; 4]>(vector));
    }

    intrinsics! {
        fn prefetch(self, address: *const u8) {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
        fn load_i8(self, bytes: &[u8]) -> int32x4_t {
            vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read::<u32>(bytes).into()))))
        }
        fn load_u16(self, bytes: &[u8]) -> int32x4_t { cast(vmovl_u16(read(bytes))) }
        fn load_f16(self, bytes: &[u8]) -> float32x4_t {
            let widened;
            asm!(
                "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) widened, in(vreg) read::<uint16x4_t>(bytes),
                options(pure, nomem, nostack),
            );
            widened
        }

        fn splat_int(self, value: i32) -> int32x4_t { vdupq_n_s32(value) }
        fn add_bytes(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { cast(vaddq_u8(cast(a), cast(b))) }
        fn and(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn or(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vorrq_s32(a, b) }
        fn shift(self, a: int32x4_t, bits: i32) -> int32x4_t {
            cast(vshlq_u32(cast(a), vdupq_n_s32(bits)))
        }
        fn look_up(self, table: &[u8; 16], indices: int32x4_t) -> int32x4_t {
            cast(vqtbl1q_u8(cast(*table), cast(indices)))
        }
        fn look_up_low(self, table: &[u8; 16], bytes: int32x4_t) -> int32x4_t {
            cast(vqtbl1q_u8(cast(*table), vandq_u8(cast(bytes), vdupq_n_u8(15))))
        }
        fn zip_bytes(self, low: int32x4_t, high: int32x4_t) -> [int32x4_t; 2] {
            cast([vzip1q_u8(cast(low), cast(high)), vzip2q_u8(cast(low), cast(high))])
        }
        fn mul_int(self, a: int32x4_t, b: int32x4_t) -> int32x4_t { vmulq_s32(a, b) }
        fn to_float(self, a: int32x4_t) -> float32x4_t { vcvtq_f32_s32(a) }
        fn as_float(self, a: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(a) }
        fn as_int(self, a: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(a) }

        fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }
        fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn reduce(self, a: float32x4_t, combine: impl Fn(Self::F, Self::F) -> Self::F) -> f32 {
            let a = combine(a, vextq_f32::<2>(a, a));
            vgetq_lane_f32::<0>(combine(a, vextq_f32::<1>(a, a)))
        }
        fn transpose(self, rows: &mut [float32x4_t; MAX_WIDTH]) {
            for _ in 0..2 {
                let old = *rows;
                for row in 0..2 {
                    rows[2 * row] = vzip1q_f32(old[row], old[row + 2]);
                    rows[2 * row + 1] = vzip2q_f32(old[row], old[row + 2]);
                }
            }
        }

        fn largest_magnitude(self, values: &[f32; 32]) -> f32 {
            let mut largest = vdupq_n_u32(0);
            for bits in cast::<_, [uint32x4_t; 8]>(*values) {
                largest = vmaxq_u32(largest, vandq_u32(bits, vdupq_n_u32(u32::MAX >> 1)));
            }
            f32::from_bits(vmaxvq_u32(largest))
        }
        fn sum_halves(self, bytes: &[i8; 32]) -> [i32; 2] {
            let [first, second]: [int8x16_t; 2] = cast(*bytes);
            [vaddlvq_s8(first).into(), vaddlvq_s8(second).into()]
        }

        fn dot(self, bits: usize, partial: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
            let signed = if bits == 8 { veorq_s32(codes, cast([i8::MIN; 16])) } else { codes };
            signed_dot(partial, signed, inputs)
        }
    }
}
