use covey_formats::{BlockType, Header, TensorInfo, Value};

use super::*;

fn refusal(change: impl FnOnce(&mut Header)) -> String {
    let mut header = Synthetic::dense().header().unwrap();
    change(&mut header);
    Spec::from_header(&header).unwrap_err().to_string()
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let cases: [(&str, Value, &str); 7] = [
        ("general.architecture", "mamba".into(), "\"mamba\" is not supported"),
        ("general.type", "adapter".into(), "\"adapter\", not a model"),
        ("general.type", "mmproj".into(), "\"mmproj\", not a model"),
        ("llama.rope.scaling.type", "dynamic".into(), "\"dynamic\" rope scaling"),
        ("llama.attention.head_count_kv", 3u32.into(), "head_count_kv is 3"),
        ("llama.block_count", 5u32.into(), "no tensor blk.4."),
        ("llama.feed_forward_length", 64u32.into(), "ffn_gate.weight has the shape"),
    ];
    for (key, value, expected) in cases {
        let message = refusal(|header| header.metadata.insert(key, value));
        assert!(message.contains(expected), "{message}");
    }
    let extra = TensorInfo::new("blk.0.novelty.weight", BlockType::F32, [4]);
    assert!(refusal(|header| header.tensors.push(extra)).contains("blk.0.novelty.weight"));
    assert!(refusal(|header| header.tensors[1].ty = BlockType::Tq1_0).contains("TQ1_0"));
}

#[test]
fn no_value_of_any_key_makes_a_panic() {
    let values: [Value; 8] = [
        0u32.into(),
        1u32.into(),
        3u32.into(),
        u64::MAX.into(),
        (-1i32).into(),
        f32::NAN.into(),
        "text".into(),
        vec![1u32].into(),
    ];
    let backend = cpu(1);
    let mut refused = 0;
    for recipe in Synthetic::every_family() {
        let header = recipe.header().unwrap();
        let keys = header.metadata.iter().filter(|(key, _)| !key.starts_with("tokenizer"));
        for ((key, _), value) in keys.flat_map(|key| values.iter().map(move |value| (key, value))) {
            let mut changed = header.clone();
            changed.metadata.insert(key, value.clone());
            let Ok(spec) = Spec::from_header(&changed) else {
                refused += 1;
                continue;
            };
            // What is accepted must also run.
            if value.as_integer().is_some() {
                let model = recipe.build().unwrap().with_metadata(changed.metadata);
                let mut executor = Executor::new(backend.clone(), Arc::new(model), LIMITS).unwrap();
                executor.load(0..spec.layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
                let mut kv = executor.new_kv(KvType::F16, &layout(false)).unwrap();
                let tables = &layout(false).simple_tables(&[0]);
                let readout = Readout::sample(Sampling::default());
                let spans = &[Span { tokens: &[1, 2], tables, readout, ..Span::default() }];
                let step = Step { spans, ..Step::default() };
                executor.run(&mut kv, &step, &mut ForwardPass::new(&*backend)).unwrap();
            }
        }
    }
    assert!(refused > 100);
}

#[test]
fn a_bad_step_is_refused_and_leaves_the_cache_as_it_was() {
    let model = build(&Synthetic::dense());
    let text = tokens(1, 30);
    let mut pipeline = Pipeline::new(&cpu(1), &model, &[]);
    let plain = pipeline.score(&text, 30);
    let mut sequence = Sequence::new(0, &text);
    pipeline.advance(&mut [(&mut sequence, 10)]);

    let tables = &layout(true).simple_tables(&[1]);
    let beyond = &layout(true).simple_tables(&[PAGES]);
    let over = Span { tokens: &[9; 10], tables, ..Span::default() };
    let many = [0; LIMITS.max_rows];
    let cases = [
        (Span { tokens: &[VOCABULARY_SIZE], ..over.clone() }, "outside the model's vocabulary"),
        (Span { tables: beyond, ..over.clone() }, "names block 8"),
        (Span { tables: &tables[..1], ..over.clone() }, "a table for each cache group"),
        (Span { position: 120, ..over.clone() }, "past the end of its pages"),
        (Span { tokens: &[], ..over.clone() }, "has no tokens"),
        (Span { readout: Readout::score(&[0; 11], 0), ..over.clone() }, "scores more tokens"),
        (Span { tokens: &many, ..over.clone() }, "at most 512"),
    ];
    for (bad, expected) in cases {
        let error = pipeline.run(Step { spans: &[over.clone(), bad], ..Step::default() });
        let message = error.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(pipeline.finish(sequence, 10), plain);
}

#[test]
fn an_abandoned_load_runs_nothing_until_it_is_finished() {
    let model = build(&Synthetic::dense());
    let mut pipeline = Pipeline::new(&cpu(1), &model, &[1]);
    let (executor, kv) = &mut pipeline.0[0];
    let pass = &mut pipeline.1;
    let abandoned = executor.load(0..2, |_, _| ControlFlow::Break(()));
    assert!(matches!(abandoned, Err(LoadError::Abandoned)));
    assert!(matches!(executor.run(kv, &Step::default(), pass), Err(RunError::NotLoaded)));
    executor.load(0..2, |_, _| ControlFlow::Continue(())).unwrap();
    assert!(matches!(executor.run(kv, &Step::default(), pass), Err(RunError::ForeignKv)));
    let beyond = executor.load(3..5, |_, _| ControlFlow::Continue(()));
    assert!(matches!(beyond, Err(LoadError::Range { .. })));
}

#[test]
fn a_load_on_several_threads_reports_in_order_and_stops_when_abandoned() {
    let model = build(&Synthetic { layers: 8, ..Synthetic::moe() });
    let mut executor = Executor::new(cpu(3), Arc::clone(&model), LIMITS).unwrap();
    let mut calls = 0;
    let abandoned = executor.load(0..8, |_, _| {
        calls += 1;
        if calls < 40 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    assert!(matches!(abandoned, Err(LoadError::Abandoned)));
    assert_eq!(calls, 40);

    let mut reports = Vec::new();
    let finished = executor.load(0..8, |done, total| {
        reports.push((done, total));
        ControlFlow::Continue(())
    });
    finished.unwrap();
    assert!(reports.is_sorted() && reports.last().is_some_and(|(done, total)| done == total));
    assert_eq!(executor.layers(), 0..8);
}
