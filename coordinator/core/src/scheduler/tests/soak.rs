//! Seeded crowds on small pools. The rig checks each token, and the pages after each event.

use covey_cache::{CacheKind, CacheLayout, PAGE_TOKENS as PAGE};
use covey_proto::peer::Submit;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    pipeline::VOCABULARY,
    rig::{Rig, config, drafts, gateway, kinds, pages, request, text},
};
use crate::scheduler::{Scheduler, SchedulerConfig};

/// A layout in which windows get their group, however few `kv_pages` there are.
fn layout(kinds: Vec<CacheKind>, kv_pages: u32, parallel: u32) -> CacheLayout {
    let mut groups = CacheLayout::plan(kinds, u32::MAX, parallel).groups().to_vec();
    groups[0].blocks = kv_pages;
    CacheLayout::new(groups).unwrap()
}

/// A small pool with any of the cache groups, and any way of drafting.
fn any_config(rng: &mut StdRng) -> SchedulerConfig {
    let context: u32 = rng.random_range(128..700);
    let parallel = rng.random_range(1..10);
    let window = [0, 0, 1, 128, 129, 300][rng.random_range(0..6)];
    let kinds = kinds(window, rng.random_bool(0.3), rng.random_bool(0.3));
    let drafts = drafts(
        [Some(0), None, Some(1), Some(7), Some(40)][rng.random_range(0..5)],
        [None, Some(1), Some(5)][rng.random_range(0..3)],
    );
    let kv_pages = context.div_ceil(PAGE as u32) + rng.random_range(0..8);
    SchedulerConfig {
        context,
        cache: layout(kinds, kv_pages, parallel),
        drafts,
        parallel,
        prefix_cache: rng.random_bool(0.85),
        ..config(rng.random_range(1..5))
    }
}

/// Prompts come from a few texts and often end at a page's edge, so that they share and part often.
fn any_request(rng: &mut StdRng, context: usize) -> Submit {
    let length = match rng.random_bool(0.4) {
        true => rng.random_range(1..=context / PAGE) * PAGE + rng.random_range(0..3) - 1,
        false => rng.random_range(1..context),
    };
    let mut prompt = text(rng.random_range(0..3), length.min(context - 1));
    if rng.random_bool(0.5) {
        let at = rng.random_range(0..prompt.len());
        prompt[at] = rng.random_range(0..2);
    }
    let mut submit = request(prompt, [0, 1, 2, 40, 300][rng.random_range(0..5)]);
    submit.score_prompt = rng.random_bool(0.2);
    submit.end_tokens = (0..3).map(|_| rng.random_range(0..VOCABULARY)).collect();
    let sampling = submit.sampling.as_mut().unwrap();
    sampling.seed = rng.random_range(0..2);
    sampling.presence_penalty = if rng.random_bool(0.1) { 1.0 } else { 0.0 };
    submit
}

#[test]
fn every_answer_equals_its_lone_run_whatever_drafts_shares_preempts_or_cancels() {
    let mut preempting_runs = 0;
    let mut cached_tokens = 0;
    for seed in 0..250 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut rig = Rig::new(any_config(rng));
        let context = rig.scheduler.config.context;
        rig.drafter.0 = [0.3, 0.9, 0.995][rng.random_range(0..3)];
        for _ in 0..30 {
            let id = rig.submit(any_request(rng, context as usize));
            for _ in 0..[0, 0, 1, 3, 80][rng.random_range(0..5)] {
                rig.step();
            }
            if rng.random_bool(0.3) {
                rig.cancel(rng.random_range(id.saturating_sub(4)..=id));
            }
        }
        rig.run();
        preempting_runs += u32::from(rig.preempted);
        for client in rig.clients {
            cached_tokens += client.end.unwrap().unwrap().cached_tokens;
        }
    }
    assert!(preempting_runs > 20 && cached_tokens > 100_000, "{preempting_runs} {cached_tokens}");
}

