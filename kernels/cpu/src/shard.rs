//! What only a rank of a tensor group asks of the CPU: half of a mixture of experts at a time, and
//! weights read into the cache while it waits.

use covey_backend::{Combine, GroupedRows};

use crate::kernels::Operand;
use crate::matmul::{self, BAND_ROWS};
use crate::matrix::{LINE_BYTES, Matrix};
use crate::pool::Bands;
use crate::weight::Weight;
use crate::workers::Workers;

/// A core reads this much from memory in about 2 µs, which is how late it may notice a reply.
const PREFETCH_BYTES: usize = 32 << 10;

/// The scratch space of a grouped product.
#[derive(Default)]
pub struct Buffers {
    bands: Bands,
    /// The index of each band's weight.
    weights: Vec<usize>,
}

impl Workers<'_> {
    pub fn matmul_groups(
        &mut self,
        matmul::Buffers { quantized, passes, .. }: &mut matmul::Buffers,
        Buffers { bands, weights }: &mut Buffers,
        input: &Matrix,
        GroupedRows { sources, groups, weight }: GroupedRows<'_, Weight>,
        output: &mut Matrix,
    ) {
        bands.clear();
        weights.clear();
        for group in groups {
            bands.push(group.rows, BAND_ROWS);
            weights.resize(bands.len(), group.weight);
        }
        let first = weight(weights[0]);
        let columns = first.shape.rows;
        let kernels = self.kernels;
        let operand = self.operand(input, first.is_quantized(), passes, quantized);
        let operand = Operand { sources, ..operand };
        let grid = self.grid(output.reset(bands.rows(), columns), columns, bands);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let weight = weight(weights[tile.band()]);
            kernels.multiply(weight, operand, Combine::Replace, &mut tile, scratch);
        });
    }
}

/// Reads a byte of each cache line of one piece of a weight, and says whether there is such a piece.
pub fn prefetch(weight: &Weight, piece: usize) -> bool {
    let Some(bytes) = weight.bytes().chunks(PREFETCH_BYTES).nth(piece) else { return false };
    std::hint::black_box(bytes.iter().step_by(LINE_BYTES).fold(0, |all, byte| all ^ byte));
    true
}
