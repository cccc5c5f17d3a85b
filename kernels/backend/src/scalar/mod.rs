//! The reference backend: one thread, the file's own layout, and the obvious loops.

mod attention;
mod delta;
mod packed;
#[cfg(test)]
mod tests;
mod weight;

use self::attention::Pages;
use self::delta::States;
use self::packed::{PackedPages, PackedTable};
use self::weight::Weight;
use crate::arithmetic::{Encoding, activate, apply_rope, rms_norm, select_experts, soft_cap};
use crate::{
    Activation, Attention, Backend, BackendError, Batch, Combine, DeltaInputs, DeltaShape,
    FeedForward, KvShape, Packed, PackedShape, Projection, Rope, Route, Router, RouterVectors,
    RowReader, WeightShape,
};

/// The slow backend that defines every CPU backend's bits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scalar;

/// A matrix of activations, with one row for each token.
#[derive(Debug, Default)]
pub struct Matrix(Vec<Vec<f32>>);

impl Matrix {
    fn combine(&mut self, combine: Combine, results: Vec<Vec<f32>>) {
        if combine == Combine::Replace {
            self.0 = results;
            return;
        }
        assert!(self.0.iter().map(Vec::len).eq(results.iter().map(Vec::len)), "shapes differ");
        for (output, &result) in self.0.iter_mut().flatten().zip(results.iter().flatten()) {
            *output = combine.apply(result, *output);
        }
    }
}

fn run_mlp(mlp: &FeedForward<Weight>, input: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let mut inner = mlp.gate.multiply(input);
    let up = mlp.up.multiply(input);
    for (gate, &up) in inner.iter_mut().flatten().zip(up.iter().flatten()) {
        *gate = activate(mlp.activation, *gate, up);
    }
    mlp.down.multiply(&inner)
}

impl Backend for Scalar {
    type Buffer = Matrix;
    type Weight = Weight;
    type Kv = Pages;
    type PackedKv = PackedPages;
    type States = States;
    type Routes = Vec<Vec<Route>>;

    fn weight_bytes(&self, shape: WeightShape) -> Result<u64, BackendError> {
        Encoding::of(shape).map(|_| (shape.rows * shape.row_bytes()) as u64)
    }

    fn load_weight(
        &self,
        shape: WeightShape,
        read: &mut RowReader<'_>,
    ) -> Result<Weight, BackendError> {
        Weight::load(shape, read)
    }

    fn set_bias(&self, weight: &mut Weight, bias: Vec<f32>) {
        assert_eq!(bias.len(), weight.rows());
        weight.bias = bias;
    }

    fn new_states(&self, shape: DeltaShape, slots: usize) -> Result<States, BackendError> {
        Ok(States::new(shape, slots))
    }

    fn new_kv(&self, shape: KvShape, pages: usize) -> Result<Pages, BackendError> {
        Ok(Pages::new(shape, pages))
    }

    fn new_packed(&self, shape: PackedShape, pages: usize) -> Result<PackedPages, BackendError> {
        Ok(PackedPages { shape, pages: vec![Vec::new(); pages] })
    }

    fn new_buffer(&self) -> Matrix {
        Matrix::default()
    }

    fn upload(&self, values: &[f32], columns: usize, output: &mut Matrix) {
        assert!(values.len().is_multiple_of(columns), "the values are whole rows");
        output.0 = values.chunks(columns).map(<[f32]>::to_vec).collect();
    }

    fn read(&self, input: &Matrix, values: &mut Vec<f32>) {
        *values = input.0.concat();
    }

    fn gather(&self, input: &Matrix, rows: &[u32], output: &mut Matrix) {
        output.0 = rows.iter().map(|&row| input.0[row as usize].clone()).collect();
    }

    fn concat_heads(&self, heads: usize, [first, second]: [&Matrix; 2], output: &mut Matrix) {
        let row = |(first, second): (&Vec<f32>, &Vec<f32>)| {
            let runs = first.chunks(first.len() / heads).zip(second.chunks(second.len() / heads));
            runs.flat_map(|(first, second)| [first, second].concat()).collect()
        };
        output.0 = first.0.iter().zip(&second.0).map(row).collect();
    }

    fn add(&self, input: &Matrix, scale: f32, then: f32, output: &mut Matrix) {
        output.combine(Combine::Add { scale }, input.0.clone());
        for value in output.0.iter_mut().flatten() {
            *value *= then;
        }
    }

    fn gate(&self, activation: Activation, gates: &Matrix, values: &mut Matrix) {
        for (gates, values) in gates.0.iter().zip(&mut values.0) {
            for (value, &gate) in values.iter_mut().zip(gates.iter().cycle()) {
                *value = activate(activation, gate, *value);
            }
        }
    }

    fn soft_cap(&self, cap: f32, values: &mut Matrix) {
        for value in values.0.iter_mut().flatten() {
            *value = soft_cap(cap, *value);
        }
    }

    fn rms_norm(&self, input: &Matrix, gain: &Matrix, epsilon: f32, output: &mut Matrix) {
        let gain = &gain.0[0];
        output.0.clone_from(&input.0);
        for (input, output) in input.0.iter().zip(&mut output.0) {
            assert!(input.len().is_multiple_of(gain.len()), "a row is whole runs of the gain");
            for (input, output) in input.chunks(gain.len()).zip(output.chunks_mut(gain.len())) {
                rms_norm(input, gain, epsilon, output);
            }
        }
    }