#[test]
fn a_migration_at_any_moment_changes_no_answer_and_recomputes_only_if_an_import_fails() {
    let mut imports = 0;
    for seed in 0..100 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut rig = Rig::new(any_config(rng));
        let context = rig.scheduler.config.context;
        rig.drafter.0 = 0.9;
        for _ in 0..12 {
            rig.submit(any_request(rng, context as usize));
            for _ in 0..[0, 1, 3, 80][rng.random_range(0..4)] {
                rig.step();
            }
            rig.scheduler.set_draining(true);
            rig.drain();
            rig.run_until(|rig| rig.scheduler.is_drained());
            let before = rig.scheduler.running_tokens();
            let is_donor_lost = rng.random_bool(0.2);
            let exported = rig.pipeline.replace_stages(is_donor_lost);
            let mut config = rig.scheduler.config.clone();
            config.epoch.counter += 1;
            rig.scheduler.migrate_to(config, vec![gateway()]);
            // The rig would go straight on to the spans that follow the imports.
            while !rig.scheduler.donors().is_empty() {
                let step = rig.scheduler.poll_step(rig.now).unwrap();
                assert!(step.spans.is_empty());
                let (_, result) = rig.pipeline.run(&step, rig.now);
                rig.scheduler.handle_result(result, rig.now).unwrap();
            }
            assert_eq!(rig.scheduler.running_tokens(), if is_donor_lost { 0 } else { before });
            imports += exported;
            rig.drain();
        }
        rig.run();
        assert!(rig.clients.iter().all(|client| matches!(client.end, Some(Ok(_)))));
    }
    assert!(imports > 3000, "{imports}");
}

#[test]
fn a_scheduler_that_is_restored_from_a_snapshot_has_the_same_hits_as_the_original() {
    for seed in 0..40 {
        println!("seed {seed}");
        let hits = |restores: bool| {
            let rng = &mut StdRng::seed_from_u64(seed);
            let window = [0, 0, 128, 300][rng.random_range(0..4)];
            let cache = layout(kinds(window, rng.random_bool(0.3), rng.random_bool(0.3)), 12, 2);
            let config = SchedulerConfig { context: 700, cache, parallel: 2, ..config(2) };
            let mut rig = Rig::new(config.clone());
            let mut hits = Vec::new();
            for _ in 0..15 {
                hits.push(rig.serve(any_request(rng, 700)).unwrap().cached_tokens);
                if restores {
                    let cache = rig.scheduler.snapshot();
                    rig.scheduler = Scheduler::restore(config.clone(), &cache).unwrap();
                }
            }
            hits
        };
        assert_eq!(hits(true), hits(false));
    }
}

#[test]
fn a_snapshot_that_does_not_fit_the_pool_is_refused() {
    let mut rig = Rig::new(config(1));
    rig.serve(request(text(0, 300), 1)).unwrap();
    let cache = rig.scheduler.snapshot();
    assert!(Scheduler::restore(SchedulerConfig { cache: pages(2), ..config(1) }, &cache).is_none());
    for id in [cache.pages[1].id, 64] {
        let mut wrong = cache.clone();
        wrong.pages[0].id = id;
        assert!(Scheduler::restore(config(1), &wrong).is_none());
    }
}

#[test]
fn crowds_of_200_of_whom_a_third_hang_up_leave_every_page_free_and_memory_flat() {
    let mut rig = Rig::new(SchedulerConfig { cache: pages(1000), parallel: 8, ..config(2) });
    for crowd in 0..3u64 {
        let submit = |client: u64| rig.submit(request(text(200 * crowd + client, 40), 30));
        let ids: Vec<_> = (0..200).map(submit).collect();
        for &id in ids.iter().step_by(3) {
            rig.run_until(|rig| rig.clients[id].arrivals.len() >= id % 5);
            rig.cancel(id);
        }
        rig.run();
        assert!(rig.pipeline.pages_written.len() <= 3 * 8 + 1);
    }
}
