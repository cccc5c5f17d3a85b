//! The forms in which activations pass between devices without changing a bit of any result.

use crate::arithmetic::{BLOCK, InputBlock};

/// An int8 block is its largest magnitude as an f32, and then its codes.
const BLOCK_BYTES: usize = size_of::<f32>() + BLOCK;

/// How a run of activations is written as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Each value is a little-endian f32.
    F32,
    /// Each 32 values are an [`InputBlock`]. They come back as other values that quantize to the
    /// same block, so this suits only the input of quantized weights.
    Int8,
}

impl Transfer {
    /// The size of this many values, which must be whole blocks for [`Int8`](Self::Int8).
    pub fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => values * size_of::<f32>(),
            Self::Int8 => values / BLOCK * BLOCK_BYTES,
        }
    }

    /// Writes `values` over `bytes`, whose length is as [`bytes`](Self::bytes) gives.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => {
                for (bytes, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                    *bytes = value.to_le_bytes();
                }
            }
            Self::Int8 => {
                for (bytes, values) in bytes.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0)
                {
                    encode_block(values, bytes);
                }
            }
        }
    }

    /// Reads what [`encode`](Self::encode) wrote. Any bytes give some values.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => {
                for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_le_bytes(*bytes);
                }
            }
            Self::Int8 => {
                for (values, bytes) in values.as_chunks_mut().0.iter_mut().zip(bytes.as_chunks().0)
                {
                    decode_block(bytes, values);
                }
            }
        }
    }
}

fn encode_block(values: &[f32; BLOCK], bytes: &mut [u8; BLOCK_BYTES]) {
    /// Adding this rounds a float to the nearest integer, which is then in the sum's low bits.
    /// Unlike a call to round, the addition is vectorised on every instruction set.
    const ROUNDER: f32 = 12_582_912.0;
    let largest = InputBlock::largest(values);
    let (header, codes) = bytes.split_at_mut(size_of::<f32>());
    header.copy_from_slice(&largest.to_le_bytes());
    let (_, Some(inverse)) = InputBlock::scale_and_inverse(largest) else { return codes.fill(0) };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits() as u8;
    }
}

/// A code of 127 gives back exactly the largest magnitude, and with it the block's scale. Every
/// other value lands within a rounding error of a whole step, and so keeps its code.
fn decode_block(bytes: &[u8; BLOCK_BYTES], values: &mut [f32; BLOCK]) {
    let [a, b, c, d, codes @ ..] = bytes;
    let largest = f32::from_le_bytes([*a, *b, *c, *d]);
    if InputBlock::scale_and_inverse(largest).1.is_none() {
        values.fill(0.0);
        values[0] = largest;
        return;
    }
    for (value, code) in values.iter_mut().zip(codes) {
        *value = f32::from(code.cast_signed()) / 127.0 * largest;
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_block_that_has_travelled_as_int8_quantizes_to_the_same_bits() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        let edges = [0.0, 1e-45, 9e-31, 1e-30, f32::MAX, f32::INFINITY, f32::NAN];
        for round in 0..20_000 {
            let any = f32::from_bits(rng.random());
            let largest = edges.get(round).copied().unwrap_or(any);
            let mut values = [0.0; BLOCK].map(|_: f32| (rng.random::<f32>() - 0.5) * largest);
            values[round % BLOCK] = largest;
            let mut bytes = vec![0; Transfer::Int8.bytes(BLOCK)];
            let mut back = [1.0; BLOCK];
            Transfer::Int8.encode(&values, &mut bytes);
            Transfer::Int8.decode(&bytes, &mut back);
            let [sent, received] = [values, back].map(|values| InputBlock::quantize(&values));
            assert_eq!(sent.codes, received.codes, "{values:?}");
            assert_eq!(sent.scale.to_bits(), received.scale.to_bits(), "{values:?}");
        }
    }
}
