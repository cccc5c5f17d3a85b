//! Described machines that have GPUs, with peers that have none.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::clusters::{MB, cluster, uneven};
use super::experts::{best, experts_of};
use crate::*;

const HOST_BYTES: u64 = 20 * MB;
const NEAR: Link = Link { round_trip_us: 0.0, bytes_per_second: f64::INFINITY };

/// Gives `host` a GPU with this much memory, which is `speed` times as fast.
fn add_gpu(problem: &mut Problem, host: usize, memory_mb: u64, speed: f64, is_shared: bool) {
    let mut node = problem.nodes[host].clone();
    let layers = problem.model.layers.len();
    for time in &mut node.layers {
        (time.decode_us, time.prefill_us) = (time.decode_us / speed, time.prefill_us / speed);
    }
    let kernels = vec![Kernels::All; layers];
    node.gpu = Some(Gpu { host, host_bytes: HOST_BYTES, is_shared, is_forced: false, kernels });
    problem.nodes.push(Node { free_bytes: memory_mb * MB, head_us: node.head_us / speed, ..node });
    problem.links[host][host] = NEAR;
    problem.links.iter_mut().for_each(|row| row.push(row[host]));
    problem.links.push(problem.links[host].clone());
}

/// Ten layers of 100 MB, a machine with a GPU, which is node 2, and a slow peer.
fn machine(ram_mb: u64, gpu_mb: u64, speed: f64, is_shared: bool) -> Problem {
    let mut problem = cluster(10, &[(ram_mb, 2000.0), (600, 4000.0)]);
    add_gpu(&mut problem, 0, gpu_mb, speed, is_shared);
    problem
}

fn gpu_of(problem: &mut Problem) -> &mut Gpu {
    problem.nodes[2].gpu.as_mut().unwrap()
}

/// The layers on each of a machine's three nodes.
fn layers(problem: &Problem) -> [usize; 3] {
    let stages = place(problem).unwrap().stages;
    [0, 1, 2].map(|node| stages.iter().find(|it| it.node == node).map_or(0, |it| it.layers.len()))
}

/// Seeded clusters in which the first machine, and perhaps others, have a GPU; and the same without.
fn described() -> impl Iterator<Item = (Problem, Problem)> {
    (0..150).map(|seed| {
        println!("seed {seed}");
        let plain = Problem { spread: false, ..uneven(seed, 1..=3, 2..=16) };
        let mut problem = plain.clone();
        let rng = &mut StdRng::seed_from_u64(seed);
        for host in 0..rng.random_range(1..=plain.nodes.len()) {
            let memory_mb = rng.random_range(100..2000);
            add_gpu(&mut problem, host, memory_mb, rng.random_range(0.5..8.0), rng.random());
        }
        for gpu in problem.nodes.iter_mut().filter_map(|node| node.gpu.as_mut()) {
            let lacking = gpu.kernels.iter_mut().filter(|_| rng.random_bool(0.05));
            lacking.for_each(|kernels| *kernels = Kernels::None);
        }
        (problem, plain)
    })
}

/// `taken` is each node's bytes. The pools are summed here without the planner's own statistics.
fn assert_fits(problem: &Problem, taken: impl Iterator<Item = (usize, u64)>) {
    let mut totals = vec![0; problem.nodes.len()];
    for (node, bytes) in taken {
        totals[node] += bytes;
        if let Some(gpu) = &problem.nodes[node].gpu {
            totals[gpu.host] += gpu.host_bytes + if gpu.is_shared { bytes } else { 0 };
        }
    }
    assert!(totals.iter().zip(&problem.nodes).all(|(total, node)| *total <= node.free_bytes));
}

#[test]
fn no_pool_is_overfilled_and_no_plan_loses_to_all_on_a_gpu_or_all_on_the_cpus() {
    let mut on_both = 0;
    let mut on_one = 0;
    for (problem, plain) in described() {
        let on_cpus = place(&plain).map(|placed| placed.stages);
        let Ok(Placement { stages, cost_us }) = place(&problem) else {
            assert!(on_cpus.is_err());
            continue;
        };
        assert_fits(&problem, stages.iter().map(|it| (it.node, problem.stage_bytes(it))));
        assert!(stages.iter().all(|it| problem.can_run(it.node, it.layers.clone())));
        let alone = |node| vec![Stage { node, layers: 0..problem.model.layers.len() }];
        let simple = (0..problem.nodes.len()).map(alone).chain(on_cpus);
        for rival in simple.filter_map(|stages| problem.check_memory(stages).ok()) {
            assert!(cost_us <= problem.cost_us(&rival) * (1.0 + 1e-8), "{stages:?} {rival:?}");
        }
        let machines = problem.machines(stages.iter().map(|stage| stage.node));
        on_both += usize::from(machines.len() < stages.len());
        on_one += usize::from(matches!(&stages[..], [only] if problem.is_gpu(only.node)));
    }
    assert!(on_both > 15 && on_one > 15, "{on_both} {on_one}");
}

