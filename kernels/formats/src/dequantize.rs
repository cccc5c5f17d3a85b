//! Converts blocks to `f32`, with the same bits as ggml's reference code gives.

use half::{f16, slice::HalfFloatSliceExt};

use crate::unpack::{BLOCK, QuantType};
use crate::{BlockError, BlockType};

/// Dequantizes whole blocks of `ty` into `out`, which must have exactly their number of values.
pub fn dequantize(ty: BlockType, bytes: &[u8], out: &mut [f32]) -> Result<(), BlockError> {
    if ty.bytes_for(out.len() as u64) != Some(bytes.len() as u64) {
        return Err(BlockError::Length { ty, bytes: bytes.len(), values: out.len() });
    }
    match ty {
        BlockType::F32 => blocks(bytes, out, |block, out| *out = [f32::from_le_bytes(*block)]),
        BlockType::F16 => halves(bytes, out),
        BlockType::BF16 => blocks(bytes, out, |block, out| {
            *out = [f32::from_bits(u32::from(u16::from_le_bytes(*block)) << 16)];
        }),
        BlockType::Q8_0 => blocks(bytes, out, q8_0),
        BlockType::Q4_0 => blocks(bytes, out, q4_0),
        BlockType::Q4_1 => blocks(bytes, out, q4_1),
        BlockType::Q5_0 => blocks(bytes, out, q5_0),
        BlockType::Q5_1 => blocks(bytes, out, q5_1),
        BlockType::Q4K => blocks(bytes, out, q4_k),
        BlockType::Q5K => blocks(bytes, out, q5_k),
        BlockType::Q6K => blocks(bytes, out, q6_k),
        _ => unpacked(QuantType::of(ty).ok_or(BlockError::CannotRead(ty))?, bytes, out),
    }
    Ok(())
}

fn blocks<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    out: &mut [f32],
    dequantize_block: impl Fn(&[u8; BYTES], &mut [f32; LEN]),
) {
    for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        dequantize_block(block, out);
    }
}

/// Dequantizes the rarer types through their unpackers, which the kernels share.
fn unpacked(ty: QuantType, bytes: &[u8], out: &mut [f32]) {
    let scheme = ty.scheme();
    for (index, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        let block = ty.unpack(bytes, index);
        *out = std::array::from_fn(|i| {
            let group = i * scheme.groups / BLOCK;
            let code = (i32::from(block.codes[i]) - scheme.zero_point) as f32;
            let value = block.scale * f32::from(block.scale_factors[group]) * code;
            if scheme.has_offset {
                value + block.offset * f32::from(block.offset_factors[group])
            } else {
                value
            }
        });
    }
}

/// Converts f16 values through a buffer, since `half` uses the CPU's own instruction only on
/// aligned slices.
fn halves(bytes: &[u8], out: &mut [f32]) {
    let mut aligned = [f16::ZERO; 256];
    for (bytes, out) in bytes.chunks(2 * aligned.len()).zip(out.chunks_mut(aligned.len())) {
        for (half, bytes) in aligned.iter_mut().zip(bytes.as_chunks().0) {
            *half = f16::from_le_bytes(*bytes);
        }
        aligned[..out.len()].convert_to_f32_slice(out);
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Reads 32 codes from 16 bytes: all the low nibbles, and then all the high ones.
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    std::array::from_fn(|i| (bytes[i % 16] >> (i / 16 * 4)) & 15)
}

/// Reads 32 codes from a word of fifth bits followed by 16 bytes of nibbles.
fn five_bit_codes(bytes: &[u8]) -> [u8; 32] {
    let low = nibbles(&bytes[4..]);
    std::array::from_fn(|i| low[i] | ((bytes[i / 8] >> (i % 8)) & 1) << 4)
}

fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = std::array::from_fn(|i| scale * f32::from(block[2 + i] as i8));
}

fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = nibbles(&block[2..]).map(|code| scale * f32::from(code as i8 - 8));
}

fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let min = half_at(block, 2);
    *out = nibbles(&block[4..]).map(|code| scale * f32::from(code) + min);
}

fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *out = five_bit_codes(&block[2..]).map(|code| scale * f32::from(code as i8 - 16));
}

fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    let min = half_at(block, 2);
    *out = five_bit_codes(&block[4..]).map(|code| scale * f32::from(code) + min);
}

/// Dequantizes a Q4_K or Q5_K super-block, given the code of each value of each of its eight
/// groups.
///
/// A group has a 6-bit scale and a 6-bit offset, packed in 12 bytes. Those of the first four
/// groups are the low bits of bytes 0 to 7. Those of the last four are a nibble of bytes 8 to 11
/// below the two spare bits of the first eight.
fn offset_groups(block: &[u8], out: &mut [f32; 256], code: impl Fn(usize, usize) -> u8) {
    let scale_unit = half_at(block, 0);
    let offset_unit = half_at(block, 2);
    let packed = &block[4..16];
    for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let [scale, offset] = [0, 4].map(|shift| match group {
            0..4 => packed[group + shift] & 63,
            _ => (packed[group + 4] >> shift) & 15 | (packed[group + shift - 4] >> 6) << 4,
        });
        let scale = scale_unit * f32::from(scale);
        let offset = offset_unit * f32::from(offset);
        *out = std::array::from_fn(|i| scale * f32::from(code(group, i)) - offset);
    }
}

/// Reads one code's low bits. Two neighbouring groups share 32 bytes, and the even group has the
/// low nibbles.
fn group_nibble(nibbles: &[u8], group: usize, i: usize) -> u8 {
    (nibbles[group / 2 * 32 + i] >> (group % 2 * 4)) & 15
}

fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    offset_groups(block, out, |group, i| group_nibble(&block[16..], group, i));
}

fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    offset_groups(block, out, |group, i| {
        group_nibble(&block[48..], group, i) | ((block[16 + i] >> group) & 1) << 4
    });
}

/// A Q6_K super-block has 128 bytes of nibbles, 64 bytes of top bit pairs, a signed scale for each
/// 16 values, and the f16 unit of those scales.
fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let unit = half_at(block, 208);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = unit * f32::from(block[192 + group] as i8);
        let half = group / 8;
        let quarter = group / 2 % 4;
        let start = group % 2 * 16;
        let low = &block[half * 64 + quarter % 2 * 32 + start..];
        let high = &block[128 + half * 32 + start..];
        *out = std::array::from_fn(|i| {
            let code = (low[i] >> (quarter / 2 * 4)) & 15 | ((high[i] >> (quarter * 2)) & 3) << 4;
            scale * f32::from(code as i8 - 32)
        });
    }
}
