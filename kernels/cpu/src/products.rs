//! Matrix products and feed-forward networks, shared among threads as tiles of their output.

use covey_backend::arithmetic::BLOCK;
use covey_backend::{Combine, FeedForward, Projection, Route, WeightShape};

use crate::kernels::{Input, Kernels, Operand, Scratch};
use crate::matrix::{Aligned, Matrix};
use crate::pool::{Bands, Grid, Pool};
use crate::weight::Weight;

/// The most rows of input that pass a panel before the next is read. They stay in the L2 cache.
const BAND_ROWS: usize = 128;
/// A tile's outputs are a multiple of this: whole panels on every instruction set, and whole cache lines.
const TILE_STEP: usize = 32;
/// Wide tiles read weights in long streams, and many tiles let threads finish together.
const MAX_TILE_COLUMNS: usize = 1024;
const TILES_PER_THREAD: usize = 12;
/// The rows that a thread takes at once in an operation that only passes over them.
pub const PASS_ROWS: usize = 8;
/// The projections that share a job.
const JOINT: usize = 4;

/// The experts chosen for each row.
#[derive(Debug, Default)]
pub struct Routes {
    pub(crate) top_k: usize,
    pub(crate) choices: Vec<Route>,
    pub(crate) scores: Vec<f32>,
}

/// The buffers between the phases of an operation.
#[derive(Default)]
pub struct Buffers {
    quantized: Aligned<Input>,
    gates: Matrix,
    inner: Matrix,
    results: Matrix,
    groups: Groups,
    passes: Bands,
}

/// Rows, grouped by the network that they go through.
#[derive(Default)]
struct Groups {
    bands: Bands,
    /// Of each band.
    networks: Vec<usize>,
    /// The row of input behind each grouped row.
    sources: Vec<u32>,
    /// The grouped row of each choice.
    places: Vec<usize>,
    cursors: Vec<usize>,
}

impl Groups {
    fn of_one(&mut self, rows: usize) {
        self.networks.clear();
        self.networks.resize(self.bands.even(rows, BAND_ROWS).len(), 0);
    }

    fn by_expert(&mut self, routes: &Routes, experts: usize) {
        self.of_one(0);
        self.cursors.clear();
        self.cursors.resize(experts, 0);
        routes.choices.iter().for_each(|route| self.cursors[route.expert as usize] += 1);
        for (expert, cursor) in self.cursors.iter_mut().enumerate() {
            let rows = std::mem::replace(cursor, self.bands.rows());
            self.bands.push(rows, BAND_ROWS);
            self.networks.resize(self.bands.len(), expert);
        }
        self.sources.resize(routes.choices.len(), 0);
        self.places.clear();
        for (choice, route) in routes.choices.iter().enumerate() {
            let cursor = &mut self.cursors[route.expert as usize];
            self.sources[*cursor] = (choice / routes.top_k) as u32;
            self.places.push(*cursor);
            *cursor += 1;
        }
    }
}

/// The threads, and what they run.
pub struct Workers<'a> {
    pub kernels: &'a dyn Kernels,
    pub pool: &'a mut Pool<Scratch>,
}

