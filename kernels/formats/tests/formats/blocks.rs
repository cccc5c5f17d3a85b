//! Quantizers and dequantizers.

use covey_formats::{BlockError, BlockType, BlockType::*, dequantize, quantize};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// Each type that can be read, and a checksum of `dequantized(random_blocks(..))`. `gguf_package` shows
/// that the package gives the same values.
pub const READABLE: [(BlockType, u64); 23] = [
    (F32, 0x5893eb879bc33df4),
    (F16, 0x9f55a324eb3f9ac5),
    (BF16, 0x633f6b40f60cbefc),
    (Q8_0, 0x0607e3fae3f104fc),
    (Q4_0, 0xe48fbc8625dd48ff),
    (Q4_1, 0x742dc3426c55c58a),
    (Q5_0, 0xc2741b7b07f1706b),
    (Q5_1, 0xb66f33c9790bf389),
    (Q4K, 0xa010eb4e30d79977),
    (Q5K, 0x088f07333c4d3af7),
    (Q6K, 0x83cbca6bcc08058b),
    (Iq4Xs, 0xc2539941410291e7),
    (Iq4Nl, 0x8d7976f82578c9b5),
    (Mxfp4, 0xf482a2d88cff6e84),
    (Q3K, 0x7531ee333f0e7c50),
    (Q2K, 0x27030633b9a9d8a1),
    (Iq3S, 0x65627111e473a886),
    (Iq3Xxs, 0x06980c1148f709e3),
    (Iq2S, 0x6d822ac772e246a9),
    (Iq2Xs, 0x74d3011ff26e7c9e),
    (Iq2Xxs, 0x3d98a326ef599c59),
    (Iq1S, 0xc69e0eb1e1a354a0),
    (Iq1M, 0x5932292fcd061f0d),
];

/// Each type that can be written, and a checksum of `quantized(awkward_values())`, which `gguf_package`
/// checks too.
pub const WRITABLE: [(BlockType, u64); 4] = [
    (F16, 0xf3b6946fdf3371a5),
    (BF16, 0x17fe31d9dbb84bb7),
    (Q8_0, 0x524a2a075393c5a7),
    (Q4_0, 0xa446d33284644ad4),
];

pub const VALUES: usize = 64 * 256;

/// Returns random blocks. A block that has a value which is not finite is drawn again.
pub fn random_blocks(ty: BlockType) -> Vec<u8> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(ty.id().into());
    std::iter::repeat_with(|| (0..ty.block_bytes()).map(|_| rng.random()).collect::<Vec<u8>>())
        .filter(|block| dequantized(ty, block).iter().all(|value| value.is_finite()))
        .take(VALUES / ty.block_len())
        .flatten()
        .collect()
}

/// Returns ordinary weights, mixed with blocks of zeros, of ties in rounding, and of equal and
/// opposite extremes.
pub fn awkward_values() -> Vec<f32> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    (0..VALUES)
        .map(|i| match (i / 32 % 8, i % 32) {
            (0, _) => 0.0,
            (1, 0) => 127.0,
            (1, _) => f32::from(rng.random::<i8>()) / 2.0,
            (2, 0) => -8.0,
            (2, _) => f32::from(rng.random::<i8>() / 8) / 2.0,
            (3, _) => f32::from(rng.random::<i8>().signum()),
            (4, _) => (rng.random::<f32>() - 0.5) * 1e-6,
            _ => rng.random::<f32>() - 0.5,
        })
        .collect()
}

pub fn dequantized(ty: BlockType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    dequantize(ty, bytes, &mut values).unwrap();
    values
}

pub fn quantized(ty: BlockType, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    quantize(ty, values, &mut bytes).unwrap();
    bytes
}

/// Computes the FNV-1a hash.
fn checksum(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[test]
fn dequantizers_give_the_bits_of_the_gguf_package() {
    let sum = |ty| checksum(&quantized(F32, &dequantized(ty, &random_blocks(ty))));
    assert_eq!(READABLE.map(|(ty, _)| (ty, sum(ty))), READABLE);
}

#[test]
fn quantizers_give_the_bits_of_the_gguf_package() {
    let values = awkward_values();
    assert_eq!(WRITABLE.map(|(ty, _)| (ty, checksum(&quantized(ty, &values)))), WRITABLE);
}

#[test]
fn a_round_trip_stays_within_a_step_of_the_block() {
    let values = awkward_values();
    for (ty, steps) in [(F16, 2048.0), (BF16, 256.0), (Q8_0, 127.0), (Q4_0, 8.0)] {
        let back = dequantized(ty, &quantized(ty, &values));
        for (block, back) in values.chunks(32).zip(back.chunks(32)) {
            let step = block.iter().fold(0.0, |max, value| value.abs().max(max)) / steps;
            let close = |(a, b): (&f32, &f32)| (a - b).abs() <= step * 1.01 + 1e-6;
            assert!(block.iter().zip(back).all(close), "{ty}: {block:?} became {back:?}");
        }
    }
}

#[test]
fn a_refused_run_of_values_leaves_the_output_as_it_was() {
    let mut out = vec![7];
    for ty in [Q8_0, Q4_0] {
        for bad in [f32::NAN, f32::INFINITY, -1e30] {
            let mut values = [1.0; 64];
            values[40] = bad;
            assert_eq!(quantize(ty, &values, &mut out), Err(BlockError::NotFinite(ty)));
        }
        let partial = BlockError::PartialBlock { ty, values: 33 };
        assert_eq!(quantize(ty, &[0.0; 33], &mut out), Err(partial));
    }
    assert_eq!(quantize(Q4K, &[0.0; 256], &mut out), Err(BlockError::CannotWrite(Q4K)));
    assert_eq!(out, [7]);
}

#[test]
fn blocks_of_the_wrong_size_or_an_unread_type_are_refused() {
    let length = BlockError::Length { ty: Q8_0, bytes: 33, values: 32 };
    assert_eq!(dequantize(Q8_0, &[0; 33], &mut [0.0; 32]), Err(length));
    assert_eq!(dequantize(I8, &[0; 32], &mut [0.0; 32]), Err(BlockError::CannotRead(I8)));
}

#[test]
fn every_type_is_found_by_its_id_and_by_its_name_in_either_case() {
    for &ty in BlockType::ALL {
        assert_eq!(BlockType::from_id(ty.id()), Some(ty));
        assert_eq!(ty.to_string().to_lowercase().parse(), Ok(ty));
    }
    assert!("q4".parse::<BlockType>().is_err());
}
