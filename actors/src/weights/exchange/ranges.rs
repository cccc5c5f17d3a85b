//! Coalesces pieces into range requests to the hub. There is no I/O here.
//!
//! The hub allows 3,000 requests in five minutes from one IP address, and a model may have tens of
//! thousands of pieces. A request therefore also covers the bytes between its pieces, which are
//! then dropped.

use std::ops::Range;

use covey_formats::Header;

use crate::weights::{
    hub::Position,
    pieces::{PieceId, PieceSize},
};

/// A request takes every piece that starts within this many bytes of its own start, so a file costs
/// at most one request for each such stretch.
const MIN_REQUEST_BYTES: u64 = 32 << 20;

/// Beyond that, a request grows while the gaps are no larger than this, up to the next limit.
const MAX_GAP_BYTES: u64 = 1 << 20;
const MAX_REQUEST_BYTES: u64 = 128 << 20;

/// A byte range of one part of a GGUF file.
pub(super) struct RangeRequest {
    pub part: String,
    pub bytes: Range<u64>,
    /// The pieces that are wanted from the range, in order.
    pub pieces: Vec<PieceRange>,
}

/// A piece, and its byte range in its part of the file.
pub(super) struct PieceRange {
    pub id: PieceId,
    pub bytes: Range<u64>,
}

impl RangeRequest {
    fn can_extend_to(&self, part: &str, next: &Range<u64>) -> bool {
        let is_short = next.start < self.bytes.start + MIN_REQUEST_BYTES;
        let is_near = next.start <= self.bytes.end + MAX_GAP_BYTES;
        self.part == part
            && (is_short || is_near && next.end <= self.bytes.start + MAX_REQUEST_BYTES)
    }
}

/// Groups pieces into requests. `positions` has an entry for each of the header's tensors.
pub(super) fn coalesce(
    header: &Header,
    piece_size: PieceSize,
    positions: &[Position],
    pieces: &[PieceId],
) -> Vec<RangeRequest> {
    let mut pieces: Vec<_> =
        pieces.iter().filter_map(|&id| Some((id, piece_size.locate(header, id)?.1))).collect();
    pieces.sort_by_key(|(id, _)| (&positions[id.tensor as usize], *id));
    let mut requests: Vec<RangeRequest> = Vec::new();
    for (id, within) in pieces {
        let Position { part, offset } = &positions[id.tensor as usize];
        let piece = PieceRange { id, bytes: offset + within.start..offset + within.end };
        match requests.last_mut().filter(|request| request.can_extend_to(part, &piece.bytes)) {
            Some(request) => {
                request.bytes.end = piece.bytes.end;
                request.pieces.push(piece);
            }
            None => requests.push(RangeRequest {
                part: part.clone(),
                bytes: piece.bytes.clone(),
                pieces: vec![piece],
            }),
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use covey_formats::{BlockType, Metadata, TensorInfo};
    use covey_model::spec::Extent;
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;

    #[test]
    fn any_share_of_a_files_experts_takes_at_most_one_request_for_each_32_mib() {
        let stack = |index| TensorInfo::new(format!("t{index}"), BlockType::Q8_0, [1024, 512, 32]);
        let header = Header::new(Metadata::default(), (0..24).map(stack).collect()).unwrap();
        let position = |tensor: &TensorInfo| Position { part: "m".into(), offset: tensor.offset };
        let positions: Vec<_> = header.tensors.iter().map(position).collect();
        let matrix_bytes = header.tensors[0].bytes() / 32;
        for seed in 0..8 {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            let matrices = (0..24 * 32).filter(|_| rng.random_ratio(1, 1 << seed));
            let extents = matrices.map(|number| {
                let start = number % 32 * matrix_bytes;
                Extent { tensor: number as usize / 32, bytes: start..start + matrix_bytes }
            });
            let pieces = Vec::from_iter(PieceSize::default().covering(&header, extents));
            let requests = coalesce(&header, PieceSize::default(), &positions, &pieces);
            assert!(requests.len() as u64 <= header.file_bytes().div_ceil(32 << 20), "seed {seed}");
            let taken = requests.iter().flat_map(|request| &request.pieces).map(|piece| piece.id);
            assert!(taken.eq(pieces), "seed {seed}");
        }
    }
}
