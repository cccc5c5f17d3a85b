//! Nodes that have a second device, such as a GPU, beside peers that have none.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    clusters::{MB, cluster, each_pipeline, lacking_bytes, stage_bytes, uneven},
    experts::{best, experts_of, member_bytes},
};
use crate::{
    cluster::LayerSupport,
    cost::Cost,
    experts::{ExpertConstraints, WorkerPolicy, place_experts},
    pipeline::{ilp, place, why_unused},
    plan::NoStage,
    problem::{Link, Problem, Stage, ring_of},
};

const HOST_BYTES: u64 = 20 * MB;

/// The index of the second device in the problems of [`two_nodes`].
const GPU: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    Own,
    Shared,
}

/// Gives the node of `host` a device with this much memory, which is `speed` times as fast.
fn add_gpu(problem: &mut Problem, host: usize, memory_mb: u64, speed: f64, memory: Memory) {
    let mut gpu = problem.devices[host].clone();
    for time in &mut gpu.layer_times {
        time.decode_us /= speed;
        time.prefill_us /= speed;
    }
    gpu.head_us /= speed;
    gpu.free_bytes = memory_mb * MB;
    gpu.pool = if memory == Memory::Shared { host } else { problem.devices.len() };
    gpu.footprint.host_bytes = HOST_BYTES;
    gpu.disk_bytes_per_second = None;
    problem.devices.push(gpu);
    problem.links[host][host] = Link::LOCAL;
    for row in &mut problem.links {
        row.push(row[host]);
    }
    problem.links.push(problem.links[host].clone());
}

/// Returns a problem with ten layers of 100 MB, a node that has a GPU, and a slow peer.
fn two_nodes(main_mb: u64, gpu_mb: u64, speed: f64, memory: Memory) -> Problem {
    let mut problem = cluster(10, &[(main_mb, 2000.0), (600, 4000.0)]);
    add_gpu(&mut problem, 0, gpu_mb, speed, memory);
    problem
}

/// Returns how many layers each of the three devices gets.
fn layers(problem: &Problem) -> [usize; 3] {
    let mut layers = [0; 3];
    for stage in place(problem).unwrap() {
        layers[stage.device] = stage.layers.len();
    }
    layers
}

/// Lists seeded problems in which the first node, and perhaps others, have a GPU. Each comes with the
/// same problem without the GPUs.
fn with_and_without_gpus() -> impl Iterator<Item = (Problem, Problem)> {
    (0..150).map(|seed| {
        println!("seed {seed}");
        let plain = Problem { must_spread: false, ..uneven(seed, 1..=3, 2..=16) };
        let mut problem = plain.clone();
        let rng = &mut StdRng::seed_from_u64(seed);
        for host in 0..rng.random_range(1..=plain.devices.len()) {
            let memory_mb = rng.random_range(100..2000);
            let speed = rng.random_range(0.5..8.0);
            let memory = if rng.random() { Memory::Shared } else { Memory::Own };
            add_gpu(&mut problem, host, memory_mb, speed, memory);
        }
        for gpu in &mut problem.devices[plain.devices.len()..] {
            for support in &mut gpu.layer_support {
                if rng.random_bool(0.05) {
                    *support = LayerSupport::None;
                }
            }
        }
        (problem, plain)
    })
}

/// Checks that each device's own bytes fit, in its memory and in its node's.
fn assert_fits(problem: &Problem, own_bytes: impl IntoIterator<Item = (usize, u64)>) {
    let mut totals = vec![0; problem.devices.len()];
    for (device, bytes) in own_bytes {
        let costs = &problem.devices[device];
        totals[device] += bytes;
        totals[costs.host] += costs.footprint.host_bytes;
        if costs.pool != device {
            totals[costs.pool] += bytes;
        }
    }
    assert!(totals.iter().zip(&problem.devices).all(|(total, device)| *total <= device.free_bytes));
}

