//! Where leadership moves, and what a node that holds nothing can cost the others.

use std::time::Duration;

use covey_integration::simulator::{Arrival, World};
use covey_proto::{
    Body, Failure, FailureKind,
    admin::NodeState,
    peer::{Cancel, LoadOptions, Presence, StageReport},
};

use crate::scenarios::{WHOLE, assert_outlives, auto, cluster, holders, pipeline, run};

const DESK: usize = 0;
const LAPTOP: usize = 1;
const PROMPT_TOKENS: u32 = 500;

/// The laptop leads at first. It could hold the model, but only with a short context.
fn desk_and_laptop() -> World {
    let mut world = cluster(&[2 * WHOLE, 900]);
    world.kv_bytes_per_token = 16 << 10;
    assert_eq!(world.coordinators(), [Some(LAPTOP); 2]);
    assert_eq!(holders(&world.load(DESK, "m", auto()).unwrap()), ["0"]);
    world
}

fn stages(world: &World, node: usize) -> Vec<StageReport> {
    world.hosts[node].stage().unwrap().reports()
}

#[track_caller]
fn assert_cached(world: &mut World, gateway: usize) {
    assert_eq!(world.ask(gateway, 0, PROMPT_TOKENS).unwrap(), PROMPT_TOKENS - 1);
}

#[test]
fn leadership_moves_to_the_node_that_holds_the_model_and_no_request_notices() {
    for delay_ms in 0..30 {
        let mut world = desk_and_laptop();
        world.run(Duration::from_millis(delay_ms)).unwrap();
        world.ask(delay_ms as usize % 2, 0, PROMPT_TOKENS).unwrap();
        run(&mut world, 1);
        assert_eq!(world.coordinators(), [Some(DESK); 2]);
        assert_cached(&mut world, DESK);
    }
}

#[test]
fn the_forecast_no_longer_counts_the_trip_to_the_last_coordinator() {
    let mut world = cluster(&[2 * WHOLE, 10]);
    let before = world.load(DESK, "m", auto()).unwrap().predicted_tokens_per_second;
    run(&mut world, 1);
    assert!(world.status(DESK).unwrap().models[0].predicted_tokens_per_second > before);
}

#[test]
fn the_next_coordinator_leaves_out_a_node_that_could_not_load() {
    let mut world = cluster(&[WHOLE; 2]);
    world.hosts[1].load_failure = Some(Failure::new(FailureKind::Internal, "the disk is full"));
    world.load(0, "m", pipeline()).unwrap();
    run(&mut world, 3);
    let status = world.status(0).unwrap();
    // The one failure is the first coordinator's, so the next did not try that node again.
    assert_eq!((status.coordinator.as_str(), status.models[0].failovers), ("0", 1));
    assert!(status.models[0].unused[0].reason.contains("the disk is full"));
}

#[test]
fn the_prefix_cache_moves_with_the_leadership() {
    let mut world = cluster(&[WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    world.ask(0, 0, PROMPT_TOKENS).unwrap();
    world.set_presence(2, Presence::Paused).unwrap();
    run(&mut world, 3);
    let coordinator = world.coordinators()[2].unwrap();
    assert!(coordinator != 2 && !stages(&world, coordinator).is_empty());
    assert_cached(&mut world, 2);
}

#[test]
fn a_coordinator_that_stops_transfers_leadership_at_once_and_streams_go_on() {
    let mut world = cluster(&[WHOLE; 3]);
    world.load(0, "m", pipeline()).unwrap();
    assert_outlives(&mut world, |world| {
        world.set_presence(2, Presence::Stopping).unwrap();
        world.run(Duration::from_millis(100)).unwrap();
        assert!(world.coordinators().iter().all(|node| matches!(node, Some(0 | 1))));
    });
}

#[test]
fn a_transfer_that_is_lost_ends_in_an_election() {
    let mut world = cluster(&[2 * WHOLE, 10]);
    world.tap = Some(Box::new(|arrival| {
        if let Arrival::Frame(body @ Body::LeadershipTransfer(_)) = arrival {
            *body = Cancel::default().into();
        }
    }));
    world.load(DESK, "m", auto()).unwrap();
    run(&mut world, 5);
    assert_eq!(world.coordinators(), [Some(DESK); 2]);
    world.ask(LAPTOP, 0, PROMPT_TOKENS).unwrap();
}

#[test]
fn a_silent_laptop_costs_the_desk_nothing_and_is_the_one_that_is_held_back() {
    let mut world = desk_and_laptop();
    world.ask(DESK, 0, PROMPT_TOKENS).unwrap();
    run(&mut world, 1);
    let before = stages(&world, DESK);
    for round in 0..4 {
        world.set_reach(LAPTOP, false);
        run(&mut world, 3);
        assert_eq!(world.coordinators(), [Some(DESK), Some(LAPTOP)]);
        // A client of its own does not make it the side that serves.
        if round % 2 == 1 {
            world.ask(LAPTOP, 7, 100).unwrap();
        }
        world.set_reach(LAPTOP, true);
        run(&mut world, 4);
        assert_eq!(world.coordinators(), [Some(DESK); 2]);
        assert_eq!((stages(&world, DESK), stages(&world, LAPTOP)), (before.clone(), Vec::new()));
        assert_cached(&mut world, DESK);
    }
    let nodes = world.status(DESK).unwrap().nodes;
    assert_eq!((nodes[DESK].state(), nodes[DESK].detail.as_str()), (NodeState::Ready, ""));
    assert!(nodes[LAPTOP].detail.contains("dropped out"));
}

#[test]
fn the_larger_side_that_has_the_clients_wins_against_a_holder_that_drops_out() {
    let mut world = cluster(&[WHOLE; 3]);
    let holder = holders(&world.load(0, "m", auto()).unwrap())[0].parse().unwrap();
    let client = (holder + 1) % 3;
    run(&mut world, 1);
    world.set_reach(holder, false);
    run(&mut world, 5);
    world.ask(client, 0, PROMPT_TOKENS).unwrap();
    world.set_reach(holder, true);
    run(&mut world, 5);
    assert_cached(&mut world, client);
    assert_eq!(stages(&world, holder), []);
}

#[test]
fn after_a_loss_a_node_that_holds_stages_is_elected_before_a_greater_one() {
    let mut world = cluster(&[WHOLE, 10, WHOLE]);
    world.load(0, "m", LoadOptions { context: Some(1024), ..pipeline() }).unwrap();
    world.kill(2);
    run(&mut world, 5);
    let status = world.status(0).unwrap();
    assert_eq!((status.coordinator.as_str(), status.term), ("0", 2));
}
