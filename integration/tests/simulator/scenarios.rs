//! What a cluster does in chosen situations.

use std::time::Duration;

use covey_gateway::tracker::SequenceId;
use covey_integration::simulator::{World, load_request};
use covey_proto::{
    Failure, FailureKind,
    admin::{ForgetRequest, Model, NodeState, UnloadRequest},
    peer::{Drafting, LoadOptions, ModelState, Presence, Split, admin_call::Request},
};

/// Memory in MiB that holds the whole model, and that holds half of it.
pub const WHOLE: u64 = 1000;
const HALF: u64 = 500;

pub fn auto() -> LoadOptions {
    LoadOptions::default()
}

pub fn pipeline() -> LoadOptions {
    LoadOptions { split: Split::Pipeline.into(), ..auto() }
}

pub fn holders(model: &Model) -> Vec<&str> {
    let mut nodes: Vec<_> = model.stages.iter().map(|stage| stage.node.as_str()).collect();
    nodes.sort_unstable();
    nodes
}

/// A settled cluster with this much memory.
pub fn cluster(memory_mib: &[u64]) -> World {
    let mut world = World::new(memory_mib, 0);
    world.start_all().unwrap();
    run(&mut world, 5);
    world
}

pub fn run(world: &mut World, seconds: u64) {
    world.run(Duration::from_secs(seconds)).unwrap();
}

#[track_caller]
pub fn assert_finishes(world: &mut World, gateway: usize, stream: SequenceId) {
    let has_ended = |world: &World| world.hosts[gateway].streams[&stream].end.is_some();
    world.run_until(Duration::from_secs(60), has_ended).unwrap();
    assert_eq!(world.hosts[gateway].streams[&stream].end, Some(Ok(())));
}

#[track_caller]
pub fn assert_serves(world: &mut World, gateway: usize) {
    let stream = world.submit(gateway, 3).unwrap();
    assert_finishes(world, gateway, stream);
}

/// Streams through node 0, with `fault` after the first tokens.
#[track_caller]
pub fn assert_outlives(world: &mut World, fault: impl FnOnce(&mut World)) {
    let stream = world.submit(0, 300).unwrap();
    run(world, 1);
    assert!((1..300).contains(&world.hosts[0].streams[&stream].received));
    fault(world);
    assert_finishes(world, 0, stream);
}

#[test]
fn nodes_that_start_together_agree_on_the_greatest_in_one_term() {
    let mut world = cluster(&[WHOLE; 3]);
    assert_eq!(world.coordinators(), [Some(2); 3]);
    let status = world.status(0).unwrap();
    assert_eq!((status.coordinator.as_str(), status.term, status.links.len()), ("2", 1, 6));
    assert!(status.nodes.iter().all(|node| node.state() == NodeState::Ready));
}

#[test]
fn a_model_loaded_through_a_follower_is_served_through_every_node() {
    let mut world = cluster(&[WHOLE; 3]);
    assert_eq!(holders(&world.load(0, "m", pipeline()).unwrap()), ["0", "1", "2"]);
    for gateway in 0..3 {
        assert_serves(&mut world, gateway);
    }
}

#[test]
fn two_nodes_survive_the_loss_of_either() {
    for lost in 0..2 {
        let mut world = cluster(&[WHOLE; 2]);
        world.load(0, "m", pipeline()).unwrap();
        world.kill(lost);
        run(&mut world, 3);
        assert_serves(&mut world, 1 - lost);
        assert_eq!(world.status(1 - lost).unwrap().nodes[lost].state(), NodeState::Lost);
    }
}

#[test]
fn a_returning_node_does_not_unseat_the_coordinator() {
    let mut world = cluster(&[WHOLE; 3]);
    world.kill(2);
    run(&mut world, 3);
    world.start(2);
    run(&mut world, 5);
    assert_eq!(world.coordinators(), [Some(1); 3]);
}

#[test]
fn a_stream_outlives_a_stage_a_link_between_stages_and_the_coordinator() {
    let faults: [fn(&mut World); 5] = [
        |world| world.kill(1),
        |world| world.kill(2),
        |world| world.set_link(1, 2, false),
        |world| world.freeze(2, Duration::from_secs(4)),
        |world| world.drop_stages(1).unwrap(),
    ];
    for fault in faults {
        let mut world = cluster(&[WHOLE; 3]);
        world.load(0, "m", pipeline()).unwrap();
        assert_outlives(&mut world, fault);
    }
}

