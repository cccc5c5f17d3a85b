//! Whole requests for a model that can be split between ranks, and what holds of every plan for one.

use std::collections::BTreeSet;

use covey_cache::{CacheKind, StateSize};
use covey_device::{Footprint, GatherSize, LayerFootprint, LayerSplit, SplitPart};
use covey_model::{Recipients, Shares, Units};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::clusters::MB;
use crate::*;

pub const LAYERS: usize = 24;

/// Each layer has 32 query heads on 8 KV heads, and 256 blocks of feed-forward rows: 40 MB in all.
const HEADS: Units = Units { count: 32, group: 1 };
const KV_HEADS: Units = Units { count: 32, group: 4 };
const BLOCKS: Units = Units { count: 256, group: 1 };

/// The weights of the layers and of the head.
pub const MODEL_MB: u64 = 40 * LAYERS as u64 + 64;

pub const LOOPBACK: LinkMeasurement = wired(40.0, 1e9);
pub const GIGABIT: LinkMeasurement = wired(200.0, 1.2e8);
pub const TEN_GIGABIT: LinkMeasurement = wired(60.0, 1.2e9);

pub const fn wired(round_trip_us: f64, bytes_per_second: f64) -> LinkMeasurement {
    LinkMeasurement {
        round_trip_us: Some(round_trip_us),
        bytes_per_second: Some(bytes_per_second),
        polled_round_trip_us: Some(round_trip_us),
        jitter_us: 0.0,
        is_wireless: false,
    }
}

pub fn id(index: usize) -> NodeId {
    NodeId([index as u8; 32])
}

pub fn cpu(index: usize) -> DeviceId {
    DeviceId { node: id(index), number: 0 }
}

fn footprint() -> Footprint {
    let part = |units, piece_bytes| SplitPart { units, piece_bytes, piece_read_bytes: piece_bytes };
    let gather = |row_bytes, recipients| GatherSize { row_bytes, recipients };
    let layer = LayerSplit {
        parts: vec![part(HEADS, 200_000), part(KV_HEADS, 200_000), part(BLOCKS, 125_000)],
        state: KV_HEADS,
        gathers: [2304, 8192, 9216, 8192].map(|bytes| gather(bytes, Recipients::All)).into(),
        ..LayerSplit::default()
    };
    let head = LayerSplit {
        parts: vec![part(BLOCKS, 250_000)],
        gathers: vec![gather(200_000, Recipients::First)],
        ..LayerSplit::default()
    };
    let split = covey_device::Split {
        layers: vec![layer.clone(); LAYERS],
        head,
        mtp: layer,
        limit: RankLimit { ranks: 64, reason: RankLimitReason::GroupSize },
        scratch_bytes: MB,
        largest_part_bytes: MB,
    };
    Footprint {
        layers: vec![LayerFootprint { trunk_bytes: 40 * MB, ..Default::default() }; LAYERS],
        head_bytes: 64 * MB,
        mtp_bytes: 40 * MB,
        scratch_bytes: 10 * MB,
        split: Some(split),
        ..Default::default()
    }
}

/// Returns a request for a context of 4,096 tokens, whose KV takes 2 MB a layer. Each node is (MB of
/// memory, microseconds for a layer), and every pair of nodes has the same link.
pub fn office(nodes: &[(u64, f64)], link: LinkMeasurement) -> Request {
    let node = |(index, &(memory_mb, decode_us)): (usize, &(u64, f64))| Node {
        id: id(index),
        devices: vec![Device {
            free_bytes: memory_mb * MB,
            footprint: footprint(),
            layer_times: vec![LayerTime { decode_us, prefill_us: decode_us / 5.0 }; LAYERS],
            head_us: 1.6 * decode_us,
            layer_support: vec![LayerSupport::Whole; LAYERS],
            supports_mtp: true,
            can_migrate_kv: true,
            ..Default::default()
        }],
        reserved_bytes: 5 * MB,
        ..Default::default()
    };
    let pairs =
        (0..nodes.len()).flat_map(|from| (0..nodes.len()).map(move |to| (id(from), id(to))));
    let state = StateSize { kind: CacheKind::Full, block_bytes: 62_500 };
    Request {
        model: Model {
            layers: vec![Layer { states: vec![state], ..Default::default() }; LAYERS],
            trained_context: 4096,
            activation_bytes: 8192,
            ..Default::default()
        },
        cluster: Cluster {
            nodes: nodes.iter().enumerate().map(node).collect(),
            links: pairs.map(|pair| (pair, link)).collect(),
            scheduler: id(0),
            ..Default::default()
        },
        constraints: Constraints { kv_tokens: Some(4096), ..Default::default() },
        ..Default::default()
    }
}

