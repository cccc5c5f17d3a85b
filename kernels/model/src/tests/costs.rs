use super::*;

#[test]
fn a_pool_takes_what_its_layers_state() {
    let pipeline = Pipeline::new(&cpu(1), &build(&Synthetic::dense()), &[1]);
    let (executor, kv) = &pipeline.0[1];
    // Each token has two heads of 16 keys and 16 values, at two bytes each.
    let states = executor.spec().states(executor.layers(), KvType::F16);
    let sizes: Vec<_> = states.map(|(_, state)| state.size()).collect();
    assert_eq!(sizes[0].bytes_per_token(), 128);
    assert_eq!(kv.block_bytes(1, 0), 128 * PAGE_TOKENS);
    let bytes: u64 = sizes.iter().map(|&size| kv.layout().bytes(size)).sum();
    assert_eq!(bytes, 3 * 128 * u64::from(PAGES) * PAGE_TOKENS as u64);
}

#[test]
fn only_attention_is_slower_at_depth_in_every_family_and_kv_type() {
    let limits = Limits { read_bytes_per_second: 5e10, int8_operations_per_second: 1e12 };
    let cpu = cpu(1);
    for recipe in Synthetic::every_family() {
        let spec = Spec::from_header(&recipe.header().unwrap()).unwrap();
        for kv_type in [KvType::F16, "q8_0".parse().unwrap()] {
            let estimated = Timing::estimate(&*cpu, cpu.layout(), &spec, kv_type, limits);
            let measured = Timing::measure(&*cpu, &spec, kv_type, 1 << 20).unwrap();
            for (index, layer) in spec.layers.iter().enumerate() {
                let [estimated, measured] =
                    [&estimated, &measured].map(|timing| timing.layers[index].per_cached_token);
                let attends = layer.mixer.attention().is_some();
                assert_eq!(estimated.decode_us > 0.0 && estimated.prefill_us > 0.0, attends);
                assert!(measured.decode_us >= 0.0 && measured.prefill_us >= 0.0);
                assert!(attends || measured == DepthTime::default());
            }
        }
    }
}

#[test]
fn a_described_machine_decodes_at_its_bandwidth_or_its_arithmetic_whichever_binds() {
    let cpu = cpu(1);
    let decode_us = |weights, read_bytes_per_second, int8_operations_per_second| {
        let recipe = Synthetic { weights, hidden_size: 1024, ..Synthetic::dense() };
        let spec = Spec::from_header(&recipe.header().unwrap()).unwrap();
        let limits = Limits { read_bytes_per_second, int8_operations_per_second };
        Timing::estimate(&*cpu, cpu.layout(), &spec, KvType::F16, limits).layers[0].decode_us
    };
    let [small, usual] = [covey_formats::BlockType::Iq2Xxs, covey_formats::BlockType::Q4K];
    let slow_memory = decode_us(usual, 1e9, 1e14) / decode_us(small, 1e9, 1e14);
    assert!((1.9..2.4).contains(&slow_memory), "{slow_memory}");
    assert_eq!(decode_us(small, 1e12, 1e10), decode_us(small, 1e13, 1e10));
    assert_ne!(decode_us(small, 1e12, 1e10), decode_us(usual, 1e12, 1e10));
}