    fn matmul(&self, input: &Matrix, projections: &mut [Projection<'_, Weight, Matrix>]) {
        for Projection { weight, combine, output } in projections {
            output.combine(*combine, weight.multiply(&input.0));
        }
    }

    fn matmul_heads(&self, input: &Matrix, weights: &[Weight], output: &mut Matrix) {
        let row = |row: &Vec<f32>| {
            let heads = row.chunks(row.len() / weights.len()).zip(weights);
            heads.flat_map(|(head, weight)| weight.multiply(&[head.to_vec()]).remove(0)).collect()
        };
        output.0 = input.0.iter().map(row).collect();
    }

    fn feed_forward(
        &self,
        input: &Matrix,
        mlp: &FeedForward<Weight>,
        combine: Combine,
        output: &mut Matrix,
    ) {
        output.combine(combine, run_mlp(mlp, &input.0));
    }

    fn rope(&self, rope: &Rope, cos_sin: &Matrix, heads: &mut Matrix) {
        assert_eq!(cos_sin.0.len(), heads.0.len(), "each row has its cosines and sines");
        for (cos_sin, row) in cos_sin.0.iter().zip(&mut heads.0) {
            apply_rope(rope, cos_sin, row);
        }
    }

    fn append_kv(&self, batch: &Batch, keys: &Matrix, values: &Matrix, kv: &mut Pages) {
        for span in batch.spans() {
            for (position, row) in (span.position..).zip(span.rows) {
                kv.store(span.pages, position, &keys.0[row], &values.0[row]);
            }
        }
    }

    fn pack_kv(&self, batch: &Batch, kv: &Pages, packed: Packed<'_, &mut PackedPages>) {
        for (from, to) in batch.filled_pages().zip(packed.batch.filled_pages()) {
            packed.pages.pack(to, |is_key, token, place| kv.element(from, is_key, token, place));
        }
    }

    fn hadamard(&self, size: usize, values: &mut Matrix) {
        for row in &mut values.0 {
            crate::arithmetic::hadamard(size, row);
        }
    }

    fn attention(
        &self,
        attention: Attention,
        batch: &Batch,
        queries: &Matrix,
        (kv, packed): (&Pages, Option<Packed<'_, &PackedPages>>),
        sinks: Option<&Matrix>,
        output: &mut Matrix,
    ) {
        output.0.clear();
        let sinks = sinks.map(|sinks| &sinks.0[0][..]);
        for (index, span) in batch.spans().enumerate() {
            let packed = packed.as_ref().map(|packed| PackedTable {
                pool: packed.pages,
                pages: packed.batch.span(index).pages,
            });
            for (position, row) in (span.position..).zip(span.rows) {
                let queries = &queries.0[row];
                output.0.push(kv.attend(attention, span.pages, packed, position, queries, sinks));
            }
        }
    }

    fn delta_net(
        &self,
        batch: &Batch,
        inputs: &DeltaInputs<'_, Matrix>,
        states: &mut States,
        output: &mut Matrix,
    ) {
        output.0 = batch.spans().flat_map(|span| states.run(span, inputs)).collect();
    }

    fn copy_page(&self, kv: &mut Pages, from: u32, to: u32) {
        kv.copy(from, to);
    }

    fn read_page(&self, kv: &Pages, page: u32, bytes: &mut Vec<u8>) {
        kv.read(page, bytes);
    }

    fn write_page(&self, kv: &mut Pages, page: u32, bytes: &[u8]) {
        kv.write(page, bytes);
    }

    fn read_packed(&self, kv: &PackedPages, page: u32, bytes: &mut Vec<u8>) {
        let end = bytes.len() + kv.shape.page_bytes() as usize;
        bytes.extend(&kv.pages[page as usize]);
        bytes.resize(end, 0);
    }

    fn write_packed(&self, kv: &mut PackedPages, page: u32, bytes: &[u8]) {
        kv.pages[page as usize] = bytes.to_vec();
    }

    fn read_slot(&self, states: &States, slot: u32, values: &mut Vec<f32>) {
        states.read(slot, values);
    }

    fn write_slot(&self, states: &mut States, slot: u32, values: &[f32]) {
        states.write(slot, values);
    }

    fn route(
        &self,
        router: Router,
        rows: RouterVectors<&Matrix>,
        logits: &Matrix,
        routes: &mut Vec<Vec<Route>>,
    ) {
        *routes = vec![Vec::new(); logits.0.len()];
        for (logits, routes) in logits.0.iter().zip(routes) {
            select_experts(router, rows.map(|row| &row.0[0][..]), logits, &mut Vec::new(), routes);
        }
    }

    fn read_routes(&self, routes: &Vec<Vec<Route>>, choices: &mut Vec<Route>) {
        *choices = routes.concat();
    }

    fn experts(
        &self,
        input: &Matrix,
        routes: &Vec<Vec<Route>>,
        experts: &[FeedForward<Weight>],
        combine: Combine,
        output: &mut Matrix,
    ) {
        assert_eq!(input.0.len(), routes.len(), "each row has its routes");
        let mut results = Vec::new();
        for (row, routes) in input.0.chunks(1).zip(routes) {
            for route in routes {
                results.extend(run_mlp(&experts[route.expert as usize], row).concat());
            }
        }
        self.combine_experts(routes, &results, combine, output);
    }

    fn combine_experts(
        &self,
        routes: &Vec<Vec<Route>>,
        results: &[f32],
        combine: Combine,
        output: &mut Matrix,
    ) {
        let columns = results.len() / routes.concat().len();
        let mut totals = vec![vec![0.0; columns]; routes.len()];
        let mut results = results.chunks(columns);
        for (routes, sums) in routes.iter().zip(&mut totals) {
            for (route, result) in routes.iter().zip(&mut results) {
                for (sum, value) in sums.iter_mut().zip(result) {
                    *sum = value.mul_add(route.weight, *sum);
                }
            }
        }
        output.combine(combine, totals);
    }
}
