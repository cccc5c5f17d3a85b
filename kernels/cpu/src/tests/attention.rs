use covey_backend::{
    Attention, Batch, Codec, DeltaInputs, DeltaShape, KvFloat, KvShape, PAGE_TOKENS, Packed,
    PackedShape, Slots,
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
    /// The largest element of a query. The scores' scale makes up for it.
    magnitude: f32,
}

impl AttentionCase {
    fn new(shape: KvShape, group: usize) -> Self {
        Self { shape, group, window: None, codecs: None, magnitude: 1.0 }
    }
}

/// Returns the shape of one KV head of f16.
fn one_head(key_size: usize, value_size: usize) -> KvShape {
    KvShape { ty: KvFloat::F16, heads: 1, key_size, value_size, values_in_keys: false }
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
            let mut queries = rows(seed + 2, columns);
            queries.iter_mut().for_each(|element| *element *= self.magnitude);
            let queries = buffer(backend, &queries, columns);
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
            let scale = 9.0 / self.magnitude;
            let attention = Attention { heads, scale, window, soft_cap: window.and(Some(20.0)) };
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
        (KvFloat::F32, 1, 129, 33, 2, false),
        (KvFloat::F16, 1, 160, 95, 1, true),
    ] {
        let shape = KvShape { ty, heads, key_size, value_size, values_in_keys };
        assert_same_bits(&AttentionCase::new(shape, group));
    }
}

#[test]
fn a_group_may_be_any_mix_of_register_tiles_and_bands() {
    for group in [4, 5, 6, 7, 8, 13, 66] {
        assert_same_bits(&AttentionCase::new(one_head(3, 2), group));
    }
}

#[test]
fn a_window_may_be_shorter_than_a_register_tile_or_longer_than_a_page() {
    let shape =
        KvShape { ty: KvFloat::F16, heads: 2, key_size: 8, value_size: 8, values_in_keys: false };
    for (window, group) in [(1, 1), (3, 1), (5, 1), (6, 1), (2, 7), (20, 2), (128, 1), (300, 3)] {
        assert_same_bits(&AttentionCase {
            window: Some(window),
            ..AttentionCase::new(shape, group)
        });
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
        ([Q8_0, Kvarn(4)], 160, 32, 2, None),
    ] {
        let case = AttentionCase::new(one_head(key_size, value_size), group);
        assert_same_bits(&AttentionCase { window, codecs: Some(codecs), ..case });
    }
}

#[test]
fn packed_tiles_are_the_same_for_queries_near_underflow_and_overflow() {
    for (magnitude, group) in [(4e-38, 1), (1e18, 4), (1e33, 1)] {
        for codec in [Codec::Q8_0, Codec::Kvarn(4)] {
            let case = AttentionCase::new(one_head(32, 32), group);
            assert_same_bits(&AttentionCase { codecs: Some([codec; 2]), magnitude, ..case });
        }
    }
}

/// One token of each of two sequences, of which one is deep enough to be split into runs of tiles.
#[derive(Debug)]
struct DeepCase {
    window: Option<usize>,
    codec: Option<Codec>,
}

impl Case for DeepCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        const DEPTH: usize = 43 * PAGE_TOKENS - 5;
        let shape = one_head(32, 32);
        let pages: Vec<u32> = (0..43).map(|tile| tile * 7 % 43).collect();
        let mut kv = backend.new_kv(shape, pages.len()).unwrap();
        let shape = self.codec.map(|codec| PackedShape::new(shape, [codec; 2]).unwrap());
        let mut packed = shape.map(|shape| backend.new_packed(shape, pages.len()).unwrap());
        let matrix = |seed, rows, columns| buffer(backend, &noise(seed, rows * columns), columns);
        let mut batch = Batch::default();
        batch.push(0, DEPTH, &pages);
        backend.append_kv(&batch, &matrix(1, DEPTH, 32), &matrix(2, DEPTH, 32), &mut kv);
        if let Some(pages) = &mut packed {
            backend.pack_kv(&batch, &kv, Packed { pages, batch: &batch });
        }
        batch.clear();
        batch.push(700, 1, &pages);
        batch.push(DEPTH - 1, 1, &pages);
        let kv = (&kv, packed.as_ref().map(|pages| Packed { pages, batch: &batch }));
        let attention = Attention { window: self.window, ..Attention::plain(3, 1.0) };
        let mut output = backend.new_buffer();
        backend.attention(attention, &batch, &matrix(3, 2, 3 * 32), kv, None, &mut output);
        read(backend, &output)
    }
}

#[test]
fn decode_at_depth_is_the_same_however_its_tiles_are_shared_out() {
    for (window, codec) in [(None, None), (Some(4000), None), (None, Some(Codec::Q8_0))] {
        assert_same_bits(&DeepCase { window, codec });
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
        let steps: [&[(usize, usize, [u32; 4])]; 7] = [
            &[(0, 2, [0, 2, 0, 0])],
            &[(2, 19, [2, 0, 0, 0]), (2, 1, [2, 1, 0, 0])],
            &[(3, 1, [1, 1, 0, 0]), (0, 5, [0, 0, 0, 4])],
            &[(5, 3, [0, 0, 4, 7]), (4, 17, [1, 1, 0, 16])],
            &[(4, 2, [0, 2, 3, 1]), (9, 1, [1, 1, 4, 0])],
            &[(10, 63, [1, 1, 0, 0]), (0, 64, [0, 0, 0, 0])],
            &[(73, 65, [1, 1, 0, 0]), (64, 130, [0, 0, 0, 0])],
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
