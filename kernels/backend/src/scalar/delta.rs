//! The gated delta rule, computed for one token, head and value element at a time.

use crate::arithmetic::{DeltaGates, causal_conv, dot_float};
use crate::{DeltaInputs, DeltaShape, Span};

use super::Matrix;

/// The recurrent state of one sequence.
#[derive(Clone, Debug, Default)]
struct Slot {
    /// The inputs of the earlier tokens that the next convolution spans.
    history: Vec<Vec<f32>>,
    /// The recurrent matrices. Each element of each value head has a row, with a weight for each
    /// element of a key.
    matrices: Vec<Vec<f32>>,
    /// The undo log: the inputs, betas and alphas of the tokens that `history` and `matrices` do
    /// not include yet.
    log: Vec<Vec<f32>>,
}

/// One layer's pool of recurrent states.
#[derive(Debug)]
pub struct States {
    shape: DeltaShape,
    slots: Vec<Slot>,
}

impl States {
    pub(super) fn new(shape: DeltaShape, slots: usize) -> Self {
        Self { shape, slots: vec![Slot::default(); slots] }
    }

    pub(super) fn read(&self, slot: u32, values: &mut Vec<f32>) {
        let Slot { history, matrices, log } = &self.slots[slot as usize];
        let start = values.len();
        values.extend(matrices.iter().chain(history).chain(log).flatten());
        values.resize(start + self.shape.state_len(), 0.0);
    }

    pub(super) fn write(&mut self, slot: u32, values: &[f32]) {
        let DeltaShape { value_heads, key_size, value_size, .. } = self.shape;
        let (matrices, rest) = values.split_at(value_heads * value_size * key_size);
        let (history, log) = rest.split_at((self.shape.taps - 1) * self.shape.channels());
        let rows = |values: &[f32], len| values.chunks(len).map(<[f32]>::to_vec).collect();
        let matrices = rows(matrices, key_size);
        let history = rows(history, self.shape.channels());
        self.slots[slot as usize] =
            Slot { history, matrices, log: rows(log, self.shape.logged_len()) };
    }

    pub(super) fn run(
        &mut self,
        span: Span<'_>,
        inputs: &DeltaInputs<'_, Matrix>,
    ) -> Vec<Vec<f32>> {
        let shape = self.shape;
        let DeltaShape { value_heads, key_size, value_size, taps, .. } = shape;
        let mut slot = match span.position {
            0 => Slot {
                history: vec![vec![0.0; shape.channels()]; taps - 1],
                matrices: vec![vec![0.0; key_size]; value_heads * value_size],
                log: Vec::new(),
            },
            _ => self.slots[span.slots.from as usize].clone(),
        };
        let log_entry = |row: usize| {
            [inputs.qkv, inputs.betas, inputs.alphas].map(|input| &input.0[row][..]).concat()
        };
        let replayed = span.slots.replayed as usize;
        let mut tokens = std::mem::take(&mut slot.log);
        tokens.resize(replayed, vec![0.0; shape.logged_len()]);
        tokens.extend(span.rows.map(log_entry));
        let log = tokens.split_off(tokens.len() - span.slots.undoable as usize);
        let mut outputs: Vec<_> =
            tokens.iter().map(|token| slot.advance(shape, inputs, token)).collect();
        let mut ahead = slot.clone();
        outputs.extend(log.iter().map(|token| ahead.advance(shape, inputs, token)));
        self.slots[span.slots.to as usize] = Slot { log, ..slot };
        outputs.split_off(replayed)
    }
}

impl Slot {
    /// Advances the state by one token, and returns the token's output.
    fn advance(
        &mut self,
        shape: DeltaShape,
        inputs: &DeltaInputs<'_, Matrix>,
        token: &[f32],
    ) -> Vec<f32> {
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = shape;
        let weights = inputs.convolution.0.concat();
        let decay = &inputs.decay.0;
        let (qkv, gates) = token.split_at(shape.channels());
        let (betas, alphas) = gates.split_at(value_heads);
        let mut convolved = vec![0.0; qkv.len()];
        self.history.push(qkv.to_vec());
        causal_conv(shape, &weights, self.history.iter().map(Vec::as_slice), &mut convolved);
        self.history.remove(0);
        let element = |(index, row): (usize, &mut Vec<f32>)| {
            let head = index / value_size;
            let query = &convolved[head % key_heads * key_size..];
            let key = &query[key_heads * key_size..];
            let gates = DeltaGates::new(decay[0][head], alphas[head] + decay[1][head], betas[head]);
            update(row, query, key, convolved[2 * key_heads * key_size + index], gates)
        };
        self.matrices.iter_mut().enumerate().map(element).collect()
    }
}

/// Applies the delta rule to one row of a recurrent matrix, and returns that row's output.
fn update(row: &mut [f32], query: &[f32], key: &[f32], value: f32, gates: DeltaGates) -> f32 {
    let change = dot_float(row, key).mul_add(-gates.decay, value) * gates.beta;
    for (weight, key) in row.iter_mut().zip(key) {
        *weight = key.mul_add(change, *weight * gates.decay);
    }
    dot_float(row, query)
}
