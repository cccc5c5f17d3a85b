use covey_backend::{
    Attention, Batch, Codec, DeltaInputs, DeltaShape, KvFloat, KvShape, Packed, PackedShape, Slots,
};

use super::*;

/// Attention over two sequences, of which the second starts as a copy of the other's first page.
#[derive(Debug)]
struct AttentionCase {
    shape: KvShape,
    group: usize,
    /// The sliding window. A case that has one also has sinks and a soft cap.
    window: Option<usize>,
    codecs: Option<[Codec; 2]>,
}

impl Case for AttentionCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let KvShape { heads, key_size, value_size, .. } = self.shape;
        let mut kv = backend.new_kv(self.shape, 7).unwrap();
        let mut outputs = Vec::new();
        let shape = self.codecs.map(|codecs| PackedShape::new(self.shape, codecs).unwrap());
        let mut packed = shape.map(|shape| backend.new_packed(shape, 7).unwrap());
        let pages = [[6, 0, 3, 2], [1, 5, 4, 4]];
        // Each span is given as its sequence, its position and its length.
        let steps: [&[(usize, usize, usize)]; 7] = [
            &[(0, 0, 1)],
            &[(0, 1, 140)],
            &[(0, 141, 243), (1, 100, 29)],
            &[(0, 384, 1)],
            &[(1, 129, 1), (0, 385, 1)],
            &[(0, 250, 9)],
            &[(0, 258, 150)],
        ];
        for (seed, spans) in (0..).step_by(3).zip(steps) {
            let mut batch = Batch::default();
            let mut output = backend.new_buffer();
            for &(sequence, position, rows) in spans {
                batch.push(position, rows, &pages[sequence]);
                if position == 100 {
                    backend.copy_page(&mut kv, 6, 1);
                }
            }
            let rows = |seed, columns| noise(seed, batch.rows() * columns);
            let mut values = rows(seed, heads * value_size);
            if batch.rows() == 9 && packed.is_none() {
                // The infinity must not reach the rows before its own.
                *values.last_mut().unwrap() = f32::INFINITY;
            }
            let values = buffer(backend, &values, heads * value_size);
            let mut keys = buffer(backend, &rows(seed + 1, heads * key_size), heads * key_size);
            let columns = self.group * heads * key_size;
            let queries = buffer(backend, &rows(seed + 2, columns), columns);
            if let Some(size) = shape.and_then(|shape| shape.keys.rotation()) {
                backend.hadamard(size, &mut keys);
            }
            backend.append_kv(&batch, &keys, &values, &mut kv);
            if let Some(pages) = &mut packed {
                backend.pack_kv(&batch, &kv, Packed { pages, batch: &batch });
            }
            let kv = (&kv, packed.as_ref().map(|pages| Packed { pages, batch: &batch }));
            let heads = self.group * heads;
            let window = self.window;
            let attention =
                Attention { heads, scale: 9.0, window, soft_cap: window.and(Some(20.0)) };
            let sinks = window.map(|_| buffer(backend, &noise(9, heads), heads));
            backend.attention(attention, &batch, &queries, kv, sinks.as_ref(), &mut output);
            outputs.extend(read(backend, &output));
        }
        outputs
    }
}

#[test]
fn attention_is_the_same_in_any_chunks_groups_and_head_sizes() {
    for (ty, heads, key_size, value_size, group, values_in_keys) in [
        (KvFloat::F16, 2, 64, 64, 3, false),
        (KvFloat::F16, 1, 5, 41, 1, false),
        (KvFloat::F32, 2, 24, 3, 2, true),
        (KvFloat::F16, 1, 48, 40, 10, true),
    ] {
        let shape = KvShape { ty, heads, key_size, value_size, values_in_keys };
        assert_same_bits(&AttentionCase { shape, group, window: None, codecs: None });
    }
}

#[test]
fn a_window_may_be_shorter_than_a_register_tile_or_longer_than_a_page() {
    let shape =
        KvShape { ty: KvFloat::F16, heads: 2, key_size: 8, value_size: 8, values_in_keys: false };
    for (window, group) in [(1, 1), (3, 1), (20, 2), (128, 1), (300, 3)] {
        assert_same_bits(&AttentionCase { shape, group, window: Some(window), codecs: None });
    }
}

#[test]
fn packed_tiles_are_the_same_for_every_codec_from_the_position_that_first_reads_them() {
    use Codec::{F16, Kvarn, Q4_0, Q8_0};
    for (codecs, key_size, value_size, group, window) in [
        ([Q8_0, Q4_0], 64, 32, 3, None),
        ([Q4_0, Q8_0], 32, 96, 1, Some(200)),
        ([Kvarn(2), Kvarn(3)], 96, 64, 2, None),
        ([Kvarn(5), F16], 128, 64, 1, Some(170)),
        ([F16, Kvarn(6)], 32, 256, 1, None),
        ([Kvarn(4), Kvarn(8)], 32, 32, 9, None),
    ] {
        let shape =
            KvShape { ty: KvFloat::F16, heads: 1, key_size, value_size, values_in_keys: false };
        assert_same_bits(&AttentionCase { shape, group, window, codecs: Some(codecs) });
    }
}

/// A Gated DeltaNet over one sequence, and over another that branches off from its state.
#[derive(Debug)]
struct DeltaCase(DeltaShape);

impl Case for DeltaCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let channels = self.0.channels();
        let heads = self.0.value_heads;
        let mut states = backend.new_states(self.0, 3).unwrap();
        let mut outputs = Vec::new();
        // Each span is given as its position, its length, its two slots, and its replayed and
        // undoable tokens.
        let steps: [&[(usize, usize, [u32; 4])]; 5] = [
            &[(0, 2, [0, 2, 0, 0])],
            &[(2, 19, [2, 0, 0, 0]), (2, 1, [2, 1, 0, 0])],
            &[(3, 1, [1, 1, 0, 0]), (0, 5, [0, 0, 0, 4])],
            &[(5, 3, [0, 0, 4, 7]), (4, 17, [1, 1, 0, 16])],
            &[(4, 2, [0, 2, 3, 1]), (9, 1, [1, 1, 4, 0])],
        ];
        for spans in steps {
            let mut batch = Batch::default();
            let mut output = backend.new_buffer();
            for &(position, rows, [from, to, replayed, undoable]) in spans {
                batch.push_with(position, rows, 0.., Slots { from, to, replayed, undoable });
            }
            let matrix =
                |seed, rows, columns| buffer(backend, &noise(seed, rows * columns), columns);
            let inputs = DeltaInputs {
                qkv: &matrix(1, batch.rows(), channels),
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
        assert_same_bits(&DeltaCase(DeltaShape {
            key_heads: 2,
            value_heads: 4,
            key_size,
            value_size,
            taps,
        }));
    }
}