#[test]
fn a_gpu_holds_all_of_its_experts_in_memory_and_overfills_no_pool_with_them() {
    let mut on_gpus = 0;
    let cases =
        described().zip([Workers::Helpful, Workers::Helpful, Workers::All].into_iter().cycle());
    for ((problem, plain), workers) in cases {
        let Ok(plan) = best(&problem, workers) else {
            assert!(best(&plain, workers).is_err());
            continue;
        };
        assert_fits(&problem, plan.holdings.iter().map(|it| (it.node, it.total_bytes)));
        assert!(
            plan.expert_groups
                .iter()
                .flat_map(|expert_group| &expert_group[1..])
                .all(|it| !problem.is_gpu(it.node))
        );
        for holding in plan.holdings.iter().filter(|it| problem.is_gpu(it.node)) {
            assert_eq!(holding.bytes, holding.cache_bytes);
            on_gpus += 1;
        }
    }
    assert!(on_gpus > 40, "{on_gpus}");
}

#[test]
fn a_small_discrete_gpu_is_filled_and_its_own_cpu_runs_the_rest() {
    assert_eq!(layers(&machine(2000, 450, 5.0, false)), [6, 0, 4]);
    assert_eq!(layers(&machine(2000, 1000, 5.0, false)), [0, 0, 10]);
    assert_eq!(layers(&machine(2000, 1000, 0.8, false)), [10, 0, 0]);
}

#[test]
fn a_laptops_gpu_and_cpu_share_one_pool_and_a_peer_takes_what_is_left() {
    assert_eq!(layers(&machine(750, 500, 2.0, true)), [2, 3, 5]);
    assert_eq!(layers(&machine(750, 500, 2.0, false)), [5, 0, 5]);
    // Its stage would take the room of a layer.
    assert_eq!(layers(&machine(400, 400, 2.0, true)), [4, 6, 0]);
}

#[test]
fn the_integer_program_cuts_between_a_gpu_and_its_cpu_within_their_pool() {
    let problem = machine(750, 500, 2.0, true);
    let stages = problem.check_memory(crate::ilp::propose(&problem, 3).unwrap()).unwrap();
    assert!(stages.iter().any(|stage| (stage.node, stage.layers.len()) == (2, 5)), "{stages:?}");
}

#[test]
fn a_forced_gpu_gets_every_layer_that_it_can_run_and_hold() {
    let mut problem = machine(2000, 650, 0.01, false);
    gpu_of(&mut problem).is_forced = true;
    assert_eq!(layers(&problem), [4, 0, 6]);
    gpu_of(&mut problem).kernels[4..6].fill(Kernels::None);
    assert_eq!(layers(&problem), [6, 0, 4]);
    gpu_of(&mut problem).kernels.fill(Kernels::None);
    let stages = place(&problem).unwrap().stages;
    assert_eq!(why_unused(&problem, &stages)[1], (2, Unused::NoKernels));
}

#[test]
fn a_pipeline_spreads_over_machines_and_not_over_one_machines_devices() {
    let problem = Problem { spread: true, ..machine(2000, 1000, 5.0, false) };
    assert_eq!(layers(&problem), [0, 1, 9]);
}

#[test]
fn a_split_by_experts_gives_peers_some_even_if_a_gpu_holds_them_all() {
    let mut problem = machine(2000, 2000, 8.0, false);
    gpu_of(&mut problem).is_forced = true;
    let plan = best(&problem, Workers::All).unwrap();
    assert_eq!(plan.stages, [Stage { node: 2, layers: 0..10 }]);
    assert_eq!(plan.holdings.iter().filter(|it| !it.experts.is_empty()).count(), 3, "{plan:?}");
}

#[test]
fn attention_and_the_hottest_experts_are_on_a_small_gpu_and_the_rest_on_its_cpu() {
    let mut problem = machine(2000, 300, 8.0, false);
    problem.nodes[1].free_bytes = 0;
    let plan = best(&problem, Workers::Helpful).unwrap();
    assert_eq!(plan.stages, [Stage { node: 2, layers: 0..10 }]);
    assert!(plan.cost_us < place(&problem).unwrap().cost_us);
    let [cpu, gpu] = &plan.holdings[..] else { panic!("{plan:?}") };
    assert!((0..10).all(|layer| gpu.experts.contains(&(30 * layer))), "{gpu:?}");
    assert!((0..300).all(|it| cpu.experts.contains(&it) || gpu.experts.contains(&it)));

    gpu_of(&mut problem).kernels.fill(Kernels::Trunk);
    let wish = Wish { workers: Workers::None, stages: None };
    let plan = place_experts(&problem, &experts_of(&problem), wish, None).unwrap();
    let counts: Vec<_> = plan.holdings.iter().map(|it| (it.node, it.experts.len())).collect();
    assert_eq!(counts, [(0, 300), (2, 0)]);
}
