//! Random weights of any type that can be read.

use covey_formats::{BlockError, BlockType, dequantize, quantize};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt};

/// Weights of a type that has no quantizer are drawn from this many distinct blocks.
const POOL: usize = 64;

/// Makes `count` values, a whole number of blocks, whose root mean square is near `size`.
pub fn blocks(
    ty: BlockType,
    count: usize,
    size: f32,
    rng: &mut Xoshiro256PlusPlus,
) -> Result<Vec<u8>, BlockError> {
    let mut bytes = Vec::new();
    if quantize(ty, &[], &mut bytes).is_ok() {
        let width = size * 12f32.sqrt();
        let values: Vec<_> = (0..count).map(|_| (rng.random::<f32>() - 0.5) * width).collect();
        quantize(ty, &values, &mut bytes)?;
    } else {
        let pool = (0..POOL).map(|_| block(ty, size, rng)).collect::<Result<Vec<_>, _>>()?;
        for _ in 0..count / ty.block_len() {
            bytes.extend(&pool[rng.random_range(0..POOL as u32) as usize]);
        }
    }
    Ok(bytes)
}

/// Makes `count` values from 0.75 to 1.25.
pub fn near_one(
    ty: BlockType,
    count: usize,
    rng: &mut Xoshiro256PlusPlus,
) -> Result<Vec<u8>, BlockError> {
    let values: Vec<f32> = (0..count).map(|_| 0.75 + rng.random::<f32>() / 2.0).collect();
    let mut bytes = Vec::new();
    quantize(ty, &values, &mut bytes)?;
    Ok(bytes)
}

/// Draws random bytes until they dequantize to values of a fair size, which needs no knowledge of
/// the type's layout. About one draw in a hundred succeeds.
fn block(ty: BlockType, size: f32, rng: &mut Xoshiro256PlusPlus) -> Result<Vec<u8>, BlockError> {
    let mut bytes = vec![0; ty.block_bytes()];
    let mut values = vec![0.0; ty.block_len()];
    for _ in 0..1 << 20 {
        rng.fill_bytes(&mut bytes);
        dequantize(ty, &bytes, &mut values)?;
        let small = values.iter().all(|value| value.abs() < 4.0 * size);
        if small && values.iter().any(|value| value.abs() > size) {
            return Ok(bytes);
        }
    }
    Err(BlockError::CannotWrite(ty))
}
