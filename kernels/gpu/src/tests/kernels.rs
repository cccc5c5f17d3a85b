//! Checks every kernel at sizes below, at and above each edge of a tile.

use covey_backend::{
    Attention, Backend, Batch, Codec, Gating, KvFloat, KvShape, KvType, PAGE_TOKENS, Packed,
    PackedShape, RopeStyle, Router, RouterVectors, Scalar, WeightShape,
};
use covey_formats::BlockType;

use super::*;
use crate::cases::{AttentionCase, Case, CaseRunner, LayerCase, error};
use crate::format::Format;
use crate::weight::MAX_PIECE_ROWS;

/// The largest error allowed, as a share of the largest value. Only the order of sums differs.
const TOLERANCE: f32 = 2e-5;
/// The tolerance for results that are quantized on their way, where a value next to a tie may get
/// another code.
const REQUANTIZED: f32 = 2e-3;

const Q8_KV: KvType = KvType::Packed([Codec::Q8_0; 2]);

fn assert_matches(gpus: &[Gpu], case: &Case, tolerance: f32) {
    let expected = case.run(&Scalar).unwrap();
    for gpu in gpus {
        let found = case.run(gpu);
        gpu.finish().unwrap();
        let error = error(&found.unwrap(), &expected);
        let features = gpu.device().info().features;
        assert!(error <= tolerance, "{case:?} is off by {error} with {features:?}");
    }
}

fn gpus() -> [Gpu; 2] {
    devices().each_ref().map(|device| Gpu::with_chunks(device, 1 << 20))
}

