use super::*;

/// Each cached token adds a quarter of a microsecond to a layer's decode, and a fifth of that to its
/// prefill.
fn with_attention(mut input: PlanInput) -> PlanInput {
    let devices = input.candidates.iter_mut().flat_map(|node| &mut node.profile.devices);
    for cost in devices.flat_map(|device| &mut device.layers) {
        cost.cached_token_decode_us = 0.25;
        cost.cached_token_prefill_us = 0.05;
    }
    input
}

#[test]
fn the_speed_at_depth_counts_the_tokens_that_each_layer_sees() {
    let mut input = with_attention(input(&[2000], auto()));
    for layer in &mut input.candidates[0].profile.layers[..6] {
        layer.window = Some(1064);
    }
    let summary = plan(&input).unwrap().summary;
    let deep = summary.at_depth.unwrap();
    assert_eq!(deep.tokens, 8000);
    let added_us = |deep: f64, shallow: f64| 1e6 / deep - 1e6 / shallow;
    let decode_us = added_us(deep.predicted_tokens_per_second, summary.predicted_tokens_per_second);
    assert!((decode_us - 0.25 * (6.0 * 1000.0 + 2.0 * 7936.0)).abs() < 1e-3, "{decode_us}");
    let prefill_us = added_us(
        deep.predicted_prefill_tokens_per_second,
        summary.predicted_prefill_tokens_per_second,
    );
    assert!((prefill_us - 0.05 * (6.0 * 808.0 + 2.0 * 7744.0)).abs() < 1e-3, "{prefill_us}");
}

#[test]
fn the_depth_is_at_most_the_context_and_a_short_context_has_none() {
    let depth = |tokens| {
        let planned = plan(&with_attention(input(&[2000], context(tokens)))).unwrap();
        planned.summary.at_depth.map(|deep| deep.tokens)
    };
    assert_eq!([depth(4096), depth(1024)], [Some(4096), None]);
}
