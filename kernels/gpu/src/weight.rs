//! Weights, side by side in large chunks of memory.
//!
//! A kernel can then reach all of a layer's experts through a binding or two, by a table, and the
//! host need not learn which were chosen. A weight that does not fit in what is left of a chunk goes
//! on in the next, so none is too large. A chunk is freed with the last of its weights.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use covey_backend::{BackendError, RowReader, WeightShape};
use rayon::prelude::*;

use crate::WgpuDevice;
use crate::device::Allocation;
use crate::format::{Format, QUAD_BYTES};
use crate::kernel::{MIN_TEAM, PRODUCT_THREADS, TEAM_ROWS};
use crate::submission::MAX_WORKGROUPS;

/// Loading reads and uploads about this many bytes at once.
const LOAD_BYTES: usize = 2 << 20;

/// A piece has at most this many rows, so that a product's workgroups fit along one axis. Teams are
/// larger than the smallest only for pieces with far fewer rows.
pub(crate) const MAX_PIECE_ROWS: usize =
    MAX_WORKGROUPS as usize * TEAM_ROWS * (PRODUCT_THREADS / MIN_TEAM);

/// A matrix of weights on a GPU.
pub struct Weight {
    pub(crate) shape: WeightShape,
    pub(crate) format: Format,
    /// The weight's pieces, each in a different chunk.
    pub(crate) pieces: Vec<Piece>,
}

/// Some rows of a weight, and after them a bias for each.
pub(crate) struct Piece {
    pub chunk: Arc<Allocation>,
    pub first_quad: usize,
    pub rows: Range<usize>,
}

/// Allocates room for weights in chunks.
pub(crate) struct Arena {
    chunk_bytes: u64,
    open: Mutex<OpenChunk>,
}

/// The chunk that is being filled.
#[derive(Default)]
struct OpenChunk {
    chunk: Weak<Allocation>,
    used_quads: usize,
}

fn format_of(shape: WeightShape) -> Result<Format, BackendError> {
    shape.check()?;
    Format::of(shape.ty).ok_or(BackendError::UnsupportedType(shape.ty))
}

fn piece_quads(rows: usize, row_quads: usize) -> usize {
    rows * row_quads + rows.div_ceil(4)
}

impl Arena {
    pub fn new(chunk_bytes: u64) -> Self {
        Self { chunk_bytes, open: Mutex::default() }
    }

    /// Takes room for as many of `rows` as fit in one chunk.
    fn take(
        &self,
        device: &WgpuDevice,
        rows: Range<usize>,
        row_quads: usize,
    ) -> Result<Piece, BackendError> {
        let OpenChunk { chunk: open, used_quads: used } =
            &mut *self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let fitting = |chunk: &Allocation, used: usize| {
            4 * (chunk.buffer.size() as usize / QUAD_BYTES - used) / (4 * row_quads + 1)
        };
        // The rest of a weight never shares a chunk with its start.
        let old = open.upgrade().filter(|chunk| rows.start == 0 && fitting(chunk, *used) > 0);
        let chunk = match old {
            Some(chunk) => chunk,
            None => {
                let least = (piece_quads(1, row_quads) * QUAD_BYTES) as u64;
                let chunk = device.allocate(self.chunk_bytes.max(least))?;
                *open = Arc::downgrade(&chunk);
                *used = 0;
                chunk
            }
        };
        let first_quad = *used;
        let count = rows.len().min(MAX_PIECE_ROWS).min(fitting(&chunk, *used));
        *used += piece_quads(count, row_quads);
        Ok(Piece { chunk, first_quad, rows: rows.start..rows.start + count })
    }
}

impl Weight {
    pub(crate) fn resident_bytes(shape: WeightShape) -> Result<u64, BackendError> {
        let row_quads = format_of(shape)?.row_quads(shape.columns);
        Ok((piece_quads(shape.rows, row_quads) * QUAD_BYTES) as u64)
    }

    pub(crate) fn load(
        device: &WgpuDevice,
        arena: &Arena,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Self, BackendError> {
        let mut weight = Self { shape, format: format_of(shape)?, pieces: Vec::new() };
        let mut done = 0;
        while done < shape.rows {
            let piece = arena.take(device, done..shape.rows, weight.row_quads())?;
            weight.fill(device, &piece, read)?;
            done = piece.rows.end;
            weight.pieces.push(piece);
        }
        Ok(weight)
    }

    pub(crate) fn row_quads(&self) -> usize {
        self.format.row_quads(self.shape.columns)
    }

    pub(crate) fn set_bias(&self, device: &WgpuDevice, bias: &[f32]) {
        assert_eq!(bias.len(), self.shape.rows, "each row has a bias");
        for piece in &self.pieces {
            let bytes = bytemuck::cast_slice(&bias[piece.rows.clone()]);
            device.queue.write_buffer(
                &piece.chunk.buffer,
                self.offset(piece, piece.rows.end),
                bytes,
            );
        }
    }

    /// Where a row starts in its piece's chunk.
    fn offset(&self, piece: &Piece, row: usize) -> u64 {
        ((piece.first_quad + (row - piece.rows.start) * self.row_quads()) * QUAD_BYTES) as u64
    }

    fn fill(
        &self,
        device: &WgpuDevice,
        piece: &Piece,
        read: &mut RowReader<'_>,
    ) -> Result<(), BackendError> {
        let row_bytes = self.shape.row_bytes();
        let row_words = 4 * self.row_quads();
        let step = (LOAD_BYTES / row_bytes).max(1);
        let mut stored = Vec::new();
        for first in piece.rows.clone().step_by(step) {
            let rows = first..piece.rows.end.min(first + step);
            let mut words = vec![0; rows.len() * row_words];
            stored.resize(rows.len() * row_bytes, 0);
            read(rows, &mut stored).map_err(BackendError::Read)?;
            let pairs = stored.par_chunks(row_bytes).zip(words.par_chunks_mut(row_words));
            pairs.for_each(|(stored, row)| self.format.repack(stored, self.shape.columns, row));
            let offset = self.offset(piece, first);
            device.queue.write_buffer(&piece.chunk.buffer, offset, bytemuck::cast_slice(&words));
            // Without this wait, the whole model would queue up in the host's memory.
            device.wait(device.queue.submit([]))?;
        }
        Ok(())
    }
}
