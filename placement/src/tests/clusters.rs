//! Seeded problems, and every pipeline of a small one.

use std::{cmp::Reverse, ops::RangeInclusive};

use covey_device::{Footprint, LayerFootprint};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    cluster::{LayerSupport, LayerTime},
    problem::{DeviceCosts, Link, Problem, Stage, Workload},
};

pub const MB: u64 = 1_000_000;
pub const CHAT: Workload =
    Workload { streams: 1, prompt_tokens: 256, chunk_tokens: 64, output_tokens: 512, drafts: None };
pub const ETHERNET: Link = Link { round_trip_us: 300.0, bytes_per_second: 1.1e8 };

const KV_TOKENS: u64 = 4096;

/// Returns the footprint of a layer of this size, nine tenths of which are 30 experts.
fn layer_of(bytes: u64) -> LayerFootprint {
    let expert_bytes = bytes * 3 / 100;
    LayerFootprint { trunk_bytes: bytes - 30 * expert_bytes, expert_bytes, experts: 30 }
}

/// Returns a problem with layers of 100 MB on Ethernet. Each node has one device, which is given as
/// (MB of memory, microseconds for a layer).
pub fn cluster(layers: usize, nodes: &[(u64, f64)]) -> Problem {
    let device = |(index, &(memory_mb, decode_us)): (usize, &(u64, f64))| DeviceCosts {
        host: index,
        pool: index,
        free_bytes: memory_mb * MB,
        reserved_bytes: 0,
        footprint: Footprint {
            layers: vec![layer_of(100 * MB); layers],
            expert_scratch_bytes: MB,
            ..Footprint::default()
        },
        expert_cache_bytes: None,
        layer_times: vec![LayerTime { decode_us, prefill_us: decode_us / 10.0 }; layers],
        layer_support: vec![LayerSupport::Whole; layers],
        head_us: 0.0,
        readback_us: 0.0,
        scheduler_round_trip_us: 0.0,
        missing_bytes: Vec::new(),
        disk_bytes_per_second: Some(1e9),
        is_forced: false,
        preallocates_pool: false,
        ranks: Default::default(),
    };
    Problem {
        devices: nodes.iter().enumerate().map(device).collect(),
        links: vec![vec![ETHERNET; nodes.len()]; nodes.len()],
        kv_bytes: vec![0; layers],
        kv_copy_bytes: 0,
        has_mtp_head: false,
        activation_bytes: 8192,
        workload: CHAT,
        must_spread: false,
        previous: Vec::new(),
    }
}

/// Returns a problem whose nodes have any speed and memory, but whose layers and links are alike.
pub fn even(seed: u64, nodes: RangeInclusive<usize>, layers: RangeInclusive<usize>) -> Problem {
    let rng = &mut StdRng::seed_from_u64(seed);
    let count = rng.random_range(nodes);
    let layers = rng.random_range(layers);
    let fair_mb = 110 * layers.div_ceil(count) as u64;
    let node = |_| (rng.random_range(50..4 * fair_mb), rng.random_range(1000.0..6000.0));
    let mut problem = cluster(layers, &(0..count).map(node).collect::<Vec<_>>());
    let head_bytes = rng.random_range(0..80 * MB);
    problem.kv_bytes.fill(2048 * KV_TOKENS);
    for device in &mut problem.devices {
        device.footprint.head_bytes = head_bytes;
        device.footprint.scratch_bytes = rng.random_range(0..30 * MB);
        device.head_us = device.layer_times[0].decode_us * rng.random_range(0.5..2.0);
        device.scheduler_round_trip_us = ETHERNET.round_trip_us;
    }
    problem.devices[0].scheduler_round_trip_us = 0.0;
    if rng.random_bool(0.5) {
        problem.workload = Workload { prompt_tokens: 8192, output_tokens: 64, ..CHAT };
    }
    problem
}

