//! Matrix products on the thread pool, which are split into tiles of their output.

use covey_backend::arithmetic::BLOCK;
use covey_backend::{Combine, Projection, WeightShape};

use crate::kernels::{Operand, OperandId, Q8Block};
use crate::matrix::{Aligned, Matrix};
use crate::pool::{Bands, Grid};
use crate::weight::Weight;
use crate::workers::Workers;

/// At most this many input rows pass over a panel before the next panel is read, so that they stay
/// in the L2 cache.
pub const BAND_ROWS: usize = 128;
/// A tile's width is a multiple of this, which gives whole cache lines, and whole panels on every
/// instruction set.
const TILE_STEP: usize = 32;
/// Wide tiles read weights in long streams, and many tiles let threads finish together.
const MAX_TILE_COLUMNS: usize = 1024;
const TILES_PER_THREAD: usize = 12;
/// At most this many projections of one input share a job.
const MAX_FUSED_PROJECTIONS: usize = 4;

/// The scratch space that matrix products reuse from call to call.
#[derive(Default)]
pub struct Buffers {
    /// The input as int8 blocks.
    pub quantized: Aligned<Q8Block>,
    /// The bands of row-wise passes, such as quantization.
    pub passes: Bands,
    bands: Bands,
}

impl Workers<'_> {
    /// Cuts an output matrix into tiles that suit the number of threads.
    pub fn grid<'a>(
        &self,
        values: &'a mut [f32],
        columns: usize,
        bands: &'a Bands,
    ) -> Grid<'a, f32> {
        let even = match self.pool.threads() {
            1 => MAX_TILE_COLUMNS,
            threads => columns * bands.len() / (threads * TILES_PER_THREAD),
        };
        Grid::new(
            values,
            columns,
            bands,
            (even / TILE_STEP * TILE_STEP).clamp(TILE_STEP, MAX_TILE_COLUMNS),
        )
    }

    /// Makes a matrix ready to be multiplied, which quantizes it to int8 if `is_quantized`.
    pub fn operand<'a>(
        &mut self,
        floats: &'a Matrix,
        is_quantized: bool,
        bands: &mut Bands,
        quantized: &'a mut Aligned<Q8Block>,
    ) -> Operand<'a> {
        let kernels = self.kernels;
        let blocks = if is_quantized { floats.columns / BLOCK } else { 0 };
        self.each_row(bands, quantized.reset(floats.rows * blocks), blocks, |row, inputs, _| {
            kernels.quantize(floats.row(row), inputs);
        });
        Operand {
            id: OperandId::unique(),
            floats,
            quantized,
            sources: None,
            first_column: 0,
            columns: floats.columns,
        }
    }

    pub fn matmul(
        &mut self,
        buffers: &mut Buffers,
        input: &Matrix,
        projections: &mut [Projection<'_, Weight, Matrix>],
    ) {
        let is_quantized = projections.iter().any(|projection| projection.weight.is_quantized());
        let operand =
            self.operand(input, is_quantized, &mut buffers.passes, &mut buffers.quantized);
        let kernels = self.kernels;
        let bands = buffers.bands.even(input.rows, BAND_ROWS);
        for projections in projections.chunks_mut(MAX_FUSED_PROJECTIONS) {
            let mut parts = [const { None }; MAX_FUSED_PROJECTIONS];
            let mut items = 0;
            for (part, Projection { weight, combine, output }) in parts.iter_mut().zip(projections)
            {
                let values = output.prepare(*combine, input.rows, weight.shape.rows);
                let grid = self.grid(values, weight.shape.rows, bands).after(items);
                items = grid.items();
                *part = Some((grid, *weight, *combine));
            }
            self.pool.run(items, &|item, scratch| {
                if let Some((grid, weight, combine)) =
                    parts.iter().flatten().find(|(grid, ..)| grid.has(item))
                {
                    let tile = &mut grid.tile(item);
                    kernels.multiply(weight, operand, *combine, tile, scratch);
                }
            });
        }
    }

    pub fn matmul_heads(
        &mut self,
        buffers: &mut Buffers,
        input: &Matrix,
        weights: &[Weight],
        output: &mut Matrix,
    ) {
        let is_quantized = weights[0].is_quantized();
        let WeightShape { rows, columns, .. } = weights[0].shape;
        assert_eq!(input.columns, weights.len() * columns, "each head has a weight");
        let operand =
            self.operand(input, is_quantized, &mut buffers.passes, &mut buffers.quantized);
        let kernels = self.kernels;
        let bands = buffers.bands.even(input.rows, BAND_ROWS);
        let width = weights.len() * rows;
        let grid = Grid::new(output.reset(input.rows, width), width, bands, rows);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let head = tile.columns().start / rows;
            let operand = Operand { first_column: head * columns, columns, ..operand };
            kernels.multiply(&weights[head], operand, Combine::Replace, &mut tile, scratch);
        });
    }
}
