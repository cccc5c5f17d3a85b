//! Seeded crowds on small pools. The rig checks each token, and the pages after each event.

use covey_proto::peer::Submit;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    pipeline::VOCABULARY,
    rig::{Rig, config, drafts, request, text},
};
use crate::scheduler::{PAGE, Scheduler, SchedulerConfig, state_pools};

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
fn every_answer_equals_its_lone_run_whatever_drafts_shares_pre_empts_or_cancels() {
    let mut pre_empting_runs = 0;
    let mut cached_tokens = 0;
    for seed in 0..250 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let context = rng.random_range(128..700);
        let parallel = rng.random_range(1..10);
        let window = [0, 0, 1, 128, 129, 300][rng.random_range(0..6)];
        let mut rig = Rig::new(SchedulerConfig {
            context,
            state: state_pools(
                parallel,
                u32::MAX,
                window,
                rng.random_bool(0.3),
                rng.random_bool(0.3),
            ),
            drafts: drafts(
                [Some(0), None, Some(1), Some(7), Some(40)][rng.random_range(0..5)],
                [None, Some(1), Some(5)][rng.random_range(0..3)],
            ),
            kv_pages: context.div_ceil(PAGE as u32) + rng.random_range(0..8),
            parallel,
            prefix_cache: rng.random_bool(0.85),
            ..config(rng.random_range(1..5))
        });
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
        pre_empting_runs += u32::from(rig.pre_empted);
        for client in rig.clients {
            cached_tokens += client.end.unwrap().unwrap().cached_tokens;
        }
    }
    assert!(pre_empting_runs > 20 && cached_tokens > 100_000, "{pre_empting_runs} {cached_tokens}");
}

#[test]
fn a_scheduler_that_is_restored_from_a_snapshot_has_the_same_hits_as_the_original() {
    for seed in 0..40 {
        println!("seed {seed}");
        let hits = |restores: bool| {
            let rng = &mut StdRng::seed_from_u64(seed);
            let window = [0, 0, 128, 300][rng.random_range(0..4)];
            let state =
                state_pools(2, u32::MAX, window, rng.random_bool(0.3), rng.random_bool(0.3));
            let config =
                SchedulerConfig { context: 700, kv_pages: 12, parallel: 2, state, ..config(2) };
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
    assert!(Scheduler::restore(SchedulerConfig { kv_pages: 2, ..config(1) }, &cache).is_none());
    for id in [cache.pages[1].id, 64] {
        let mut wrong = cache.clone();
        wrong.pages[0].id = id;
        assert!(Scheduler::restore(config(1), &wrong).is_none());
    }
}

#[test]
fn crowds_of_200_of_whom_a_third_hang_up_leave_every_page_free_and_memory_flat() {
    let mut rig = Rig::new(SchedulerConfig { kv_pages: 1000, parallel: 8, ..config(2) });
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
