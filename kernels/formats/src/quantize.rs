//! Converts `f32` to blocks, with the same bits as ggml's reference quantizers give.
//!
//! Rounding goes through `SHIFT` and not through casts, whose saturation keeps a loop from being
//! vectorised.

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{BlockError, BlockType};

/// Adding 2^23 to a small positive number leaves its nearest integer in the sum's low bits.
const SHIFT: f32 = 8_388_608.0;

/// Appends `values`, a whole number of blocks, to `out` as F32, F16, BF16, Q8_0 or Q4_0. After an
/// error `out` is as it was.
pub fn quantize(ty: BlockType, values: &[f32], out: &mut Vec<u8>) -> Result<(), BlockError> {
    let Some(bytes) = ty.bytes_for(values.len() as u64) else {
        return Err(BlockError::PartialBlock { ty, values: values.len() });
    };
    let start = out.len();
    out.resize(start + bytes as usize, 0);
    fill(ty, values, &mut out[start..]).inspect_err(|_| out.truncate(start))
}

fn fill(ty: BlockType, values: &[f32], out: &mut [u8]) -> Result<(), BlockError> {
    match ty {
        BlockType::F32 => blocks(values, out, |&[value]| Some(value.to_le_bytes())),
        BlockType::BF16 => {
            blocks(values, out, |&[value]| Some(bf16::from_f32(value).to_le_bytes()))
        }
        BlockType::F16 => {
            halves(values, out);
            Some(())
        }
        BlockType::Q8_0 => blocks(values, out, q8_0),
        BlockType::Q4_0 => blocks(values, out, q4_0),
        _ => return Err(BlockError::CannotWrite(ty)),
    }
    .ok_or(BlockError::NotFinite(ty))
}

fn blocks<const LEN: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    pack: impl Fn(&[f32; LEN]) -> Option<[u8; BYTES]>,
) -> Option<()> {
    for (values, block) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *block = pack(values)?;
    }
    Some(())
}

/// Converts to f16 through a buffer, since `half` uses the CPU's own instruction only on aligned
/// slices.
fn halves(values: &[f32], out: &mut [u8]) {
    let mut aligned = [f16::ZERO; 256];
    for (values, out) in values.chunks(aligned.len()).zip(out.chunks_mut(2 * aligned.len())) {
        aligned[..values.len()].convert_from_f32_slice(values);
        for (bytes, half) in out.as_chunks_mut().0.iter_mut().zip(&aligned) {
            *bytes = half.to_le_bytes();
        }
    }
}

/// Returns the largest magnitude, or NaN if a value is NaN. Magnitudes sort as their bits do.
fn largest_magnitude(values: &[f32; 32]) -> f32 {
    let bits = values.iter().fold(0, |max, value| value.abs().to_bits().cast_signed().max(max));
    f32::from_bits(bits.cast_unsigned())
}

/// Returns a block's stored scale, and the factor that maps its values to codes. A scale too small
/// to invert is stored as zero, so that the codes do not matter.
fn scale_and_inverse(scale: f32) -> Option<([u8; 2], f32)> {
    let stored = f16::from_f32(scale);
    let inverse = scale.recip();
    let inverse = if inverse.is_finite() { inverse } else { 0.0 };
    stored.is_finite().then_some((stored.to_le_bytes(), inverse))
}

fn q8_0(values: &[f32; 32]) -> Option<[u8; 34]> {
    let (scale, inverse) = scale_and_inverse(largest_magnitude(values) / 127.0)?;
    let mut block = [0; 34];
    block[..2].copy_from_slice(&scale);
    for (code, value) in block[2..].iter_mut().zip(values) {
        let size = value.abs() * inverse;
        let shifted = size + SHIFT;
        // The addition rounds a tie to even, and ggml rounds it away from zero.
        let rounded = shifted.to_bits() + u32::from(size - (shifted - SHIFT) >= 0.5);
        *code = if *value < 0.0 { rounded.wrapping_neg() } else { rounded } as u8;
    }
    Some(block)
}

fn q4_0(values: &[f32; 32]) -> Option<[u8; 18]> {
    let largest = largest_magnitude(values);
    // The first extreme value maps to -8, the end of the range that has one code more.
    let extreme = values.iter().find(|value| value.abs() == largest)?;
    let (scale, inverse) = scale_and_inverse(extreme / -8.0)?;
    let mut codes = [0; 32];
    for (code, value) in codes.iter_mut().zip(values) {
        let level = value * inverse + 8.5;
        let shifted = level + SHIFT;
        *code = ((shifted.to_bits() - u32::from(shifted - SHIFT > level)) as u8).min(15);
    }
    let mut block = [0; 18];
    block[..2].copy_from_slice(&scale);
    for (i, pair) in block[2..].iter_mut().enumerate() {
        *pair = codes[i] | codes[i + 16] << 4;
    }
    Some(block)
}
