use covey_formats::{BlockType, dequantize};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;
use crate::{BackendError, Gating, Rope, RopeStyle, Router, WeightShape};

#[test]
fn unpacking_gives_the_values_that_dequantizing_gives() {
    let mut quantized = 0;
    for &ty in BlockType::ALL {
        let shape = WeightShape { ty, rows: 1, columns: 2048 };
        let Ok(Encoding::Quantized(quant)) = Encoding::of(shape) else { continue };
        quantized += 1;
        let mut row = vec![0; shape.row_bytes()];
        StdRng::seed_from_u64(ty.id().into()).fill_bytes(&mut row);
        let mut expected = vec![0.0; shape.columns];
        dequantize(ty, &row, &mut expected).unwrap();
        let scheme = quant.scheme();
        for (index, expected) in expected.into_iter().enumerate().filter(|(_, x)| x.is_finite()) {
            let block = quant.unpack(&row, index / BLOCK);
            let at = index % BLOCK;
            let group = at * scheme.groups / BLOCK;
            let code = i32::from(block.codes[at]) - scheme.zero_point;
            let value = block.scale * f32::from(block.scale_factors[group]) * code as f32
                + block.offset * f32::from(block.offset_factors[group]);
            assert_eq!(value, expected, "{ty}, value {index}");
        }
    }
    assert_eq!(quantized, 20);
}

#[test]
fn impossible_weights_are_refused() {
    for (rows, columns) in [(0, 32), (4, 0), (4, 33), (usize::MAX / 2, 64)] {
        let found = Encoding::of(WeightShape { ty: BlockType::Q8_0, rows, columns });
        assert!(matches!(found, Err(BackendError::ImpossibleShape { .. })), "{rows} by {columns}");
    }
    let found = Encoding::of(WeightShape { ty: BlockType::I32, rows: 1, columns: 32 });
    assert!(matches!(found, Err(BackendError::UnsupportedType(BlockType::I32))));
}

#[test]
fn activations_round_to_within_half_a_step() {
    let values = std::array::from_fn(|i| (i as f32 - 20.0) * 0.37);
    let block = InputBlock::quantize(&values);
    assert_eq!(block.codes[0], -127);
    for (code, value) in block.codes.into_iter().zip(values) {
        assert!((f32::from(code) * block.scale - value).abs() <= block.scale * 0.501);
    }
}

#[test]
fn a_nan_reaches_the_scale_and_zeros_stay_zero() {
    let mut values = [0.0; BLOCK];
    assert_eq!(InputBlock::quantize(&values), InputBlock { codes: [0; BLOCK], scale: 0.0 });
    values[7] = f32::NAN;
    assert!(InputBlock::quantize(&values).scale.is_nan());
}

#[test]
fn exp_keeps_its_stated_accuracy() {
    for x in (-87_000..=88_000).map(|step| step as f32 / 1000.0) {
        let exact = f64::from(x).exp();
        assert!((f64::from(exp(x)) / exact - 1.0).abs() < 3e-7, "exp({x})");
    }
    assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
    assert_eq!(exp(1e9), exp(88.0));
}

#[test]
fn the_norm_gives_unit_power_times_the_gain() {
    let mut output = [0.0; 19];
    rms_norm(&[-3.0; 19], &[2.0; 19], 0.0, &mut output);
    assert_eq!(output, [-2.0; 19]);
}

#[test]
fn a_rotation_by_a_right_angle_swaps_each_pair_and_spares_the_rest() {
    for (style, expected) in [
        (RopeStyle::Interleaved, [-2.0, 1.0, 3.0, 4.0, 5.0]),
        (RopeStyle::Neox, [-3.0, 2.0, 1.0, 4.0, 5.0]),
    ] {
        let rope = Rope { head_size: 5, style, frequencies: vec![0.0; 2], magnitude: 1.0 };
        let mut head = [1.0, 2.0, 3.0, 4.0, 5.0];
        apply_rope(&rope, &[0.0, 1.0, 1.0, 0.0], &mut head);
        assert_eq!(head, expected);
    }
}

#[test]
fn the_largest_logits_win_and_the_lower_index_on_a_tie() {
    let router = Router::plain(3, Gating::SoftmaxOfTopK);
    let mut routes = vec![];
    select_experts(
        router,
        crate::RouterVectors::NONE,
        &[1.0, 0.0, 1.0, 2.0, 1.0],
        &mut vec![],
        &mut routes,
    );
    assert!(routes.iter().map(|route| route.expert).eq([3, 0, 2]));
    let e = std::f32::consts::E;
    assert!((routes[0].weight - e / (e + 2.0)).abs() < 1e-6);
}