#[test]
fn no_pool_is_overfilled_and_no_plan_loses_to_one_device_or_to_the_host_devices_alone() {
    let mut on_both = 0;
    let mut on_one = 0;
    for (problem, plain) in with_and_without_gpus() {
        let on_hosts = place(&plain);
        let Ok(stages) = place(&problem) else {
            assert!(on_hosts.is_err());
            continue;
        };
        assert_fits(&problem, stages.iter().map(|own| (own.device, stage_bytes(&problem, own))));
        assert!(problem.is_pipeline(&stages));
        let time_us = problem.cost(&stages).time_us;
        let alone = |device| vec![Stage { device, layers: problem.all_layers() }];
        let simple = problem.all_devices().map(alone).chain(on_hosts);
        for rival in simple.filter_map(|stages| problem.check_memory(stages).ok()) {
            assert!(time_us <= problem.cost(&rival).time_us * (1.0 + 1e-8), "{stages:?} {rival:?}");
        }
        on_both += usize::from(problem.hosts(ring_of(&stages)).len() < stages.len());
        on_one += usize::from(matches!(&stages[..], [only] if !problem.is_host(only.device)));
    }
    assert!(on_both > 15 && on_one > 15, "{on_both} {on_one}");
}

#[test]
fn a_device_without_an_expert_store_holds_its_experts_in_memory_and_overfills_no_pool() {
    let policies = [WorkerPolicy::WhereCheaper, WorkerPolicy::WhereCheaper, WorkerPolicy::All];
    let mut on_gpus = 0;
    for ((problem, plain), workers) in with_and_without_gpus().zip(policies.into_iter().cycle()) {
        let Ok(plan) = best(&problem, workers) else {
            assert!(best(&plain, workers).is_err());
            continue;
        };
        assert_fits(&problem, member_bytes(&problem, &plan));
        let mut workers = plan.groups.iter().flat_map(|group| &group[1..]);
        assert!(workers.all(|worker| problem.is_host(worker.device)));
        for share in plan.shares.iter().filter(|share| !problem.is_host(share.device)) {
            assert_eq!(share.bytes, share.cache_bytes);
            on_gpus += 1;
        }
    }
    assert!(on_gpus > 40, "{on_gpus}");
}

#[test]
fn a_small_fast_device_is_filled_and_its_host_device_runs_the_rest() {
    assert_eq!(layers(&two_nodes(2000, 450, 5.0, Memory::Own)), [6, 0, 4]);
    assert_eq!(layers(&two_nodes(2000, 1000, 5.0, Memory::Own)), [0, 0, 10]);
    assert_eq!(layers(&two_nodes(2000, 1000, 0.8, Memory::Own)), [10, 0, 0]);
}

#[test]
fn each_device_is_filled_by_its_own_sizes() {
    let mut problem = two_nodes(650, 450, 5.0, Memory::Own);
    for layer in &mut problem.devices[GPU].footprint.layers {
        layer.trunk_bytes += 10 * MB;
    }
    assert_eq!(layers(&problem), [6, 0, 4]);
}

#[test]
fn two_devices_share_one_pool_and_a_peer_takes_what_is_left() {
    assert_eq!(layers(&two_nodes(750, 500, 2.0, Memory::Shared)), [2, 3, 5]);
    assert_eq!(layers(&two_nodes(750, 500, 2.0, Memory::Own)), [5, 0, 5]);
    // A stage on the second device would take the room of a layer.
    assert_eq!(layers(&two_nodes(400, 400, 2.0, Memory::Shared)), [4, 6, 0]);
}

#[test]
fn the_integer_program_cuts_between_two_devices_within_their_pool() {
    let problem = two_nodes(750, 500, 2.0, Memory::Shared);
    let stages = problem.check_memory(ilp::propose(&problem, 3).unwrap()).unwrap();
    assert!(
        stages.iter().any(|stage| (stage.device, stage.layers.len()) == (GPU, 5)),
        "{stages:?}"
    );
}

