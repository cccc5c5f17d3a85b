//! What a stage takes, and whether the model fits at all.

use std::ops::Range;

use crate::{Problem, Stage, problem::ring_of, ring};

/// Up to this many nodes every order is tried, so that a shortfall is the least possible.
const ALL_ORDERS_NODES: usize = 5;

/// What a stage lacks if its node cannot run it: more than any other could.
const NO_KERNELS_BYTES: f64 = 1e30;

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

    /// The memory that a stage's node lacks for it. It has none for layers that it cannot run.
    pub fn lacking_bytes(&self, stage: &Stage) -> u64 {
        if !self.can_run(stage.node, stage.layers.clone()) {
            return self.stage_bytes(stage).max(1);
        }
        self.stage_bytes(stage).saturating_sub(self.nodes[stage.node].free_bytes)
    }

    /// Gives back stages that all fit their nodes, and their machines' pools.
    pub fn check_memory(&self, stages: Vec<Stage>) -> Result<Vec<Stage>, Shortfall> {
        let own = stages.iter().map(|stage| self.lacking_bytes(stage));
        let hosts = self.machines(ring_of(&stages)).into_iter();
        let pools = hosts.map(|host| self.overdrawn_bytes(host, &stages));
        match own.chain(pools).fold(0, u64::saturating_add) {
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

/// The room of one node of an order, which depends on the stages before it if they share its pool.
pub(crate) struct Rooms<'a> {
    problem: &'a Problem,
    node: usize,
    earlier: Option<&'a [usize]>,
    alone: f64,
}

impl<'a> Rooms<'a> {
    pub fn new(problem: &'a Problem, order: &'a [usize], at: usize) -> Self {
        let node = order[at];
        let earlier = &order[..at];
        let earlier = problem.is_beside(node, earlier).then_some(earlier);
        Self { problem, node, earlier, alone: problem.room_after(node, &[]) }
    }

    /// For a stage that begins at the last of `cuts`, given the earlier nodes' table.
    pub fn from(&self, cuts: &[usize], starts: &[Vec<usize>]) -> f64 {
        self.earlier.map_or(self.alone, |earlier| {
            self.problem.room_after(self.node, &trace_back(earlier, cuts, starts))
        })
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

/// Some plan that fits, whatever its speed. Up to 16 CPUs, one is found if they have any.
pub fn pack(problem: &Problem) -> Result<Vec<Stage>, Shortfall> {
    let mut nodes = ring::roomiest_first(problem);
    nodes.retain(|&node| !problem.is_shared(node));
    let cpus: Vec<_> = nodes.iter().copied().filter(|&node| !problem.is_gpu(node)).collect();
    match pack_on(problem, &nodes) {
        // A GPU's stage may have taken what its host needed.
        Err(shortfall) if cpus != nodes => pack_on(problem, &cpus).or(Err(shortfall)),
        outcome => outcome,
    }
}

fn pack_on(problem: &Problem, roomiest: &[usize]) -> Result<Vec<Stage>, Shortfall> {
    let mut least = match pack_along(problem, roomiest) {
        Ok(stages) => return Ok(stages),
        Err(shortfall) => shortfall,
    };
    for order in packing_orders(problem, roomiest) {
        match pack_along(problem, &order) {
            Ok(stages) => return Ok(stages),
            Err(shortfall) if shortfall.bytes < least.bytes => least = shortfall,
            Err(_) => {}
        }
    }
    Err(least)
}

/// Order matters, because blocks differ in size and the two ends hold more.
fn packing_orders(problem: &Problem, roomiest: &[usize]) -> Vec<Vec<usize>> {
    let count = roomiest.len();
    if count <= ALL_ORDERS_NODES {
        let mut nodes = roomiest.to_vec();
        nodes.sort_unstable();
        let orders = ring::shortest_first(count).filter(|ring| ring.len() == count);
        return orders.map(|order| order.iter().map(|&at| nodes[at]).collect()).collect();
    }
    let mut roomy_ends = roomiest.to_vec();
    roomy_ends[1..].rotate_left(1);
    let mut as_before = ring_of(&problem.previous);
    as_before.extend(ring::outside(&as_before, problem.nodes.len()));
    let furthest = furthest_reaching(problem, roomiest);
    vec![furthest, roomy_ends, roomiest.iter().copied().rev().collect(), as_before]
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
    let mut order = rest.to_vec();
    let mut subset = best.len() - 1;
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
    for (at, &node) in order.iter().enumerate() {
        let rooms = Rooms::new(problem, order, at);
        let reaches = problem.reaches(node, &cuts);
        let rooms: Vec<_> = (1..cuts.len()).map(|end| rooms.from(&cuts[..end], &starts)).collect();
        let mut start_of: Vec<_> = (0..cuts.len()).collect();
        // Downwards, so that `lacking[start]` does not count this node yet.
        for end in (1..cuts.len()).rev() {
            for start in 0..end {
                let own = (before[end] - before[start] - rooms[start]).max(0.0);
                let total =
                    lacking[start] + if end > reaches[start] { NO_KERNELS_BYTES } else { own };
                if total < lacking[end] {
                    lacking[end] = total;
                    start_of[end] = start;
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
