use super::*;

fn spec(recipe: &Synthetic) -> Spec {
    Spec::from_header(&recipe.header().unwrap()).unwrap()
}

#[test]
fn every_family_is_sized_and_timed_from_its_header_alone() {
    let backend = cpu(1);
    for recipe in Synthetic::every_family() {
        let name = recipe.family.model_type;
        let spec = spec(&recipe);
        let footprint = Footprint::new(&*backend, &spec, 64).unwrap();
        for (layer, &bytes) in spec.layers.iter().zip(&footprint.layer_bytes) {
            // Each weight is rounded up to whole panels and pages.
            let weights: usize = layer.matrices().iter().map(|usage| usage.held).sum();
            let most = layer.file_bytes() + layer.vector_bytes + weights as u64 * (16 << 10);
            assert!((layer.file_bytes()..most).contains(&bytes), "{name}");
        }
        let timing = Timing::measure(&*backend, &spec, KvType::F16, 4 << 20).unwrap();
        assert_eq!(timing.layers.len(), spec.layers.len());
        let times = timing.layers.iter().flat_map(|time| [time.decode_us, time.prefill_us]);
        assert!(times.chain([timing.head_us]).all(|us| us > 0.0 && us.is_finite()), "{name}");
    }
}

#[test]
fn a_layer_beyond_the_budget_is_timed_with_fewer_experts_or_refused() {
    let backend = cpu(1);
    let spec = spec(&Synthetic::moe());
    let whole = Footprint::new(&*backend, &spec, 1).unwrap().layer_bytes[0];
    assert!(Timing::measure(&*backend, &spec, KvType::F16, whole * 2 / 3).is_ok());
    let refused = Timing::measure(&*backend, &spec, KvType::F16, whole / 10);
    assert!(matches!(refused, Err(LoadError::Budget { needed, .. }) if needed < whole));
}

#[test]
fn a_pool_takes_what_its_layers_state() {
    let pipeline = Pipeline::new(&cpu(1), &build(&Synthetic::dense()), &[1]);
    let (executor, kv) = &pipeline.0[1];
    // Two heads of 16 keys and 16 values, at two bytes each.
    assert_eq!(executor.spec().layers[1].mixer.state(KvType::F16).bytes_per_token(), 128);
    assert_eq!(kv.full_bytes(), (3 * 128 * PAGES * PAGE_TOKENS) as u64);
}
