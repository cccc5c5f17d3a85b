//! An instruction set is a zero-sized value that only a check of the CPU can make, so the kernels
//! that take one are safe code.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The number of lanes in the widest vector.
pub const MAX_WIDTH: usize = 16;

/// An instruction set's operations on vectors of 32-bit lanes. Loads and stores use the start of
/// their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    /// The number of lanes in a vector.
    const WIDTH: usize;
    /// The largest number of input rows whose sums fit in the registers at once: 1, 4 or 8.
    const TILE_ROWS: usize;
    /// The number of vectors that a kernel can keep in registers.
    const REGISTERS: usize;
    /// Whether [`dot`](Self::dot) itself subtracts 128 from eight-bit codes.
    const CENTRES_BYTES: bool;
    /// Whether one token reads weights in several streams at once. One Zen 3 core reads a fifth more
    /// that way. The newer instruction sets' CPUs were tuned with one stream.
    const READS_IN_STREAMS: bool = false;

    /// A vector of f32.
    type F: Copy;
    /// A vector of i32, or of four bytes in each lane.
    type I: bytemuck::Pod;

    /// Runs `work` with this instruction set enabled. Only code that is inlined into the call is
    /// compiled for it, so the closure and everything that it calls must be `#[inline(always)]`.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    /// Brings the line at `address`, which need not be valid, into the L2 cache.
    fn prefetch(self, address: *const u8);

    fn load_bytes(self, bytes: &[u8]) -> Self::I;
    fn load_i8(self, bytes: &[u8]) -> Self::I;
    fn load_u16(self, bytes: &[u8]) -> Self::I;
    fn load_f16(self, bytes: &[u8]) -> Self::F;
    fn store(self, vector: Self::F, values: &mut [f32]);

    fn splat_int(self, value: i32) -> Self::I;
    /// Adds each byte, with wrapping.
    fn add_bytes(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    /// Shifts left by `bits`, or logically right if `bits` is negative.
    fn shift(self, a: Self::I, bits: i32) -> Self::I;
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::I) -> Self::I;
    /// Does what [`look_up`](Self::look_up) does with the low nibble of each byte, which is below
    /// 128.
    #[inline(always)]
    fn look_up_low(self, table: &[u8; 16], bytes: Self::I) -> Self::I {
        self.look_up(table, bytes)
    }
    /// Joins bytes into 16-bit values. Of every 16 bytes, the first eight go to the same place in
    /// the first vector, and the others to the second.
    fn zip_bytes(self, low: Self::I, high: Self::I) -> [Self::I; 2];
    /// Multiplies each lane, and keeps the low 32 bits.
    fn mul_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn as_float(self, a: Self::I) -> Self::F;
    fn as_int(self, a: Self::F) -> Self::I;

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// Computes `a * b + c`, rounded once.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// Returns the larger value in each lane. The result is NaN where `b` is.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// Combines the upper half of the lanes with the lower half until one lane is left. `combine`
    /// works lane by lane, and must be `#[inline(always)]`.
    fn reduce(self, a: Self::F, combine: impl Fn(Self::F, Self::F) -> Self::F) -> f32;
    /// Transposes the square matrix whose rows are the first [`WIDTH`](Self::WIDTH) vectors.
    fn transpose(self, rows: &mut [Self::F; MAX_WIDTH]);

    /// Adds, in each lane, the four products of unsigned `codes` of `bits` bits and signed `inputs`.
    /// Up to [`dot_run`](Self::dot_run) calls come between an `open_dot` and a `close_dot`.
    fn dot(self, bits: usize, partial: Self::I, codes: Self::I, inputs: Self::I) -> Self::I;

    /// Returns the largest magnitude. The values are compared as bits, so a NaN wins.
    fn largest_magnitude(self, values: &[f32; 32]) -> f32;
    /// Sums the first 16 bytes, and the last 16.
    fn sum_halves(self, bytes: &[i8; 32]) -> [i32; 2];

    /// The number of dot products that a partial sum can take without overflow.
    #[inline(always)]
    fn dot_run(_bits: usize) -> usize {
        8
    }

    /// Returns the partial sum from which a run of dot products starts.
    #[inline(always)]
    fn open_dot(self, total: Self::I) -> Self::I {
        total
    }

    /// Returns the new total, given the total that opened the run and the run's partial sum.
    #[inline(always)]
    fn close_dot(self, _total: Self::I, partial: Self::I) -> Self::I {
        partial
    }

    /// Returns its argument. Where registers are few, it also makes the compiler compute the
    /// argument at this point and load everything afresh after it, so that a full register tile
    /// does not spill.
    #[inline(always)]
    fn pin(self, a: Self::F) -> Self::F {
        a
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F {
        self.as_float(self.splat_int(value.to_bits().cast_signed()))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        self.as_float(self.load_bytes(bytemuck::cast_slice(&values[..Self::WIDTH])))
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::F {
        self.as_float(self.shift(self.load_u16(bytes), 16))
    }
}

/// Reads the first `size_of::<T>()` bytes as a `T`.
#[inline(always)]
fn read<T: bytemuck::Pod>(bytes: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
}

/// Defines methods whose bodies call the instruction set's intrinsics.
macro_rules! intrinsics {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident($this:ident $(, $argument:ident: $ty:ty)*) $(-> $result:ty)? $body:block
    )*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($this $(, $argument: $ty)*) $(-> $result)? {
            // SAFETY: `self` exists only where the CPU has the instructions, and none of those used
            // reads or writes through a pointer.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Makes the calling function align its stack frame to a cache line. The compiler otherwise spills
/// vectors at any multiple of 16 bytes, and a kernel's speed then depends on its callers' frames.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct CacheLine(#[expect(dead_code, reason = "only its address matters")] u8);
    std::hint::black_box(&mut CacheLine(0));
}
