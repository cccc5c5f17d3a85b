use covey_backend::{Attention, Batch, DeltaInputs, DeltaShape, KvShape, KvType, Slots};

use super::*;

/// Two sequences, of which the second starts as a copy of the first's first page.
#[derive(Debug)]
struct Conversation {
    shape: KvShape,
    group: usize,
    /// With one, there are sinks and a cap too.
    window: Option<usize>,
}

impl Trial for Conversation {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let KvShape { heads, key_size, value_size, .. } = self.shape;
        let (mut kv, mut outputs) = (backend.new_kv(self.shape, 7).unwrap(), Vec::new());
        let pages = [[6, 0, 3, 2], [1, 5, 4, 4]];
        // The sequence, position and length of each span.
        let steps: [&[(usize, usize, usize)]; 6] = [
            &[(0, 0, 1)],
            &[(0, 1, 140)],
            &[(0, 141, 243), (1, 100, 29)],
            &[(0, 384, 1)],
            &[(1, 129, 1), (0, 385, 1)],
            &[(0, 250, 9)],
        ];
        for (seed, spans) in (0..).step_by(3).zip(steps) {
            let (mut batch, mut output) = (Batch::default(), backend.new_buffer());
            for &(sequence, position, rows) in spans {
                batch.push(position, rows, &pages[sequence]);
                if position == 100 {
                    backend.copy_page(&mut kv, 6, 1);
                }
            }
            let rows = |seed, columns| noise(seed, batch.rows() * columns);
            let mut values = rows(seed, heads * value_size);
            if batch.rows() == 9 {
                // It must not reach the rows before its own.
                *values.last_mut().unwrap() = f32::INFINITY;
            }
            let values = buffer(backend, &values, heads * value_size);
            let keys = buffer(backend, &rows(seed + 1, heads * key_size), heads * key_size);
            let columns = self.group * heads * key_size;
            let queries = buffer(backend, &rows(seed + 2, columns), columns);
            backend.append_kv(&batch, &keys, &values, &mut kv);
            let (heads, window) = (self.group * heads, self.window);
            let attention =
                Attention { heads, scale: 9.0, window, soft_cap: window.and(Some(20.0)) };
            let sinks = window.map(|_| buffer(backend, &noise(9, heads), heads));
            backend.attention(attention, &batch, &queries, &kv, sinks.as_ref(), &mut output);
            outputs.extend(read(backend, &output));
        }
        outputs
    }
}

#[test]
fn attention_is_the_same_in_any_chunks_groups_and_head_sizes() {
    for (ty, heads, key_size, value_size, group, values_in_keys) in [
        (KvType::F16, 2, 64, 64, 3, false),
        (KvType::F16, 1, 5, 41, 1, false),
        (KvType::F32, 2, 24, 3, 2, true),
        (KvType::F16, 1, 48, 40, 10, true),
    ] {
        let shape = KvShape { ty, heads, key_size, value_size, values_in_keys };
        assert_same_bits(&Conversation { shape, group, window: None });
    }
}

#[test]
fn a_window_may_be_shorter_than_a_register_tile_or_longer_than_a_page() {
    let shape =
        KvShape { ty: KvType::F16, heads: 2, key_size: 8, value_size: 8, values_in_keys: false };
    for (window, group) in [(1, 1), (3, 1), (20, 2), (128, 1), (300, 3)] {
        assert_same_bits(&Conversation { shape, group, window: Some(window) });
    }
}

/// A sequence, and another that branches off from its state.
#[derive(Debug)]
struct Recurrence(DeltaShape);

impl Trial for Recurrence {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let (channels, heads) = (self.0.channels(), self.0.value_heads);
        let (mut states, mut outputs) = (backend.new_states(self.0, 3).unwrap(), Vec::new());
        // The position, length and two slots of each span.
        let steps: [&[(usize, usize, u32, u32)]; 3] =
            [&[(0, 2, 0, 2)], &[(2, 19, 2, 0), (2, 1, 2, 1)], &[(3, 1, 1, 1), (0, 5, 0, 0)]];
        for spans in steps {
            let (mut batch, mut output) = (Batch::default(), backend.new_buffer());
            for &(position, rows, from, to) in spans {
                batch.push_with(position, rows, 0.., Slots { from, to });
            }
            let matrix =
                |seed, rows, columns| buffer(backend, &noise(seed, rows * columns), columns);
            let inputs = DeltaInputs {
                mixed: &matrix(1, batch.rows(), channels),
                betas: &matrix(2, batch.rows(), heads),
                alphas: &matrix(3, batch.rows(), heads),
                convolution: &matrix(4, self.0.taps, channels),
                decay: &matrix(5, 2, heads),
            };
            backend.delta_net(&batch, &inputs, &mut states, &mut output);
            outputs.extend(read(backend, &output));
        }
        outputs
    }
}

#[test]
fn the_delta_rule_is_the_same_at_any_head_size() {
    for (key_size, value_size, taps) in [(32, 64, 4), (5, 41, 2), (17, 3, 1)] {
        assert_same_bits(&Recurrence(DeltaShape {
            key_heads: 2,
            value_heads: 4,
            key_size,
            value_size,
            taps,
        }));
    }
}
