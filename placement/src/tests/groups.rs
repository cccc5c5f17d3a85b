//! Plans with tensor groups: clusters whose best plan is known, and what holds of seeded ones.

use super::{clusters::MB, offices::*};
use crate::*;

const ROOMY: (u64, f64) = (4000, 1500.0);

fn tensor(mut request: Request) -> Request {
    request.constraints.split = Split::Tensor;
    request
}

fn sizes(plan: &Plan) -> Vec<usize> {
    plan.stages.iter().map(|stage| stage.ranks.len()).collect()
}

/// Puts all nodes on one computer of two cores.
fn on_one_computer(request: &mut Request, threads: u32) {
    for node in &mut request.cluster.nodes {
        node.machine = Some(Machine { id: 7, threads, cores: [0, 1].into() });
    }
}

/// Returns what kept the only unused node from being a rank.
fn obstacle(plan: &Plan) -> Option<NoRank> {
    match plan.unused[..] {
        [UnusedDevice { reason: Unused::NoRank(reason), .. }] => Some(reason),
        [UnusedDevice { reason: Unused::NoHelp { as_rank, .. }, .. }] => as_rank,
        _ => panic!("{:?}", plan.unused),
    }
}

/// One part of a user's cut: its nodes, their shares if those are given, and its number of layers.
type Part<'a> = (&'a [usize], Option<&'a [u32]>, u32);

fn cut(request: &mut Request, parts: &[Part]) {
    let entry = |&(nodes, shares, layers): &Part| {
        let devices = nodes.iter().copied().map(cpu).collect();
        let target = match nodes {
            [node] => CutTarget::Node(id(*node)),
            _ => CutTarget::Group { devices, shares: shares.map(Vec::from) },
        };
        CutEntry { target, layers }
    };
    let entries = parts.iter().map(entry).collect();
    request.constraints.cut = Some(Cut { entries, is_optional: false });
}

fn limit_ranks(request: &mut Request, ranks: usize) -> RankLimit {
    let limit = RankLimit { ranks, reason: RankLimitReason::Rows };
    for node in &mut request.cluster.nodes {
        node.devices[0].footprint.split.as_mut().unwrap().limit = limit;
    }
    limit
}

#[test]
fn the_forecast_adds_the_slowest_rank_and_the_gathers() {
    let plan = checked(&office(&[ROOMY; 2], wired(100.0, 1e9)));
    assert_eq!(ranks(&plan), [[(0, 1), (1, 1)]]);
    // Each gather takes half a round trip and one exchange, and each rank sends half of its bytes.
    let gather_us = 24.0 * (4.0 * 60.0 + 13.952) + 60.0 + 100.0;
    assert!((plan.stages[0].gather_us - gather_us).abs() < 1.0, "{:?}", plan.stages);
    let compute_share = (plan.forecast.token_us - gather_us) / (25.6 * 1500.0);
    assert!((0.51..0.56).contains(&compute_share), "{compute_share}");
}

#[test]
fn a_tensor_split_of_one_node_says_that_it_is_no_group() {
    assert!(matches!(checked(&tensor(office(&[ROOMY], LOOPBACK))).notes[..], [Note::NoSecondRank]));
}

#[test]
fn nodes_of_one_computer_share_its_bus_and_need_a_core_each() {
    let mut request = office(&[ROOMY; 2], LOOPBACK);
    let apart_us = checked(&request).forecast.token_us;
    on_one_computer(&mut request, 1);
    let together = checked(&request);
    assert_eq!(sizes(&together), [2]);
    assert!((1.1..1.2).contains(&(together.forecast.token_us / apart_us)));
    on_one_computer(&mut request, 2);
    assert_eq!(obstacle(&checked(&request)), Some(NoRank::SharedCores(id(0))));
}

