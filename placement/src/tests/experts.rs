//! Plans that hold experts apart.

use std::collections::BTreeSet;

use super::clusters::{cluster, divide_memory, uneven};
use crate::{
    experts::{
        ExpertConstraints, ExpertLayer, ExpertPlacement, Experts, WorkerPolicy, place_experts,
    },
    memory::Shortfall,
    pipeline::{pack, place},
    problem::Problem,
};

/// Describes the 30 experts of each layer, whose popularity falls with their number.
pub fn experts_of(problem: &Problem) -> Experts {
    let total: f64 = (1..=30).map(|rank| 1.0 / f64::from(rank)).sum();
    let layer = |index: usize| {
        let sizes =
            problem.devices.iter().map(|device| device.footprint.layers[index].expert_bytes);
        ExpertLayer {
            popularity: (1..=30).map(|rank| 1.0 / f64::from(rank) / total).collect(),
            top_k: 6,
            expert_bytes: sizes.max().unwrap(),
            time_share: 0.7,
        }
    };
    Experts { layers: problem.all_layers().map(layer).collect(), row_bytes: 8192 }
}

pub fn best(problem: &Problem, workers: WorkerPolicy) -> Result<ExpertPlacement, Shortfall> {
    let resident = place(problem).ok();
    let constraints = ExpertConstraints { workers, stages: None };
    place_experts(problem, &experts_of(problem), constraints, resident.as_deref())
}

/// Returns what each member of any expert group takes on its own device, summed here without the
/// planner's own arithmetic.
pub fn member_bytes(problem: &Problem, plan: &ExpertPlacement) -> Vec<(usize, u64)> {
    let mut members = Vec::new();
    for share in &plan.shares {
        let footprint = &problem.devices[share.device].footprint;
        let mut bytes =
            footprint.scratch_bytes + footprint.expert_scratch_bytes + share.cache_bytes;
        for stage in plan.stages.iter().filter(|stage| stage.device == share.device) {
            for layer in stage.layers.clone() {
                bytes += footprint.layers[layer].trunk_bytes + problem.kv_bytes[layer];
            }
            if stage.layers.end == problem.layer_count() {
                bytes += footprint.head_bytes;
            }
        }
        members.push((share.device, bytes));
    }
    members
}

#[test]
fn every_expert_is_in_its_stages_group_and_no_device_is_overfilled() {
    let policies = [WorkerPolicy::None, WorkerPolicy::WhereCheaper, WorkerPolicy::All];
    let mut placed = 0;
    for seed in 0..90 {
        let mut problem = uneven(seed, 1..=5, 1..=8);
        divide_memory(&mut problem, 1 + seed % 4);
        let Ok(plan) = best(&problem, policies[seed as usize % 3]) else {
            assert!(pack(&experts_of(&problem).trunk(&problem)).is_err(), "seed {seed}");
            continue;
        };
        placed += 1;
        assert!(plan.cost.time_us.is_finite(), "seed {seed}");
        for (stage, group) in plan.stages.iter().zip(&plan.groups) {
            assert_eq!(group[0].device, stage.device, "seed {seed}");
            let is_member = |device: usize| group.iter().any(|member| member.device == device);
            let shares = plan.shares.iter().filter(|share| is_member(share.device));
            let held: BTreeSet<_> = shares.flat_map(|share| &share.experts).copied().collect();
            let mut needed = 30 * stage.layers.start as u32..30 * stage.layers.end as u32;
            assert!(needed.all(|expert| held.contains(&expert)), "seed {seed}");
        }
        for (device, bytes) in member_bytes(&problem, &plan) {
            assert!(bytes <= problem.devices[device].free_bytes, "seed {seed}");
            assert_eq!(bytes, plan.used_bytes()[device], "seed {seed}");
        }
    }
    assert!(placed > 45, "{placed}");
}

#[test]
fn spare_memory_holds_copies_of_the_hottest_experts() {
    let plan = best(&cluster(10, &[(2000, 9000.0), (150, 9000.0)]), WorkerPolicy::All).unwrap();
    let [stage, worker] = &plan.shares[..] else { panic!("{plan:?}") };
    assert_eq!((plan.stages[0].device, stage.experts.len()), (0, 300));
    assert_eq!(worker.bytes, worker.cache_bytes);
    assert!((0..10).all(|layer| worker.experts.contains(&(30 * layer))), "{worker:?}");
}

#[test]
fn a_worker_helps_on_a_fast_link_and_not_on_a_slow_one() {
    let mut problem = cluster(10, &[(2000, 9000.0), (2000, 9000.0)]);
    let resident_cost = problem.cost(&place(&problem).unwrap());
    let near = best(&problem, WorkerPolicy::WhereCheaper).unwrap();
    assert!(near.shares.len() == 2 && near.cost < resident_cost);
    for link in problem.links.iter_mut().flatten() {
        link.round_trip_us = 6000.0;
    }
    assert_eq!(best(&problem, WorkerPolicy::WhereCheaper).unwrap().shares.len(), 1);
}

#[test]
fn a_second_small_node_takes_experts_off_the_disk() {
    let one = best(&cluster(10, &[(400, 2000.0)]), WorkerPolicy::WhereCheaper).unwrap();
    let two = best(&cluster(10, &[(400, 2000.0); 2]), WorkerPolicy::WhereCheaper).unwrap();
    assert!(one.shares[0].cache_bytes < one.shares[0].bytes);
    assert_eq!(two.shares.len(), 2);
    assert!(two.problem.token_us(&two.stages) < 0.7 * one.problem.token_us(&one.stages));
}
