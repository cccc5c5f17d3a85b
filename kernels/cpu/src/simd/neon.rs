//! NEON with the dot product. Three of the instructions have no stable intrinsic.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Simd, intrinsics, read};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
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

impl Simd for Neon {
    const WIDTH: usize = 4;
    const TILE_ROWS: usize = 4;
    const CENTRES_BYTES: bool = true;

    type F = float32x4_t;
    type I = int32x4_t;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found the feature.
        unsafe { enabled(work) }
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
        fn to_float(self, a: int32x4_t) -> float32x4_t { vcvtq_f32_s32(a) }
        fn as_float(self, a: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(a) }
        fn as_int(self, a: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(a) }

        fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }
        fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }

        fn dot(self, bits: usize, partial: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
            let signed = if bits == 8 { veorq_s32(codes, cast([i8::MIN; 16])) } else { codes };
            signed_dot(partial, signed, inputs)
        }
    }
}