#[test]
fn a_far_wireless_unmeasured_or_interrupted_node_is_a_rank_only_on_request() {
    let mut interrupted = office(&[ROOMY; 2], LOOPBACK);
    interrupted.cluster.nodes[1].devices[0].interrupted_share = 0.5;
    let on = |link| office(&[ROOMY; 2], link);
    for (request, expected) in [
        (on(wired(5000.0, 1e9)), None),
        (on(LinkMeasurement { is_wireless: true, ..LOOPBACK }), Some(NoRank::Wireless(id(0)))),
        (on(LinkMeasurement::default()), Some(NoRank::Unmeasured(id(0)))),
        (interrupted, Some(NoRank::Interrupted { share: 0.5 })),
    ] {
        let plan = checked(&request);
        assert_eq!((ranks(&plan), obstacle(&plan)), (vec![vec![(0, 1)]], expected));
        let asked_for = checked(&tensor(request));
        assert_eq!(sizes(&asked_for), [2]);
        let is_warned = matches!(asked_for.notes[..], [Note::SlowRank { .. }]);
        assert_eq!(is_warned, expected.is_some());
    }
}

#[test]
fn a_prompt_s_traffic_can_rule_out_a_group_that_would_decode_faster() {
    let mut request = office(&[ROOMY; 2], wired(20.0, 3.2e7));
    let alone_us = 25.6 * 1500.0;
    assert_eq!(sizes(&checked(&request)), [1]);
    request.constraints.split = Split::Tensor;
    assert!(checked(&request).forecast.token_us < alone_us);
}

#[test]
fn shares_follow_speed_but_not_its_noise() {
    let beside = |decode_us| ranks(&checked(&office(&[ROOMY, (4000, decode_us)], LOOPBACK)));
    assert_eq!(beside(1750.0), [[(0, 1), (1, 1)]]);
    let [(0, fast), (1, slow)] = beside(3000.0)[0][..] else { panic!() };
    assert!((f64::from(fast) / f64::from(slow) - 2.0).abs() < 0.05);
    assert_eq!(beside(30_000.0), [[(0, 1)]]);
}

#[test]
fn a_small_node_takes_the_share_that_it_can_hold() {
    let plan = checked(&office(&[ROOMY, (350, 1500.0), ROOMY], LOOPBACK));
    let small = plan.memory[&cpu(1)].bytes;
    assert_eq!(sizes(&plan), [3]);
    assert!((300 * MB..=350 * MB).contains(&small), "{small}");
}

#[test]
fn a_tensor_split_leaves_out_only_what_shapes_or_memory_rule_out() {
    let mut request = tensor(office(&[ROOMY, ROOMY, (4000, 9000.0), ROOMY, ROOMY], GIGABIT));
    assert_eq!(sizes(&checked(&request)), [5]);
    let limit = limit_ranks(&mut request, 4);
    let plan = checked(&request);
    assert_eq!((plan.unused[0].device, obstacle(&plan)), (cpu(2), Some(NoRank::Shapes(limit))));
    limit_ranks(&mut request, 1);
    let plan = checked(&request);
    assert!(sizes(&plan) == [1] && matches!(plan.notes[..], [Note::FewerRanks(_)]));

    let plan = checked(&tensor(office(&[ROOMY, (18, 1500.0), ROOMY], GIGABIT)));
    assert_eq!(obstacle(&plan), Some(NoRank::NoFit { free_bytes: 18 * MB }));
}

#[test]
fn a_group_that_does_not_fit_is_refused_unless_no_user_asked() {
    let mut request = tensor(office(&[(450, 1500.0); 3], GIGABIT));
    limit_ranks(&mut request, 2);
    let Err(Refusal::Memory(shortfall)) = plan(&request) else { panic!() };
    assert!(shortfall.fits_without_split && shortfall.overfilled.len() == 2);
    assert!(shortfall.bytes.abs_diff((MODEL_MB + 48 + 2 * 16 - 900) * MB) < 30 * MB);
    request.constraints.is_split_optional = true;
    let plan = checked(&request);
    assert!(plan.stages.len() > 1 && matches!(plan.notes[0], Note::SplitIgnored(_)));
}

#[test]
fn two_islands_are_two_stages_of_a_model_that_needs_both() {
    let mut request = office(&[(320, 1500.0); 4], TEN_GIGABIT);
    for (&(from, to), link) in &mut request.cluster.links {
        if from.0[0] % 2 != to.0[0] % 2 {
            *link = wired(3000.0, 1e8);
        }
    }
    let mut stages = ranks(&checked(&request));
    stages.sort();
    assert_eq!(stages, [[(0, 1), (2, 1)], [(1, 1), (3, 1)]]);
}

