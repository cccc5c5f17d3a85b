//! Checks every instruction set, at several thread counts, against the scalar reference, bit for
//! bit.

mod attention;
mod batches;
mod grids;
mod pool;
mod products;

use covey_backend::{Backend, Scalar, WeightLayout, WeightShape};
use covey_formats::{BlockType, dequantize, quantize};
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng};

use crate::{Cpu, Isa};

/// A series of operations that runs on any backend, and returns all of their outputs.
trait Case: std::fmt::Debug {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32>;
}

fn assert_same_bits(case: &impl Case) {
    assert_same_bits_in(&[WeightLayout::Compact], case);
}

fn assert_same_bits_in(layouts: &[WeightLayout], case: &impl Case) {
    let expected = case.run(&Scalar);
    assert!(expected.iter().any(|value| value.is_normal()), "{case:?} shows nothing");
    for isa in Isa::available() {
        for (&layout, threads) in layouts.iter().flat_map(|layout| [(layout, 1), (layout, 3)]) {
            let found = case.run(&Cpu::new(threads, isa).unwrap().with_layout(layout));
            assert_eq!(found.len(), expected.len());
            let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
            if let Some(at) = (0..found.len()).find(|&at| !same(found[at], expected[at])) {
                let [found, expected] = [found[at], expected[at]];
                panic!("{case:?}, {layout:?}, {isa} x {threads}: {found} for {expected} at {at}");
            }
        }
    }
}

fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn buffer<B: Backend>(backend: &B, values: &[f32], columns: usize) -> B::Buffer {
    let mut buffer = backend.new_buffer();
    backend.upload(values, columns, &mut buffer);
    buffer
}

fn read<B: Backend>(backend: &B, buffer: &B::Buffer) -> Vec<f32> {
    let mut values = Vec::new();
    backend.read(buffer, &mut values);
    values
}

fn load<B: Backend>(backend: &B, shape: WeightShape, bytes: &[u8]) -> B::Weight {
    let mut read = |rows: std::ops::Range<usize>, out: &mut [u8]| {
        out.copy_from_slice(&bytes[rows.start * shape.row_bytes()..][..out.len()]);
        Ok(())
    };
    backend.load_weight(shape, &mut read).unwrap()
}

fn weight<B: Backend>(backend: &B, ty: BlockType, rows: usize, columns: usize) -> B::Weight {
    load(backend, WeightShape { ty, rows, columns }, &weight_bytes(ty, rows, columns))
}

/// Makes a random weight. Quantized blocks are random bytes, so that every code and factor occurs.
fn weight_bytes(ty: BlockType, rows: usize, columns: usize) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64((rows * columns) as u64);
    let mut bytes = Vec::new();
    if ty.block_len() == 1 {
        quantize(ty, &noise(rng.random(), rows * columns), &mut bytes).unwrap();
    }
    let mut block = vec![0; ty.block_bytes()];
    let mut values = vec![0.0; ty.block_len()];
    while bytes.len() < rows * columns / values.len() * block.len() {
        rng.fill_bytes(&mut block);
        dequantize(ty, &block, &mut values).unwrap();
        if values.iter().all(|value| value.abs() < 100.0) {
            bytes.extend(&block);
        }
    }
    bytes
}

#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a CPU with the dot product and i8mm"]
fn neon_and_i8mm_are_among_the_instruction_sets_tested() {
    assert_eq!(Isa::available(), [Isa::Scalar, Isa::Neon, Isa::I8mm]);
}
