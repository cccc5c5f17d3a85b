//! Speculation, in virtual time. The rig checks each token.

use std::time::Duration;

use covey_proto::peer::{Finished, Submit};

use super::rig::{Rig, config, drafts, gateway, request, text};
use crate::scheduler::{DraftCall, DraftConfig, DraftReply, SchedulerConfig};

const TOKENS: u32 = 1500;

fn rig(stages: usize, chance: f64, drafts: DraftConfig) -> Rig {
    let mut rig = Rig::new(SchedulerConfig { drafts, ..config(stages) });
    rig.drafter.0 = chance;
    rig.lateness = 0.0;
    rig
}

fn serve(stages: usize, chance: f64, drafts: DraftConfig) -> Finished {
    rig(stages, chance, drafts).serve(request(text(0, 20), TOKENS)).unwrap()
}

fn speed(stages: usize, chance: f64, drafts: DraftConfig) -> f64 {
    1.0 / serve(stages, chance, drafts).predicted_us as f64
}

#[test]
fn spans_in_flight_fill_the_stages() {
    let [one, four] = [1, 4].map(|spans| speed(4, 1.0, drafts(Some(3), Some(spans))));
    assert!(one > 2.5 * speed(4, 1.0, drafts(Some(0), None)) && four > 3.5 * one);
}

#[test]
fn the_controller_comes_near_the_best_fixed_setting_and_costs_little_where_nothing_pays() {
    for (stages, chance) in [(1, 0.0), (1, 0.7), (3, 0.7), (3, 0.97)] {
        let settings =
            [0, 1, 2, 4, 8, 16].into_iter().flat_map(|depth| [(depth, 1), (depth, 2), (depth, 4)]);
        let fixed =
            settings.map(|(depth, spans)| speed(stages, chance, drafts(Some(depth), Some(spans))));
        let ratio = speed(stages, chance, drafts(None, None)) / fixed.fold(0.0, f64::max);
        assert!(ratio > if chance == 0.0 { 0.99 } else { 0.9 }, "{stages}, {chance}: {ratio}");
    }
}

#[test]
fn a_drafter_that_was_given_up_is_taken_up_again_when_it_pays() {
    let mut rig = rig(1, 0.0, drafts(None, None));
    assert!(rig.serve(request(text(0, 20), 300)).unwrap().drafted < 60);
    rig.drafter.0 = 1.0;
    assert!(rig.serve(request(text(1, 20), TOKENS)).unwrap().accepted > 3 * TOKENS / 4);
}

#[test]
fn a_request_sets_its_own_depth_and_is_told_what_was_accepted() {
    let mut rig = rig(1, 1.0, drafts(None, Some(1)));
    let mut serve = |depth| {
        rig.serve(Submit { draft_depth: Some(depth), ..request(text(0, 20), 101) }).unwrap()
    };
    assert_eq!([0, 4].map(&mut serve).map(|end| (end.drafted, end.accepted)), [(0, 0), (80, 80)]);
}

#[test]
fn a_crowd_drafts_less_than_a_lone_stream() {
    let mut crowd = rig(1, 0.6, drafts(None, None));
    (0..16).for_each(|seed| _ = crowd.submit(request(text(seed, 20), 200)));
    crowd.run();
    let drafted: u32 =
        crowd.clients.iter().map(|client| client.end.clone().unwrap().unwrap().drafted).sum();
    let alone = serve(1, 0.6, drafts(None, None)).drafted;
    assert!(4 * drafted * TOKENS < alone * 16 * 200, "{drafted}, {alone}");
}

#[test]
fn a_stream_goes_on_without_a_draft_model_that_hangs() {
    let mut rig = rig(1, 1.0, drafts(None, None));
    rig.is_drafter_hung = true;
    let id = rig.submit(request(text(0, 20), 20));
    while rig.step() {}
    assert_eq!(rig.output(id).len(), 1);
    rig.now += Duration::from_secs(2);
    rig.drain();
    rig.run();
}

#[test]
fn a_call_to_the_draft_model_copies_only_the_tokens_that_are_new() {
    const MARK: u32 = u32::MAX;
    let Rig { mut scheduler, mut pipeline, now, .. } = rig(1, 1.0, drafts(Some(2), Some(1)));
    let prompt = text(0, 500);
    scheduler.submit(gateway(), request(prompt.clone(), 10), now);
    let mut first_tokens = Vec::new();
    loop {
        if let Some(step) = scheduler.poll_step(now) {
            scheduler.handle_result(pipeline.run(&step, now).1, now).unwrap();
            continue;
        }
        let Some(DraftCall::Start(mut call)) = scheduler.poll_draft_call() else { break };
        // A mark in the buffer lasts only if the prompt is not written there again.
        first_tokens.push(std::mem::replace(&mut call.text[0], MARK));
        assert_eq!(call.text[1..prompt.len()], prompt[1..]);
        let position = call.text.len();
        let tokens = vec![0; call.count];
        scheduler.handle_draft_reply(DraftReply::Tokens { id: call.id, position, tokens }, now);
        scheduler.handle_draft_reply(DraftReply::Ended { id: call.id, text: call.text }, now);
    }
    assert_eq!(first_tokens[..4], [prompt[0], MARK, MARK, MARK]);
}
