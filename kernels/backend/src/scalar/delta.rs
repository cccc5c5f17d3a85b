//! The gated delta rule, a token, a head and an element of its values at a time.

use crate::arithmetic::{DeltaGates, convolve, dot_float};
use crate::{DeltaInputs, DeltaShape, Span};

use super::Matrix;

/// One sequence's state.
#[derive(Clone, Debug, Default)]
struct Slot {
    /// The inputs of the tokens that the next convolution spans.
    history: Vec<Vec<f32>>,
    /// For each element of each value head, a weight for each element of a key.
    memories: Vec<Vec<f32>>,
}

/// One layer's slots.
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
        let (Slot { history, memories }, start) = (&self.slots[slot as usize], values.len());
        values.extend(memories.iter().chain(history).flatten());
        values.resize(start + self.shape.state_len(), 0.0);
    }

    pub(super) fn write(&mut self, slot: u32, values: &[f32]) {
        let DeltaShape { value_heads, key_size, value_size, .. } = self.shape;
        let (memories, history) = values.split_at(value_heads * value_size * key_size);
        let rows = |values: &[f32], len| values.chunks(len).map(<[f32]>::to_vec).collect();
        let (memories, history) = (rows(memories, key_size), rows(history, self.shape.channels()));
        self.slots[slot as usize] = Slot { history, memories };
    }

    pub(super) fn run(
        &mut self,
        span: Span<'_>,
        inputs: &DeltaInputs<'_, Matrix>,
    ) -> Vec<Vec<f32>> {
        let shape = self.shape;
        let DeltaShape { key_heads, value_heads, key_size, value_size, taps } = shape;
        let mut slot = match span.position {
            0 => Slot {
                history: vec![vec![0.0; shape.channels()]; taps - 1],
                memories: vec![vec![0.0; key_size]; value_heads * value_size],
            },
            _ => self.slots[span.slots.from as usize].clone(),
        };
        let (weights, decay) = (inputs.convolution.0.concat(), &inputs.decay.0);
        let token = |row: usize| {
            let mut mixed = vec![0.0; shape.channels()];
            slot.history.push(inputs.mixed.0[row].clone());
            convolve(shape, &weights, slot.history.iter().map(Vec::as_slice), &mut mixed);
            slot.history.remove(0);
            let element = |(index, memory): (usize, &mut Vec<f32>)| {
                let head = index / value_size;
                let query = &mixed[head % key_heads * key_size..];
                let key = &query[key_heads * key_size..];
                let alpha = inputs.alphas.0[row][head] + decay[1][head];
                let gates = DeltaGates::new(decay[0][head], alpha, inputs.betas.0[row][head]);
                update(memory, query, key, mixed[2 * key_heads * key_size + index], gates)
            };
            slot.memories.iter_mut().enumerate().map(element).collect()
        };
        let outputs = span.rows.map(token).collect();
        self.slots[span.slots.to as usize] = slot;
        outputs
    }
}

fn update(memory: &mut [f32], query: &[f32], key: &[f32], value: f32, gates: DeltaGates) -> f32 {
    let change = dot_float(memory, key).mul_add(-gates.keep, value) * gates.write;
    for (weight, key) in memory.iter_mut().zip(key) {
        *weight = key.mul_add(change, *weight * gates.keep);
    }
    dot_float(memory, query)
}
