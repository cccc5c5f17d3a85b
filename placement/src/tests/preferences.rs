//! Each term of the cost function, on both sides of its threshold, through whole requests.

use covey_cache::{CacheKind, StateSize};
use covey_device::{Footprint, LayerFootprint};

use super::clusters::MB;
use crate::*;

const LAYERS: usize = 8;

/// Each page of the KV pool takes this much in each layer, and so 1 MB in all.
const PAGE: StateSize = StateSize { kind: CacheKind::Full, block_bytes: MB / LAYERS as u64 };

fn id(index: usize) -> NodeId {
    NodeId([index as u8; 32])
}

fn on(index: usize, layers: std::ops::Range<usize>) -> HeldStage {
    HeldStage::on(DeviceId { node: id(index), number: 0 }, layers)
}

/// Returns a request for 8 layers of 100 MB. Each node is (MB of memory, microseconds for a layer).
fn request(nodes: &[(u64, f64)]) -> Request {
    let node = |(index, &(memory_mb, decode_us)): (usize, &(u64, f64))| Node {
        id: id(index),
        devices: vec![Device {
            free_bytes: memory_mb * MB,
            footprint: Footprint {
                layers: vec![
                    LayerFootprint { trunk_bytes: 100 * MB, ..Default::default() };
                    LAYERS
                ],
                ..Default::default()
            },
            layer_times: vec![LayerTime { decode_us, prefill_us: decode_us / 10.0 }; LAYERS],
            layer_support: vec![LayerSupport::Whole; LAYERS],
            supports_mtp: true,
            can_migrate_kv: true,
            ..Default::default()
        }],
        ..Default::default()
    };
    let mut request = Request {
        model: Model {
            layers: vec![Layer { states: vec![PAGE], ..Default::default() }; LAYERS],
            trained_context: 16_384,
            ..Default::default()
        },
        cluster: Cluster {
            nodes: nodes.iter().enumerate().map(node).collect(),
            ..Default::default()
        },
        ..Default::default()
    };
    set_bandwidth(&mut request, 1e8);
    request
}

/// Links every pair of nodes at this rate, with no delay.
fn set_bandwidth(request: &mut Request, bytes_per_second: f64) {
    let link = LinkMeasurement {
        round_trip_us: Some(0.0),
        bytes_per_second: Some(bytes_per_second),
        ..Default::default()
    };
    let nodes = 0..request.cluster.nodes.len();
    let pairs = nodes.clone().flat_map(|from| nodes.clone().map(move |to| (id(from), id(to))));
    request.cluster.links = pairs.map(|pair| (pair, link)).collect();
}

/// Makes a node one that has no weights, and fetches them from its peers.
fn empty_disk(request: &mut Request, node: usize, room_mb: u64) {
    request.cluster.nodes[node].disk = Disk {
        access: SourceAccess::Peers,
        room_bytes: room_mb * MB,
        layers: vec![Pieces { bytes: 100 * MB, missing_bytes: 100 * MB }; LAYERS],
        ..Default::default()
    };
}

/// Returns the nodes of a plan's stages, in ascending order.
fn nodes(plan: &Plan) -> Vec<u8> {
    let mut nodes: Vec<_> =
        plan.stages.iter().map(|stage| stage.first_device().node.0[0]).collect();
    nodes.sort_unstable();
    nodes
}

fn placed(request: &Request) -> Vec<u8> {
    nodes(&plan(request).unwrap())
}

#[test]
fn a_larger_pool_is_worth_three_percent_of_the_speed_and_the_needed_pool_any_speed() {
    let beside = |fast_mb, slow_us| plan(&request(&[(fast_mb, 1000.0), (2000, slow_us)])).unwrap();
    let roomy = beside(850, 1020.0);
    assert_eq!((nodes(&roomy), roomy.context), (vec![1], 16_384));
    let fast = beside(850, 1400.0);
    assert_eq!((nodes(&fast), fast.context), (vec![0], 50 * 128));
    assert_eq!(fast.kv_notes, [KvNote::ContextLowered { from: 16_384, limit: PoolLimit::Speed }]);
    let needed = beside(820, 3000.0);
    assert!(nodes(&needed) == [0, 1] && needed.context >= 4096, "{needed:?}");
}

