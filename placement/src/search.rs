//! Gathers the candidates and keeps the best.

use std::cmp::Ordering;

use crate::{Goal, Problem, Shortfall, Stage, cut::Cutter, ilp, pack, problem::ring_of, ring};

/// The search for a better neighbour ends once this many stages have been priced.
const EFFORT_LIMIT: u64 = 15_000_000;

/// How many of the shortest rings are tried: all that six nodes have.
const SHORT_RINGS: usize = 1956;

/// A plan must be cheaper by this share to displace another, so that rounding never decides.
const TIE: f64 = 1e-9;

/// A plan that fits.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// In pipeline order. They cover the model, each on a node of its own.
    pub stages: Vec<Stage>,
    /// Its [`Problem::cost_us`].
    pub cost_us: f64,
}

/// The cheapest plan found. On up to six nodes that share no pool, no plan is cheaper.
pub fn place(problem: &Problem) -> Result<Placement, Shortfall> {
    Ok(place_from(problem, pack(problem)?))
}

/// Like [`place`], given a plan that is known to fit.
pub fn place_from(problem: &Problem, fitting: Vec<Stage>) -> Placement {
    let best = Placement { cost_us: problem.cost_us(&fitting), stages: fitting };
    let mut search = Search { problem, cutter: Cutter::new(problem), best };
    search.try_ring(&ring_of(&problem.previous));
    search.try_program();
    search.try_simple_plans();
    search.descend();
    // A descent can end far from a short ring that is better, such as one on the best links.
    let short = ring::shortest_first(problem.nodes.len()).take(SHORT_RINGS);
    if short.filter(|ring| search.try_ring(ring)).count() > 0 {
        search.descend();
    }
    search.best
}

struct Search<'a> {
    problem: &'a Problem,
    cutter: Cutter<'a>,
    best: Placement,
}

impl Search<'_> {
    /// Under a throughput goal the prices depend on the pipeline's length, which the program
    /// chooses. It is first priced for a stage a stream, and once more for the length it chose.
    fn try_program(&mut self) {
        let longest = self.problem.nodes.len().min(self.problem.model.cuts().len() - 1);
        let (priced, may_reprice) = match self.problem.workload.goal {
            Goal::Throughput { streams } if !self.problem.spread => {
                (longest.min(streams as usize).max(self.best.stages.len()), true)
            }
            _ => (longest, false),
        };
        let Some(stages) = ilp::propose(self.problem, priced) else { return };
        self.try_ring(&ring_of(&stages));
        if may_reprice
            && stages.len() != priced
            && let Some(stages) = ilp::propose(self.problem, stages.len())
        {
            self.try_ring(&ring_of(&stages));
        }
    }

    /// Each node alone, the fastest few, the largest few, and the same of the CPUs.
    fn try_simple_plans(&mut self) {
        let count = self.problem.nodes.len();
        self.try_ring(&ring_of(&self.best.stages));
        for node in 0..count {
            self.try_ring(&[node]);
        }
        let all = [ring::fastest_first(self.problem), ring::roomiest_first(self.problem)];
        let mut cpus = all.clone();
        cpus.iter_mut().for_each(|order| order.retain(|&node| !self.problem.is_gpu(node)));
        for order in all.iter().chain(cpus.iter().filter(|order| order.len() < count)) {
            let count = order.len();
            for length in 2..=count {
                // When spreading, the longest ring that fits makes all shorter ones needless.
                let length = if self.problem.spread { count + 2 - length } else { length };
                self.try_ring(&order[..length]);
            }
        }
    }

    /// Takes the first better neighbour, again and again.
    fn descend(&mut self) {
        let limit = self.cutter.effort + EFFORT_LIMIT;
        loop {
            let rings = ring::neighbours(self.problem, &ring_of(&self.best.stages));
            if !rings.iter().any(|ring| self.cutter.effort < limit && self.try_ring(ring)) {
                return;
            }
        }
    }

    /// Keeps the ring's best cut if it is the best plan so far, and says whether it was.
    fn try_ring(&mut self, ring: &[usize]) -> bool {
        let machines = |ring: &[usize]| match self.problem.spread {
            true => self.problem.machines(ring.iter().copied()).len(),
            false => 0,
        };
        let bound_us = match machines(ring).cmp(&machines(&ring_of(&self.best.stages))) {
            _ if ring.is_empty() => return false,
            Ordering::Less => return false,
            Ordering::Greater => f64::INFINITY,
            Ordering::Equal => self.best.cost_us * (1.0 - TIE),
        };
        let Some(stages) = self.cutter.best(ring, bound_us) else { return false };
        self.best = Placement { cost_us: self.problem.cost_us(&stages), stages };
        true
    }
}
