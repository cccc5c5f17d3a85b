//! Gated MLPs and mixtures of experts on the thread pool. A dense MLP is a mixture with one group.

use covey_backend::{Combine, FeedForward};

use crate::kernels::Operand;
use crate::matmul::{self, BAND_ROWS};
use crate::matrix::Matrix;
use crate::pool::Bands;
use crate::routes::Routes;
use crate::weight::Weight;
use crate::workers::Workers;

/// The activations between the phases of an MLP, which are reused from call to call.
#[derive(Default)]
pub struct Buffers {
    gates: Matrix,
    intermediate: Matrix,
    /// The experts' unweighted outputs, in the order of the grouped rows.
    results: Matrix,
    groups: Groups,
}

/// A layer's experts, and those that each row has chosen.
pub struct RoutedExperts<'a> {
    pub routes: &'a Routes,
    pub experts: &'a [FeedForward<Weight>],
}

/// Rows that are grouped by the MLP that they go through, so that each MLP is read once.
#[derive(Default)]
struct Groups {
    bands: Bands,
    /// The index of each band's MLP.
    mlps: Vec<usize>,
    /// Whether the rows are gathered through `sources`, rather than taken in order.
    is_gathered: bool,
    /// The input row behind each grouped row.
    sources: Vec<u32>,
    /// The grouped row of each of the router's choices.
    grouped_rows: Vec<usize>,
    cursors: Vec<usize>,
}

impl Groups {
    /// Sends every row through MLP 0.
    fn dense(&mut self, rows: usize) {
        self.is_gathered = false;
        self.mlps.clear();
        self.mlps.resize(self.bands.even(rows, BAND_ROWS).len(), 0);
    }

    /// Groups the router's choices by expert, with a counting sort.
    fn by_expert(&mut self, routes: &Routes, experts: usize) {
        self.dense(0);
        self.is_gathered = true;
        self.cursors.clear();
        self.cursors.resize(experts, 0);
        for route in &routes.choices {
            self.cursors[route.expert as usize] += 1;
        }
        for (expert, cursor) in self.cursors.iter_mut().enumerate() {
            let rows = std::mem::replace(cursor, self.bands.rows());
            self.bands.push(rows, BAND_ROWS);
            self.mlps.resize(self.bands.len(), expert);
        }
        self.sources.resize(routes.choices.len(), 0);
        self.grouped_rows.clear();
        for (choice, route) in routes.choices.iter().enumerate() {
            let cursor = &mut self.cursors[route.expert as usize];
            self.sources[*cursor] = (choice / routes.top_k) as u32;
            self.grouped_rows.push(*cursor);
            *cursor += 1;
        }
    }
}

impl Workers<'_> {
    pub fn feed_forward(
        &mut self,
        shared: &mut matmul::Buffers,
        buffers: &mut Buffers,
        input: &Matrix,
        mlp: &FeedForward<Weight>,
        combine: Combine,
        output: &mut Matrix,
    ) {
        buffers.groups.dense(input.rows);
        self.run_groups(shared, buffers, input, std::slice::from_ref(mlp), combine, output);
    }

    pub fn experts(
        &mut self,
        shared: &mut matmul::Buffers,
        buffers: &mut Buffers,
        input: &Matrix,
        RoutedExperts { routes, experts }: RoutedExperts<'_>,
        combine: Combine,
        output: &mut Matrix,
    ) {
        assert_eq!(input.rows * routes.top_k, routes.choices.len(), "each row has its routes");
        buffers.groups.by_expert(routes, experts.len());
        let mut results = std::mem::take(&mut buffers.results);
        self.run_groups(shared, buffers, input, experts, Combine::Replace, &mut results);

        let grouped_rows = &buffers.groups.grouped_rows;
        let result = |choice: usize| results.row(grouped_rows[choice]);
        self.combine_experts(&mut shared.passes, routes, result, combine, output);
        buffers.results = results;
    }

    /// Sums each token's weighted expert outputs in the router's order. `result` returns the output
    /// of one choice.
    pub fn combine_experts<'r>(
        &mut self,
        passes: &mut Bands,
        routes: &Routes,
        result: impl Fn(usize) -> &'r [f32] + Sync,
        combine: Combine,
        output: &mut Matrix,
    ) {
        let kernels = self.kernels;
        let columns = result(0).len();
        let values = output.prepare(combine, routes.choices.len() / routes.top_k, columns);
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

    /// Runs each band of the grouped rows through its MLP.
    fn run_groups(
        &mut self,
        matmul::Buffers { quantized, passes, .. }: &mut matmul::Buffers,
        Buffers { gates, intermediate, groups, .. }: &mut Buffers,
        input: &Matrix,
        mlps: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Matrix,
    ) {
        let kernels = self.kernels;
        let rows = groups.bands.rows();
        let used = || groups.mlps.iter().map(|&index| &mlps[index]);
        let is_quantized = used().any(|used| used.gate.is_quantized() || used.up.is_quantized());
        let sources = groups.is_gathered.then_some(&groups.sources[..]);
        let operand = Operand { sources, ..self.operand(input, is_quantized, passes, quantized) };
        let columns = mlps[0].gate.shape.rows;
        // The gate and up projections are separate items, so that a thread reads each weight in one
        // stream.
        let gate_grid = self.grid(gates.reset(rows, columns), columns, &groups.bands);
        let up_grid = self
            .grid(intermediate.reset(rows, columns), columns, &groups.bands)
            .after(gate_grid.items());
        self.pool.run(up_grid.items(), &|item, scratch| {
            let is_gate = gate_grid.has(item);
            let mut tile = if is_gate { &gate_grid } else { &up_grid }.tile(item);
            let FeedForward { gate, up, .. } = &mlps[groups.mlps[tile.band()]];
            let weight = if is_gate { gate } else { up };
            kernels.multiply(weight, operand, Combine::Replace, &mut tile, scratch);
        });
        let activation = mlps[0].activation;
        self.each_row(passes, &mut intermediate.values, columns, |row, ups, _| {
            kernels.gate(activation, gates.row(row), ups)
        });

        let is_quantized = used().any(|used| used.down.is_quantized());
        let operand = self.operand(intermediate, is_quantized, passes, quantized);
        let columns = mlps[0].down.shape.rows;
        let values = output.prepare(combine, rows, columns);
        let grid = self.grid(values, columns, &groups.bands);
        self.pool.run(grid.items(), &|item, scratch| {
            let mut tile = grid.tile(item);
            let down = &mlps[groups.mlps[tile.band()]].down;
            kernels.multiply(down, operand, combine, &mut tile, scratch);
        });
    }
}
