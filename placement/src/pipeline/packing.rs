//! Finds any pipeline that fits, whatever its speed, or else the one that lacks the least memory.

use super::ring;
use crate::{
    memory::Shortfall,
    problem::{Problem, Stage, ring_of},
};

/// Up to this many devices every order is tried, so that a shortfall is the least possible.
const MAX_DEVICES_FOR_ALL_ORDERS: usize = 5;

/// Up to this many devices, the order that holds the most layers is found exactly.
const MAX_DEVICES_FOR_SUBSETS: usize = 16;

/// A stage that its device cannot run counts as lacking this much, which is more than any other can.
const UNSUPPORTED_BYTES: f64 = 1e30;

/// Returns some pipeline that fits. On up to 16 nodes, it finds one if their host devices hold one.
pub fn pack(problem: &Problem) -> Result<Vec<Stage>, Shortfall> {
    // A second device in a memory pool adds no room.
    let mut devices = ring::roomiest_first(problem);
    devices.retain(|&device| problem.devices[device].pool == device);
    let mut hosts = devices.clone();
    hosts.retain(|&device| problem.is_host(device));
    match pack_in_any_order(problem, &devices) {
        // Another device's stage may have taken main memory that its host device needed.
        Err(shortfall) if hosts != devices => pack_in_any_order(problem, &hosts).or(Err(shortfall)),
        outcome => outcome,
    }
}

fn pack_in_any_order(problem: &Problem, roomiest: &[usize]) -> Result<Vec<Stage>, Shortfall> {
    let mut least = match pack_along(problem, roomiest) {
        Ok(stages) => return Ok(stages),
        Err(shortfall) => shortfall,
    };
    for order in orders_to_try(problem, roomiest) {
        match pack_along(problem, &order) {
            Ok(stages) => return Ok(stages),
            Err(shortfall) if shortfall.bytes < least.bytes => least = shortfall,
            Err(_) => {}
        }
    }
    Err(least)
}

/// The order matters, because layers differ in size and the last stage also holds the head.
fn orders_to_try(problem: &Problem, roomiest: &[usize]) -> Vec<Vec<usize>> {
    let count = roomiest.len();
    if count <= MAX_DEVICES_FOR_ALL_ORDERS {
        let mut devices = roomiest.to_vec();
        devices.sort_unstable();
        let orders = ring::shortest_first(count).filter(|ring| ring.len() == count);
        return orders.map(|order| order.iter().map(|&at| devices[at]).collect()).collect();
    }
    let mut roomy_ends = roomiest.to_vec();
    roomy_ends[1..].rotate_left(1);
    let mut as_before = ring_of(&problem.previous);
    as_before.extend(ring::outside(&as_before, problem.devices.len()));
    let furthest = furthest_reaching(problem, roomiest);
    vec![furthest, roomy_ends, roomiest.iter().copied().rev().collect(), as_before]
}

/// How far one subset of the devices gets through the model, in its best order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Reach {
    layers: usize,
    last_member: usize,
}

/// Returns the order in which the first few of `devices` hold the most layers, and then the rest.
/// Getting further never hurts the devices that follow, so one best order for each subset is enough.
fn furthest_reaching(problem: &Problem, devices: &[usize]) -> Vec<usize> {
    let (members, rest) = devices.split_at(devices.len().min(MAX_DEVICES_FOR_SUBSETS));
    let ends_of = |&device: &usize| -> Vec<usize> {
        let before = problem.bytes_before(device);
        let room = problem.room(device).max(0.0);
        before.iter().map(|from| before.partition_point(|to| to - from <= room) - 1).collect()
    };
    let ends: Vec<_> = members.iter().map(ends_of).collect();
    let mut best = vec![Reach::default()];
    for subset in 1usize..1 << members.len() {
        let ending_with = |last_member: usize| {
            let start = best[subset ^ (1 << last_member)].layers;
            Reach { layers: ends[last_member][start], last_member }
        };
        let in_subset = (0..members.len()).filter(|member| subset & (1 << member) != 0);
        best.push(in_subset.map(ending_with).max().unwrap_or_default());
    }
    let mut order = rest.to_vec();
    let mut subset = best.len() - 1;
    while subset != 0 {
        order.insert(0, members[best[subset].last_member]);
        subset ^= 1 << best[subset].last_member;
    }
    order
}

/// Returns some pipeline that fits and keeps to `order`, which is not empty. It may skip devices.
pub fn pack_along(problem: &Problem, order: &[usize]) -> Result<Vec<Stage>, Shortfall> {
    let count = problem.layer_count();
    // This is the least that the devices so far lack, to hold the layers before each layer.
    let mut lacking = vec![f64::INFINITY; count + 1];
    lacking[0] = 0.0;
    let mut table = CutTable::new(order);
    for &device in order {
        let before = problem.bytes_before(device);
        let furthest_ends = problem.furthest_ends(device);
        let rooms = table.next_rooms(problem, problem.room(device));
        let mut starts: Vec<_> = (0..=count).collect();
        // The ends go downwards, so that `lacking[start]` does not count this device yet.
        for end in (1..=count).rev() {
            for start in 0..end {
                let own = if end > furthest_ends[start] {
                    UNSUPPORTED_BYTES
                } else {
                    (before[end] - before[start] - rooms[start]).max(0.0)
                };
                if lacking[start] + own < lacking[end] {
                    lacking[end] = lacking[start] + own;
                    starts[end] = start;
                }
            }
        }
        table.push(starts);
    }
    problem.check_memory(table.stages_until(count))
}

/// The table that a dynamic program fills as it cuts the model along an order of devices.
pub struct CutTable<'a> {
    order: &'a [usize],
    /// For each device so far, and each layer at which its stage might end, the best start. A stage
    /// that starts where it ends is left out.
    starts: Vec<Vec<usize>>,
}

impl<'a> CutTable<'a> {
    pub fn new(order: &'a [usize]) -> Self {
        Self { order, starts: Vec::with_capacity(order.len()) }
    }

    /// Adds the next device's row.
    pub fn push(&mut self, starts: Vec<usize>) {
        self.starts.push(starts);
    }

    /// Returns the next device's room, for each layer at which its stage might start. That is less
    /// than `room_alone` where the best stages up to there take memory of the same node.
    pub fn next_rooms(&self, problem: &Problem, room_alone: f64) -> Vec<f64> {
        let (earlier, rest) = self.order.split_at(self.starts.len());
        if !problem.shares_node(rest[0], earlier) {
            return vec![room_alone; problem.layer_count()];
        }
        let starts = problem.all_layers();
        starts.map(|start| problem.room_beside(rest[0], &self.stages_until(start))).collect()
    }

    /// Returns the best stages of the devices so far, for the layers before `end`.
    pub fn stages_until(&self, mut end: usize) -> Vec<Stage> {
        let mut stages = Vec::new();
        for (&device, starts) in self.order.iter().zip(&self.starts).rev() {
            let start = starts[end];
            if start < end {
                stages.push(Stage { device, layers: start..end });
            }
            end = start;
        }
        stages.reverse();
        stages
    }
}
