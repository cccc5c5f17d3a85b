//! Orders nodes, and lists the rings worth trying.

use std::collections::VecDeque;

use crate::{Problem, cost::Tariff};

/// Every order of every choice from `count` nodes, shorter rings first.
pub(crate) fn shortest_first(count: usize) -> impl Iterator<Item = Vec<usize>> {
    let mut queue: VecDeque<_> = (0..count).map(|node| vec![node]).collect();
    std::iter::from_fn(move || {
        let ring = queue.pop_front()?;
        let others = outside(&ring, count).into_iter();
        queue.extend(others.map(|node| inserted(&ring, ring.len(), node)));
        Some(ring)
    })
}

/// The nodes that are not in a ring.
pub(crate) fn outside(ring: &[usize], count: usize) -> Vec<usize> {
    (0..count).filter(|node| !ring.contains(node)).collect()
}

/// All the nodes, by memory.
pub(crate) fn roomiest_first(problem: &Problem) -> Vec<usize> {
    sorted_by(problem, |node| -problem.room(node))
}

/// All the nodes, by the time that each would take alone.
pub(crate) fn fastest_first(problem: &Problem) -> Vec<usize> {
    let tariff = Tariff::new(problem, 1);
    sorted_by(problem, |node| tariff.work(node, 0..problem.model.layers.len()).total())
}

fn sorted_by(problem: &Problem, key: impl Fn(usize) -> f64) -> Vec<usize> {
    let mut keyed: Vec<_> = (0..problem.nodes.len()).map(|node| (key(node), node)).collect();
    keyed.sort_by(|a, b| a.0.total_cmp(&b.0));
    keyed.into_iter().map(|(_, node)| node).collect()
}

/// A short way from `first` through `middle` to `last`: each node goes where it adds the least, and
/// then stretches are reversed while that helps.
pub(crate) fn order(
    problem: &Problem,
    first: usize,
    middle: Vec<usize>,
    last: usize,
) -> Vec<usize> {
    let mut ring = vec![first, last];
    for node in middle {
        ring = shortest(problem, (1..ring.len()).map(|at| inserted(&ring, at, node)));
    }
    for _ in 0..ring.len() {
        let stretches = (1..ring.len()).flat_map(|end| (1..end).map(move |start| start..end));
        let turned = stretches.map(|stretch| changed(&ring, |ring| ring[stretch].reverse()));
        let best = shortest(problem, [ring.clone()].into_iter().chain(turned));
        if best == ring {
            break;
        }
        ring = best;
    }
    ring
}

/// The ring with `node` added where its messages take the least time.
pub(crate) fn joined(problem: &Problem, ring: &[usize], node: usize) -> Vec<usize> {
    shortest(problem, (0..=ring.len()).map(|at| inserted(ring, at, node)))
}

/// The ring with `node` in place of each of its nodes in turn.
pub(crate) fn replaced(ring: &[usize], node: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..ring.len()).map(move |at| changed(ring, |ring| ring[at] = node))
}

/// The rings one change away, the likeliest gains first: a node dropped, added, moved to an end,
/// swapped with the next, or replaced.
pub(crate) fn neighbours(problem: &Problem, ring: &[usize]) -> Vec<Vec<usize>> {
    let mut others = fastest_first(problem);
    others.retain(|node| !ring.contains(node));
    let mut rings = Vec::new();
    if ring.len() > 1 {
        rings.extend((0..ring.len()).map(|at| [&ring[..at], &ring[at + 1..]].concat()));
    }
    rings.extend(others.iter().map(|&node| joined(problem, ring, node)));
    for at in 1..ring.len() {
        rings.push(changed(ring, |ring| ring[..=at].rotate_right(1)));
        rings.push(changed(ring, |ring| ring[at - 1..].rotate_left(1)));
        rings.push(changed(ring, |ring| ring.swap(at - 1, at)));
    }
    rings.extend(others.iter().flat_map(|&node| replaced(ring, node)));
    rings
}

/// The first of the rings whose messages take the least time.
fn shortest(problem: &Problem, rings: impl Iterator<Item = Vec<usize>>) -> Vec<usize> {
    let timed = rings.map(|ring| (Tariff::new(problem, ring.len()).travel(&ring).total(), ring));
    timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, ring)| ring).unwrap_or_default()
}

fn inserted(ring: &[usize], at: usize, node: usize) -> Vec<usize> {
    changed(ring, |ring| ring.insert(at, node))
}

fn changed(ring: &[usize], change: impl FnOnce(&mut Vec<usize>)) -> Vec<usize> {
    let mut ring = ring.to_vec();
    change(&mut ring);
    ring
}
