//! The integer program and the search against brute force.

use super::clusters::{brute_force_us, divide_memory, each_pipeline, even, lacking_bytes, uneven};
use crate::{
    pipeline::{ilp, place},
    problem::Problem,
};

/// Asserts that `planner` finds a plan exactly when brute force does, and one of the same cost.
fn assert_optimal(
    problems: impl ExactSizeIterator<Item = Problem>,
    min_stages: usize,
    planner: impl Fn(&Problem) -> Option<f64>,
) {
    let count = problems.len();
    let mut placed = 0;
    for (seed, problem) in problems.enumerate() {
        match (planner(&problem), brute_force_us(&problem, min_stages)) {
            (Some(found), Some(best)) if (found / best - 1.0).abs() < 1e-6 => placed += 1,
            (None, None) => {}
            (found, best) => panic!("seed {seed}: found {found:?}, but the best is {best:?}"),
        }
    }
    assert!(2 * placed > count, "only {placed} of {count} problems have a plan");
}

fn place_us(problem: &Problem) -> Option<f64> {
    place(problem).ok().map(|stages| problem.cost(&stages).time_us)
}

#[test]
fn the_program_alone_equals_brute_force_where_layers_and_links_are_alike() {
    let problems = (0..150u32).map(|seed| even(seed.into(), 2..=6, 4..=8));
    assert_optimal(problems, 2, |problem| {
        let stages = ilp::propose(problem, problem.devices.len())?;
        assert_eq!(lacking_bytes(problem, &stages), 0);
        Some(problem.cost(&stages).time_us)
    });
}

#[test]
fn up_to_six_nodes_the_plan_equals_brute_force_whatever_differs() {
    assert_optimal((0..300u32).map(|seed| uneven(seed.into(), 1..=6, 1..=9)), 1, place_us);
}

#[test]
fn beyond_six_nodes_the_plan_equals_brute_force_where_layers_and_links_are_alike() {
    assert_optimal((0..30u32).map(|seed| even(seed.into(), 7..=8, 5..=7)), 1, place_us);
}

#[test]
fn beyond_six_nodes_the_plan_is_near_brute_force_whatever_differs() {
    let mut ratios = Vec::new();
    for seed in 0..60 {
        let problem = Problem { must_spread: false, ..uneven(seed, 7..=8, 5..=7) };
        let found = place_us(&problem);
        let best = brute_force_us(&problem, 1);
        assert_eq!(found.is_some(), best.is_some(), "seed {seed}");
        ratios.extend(found.zip(best).map(|(found, best)| found / best));
    }
    let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
    let worst = ratios.iter().copied().fold(1.0, f64::max);
    println!("{} plans cost {mean:.4} times the best, and {worst:.4} at worst", ratios.len());
    assert!(mean < 1.01 && worst < 1.15);
}

#[test]
fn the_shortfall_is_the_least_that_any_plan_lacks() {
    for seed in 0..100 {
        let mut problem = uneven(seed, 1..=4, 2..=8);
        divide_memory(&mut problem, 4);
        let mut least = u64::MAX;
        each_pipeline(&problem, &mut |stages| least = least.min(lacking_bytes(&problem, stages)));
        assert_eq!(place(&problem).map_or_else(|short| short.bytes, |_| 0), least, "seed {seed}");
    }
}
