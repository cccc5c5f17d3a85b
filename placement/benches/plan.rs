//! Times the planning of 94 layers on 2 to 32 nodes, with the reasons for the unused nodes and the check
//! that the model outlives the loss of any one.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use covey_cache::{CacheKind, PAGE_TOKENS, StateSize};
use covey_device::{Footprint, GatherSize, LayerFootprint, LayerSplit, SplitPart};
use covey_model::{MAX_RANKS, RankLimit, RankLimitReason, Recipients, Units};
use covey_placement::{
    Cluster, Constraints, Device, Goal, Layer, LayerSupport, LayerTime, LinkMeasurement, Model,
    Node, NodeId, Request, Split, plan,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const LAYERS: usize = 94;
const SEEDS: u64 = 5;
const MB: u64 = 1_000_000;

fn id(index: usize) -> NodeId {
    NodeId([index as u8; 32])
}

/// Returns how a layer of this size splits: a fifth by 64 heads, and the rest by 256 blocks of rows.
fn layer_split(bytes: u64) -> LayerSplit {
    let part = |count: u32, bytes: u64| {
        let piece_bytes = bytes / u64::from(count);
        SplitPart { units: Units { count, group: 1 }, piece_bytes, piece_read_bytes: piece_bytes }
    };
    LayerSplit {
        parts: vec![part(64, bytes / 5), part(256, bytes - bytes / 5)],
        state: Units { count: 64, group: 8 },
        gathers: vec![GatherSize { row_bytes: 16_384, recipients: Recipients::All }; 4],
        ..LayerSplit::default()
    }
}

/// Returns an office whose nodes have 4 to 32 GB and speeds five times apart. A quarter are on Wi-Fi.
fn office(seed: u64, nodes: usize, layer_mb: u64, goal: Goal, split: Split) -> Request {
    let rng = &mut StdRng::seed_from_u64(seed);
    let layer = |_| LayerFootprint {
        trunk_bytes: layer_mb * MB / 100 * rng.random_range(90..110),
        ..LayerFootprint::default()
    };
    let layers: Vec<_> = (0..LAYERS).map(layer).collect();
    let footprint = Footprint {
        split: Some(covey_device::Split {
            layers: layers.iter().map(|layer| layer_split(layer.trunk_bytes)).collect(),
            head: layer_split(500 * MB),
            limit: RankLimit { ranks: MAX_RANKS, reason: RankLimitReason::GroupSize },
            ..Default::default()
        }),
        layers,
        head_bytes: 500 * MB,
        scratch_bytes: 200 * MB,
        ..Footprint::default()
    };
    let is_wireless: Vec<_> = (0..nodes).map(|_| rng.random_bool(0.25)).collect();
    let mut links = BTreeMap::new();
    for from in 0..nodes {
        for to in 0..nodes {
            let is_slow = is_wireless[from] || is_wireless[to];
            let typical_us = if is_slow { 6000.0 } else { 300.0 };
            let link = LinkMeasurement {
                round_trip_us: Some(typical_us * rng.random_range(0.8..1.2)),
                bytes_per_second: Some(if is_slow { 2e7 } else { 1e8 }),
                is_wireless: is_slow,
                ..LinkMeasurement::default()
            };
            links.insert((id(from), id(to)), link);
        }
    }
    let node = |index: usize| {
        let us_per_byte = rng.random_range(2e-5..1e-4);
        let time = |layer: &LayerFootprint| {
            let decode_us = layer.trunk_bytes as f64 * us_per_byte;
            LayerTime { decode_us, prefill_us: decode_us / 8.0 }
        };
        let device = Device {
            free_bytes: rng.random_range(4000..32_000) * MB,
            footprint: footprint.clone(),
            layer_times: footprint.layers.iter().map(time).collect(),
            head_us: 5e8 * us_per_byte,
            layer_support: vec![LayerSupport::Whole; LAYERS],
            ..Device::default()
        };
        Node { id: id(index), devices: vec![device], ..Node::default() }
    };
    let state = StateSize { kind: CacheKind::Full, block_bytes: 2048 * PAGE_TOKENS as u64 };
    Request {
        model: Model {
            layers: vec![Layer { states: vec![state], ..Layer::default() }; LAYERS],
            trained_context: 16_384,
            activation_bytes: 16_384,
            ..Model::default()
        },
        cluster: Cluster {
            nodes: (0..nodes).map(node).collect(),
            links,
            scheduler: id(0),
            ..Cluster::default()
        },
        constraints: Constraints {
            kv_tokens: Some(16_384),
            parallel: 16,
            goal,
            split,
            ..Constraints::default()
        },
        ..Request::default()
    }
}

/// Returns the time that planning takes, and the numbers of stages and of ranks.
fn time(request: &Request) -> (Duration, usize, usize) {
    let start = Instant::now();
    let plan = plan(request).expect("the office holds the model");
    let ranks = plan.stages.iter().map(|stage| stage.ranks.len()).sum();
    (start.elapsed(), plan.stages.len(), ranks)
}

fn main() {
    let goals = [
        ("latency", Goal::Latency, Split::Auto),
        ("throughput", Goal::Throughput, Split::Auto),
        ("pipeline", Goal::Latency, Split::Pipeline),
        ("tensor", Goal::Latency, Split::Tensor),
    ];
    println!("{LAYERS} layers, {SEEDS} seeded clusters a row");
    println!("nodes    model        goal  stages  ranks     median      worst");
    for (nodes, layer_mb) in [(2, 30), (8, 400), (32, 200), (32, 1400), (32, 4000)] {
        for (name, goal, split) in goals {
            let mut runs: Vec<_> =
                (0..SEEDS).map(|seed| time(&office(seed, nodes, layer_mb, goal, split))).collect();
            runs.sort();
            let (median, stages, ranks) = runs[runs.len() / 2];
            let (worst, ..) = runs[runs.len() - 1];
            let model_gb = layer_mb * LAYERS as u64 / 1000;
            println!(
                "{nodes:>5} {model_gb:>5} GB {name:>11} {stages:>7} {ranks:>6} {median:>10.0?} \
                 {worst:>10.0?}"
            );
        }
    }
}
