//! The thread pool together with the kernels that it runs.

use crate::kernels::{Kernels, Scratch};
use crate::pool::{Bands, Grid, Pool};

/// In a row-wise operation, a thread takes this many rows at once.
const ROWWISE_BAND_ROWS: usize = 8;

/// What an operation needs to run in parallel: the threads, and one instruction set's kernels.
pub struct Workers<'a> {
    pub kernels: &'a dyn Kernels,
    pub pool: &'a mut Pool<Scratch>,
}

impl Workers<'_> {
    /// Calls `work` with the index and the values of each row of a matrix.
    pub fn each_row<T: Send>(
        &mut self,
        bands: &mut Bands,
        values: &mut [T],
        columns: usize,
        work: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let bands = bands.even(values.len().checked_div(columns).unwrap_or(0), ROWWISE_BAND_ROWS);
        let grid = Grid::new(values, columns, bands, columns);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            for row in tile.rows() {
                work(row, tile.row(row), scratch);
            }
        });
    }
}