#[test]
fn many_streams_get_a_pipeline_where_one_gets_a_group() {
    let mut request = office(&[ROOMY; 2], wired(100.0, 1.2e8));
    assert_eq!(sizes(&checked(&request)), [2]);
    request.constraints.goal = Goal::Throughput;
    request.constraints.parallel = 64;
    assert_eq!(sizes(&checked(&request)), [1, 1]);
}

#[test]
fn a_user_s_groups_keep_their_order_and_their_shares() {
    let mut request = office(&[ROOMY; 6], GIGABIT);
    cut(&mut request, &[(&[2, 0], Some(&[3, 2]), 10), (&[4], None, 4), (&[1, 3], None, 10)]);
    let plan = checked(&request);
    assert_eq!(ranks(&plan), [vec![(2, 3), (0, 2)], vec![(4, 1)], vec![(1, 1), (3, 1)]]);
    assert!(matches!(plan.unused[..], [UnusedDevice { reason: Unused::NotInCut, .. }]));

    let error = |request: &Request| match crate::plan(request) {
        Err(Refusal::Cut(error)) => error,
        other => panic!("{other:?}"),
    };
    cut(&mut request, &[(&[0, 1], None, 12), (&[1], None, 12)]);
    assert_eq!(error(&request), CutError::Repeated { entry: 0 });
    let limit = limit_ranks(&mut request, 2);
    cut(&mut request, &[(&[0, 1, 2], None, 24)]);
    assert_eq!(error(&request), CutError::TooManyRanks { entry: 0, limit });
    request.cluster.nodes[1].devices[0].footprint.split = None;
    assert_eq!(error(&request), CutError::NoRank { device: cpu(1) });
}

#[test]
fn the_survivors_of_a_pause_go_on_as_a_group_and_keep_the_kv() {
    let mut request = tensor(office(&[ROOMY; 3], TEN_GIGABIT));
    request.previous = held(&checked(&request));
    request.cluster.nodes[1].devices.clear();
    request.running = Some(RunningKv {
        kv_pages: 32,
        written_pages: 32,
        running_tokens: 100,
        has_mtp_head: false,
        has_expert_workers: false,
    });
    let plan = checked(&request);
    assert_eq!((ranks(&plan), plan.keeps_kv), (vec![vec![(0, 1), (2, 1)]], true));
    set_links(&mut request, 1, wired(60.0, 1e6));
    assert!(!checked(&request).keeps_kv, "the copy takes longer than computing the KV again");
}

#[test]
fn a_rank_downloads_its_share_and_spare_copies_outlive_the_reader() {
    let mut request = office(&[ROOMY; 2], LOOPBACK);
    let pieces = |mb: u64| Pieces { bytes: mb * MB, missing_bytes: mb * MB };
    request.cluster.nodes[1].disk = Disk {
        access: SourceAccess::Peers,
        room_bytes: 700 * MB,
        layers: vec![pieces(40); LAYERS],
        embedding: pieces(64),
        head: pieces(64),
        both_ends: Some(pieces(128)),
        ..Default::default()
    };
    let weights = checked(&request).weights;
    assert!(weights.download_bytes().abs_diff((MODEL_MB / 2 + 64) * MB) < 10 * MB);
    assert!(!weights.is_protected);
    request.cluster.nodes[1].disk.room_bytes = 2000 * MB;
    let weights = checked(&request).weights;
    assert!(weights.is_protected && weights.spare_copies.contains_key(&id(1)));
    request.cluster.nodes[1].disk.room_bytes = 100 * MB;
    assert_eq!(sizes(&checked(&request)), [1]);
}

#[test]
fn a_group_holds_the_mtp_head_and_leaves_out_a_flaky_node() {
    let mut request = office(&[ROOMY; 3], LOOPBACK);
    request.model.mtp_states = Some(request.model.layers[0].states.clone());
    request.constraints.drafter = Drafter::MtpHead;
    request.cluster.nodes[1].is_flaky = true;
    let plan = checked(&request);
    assert_eq!((ranks(&plan), plan.has_mtp_head), (vec![vec![(0, 1), (2, 1)]], true));
}

