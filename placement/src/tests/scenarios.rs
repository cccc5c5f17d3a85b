//! Clusters whose best pipeline is known.

use super::clusters::{CHAT, MB, cluster};
use crate::{
    pipeline::{place, why_unused},
    plan::NoStage,
    problem::{Link, Problem, Stage, Workload},
};

const WI_FI: Link = Link { round_trip_us: 8000.0, bytes_per_second: 1e7 };

/// Returns how many layers each device gets.
fn shares(problem: &Problem) -> Vec<usize> {
    let mut shares = vec![0; problem.devices.len()];
    for stage in place(problem).unwrap() {
        shares[stage.device] = stage.layers.len();
    }
    shares
}

fn reasons(problem: &Problem) -> Vec<(usize, NoStage)> {
    why_unused(problem, &place(problem).unwrap()).into_iter().collect()
}

#[test]
fn a_lone_stream_stays_on_the_fastest_node_that_holds_the_model() {
    let problem = cluster(12, &[(2000, 3000.0), (2000, 1000.0), (50, 10.0)]);
    assert_eq!(shares(&problem), [0, 12, 0]);
    let [(0, NoStage::NoGain { time_ratio, compute_ratio, .. }), small] = reasons(&problem)[..]
    else {
        panic!("{:?}", reasons(&problem));
    };
    assert!(time_ratio > 1.0 && compute_ratio == 3.0);
    assert_eq!(small, (2, NoStage::TooSmall { needed_bytes: 100 * MB, free_bytes: 50 * MB }));
}

#[test]
fn the_fast_node_is_filled_and_the_slow_one_takes_the_rest() {
    assert_eq!(shares(&cluster(12, &[(1000, 3000.0), (950, 1000.0)])), [3, 9]);
}

#[test]
fn for_throughput_the_stages_take_equal_times() {
    let workload = Workload { streams: 16, ..CHAT };
    let problem = Problem { workload, ..cluster(12, &[(2000, 2000.0), (2000, 1000.0)]) };
    assert_eq!(shares(&problem), [4, 8]);
}

#[test]
fn a_faster_node_behind_a_slow_link_is_left_out() {
    let mut problem = cluster(12, &[(600, 1000.0), (600, 1000.0), (600, 800.0)]);
    assert_eq!(shares(&problem)[2], 6);
    for other in 0..2 {
        problem.links[2][other] = WI_FI;
        problem.links[other][2] = WI_FI;
    }
    assert_eq!(shares(&problem), [6, 6, 0]);
    let [(2, NoStage::NoGain { added_travel_us, .. })] = reasons(&problem)[..] else { panic!() };
    assert!(added_travel_us > 4000.0);
}

#[test]
fn a_ring_across_two_rooms_crosses_between_them_once() {
    let mut problem = cluster(16, &[(200, 1000.0); 8]);
    for (from, links) in problem.links.iter_mut().enumerate() {
        for link in links.iter_mut().skip((from + 1) % 2).step_by(2) {
            *link = WI_FI;
        }
    }
    let stages = place(&problem).unwrap();
    assert_eq!(stages.windows(2).filter(|hop| hop[0].device % 2 != hop[1].device % 2).count(), 1);
}

#[test]
fn spreading_uses_as_many_nodes_as_the_layers_allow() {
    let spread = |layers| Problem { must_spread: true, ..cluster(layers, &[(2000, 1000.0); 3]) };
    assert_eq!(shares(&spread(12)), [4, 4, 4]);
    assert!(matches!(reasons(&spread(2))[..], [(_, NoStage::NoLayerLeft)]));
}

#[test]
fn the_stages_of_one_device_share_its_time_and_each_have_their_own_buffers() {
    let workload = Workload { streams: 16, ..CHAT };
    let mut problem = Problem { workload, ..cluster(12, &[(810, 1000.0); 2]) };
    problem.links = vec![vec![Link::LOCAL; 2]; 2];
    problem.devices[0].footprint.scratch_bytes = 10 * MB;
    let stage = |device, layers| Stage { device, layers };
    let once = [stage(0, 0..8), stage(1, 8..12)];
    let twice = [stage(0, 0..4), stage(1, 4..8), stage(0, 8..12)];
    assert!((problem.request_us(&twice) / problem.request_us(&once) - 1.0).abs() < 1e-9);
    assert_eq!(problem.used_bytes(0, &twice), 820 * MB);
}

#[test]
fn loaded_weights_stay_for_a_small_gain_and_move_for_a_large_one() {
    let previous = vec![Stage { device: 0, layers: 0..12 }];
    let beside = |decode_us| Problem {
        previous: previous.clone(),
        ..cluster(12, &[(2000, 1000.0), (2000, decode_us)])
    };
    assert_eq!(shares(&beside(980.0)), [12, 0]);
    assert_eq!(shares(&beside(700.0)), [0, 12]);
}

#[test]
fn the_forecast_adds_layers_head_hops_and_the_way_to_the_scheduler() {
    let mut problem = cluster(4, &[(400, 1000.0), (400, 2000.0)]);
    problem.links[0][1] = Link { round_trip_us: 200.0, bytes_per_second: 8192e6 };
    problem.devices[1].head_us = 500.0;
    problem.devices[1].scheduler_round_trip_us = 200.0;
    let stages = [Stage { device: 0, layers: 0..2 }, Stage { device: 1, layers: 2..4 }];
    assert!((problem.token_us(&stages) - (2000.0 + 101.0 + 4000.0 + 500.0 + 100.0)).abs() < 1e-6);
    // The first chunk passes the first stage and the link; the second stage then never waits.
    let first_token_us = 64.0 * 200.0 + 164.0 + 256.0 * 400.0 + 500.0 + 100.0;
    assert!((problem.first_token_us(&stages, 256, 64) - first_token_us).abs() < 1e-6);
}
