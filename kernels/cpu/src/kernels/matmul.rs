//! Multiplies a weight's panels by any number of rows, into a tile of the output.

use std::marker::PhantomData;

use covey_backend::Combine;
use covey_backend::arithmetic::FloatType;

use super::batch::{Batch, Batching, Unpack};
use super::float::{self, Bf16, Element, F16, F32};
use super::{Operand, RegisterTileWork, Scratch, Sums, grid, in_register_tiles, quantized};
use crate::pool::Tile;
use crate::simd::MAX_WIDTH;
use crate::weight::grid_layout::{ConstGrid, PerGrid};
use crate::weight::layout::{ConstLayout, Layout, PerLayout};
use crate::weight::{PanelFormat, Weight};

/// The most streams in which a tile's weights are read at once.
const MAX_STREAMS: usize = 4;
/// Shorter streams end before the CPU's own prefetchers have found them.
const MIN_STREAM_BYTES: usize = 16 << 10;

pub fn multiply<S: Batching>(
    simd: S,
    weight: &Weight,
    input: Operand<'_>,
    combine: Combine,
    tile: &mut Tile<'_, f32>,
    scratch: &mut Scratch,
) {
    assert_eq!(input.columns, weight.shape.columns, "the input fits the weight");
    let first_row = tile.columns().start % weight.shape.rows;
    if const { S::READS_IN_STREAMS }
        && let PanelFormat::Planes(ty) = weight.format
        && tile.rows().len() == 1
    {
        let panels = tile.columns().len().div_ceil(2 * S::WIDTH);
        let bytes = panels * weight.panel(first_row).len();
        let streams = (bytes / MIN_STREAM_BYTES).min(panels).min(MAX_STREAMS);
        if streams > 1 {
            let stream_columns = panels.div_ceil(streams) * 2 * S::WIDTH;
            let product = StreamedProduct { simd, weight, input, combine, tile, stream_columns };
            return Layout::specialise(ty, product);
        }
    }
    let mut batch = weight
        .format
        .quant_type()
        .and_then(|ty| Batch::new(simd, ty, input, tile.rows(), &mut scratch.batch));
    for column in (0..tile.columns().len()).step_by(2 * S::WIDTH) {
        let panel = weight.panel(first_row + column);
        let bias = weight.bias.get(first_row + column..).unwrap_or_default();
        let product = PanelProduct { simd, panel, bias, input, combine, tile, column };
        match weight.format {
            PanelFormat::Planes(ty) => Layout::specialise(ty, (product, batch.as_mut())),
            PanelFormat::Grid(layout) => layout.specialise((product, batch.as_mut())),
            PanelFormat::Float(FloatType::F32) => product.run_float::<F32>(),
            PanelFormat::Float(FloatType::F16) => product.run_float::<F16>(),
            PanelFormat::Float(FloatType::BF16) => product.run_float::<Bf16>(),
        }
    }
}

/// The product of one row of input with a tile's panels, which memory bounds. The panels are cut
/// into a few consecutive runs, and those are read side by side.
struct StreamedProduct<'a, 't, S> {
    simd: S,
    weight: &'a Weight,
    input: Operand<'a>,
    combine: Combine,
    tile: &'a mut Tile<'t, f32>,
    /// The number of the tile's columns in a run. The last run may have fewer.
    stream_columns: usize,
}

impl<S: Batching> PerLayout for StreamedProduct<'_, '_, S> {
    fn with<L: ConstLayout>(self) {
        let Self { simd, weight, input, combine, tile, stream_columns } = self;
        let first_row = tile.columns().start % weight.shape.rows;
        let row = tile.rows().start;
        let blocks = input.quantized_row(row);
        compiled!(simd, {
            for first in (0..stream_columns).step_by(2 * S::WIDTH) {
                let columns = (first..tile.columns().len()).step_by(stream_columns);
                let mut panels = [&[][..]; MAX_STREAMS];
                for (panel, column) in panels.iter_mut().zip(columns.clone()) {
                    *panel = weight.panel(first_row + column);
                }
                let panels = &panels[..columns.len()];
                let mut sums = [[[simd.splat(0.0); 2]]; MAX_STREAMS];
                quantized::multiply_together::<S, L>(simd, panels, blocks, &mut sums);
                for ((column, panel), sums) in columns.zip(panels).zip(sums) {
                    let bias = weight.bias.get(first_row + column..).unwrap_or_default();
                    PanelProduct { simd, panel, bias, input, combine, tile, column }
                        .write(row, sums);
                }
            }
        });
    }
}

/// One panel's product, which goes to the tile from `column` on.
struct PanelProduct<'a, 't, S> {
    simd: S,
    panel: &'a [u8],
    bias: &'a [f32],
    input: Operand<'a>,
    combine: Combine,
    tile: &'a mut Tile<'t, f32>,
    column: usize,
}

struct Quantized<'a, 't, S, L>(PanelProduct<'a, 't, S>, PhantomData<L>);
struct Grid<'a, 't, S, G>(PanelProduct<'a, 't, S>, PhantomData<G>);
struct Floats<'a, 't, S, E>(PanelProduct<'a, 't, S>, PhantomData<E>);

