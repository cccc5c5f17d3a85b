//! How tensors are cut into the pieces in which weights travel and are cached. The header and the
//! piece size alone determine them.
//!
//! A stack of experts is first cut between its matrices, so that a node can hold one expert and not
//! the next.

use std::{collections::BTreeSet, ops::Range};

use covey_formats::{Header, TensorInfo};
use covey_model::spec::Extent;

/// The most bytes in one piece.
///
/// A piece is identified by its position, so all nodes of a cluster, and all runs on one cache folder,
/// must use the same size. Only tests have a reason to change the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceSize(u64);

/// One piece: a tensor's index in the header, and the piece's index in that tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PieceId {
    pub tensor: u32,
    pub index: u32,
}

/// How one tensor is cut: into slices of whole matrices, and those into pieces.
#[derive(Clone, Copy)]
pub(super) struct TensorPieces {
    tensor_bytes: u64,
    slice_bytes: u64,
    piece_bytes: u64,
}

impl Default for PieceSize {
    fn default() -> Self {
        Self::new(4 << 20)
    }
}

impl PieceSize {
    /// Matrices that are smaller than a piece divided by this share a slice.
    const MAX_SLICES_PER_PIECE: u64 = 64;

    /// A size of `bytes`, or of 64 bytes if that is more.
    pub fn new(bytes: u64) -> Self {
        Self(bytes.max(Self::MAX_SLICES_PER_PIECE))
    }

    fn min_slice_bytes(self) -> u64 {
        self.0 / Self::MAX_SLICES_PER_PIECE
    }

    pub(super) fn cut(self, tensor: &TensorInfo) -> TensorPieces {
        let matrices: u64 = tensor.dims.iter().skip(2).product();
        let matrix_bytes = (tensor.bytes() / matrices.max(1)).max(1);
        TensorPieces {
            tensor_bytes: tensor.bytes(),
            slice_bytes: self.min_slice_bytes().next_multiple_of(matrix_bytes),
            piece_bytes: self.0,
        }
    }

    /// A piece's tensor and its byte range there, if the header has such a piece.
    pub(super) fn locate(self, header: &Header, id: PieceId) -> Option<(&TensorInfo, Range<u64>)> {
        let tensor = header.tensors.get(id.tensor as usize)?;
        let range = self.cut(tensor).range(id.index);
        if range.is_empty() { None } else { Some((tensor, range)) }
    }

    /// A piece's length, or 0 if the header has no such piece.
    pub(super) fn bytes_of(self, header: &Header, id: PieceId) -> u64 {
        self.locate(header, id).map_or(0, |(_, range)| range.end - range.start)
    }

    /// The pieces that contain any of these bytes.
    pub(super) fn covering(
        self,
        header: &Header,
        extents: impl IntoIterator<Item = Extent>,
    ) -> BTreeSet<PieceId> {
        let mut pieces = BTreeSet::new();
        for Extent { tensor, bytes } in
            extents.into_iter().filter(|extent| !extent.bytes.is_empty())
        {
            let cut = self.cut(&header.tensors[tensor]);
            let indices = cut.index_at(bytes.start)..=cut.index_at(bytes.end - 1);
            pieces.extend(indices.map(|index| PieceId { tensor: tensor as u32, index }));
        }
        pieces
    }
}

impl TensorPieces {
    /// The index of the piece that contains this byte.
    pub fn index_at(self, offset: u64) -> u32 {
        let slice = offset / self.slice_bytes;
        let within = offset % self.slice_bytes;
        (slice * self.pieces_per_slice() + within / self.piece_bytes) as u32
    }

    /// A piece's byte range in the tensor, which is empty beyond the last piece.
    pub fn range(self, index: u32) -> Range<u64> {
        let slice = u64::from(index) / self.pieces_per_slice();
        let slice_start = slice.saturating_mul(self.slice_bytes).min(self.tensor_bytes);
        let start = slice_start + u64::from(index) % self.pieces_per_slice() * self.piece_bytes;
        let end =
            (start + self.piece_bytes).min(slice_start + self.slice_bytes).min(self.tensor_bytes);
        start.min(end)..end
    }

    fn pieces_per_slice(self) -> u64 {
        self.slice_bytes.div_ceil(self.piece_bytes)
    }
}

#[cfg(test)]
mod tests {
    use covey_formats::BlockType;

    use super::*;

    #[test]
    fn pieces_tile_a_tensor_and_none_spans_two_large_matrices() {
        for dims in [&[1][..], &[5000], &[100, 30, 7], &[2, 3, 50], &[1024, 2, 3]] {
            let tensor = TensorInfo::new("t", BlockType::F32, dims);
            let size = PieceSize::new(4 << 10);
            let cut = size.cut(&tensor);
            let mut end = 0;
            let matrix_bytes = 4 * dims.iter().take(2).product::<u64>();
            for (index, range) in (0..)
                .map(|index| (index, cut.range(index)))
                .take_while(|(_, range)| !range.is_empty())
            {
                assert_eq!(
                    (range.start, cut.index_at(end), cut.index_at(range.end - 1)),
                    (end, index, index)
                );
                let is_within = range.start / matrix_bytes == (range.end - 1) / matrix_bytes;
                assert!(is_within || matrix_bytes < size.min_slice_bytes(), "{dims:?}");
                end = range.end;
            }
            assert_eq!((end, cut.range(u32::MAX).is_empty()), (tensor.bytes(), true), "{dims:?}");
        }
    }
}