#[test]
fn expert_workers_are_not_worth_a_smaller_pool_unless_a_device_preallocates_its_own() {
    // The two nodes hold all experts beside the needed pool, but not beside the largest.
    let mut request = request(&[(1057, 9000.0), (350, 9000.0)]);
    request.model.expert_row_bytes = 4096;
    for layer in &mut request.model.layers {
        layer.experts = Some(RoutedExperts { count: 30, top_k: 6, time_share: 0.9 });
    }
    for node in &mut request.cluster.nodes {
        node.disk.read_bytes_per_second = 1e8;
        node.devices[0].has_expert_store = true;
        let layer = LayerFootprint { trunk_bytes: 10 * MB, expert_bytes: 3 * MB, experts: 30 };
        node.devices[0].footprint.layers.fill(layer);
    }
    request.cluster.nodes[0].devices[0].footprint.expert_scratch_bytes = 500 * MB;

    let roomy = plan(&request).unwrap();
    assert_eq!((roomy.cache.kv_pages(), roomy.experts.is_some()), (256, false));
    request.cluster.nodes[0].devices[0].can_migrate_kv = false;
    let fast = plan(&request).unwrap();
    assert_eq!((fast.cache.kv_pages(), fast.experts.is_some()), (32, true));
    assert!(fast.forecast.token_us < 0.9 * roomy.forecast.token_us, "{fast:?}");
}

#[test]
fn the_mtp_head_is_held_while_the_plan_keeps_nine_tenths_of_its_pool_and_of_its_speed() {
    let has_head = |nodes: &[(u64, f64)], head_mb: u64, kv_tokens: Option<u32>| {
        let mut request = request(nodes);
        request.model.mtp_states = Some(Vec::new());
        request.constraints =
            Constraints { drafter: Drafter::MtpHead, kv_tokens, ..Default::default() };
        for node in &mut request.cluster.nodes {
            node.devices[0].footprint.mtp_bytes = head_mb * MB;
        }
        let plan = plan(&request).unwrap();
        let is_noted = plan.notes.iter().any(|note| matches!(note, Note::MtpHeadLeftOut));
        assert_eq!(is_noted, !plan.has_mtp_head);
        plan.has_mtp_head
    };
    assert!(has_head(&[(900, 1000.0)], 9, None));
    assert!(!has_head(&[(900, 1000.0)], 11, None));
    assert!(has_head(&[(850, 1000.0), (2000, 1080.0)], 100, Some(512)));
    assert!(!has_head(&[(850, 1000.0), (2000, 2000.0)], 100, Some(512)));
}

#[test]
fn a_stored_context_is_worth_any_speed_and_the_pool_shrinks_only_if_nothing_holds_it() {
    let stored = |nodes: &[(u64, f64)]| {
        let mut request = request(nodes);
        request.constraints.stored_context = Some(8192);
        plan(&request).unwrap()
    };
    let whole = stored(&[(820, 1000.0), (200, 9000.0)]);
    assert!(nodes(&whole) == [0, 1] && whole.cache.kv_pages() >= 64, "{whole:?}");
    let short = stored(&[(820, 1000.0)]);
    assert_eq!(short.context, 8192);
    assert_eq!(short.kv_notes, [KvNote::ShortOfContext { kv_tokens: 20 * 128 }]);
}

#[test]
fn a_flaky_node_gets_work_only_if_the_others_cannot_hold_the_model() {
    let mut request = request(&[(2000, 1000.0), (2000, 5000.0)]);
    request.cluster.nodes[0].is_flaky = true;
    let steady = plan(&request).unwrap();
    assert_eq!(nodes(&steady), [1]);
    assert!(matches!(steady.unused[0].reason, Unused::Excluded(Exclusion::Flaky)));
    request.cluster.nodes[1].devices[0].free_bytes = 500 * MB;
    assert_eq!(placed(&request), [0]);
}