#[test]
fn a_forced_device_gets_every_layer_that_it_can_run_and_hold() {
    let mut problem = two_nodes(2000, 650, 0.01, Memory::Own);
    problem.devices[GPU].is_forced = true;
    assert_eq!(layers(&problem), [4, 0, 6]);
    problem.devices[GPU].layer_support[4..6].fill(LayerSupport::None);
    assert_eq!(layers(&problem), [6, 0, 4]);
    problem.devices[GPU].layer_support.fill(LayerSupport::None);
    assert_eq!(why_unused(&problem, &place(&problem).unwrap())[&GPU], NoStage::Unsupported);
}

#[test]
fn with_a_forced_device_the_plan_equals_brute_force() {
    let mut with_others = 0;
    for seed in 0..100 {
        let mut problem = Problem { must_spread: false, ..uneven(seed, 2..=4, 2..=8) };
        problem.devices[0].is_forced = true;
        let mut least: Option<Cost> = None;
        each_pipeline(&problem, &mut |stages| {
            let cost = problem.cost(stages);
            if lacking_bytes(&problem, stages) == 0 && least.is_none_or(|least| cost < least) {
                least = Some(cost);
            }
        });
        let found = place(&problem).ok().map(|stages| problem.cost(&stages));
        assert_eq!(found.is_some(), least.is_some(), "seed {seed}");
        if let Some((found, least)) = found.zip(least) {
            assert_eq!(found.shortcomings, least.shortcomings, "seed {seed}");
            assert!((found.time_us / least.time_us - 1.0).abs() < 1e-6, "seed {seed}");
            with_others += usize::from(found.shortcomings.unforced_layers > 0);
        }
    }
    assert!(with_others > 20, "{with_others}");
}

#[test]
fn a_pipeline_spreads_over_nodes_and_not_over_one_nodes_devices() {
    let problem = Problem { must_spread: true, ..two_nodes(2000, 1000, 5.0, Memory::Own) };
    assert_eq!(layers(&problem), [0, 1, 9]);
}

#[test]
fn a_split_by_experts_gives_peers_some_even_if_a_forced_device_holds_them_all() {
    let mut problem = two_nodes(2000, 2000, 8.0, Memory::Own);
    problem.devices[GPU].is_forced = true;
    let plan = best(&problem, WorkerPolicy::All).unwrap();
    assert_eq!(plan.stages, [Stage { device: GPU, layers: 0..10 }]);
    assert_eq!(plan.shares.iter().filter(|share| !share.experts.is_empty()).count(), 3, "{plan:?}");
}

#[test]
fn the_trunk_and_the_hottest_experts_are_on_a_small_fast_device_and_the_rest_on_its_host() {
    let mut problem = two_nodes(2000, 300, 8.0, Memory::Own);
    problem.devices[1].free_bytes = 0;
    let plan = best(&problem, WorkerPolicy::WhereCheaper).unwrap();
    assert_eq!(plan.stages, [Stage { device: GPU, layers: 0..10 }]);
    assert!(plan.cost < problem.cost(&place(&problem).unwrap()));
    let [host, gpu] = &plan.shares[..] else { panic!("{plan:?}") };
    assert!((0..10).all(|layer| gpu.experts.contains(&(30 * layer))), "{gpu:?}");
    assert!((0..300).all(|expert| host.experts.contains(&expert) || gpu.experts.contains(&expert)));

    problem.devices[GPU].layer_support.fill(LayerSupport::TrunkOnly);
    let constraints = ExpertConstraints { workers: WorkerPolicy::None, stages: None };
    let plan = place_experts(&problem, &experts_of(&problem), constraints, None).unwrap();
    let counts: Vec<_> = plan.shares.iter().map(|own| (own.device, own.experts.len())).collect();
    assert_eq!(counts, [(0, 300), (GPU, 0)]);
}
