//! Why a node is not in the plan.

use crate::{Problem, Stage, cut::Cutter, problem::ring_of, ring};

/// The reason that a node has no stage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unused {
    /// It is a GPU that cannot run any stage.
    NoKernels,
    /// It cannot hold any stage.
    TooSmall {
        /// What the smallest stage would take on it.
        needed_bytes: u64,
    },
    /// The plan is spread over as many stages as the model's legal cuts allow.
    NoCutLeft,
    /// No plan that was tried with it fits.
    NoFit,
    /// The best plan tried with it is slower, or not enough faster to be worth a change.
    NoGain {
        /// That plan's time for a request, over the chosen one's.
        time_ratio: f64,
        /// What that plan adds to each token's time between nodes.
        added_travel_us: f64,
        /// The node's time for a token through the whole model, over the chosen stages' time.
        compute_ratio: f64,
    },
}

/// Each node that has none of `stages`, with the reason.
pub fn why_unused(problem: &Problem, stages: &[Stage]) -> Vec<(usize, Unused)> {
    let mut cutter = Cutter::new(problem);
    let unused = ring::outside(&ring_of(stages), problem.nodes.len());
    unused.into_iter().map(|node| (node, reason(problem, stages, node, &mut cutter))).collect()
}

fn reason(problem: &Problem, stages: &[Stage], node: usize, cutter: &mut Cutter) -> Unused {
    let cuts = problem.model.cuts();
    let blocks = cuts.windows(2).map(|block| Stage { node, layers: block[0]..block[1] });
    let blocks = blocks.filter(|stage| problem.can_run(node, stage.layers.clone()));
    let Some(needed_bytes) = blocks.map(|stage| problem.stage_bytes(&stage)).min() else {
        return Unused::NoKernels;
    };
    if needed_bytes > problem.nodes[node].free_bytes {
        return Unused::TooSmall { needed_bytes };
    }
    let ring = ring_of(stages);
    if problem.spread && !problem.is_beside(node, &ring) {
        return if stages.len() + 1 == cuts.len() { Unused::NoCutLeft } else { Unused::NoFit };
    }

    let rings = [ring::joined(problem, &ring, node), vec![node]];
    let mut rival = None;
    let mut bound_us = f64::INFINITY;
    for ring in rings.into_iter().chain(ring::replaced(&ring, node)) {
        if let Some(better) = cutter.best(&ring, bound_us) {
            bound_us = problem.cost_us(&better);
            rival = Some(better);
        }
    }
    let Some(rival) = rival else { return Unused::NoFit };
    let alone = Stage { node, layers: 0..problem.model.layers.len() };
    let compute_us: f64 = stages.iter().map(|stage| problem.decode_us(stage)).sum();
    Unused::NoGain {
        time_ratio: problem.request_us(&rival) / problem.request_us(stages),
        added_travel_us: problem.travel_us(&rival) - problem.travel_us(stages),
        compute_ratio: problem.decode_us(&alone) / compute_us,
    }
}
