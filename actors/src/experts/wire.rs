//! A call's rows and a device's hits, as messages carry them.
//!
//! Quantized experts see only a row's int8 blocks, so those are what travels. They are expanded to
//! values that quantize to the same blocks again, and so give the same bits.

use covey_backend::arithmetic::{BLOCK, InputBlock};
use covey_proto::peer;

const F32_BYTES: usize = size_of::<f32>();
const BLOCK_BYTES: usize = F32_BYTES + BLOCK;

/// Converts a device's hits. The caller names the device.
pub(crate) fn wire_hits(hits: covey_device::ExpertHits) -> peer::ExpertHits {
    let covey_device::ExpertHits { pinned, cached, missed, disk_bytes } = hits;
    peer::ExpertHits { pinned, cached, missed, disk_bytes, ..peer::ExpertHits::default() }
}

/// Appends a row to `bytes`. The length of an int8 row is a whole number of blocks.
pub(super) fn encode_row(row: &[f32], is_int8: bool, bytes: &mut Vec<u8>) {
    if !is_int8 {
        return bytes.extend_from_slice(bytemuck::cast_slice(row));
    }
    for values in row.as_chunks::<BLOCK>().0 {
        bytes.extend(InputBlock::largest(values).to_le_bytes());
        bytes.extend(InputBlock::quantize(values).codes.map(i8::cast_unsigned));
    }
}

/// Replaces the contents of `values` with a call's rows. Bytes after the last whole value or block are left out.
pub(super) fn decode_rows(bytes: &[u8], is_int8: bool, values: &mut Vec<f32>) {
    values.clear();
    if !is_int8 {
        return values.extend(bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)));
    }
    for &[a, b, c, d, ref codes @ ..] in bytes.as_chunks::<BLOCK_BYTES>().0 {
        let largest = f32::from_le_bytes([a, b, c, d]);
        if *codes == [0; BLOCK] {
            // The largest value is tiny or not finite, and must still give the block its scale.
            values.extend([largest].into_iter().chain([0.0; BLOCK - 1]));
        } else {
            values.extend(codes.map(|code| f32::from(code.cast_signed()) / 127.0 * largest));
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn a_row_that_has_travelled_quantizes_to_the_same_blocks() {
        let rng = &mut StdRng::seed_from_u64(0);
        let magnitudes = (-44..38).map(|power| 10_f32.powi(power));
        for magnitude in magnitudes.chain([0.0, f32::MAX, f32::INFINITY, f32::NAN]) {
            let row: Vec<_> = (0..640).map(|_| rng.random_range(-1.0..1.0) * magnitude).collect();
            let mut bytes = Vec::new();
            let mut back = Vec::new();
            encode_row(&row, true, &mut bytes);
            decode_rows(&bytes, true, &mut back);
            let blocks = |row: &[f32]| -> Vec<_> {
                let blocks = row.as_chunks().0.iter().map(InputBlock::quantize);
                blocks.map(|block| (block.codes, block.scale.to_bits())).collect()
            };
            assert_eq!((bytes.len(), blocks(&back)), (20 * 36, blocks(&row)), "{magnitude}");
        }
    }
}
