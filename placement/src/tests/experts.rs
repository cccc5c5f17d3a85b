//! Plans that hold experts apart.

use std::collections::BTreeSet;

use super::clusters::{MB, cluster, uneven};
use crate::*;

/// Nine tenths of each layer are 30 experts, whose popularity falls with their number.
pub fn experts_of(problem: &Problem) -> Experts {
    let total: f64 = (1..=30).map(|rank| 1.0 / f64::from(rank)).sum();
    let layer = |layer: &Layer| ExpertLayer {
        popularity: (1..=30).map(|rank| 1.0 / f64::from(rank) / total).collect(),
        chosen: 6,
        bytes: layer.weight_bytes * 3 / 100,
        time_share: 0.7,
    };
    let node = ExpertNode { scratch_bytes: MB, disk_bytes_per_second: 1e9, wait_us: 0.0 };
    Experts {
        layers: problem.model.layers.iter().map(layer).collect(),
        nodes: vec![node; problem.nodes.len()],
        row_bytes: 8192,
    }
}

pub fn best(problem: &Problem, workers: Workers) -> Result<ExpertPlacement, Shortfall> {
    let resident = place(problem).ok().map(|placement| placement.stages);
    let wish = Wish { workers, stages: None };
    place_experts(problem, &experts_of(problem), wish, resident.as_deref())
}

#[test]
fn every_expert_is_in_its_stages_expert_group_and_no_node_is_overfilled() {
    let mut placed = 0;
    for seed in 0..90 {
        let mut problem = uneven(seed, 1..=5, 1..=8);
        problem.nodes.iter_mut().for_each(|node| node.free_bytes /= 1 + seed % 4);
        let workers = [Workers::None, Workers::Helpful, Workers::All][seed as usize % 3];
        let Ok(plan) = best(&problem, workers) else {
            assert!(pack(&experts_of(&problem).trunk(&problem)).is_err(), "seed {seed}");
            continue;
        };
        placed += 1;
        assert!(plan.cost_us.is_finite(), "seed {seed}");
        for (stage, expert_group) in plan.stages.iter().zip(&plan.expert_groups) {
            assert_eq!(expert_group[0].node, stage.node, "seed {seed}");
            let own =
                plan.holdings.iter().filter(|it| expert_group.iter().any(|of| of.node == it.node));
            let held: BTreeSet<_> = own.flat_map(|it| &it.experts).copied().collect();
            let mut needed = 30 * stage.layers.start as u32..30 * stage.layers.end as u32;
            assert!(needed.all(|expert| held.contains(&expert)), "seed {seed}");
        }
        for holding in &plan.holdings {
            assert!(holding.total_bytes <= problem.nodes[holding.node].free_bytes, "seed {seed}");
        }
    }
    assert!(placed > 45, "{placed}");
}

#[test]
fn spare_memory_holds_copies_of_the_hottest_experts() {
    let plan = best(&cluster(10, &[(2000, 9000.0), (150, 9000.0)]), Workers::All).unwrap();
    let [stage, worker] = &plan.holdings[..] else { panic!("{plan:?}") };
    assert_eq!((plan.stages[0].node, stage.experts.len()), (0, 300));
    assert_eq!(worker.bytes, worker.cache_bytes);
    assert!((0..10).all(|layer| worker.experts.contains(&(30 * layer))), "{worker:?}");
}

#[test]
fn a_worker_helps_on_a_fast_link_and_not_on_a_slow_one() {
    let mut problem = cluster(10, &[(2000, 9000.0), (2000, 9000.0)]);
    let at_home_us = place(&problem).unwrap().cost_us;
    let near = best(&problem, Workers::Helpful).unwrap();
    assert!(near.holdings.len() == 2 && near.cost_us < at_home_us);
    problem.links.iter_mut().flatten().for_each(|link| link.round_trip_us = 6000.0);
    assert_eq!(best(&problem, Workers::Helpful).unwrap().holdings.len(), 1);
}

#[test]
fn a_second_small_node_takes_experts_off_the_disk() {
    let one = best(&cluster(10, &[(400, 2000.0)]), Workers::Helpful).unwrap();
    let two = best(&cluster(10, &[(400, 2000.0), (400, 2000.0)]), Workers::Helpful).unwrap();
    assert!(one.holdings[0].cache_bytes < one.holdings[0].bytes);
    assert_eq!(two.holdings.len(), 2);
    assert!(two.problem.token_us(&two.stages) < 0.7 * one.problem.token_us(&one.stages));
}
