use covey_backend::arithmetic::Encoding;
use covey_backend::{
    Activation, Combine, FeedForward, Gating, Projection, Rope, RopeStyle, Router, RouterVectors,
};

use super::*;

fn types() -> impl Iterator<Item = BlockType> {
    let has_kernel = |&ty: &_| Encoding::of(WeightShape { ty, rows: 1, columns: 256 }).is_ok();
    BlockType::ALL.iter().copied().filter(has_kernel)
}

#[derive(Debug)]
pub struct MatmulCase {
    pub ty: BlockType,
    pub rows: usize,
    pub columns: usize,
    pub batches: &'static [usize],
}

impl Case for MatmulCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let Self { ty, rows, columns, batches } = *self;
        let mut first = weight(backend, ty, rows, columns);
        let second = weight(backend, ty, 5, columns);
        backend.set_bias(&mut first, noise(3, rows));
        let batch = |&tokens: &usize| {
            let mut sum = buffer(backend, &noise(1, tokens * rows), rows);
            let input = noise(2, tokens * columns);
            let mut product = backend.new_buffer();
            let mut projections = [
                Projection::residual(&first, 0.3, &mut sum),
                Projection::new(&second, &mut product),
            ];
            backend.matmul(&buffer(backend, &input, columns), &mut projections);
            [read(backend, &sum), read(backend, &product)].concat()
        };
        batches.iter().flat_map(batch).collect()
    }
}

#[test]
fn every_type_multiplies_in_every_register_tile() {
    assert_eq!(types().count(), 23);
    for ty in types() {
        assert_same_bits(&MatmulCase { ty, rows: 37, columns: 512, batches: &[1, 2, 3, 13] });
    }
}

#[test]
fn one_token_reads_a_large_weight_in_streams_of_any_length() {
    for ty in types() {
        assert_same_bits(&MatmulCase { ty, rows: 150, columns: 1024, batches: &[1] });
    }
    for rows in [17, 32, 33, 64, 65, 1030] {
        assert_same_bits(&MatmulCase { ty: BlockType::Q8_0, rows, columns: 1024, batches: &[1] });
    }
}

#[test]
fn every_type_stays_about_its_size_in_the_file() {
    let cpu = Cpu::new(1, Isa::best()).unwrap();
    for ty in types() {
        let shape = WeightShape { ty, rows: 1024, columns: 2048 };
        let ratio =
            cpu.weight_bytes(shape).unwrap() as f64 / (shape.rows * shape.row_bytes()) as f64;
        assert!((1.0..1.1).contains(&ratio), "{ty}: {ratio}");
    }
}

#[test]
fn panels_and_bands_end_anywhere() {
    for rows in [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65] {
        for (ty, columns) in [(BlockType::Q4_0, 96), (BlockType::F16, 7)] {
            assert_same_bits(&MatmulCase { ty, rows, columns, batches: &[127, 129, 128] });
        }
    }
}

/// A product of the largest codes with the largest inputs, and with inputs that have no finite
/// scale.
#[derive(Debug)]
struct Extremes {
    ty: BlockType,
    byte: u8,
}

impl Case for Extremes {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let shape = WeightShape { ty: self.ty, rows: 1, columns: 256 };
        let mut bytes = vec![self.byte; shape.row_bytes()];
        for block in bytes.chunks_mut(self.ty.block_bytes()) {
            let scale = if self.ty == BlockType::Q6K { 208 } else { 0 };
            block[scale..scale + 2].copy_from_slice(&half::f16::ONE.to_le_bytes());
        }
        let rows = [1.0, -1.0, 0.0, 1e-38, f32::INFINITY, f32::NAN].map(|value| [value; 256]);
        let weight = load(backend, shape, &bytes);
        let mut output = backend.new_buffer();
        let input = buffer(backend, rows.as_flattened(), 256);
        backend.matmul(&input, &mut [Projection::new(&weight, &mut output)]);
        read(backend, &output)
    }
}

#[test]
fn no_integer_sum_saturates() {
    use BlockType::{Q4_0, Q5_0, Q6K, Q8_0};
    for (ty, byte) in [(Q4_0, 0xff), (Q5_0, 0xff), (Q6K, 0xff), (Q8_0, 0x7f), (Q8_0, 0x80)] {
        assert_same_bits(&Extremes { ty, byte });
    }
}

#[derive(Debug)]
struct MlpCase {
    types: [BlockType; 3],
    tokens: usize,
}

impl Case for MlpCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let Self { types, tokens } = *self;
        let mlp = |first: usize| FeedForward {
            gate: weight(backend, types[first % 3], 96, 64),
            up: weight(backend, types[(first + 1) % 3], 96, 64),
            down: weight(backend, types[(first + 2) % 3], 64, 96),
            activation: Activation::Silu,
        };
        let experts = [0, 1, 2].map(mlp);
        let input = buffer(backend, &noise(3, tokens * 64), 64);
        let mut routes = B::Routes::default();
        let mut output = backend.new_buffer();
        let router = Router::plain(2, Gating::SoftmaxOfTopK);
        backend.route(
            router,
            RouterVectors::NONE,
            &buffer(backend, &noise(4, tokens * 3), 3),
            &mut routes,
        );
        backend.feed_forward(&input, &experts[0], Combine::Replace, &mut output);
        backend.experts(&input, &routes, &experts, Combine::Add { scale: 0.7 }, &mut output);
        read(backend, &output)
    }
}

#[test]
fn mlps_and_experts_may_mix_types() {
    for tokens in [1, 5, 220] {
        let types = [BlockType::Q4_0, BlockType::F16, BlockType::Q8_0];
        assert_same_bits(&MlpCase { types, tokens });
    }
}

#[derive(Debug)]
struct RowwiseCase(RopeStyle);

impl Case for RowwiseCase {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let rope = Rope { head_size: 50, style: self.0, frequencies: noise(1, 19), magnitude: 1.1 };
        let input = buffer(backend, &noise(2, 2000), 100);
        let gain = buffer(backend, &noise(3, 50), 50);
        let mut normed = backend.new_buffer();
        let mut output = backend.new_buffer();
        let mut cos_sin = vec![];
        backend.rms_norm(&input, &gain, 1e-5, &mut normed);
        rope.cos_sin(1000..1020, &mut cos_sin);
        backend.rope(&rope, &buffer(backend, &cos_sin, 38), &mut normed);
        backend.gather(&normed, &[19, 0, 8, 8], &mut output);
        read(backend, &output)
    }
}

#[test]
fn heads_are_normed_rotated_and_gathered() {
    assert_same_bits(&RowwiseCase(RopeStyle::Interleaved));
    assert_same_bits(&RowwiseCase(RopeStyle::Neox));
}
