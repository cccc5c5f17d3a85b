//! Seeded problems, and every plan of a small one.

use std::ops::RangeInclusive;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{Goal, Layer, LayerTime, Link, Model, Node, Problem, Stage, Workload};

pub const MB: u64 = 1_000_000;
pub const CHAT: Workload = Workload {
    goal: Goal::Latency,
    prompt_tokens: 256,
    chunk_tokens: 64,
    output_tokens: 512,
    drafts: None,
};
pub const ETHERNET: Link = Link { round_trip_us: 300.0, bytes_per_second: 1.1e8 };

/// Layers of 100 MB on Ethernet. Each node is (MB of memory, microseconds a layer).
pub fn cluster(layers: usize, nodes: &[(u64, f64)]) -> Problem {
    let layer = Layer {
        weight_bytes: 100 * MB,
        kv_bytes_per_token: 0,
        state_bytes: 0,
        may_cut_before: true,
    };
    let node = |&(memory_mb, decode_us): &(u64, f64)| Node {
        free_bytes: memory_mb * MB,
        overhead_bytes: 0,
        layers: vec![LayerTime { decode_us, prefill_us: decode_us / 10.0 }; layers],
        head_us: 0.0,
        scheduler_round_trip_us: 0.0,
        missing_bytes: Vec::new(),
        gpu: None,
    };
    Problem {
        model: Model {
            layers: vec![layer; layers],
            embedding_bytes: 0,
            head_bytes: 0,
            cut_bytes_per_token: 8192,
        },
        nodes: nodes.iter().map(node).collect(),
        links: vec![vec![ETHERNET; nodes.len()]; nodes.len()],
        kv_tokens: 4096,
        workload: CHAT,
        spread: false,
        previous: Vec::new(),
    }
}

/// Nodes of any speed and memory, with like layers and like links.
pub fn even(seed: u64, nodes: RangeInclusive<usize>, layers: RangeInclusive<usize>) -> Problem {
    let rng = &mut StdRng::seed_from_u64(seed);
    let count = rng.random_range(nodes);
    let layers = rng.random_range(layers);
    let fair_mb = 110 * layers.div_ceil(count) as u64;
    let node = |_| (rng.random_range(50..4 * fair_mb), rng.random_range(1000.0..6000.0));
    let mut problem = cluster(layers, &(0..count).map(node).collect::<Vec<_>>());
    problem.model.embedding_bytes = rng.random_range(0..80 * MB);
    problem.model.head_bytes = rng.random_range(0..80 * MB);
    problem.model.layers.iter_mut().for_each(|layer| layer.kv_bytes_per_token = 2048);
    for node in &mut problem.nodes {
        node.overhead_bytes = rng.random_range(0..30 * MB);
        node.head_us = node.layers[0].decode_us * rng.random_range(0.5..2.0);
        node.scheduler_round_trip_us = ETHERNET.round_trip_us;
    }
    problem.nodes[0].scheduler_round_trip_us = 0.0;
    if rng.random_bool(0.5) {
        problem.workload = Workload { prompt_tokens: 8192, output_tokens: 64, ..CHAT };
    }
    problem
}

/// Everything differs: layers, legal cuts, links, the goal, and what the nodes already hold.
pub fn uneven(seed: u64, nodes: RangeInclusive<usize>, layers: RangeInclusive<usize>) -> Problem {
    let mut problem = even(seed, nodes, layers);
    let rng = &mut StdRng::seed_from_u64(!seed);
    for (index, layer) in problem.model.layers.iter_mut().enumerate() {
        layer.weight_bytes = rng.random_range(40 * MB..160 * MB);
        layer.kv_bytes_per_token = rng.random_range(0..4096);
        layer.may_cut_before = rng.random_bool(0.8);
        for node in &mut problem.nodes {
            node.layers[index].decode_us *= layer.weight_bytes as f64 / 1e8;
            node.layers[index].prefill_us *= rng.random_range(0.5..1.5);
        }
    }
    for link in problem.links.iter_mut().flatten() {
        link.round_trip_us = rng.random_range(100.0..6000.0);
        link.bytes_per_second = rng.random_range(5e6..3e8);
    }
    if rng.random_bool(0.4) {
        problem.workload.goal = Goal::Throughput { streams: rng.random_range(1..=16) };
    }
    problem.spread = rng.random_bool(0.2);
    if rng.random_bool(0.4) {
        let node = rng.random_range(0..problem.nodes.len());
        let layers = 0..rng.random_range(1..=problem.model.layers.len());
        problem.previous = vec![Stage { node, layers }];
    }
    problem
}

/// Calls `visit` with every order of every choice of nodes, at every legal cut, fitting or not.
pub fn each_plan(problem: &Problem, visit: &mut impl FnMut(&[Stage])) {
    extend(problem, &mut Vec::new(), visit);
}

fn extend(problem: &Problem, stages: &mut Vec<Stage>, visit: &mut impl FnMut(&[Stage])) {
    let layers = &problem.model.layers;
    let start = stages.last().map_or(0, |stage| stage.layers.end);
    if start == layers.len() {
        return visit(stages);
    }
    for node in 0..problem.nodes.len() {
        if stages.iter().any(|stage| stage.node == node) {
            continue;
        }
        for end in start + 1..=layers.len() {
            if layers.get(end).is_none_or(|next| next.may_cut_before) {
                stages.push(Stage { node, layers: start..end });
                extend(problem, stages, visit);
                stages.pop();
            }
        }
    }
}

/// The memory that a plan lacks, summed here without the planner's own statistics.
pub fn lacking_bytes(problem: &Problem, stages: &[Stage]) -> u64 {
    let model = &problem.model;
    let mut lacking = 0;
    for (index, stage) in stages.iter().enumerate() {
        let node = &problem.nodes[stage.node];
        let mut bytes = node.overhead_bytes;
        for layer in &model.layers[stage.layers.clone()] {
            bytes += layer.weight_bytes + layer.kv_bytes_per_token * problem.kv_tokens;
        }
        bytes += if index == 0 { model.embedding_bytes } else { 0 };
        bytes += if index + 1 == stages.len() { model.head_bytes } else { 0 };
        lacking += bytes.saturating_sub(node.free_bytes);
    }
    lacking
}

/// The least cost of the plans that fit and have at least `least_stages`; when spreading, of the
/// longest of them.
pub fn brute_force_us(problem: &Problem, least_stages: usize) -> Option<f64> {
    let mut best: Option<(isize, f64)> = None;
    each_plan(problem, &mut |stages| {
        if stages.len() >= least_stages && lacking_bytes(problem, stages) == 0 {
            let shortness = if problem.spread { -(stages.len() as isize) } else { 0 };
            let rank = (shortness, problem.cost_us(stages));
            best = Some(best.filter(|&best| best <= rank).unwrap_or(rank));
        }
    });
    best.map(|(_, cost_us)| cost_us)
}
