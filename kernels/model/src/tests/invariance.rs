use covey_backend::Scalar;
use covey_formats::{BlockType, GgufFile};

use super::*;

/// The length of the test's text, which is long enough to pass the edge of a page.
const LENGTH: usize = 150;

/// Calls `check` for each family, with both kinds of arithmetic, and with the scores of one plain
/// run.
fn for_every_model(check: impl Fn(&str, &Arc<dyn TensorSource>, &[u32], &[Token])) {
    for recipe in Synthetic::every_family() {
        for weights in [BlockType::Q4_0, BlockType::F16] {
            let name = format!("{} in {weights}", recipe.family.model_type);
            let model = build(&Synthetic { weights, ..recipe });
            let text = tokens(1, LENGTH);
            let plain = Pipeline::new(&cpu(1), &model, &[]).score(&text, LENGTH);
            let favourites = plain.iter().map(|token| token.top[0].id);
            assert!(favourites.collect::<std::collections::HashSet<_>>().len() > 10, "{name}");
            check(&name, &model, &text, &plain);
        }
    }
}

#[test]
fn every_legal_cut_gives_the_same_bits() {
    for_every_model(|name, model, text, plain| {
        let spec = Spec::from_header(model.header()).unwrap();
        let cuts: Vec<_> = (1..spec.layers.len()).collect();
        assert!(cuts.len() >= 2, "{name}");
        for cuts in cuts.chunks(1).chain([&cuts[..]]) {
            let scores = Pipeline::new(&cpu(1), model, cuts).score(text, 100);
            assert!(scores == plain, "{name}, cut at {cuts:?}");
        }
    });
}

#[test]
fn every_chunk_size_gives_the_same_bits() {
    for_every_model(|name, model, text, plain| {
        let mut pipeline = Pipeline::new(&cpu(1), model, &[]);
        for chunk in [1, 2, 7, 33, 127, 128, 129] {
            assert!(pipeline.score(text, chunk) == plain, "{name}, chunks of {chunk}");
        }
    });
}

#[test]
fn other_sequences_in_the_batch_change_no_bit() {
    for_every_model(|name, model, text, plain| {
        let mut pipeline = Pipeline::new(&cpu(1), model, &[1]);
        let mut before = Sequence::new(1, &tokens(2, 90));
        let mut ours = Sequence::new(2, text);
        let mut after = Sequence::new(3, &tokens(3, 200));
        for rows in [5, 1, 1, 40, 3].into_iter().cycle().take(15) {
            pipeline.advance(&mut [(&mut before, 9), (&mut ours, rows), (&mut after, 1)]);
        }
        assert!(ours.scores == plain, "{name}");
    });
}

#[test]
fn a_shared_and_copied_prefix_gives_the_same_bits() {
    const SHARED: usize = PAGE_TOKENS + 7;
    for_every_model(|name, model, text, plain| {
        let mut pipeline = Pipeline::with_layout(&cpu(1), model, &[1], &layout(false));
        let mut first = Sequence::new(0, &[&text[..SHARED], &tokens(4, 30)].concat());
        pipeline.advance(&mut [(&mut first, SHARED)]);
        let mut second = Sequence { position: SHARED, ..Sequence::new(1, text) };
        second.pages[0] = first.pages[0];
        second.slots.from = first.slots.from;
        first.slots.to = 5;
        let copies = &[BlockCopy { group: 0, from: first.pages[1], to: second.pages[1] }];
        pipeline.run(Step { copies, ..Step::default() }).unwrap();
        pipeline.finish(first, 10);
        assert!(pipeline.finish(second, 10) == plain[SHARED..], "{name}");
    });
}

