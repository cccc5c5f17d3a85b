//! What holds of every answer, on clusters too large for brute force.

use std::collections::BTreeSet;

use super::clusters::{lacking_bytes, uneven};
use crate::{Problem, Stage, place, why_unused};

fn problems() -> impl Iterator<Item = Problem> {
    (0..60).map(|seed| {
        println!("seed {seed}");
        uneven(seed, 1..=10, 1..=32)
    })
}

fn plans() -> impl Iterator<Item = (Problem, Vec<Stage>)> {
    problems().filter_map(|problem| place(&problem).ok().map(|placed| (problem, placed.stages)))
}

fn assert_is_a_pipeline(problem: &Problem, stages: &[Stage]) {
    let mut next = 0;
    for Stage { layers, .. } in stages {
        assert!(layers.start == next && !layers.is_empty(), "{stages:?}");
        assert!(next == 0 || problem.model.layers[next].may_cut_before, "{stages:?}");
        next = layers.end;
    }
    assert_eq!(next, problem.model.layers.len());
    assert_eq!(stages.iter().map(|stage| stage.node).collect::<BTreeSet<_>>().len(), stages.len());
}

#[test]
fn a_plan_covers_the_model_at_legal_cuts_fits_and_explains_every_other_node() {
    let mut count = 0;
    for (problem, stages) in plans() {
        assert_is_a_pipeline(&problem, &stages);
        assert_eq!(lacking_bytes(&problem, &stages), 0);
        let unused = why_unused(&problem, &stages).into_iter().map(|(node, _)| node);
        let mut nodes: Vec<_> = unused.chain(stages.iter().map(|stage| stage.node)).collect();
        nodes.sort_unstable();
        assert!(nodes.into_iter().eq(0..problem.nodes.len()));
        assert_eq!(place(&problem).unwrap().stages, stages, "the same problem gave another plan");
        count += 1;
    }
    assert!(count > 40, "only {count} problems have a plan");
}

#[test]
fn a_plan_is_never_slower_than_a_node_that_can_hold_the_model_alone() {
    for mut problem in problems() {
        problem.spread = false;
        problem.previous = Vec::new();
        problem.nodes[0].free_bytes = u64::MAX;
        let alone = [Stage { node: 0, layers: 0..problem.model.layers.len() }];
        let stages = place(&problem).unwrap().stages;
        assert!(problem.request_us(&stages) <= problem.request_us(&alone) * (1.0 + 1e-9));
    }
}

#[test]
fn planning_again_moves_nothing() {
    for problem in problems().map(|problem| Problem { previous: Vec::new(), ..problem }) {
        let Ok(first) = place(&problem) else { continue };
        let again = place(&Problem { previous: first.stages.clone(), ..problem }).unwrap();
        assert_eq!(again.stages, first.stages);
    }
}

#[test]
fn giving_the_nodes_their_shortfall_makes_the_model_fit() {
    for mut problem in problems() {
        problem.nodes.iter_mut().for_each(|node| node.free_bytes /= 32);
        let shortfall = place(&problem).unwrap_err();
        assert_is_a_pipeline(&problem, &shortfall.closest);
        assert_eq!(shortfall.bytes, lacking_bytes(&problem, &shortfall.closest));
        for stage in &shortfall.closest {
            let lacking = problem.lacking_bytes(stage);
            problem.nodes[stage.node].free_bytes += lacking;
        }
        assert_eq!(lacking_bytes(&problem, &place(&problem).unwrap().stages), 0);
    }
}
