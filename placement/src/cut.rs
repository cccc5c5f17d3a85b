//! The best cuts for one ring, exactly, for layers of any sizes and times.
//!
//! Under a limit on the busiest stage, the cheapest serial time is a shortest path through the
//! cuts. Bisecting the limit then finds the best sum of the two.
//!
//! Where two stages draw on one pool, the later gets what the best path to its start has left. That
//! never overfills the pool, but may miss a cut in which the earlier gives way.

use std::collections::BTreeMap;

use crate::{
    Problem, Stage,
    cost::{Charge, Tariff},
    memory::{Rooms, running_totals, trace_back},
};

/// Cuts rings for one problem.
pub(crate) struct Cutter<'a> {
    problem: &'a Problem,
    cuts: Vec<usize>,
    bytes_before: Vec<f64>,
    margin_us: f64,
    /// By node and cut.
    reaches: Vec<Vec<usize>>,
    /// By the length of the ring and the node.
    totals: BTreeMap<(usize, usize), Totals>,
    /// How many stages it has priced, which bounds a search without a clock.
    pub effort: u64,
}

/// One node's charges for the blocks before each cut.
struct Totals {
    serial: Vec<f64>,
    busy: Vec<f64>,
}

impl<'a> Cutter<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let cuts = problem.model.cuts();
        let bytes_before = problem.bytes_before(&cuts);
        let margin_us = Tariff::new(problem, 1).margin_us();
        let reaches = (0..problem.nodes.len()).map(|node| problem.reaches(node, &cuts)).collect();
        Self { problem, cuts, bytes_before, margin_us, reaches, totals: BTreeMap::new(), effort: 0 }
    }

    /// The cheapest plan that gives each node of `ring` a stage, if one fits and costs under `bound`.
    pub fn best(&mut self, ring: &[usize], bound_us: f64) -> Option<Vec<Stage>> {
        let room: f64 = ring.iter().map(|&node| self.problem.room(node)).sum();
        if room < self.bytes_before[self.cuts.len() - 1] {
            return None;
        }
        let tariff = Tariff::new(self.problem, ring.len());
        for &node in ring {
            let totals = || Totals::new(&tariff, node, &self.cuts);
            self.totals.entry((ring.len(), node)).or_insert_with(totals);
        }
        let travel = tariff.travel(ring);
        let mut bound = bound_us - travel.serial - self.margin_us * ring.len() as f64;
        let mut best = None;
        // Ranges of the busiest stage's time, each with a floor on the serial time there.
        let mut open = vec![(travel.busy, f64::INFINITY, 0.0)];
        while let Some((low, high, serial_floor)) = open.pop() {
            let limit = f64::min(high, bound - serial_floor);
            if limit <= low {
                continue;
            }
            let Some((charge, stages)) = self.least_serial(ring, limit) else { continue };
            let total = charge.serial + charge.busy.max(travel.busy);
            if total < bound {
                bound = total;
                best = Some(stages);
            }
            let high = charge.busy.min(bound - charge.serial);
            if high > low {
                let middle = low.midpoint(high);
                open.extend([(middle, high, charge.serial), (low, middle, charge.serial)]);
            }
        }
        best
    }

    /// The plan with the least serial time among those whose stages are all less busy than `limit`.
    fn least_serial(&mut self, ring: &[usize], limit: f64) -> Option<(Charge, Vec<Stage>)> {
        let count = self.cuts.len();
        let mut reached = vec![None; count];
        reached[0] = Some(Charge::default());
        let mut starts = Vec::with_capacity(ring.len());
        for (at, &node) in ring.iter().enumerate() {
            let Totals { serial, busy } = &self.totals[&(ring.len(), node)];
            let rooms = Rooms::new(self.problem, ring, at);
            let mut next: Vec<Option<Charge>> = vec![None; count];
            let mut start_of = vec![0; count];
            self.effort += count as u64;
            for (start, so_far) in reached.iter().enumerate() {
                let Some(so_far) = so_far else { continue };
                let room = rooms.from(&self.cuts[..=start], &starts);
                for end in start + 1..=self.reaches[node][start] {
                    let own = Charge {
                        serial: serial[end] - serial[start],
                        busy: busy[end] - busy[start],
                    };
                    if own.busy >= limit || self.bytes_before[end] - self.bytes_before[start] > room
                    {
                        break;
                    }
                    self.effort += 1;
                    let charge = so_far.then(own);
                    if next[end]
                        .is_none_or(|it| (charge.serial, charge.busy) < (it.serial, it.busy))
                    {
                        next[end] = Some(charge);
                        start_of[end] = start;
                    }
                }
            }
            reached = next;
            starts.push(start_of);
        }
        Some((reached[count - 1]?, trace_back(ring, &self.cuts, &starts)))
    }
}

impl Totals {
    fn new(tariff: &Tariff, node: usize, cuts: &[usize]) -> Self {
        let blocks = || cuts.windows(2).map(|block| block[0]..block[1]);
        let work: Vec<_> = blocks().map(|layers| tariff.work(node, layers)).collect();
        let moving = blocks().map(|layers| tariff.moving_us(node, layers));
        Self {
            serial: running_totals(work.iter().zip(moving).map(|(work, us)| work.serial + us)),
            busy: running_totals(work.iter().map(|work| work.busy)),
        }
    }
}
