//! Gathers pieces into runs, each of which is one request to the hub. There is no I/O here.
//!
//! The hub allows a whole office 3,000 requests in five minutes, and a model may have tens of
//! thousands of pieces. So a run takes in the bytes between its pieces, which are then dropped.

use std::ops::Range;

use covey_formats::Header;

use crate::weights::{hub::Position, pieces::PieceId};

/// A run takes every piece that starts within this many bytes of its own start, so a file costs at
/// most one request for each such stretch.
const MIN_RUN_BYTES: u64 = 32 << 20;

/// Beyond that it goes on while the gaps are no larger than this, up to the next limit.
const MAX_GAP_BYTES: u64 = 1 << 20;
const MAX_RUN_BYTES: u64 = 128 << 20;

/// A range of one part of a GGUF file.
pub(super) struct Run {
    pub part: String,
    pub bytes: Range<u64>,
    /// The pieces that are wanted of it, in order.
    pub pieces: Vec<Placed>,
}

/// A piece, and its bytes in its part.
pub(super) struct Placed {
    pub id: PieceId,
    pub bytes: Range<u64>,
}

impl Run {
    fn takes(&self, part: &str, next: &Range<u64>) -> bool {
        let is_short = next.start < self.bytes.start + MIN_RUN_BYTES;
        let is_near = next.start <= self.bytes.end + MAX_GAP_BYTES;
        self.part == part && (is_short || is_near && next.end <= self.bytes.start + MAX_RUN_BYTES)
    }
}

/// `positions` has an entry for each of the header's tensors.
pub(super) fn runs(header: &Header, positions: &[Position], pieces: &[PieceId]) -> Vec<Run> {
    let mut pieces: Vec<_> =
        pieces.iter().filter_map(|&id| Some((id, id.locate(header)?.1))).collect();
    pieces.sort_by_key(|(id, _)| (&positions[id.tensor as usize], id.index));
    let mut runs: Vec<Run> = Vec::new();
    for (id, within) in pieces {
        let Position { part, offset } = &positions[id.tensor as usize];
        let piece = Placed { id, bytes: offset + within.start..offset + within.end };
        match runs.last_mut().filter(|run| run.takes(part, &piece.bytes)) {
            Some(run) => {
                run.bytes.end = piece.bytes.end;
                run.pieces.push(piece);
            }
            None => runs.push(Run {
                part: part.clone(),
                bytes: piece.bytes.clone(),
                pieces: vec![piece],
            }),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use covey_formats::{BlockType, Metadata, TensorInfo};
    use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

    use super::*;
    use crate::weights::pieces::covering;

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
                (number as usize / 32, start..start + matrix_bytes)
            });
            let pieces = Vec::from_iter(covering(&header, extents));
            let runs = runs(&header, &positions, &pieces);
            assert!(runs.len() as u64 <= header.file_bytes().div_ceil(32 << 20), "seed {seed}");
            let taken = runs.iter().flat_map(|run| &run.pieces).map(|piece| piece.id);
            assert!(taken.eq(pieces), "seed {seed}");
        }
    }
}
