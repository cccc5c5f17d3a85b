//! The types whose codes index a grid, in both of their layouts.

use covey_backend::Projection;
use covey_formats::unpack::{BLOCK, QuantType};

use super::products::MatmulCase;
use super::*;

const TYPES: [BlockType; 7] = {
    use BlockType::*;
    [Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S]
};
const LAYOUTS: [WeightLayout; 2] = [WeightLayout::Compact, WeightLayout::Wide];

fn assert_same_bits_in_both_layouts(case: &impl Case) {
    assert_same_bits_in(&LAYOUTS, case);
}

#[test]
fn grids_multiply_alone_and_in_batches() {
    for ty in TYPES {
        let batches = &[1, 2, 3, 4, 5, 8, 9];
        assert_same_bits_in_both_layouts(&MatmulCase { ty, rows: 37, columns: 768, batches });
    }
}

#[test]
fn grid_panels_end_anywhere() {
    for ty in TYPES {
        for rows in [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 65] {
            let case = MatmulCase { ty, rows, columns: 256, batches: &[1, 6] };
            assert_same_bits_in_both_layouts(&case);
        }
    }
}

/// The weights have 64,000 runs, which is over 15 for each entry of the largest table.
#[test]
fn every_point_of_a_grid_is_looked_up() {
    for ty in TYPES {
        let case = MatmulCase { ty, rows: 250, columns: 2048, batches: &[1] };
        assert_same_bits_in_both_layouts(&case);
    }
}

/// Gives a block this scale. IQ1_M keeps a nibble of it in each of its last four words.
fn set_scale(ty: BlockType, block: &mut [u8], scale: half::f16) {
    if ty == BlockType::Iq1M {
        for nibble in 0..4 {
            let byte = &mut block[49 + 2 * nibble];
            *byte = *byte & 15 | ((scale.to_bits() >> (4 * nibble)) as u8) << 4;
        }
    } else {
        block[..2].copy_from_slice(&scale.to_le_bytes());
    }
}

/// Searches, a byte at a time, for the block whose codes have the largest sum after `direction`
/// multiplies them.
fn extreme_block(ty: BlockType, direction: i32) -> Vec<u8> {
    let quant_type = QuantType::of(ty).unwrap();
    let mut block = vec![0; ty.block_bytes()];
    for at in (0..block.len()).cycle().take(2 * block.len()) {
        let sum = |&byte: &u8| {
            block[at] = byte;
            let parts = (0..ty.block_len() / BLOCK).map(|part| quant_type.unpack(&block, part));
            direction * parts.flat_map(|part| part.codes).map(i32::from).sum::<i32>()
        };
        block[at] = (0..=255).max_by_key(sum).unwrap();
    }
    block
}

/// A product of weights with the inputs that have the largest codes, or no finite scale.
#[derive(Debug)]
struct Extremes {
    ty: BlockType,
    blocks: Vec<u8>,
}

impl Case for Extremes {
    fn run<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let rows = self.blocks.len() / self.ty.block_bytes();
        let weight = load(backend, WeightShape { ty: self.ty, rows, columns: 256 }, &self.blocks);
        let inputs = [1.0, -1.0, 0.0, 1e-36, 1e-38, 1e37, f32::INFINITY, f32::NAN];
        let inputs = inputs.map(|value| [value; 256]);
        let product = |inputs: &[[f32; 256]]| {
            let input = buffer(backend, inputs.as_flattened(), 256);
            let mut output = backend.new_buffer();
            backend.matmul(&input, &mut [Projection::new(&weight, &mut output)]);
            read(backend, &output)
        };
        [1, 2, 8].into_iter().flat_map(|tokens| inputs.chunks(tokens)).flat_map(product).collect()
    }
}

#[test]
fn extreme_codes_and_scales_neither_saturate_nor_round() {
    use half::f16;
    for ty in TYPES {
        let mut blocks = Vec::new();
        for direction in [1, -1] {
            let mut block = extreme_block(ty, direction);
            for scale in [f16::ONE, f16::MIN, f16::from_bits(1), f16::NEG_ZERO, f16::INFINITY] {
                set_scale(ty, &mut block, scale);
                blocks.extend(&block);
            }
        }
        assert_same_bits_in_both_layouts(&Extremes { ty, blocks });
    }
}

#[test]
fn each_layout_has_its_stated_size() {
    let cpu = Cpu::new(1, Isa::best()).unwrap();
    let block_bytes = [[54, 74], [58, 78], [70, 102], [78, 106], [82, 106], [102, 134], [110, 134]];
    for (ty, block_bytes) in TYPES.into_iter().zip(block_bytes) {
        let shape = WeightShape { ty, rows: 1024, columns: 2048 };
        let bytes = LAYOUTS.map(|layout| cpu.with_layout(layout).weight_bytes(shape).unwrap());
        assert_eq!(bytes, block_bytes.map(|bytes| bytes * 1024 * 8), "{ty}");
    }
}

#[test]
fn a_weight_may_replace_one_of_the_other_layout() {
    let shape = WeightShape { ty: BlockType::Iq2Xs, rows: 64, columns: 512 };
    let mut fill = |_, bytes: &mut [u8]| {
        bytes.fill(0x3c);
        Ok(())
    };
    let compact = Cpu::new(1, Isa::best()).unwrap();
    let input = buffer(&compact, &noise(1, 512), 512);
    let product = |weight: &_| {
        let mut output = compact.new_buffer();
        compact.matmul(&input, &mut [Projection::new(weight, &mut output)]);
        read(&compact, &output)
    };
    let old = compact.load_weight(shape, &mut fill).unwrap();
    let expected = product(&old);
    let new = compact.with_layout(WeightLayout::Wide).load_weight_over(old, shape, &mut fill);
    assert_eq!(product(&new.unwrap()), expected);
}
