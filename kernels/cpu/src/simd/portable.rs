//! Vectors as arrays, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use covey_backend::arithmetic::InputBlock;
use half::f16;

use super::{MAX_WIDTH, Simd, read};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; 4];
type Ints = [i32; 4];

impl Simd for Portable {
    const WIDTH: usize = 4;
    const TILE_ROWS: usize = 1;
    const REGISTERS: usize = 4;
    const CENTRES_BYTES: bool = false;

    type F = Floats;
    type I = Ints;

    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn prefetch(self, _address: *const u8) {}

    fn load_bytes(self, bytes: &[u8]) -> Ints {
        read(bytes)
    }

    fn load_i8(self, bytes: &[u8]) -> Ints {
        read::<[i8; 4]>(bytes).map(i32::from)
    }

    fn load_u16(self, bytes: &[u8]) -> Ints {
        read::<[u16; 4]>(bytes).map(i32::from)
    }

    fn load_f16(self, bytes: &[u8]) -> Floats {
        read::<[f16; 4]>(bytes).map(f16::to_f32_const)
    }

    fn store(self, vector: Floats, values: &mut [f32]) {
        values[..4].copy_from_slice(&vector);
    }

    fn splat_int(self, value: i32) -> Ints {
        [value; 4]
    }

    fn add_bytes(self, a: Ints, b: Ints) -> Ints {
        let [a, b]: [[u8; 16]; 2] = cast([a, b]);
        cast::<[u8; 16], _>(from_fn(|i| a[i].wrapping_add(b[i])))
    }

    fn and(self, a: Ints, b: Ints) -> Ints {
        from_fn(|i| a[i] & b[i])
    }

    fn or(self, a: Ints, b: Ints) -> Ints {
        from_fn(|i| a[i] | b[i])
    }

    fn shift(self, a: Ints, bits: i32) -> Ints {
        a.map(|a| if bits < 0 { (a.cast_unsigned() >> -bits).cast_signed() } else { a << bits })
    }

    fn look_up(self, table: &[u8; 16], indices: Ints) -> Ints {
        cast(cast::<_, [u8; 16]>(indices).map(|index| table[usize::from(index & 15)]))
    }

    fn zip_bytes(self, low: Ints, high: Ints) -> [Ints; 2] {
        let [low, high]: [[u8; 16]; 2] = cast([low, high]);
        cast::<[u16; 16], _>(from_fn(|i| u16::from_le_bytes([low[i], high[i]])))
    }

    fn mul_int(self, a: Ints, b: Ints) -> Ints {
        from_fn(|i| a[i].wrapping_mul(b[i]))
    }

    fn to_float(self, a: Ints) -> Floats {
        a.map(|a| a as f32)
    }

    fn as_float(self, a: Ints) -> Floats {
        cast(a)
    }

    fn as_int(self, a: Floats) -> Ints {
        cast(a)
    }

    fn add(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] + b[i])
    }

    fn mul(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| a[i] * b[i])
    }

    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn max(self, a: Floats, b: Floats) -> Floats {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    fn largest_magnitude(self, values: &[f32; 32]) -> f32 {
        InputBlock::largest(values)
    }

    fn sum_halves(self, bytes: &[i8; 32]) -> [i32; 2] {
        from_fn(|half| bytes[16 * half..][..16].iter().map(|&byte| i32::from(byte)).sum())
    }

    fn reduce(self, a: Floats, combine: impl Fn(Floats, Floats) -> Floats) -> f32 {
        let a = combine(a, [a[2], a[3], a[0], a[1]]);
        combine(a, [a[1]; 4])[0]
    }

    fn transpose(self, rows: &mut [Floats; MAX_WIDTH]) {
        let old = *rows;
        for (lane, row) in rows[..4].iter_mut().enumerate() {
            *row = from_fn(|i| old[i][lane]);
        }
    }

    fn dot(self, _bits: usize, mut partial: Ints, codes: Ints, inputs: Ints) -> Ints {
        let codes: [u8; 16] = cast(codes);
        let inputs: [i8; 16] = cast(inputs);
        for byte in 0..16 {
            partial[byte / 4] += i32::from(codes[byte]) * i32::from(inputs[byte]);
        }
        partial
    }
}
