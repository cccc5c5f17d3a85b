//! How tensors are cut into the pieces in which weights travel and are cached. The header and the
//! piece size alone determine them.
//!
//! A stack of experts is first cut between its matrices, so that a node can hold one expert and not
//! the next. A rank of a tensor group needs only some rows of each matrix, so it takes just a *part*
//! of the pieces in which its rows begin and end.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
};

use covey_formats::{Header, TensorInfo};
use covey_model::spec::Extent;
use covey_proto::peer::{PiecePart, PieceRequest};

/// The most bytes in one piece.
///
/// A piece is identified by its position, so all nodes of a cluster, and all runs on one cache folder,
/// must use the same size. Only tests have a reason to change the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PieceSize(u64);

/// One piece, or a part of one: a tensor's index in the header, and the piece's index in that tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PieceId {
    pub tensor: u32,
    pub index: u32,
    /// This is absent for the whole piece.
    pub part: Option<Part>,
}

/// A half-open range of one piece's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Part {
    pub start: u32,
    pub end: u32,
}

/// How one tensor is cut: into slices of whole matrices, and those into pieces.
#[derive(Clone, Copy)]
pub(super) struct TensorPieces {
    tensor_bytes: u64,
    slice_bytes: u64,
    piece_bytes: u64,
}

impl PieceId {
    pub fn new(tensor: u32, index: u32) -> Self {
        Self { tensor, index, part: None }
    }

    /// The id that a peer asks for. The header may have no such piece.
    pub fn requested(request: &PieceRequest) -> Self {
        let part = request.part.map(|PiecePart { start, end }| Part { start, end });
        Self { tensor: request.tensor, index: request.piece, part }
    }

    /// The whole piece that this is a part of.
    pub fn whole(self) -> Self {
        Self { part: None, ..self }
    }

    /// The ids of this whole piece and of all its parts.
    pub fn relatives(self) -> RangeInclusive<Self> {
        self.whole()..=Self { part: Some(Part { start: u32::MAX, end: u32::MAX }), ..self }
    }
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
        let piece = self.cut(tensor).range(id.index);
        let range = match id.part {
            None => piece,
            Some(Part { start, end }) if u64::from(end) <= piece.end - piece.start => {
                piece.start + u64::from(start)..piece.start + u64::from(end)
            }
            Some(_) => return None,
        };
        if range.is_empty() { None } else { Some((tensor, range)) }
    }

    /// A piece's length, or 0 if the header has no such piece.
    pub(super) fn bytes_of(self, header: &Header, id: PieceId) -> u64 {
        self.locate(header, id).map_or(0, |(_, range)| range.end - range.start)
    }

    /// The pieces that contain any of these bytes, each cut down to the part from the first such byte
    /// to the last. A piece that is too small for that to matter is taken whole.
    pub(super) fn covering(
        self,
        header: &Header,
        extents: impl IntoIterator<Item = Extent>,
    ) -> BTreeSet<PieceId> {
        let mut wanted = BTreeMap::<PieceId, Range<u64>>::new();
        for Extent { tensor, bytes } in
            extents.into_iter().filter(|extent| !extent.bytes.is_empty())
        {
            let cut = self.cut(&header.tensors[tensor]);
            for index in cut.index_at(bytes.start)..=cut.index_at(bytes.end - 1) {
                let mut own = cut.range(index);
                if own.end - own.start > 2 * self.min_slice_bytes() {
                    own = own.start.max(bytes.start)..own.end.min(bytes.end);
                }
                let hull = wanted.entry(PieceId::new(tensor as u32, index)).or_insert(own.clone());
                *hull = hull.start.min(own.start)..hull.end.max(own.end);
            }
        }
        let part = |(id, bytes): (PieceId, _)| {
            self.cut(&header.tensors[id.tensor as usize]).part(id, bytes)
        };
        wanted.into_iter().map(part).collect()
    }

    /// The parts of `wanted` that none of `held` has. Those are of the same piece, and in order.
    pub(super) fn gaps(
        self,
        header: &Header,
        wanted: PieceId,
        held: impl IntoIterator<Item = PieceId>,
    ) -> Vec<PieceId> {
        let Some((tensor, mut rest)) = self.locate(header, wanted) else { return Vec::new() };
        let mut gaps = Vec::new();
        for (_, own) in held.into_iter().filter_map(|id| self.locate(header, id)) {
            gaps.push(rest.start..own.start.min(rest.end));
            rest.start = rest.start.max(own.end);
        }
        gaps.push(rest);
        let cut = self.cut(tensor);
        gaps.into_iter().filter(|gap| !gap.is_empty()).map(|gap| cut.part(wanted, gap)).collect()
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

    /// The id of some bytes of the piece `whole`.
    fn part(self, whole: PieceId, bytes: Range<u64>) -> PieceId {
        let piece = self.range(whole.index);
        let within = |offset: u64| (offset - piece.start) as u32;
        let part = Part { start: within(bytes.start), end: within(bytes.end) };
        PieceId { part: (bytes != piece).then_some(part), ..whole }
    }

    fn pieces_per_slice(self) -> u64 {
        self.slice_bytes.div_ceil(self.piece_bytes)
    }
}

#[cfg(test)]
mod tests {
    use covey_formats::BlockType;

    use super::*;

    fn stack() -> Header {
        let tensor = TensorInfo::new("t", BlockType::F32, [64, 10, 3]);
        Header::new(Default::default(), vec![tensor]).unwrap()
    }

    fn ranges(header: &Header, ids: impl IntoIterator<Item = PieceId>) -> Vec<Range<u64>> {
        ids.into_iter().map(|id| PieceSize::new(2048).locate(header, id).unwrap().1).collect()
    }

    #[test]
    fn some_rows_of_each_matrix_take_only_their_own_bytes() {
        let header = stack();
        let extents = [256..2304, 2560..4608].map(|bytes| Extent { tensor: 0, bytes });
        let pieces = PieceSize::new(2048).covering(&header, extents);
        assert_eq!(pieces.last(), Some(&PieceId::new(0, 2)));
        assert_eq!(ranges(&header, pieces), [256..2048, 2048..2304, 2560..4608]);
    }

    #[test]
    fn only_the_bytes_that_no_held_part_has_are_lacking() {
        let header = stack();
        let part = |start, end| PieceId { part: Some(Part { start, end }), ..PieceId::new(0, 2) };
        let gaps = |wanted, held: &[PieceId]| {
            ranges(&header, PieceSize::new(2048).gaps(&header, wanted, held.iter().copied()))
        };
        let whole = PieceId::new(0, 2);
        assert_eq!(gaps(whole, &[part(40, 100), part(50, 60)]), [2560..2600, 2660..4608]);
        assert_eq!(
            gaps(part(0, 90), &[part(0, 10), part(20, 80), part(95, 99)]),
            [2570..2580, 2640..2650]
        );
        assert_eq!(gaps(part(5, 9), &[whole]), []);
        for malformed in [part(0, 2049), part(7, 7), part(9, 3)] {
            assert_eq!(PieceSize::new(2048).bytes_of(&header, malformed), 0);
        }
    }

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
