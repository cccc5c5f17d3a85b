//! What holds of every answer, on clusters too large for brute force.

use std::collections::BTreeSet;

use super::clusters::{divide_memory, lacking_bytes, uneven};
use crate::{
    pipeline::{place, why_unused},
    problem::{Problem, Stage},
};

fn problems() -> impl Iterator<Item = Problem> {
    (0..60).map(|seed| {
        println!("seed {seed}");
        uneven(seed, 1..=10, 1..=32)
    })
}

fn plans() -> impl Iterator<Item = (Problem, Vec<Stage>)> {
    problems().filter_map(|problem| place(&problem).ok().map(|stages| (problem, stages)))
}

fn assert_is_a_pipeline(problem: &Problem, stages: &[Stage]) {
    let mut next = 0;
    for Stage { layers, .. } in stages {
        assert!(layers.start == next && !layers.is_empty(), "{stages:?}");
        next = layers.end;
    }
    assert_eq!(next, problem.layer_count());
    assert_eq!(
        stages.iter().map(|stage| stage.device).collect::<BTreeSet<_>>().len(),
        stages.len()
    );
}

#[test]
fn a_plan_covers_the_model_fits_and_explains_every_other_device() {
    let mut count = 0;
    for (problem, stages) in plans() {
        assert_is_a_pipeline(&problem, &stages);
        assert_eq!(lacking_bytes(&problem, &stages), 0);
        let unused = why_unused(&problem, &stages).into_keys();
        let mut devices: Vec<_> = unused.chain(stages.iter().map(|stage| stage.device)).collect();
        devices.sort_unstable();
        assert!(devices.into_iter().eq(problem.all_devices()));
        assert_eq!(place(&problem).unwrap(), stages, "the same problem gave another plan");
        count += 1;
    }
    assert!(count > 40, "only {count} problems have a plan");
}

#[test]
fn a_plan_is_never_slower_than_a_node_that_can_hold_the_model_alone() {
    for mut problem in problems() {
        problem.must_spread = false;
        problem.previous = Vec::new();
        problem.devices[0].free_bytes = u64::MAX;
        let alone = [Stage { device: 0, layers: 0..problem.layer_count() }];
        let stages = place(&problem).unwrap();
        assert!(problem.request_us(&stages) <= problem.request_us(&alone) * (1.0 + 1e-9));
    }
}

#[test]
fn planning_again_moves_nothing() {
    for problem in problems().map(|problem| Problem { previous: Vec::new(), ..problem }) {
        let Ok(first) = place(&problem) else { continue };
        let again = place(&Problem { previous: first.clone(), ..problem }).unwrap();
        assert_eq!(again, first);
    }
}

#[test]
fn giving_the_nodes_their_shortfall_makes_the_model_fit() {
    for mut problem in problems() {
        divide_memory(&mut problem, 32);
        let shortfall = place(&problem).unwrap_err();
        assert_is_a_pipeline(&problem, &shortfall.closest);
        assert_eq!(shortfall.bytes, lacking_bytes(&problem, &shortfall.closest));
        for stage in &shortfall.closest {
            let lacking = lacking_bytes(&problem, std::slice::from_ref(stage));
            problem.devices[stage.device].free_bytes += lacking;
        }
        assert_eq!(lacking_bytes(&problem, &place(&problem).unwrap()), 0);
    }
}