fn attention(
    heads: usize,
    head_size: usize,
    ty: KvType,
    spans: &[(usize, usize)],
) -> AttentionCase {
    let attention = Attention::plain(2 * heads, 0.5);
    let spans = spans.into();
    AttentionCase { attention, kv_heads: 2, head_size, ty, has_sinks: false, spans }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn norms_ropes_and_activations_match() {
    for (rows, columns) in [
        (1, 4),
        (2, 62),
        (3, 64),
        (1, 66),
        (2, 126),
        (2, 128),
        (5, 130),
        (1, 390),
        (2, 1024),
        (3, 1056),
        (1, 8224),
    ] {
        assert_matches(&gpus(), &Case::Rows(rows, columns), TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn products_of_every_type_match() {
    let types: Vec<_> = BlockType::ALL.iter().filter(|&&ty| Format::of(ty).is_some()).collect();
    assert_eq!(types.len(), 14);
    // Each case gives rows, blocks and tokens: first for the matrix-vector kernel, and then for the
    // tiled one.
    let vector = [(1, 1, 1), (3, 31, 2), (4, 32, 8), (5, 33, 1), (17, 65, 9), (9, 129, 16)];
    let tiled = [(1, 1, 17), (63, 2, 63), (64, 3, 64), (65, 5, 65), (129, 1, 130)];
    for &ty in types {
        for (rows, blocks, tokens) in vector.into_iter().chain(tiled) {
            // Half of a float type's rows end inside a block.
            let columns: usize =
                if ty.block_len() == 1 { 8 * blocks - rows % 2 } else { 32 * blocks };
            let shape = WeightShape { ty, rows, columns: columns.next_multiple_of(ty.block_len()) };
            assert_matches(&gpus(), &Case::Product(shape, tokens), TOLERANCE);
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_weight_may_have_more_rows_than_an_axis_has_workgroups() {
    let shape = WeightShape { ty: BlockType::F16, rows: MAX_PIECE_ROWS + 1, columns: 2 };
    // The chunk could hold all of the rows.
    assert_matches(
        &[Gpu::with_chunks(&devices()[0], 32 << 20)],
        &Case::Product(shape, 1),
        TOLERANCE,
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_router_and_its_experts_match() {
    let sigmoid = |normalised| Router::plain(3, Gating::Sigmoid { normalised });
    let grouped = Router { groups: 5, kept_groups: 2, scale: 2.5, ..sigmoid(true) };
    let softmax = |top_k| Router::plain(top_k, Gating::Softmax);
    for (ty, router, experts, rows) in [
        (BlockType::F16, softmax(1), 1, 1),
        (BlockType::F16, softmax(2), 63, 2),
        (BlockType::F16, Router::plain(8, Gating::SoftmaxOfTopK), 64, 33),
        (BlockType::F16, grouped, 65, 5),
        (BlockType::F16, sigmoid(false), 129, 1),
        // Each expert gets every row: first the most that it reads slot by slot, and then sizes
        // around a tile.
        (BlockType::Q8_0, sigmoid(true), 3, 4),
        (BlockType::Q8_0, softmax(2), 2, 31),
        (BlockType::Mxfp4, softmax(2), 2, 32),
        (BlockType::Q4_0, softmax(2), 2, 33),
        (BlockType::Q8_0, softmax(2), 5, 90),
    ] {
        let (shape, tolerance) = match ty {
            BlockType::F16 => (WeightShape { ty, rows: 9, columns: 7 }, TOLERANCE),
            _ => (WeightShape { ty, rows: 96, columns: 32 }, REQUANTIZED),
        };
        assert_matches(&gpus(), &Case::Experts { router, experts, shape, rows }, tolerance);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn ties_go_to_the_lower_expert_and_nans_still_give_distinct_ones() {
    for gpu in gpus() {
        let mut logits = gpu.new_buffer();
        let mut routes = Default::default();
        let mut choices = vec![];
        gpu.upload(&[[1.0, 2.0, 1.0, 2.0], [f32::NAN; 4]].concat(), 4, &mut logits);
        gpu.route(Router::plain(3, Gating::Softmax), RouterVectors::NONE, &logits, &mut routes);
        gpu.read_routes(&routes, &mut choices);
        assert!(choices.iter().map(|choice| choice.expert).eq([1, 3, 0, 0, 1, 2]), "{choices:?}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn attention_matches_with_windows_sinks_and_caps() {
    let decode = [(0, 1), (126, 1), (127, 1), (128, 1), (300, 1)];
    let chunks = [(0, 7), (120, 8), (124, 9)];
    // These spans lie around the first position that reads a tile packed.
    let deep = [(382, 1), (383, 1), (384, 1), (381, 6), (520, 1)];
    let mut cases = vec![
        attention(1, 64, KvType::F16, &[(700, 1)]),
        attention(7, 64, KvType::F16, &decode),
        attention(8, 4, KvType::F32, &decode),
        attention(9, 80, KvType::F16, &decode[2..4]),
        attention(1, 64, KvType::F16, &chunks),
        attention(3, 512, KvType::F16, &chunks[2..]),
        attention(3, 64, Q8_KV, &deep),
    ];
    for (window, ty) in [(1, KvType::F16), (127, KvType::F16), (129, KvType::F16), (257, Q8_KV)] {
        let mut case = AttentionCase { has_sinks: true, ..attention(2, 64, ty, &deep[2..]) };
        case.attention.window = Some(window);
        case.attention.soft_cap = Some(2.0);
        cases.push(case);
    }
    for case in cases {
        let tolerance = if case.ty == Q8_KV { REQUANTIZED } else { TOLERANCE };
        assert_matches(&gpus(), &Case::Attention(case), tolerance);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn operations_that_are_fused_in_a_layer_match() {
    for (rows, head_size, style, pairs, kv) in [
        (1, 64, RopeStyle::Neox, 32, KvFloat::F16),
        (3, 64, RopeStyle::Interleaved, 32, KvFloat::F32),
        (2, 96, RopeStyle::Neox, 36, KvFloat::F32),
        (130, 16, RopeStyle::Interleaved, 4, KvFloat::F16),
        // These pairs are not whole quads, so RoPE is not fused.
        (2, 64, RopeStyle::Neox, 6, KvFloat::F16),
    ] {
        let case = LayerCase { rows, head_size, style, pairs, kv };
        assert_matches(&gpus(), &Case::Layer(case), 2.0 * REQUANTIZED);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn weights_and_pools_that_pass_the_largest_buffer_are_split() {
    let adapter = adapter();
    let options = Options { buffer_bytes: 1 << 20, ..adapter.options(MEMORY_BYTES) };
    let device = adapter.open(options).unwrap();
    let gpus = [Gpu::new(&device)];
    let shape = WeightShape { ty: BlockType::Q8_0, rows: 2100, columns: 1024 };
    for tokens in [1, 5, 17] {
        assert_matches(&gpus, &Case::Product(shape, tokens), TOLERANCE);
    }
    let router = Router::plain(3, Gating::Softmax);
    let shape = WeightShape { rows: 96, ..shape };
    for rows in [2, 11] {
        assert_matches(&gpus, &Case::Experts { router, experts: 8, shape, rows }, REQUANTIZED);
    }
    // Six sequences of six pages take two segments.
    let spans = [(700, 1), (0, 1), (1, 1), (2, 1), (3, 1), (600, 2)];
    let case = AttentionCase { kv_heads: 2, ..attention(1, 32, KvType::F16, &spans) };
    assert_matches(&gpus, &Case::Attention(case), TOLERANCE);
}

/// Returns a page that was appended and copied, the same page packed, and both again after they
/// were written back.
fn pages<B: Backend>(backend: &B, ty: KvFloat) -> [Vec<u8>; 4] {
    let shape = KvShape { ty, heads: 2, key_size: 64, value_size: 64, values_in_keys: false };
    let mut runner = CaseRunner::new(backend);
    let mut batch = Batch::default();
    let mut values = runner.values(PAGE_TOKENS * 128);
    let mut keys = backend.new_buffer();
    // These values are subnormal as f16, or halfway between two f16 values.
    values[..4].copy_from_slice(&[3e-6, -1e-9, 1.0 + 1.0 / 2048.0, 1.0 + 3.0 / 2048.0]);
    backend.upload(&values, 128, &mut keys);
    batch.push(0, PAGE_TOKENS, &[1]);
    let mut kv = backend.new_kv(shape, 3).unwrap();
    let mut bytes = [const { Vec::new() }; 4];
    backend.append_kv(&batch, &keys, &runner.buffer(PAGE_TOKENS, 128), &mut kv);
    backend.copy_page(&mut kv, 1, 2);
    backend.read_page(&kv, 2, &mut bytes[0]);
    backend.write_page(&mut kv, 0, &bytes[0]);
    backend.read_page(&kv, 0, &mut bytes[1]);
    if ty == KvFloat::F16 {
        let shape = PackedShape::new(shape, [Codec::Q8_0; 2]).unwrap();
        let mut packed = backend.new_packed(shape, 2).unwrap();
        backend.pack_kv(&batch, &kv, Packed { pages: &mut packed, batch: &batch });
        backend.read_packed(&packed, 1, &mut bytes[2]);
        backend.write_packed(&mut packed, 0, &bytes[2]);
        backend.read_packed(&packed, 0, &mut bytes[3]);
    }
    bytes
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn pages_travel_in_the_form_that_a_cpu_reads() {
    for (gpu, ty) in gpus().iter().flat_map(|gpu| [(gpu, KvFloat::F16), (gpu, KvFloat::F32)]) {
        let [exact, again, packed, packed_again] = pages(gpu, ty);
        let expected = pages(&Scalar, ty);
        assert!(exact == expected[0] && again == exact && packed_again == packed);
        let steps: Vec<_> = packed.iter().zip(&expected[2]).map(|(a, b)| a.abs_diff(*b)).collect();
        let others = steps.iter().filter(|&&step| step > 0).count();
        assert!(steps.iter().all(|&step| step <= 1) && others <= steps.len() / 1000, "{others}");
    }
}
