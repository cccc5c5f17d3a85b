//! What a stage takes, and whether the model fits at all.

use std::ops::Range;

use crate::{Problem, Stage, problem::ring_of, ring};

/// Up to this many nodes every order is tried, so that a shortfall is the least possible.
const ALL_ORDERS_NODES: usize = 5;

/// The model does not fit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the nodes are {bytes} bytes short")]
pub struct Shortfall {
    /// The memory that `closest` lacks, summed over its stages.
    pub bytes: u64,
    /// The plan found that lacks the least.
    pub closest: Vec<Stage>,
}

impl Problem {
    /// The weights of some layers, with the embedding or the head if they are at that end.
    pub fn weight_bytes(&self, layers: Range<usize>) -> u64 {
        let model = &self.model;
        let embedding = (layers.start == 0).then_some(model.embedding_bytes);
        let head = (layers.end == model.layers.len()).then_some(model.head_bytes);
        let own = model.layers[layers].iter().map(|layer| layer.weight_bytes);
        own.chain(embedding).chain(head).fold(0, u64::saturating_add)
    }

    /// The KV of some layers, once the whole pool is in use.
    pub fn kv_bytes(&self, layers: Range<usize>) -> u64 {
        let layers = self.model.layers[layers].iter();
        let each = layers.map(|layer| {
            layer
                .kv_bytes_per_token
                .saturating_mul(self.kv_tokens)
                .saturating_add(layer.state_bytes)
        });
        each.fold(0, u64::saturating_add)
    }

    /// All that a stage takes on its node.
    pub fn stage_bytes(&self, stage: &Stage) -> u64 {
        self.held_bytes(stage.layers.clone()).saturating_add(self.nodes[stage.node].overhead_bytes)
    }

    /// The memory that a stage's node lacks for it.
    pub fn lacking_bytes(&self, stage: &Stage) -> u64 {
        self.stage_bytes(stage).saturating_sub(self.nodes[stage.node].free_bytes)
    }

    /// Gives back stages that all fit their nodes.
    pub fn check_memory(&self, stages: Vec<Stage>) -> Result<Vec<Stage>, Shortfall> {
        match stages.iter().map(|stage| self.lacking_bytes(stage)).fold(0, u64::saturating_add) {
            0 => Ok(stages),
            bytes => Err(Shortfall { bytes, closest: stages }),
        }
    }

    pub(crate) fn held_bytes(&self, layers: Range<usize>) -> u64 {
        self.weight_bytes(layers.clone()).saturating_add(self.kv_bytes(layers))
    }

    /// The weights and KV before each cut. Floats cannot overflow, and are exact below 8 PiB.
    pub(crate) fn bytes_before(&self, cuts: &[usize]) -> Vec<f64> {
        running_totals(cuts.windows(2).map(|block| self.held_bytes(block[0]..block[1]) as f64))
    }

    /// What a node has for weights and KV. It is negative if even the overhead is too much.
    pub(crate) fn room(&self, node: usize) -> f64 {
        self.nodes[node].free_bytes as f64 - self.nodes[node].overhead_bytes as f64
    }
}

/// 0, and then the sum up to and including each value.
pub(crate) fn running_totals(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let totals = values.scan(0.0, |total, value| {
        *total += value;
        Some(*total)
    });
    [0.0].into_iter().chain(totals).collect()
}

/// Some plan that fits, whatever its speed. Up to 16 nodes, one is found if there is any.
pub fn pack(problem: &Problem) -> Result<Vec<Stage>, Shortfall> {
    let mut least = match pack_along(problem, &ring::roomiest_first(problem)) {
        Ok(stages) => return Ok(stages),
        Err(shortfall) => shortfall,
    };
    for order in packing_orders(problem) {
        match pack_along(problem, &order) {
            Ok(stages) => return Ok(stages),
            Err(shortfall) if shortfall.bytes < least.bytes => least = shortfall,
            Err(_) => {}
        }
    }
    Err(least)
}

/// Order matters, because blocks differ in size and the two ends hold more.
fn packing_orders(problem: &Problem) -> Vec<Vec<usize>> {
    let count = problem.nodes.len();
    if count <= ALL_ORDERS_NODES {
        return ring::shortest_first(count).filter(|ring| ring.len() == count).collect();
    }
    let roomiest = ring::roomiest_first(problem);
    let mut roomy_ends = roomiest.clone();
    roomy_ends[1..].rotate_left(1);
    let mut as_before = ring_of(&problem.previous);
    as_before.extend(ring::outside(&as_before, count));
    let furthest = furthest_reaching(problem, &roomiest);
    vec![furthest, roomy_ends, roomiest.into_iter().rev().collect(), as_before]
}

/// The order in which the first 16 of `nodes` hold the most blocks, and then the rest. Getting
/// further never hurts the nodes that follow, so one best order for each subset is enough.
fn furthest_reaching(problem: &Problem, nodes: &[usize]) -> Vec<usize> {
    let (chosen, rest) = nodes.split_at(nodes.len().min(16));
    let before = problem.bytes_before(&problem.model.cuts());
    let ends_of = |&node: &usize| -> Vec<usize> {
        let room = problem.room(node).max(0.0);
        before.iter().map(|from| before.partition_point(|to| to - from <= room) - 1).collect()
    };
    let ends: Vec<_> = chosen.iter().map(ends_of).collect();
    // For each subset: the cut that it reaches, and its last member.
    let mut best = vec![(0, 0)];
    for subset in 1usize..1 << chosen.len() {
        let members = (0..chosen.len()).filter(|member| subset & (1 << member) != 0);
        let reached = members.map(|last| (ends[last][best[subset ^ (1 << last)].0], last)).max();
        best.push(reached.unwrap_or_default());
    }
    let (mut order, mut subset) = (rest.to_vec(), best.len() - 1);
    while subset != 0 {
        order.insert(0, chosen[best[subset].1]);
        subset ^= 1 << best[subset].1;
    }
    order
}

/// Some plan that fits and keeps to `order`, which is not empty. It may skip nodes.
pub fn pack_along(problem: &Problem, order: &[usize]) -> Result<Vec<Stage>, Shortfall> {
    let cuts = problem.model.cuts();
    let before = problem.bytes_before(&cuts);
    // The least that the nodes so far lack to hold the blocks before each cut.
    let mut lacking = vec![f64::INFINITY; cuts.len()];
    lacking[0] = 0.0;
    let mut starts = Vec::new();
    for &node in order {
        let room = problem.room(node);
        let mut start_of: Vec<_> = (0..cuts.len()).collect();
        // Downwards, so that `lacking[start]` does not count this node yet.
        for end in (1..cuts.len()).rev() {
            for start in 0..end {
                let total = lacking[start] + (before[end] - before[start] - room).max(0.0);
                if total < lacking[end] {
                    (lacking[end], start_of[end]) = (total, start);
                }
            }
        }
        starts.push(start_of);
    }
    problem.check_memory(trace_back(order, &cuts, &starts))
}

/// Reads a plan from a table of where each node's stage starts, given where it ends. A stage that
/// starts where it ends is left out.
pub(crate) fn trace_back(order: &[usize], cuts: &[usize], starts: &[Vec<usize>]) -> Vec<Stage> {
    let mut stages = Vec::new();
    let mut end = cuts.len() - 1;
    for (&node, start_of) in order.iter().zip(starts).rev() {
        let start = start_of[end];
        if start < end {
            stages.push(Stage { node, layers: cuts[start]..cuts[end] });
        }
        end = start;
    }
    stages.reverse();
    stages
}
