//! Orders devices, and lists the rings that are worth trying.

use std::collections::VecDeque;

use crate::{problem::Problem, timing::TimeModel};

/// Lists every order of every choice from `count` devices, shorter rings first.
pub fn shortest_first(count: usize) -> impl Iterator<Item = Vec<usize>> {
    let mut queue: VecDeque<_> = (0..count).map(|device| vec![device]).collect();
    std::iter::from_fn(move || {
        let ring = queue.pop_front()?;
        let others = outside(&ring, count).into_iter();
        queue.extend(others.map(|device| inserted(&ring, ring.len(), device)));
        Some(ring)
    })
}

/// Returns those of `count` devices that are not in a ring.
pub fn outside(ring: &[usize], count: usize) -> Vec<usize> {
    (0..count).filter(|device| !ring.contains(device)).collect()
}

/// Sorts all devices by their room, the largest first.
pub fn roomiest_first(problem: &Problem) -> Vec<usize> {
    sorted_by(problem, |device| -problem.room(device))
}

/// Sorts all devices by the time that each would take for the whole model.
pub fn fastest_first(problem: &Problem) -> Vec<usize> {
    let model = TimeModel::new(problem, 1);
    sorted_by(problem, |device| model.stage(device, problem.all_layers()).total_us())
}

fn sorted_by(problem: &Problem, key: impl Fn(usize) -> f64) -> Vec<usize> {
    let keys: Vec<_> = problem.all_devices().map(key).collect();
    let mut devices: Vec<_> = problem.all_devices().collect();
    devices.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
    devices
}

/// Returns a quick way from `first` through `middle` to `last`. Each device is inserted where it adds
/// the least time, and then stretches are reversed for as long as that helps (2-opt).
pub fn order(problem: &Problem, first: usize, middle: Vec<usize>, last: usize) -> Vec<usize> {
    let mut ring = vec![first, last];
    for device in middle {
        ring = quickest(problem, (1..ring.len()).map(|at| inserted(&ring, at, device)));
    }
    for _ in 0..ring.len() {
        let stretches = (1..ring.len()).flat_map(|end| (1..end).map(move |start| start..end));
        let reversals = stretches.map(|stretch| changed(&ring, |ring| ring[stretch].reverse()));
        let best = quickest(problem, [ring.clone()].into_iter().chain(reversals));
        if best == ring {
            break;
        }
        ring = best;
    }
    ring
}

/// Returns the ring with `device` added where the messages then take the least time.
pub fn with_added(problem: &Problem, ring: &[usize], device: usize) -> Vec<usize> {
    quickest(problem, (0..=ring.len()).map(|at| inserted(ring, at, device)))
}

/// Lists the rings that have `device` in place of one of this ring's devices.
pub fn replacements(ring: &[usize], device: usize) -> impl Iterator<Item = Vec<usize>> {
    (0..ring.len()).map(move |at| changed(ring, |ring| ring[at] = device))
}

/// Returns the rings that are one change away, the likeliest gains first: a device is dropped, added,
/// moved to an end, swapped with the next, or replaced.
pub fn neighbours(problem: &Problem, ring: &[usize]) -> Vec<Vec<usize>> {
    let mut others = fastest_first(problem);
    others.retain(|device| !ring.contains(device));
    let mut rings = Vec::new();
    if ring.len() > 1 {
        rings.extend((0..ring.len()).map(|at| [&ring[..at], &ring[at + 1..]].concat()));
    }
    rings.extend(others.iter().map(|&device| with_added(problem, ring, device)));
    for at in 1..ring.len() {
        rings.push(changed(ring, |ring| ring[..=at].rotate_right(1)));
        rings.push(changed(ring, |ring| ring[at - 1..].rotate_left(1)));
        rings.push(changed(ring, |ring| ring.swap(at - 1, at)));
    }
    rings.extend(others.iter().flat_map(|&device| replacements(ring, device)));
    rings
}

/// Returns the first of the rings whose messages take the least time.
fn quickest(problem: &Problem, rings: impl Iterator<Item = Vec<usize>>) -> Vec<usize> {
    let travel_us = |ring: &[usize]| TimeModel::new(problem, ring.len()).travel(ring).total_us();
    let timed = rings.map(|ring| (travel_us(&ring), ring));
    let best = timed.min_by(|(a_us, _), (b_us, _)| a_us.total_cmp(b_us));
    best.map(|(_, ring)| ring).unwrap_or_default()
}

fn inserted(ring: &[usize], at: usize, device: usize) -> Vec<usize> {
    changed(ring, |ring| ring.insert(at, device))
}

fn changed(ring: &[usize], change: impl FnOnce(&mut Vec<usize>)) -> Vec<usize> {
    let mut ring = ring.to_vec();
    change(&mut ring);
    ring
}
