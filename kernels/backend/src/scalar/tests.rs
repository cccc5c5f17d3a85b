//! Checks the scalar reference against the textbook formulas in f64.

use covey_formats::{BlockType, dequantize, quantize};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::{Activation, Gating, KvFloat};

fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-1.0..1.0)).collect()
}

fn matrix(values: &[f32], columns: usize) -> Matrix {
    let mut matrix = Scalar.new_buffer();
    Scalar.upload(values, columns, &mut matrix);
    matrix
}

/// Returns a weight of 32 by 32, and the values that it holds.
fn weight(ty: BlockType, seed: u64) -> (Weight, Vec<f32>) {
    let mut values = noise(seed, 32 * 32);
    let mut bytes = vec![];
    quantize(ty, &values, &mut bytes).unwrap();
    dequantize(ty, &bytes, &mut values).unwrap();
    let mut read = |_, out: &mut [u8]| {
        out.copy_from_slice(&bytes);
        Ok(())
    };
    (Scalar.load_weight(WeightShape { ty, rows: 32, columns: 32 }, &mut read).unwrap(), values)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn assert_near(found: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        assert!((f64::from(found) - expected).abs() < tolerance, "{found} against {expected}");
    }
}

#[test]
fn a_product_is_added_to_the_residual_at_its_scale() {
    for (ty, tolerance) in [(BlockType::F16, 1e-5), (BlockType::Q4_0, 0.02)] {
        let (weight, values) = weight(ty, 1);
        let input = noise(2, 32);
        let mut output = matrix(&[1.0; 32], 32);
        Scalar.matmul(&matrix(&input, 32), &mut [Projection::residual(&weight, 0.5, &mut output)]);
        let expected: Vec<_> = values.chunks(32).map(|row| 1.0 + 0.5 * dot(row, &input)).collect();
        assert_near(&output.0[0], &expected, tolerance);
    }
}

#[test]
fn experts_are_weighted_by_a_softmax_of_the_chosen() {
    let mlp = |seed: u64| {
        let [gate, up, down] = [0, 1, 2].map(|part| weight(BlockType::F32, 3 * seed + part).0);
        FeedForward { gate, up, down, activation: Activation::Silu }
    };
    let input = noise(9, 32);
    let by_hand = |seed: u64| {
        let [gate, up, down] = [0, 1, 2].map(|part| weight(BlockType::F32, 3 * seed + part).1);
        let pairs = gate.chunks(32).zip(up.chunks(32));
        let pairs = pairs.map(|(gate, up)| (dot(gate, &input), dot(up, &input)));
        let inner: Vec<_> = pairs.map(|(g, u)| (g / (1.0 + (-g).exp()) * u) as f32).collect();
        down.chunks(32).map(|row| dot(row, &inner)).collect::<Vec<_>>()
    };
    let mut routes = vec![];
    let mut output = Scalar.new_buffer();
    let router = Router::plain(2, Gating::SoftmaxOfTopK);
    Scalar.route(router, RouterVectors::NONE, &matrix(&[0.0, -1.0, 3f32.ln()], 3), &mut routes);
    let experts = [0, 1, 2].map(mlp);
    Scalar.experts(&matrix(&input, 32), &routes, &experts, Combine::Replace, &mut output);
    let both = by_hand(0).into_iter().zip(by_hand(2));
    assert_near(&output.0[0], &both.map(|(a, b)| 0.25 * a + 0.75 * b).collect::<Vec<_>>(), 1e-4);
}

#[test]
fn tiled_attention_is_one_causal_softmax() {
    let tokens = 300;
    let size = 4;
    let [keys, values] = [1, 2].map(|seed| noise(seed, tokens * size));
    let queries = noise(3, tokens * 2 * size);
    let shape = KvShape {
        ty: KvFloat::F32,
        heads: 1,
        key_size: size,
        value_size: size,
        values_in_keys: false,
    };
    let mut kv = Scalar.new_kv(shape, 4).unwrap();
    let mut batch = Batch::default();
    batch.push(0, tokens, &[2, 0, 3]);
    Scalar.append_kv(&batch, &matrix(&keys, size), &matrix(&values, size), &mut kv);
    let attention = Attention::plain(2, 3.0);
    let mut output = Scalar.new_buffer();
    Scalar.attention(
        attention,
        &batch,
        &matrix(&queries, 2 * size),
        (&kv, None),
        None,
        &mut output,
    );
    for (index, (query, found)) in
        queries.chunks(size).zip(output.0.concat().chunks(size)).enumerate()
    {
        let visible = keys.chunks(size).take(index / 2 + 1);
        let weights: Vec<_> = visible.map(|key| (3.0 * dot(key, query)).exp()).collect();
        let mean = |at: usize| {
            let terms = weights.iter().zip(values.chunks(size)).map(|(w, v)| w * f64::from(v[at]));
            terms.sum::<f64>() / weights.iter().sum::<f64>()
        };
        assert_near(found, &(0..size).map(mean).collect::<Vec<_>>(), 1e-5);
    }
}
