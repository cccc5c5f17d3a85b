use covey_proto::{
    Failure, FailureKind,
    admin::{Model, NodeState, UnloadRequest},
    peer::{LoadOptions, ModelState, Split, admin_call::Request, generated::Event},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::lab::{Lab, load_request};

/// Memory in MiB that holds the whole model, and that holds half of it.
const WHOLE: u64 = 1000;
const HALF: u64 = 500;

fn auto() -> LoadOptions {
    LoadOptions::default()
}

fn pipeline() -> LoadOptions {
    LoadOptions { split: Split::Pipeline.into(), ..auto() }
}

fn holders(model: &Model) -> Vec<&str> {
    let mut nodes: Vec<_> = model.stages.iter().map(|stage| stage.node.as_str()).collect();
    nodes.sort_unstable();
    nodes
}

#[track_caller]
fn assert_serves(lab: &mut Lab, gateway: usize) {
    lab.submit(gateway, 3);
    lab.run(3);
    let last = lab.nodes[gateway].events.pop();
    assert!(matches!(last, Some(Event::Finished(_))), "{last:?}");
}

#[test]
fn nodes_that_start_together_agree_on_the_greatest_in_one_term() {
    let mut lab = Lab::new(&[WHOLE; 3]);
    assert_eq!(lab.coordinators(), [Some(2); 3]);
    let status = lab.status(0);
    assert_eq!((status.coordinator.as_str(), status.term, status.links.len()), ("2", 1, 6));
    assert!(status.nodes.iter().all(|node| node.state() == NodeState::Ready));
}

#[test]
fn a_model_loaded_through_a_follower_is_served_through_every_node() {
    let mut lab = Lab::new(&[WHOLE; 3]);
    assert_eq!(holders(&lab.load(0, "m", pipeline()).unwrap()), ["0", "1", "2"]);
    (0..3).for_each(|gateway| assert_serves(&mut lab, gateway));
}

#[test]
fn two_nodes_survive_the_loss_of_either() {
    for lost in 0..2 {
        let mut lab = Lab::new(&[WHOLE; 2]);
        lab.load(0, "m", pipeline()).unwrap();
        lab.kill(lost);
        lab.run(3);
        assert_serves(&mut lab, 1 - lost);
        assert_eq!(lab.status(1 - lost).nodes[lost].state(), NodeState::Lost);
    }
}

#[test]
fn a_returning_node_does_not_unseat_the_coordinator() {
    let mut lab = Lab::new(&[WHOLE; 3]);
    lab.kill(2);
    lab.run(3);
    lab.start(2);
    lab.run(5);
    assert_eq!(lab.coordinators(), [Some(1); 3]);
}

#[test]
fn a_request_fails_when_a_stage_or_a_link_between_stages_is_lost() {
    let faults: [fn(&mut Lab); 2] = [|lab| lab.kill(1), |lab| lab.set_link(1, 2, true)];
    for fault in faults {
        let mut lab = Lab::new(&[WHOLE; 3]);
        lab.load(0, "m", pipeline()).unwrap();
        lab.submit(0, 1000);
        lab.run(1);
        fault(&mut lab);
        lab.run(3);
        let Some(Event::Failed(failure)) = lab.nodes[0].events.pop() else { panic!() };
        assert_eq!(failure.kind(), FailureKind::Unavailable);
        assert_serves(&mut lab, 0);
    }
}

#[test]
fn a_model_that_no_longer_fits_comes_back_with_the_node() {
    let mut lab = Lab::new(&[HALF; 2]);
    lab.load(0, "m", auto()).unwrap();
    lab.kill(0);
    lab.run(3);
    assert_eq!(lab.status(1).models[0].state(), ModelState::Unavailable);
    lab.start(0);
    lab.run(5);
    assert_serves(&mut lab, 0);
}

#[test]
fn a_cluster_restarted_from_cold_loads_its_models_again() {
    let mut lab = Lab::new(&[HALF; 2]);
    lab.load(0, "m", auto()).unwrap();
    lab.run(1);
    (0..2).for_each(|node| lab.kill(node));
    for node in 0..2 {
        lab.start(node);
        lab.run(5);
    }
    assert_serves(&mut lab, 1);
}

#[test]
fn a_load_that_does_not_fit_or_never_serves_changes_nothing() {
    let mut lab = Lab::new(&[WHOLE]);
    lab.nodes[0].load_failure = Some(Failure::new(FailureKind::Invalid, "the file is truncated"));
    assert!(lab.load(0, "m", auto()).unwrap_err().message.contains("the file is truncated"));
    assert_eq!(lab.status(0).models, []);

    lab.nodes[0].load_failure = None;
    lab.run(1);
    lab.load(0, "m", auto()).unwrap();
    lab.load(0, "second", auto()).unwrap_err();
    assert_eq!(lab.status(0).models.len(), 1);
    assert_serves(&mut lab, 0);
}

#[test]
fn a_node_that_cannot_load_its_stage_is_planned_around() {
    let mut lab = Lab::new(&[WHOLE; 2]);
    lab.nodes[0].load_failure = Some(Failure::new(FailureKind::Internal, "the disk is full"));
    let model = lab.load(0, "m", pipeline()).unwrap();
    assert_eq!(holders(&model), ["1"]);
    assert!(model.unused[0].reason.contains("the disk is full"));
}

#[test]
fn a_node_that_could_not_load_gets_another_chance_when_it_restarts() {
    let mut lab = Lab::new(&[WHOLE; 2]);
    lab.nodes[0].load_failure = Some(Failure::new(FailureKind::Internal, "the disk is full"));
    lab.load(1, "m", pipeline()).unwrap();
    lab.kill(0);
    lab.nodes[0].load_failure = None;
    lab.start(0);
    lab.run(5);
    assert_eq!(holders(&lab.status(1).models[0]), ["0", "1"]);
}

#[test]
fn nodes_that_cannot_reach_each_other_are_not_neighbours_until_they_can() {
    let mut lab = Lab::new(&[HALF, HALF, HALF, 10]);
    lab.set_link(0, 1, false);
    lab.set_link(0, 2, false);
    let model = lab.load(3, "m", auto()).unwrap();
    assert_eq!(holders(&model), ["1", "2"]);

    let mut lab = Lab::new(&[HALF, HALF, 10]);
    lab.set_link(0, 1, false);
    assert!(lab.load(2, "m", auto()).unwrap_err().message.contains("has no connection to node"));

    let mut lab = Lab::new(&[WHOLE, WHOLE, 10]);
    lab.set_link(0, 1, false);
    assert_eq!(lab.load(2, "m", pipeline()).unwrap().stages.len(), 1);
    lab.set_link(0, 1, true);
    lab.run(3);
    assert_eq!(holders(&lab.status(2).models[0]), ["0", "1"]);
}

#[test]
fn a_load_whose_first_token_is_always_lost_fails_instead_of_hanging() {
    let mut lab = Lab::new(&[WHOLE]);
    lab.nodes[0].step_failure = Some(Failure::new(FailureKind::Unavailable, "no way through"));
    assert!(lab.load(0, "m", auto()).unwrap_err().message.contains("no way through"));
}

#[test]
fn a_request_fails_at_once_when_a_node_drops_its_stage() {
    let mut lab = Lab::new(&[HALF; 2]);
    lab.load(0, "m", auto()).unwrap();
    lab.submit(0, 1000);
    lab.run(1);
    lab.drop_stages(0);
    lab.run(2);
    assert!(matches!(lab.nodes[0].events.pop(), Some(Event::Failed(_))));
    assert_serves(&mut lab, 0);
}

#[test]
fn a_plan_made_before_its_links_were_measured_is_made_again() {
    let mut lab = Lab::new(&[HALF; 2]);
    let set_unmeasured = |lab: &mut Lab, unmeasured| {
        for node in 0..2 {
            lab.nodes[node].unmeasured = unmeasured;
            lab.probe(node);
        }
        lab.run(2);
    };
    set_unmeasured(&mut lab, true);
    let guessed = lab.load(0, "m", auto()).unwrap();
    assert!(guessed.notes[0].contains("not measured"));
    set_unmeasured(&mut lab, false);
    let measured = &lab.status(0).models[0];
    assert!(measured.notes.is_empty());
    assert!(measured.predicted_tokens_per_second > guessed.predicted_tokens_per_second);
}

#[test]
fn a_node_that_was_held_up_does_not_take_the_others_for_lost() {
    for node in 0..2 {
        let mut lab = Lab::new(&[HALF; 2]);
        lab.load(0, "m", auto()).unwrap();
        lab.submit(0, 20);
        lab.run(1);
        lab.hold_up(node, 10);
        lab.run(4);
        assert!(matches!(lab.nodes[0].events.pop(), Some(Event::Finished(_))));
        assert_eq!(lab.status(0).term, 1);
    }
}

#[test]
fn a_model_that_took_the_spare_memory_leaves_room_for_an_older_one_after_a_restart() {
    let mut lab = Lab::new(&[2 * WHOLE]);
    lab.kv_bytes_per_token = 40_000;
    lab.load(0, "m", LoadOptions { context: Some(128), ..auto() }).unwrap();
    let greedy = lab.load(0, "a", auto()).unwrap();
    assert!(greedy.context < 2048);
    lab.kill(0);
    lab.start(0);
    lab.run(5);
    assert_eq!(lab.status(0).models[0].context, greedy.context);
    assert_serves(&mut lab, 0);
}

#[test]
fn a_model_that_lacked_memory_is_placed_as_soon_as_another_is_unloaded() {
    let mut lab = Lab::new(&[WHOLE; 2]);
    lab.load(1, "first", auto()).unwrap();
    lab.load(1, "m", auto()).unwrap();
    lab.kill(0);
    lab.run(70);
    let models = lab.status(1).models;
    let [kept, waiting] = [ModelState::Ready, ModelState::Unavailable]
        .map(|state| models.iter().find(|model| model.state() == state).unwrap().name.clone());
    lab.call(1, Request::Unload(UnloadRequest { name: kept })).unwrap();
    lab.run(1);
    let left = &lab.status(1).models[0];
    assert_eq!((&left.name, left.state()), (&waiting, ModelState::Ready));
}

#[test]
fn unloading_frees_every_node() {
    let mut lab = Lab::new(&[HALF; 2]);
    lab.load(0, "m", auto()).unwrap();
    let unload = || Request::Unload(UnloadRequest { name: "m".into() });
    lab.call(0, unload()).unwrap();
    lab.run(2);
    assert!(lab.nodes.iter().all(|node| node.stages.is_empty()));
    assert_eq!(lab.call(0, unload()).unwrap_err().kind(), FailureKind::NotFound);
}

#[test]
fn a_load_outlives_the_coordinator_that_it_was_sent_to() {
    let mut lab = Lab::new(&[WHOLE; 2]);
    let call = lab.begin_call(0, load_request("m", auto()));
    lab.kill(1);
    lab.finish_call(0, call).unwrap();
    assert_serves(&mut lab, 0);
}

#[test]
fn both_sides_of_a_partition_serve_and_their_catalogs_merge() {
    let mut lab = Lab::new(&[2 * WHOLE; 3]);
    lab.load(0, "m", pipeline()).unwrap();
    lab.run(1);
    lab.set_reach(2, false);
    lab.run(5);
    assert_serves(&mut lab, 0);
    assert_serves(&mut lab, 2);
    lab.load(2, "second", auto()).unwrap();
    lab.set_reach(2, true);
    lab.run(8);
    assert_eq!(lab.coordinators(), [Some(1); 3]);
    let states: Vec<_> = lab.status(2).models.iter().map(Model::state).collect();
    assert_eq!(states, [ModelState::Ready; 2]);
    assert_serves(&mut lab, 2);
}

#[test]
fn a_stage_that_served_a_rival_in_a_later_term_is_planned_for_again() {
    let mut lab = Lab::new(&[2 * WHOLE; 3]);
    lab.load(0, "m", pipeline()).unwrap();
    lab.set_reach(0, false);
    lab.run(5);
    assert_serves(&mut lab, 0);
    lab.set_reach(0, true);
    lab.run(8);
    assert_eq!(lab.coordinators(), [Some(2); 3]);
    assert_eq!(holders(&lab.status(0).models[0]).len(), 3);
    assert_serves(&mut lab, 0);
}

#[test]
fn any_run_of_faults_heals_into_one_cluster_that_serves() {
    for seed in 0..12 {
        println!("seed {seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        let mut lab = Lab::new(&[HALF; 4]);
        lab.load(0, "m", auto()).unwrap();
        lab.run(1);
        for _ in 0..8 {
            let (a, b) = (rng.random_range(0..4), rng.random_range(0..4));
            match rng.random_range(0..3) {
                0 => lab.set_link(a, b, rng.random_bool(0.3)),
                1 => lab.set_reach(a, rng.random_bool(0.3)),
                _ => {
                    lab.kill(a);
                    lab.start(a);
                }
            }
            lab.run(rng.random_range(0..4));
        }
        (0..4).for_each(|node| lab.set_reach(node, true));
        lab.run(10);
        let coordinators = lab.coordinators();
        assert!(coordinators.iter().all(|it| it.is_some() && *it == coordinators[0]));
        assert_serves(&mut lab, 0);
    }
}