impl<S: Batching> PerLayout for (PanelProduct<'_, '_, S>, Option<&mut Batch<'_, S>>) {
    fn with<L: ConstLayout>(self) {
        let (product, batch) = self;
        match batch {
            Some(batch) => product.run_batch(batch, |simd, panel, first, records| {
                compiled!(simd, quantized::unpack::<S, L>(simd, panel, first, records))
            }),
            None => {
                let rows = product.tile.rows();
                in_register_tiles(product.simd, rows, &mut Quantized(product, PhantomData::<L>));
            }
        }
    }
}

impl<S: Batching> PerGrid for (PanelProduct<'_, '_, S>, Option<&mut Batch<'_, S>>) {
    fn with<G: ConstGrid>(self) {
        let (product, batch) = self;
        match batch {
            Some(batch) => product.run_batch(batch, |simd, panel, first, records| {
                compiled!(simd, grid::unpack::<S, G>(simd, panel, first, records))
            }),
            None => {
                // Larger register tiles would gain little on a batch, for much more code.
                let simd = product.simd;
                let mut rows = product.tile.rows();
                let mut work = Grid(product, PhantomData::<G>);
                while const { S::TILE_ROWS >= 2 } && rows.len() >= 2 {
                    compiled!(simd, work.with::<2>(rows.start));
                    rows.start += 2;
                }
                for row in rows {
                    compiled!(simd, work.with::<1>(row));
                }
            }
        }
    }
}

impl<S: Batching> PanelProduct<'_, '_, S> {
    fn run_batch(mut self, batch: &mut Batch<'_, S>, unpack: Unpack<S>) {
        let simd = self.simd;
        // The outputs lie far apart, and stores that miss the cache would hold up the next panel's.
        for row in self.tile.rows() {
            simd.prefetch(self.tile.row(row)[self.column..].as_ptr().cast());
        }
        let sums = batch.multiply(self.panel, unpack);
        compiled!(simd, {
            for (row, sums) in self.tile.rows().zip(sums.chunks_exact(2 * S::WIDTH)) {
                self.write(row, [[simd.load(sums), simd.load(&sums[S::WIDTH..])]]);
            }
        });
    }

    fn run_float<E: Element>(self) {
        in_register_tiles(self.simd, self.tile.rows(), &mut Floats(self, PhantomData::<E>));
    }

    /// Adds the bias to the sums of the rows from `first` on, and combines them with the output.
    #[inline(always)]
    fn write<const T: usize>(&mut self, first: usize, sums: Sums<S, T>) {
        let simd = self.simd;
        let combine = self.combine;
        for (row, mut sums) in (first..).zip(sums) {
            if !self.bias.is_empty() {
                unrolled!(half in [0, 1] {
                    sums[half] = simd.add(sums[half], simd.load(&self.bias[half * S::WIDTH..]));
                });
            }
            let outputs = &mut self.tile.row(row)[self.column..];
            if outputs.len() < 2 * S::WIDTH {
                let mut results = [0.0; 2 * MAX_WIDTH];
                simd.store(sums[0], &mut results);
                simd.store(sums[1], &mut results[S::WIDTH..]);
                super::Kernels::combine(&simd, combine, &results, outputs);
                continue;
            }
            unrolled!(half in [0, 1] {
                let outputs = &mut outputs[half * S::WIDTH..];
                let combined = match combine {
                    Combine::Replace => sums[half],
                    Combine::Add { scale } => {
                        simd.mul_add(sums[half], simd.splat(scale), simd.load(outputs))
                    }
                };
                simd.store(combined, outputs);
            });
        }
    }
}

impl<S: Batching, L: ConstLayout> RegisterTileWork for Quantized<'_, '_, S, L> {
    #[inline(always)]
    fn with<const T: usize>(&mut self, first: usize) {
        let PanelProduct { simd, panel, input, .. } = self.0;
        let mut rows = [&[][..]; T];
        for (index, row) in (first..).zip(&mut rows) {
            *row = input.quantized_row(index);
        }
        self.0.write(first, quantized::multiply::<S, L, T>(simd, panel, rows));
    }
}

impl<S: Batching, G: ConstGrid> RegisterTileWork for Grid<'_, '_, S, G> {
    #[inline(always)]
    fn with<const T: usize>(&mut self, first: usize) {
        let PanelProduct { simd, panel, input, .. } = self.0;
        let mut rows = [&[][..]; T];
        for (index, row) in (first..).zip(&mut rows) {
            *row = input.quantized_row(index);
        }
        self.0.write(first, grid::multiply::<S, G, T>(simd, panel, rows));
    }
}

impl<S: Batching, E: Element> RegisterTileWork for Floats<'_, '_, S, E> {
    #[inline(always)]
    fn with<const T: usize>(&mut self, first: usize) {
        let PanelProduct { simd, panel, input, .. } = self.0;
        let mut rows = [&[][..]; T];
        for (index, row) in (first..).zip(&mut rows) {
            *row = input.float_row(index);
        }
        let zeros = [[simd.splat(0.0); 2]; T];
        self.0.write(first, float::multiply::<S, E, T>(simd, panel, 2 * S::WIDTH, rows, zeros));
    }
}