/// Returns a problem in which everything differs: the layers, each device's sizes for them, the
/// links, the goal, and what the devices already hold.
pub fn uneven(seed: u64, nodes: RangeInclusive<usize>, layers: RangeInclusive<usize>) -> Problem {
    let mut problem = even(seed, nodes, layers);
    let rng = &mut StdRng::seed_from_u64(!seed);
    for layer in problem.all_layers() {
        let bytes = rng.random_range(40 * MB..160 * MB);
        problem.kv_bytes[layer] = rng.random_range(0..4096) * KV_TOKENS;
        for device in &mut problem.devices {
            device.footprint.layers[layer] = layer_of(bytes / 100 * rng.random_range(90..=110));
            device.layer_times[layer].decode_us *= bytes as f64 / 1e8;
            device.layer_times[layer].prefill_us *= rng.random_range(0.5..1.5);
        }
    }
    for link in problem.links.iter_mut().flatten() {
        link.round_trip_us = rng.random_range(100.0..6000.0);
        link.bytes_per_second = rng.random_range(5e6..3e8);
    }
    if rng.random_bool(0.4) {
        problem.workload.streams = rng.random_range(1..=16);
    }
    problem.must_spread = rng.random_bool(0.2);
    if rng.random_bool(0.4) {
        let device = rng.random_range(problem.all_devices());
        let layers = 0..rng.random_range(1..=problem.layer_count());
        problem.previous = vec![Stage { device, layers }];
    }
    problem
}

pub fn divide_memory(problem: &mut Problem, divisor: u64) {
    for device in &mut problem.devices {
        device.free_bytes /= divisor;
    }
}

/// Calls `visit` with every order of every choice of devices, at every cut, whether it fits or not.
pub fn each_pipeline(problem: &Problem, visit: &mut impl FnMut(&[Stage])) {
    extend(problem, &mut Vec::new(), visit);
}

fn extend(problem: &Problem, stages: &mut Vec<Stage>, visit: &mut impl FnMut(&[Stage])) {
    let start = stages.last().map_or(0, |stage| stage.layers.end);
    if start == problem.layer_count() {
        return visit(stages);
    }
    for device in problem.all_devices() {
        if stages.iter().any(|stage| stage.device == device) {
            continue;
        }
        for end in start + 1..=problem.layer_count() {
            stages.push(Stage { device, layers: start..end });
            extend(problem, stages, visit);
            stages.pop();
        }
    }
}

/// Returns what a stage takes on its device, summed here without the planner's own arithmetic.
pub fn stage_bytes(problem: &Problem, stage: &Stage) -> u64 {
    let footprint = &problem.devices[stage.device].footprint;
    let mut bytes = footprint.scratch_bytes;
    for layer in stage.layers.clone() {
        let LayerFootprint { trunk_bytes, expert_bytes, experts } = footprint.layers[layer];
        bytes += trunk_bytes + expert_bytes * experts + problem.kv_bytes[layer];
    }
    bytes + if stage.layers.end == problem.layer_count() { footprint.head_bytes } else { 0 }
}

/// Returns the memory that a pipeline lacks on devices that share none.
pub fn lacking_bytes(problem: &Problem, stages: &[Stage]) -> u64 {
    let lacking = |stage: &Stage| {
        stage_bytes(problem, stage).saturating_sub(problem.devices[stage.device].free_bytes)
    };
    stages.iter().map(lacking).sum()
}

/// Returns the least cost of the pipelines that fit and have at least `min_stages`. If the problem
/// must spread, only the longest of them count.
pub fn brute_force_us(problem: &Problem, min_stages: usize) -> Option<f64> {
    let mut best = None;
    each_pipeline(problem, &mut |stages| {
        if stages.len() >= min_stages && lacking_bytes(problem, stages) == 0 {
            let spread = if problem.must_spread { stages.len() } else { 0 };
            let rank = (Reverse(spread), problem.cost(stages).time_us);
            if best.is_none_or(|best| rank < best) {
                best = Some(rank);
            }
        }
    });
    best.map(|(_, time_us)| time_us)
}