#[test]
fn a_draft_model_is_a_group_only_if_its_own_layers_pay_for_the_gathers() {
    let model = office(&[ROOMY; 2], LOOPBACK);
    for (draft_us, draft_ranks) in [(100.0, 1), (700.0, 2)] {
        let plans = plan_with_draft(&model, &office(&[(4000, draft_us); 2], LOOPBACK)).unwrap();
        assert_eq!((sizes(&plans.model), sizes(&plans.draft)), (vec![2], vec![draft_ranks]));
    }
}

#[test]
fn a_faster_link_is_named_with_the_speed_that_it_would_give() {
    let wireless = office(&[ROOMY; 4], LinkMeasurement { is_wireless: true, ..wired(4000.0, 3e7) });
    let links = faster_links(&wireless, &checked(&wireless));
    let best = links.last().unwrap();
    assert_eq!((links[0].link, best.link), (ETHERNETS[0], ETHERNETS[2]));
    let rewired = office(&[ROOMY; 4], wired(best.link.round_trip_us, best.link.bytes_per_second()));
    let plan = checked(&rewired);
    assert_eq!((plan.forecast, sizes(&plan)), (best.forecast, vec![best.nodes]));
    assert!(faster_links(&rewired, &plan).is_empty());
}

/// Returns the time of a turn of a chat.
fn chat_us(Plan { forecast, .. }: &Plan) -> f64 {
    512.0 * forecast.token_us + 256e6 / forecast.prefill_tokens_per_second
}

#[test]
fn every_plan_is_sound_and_no_chosen_group_crosses_wi_fi() {
    let mut grouped = 0;
    for request in (0..60).map(seeded) {
        if let Ok(plan) = plan(&tensor(request.clone())) {
            assert_is_sound(&request, &plan);
            assert_eq!(plan.stages.len(), 1);
        }
        let Ok(plan) = plan(&request) else { continue };
        assert_is_sound(&request, &plan);
        for stage in plan.stages.iter().filter(|stage| stage.ranks.len() > 1) {
            let nodes = || stage.ranks.iter().map(|rank| rank.device.node);
            let mut pairs = nodes().flat_map(|from| nodes().map(move |to| (from, to)));
            assert!(pairs.all(|pair| !request.cluster.links[&pair].is_wireless));
            grouped += 1;
        }
    }
    assert!(grouped > 20, "only {grouped} stages are groups");
}

#[test]
fn another_node_never_makes_it_slower() {
    for mut request in (0..60).map(seeded) {
        let more = plan(&request);
        request.cluster.nodes.pop();
        let Ok(fewer) = plan(&request) else { continue };
        let more = more.unwrap();
        // A plan on fewer machines may be slower by their margins.
        let of_stage = |ranks| if ranks > 1 { ranks + crate::cost::GROUP_MARGINS } else { 1 };
        let margins = |plan: &Plan| sizes(plan).into_iter().map(of_stage).sum::<usize>();
        let spared = margins(&fewer).saturating_sub(margins(&more));
        let allowed = 1.03 + 0.05 * spared as f64;
        assert!(
            chat_us(&more) <= chat_us(&fewer) * allowed,
            "{:?} {:?}",
            ranks(&more),
            ranks(&fewer)
        );
    }
}

#[test]
fn noise_in_the_measurements_moves_no_group() {
    let mut kept = 0;
    for mut request in (0..60).map(seeded) {
        let Ok(first) = plan(&request) else { continue };
        if !matches!(sizes(&first)[..], [count] if count > 1) {
            continue;
        }
        request.previous = held(&first);
        for (index, node) in request.cluster.nodes.iter_mut().enumerate() {
            for time in &mut node.devices[0].layer_times {
                time.decode_us *= if index % 2 == 0 { 1.04 } else { 0.96 };
            }
        }
        assert_eq!(ranks(&checked(&request)), ranks(&first));
        kept += 1;
    }
    assert!(kept > 15, "only {kept} plans are lone groups");
}
