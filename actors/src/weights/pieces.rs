//! The parts in which weights travel and are cached. A header alone fixes them.
//!
//! A stack is first cut between its matrices, so that a node can hold one expert and not the next.

use std::{collections::BTreeSet, ops::Range};

use covey_formats::{Header, TensorInfo};
use covey_model::spec::Extent;

const PIECE_BYTES: u64 = if cfg!(test) { 4 << 10 } else { 4 << 20 };

/// Smaller matrices of a stack share a piece.
const MIN_BYTES: u64 = PIECE_BYTES / 64;

/// One piece of the tensor at this place in the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PieceId {
    pub tensor: u32,
    pub index: u32,
}

/// How one tensor is cut: into slices, and those into pieces.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    bytes: u64,
    slice_bytes: u64,
}

impl Cut {
    pub fn of(tensor: &TensorInfo) -> Self {
        let matrices: u64 = tensor.dims.iter().skip(2).product();
        let matrix_bytes = (tensor.bytes() / matrices.max(1)).max(1);
        Self { bytes: tensor.bytes(), slice_bytes: MIN_BYTES.next_multiple_of(matrix_bytes) }
    }

    /// The piece that has this byte.
    pub fn index_at(self, offset: u64) -> u32 {
        let slice = offset / self.slice_bytes;
        let within = offset % self.slice_bytes;
        (slice * self.slice_bytes.div_ceil(PIECE_BYTES) + within / PIECE_BYTES) as u32
    }

    /// Empty beyond the last piece.
    pub fn range(self, index: u32) -> Range<u64> {
        let each = self.slice_bytes.div_ceil(PIECE_BYTES);
        let slice = (u64::from(index) / each).saturating_mul(self.slice_bytes).min(self.bytes);
        let start = slice + u64::from(index) % each * PIECE_BYTES;
        let end = (start + PIECE_BYTES).min(slice + self.slice_bytes).min(self.bytes);
        start.min(end)..end
    }
}

impl PieceId {
    /// Its tensor and its bytes there, if the header has such a piece.
    pub fn locate(self, header: &Header) -> Option<(&TensorInfo, Range<u64>)> {
        let tensor = header.tensors.get(self.tensor as usize)?;
        Some((tensor, Cut::of(tensor).range(self.index))).filter(|(_, range)| !range.is_empty())
    }

    pub fn bytes(self, header: &Header) -> u64 {
        self.locate(header).map_or(0, |(_, range)| range.end - range.start)
    }
}

/// The pieces that have any of these bytes.
pub(super) fn covering(
    header: &Header,
    extents: impl IntoIterator<Item = Extent>,
) -> BTreeSet<PieceId> {
    let each =
        extents.into_iter().filter(|(_, bytes)| !bytes.is_empty()).flat_map(|(tensor, bytes)| {
            let cut = Cut::of(&header.tensors[tensor]);
            let tensor = tensor as u32;
            (cut.index_at(bytes.start)..=cut.index_at(bytes.end - 1))
                .map(move |index| PieceId { tensor, index })
        });
    each.collect()
}

#[cfg(test)]
mod tests {
    use covey_formats::BlockType;

    use super::*;

    #[test]
    fn pieces_tile_a_tensor_and_none_spans_two_large_matrices() {
        for dims in [&[1][..], &[5000], &[100, 30, 7], &[2, 3, 50], &[1024, 2, 3]] {
            let tensor = TensorInfo::new("t", BlockType::F32, dims);
            let cut = Cut::of(&tensor);
            let mut end = 0;
            let matrix_bytes = 4 * dims.iter().take(2).product::<u64>();
            for (index, range) in
                (0..).map(|it| (it, cut.range(it))).take_while(|it| !it.1.is_empty())
            {
                assert_eq!(
                    (range.start, cut.index_at(end), cut.index_at(range.end - 1)),
                    (end, index, index)
                );
                let is_within = range.start / matrix_bytes == (range.end - 1) / matrix_bytes;
                assert!(is_within || matrix_bytes < MIN_BYTES, "{dims:?}");
                end = range.end;
            }
            assert_eq!((end, cut.range(u32::MAX).is_empty()), (tensor.bytes(), true), "{dims:?}");
        }
    }
}