#[test]
fn a_sequence_goes_on_with_the_same_bits_in_stores_to_which_its_blocks_were_moved() {
    const MOVED_AT: usize = 3 * PAGE_TOKENS + 9;
    let backend = cpu(1);
    let layout = CacheLayout::simple(4);
    let tables = &layout.simple_tables(&[2, 0, 3, 1]);
    let text = tokens(8, MOVED_AT + 6);
    let score = |executor: &Executor<Cpu>, kv: &mut KvStore<Cpu>, rows: std::ops::Range<usize>| {
        let readout = Readout::score(&text[rows.start + 1..=rows.end], 2);
        let position = rows.start as u32;
        let spans = &[Span { position, tokens: &text[rows], tables, readout, ..Span::default() }];
        let mut pass = ForwardPass::new(&*backend);
        match executor.run(kv, &Step { spans, ..Step::default() }, &mut pass).unwrap() {
            Output::Tokens(mut results) => results.remove(0).unwrap().scored,
            Output::Activations(_) => unreachable!("the last stage gives tokens"),
        }
    };
    let mut groups_moved = std::collections::BTreeSet::new();
    for recipe in Synthetic::every_family().chain([Synthetic::dense()]) {
        let mut executor = Executor::new(backend.clone(), build(&recipe), LIMITS).unwrap();
        executor.load(0..executor.spec().layers.len(), |_, _| ControlFlow::Continue(())).unwrap();
        let ty = "q8_0".parse().unwrap();
        let [mut old, mut new] = [(); 2].map(|()| executor.new_kv(ty, &layout).unwrap());
        score(&executor, &mut old, 0..MOVED_AT);
        for layer in old.cache_layers() {
            for (group, &CacheGroup { blocks, .. }) in (0..).zip(layout.groups()) {
                for block in (0..blocks).map(|block| covey_cache::BlockRef { group, block }) {
                    let mut bytes = Vec::new();
                    if old.read_block(&backend, layer, block, &mut bytes).is_ok() {
                        assert!(new.write_block(&backend, layer, block, &bytes[1..]).is_err());
                        new.write_block(&backend, layer, block, &bytes).unwrap();
                        groups_moved.insert(group);
                    }
                }
            }
        }
        let [stayed, moved] =
            [old, new].map(|mut kv| score(&executor, &mut kv, MOVED_AT..MOVED_AT + 5));
        assert!(stayed == moved, "{}", recipe.family.model_type);
    }
    assert_eq!(groups_moved.len(), layout.groups().len());
}

#[test]
fn the_scalar_reference_every_instruction_set_and_any_threads_give_the_same_bits() {
    for_every_model(|name, model, text, plain| {
        assert!(Pipeline::new(&Arc::new(Scalar), model, &[]).score(text, 64) == plain, "{name}");
        for isa in Isa::available() {
            let backend = Arc::new(Cpu::new(3, isa).unwrap());
            assert!(Pipeline::new(&backend, model, &[]).score(text, 74) == plain, "{name}, {isa}");
        }
    });
}

#[test]
fn a_drawn_token_has_the_log_probability_that_scoring_gives_it() {
    let model = build(&Synthetic::moe());
    let mut text = tokens(5, 20);
    let mut pipeline = Pipeline::new(&cpu(1), &model, &[2]);
    let sampling = Sampling { temperature: 1.0, top_logprobs: Some(2), ..Sampling::default() };
    let tables = &layout(true).simple_tables(&[0]);
    let spans =
        &[Span { tokens: &text, tables, readout: Readout::sample(sampling), ..Span::default() }];
    let drawn = pipeline.run(Step { spans, ..Step::default() }).unwrap().remove(0).sampled.unwrap();
    text.push(drawn.id);
    assert_eq!(pipeline.score(&text, 8).last(), Some(&drawn));
}

#[test]
fn a_stage_that_moves_loads_only_what_it_lacks_and_gives_the_same_bits() {
    let model = build(&Synthetic::dense());
    let text = tokens(6, 20);
    let mut pipeline = Pipeline::new(&cpu(1), &model, &[1]);
    let before = pipeline.score(&text, 20);
    let layer_bytes = pipeline.0[0].0.spec().layers[0].file_bytes();
    for ((executor, kv), (range, lacking)) in pipeline.0.iter_mut().zip([(0..3, 2), (3..4, 0)]) {
        let mut read = 0;
        let progress = |done, _| {
            read = done;
            ControlFlow::Continue(())
        };
        executor.load(range, progress).unwrap();
        assert_eq!(read, lacking * layer_bytes);
        *kv = executor.new_kv(KvType::F16, &layout(true)).unwrap();
    }
    assert_eq!(pipeline.score(&text, 20), before);
}

#[test]
fn a_written_file_is_the_same_model_in_every_readable_type() {
    use BlockType::*;
    let folder = tempfile::tempdir().unwrap();
    let text = tokens(7, 6);
    for weights in [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K] {
        let recipe = Synthetic { weights, layers: 1, ..Synthetic::dense() };
        let path = folder.path().join("model.gguf");
        recipe.write(&path).unwrap();
        let file: Arc<dyn TensorSource> = Arc::new(GgufFile::open(&path).unwrap());
        let [written, built] =
            [file, build(&recipe)].map(|model| Pipeline::new(&cpu(1), &model, &[]).score(&text, 6));
        assert_eq!(written, built, "{weights}");
    }
}