impl Workers<'_> {
    /// Calls `work` with each row of a matrix and its number.
    pub fn each_row<T: Send>(
        &mut self,
        bands: &mut Bands,
        values: &mut [T],
        columns: usize,
        work: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        let bands = bands.even(values.len().checked_div(columns).unwrap_or(0), PASS_ROWS);
        let grid = Grid::new(values, columns, bands, columns);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            tile.rows().for_each(|row| work(row, tile.row(row), scratch));
        });
    }

    fn grid<'a>(&self, values: &'a mut [f32], columns: usize, bands: &'a Bands) -> Grid<'a, f32> {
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

    fn operand<'a>(
        &mut self,
        floats: &'a Matrix,
        is_quantized: bool,
        bands: &mut Bands,
        quantized: &'a mut Aligned<Input>,
    ) -> Operand<'a> {
        let kernels = self.kernels;
        let blocks = if is_quantized { floats.columns / BLOCK } else { 0 };
        self.each_row(bands, quantized.reset(floats.rows * blocks), blocks, |row, inputs, _| {
            kernels.quantize(floats.row(row), inputs);
        });
        Operand { floats, quantized, sources: None, columns: (0, floats.columns) }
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
        let bands = buffers.groups.bands.even(input.rows, BAND_ROWS);
        for projections in projections.chunks_mut(JOINT) {
            let mut parts = [const { None }; JOINT];
            let mut items = 0;
            for (part, Projection { weight, combine, output }) in parts.iter_mut().zip(projections)
            {
                let values = output.expect(*combine, input.rows, weight.shape.rows);
                let grid = self.grid(values, weight.shape.rows, bands).after(items);
                items = grid.items();
                *part = Some((grid, *weight, *combine));
            }
            self.pool.run(items, &|item, scratch| {
                if let Some((grid, weight, combine)) =
                    parts.iter().flatten().find(|(grid, ..)| grid.has(item))
                {
                    let tile = &mut grid.tile(item);
                    kernels.multiply(weight, operand, *combine, tile, &mut scratch.panel);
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
        let bands = buffers.groups.bands.even(input.rows, BAND_ROWS);
        let width = weights.len() * rows;
        let grid = Grid::new(output.reset(input.rows, width), width, bands, rows);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let head = tile.columns().start / rows;
            let operand = Operand { columns: (head * columns, columns), ..operand };
            kernels.multiply(
                &weights[head],
                operand,
                Combine::Replace,
                &mut tile,
                &mut scratch.panel,
            );
        });
    }

    pub fn feed_forward(
        &mut self,
        buffers: &mut Buffers,
        input: &Matrix,
        network: &FeedForward<Weight>,
        combine: Combine,
        output: &mut Matrix,
    ) {
        buffers.groups.of_one(input.rows);
        self.run_groups(buffers, input, false, std::slice::from_ref(network), combine, output);
    }

    pub fn experts(
        &mut self,
        buffers: &mut Buffers,
        input: &Matrix,
        routes: &Routes,
        experts: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Matrix,
    ) {
        assert_eq!(input.rows * routes.top_k, routes.choices.len(), "each row has its routes");
        buffers.groups.by_expert(routes, experts.len());
        let mut results = std::mem::take(&mut buffers.results);
        self.run_groups(buffers, input, true, experts, Combine::Replace, &mut results);

        let places = &buffers.groups.places;
        let result = |choice: usize| results.row(places[choice]);
        self.mix(&mut buffers.passes, routes, result, combine, output);
        buffers.results = results;
    }

    /// Adds each row's weighted results in router order. `result` gives the row of a choice.
    pub fn mix<'r>(
        &mut self,
        passes: &mut Bands,
        routes: &Routes,
        result: impl Fn(usize) -> &'r [f32] + Sync,
        combine: Combine,
        output: &mut Matrix,
    ) {
        let kernels = self.kernels;
        let columns = result(0).len();
        let values = output.expect(combine, routes.choices.len() / routes.top_k, columns);
        self.each_row(passes, values, columns, |row, output, scratch| {
            let sums = scratch.values.reset(columns);
            sums.fill(0.0);
            for choice in row * routes.top_k..(row + 1) * routes.top_k {
                let scale = routes.choices[choice].weight;
                kernels.combine(Combine::Add { scale }, result(choice), sums);
            }
            kernels.combine(combine, sums, output);
        });
    }

    /// Runs each band of the groups through its network.
    fn run_groups(
        &mut self,
        Buffers { quantized, gates, inner, groups, passes, .. }: &mut Buffers,
        input: &Matrix,
        is_gathered: bool,
        networks: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Matrix,
    ) {
        let kernels = self.kernels;
        let rows = groups.bands.rows();
        let used = || groups.networks.iter().map(|&index| &networks[index]);
        let is_quantized = used().any(|used| used.gate.is_quantized() || used.up.is_quantized());
        let sources = is_gathered.then_some(&groups.sources[..]);
        let operand = Operand { sources, ..self.operand(input, is_quantized, passes, quantized) };
        let columns = networks[0].gate.shape.rows;
        // Gates and ups are items apart, so that a thread reads each weight in one stream.
        let gate_grid = self.grid(gates.reset(rows, columns), columns, &groups.bands);
        let up_grid =
            self.grid(inner.reset(rows, columns), columns, &groups.bands).after(gate_grid.items());
        self.pool.run(up_grid.items(), &|item, scratch| {
            let is_gate = gate_grid.has(item);
            let mut tile = if is_gate { &gate_grid } else { &up_grid }.tile(item);
            let FeedForward { gate, up, .. } = &networks[groups.networks[tile.band()]];
            let weight = if is_gate { gate } else { up };
            kernels.multiply(weight, operand, Combine::Replace, &mut tile, &mut scratch.panel);
        });
        let activation = networks[0].activation;
        self.each_row(passes, &mut inner.values, columns, |row, ups, _| {
            kernels.gate(activation, gates.row(row), ups)
        });

        let is_quantized = used().any(|used| used.down.is_quantized());
        let operand = self.operand(inner, is_quantized, passes, quantized);
        let columns = networks[0].down.shape.rows;
        let values = output.expect(combine, rows, columns);
        let grid = self.grid(values, columns, &groups.bands);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let down = &networks[groups.networks[tile.band()]].down;
            kernels.multiply(down, operand, combine, &mut tile, &mut scratch.panel);
        });
    }
}
