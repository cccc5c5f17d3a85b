//! The prefix cache. The rig checks every answer, so these tests need only count the work.

use covey_cache::CacheLayout;

use super::rig::{Rig, config, kinds, pages, request, text};
use crate::scheduler::SchedulerConfig;

fn cached(rig: &mut Rig, prompt: Vec<u32>) -> u32 {
    rig.serve(request(prompt, 1)).unwrap().cached_tokens
}

#[test]
fn a_second_turn_computes_only_its_new_tokens_despite_a_side_request() {
    let mut rig = Rig::new(config(2));
    let first = rig.serve(request(text(0, 2000), 30)).unwrap();
    rig.serve(request(text(1, 300), 30)).unwrap();
    let before = rig.pipeline.rows;
    let second = rig.serve(request([text(0, 2000), rig.output(0), text(2, 20)].concat(), 1));
    let second = second.unwrap();
    assert_eq!((second.cached_tokens, rig.pipeline.rows - before), (2029, 21));
    assert!(second.prompt_us * 10 < first.prompt_us);
}

#[test]
fn a_hit_reaches_the_very_token_where_prompts_part() {
    for shared in [1, 127, 128, 129, 256, 299] {
        let mut rig = Rig::new(config(2));
        assert_eq!(cached(&mut rig, text(0, 300)), 0);
        assert_eq!(cached(&mut rig, [text(0, shared), text(1, 50)].concat()), shared as u32);
        assert_eq!(cached(&mut rig, text(0, 300)), 299, "the first prompt was written over");
    }
}

#[test]
fn a_cancelled_prefill_keeps_its_progress() {
    let mut rig = Rig::new(config(2));
    let id = rig.submit(request(text(0, 4000), 1));
    rig.run_until(|rig| rig.pipeline.rows >= 2000);
    rig.cancel(id);
    rig.run();
    let computed = rig.pipeline.rows as u32;
    let kept = cached(&mut rig, text(0, 4000));
    assert!(computed < 4000 && kept + 128 > computed, "{kept} of {computed}");
}

#[test]
fn equal_tokens_after_a_different_start_are_no_hit() {
    let mut rig = Rig::new(config(1));
    cached(&mut rig, [text(0, 128), text(2, 200)].concat());
    assert_eq!(cached(&mut rig, [text(1, 128), text(2, 200)].concat()), 0);
}

#[test]
fn requests_that_arrive_together_compute_and_hold_their_common_prefix_once() {
    let mut rig = Rig::new(SchedulerConfig { cache: pages(80), ..config(2) });
    for seed in 1..=8 {
        rig.submit(request([text(0, 1024), text(seed, 10)].concat(), 20));
    }
    rig.run();
    assert!(rig.pipeline.rows <= 1024 + 8 * 29, "{}", rig.pipeline.rows);
    assert_eq!(rig.pipeline.pages_written.len(), 8 + 8);
}

#[test]
fn the_prefix_used_longest_ago_is_evicted_from_its_end() {
    let mut rig = Rig::new(SchedulerConfig { cache: pages(8), ..config(1) });
    cached(&mut rig, text(0, 384));
    cached(&mut rig, text(1, 384));
    cached(&mut rig, text(2, 384));
    assert_eq!(cached(&mut rig, text(0, 384)), 256);
    assert_eq!(cached(&mut rig, text(2, 384)), 383);
}

#[test]
fn without_the_cache_every_token_is_computed() {
    let mut rig = Rig::new(SchedulerConfig { prefix_cache: false, ..config(1) });
    assert_eq!([0, 0].map(|seed| cached(&mut rig, text(seed, 300))), [0, 0]);
    assert_eq!((rig.pipeline.rows, rig.pipeline.pages_written.len()), (600, 3));
}

#[test]
fn windowed_and_recurrent_layers_resume_where_an_answer_started_and_where_prompts_parted() {
    for (window, is_recurrent) in [(200, false), (0, true)] {
        let cache = CacheLayout::plan(kinds(window, is_recurrent, false), 200, 1);
        let mut rig = Rig::new(SchedulerConfig { parallel: 1, cache, ..config(2) });
        let mut cached = |prompt, tokens| rig.serve(request(prompt, tokens)).unwrap().cached_tokens;
        assert_eq!(cached(text(0, 3000), 900), 0);
        assert_eq!(cached(text(1, 2000), 10), 0);
        assert_eq!(cached(text(0, 3100), 1), 23 * 128);
        let branch = |seed| [text(0, 1000), text(seed, 300)].concat();
        assert_eq!(cached(branch(2), 1), 0);
        assert_eq!(cached(branch(3), 1), 7 * 128);
    }
}