#[test]
fn a_large_download_waits_for_awaited_nodes_unless_a_slower_plan_needs_none() {
    let mut request = request(&[(2000, 1000.0), (2000, 5000.0)]);
    empty_disk(&mut request, 0, 2000);
    assert_eq!(placed(&request), [0]);
    request.cluster.awaited = Awaited::Lost;
    assert_eq!(placed(&request), [1]);
    request.cluster.nodes[1].devices.clear();
    assert!(matches!(plan(&request), Err(Refusal::Premature { download_bytes: 800_000_000 })));

    request.cluster.nodes[0].disk.layers[1..].fill(Pieces { bytes: 100 * MB, missing_bytes: 0 });
    assert_eq!(placed(&request), [0]);
    request.cluster.awaited = Awaited::Starting;
    assert!(matches!(plan(&request), Err(Refusal::Premature { download_bytes: 100_000_000 })));
}

#[test]
fn a_node_whose_disk_cannot_take_its_part_is_left_out() {
    let mut request = request(&[(2000, 1000.0), (2000, 5000.0)]);
    empty_disk(&mut request, 0, 700);
    let plan = plan(&request).unwrap();
    assert_eq!(nodes(&plan), [1]);
    let reason = Exclusion::NoDiskRoom { needed_bytes: 800 * MB, room_bytes: 700 * MB };
    assert!(matches!(plan.unused[0].reason, Unused::Excluded(own) if own == reason));
}

#[test]
fn an_optional_cut_gives_way_and_a_required_one_is_refused() {
    let mut request = request(&[(2000, 1000.0), (100, 1000.0)]);
    let entries = [0, 1].map(|node| CutEntry { target: CutTarget::Node(id(node)), layers: 4 });
    request.constraints.cut = Some(Cut { entries: entries.to_vec(), is_optional: false });
    assert!(matches!(plan(&request), Err(Refusal::Memory(short)) if short.fits_without_cut));
    request.constraints.cut = Some(Cut { entries: entries.into(), is_optional: true });
    let free = plan(&request).unwrap();
    assert_eq!(nodes(&free), [0]);
    assert!(matches!(free.notes[..], [Note::CutIgnored(Refusal::Memory(_))]), "{:?}", free.notes);
}

#[test]
fn the_kv_is_kept_unless_that_plan_is_much_slower_or_the_copy_takes_too_long() {
    // Node 1 takes no more work, and node 2 could run the whole model alone.
    let keeps_kv = |idle_us: f64, bytes_per_second: f64| {
        let mut request = request(&[(2000, 1000.0), (2000, 1000.0), (2000, idle_us)]);
        request.cluster.nodes[1].devices.clear();
        set_bandwidth(&mut request, bytes_per_second);
        request.constraints.stored_context = Some(4096);
        request.previous = vec![on(0, 0..7), on(1, 7..8)];
        request.running = Some(RunningKv {
            kv_pages: 64,
            written_pages: 64,
            running_tokens: 100,
            has_mtp_head: false,
            has_expert_workers: false,
        });
        let plan = plan(&request).unwrap();
        assert_eq!(nodes(&plan), if plan.keeps_kv { [0] } else { [2] });
        plan.keeps_kv
    };
    assert!(keeps_kv(750.0, 1e8));
    assert!(!keeps_kv(550.0, 1e8));
    assert!(!keeps_kv(750.0, 1e7));
}

#[test]
fn a_draft_model_leaves_the_first_stages_node_for_one_that_is_nearly_as_fast() {
    let draft_node = |other_us: f64| {
        let mut model = request(&[(2000, 1000.0), (2000, other_us)]);
        model.constraints.kv_tokens = Some(512);
        let draft = model.clone();
        let entries = [0, 1].map(|node| CutEntry { target: CutTarget::Node(id(node)), layers: 4 });
        model.constraints.cut = Some(Cut { entries: entries.into(), is_optional: false });
        let plans = plan_with_draft(&model, &draft).unwrap();
        assert_eq!(plans.draft_token_us, 8000.0);
        nodes(&plans.draft)
    };
    assert_eq!(draft_node(1100.0), [1]);
    assert_eq!(draft_node(1300.0), [0]);
}
