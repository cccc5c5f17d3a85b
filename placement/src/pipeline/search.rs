//! Gathers the rings that are worth cutting, and keeps the cheapest pipeline.

use std::cmp::Ordering;

use super::{cut::Cutter, ilp, packing::pack, ring};
use crate::{
    cost::Cost,
    memory::Shortfall,
    problem::{Problem, Stage, ring_of},
};

/// The search for a better neighbour ends once this many stages have been priced.
const MAX_DESCENT_EFFORT: u64 = 15_000_000;

/// This many of the shortest rings are tried, which are all that six devices have.
const SHORT_RINGS: usize = 1956;

/// With several streams the busiest stage sets the cost, and few single changes relieve it, so a
/// descent often stops early. Further rings are then tried until this many stages have been priced.
const MAX_ENUMERATION_EFFORT: u64 = 4_000_000;

/// With more devices than this, that effort would reach too few of the rings to be worth it.
const MAX_DEVICES_FOR_ENUMERATION: usize = 8;

/// A pipeline must be cheaper by this share to displace another, so that rounding never decides.
const TIE: f64 = 1e-9;

/// Returns the cheapest pipeline found. On up to six devices that share no memory, none is cheaper.
pub fn place(problem: &Problem) -> Result<Vec<Stage>, Shortfall> {
    Ok(place_from(problem, pack(problem)?))
}

/// Does the same as [`place`], given a pipeline that is known to fit.
pub fn place_from(problem: &Problem, fitting: Vec<Stage>) -> Vec<Stage> {
    let best_cost = problem.cost(&fitting);
    let mut search = Search { problem, cutter: Cutter::new(problem), best: fitting, best_cost };
    search.try_ring(&ring_of(&problem.previous));
    search.try_program();
    search.try_simple_rings();
    search.descend();
    if search.try_short_rings() {
        search.descend();
    }
    search.best
}

struct Search<'a> {
    problem: &'a Problem,
    cutter: Cutter<'a>,
    best: Vec<Stage>,
    best_cost: Cost,
}

impl Search<'_> {
    /// With several streams the prices depend on the pipeline's length, which the program chooses.
    /// So it is first priced for a stage a stream, and then once more for the length that it chose.
    fn try_program(&mut self) {
        let problem = self.problem;
        let longest = problem.devices.len().min(problem.layer_count());
        let is_length_open = problem.workload.streams > 1 && !problem.must_spread;
        let priced = if is_length_open {
            longest.min(problem.workload.streams as usize).max(self.best.len())
        } else {
            longest
        };
        let Some(stages) = ilp::propose(problem, priced) else { return };
        self.try_ring(&ring_of(&stages));
        if is_length_open
            && stages.len() != priced
            && let Some(stages) = ilp::propose(problem, stages.len())
        {
            self.try_ring(&ring_of(&stages));
        }
    }

    /// Tries each device alone, the fastest few and the largest few, and the same few of the host
    /// devices. A node's further devices thus never lead to a worse plan.
    fn try_simple_rings(&mut self) {
        let problem = self.problem;
        self.try_ring(&ring_of(&self.best));
        for device in problem.all_devices() {
            self.try_ring(&[device]);
        }
        let mut orders = vec![ring::fastest_first(problem), ring::roomiest_first(problem)];
        if !problem.all_devices().all(|device| problem.is_host(device)) {
            for mut order in orders.clone() {
                order.retain(|&device| problem.is_host(device));
                orders.push(order);
            }
        }
        for order in orders {
            let mut lengths: Vec<_> = (2..=order.len()).collect();
            if problem.must_spread {
                // The longest ring that fits then makes all shorter ones needless.
                lengths.reverse();
            }
            for length in lengths {
                self.try_ring(&order[..length]);
            }
        }
    }

    /// A descent can end far from a short ring that is better, such as one on the best links. So this
    /// tries the shortest rings in turn, and says whether one was better.
    fn try_short_rings(&mut self) -> bool {
        let devices = self.problem.devices.len();
        let mut max_effort = self.cutter.effort;
        if self.problem.workload.streams > 1 && devices <= MAX_DEVICES_FOR_ENUMERATION {
            max_effort += MAX_ENUMERATION_EFFORT;
        }
        let mut has_improved = false;
        for (tried, ring) in ring::shortest_first(devices).enumerate() {
            if tried >= SHORT_RINGS && self.cutter.effort >= max_effort {
                break;
            }
            has_improved |= self.try_ring(&ring);
        }
        has_improved
    }

    /// Takes the first better neighbour, again and again.
    fn descend(&mut self) {
        let max_effort = self.cutter.effort + MAX_DESCENT_EFFORT;
        loop {
            let rings = ring::neighbours(self.problem, &ring_of(&self.best));
            if !rings.iter().any(|ring| self.cutter.effort < max_effort && self.try_ring(ring)) {
                return;
            }
        }
    }

    /// Keeps the ring's best cut if that is the best pipeline so far, and says whether it was.
    fn try_ring(&mut self, ring: &[usize]) -> bool {
        if ring.is_empty() {
            return false;
        }
        let bound = match self.spread(ring).cmp(&self.spread(&ring_of(&self.best))) {
            Ordering::Less => return false,
            Ordering::Greater => None,
            Ordering::Equal => {
                Some(Cost { time_us: self.best_cost.time_us * (1.0 - TIE), ..self.best_cost })
            }
        };
        let Some(stages) = self.cutter.best(ring, bound) else { return false };
        self.best_cost = self.problem.cost(&stages);
        self.best = stages;
        true
    }

    /// Returns how far a ring meets the constraint to use many nodes. Without that, all are equal.
    fn spread(&self, ring: &[usize]) -> usize {
        if self.problem.must_spread { self.problem.hosts(ring.iter().copied()).len() } else { 0 }
    }
}