#[test]
fn a_stream_outlives_a_node_that_sends_heartbeats_and_never_loads() {
    let mut world = cluster(&[WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    assert_outlives(&mut world, |world| {
        world.hosts[1].hangs = true;
        world.drop_stages(1).unwrap();
        run(world, 120);
    });
    assert!(world.status(0).unwrap().models[0].unused[0].reason.contains("no progress"));
}

#[test]
fn a_paused_node_hands_its_layers_over_and_gets_work_again_when_it_resumes() {
    for node in 0..3 {
        let mut world = cluster(&[WHOLE; 3]);
        world.load(0, "m", pipeline()).unwrap();
        assert_outlives(&mut world, |world| world.set_presence(node, Presence::Paused).unwrap());
        let status = world.status(0).unwrap();
        assert_eq!(status.nodes[node].state(), NodeState::Paused);
        assert_eq!(world.hosts[node].stage().unwrap().reports(), []);
        world.set_presence(node, Presence::Active).unwrap();
        run(&mut world, 3);
        assert_eq!(holders(&world.status(0).unwrap().models[0]).len(), 3);
    }
}

#[test]
fn a_node_that_keeps_dropping_out_is_held_back_for_a_minute() {
    let mut world = cluster(&[WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    for is_up in [false, true].repeat(3) {
        world.set_reach(0, is_up);
        run(&mut world, 6);
    }
    let model = &world.status(1).unwrap().models[0];
    assert_eq!(holders(model), ["1", "2"]);
    assert!(model.unused[0].reason.contains("held back"));
    run(&mut world, 60);
    assert_eq!(holders(&world.status(1).unwrap().models[0]).len(), 3);
}

#[test]
fn a_node_that_reaches_only_a_follower_does_not_lead_and_names_the_link() {
    let mut world = cluster(&[WHOLE; 3]);
    world.set_link(0, 2, false);
    run(&mut world, 3);
    let refusal = world.status(0).unwrap_err().to_string();
    assert!(refusal.contains("the link from 0 to the coordinator 2 is down"), "{refusal}");
    assert_eq!(world.coordinators(), [None, Some(2), Some(2)]);
}

#[test]
fn a_node_of_another_version_shows_as_incompatible_and_does_not_lead() {
    let mut world = cluster(&[WHOLE; 3]);
    world.set_reach(2, false);
    world.meet_incompatible_peer(0, 2, false).unwrap();
    world.meet_incompatible_peer(2, 0, true).unwrap();
    run(&mut world, 10);
    assert_eq!(world.coordinators(), [Some(1), Some(1), None]);
    assert_eq!(world.status(0).unwrap().nodes[2].state(), NodeState::Incompatible);
    assert!(world.status(2).unwrap_err().to_string().contains("incompatible with 0"));
}

#[test]
fn a_new_node_that_brings_no_gain_moves_nothing() {
    let mut world = cluster(&[WHOLE; 3]);
    world.kill(0);
    run(&mut world, 3);
    world.load(1, "m", auto()).unwrap();
    let held = |world: &World| [1, 2].map(|node| world.hosts[node].stage().unwrap().reports());
    let before = held(&world);
    world.start(0);
    run(&mut world, 10);
    assert_eq!(held(&world), before);
}

#[test]
fn only_a_lost_node_can_be_forgotten_and_then_every_node_forgets_it() {
    let mut world = cluster(&[WHOLE; 3]);
    let forget = || Request::Forget(ForgetRequest { name: "0".into() });
    assert!(world.call(1, forget()).unwrap_err().to_string().contains("is running"));
    world.kill(0);
    run(&mut world, 3);
    world.call(1, forget()).unwrap();
    run(&mut world, 1);
    world.kill(2);
    run(&mut world, 3);
    let names: Vec<_> = world.status(1).unwrap().nodes.into_iter().map(|node| node.name).collect();
    assert_eq!(names, ["1", "2"]);
}

#[test]
fn a_model_that_no_longer_fits_comes_back_with_the_node() {
    let mut world = cluster(&[HALF; 2]);
    world.load(0, "m", auto()).unwrap();
    world.kill(0);
    run(&mut world, 3);
    assert_eq!(world.status(1).unwrap().models[0].state(), ModelState::Unavailable);
    world.start(0);
    run(&mut world, 5);
    assert_serves(&mut world, 0);
}

#[test]
fn a_cluster_restarted_from_cold_loads_its_models_again() {
    let mut world = cluster(&[HALF; 2]);
    world.load(0, "m", auto()).unwrap();
    run(&mut world, 1);
    for node in 0..2 {
        world.kill(node);
    }
    for node in 0..2 {
        world.start(node);
        run(&mut world, 5);
    }
    assert_serves(&mut world, 1);
}

#[test]
fn a_load_that_does_not_fit_or_never_serves_changes_nothing() {
    let mut world = cluster(&[WHOLE]);
    world.hosts[0].load_failure = Some(Failure::new(FailureKind::Invalid, "the file is truncated"));
    assert!(world.load(0, "m", auto()).unwrap_err().to_string().contains("the file is truncated"));
    assert_eq!(world.status(0).unwrap().models, []);

    world.hosts[0].load_failure = None;
    run(&mut world, 1);
    world.load(0, "m", auto()).unwrap();
    world.load(0, "second", auto()).unwrap_err();
    assert_eq!(world.status(0).unwrap().models.len(), 1);
    assert_serves(&mut world, 0);
}

#[test]
fn a_node_that_cannot_load_its_stage_is_planned_around() {
    let mut world = cluster(&[WHOLE; 2]);
    world.hosts[0].load_failure = Some(Failure::new(FailureKind::Internal, "the disk is full"));
    let model = world.load(0, "m", pipeline()).unwrap();
    assert_eq!(holders(&model), ["1"]);
    assert!(model.unused[0].reason.contains("the disk is full"));
}

#[test]
fn a_node_that_could_not_load_gets_another_chance_when_it_restarts() {
    let mut world = cluster(&[WHOLE; 2]);
    world.hosts[0].load_failure = Some(Failure::new(FailureKind::Internal, "the disk is full"));
    world.load(1, "m", pipeline()).unwrap();
    world.kill(0);
    world.hosts[0].load_failure = None;
    world.start(0);
    run(&mut world, 5);
    assert_eq!(holders(&world.status(1).unwrap().models[0]), ["0", "1"]);
}

#[test]
fn nodes_that_cannot_reach_each_other_are_not_neighbours_until_they_can() {
    let mut world = cluster(&[HALF, HALF, HALF, 10]);
    world.set_link(0, 1, false);
    world.set_link(0, 2, false);
    run(&mut world, 3);
    let model = world.load(3, "m", auto()).unwrap();
    assert_eq!(holders(&model), ["1", "2"]);

    let mut world = cluster(&[HALF, HALF, 10]);
    world.set_link(0, 1, false);
    assert!(
        world.load(2, "m", auto()).unwrap_err().to_string().contains("has no connection to node")
    );

    let mut world = cluster(&[WHOLE, WHOLE, 10]);
    world.set_link(0, 1, false);
    assert_eq!(world.load(2, "m", pipeline()).unwrap().stages.len(), 1);
    world.set_link(0, 1, true);
    run(&mut world, 3);
    assert_eq!(holders(&world.status(2).unwrap().models[0]), ["0", "1"]);
}

#[test]
fn a_load_whose_first_token_is_always_lost_fails_instead_of_hanging() {
    let mut world = cluster(&[WHOLE]);
    world.hosts[0].step_failure = Some(Failure::new(FailureKind::Unavailable, "no way through"));
    assert!(world.load(0, "m", auto()).unwrap_err().to_string().contains("no way through"));
}

#[test]
fn a_plan_made_before_its_links_were_measured_is_made_again() {
    let mut world = cluster(&[HALF; 2]);
    let set_unmeasured = |world: &mut World, unmeasured| {
        for node in 0..2 {
            world.hosts[node].unmeasured = unmeasured;
        }
        run(world, 2);
    };
    set_unmeasured(&mut world, true);
    let guessed = world.load(0, "m", auto()).unwrap();
    assert!(guessed.notes[0].contains("not measured"));
    set_unmeasured(&mut world, false);
    let measured = &world.status(0).unwrap().models[0];
    assert!(measured.notes.is_empty());
    assert!(measured.predicted_tokens_per_second > guessed.predicted_tokens_per_second);
}

#[test]
fn a_node_that_was_held_up_does_not_take_the_others_for_lost() {
    for node in 0..2 {
        let mut world = cluster(&[HALF; 2]);
        world.load(0, "m", auto()).unwrap();
        assert_outlives(&mut world, |world| world.hold_up(node, Duration::from_secs(10)));
        assert_eq!(world.status(0).unwrap().term, 1);
    }
}

#[test]
fn a_model_that_took_the_spare_memory_leaves_room_for_an_older_one_after_a_restart() {
    let mut world = cluster(&[2 * WHOLE]);
    world.kv_bytes_per_token = 40_000;
    world.load(0, "m", LoadOptions { context: Some(384), ..auto() }).unwrap();
    let greedy = world.load(0, "a", auto()).unwrap();
    assert!(greedy.context < 2048);
    world.kill(0);
    world.start(0);
    run(&mut world, 5);
    assert_eq!(world.status(0).unwrap().models[0].context, greedy.context);
    assert_serves(&mut world, 0);
}

#[test]
fn a_model_that_lacked_memory_is_placed_as_soon_as_another_is_unloaded() {
    let mut world = cluster(&[WHOLE; 2]);
    world.load(1, "first", auto()).unwrap();
    world.load(1, "m", auto()).unwrap();
    world.kill(0);
    run(&mut world, 70);
    let models = world.status(1).unwrap().models;
    let [kept, waiting] = [ModelState::Ready, ModelState::Unavailable]
        .map(|state| models.iter().find(|model| model.state() == state).unwrap().name.clone());
    world.call(1, Request::Unload(UnloadRequest { name: kept })).unwrap();
    run(&mut world, 1);
    let left = &world.status(1).unwrap().models[0];
    assert_eq!((&left.name, left.state()), (&waiting, ModelState::Ready));
}

#[test]
fn a_draft_model_gives_its_memory_to_its_model_and_comes_back_with_the_lost_node() {
    let mut world = cluster(&[1, WHOLE, WHOLE]);
    let Request::Load(small) = load_request("small", auto()) else { unreachable!() };
    let drafting = Some(Drafting { model: small.source, ..Drafting::default() });
    let model = world.load(0, "m", LoadOptions { drafting, ..auto() }).unwrap();
    let states = |world: &mut World| {
        run(world, 10);
        world.status(0).unwrap().models.iter().map(Model::state).collect::<Vec<_>>()
    };
    assert_eq!(states(&mut world), [ModelState::Ready; 2]);
    let holder = holders(&model)[0].parse().unwrap();
    let stream = world.submit(0, 1000).unwrap();
    run(&mut world, 1);
    world.kill(holder);
    assert_finishes(&mut world, 0, stream);
    assert_eq!(states(&mut world), [ModelState::Ready, ModelState::Unavailable]);
    world.start(holder);
    assert_eq!(states(&mut world), [ModelState::Ready; 2]);
}

#[test]
fn unloading_frees_every_node() {
    let mut world = cluster(&[HALF; 2]);
    world.load(0, "m", auto()).unwrap();
    let unload = || Request::Unload(UnloadRequest { name: "m".into() });
    world.call(0, unload()).unwrap();
    run(&mut world, 2);
    assert!(world.hosts.iter().all(|node| node.stage().unwrap().reports().is_empty()));
    assert!(world.call(0, unload()).unwrap_err().to_string().contains("no model is named"));
}

#[test]
fn a_load_outlives_the_coordinator_that_it_was_sent_to() {
    let mut world = cluster(&[WHOLE; 2]);
    let call = world.begin_call(0, load_request("m", auto())).unwrap();
    world.kill(1);
    world.finish_call(0, call).unwrap();
    assert_serves(&mut world, 0);
}

#[test]
fn both_sides_of_a_partition_serve_and_their_catalogs_merge() {
    let mut world = cluster(&[2 * WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    run(&mut world, 1);
    world.set_reach(2, false);
    run(&mut world, 5);
    assert_serves(&mut world, 0);
    assert_serves(&mut world, 2);
    world.load(2, "second", auto()).unwrap();
    world.set_reach(2, true);
    run(&mut world, 8);
    assert_eq!(world.coordinators(), [Some(1); 3]);
    let states: Vec<_> = world.status(2).unwrap().models.iter().map(Model::state).collect();
    assert_eq!(states, [ModelState::Ready; 2]);
    assert_serves(&mut world, 2);
}

#[test]
fn a_stage_that_served_a_rival_in_a_later_term_is_planned_for_again() {
    let mut world = cluster(&[2 * WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    world.set_reach(0, false);
    run(&mut world, 5);
    assert_serves(&mut world, 0);
    assert_serves(&mut world, 1);
    world.set_reach(0, true);
    run(&mut world, 8);
    assert_eq!(world.coordinators(), [Some(2); 3]);
    assert_eq!(holders(&world.status(0).unwrap().models[0]).len(), 3);
    assert_serves(&mut world, 0);
}
