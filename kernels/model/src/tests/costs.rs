use super::*;

#[test]
fn a_pool_takes_what_its_layers_state() {
    let pipeline = Pipeline::new(&cpu(1), &build(&Synthetic::dense()), &[1]);
    let (executor, kv) = &pipeline.0[1];
    // Two heads of 16 keys and 16 values, at two bytes each.
    assert_eq!(executor.spec().layers[1].mixer.state(KvType::F16).bytes_per_token(), 128);
    assert_eq!(kv.full_bytes(), (3 * 128 * PAGES * PAGE_TOKENS) as u64);
}
