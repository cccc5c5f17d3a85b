//! How long it takes to place 94 layers on 32 nodes, and to explain the unused ones.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use covey_placement::{
    Goal, Layer, LayerTime, Link, Model, Node, Problem, Workload, place, why_unused,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const NODES: usize = 32;
const LAYERS: usize = 94;
const SEEDS: u64 = 9;
const MB: u64 = 1_000_000;

/// An office: 4 to 32 GB a node, speeds five times apart, and a quarter of the nodes on Wi-Fi.
fn office(seed: u64, layer_mb: u64, goal: Goal, spread: bool) -> Problem {
    let rng = &mut StdRng::seed_from_u64(seed);
    let layer = |_| Layer {
        weight_bytes: layer_mb * MB / 100 * rng.random_range(90..110),
        kv_bytes_per_token: 2048,
        state_bytes: 0,
        may_cut_before: true,
    };
    let layers: Vec<_> = (0..LAYERS).map(layer).collect();
    let wireless: Vec<_> = (0..NODES).map(|_| rng.random_bool(0.25)).collect();
    let mut link = |from: usize, to: usize| {
        let (us, rate) = if wireless[from] || wireless[to] { (6000.0, 2e7) } else { (300.0, 1e8) };
        Link { round_trip_us: us * rng.random_range(0.8..1.2), bytes_per_second: rate }
    };
    let links: Vec<Vec<_>> =
        (0..NODES).map(|from| (0..NODES).map(|to| link(from, to)).collect()).collect();
    let node = |index: usize| {
        let us_per_byte = rng.random_range(2e-5..1e-4);
        let time = |layer: &Layer| {
            let decode_us = layer.weight_bytes as f64 * us_per_byte;
            LayerTime { decode_us, prefill_us: decode_us / 8.0 }
        };
        Node {
            free_bytes: rng.random_range(4000..32_000) * MB,
            overhead_bytes: 200 * MB,
            layers: layers.iter().map(time).collect(),
            head_us: 5e8 * us_per_byte,
            missing_bytes: Vec::new(),
            gpu: None,
            scheduler_round_trip_us: if index == 0 { 0.0 } else { links[0][index].round_trip_us },
        }
    };
    let nodes = (0..NODES).map(node).collect();
    let embedding_bytes = 350 * MB;
    let head_bytes = 500 * MB;
    Problem {
        model: Model { layers, embedding_bytes, head_bytes, cut_bytes_per_token: 16_384 },
        nodes,
        links,
        kv_tokens: 16_384,
        workload: Workload {
            goal,
            prompt_tokens: 256,
            chunk_tokens: 64,
            output_tokens: 512,
            drafts: None,
        },
        spread,
        previous: Vec::new(),
    }
}

fn time(problem: &Problem) -> (Duration, usize) {
    let start = Instant::now();
    let stages = place(problem).expect("the office holds the model").stages;
    black_box(why_unused(problem, &stages));
    (start.elapsed(), stages.len())
}

fn main() {
    let goals = [
        ("latency", Goal::Latency, false),
        ("throughput", Goal::Throughput { streams: 16 }, false),
        ("pipeline", Goal::Latency, true),
    ];
    println!("{NODES} nodes, {LAYERS} layers, {SEEDS} seeded clusters a row");
    println!("{:>8} {:>11} {:>7} {:>10} {:>10}", "model", "goal", "stages", "median", "worst");
    for layer_mb in [200, 1400, 4000] {
        for (name, goal, spread) in goals {
            let mut runs: Vec<_> =
                (0..SEEDS).map(|seed| time(&office(seed, layer_mb, goal, spread))).collect();
            runs.sort();
            let (median, stages) = runs[runs.len() / 2];
            let (worst, _) = runs[runs.len() - 1];
            let model_gb = layer_mb * LAYERS as u64 / 1000;
            println!("{model_gb:>5} GB {name:>11} {stages:>7} {median:>10.0?} {worst:>10.0?}");
        }
    }
}
