//! Products with enough rows that a panel is unpacked once for all of them.

use covey_backend::Projection;
use covey_formats::unpack::{BLOCK, QuantType};

use super::*;

fn quantized_types() -> impl Iterator<Item = BlockType> {
    BlockType::ALL.iter().copied().filter(|&ty| QuantType::of(ty).is_some())
}

fn multiply<B: Backend>(
    backend: &B,
    weight: &B::Weight,
    input: &[f32],
    columns: usize,
) -> Vec<f32> {
    let mut output = backend.new_buffer();
    backend.matmul(&buffer(backend, input, columns), &mut [Projection::new(weight, &mut output)]);
    read(backend, &output)
}

/// One weight's products with each number of rows, twice and with different values.
#[derive(Debug)]
struct EachBatch {
    ty: BlockType,
    columns: usize,
}

impl Case for EachBatch {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let Self { ty, columns } = *self;
        let weight = weight(backend, ty, 33, columns);
        let batch = |seed: usize| {
            multiply(backend, &weight, &noise(seed as u64, seed / 2 * columns), columns)
        };
        (2..2 * 18).flat_map(batch).collect()
    }
}

#[test]
fn every_type_multiplies_any_number_of_rows() {
    for ty in quantized_types() {
        // Where the type allows it, the last chunk of records is short.
        assert_same_bits(&EachBatch { ty, columns: 256 + ty.block_len() });
    }
}

/// A weight's products with inputs of the largest magnitude, which have the signs of each of its
/// rows' codes, or the opposite ones. These are the largest sums that the weight can give.
#[derive(Debug)]
struct LargestSums {
    ty: BlockType,
    /// Whether the first row's first codes are made as large as the type allows, or left random.
    has_largest_codes: bool,
}

impl LargestSums {
    const ROWS: usize = 16;
    const COLUMNS: usize = 256;

    /// Changes each byte in turn to the value that gives the first codes the largest magnitudes,
    /// among those that keep the scale and leave no factor zero.
    fn enlarge(ty: QuantType, row: &mut [u8]) {
        let scale = ty.unpack(row, 0).scale;
        let magnitudes = |row: &[u8]| {
            let block = ty.unpack(row, 0);
            let centred = block.codes.map(|code| i32::from(code) - ty.scheme().zero_point);
            let is_shown = block.scale == scale && !block.scale_factors.contains(&0);
            is_shown.then(|| centred.iter().map(|code| code.abs()).sum::<i32>())
        };
        for at in 0..row.len() {
            let mut best = (magnitudes(row), row[at]);
            for byte in 0..=u8::MAX {
                row[at] = byte;
                if magnitudes(row) > best.0 {
                    best = (magnitudes(row), byte);
                }
            }
            row[at] = best.1;
        }
    }

    fn bytes(&self, ty: QuantType) -> Vec<u8> {
        let mut bytes = weight_bytes(self.ty, Self::ROWS, Self::COLUMNS);
        if self.has_largest_codes {
            Self::enlarge(ty, &mut bytes[..self.ty.block_bytes()]);
        }
        bytes
    }
}

impl Case for LargestSums {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let ty = QuantType::of(self.ty).unwrap();
        let shape = WeightShape { ty: self.ty, rows: Self::ROWS, columns: Self::COLUMNS };
        let bytes = self.bytes(ty);
        let mut input = Vec::new();
        for row in bytes.chunks(shape.row_bytes()) {
            for sign in [1.0, -1.0] {
                let codes =
                    (0..Self::COLUMNS / BLOCK).flat_map(|index| ty.unpack(row, index).codes);
                let is_negative = |code: u8| i32::from(code) < ty.scheme().zero_point;
                input.extend(codes.map(|code| if is_negative(code) { -sign } else { sign }));
            }
        }
        for value in [0.0, 1e-38, f32::INFINITY, f32::NAN] {
            input.extend([value; Self::COLUMNS]);
        }
        multiply(backend, &load(backend, shape, &bytes), &input, Self::COLUMNS)
    }
}

#[test]
fn no_sum_of_a_batch_overflows() {
    for ty in quantized_types() {
        for has_largest_codes in [false, true] {
            assert_same_bits(&LargestSums { ty, has_largest_codes });
        }
    }
}

/// Weights of one type that each multiply their own columns of the same rows.
#[derive(Debug)]
struct Heads;

impl Case for Heads {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let weights = [(); 3].map(|()| weight(backend, BlockType::Q8_0, 24, 64));
        let mut output = backend.new_buffer();
        backend.matmul_heads(&buffer(backend, &noise(1, 21 * 192), 192), &weights, &mut output);
        read(backend, &output)
    }
}

#[test]
fn each_head_packs_its_own_columns() {
    assert_same_bits(&Heads);
}