/// Gives a node another link to every other.
pub fn set_links(request: &mut Request, node: usize, link: LinkMeasurement) {
    for (&(from, to), own) in &mut request.cluster.links {
        if from == id(node) || to == id(node) {
            *own = link;
        }
    }
}

/// Returns an office of up to seven nodes, which differ in memory, speed and links.
pub fn seeded(seed: u64) -> Request {
    println!("seed {seed}");
    let rng = &mut StdRng::seed_from_u64(seed);
    let most_mb = [500, 1200, 4000][rng.random_range(0..3)];
    let count = rng.random_range(2..=7);
    let node = |_| (rng.random_range(20..most_mb), rng.random_range(1000.0..5000.0));
    let mut request = office(&(0..count).map(node).collect::<Vec<_>>(), TEN_GIGABIT);
    let wireless = LinkMeasurement { is_wireless: true, ..GIGABIT };
    for link in [GIGABIT, wired(5000.0, 1e8), wireless] {
        for node in (0..count).filter(|_| rng.random_bool(0.12)).collect::<Vec<_>>() {
            set_links(&mut request, node, link);
        }
    }
    request
}

/// Returns each stage's ranks as (node, share).
pub fn ranks(plan: &Plan) -> Vec<Vec<(u8, u32)>> {
    let rank = |rank: &PlannedRank| (rank.device.node.0[0], rank.share);
    plan.stages.iter().map(|stage| stage.ranks.iter().map(rank).collect()).collect()
}

pub fn held(plan: &Plan) -> Vec<HeldStage> {
    let stage = |stage: &PlannedStage| HeldStage {
        ranks: stage
            .ranks
            .iter()
            .map(|own| StageRank { device: own.device, share: own.share })
            .collect(),
        layers: stage.layers.clone(),
    };
    plan.stages.iter().map(stage).collect()
}

/// Plans a request, and checks the plan.
pub fn checked(request: &Request) -> Plan {
    let plan = plan(request).unwrap();
    assert_is_sound(request, &plan);
    plan
}

/// Checks that a plan covers the model, that it counts for each rank what the rank's loader will take,
/// that this fits, and that it explains every other node.
pub fn assert_is_sound(request: &Request, plan: &Plan) {
    let mut next_layer = 0;
    let mut nodes = BTreeSet::new();
    for stage in &plan.stages {
        assert!(stage.layers.start == next_layer && !stage.layers.is_empty());
        next_layer = stage.layers.end;
        assert_eq!(stage.gather_us > 0.0, stage.ranks.len() > 1);
        let shares = Shares::new(stage.ranks.iter().map(|rank| rank.share).collect()).unwrap();
        for (planned, rank) in stage.ranks.iter().zip(shares.ranks()) {
            assert!(nodes.insert(planned.device.node), "a node has two ranks");
            let mut all = request.cluster.nodes.iter();
            let node = all.find(|node| node.id == planned.device.node).unwrap();
            let whole = &node.devices[0].footprint;
            let footprint = whole.of_rank(&rank).unwrap();
            let mut bytes = node.reserved_bytes
                + footprint.stage_bytes(stage.layers.clone(), plan.has_mtp_head, None);
            let has_head = plan.has_mtp_head && next_layer == LAYERS;
            let state_bytes = plan.cache.bytes(request.model.layers[0].states[0]);
            let layer = &whole.split.as_ref().unwrap().layers[0];
            let states = stage.layers.len() as u64 + u64::from(has_head);
            bytes += states * layer.state_bytes(&rank, state_bytes);
            let counted_bytes = plan.memory[&planned.device].bytes;
            assert!((bytes..bytes + 100).contains(&counted_bytes), "{bytes} {counted_bytes}");
            assert!(counted_bytes <= node.devices[0].free_bytes);
        }
    }
    assert_eq!(next_layer, LAYERS);
    for unused in &plan.unused {
        assert!(nodes.insert(unused.device.node), "a node that has work is called unused");
    }
    let offered = request.cluster.nodes.iter().filter(|node| !node.devices.is_empty()).count();
    assert!(plan.keeps_kv || nodes.len() == offered);
}
