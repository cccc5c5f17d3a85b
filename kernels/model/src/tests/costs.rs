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
