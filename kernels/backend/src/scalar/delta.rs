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
    /// The inputs, betas and alphas of the tokens that the rest has not taken in.
    log: Vec<Vec<f32>>,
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
        let Slot { history, memories, log } = &self.slots[slot as usize];
        let start = values.len();
        values.extend(memories.iter().chain(history).chain(log).flatten());
        values.resize(start + self.shape.state_len(), 0.0);
    }

    pub(super) fn write(&mut self, slot: u32, values: &[f32]) {
        let DeltaShape { value_heads, key_size, value_size, .. } = self.shape;
        let (memories, rest) = values.split_at(value_heads * value_size * key_size);
        let (history, log) = rest.split_at((self.shape.taps - 1) * self.shape.channels());
        let rows = |values: &[f32], len| values.chunks(len).map(<[f32]>::to_vec).collect();
        let memories = rows(memories, key_size);
        let history = rows(history, self.shape.channels());
        self.slots[slot as usize] =
            Slot { history, memories, log: rows(log, self.shape.logged_len()) };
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
                memories: vec![vec![0.0; key_size]; value_heads * value_size],
                log: Vec::new(),
            },
            _ => self.slots[span.slots.from as usize].clone(),
        };
        let own = |row: usize| {
            [inputs.qkv, inputs.betas, inputs.alphas].map(|it| &it.0[row][..]).concat()
        };
        let replayed = span.slots.replayed as usize;
        let mut tokens = std::mem::take(&mut slot.log);
        tokens.resize(replayed, vec![0.0; shape.logged_len()]);
        tokens.extend(span.rows.map(own));
        let log = tokens.split_off(tokens.len() - span.slots.undoable as usize);
        let mut outputs: Vec<_> = tokens.iter().map(|it| slot.take_in(shape, inputs, it)).collect();
        let mut ahead = slot.clone();
        outputs.extend(log.iter().map(|token| ahead.take_in(shape, inputs, token)));
        self.slots[span.slots.to as usize] = Slot { log, ..slot };
        outputs.split_off(replayed)
    }
}

impl Slot {
    fn take_in(
        &mut self,
        shape: DeltaShape,
        inputs: &DeltaInputs<'_, Matrix>,
        token: &[f32],
    ) -> Vec<f32> {
        let DeltaShape { key_heads, value_heads, key_size, value_size, .. } = shape;
        let weights = inputs.convolution.0.concat();
        let decay = &inputs.decay.0;
        let (own, gates) = token.split_at(shape.channels());
        let (betas, alphas) = gates.split_at(value_heads);
        let mut mixed = vec![0.0; own.len()];
        self.history.push(own.to_vec());
        convolve(shape, &weights, self.history.iter().map(Vec::as_slice), &mut mixed);
        self.history.remove(0);
        let element = |(index, memory): (usize, &mut Vec<f32>)| {
            let head = index / value_size;
            let query = &mixed[head % key_heads * key_size..];
            let key = &query[key_heads * key_size..];
            let gates = DeltaGates::new(decay[0][head], alphas[head] + decay[1][head], betas[head]);
            update(memory, query, key, mixed[2 * key_heads * key_size + index], gates)
        };
        self.memories.iter_mut().enumerate().map(element).collect()
    }
}

fn update(memory: &mut [f32], query: &[f32], key: &[f32], value: f32, gates: DeltaGates) -> f32 {
    let change = dot_float(memory, key).mul_add(-gates.keep, value) * gates.write;
    for (weight, key) in memory.iter_mut().zip(key) {
        *weight = key.mul_add(change, *weight * gates.keep);
    }
    dot_float(memory, query)
}
