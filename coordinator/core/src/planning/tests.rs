//! Tests that give load flags and profiles, and check the plans and their words.

mod depth;
mod gpus;
mod groups;
mod wide;

use covey_proto::{
    DeviceId, FailureKind, NodeId,
    peer::{
        DeviceProfile, ExpertCosts, ExpertUsage, Goal, HeadCost, LayerCost, LayerCount,
        LayerProfile, LinkReport, LoadOptions, ModelProfile, Split,
    },
};

use super::{PlanInput, Planned, ProfiledNode, plan};

const MIB: u64 = 1 << 20;

/// Returns nodes "a", "b" and so on, on Ethernet, with this much memory. The model has 8 layers of
/// 100 MiB, and a page of KV takes 1 MiB. A node needs 10 MiB for a stage and 10 MiB for the tokenizer.
fn input(memory_mib: &[u64], options: LoadOptions) -> PlanInput {
    let states =
        vec![covey_proto::peer::StateSize { block_bytes: 1024 * 128, ..Default::default() }];
    let layer = LayerProfile { states, ..Default::default() };
    let cost = LayerCost {
        trunk_bytes: 100 * MIB,
        decode_us: 1000.0,
        prefill_us: 100.0,
        ..Default::default()
    };
    let cpu = DeviceProfile {
        kind: "cpu".into(),
        label: "cpu".into(),
        name: "cpu".into(),
        limit_flag: "--memory".into(),
        has_expert_store: true,
        can_migrate_kv: true,
        layers: vec![cost; 8],
        head: Some(HeadCost { us: 2000.0, ..Default::default() }),
        scratch_bytes: 10 * MIB,
        ..Default::default()
    };
    let profile = ModelProfile {
        trained_context: 131_072,
        vocabulary_size: 100,
        layers: vec![layer; 8],
        devices: vec![cpu],
        tokenizer_bytes: 10 * MIB,
        cut_bytes_per_token: 4096,
        ..Default::default()
    };
    let candidate = |(letter, mib): (u8, &u64)| ProfiledNode {
        id: NodeId::from_key([letter; 32]),
        name: char::from(letter).into(),
        free_bytes: mib * MIB,
        profile: profile.clone(),
    };
    let candidates: Vec<_> = (b'a'..).zip(memory_mib).map(candidate).collect();
    let link = LinkReport { round_trip_us: 1000.0, bytes_per_second: 1e8, ..Default::default() };
    let pairs = candidates.iter().flat_map(|a| candidates.iter().map(|b| (a.id, b.id)));
    PlanInput {
        name: "m".into(),
        options,
        left_out: Vec::new(),
        links: pairs.map(|pair| (pair, link.clone())).collect(),
        coordinator: candidates[0].id,
        candidates,
        previous: None,
        stored_context: None,
        others_wide_bytes: Default::default(),
        bystanders: Vec::new(),
        model_revision: Default::default(),
    }
}

fn auto() -> LoadOptions {
    LoadOptions::default()
}

fn context(tokens: u32) -> LoadOptions {
    LoadOptions { context: Some(tokens), ..auto() }
}

fn by_hand(counts: &[(&str, u32)]) -> LoadOptions {
    let count = |&(node, count): &(&str, u32)| LayerCount { node: node.into(), count };
    LoadOptions { layers: counts.iter().map(count).collect(), ..auto() }
}

fn planned(memory_mib: &[u64], options: LoadOptions) -> Planned {
    let input = input(memory_mib, options);
    let planned = plan(&input).unwrap();
    assert!(
        input
            .candidates
            .iter()
            .all(|node| planned.bytes[&DeviceId::cpu(node.id)] <= node.free_bytes)
    );
    planned
}

fn stages(planned: &Planned) -> Vec<(&str, u32)> {
    let stages = planned.summary.stages.iter();
    stages.map(|stage| (stage.node.as_str(), stage.end_layer - stage.first_layer)).collect()
}

#[test]
fn a_model_that_fits_one_node_stays_there_and_the_other_is_told_why() {
    let planned = planned(&[2000, 2000, 50], auto());
    let summary = &planned.summary;
    assert_eq!(stages(&planned), [("a", 8)]);
    assert_eq!((summary.context, summary.kv_tokens, summary.parallel), (65_536, 131_072, 8));
    assert!((summary.predicted_tokens_per_second - 100.0).abs() < 1e-6);
    assert!(summary.protected && summary.notes.is_empty());
    assert!(summary.unused[0].reason.contains("slower; its links add"), "{:?}", summary.unused);
    assert!(summary.unused[1].reason.contains("the smallest stage needs"));
}

#[test]
fn a_default_context_is_lowered_to_what_fits_and_reported() {
    let summary = planned(&[840], auto()).summary;
    assert_eq!((summary.context, summary.kv_tokens, summary.protected), (2560, 2560, false));
    assert!(summary.notes[0].contains("lowered from 65536 to 2560 tokens to fit in memory"));
}

#[test]
fn a_default_context_does_not_draw_in_a_node_that_slows_the_model() {
    let planned = planned(&[900, 700], auto());
    assert_eq!((stages(&planned), planned.plan.context), (vec![("a", 8)], 80 * 128));
    assert!(planned.summary.notes[0].contains("a larger --context takes a slower plan"));
}

#[test]
fn a_stored_context_is_kept_whatever_the_memory_and_the_rope_factors_follow_it() {
    let stored = |memory_mib: u64, context| {
        let mut input = PlanInput { stored_context: Some(context), ..input(&[memory_mib], auto()) };
        input.candidates[0].profile.short_rope_context = Some(4096);
        plan(&input)
    };
    let roomy = stored(2000, 2560).unwrap().plan;
    assert_eq!((roomy.context, roomy.kv_pages(), roomy.has_long_rope), (2560, 40, false));
    assert_eq!(stored(884, 8192).unwrap().plan.capacity(), 8192);
    let Planned { plan, summary, .. } = stored(840, 8192).unwrap();
    assert_eq!((plan.context, plan.capacity(), plan.has_long_rope), (8192, 2560, true));
    assert!(summary.notes[0].contains("only requests of up to 2560 tokens"), "{summary:?}");
}

#[test]
fn stages_stay_where_they_are_unless_a_move_is_a_clear_gain() {
    let options = LoadOptions { split: Split::Pipeline.into(), ..context(512) };
    let mut input = input(&[2000; 2], options);
    for layer in input.candidates.iter_mut().flat_map(|node| &mut node.profile.devices[0].layers) {
        layer.trunk_bytes = 1024;
    }
    let first = plan(&input).unwrap().plan;
    input.previous = Some(first.clone());
    let last =
        input.candidates.iter().position(|node| first.stages[1].first_device().node == node.id);
    for (head_us, stays) in [(2300.0, true), (20_000.0, false)] {
        input.candidates[last.unwrap()].profile.devices[0].head.as_mut().unwrap().us = head_us;
        assert_eq!(plan(&input).unwrap().plan.stages == first.stages, stays, "{head_us}");
    }
}

#[test]
fn a_context_that_is_asked_for_is_kept_and_the_pool_gives_way() {
    let pool = |memory_mib: &[u64]| {
        let Planned { plan, .. } = planned(memory_mib, context(1024));
        (plan.context, plan.kv_pages(), plan.stages.len())
    };
    assert_eq!(pool(&[2000]), (1024, 16, 1));
    assert_eq!(pool(&[830]), (1024, 10, 1));
    assert_eq!(pool(&[827, 827]), (1024, 16, 2));
}

#[test]
fn a_pipeline_and_a_throughput_goal_use_both_nodes_evenly() {
    let pipeline = LoadOptions { split: Split::Pipeline.into(), ..auto() };
    let throughput = LoadOptions { goal: Goal::Throughput.into(), parallel: Some(16), ..auto() };
    for options in [pipeline, throughput] {
        let planned = planned(&[2000; 2], options);
        assert!(matches!(stages(&planned)[..], [(_, 4..=5), (_, 3..=4)]), "{:?}", stages(&planned));
    }
}

#[test]
fn a_cut_by_hand_is_followed_in_its_order() {
    let planned = planned(&[2000; 3], by_hand(&[("c", 1), ("a", 7)]));
    assert_eq!(stages(&planned), [("c", 1), ("a", 7)]);
    assert_eq!(planned.summary.unused[0].reason, "--layers does not name it");
}

#[test]
fn flags_that_cannot_hold_are_refused_with_the_remedy() {
    let cases = [
        (by_hand(&[("a", 3), ("b", 3)]), "gives 6 layers, but the model has 8"),
        (by_hand(&[("a", 4), ("z", 4)]), "choose from a, b"),
        (by_hand(&[("a", 4), ("a", 4)]), "names a twice"),
        (by_hand(&[("a", 8), ("b", 0)]), "gives b no layer"),
        (context(0), "--context must be at least 1"),
        (LoadOptions { kv_tokens: Some(100), ..context(200) }, "cannot hold one sequence"),
        (LoadOptions { parallel: Some(0), ..auto() }, "--parallel must be at least 1"),
    ];
    for (options, words) in cases {
        let input = input(&[2000; 2], options);
        let failure = plan(&input).unwrap_err();
        assert!(
            failure.kind() == FailureKind::Invalid && failure.message.contains(words),
            "{failure}"
        );
    }
}

#[test]
fn a_model_that_does_not_fit_gets_its_shortfall_and_a_remedy_that_works() {
    let failure = plan(&input(&[830], context(4096))).unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Unavailable);
    assert!(failure.message.contains(&format!("{} bytes", 22 * MIB)), "{failure}");
    assert!(failure.message.contains("use --context 1280,"), "{failure}");
    planned(&[830], context(1280));
    planned(&[830 + 22], context(4096));

    let failure = plan(&input(&[300, 300], context(u32::MAX))).unwrap_err();
    assert!(failure.message.ends_with("quantization") && !failure.message.contains("--context"));
    let failure = plan(&input(&[2000, 200], by_hand(&[("a", 4), ("b", 4)]))).unwrap_err();
    assert!(failure.message.contains("change or drop --layers"), "{failure}");
}

#[test]
fn a_node_whose_profile_is_unusable_is_left_out() {
    let mut input = input(&[2000; 3], auto());
    input.candidates[0].profile.devices[0].head.as_mut().unwrap().us = f64::NAN;
    input.candidates[2].profile.layers.pop();
    let planned = plan(&input).unwrap();
    assert_eq!(stages(&planned), [("b", 8)]);
    assert!(planned.summary.unused.iter().all(|node| node.reason.contains("not usable")));
}

/// Returns an input in which nine tenths of each layer are 30 experts.
fn with_experts(memory_mib: &[u64], options: LoadOptions, round_trip_us: f64) -> PlanInput {
    let mut input = input(memory_mib, options);
    for profile in input.candidates.iter_mut().map(|candidate| &mut candidate.profile) {
        profile.hidden_size = 1024;
        profile.disk_bytes_per_second = 1e9;
        for layer in &mut profile.layers {
            layer.experts =
                Some(ExpertCosts { count: 30, chosen: 6, bytes: 3 * MIB, time_share: 0.8 });
        }
        for cost in &mut profile.devices[0].layers {
            cost.trunk_bytes = 10 * MIB;
            cost.expert_bytes = 3 * MIB;
            cost.decode_us = 4000.0;
        }
    }
    input.links.values_mut().for_each(|link| link.round_trip_us = round_trip_us);
    input
}

#[test]
fn experts_that_fit_stay_at_home_on_a_slow_link_and_the_plan_says_why() {
    let near = plan(&with_experts(&[2000, 2000], context(512), 200.0)).unwrap();
    assert_eq!((near.plan.stages.len(), near.summary.expert_workers[0].experts), (1, 240));
    let far = plan(&with_experts(&[2000, 2000], context(512), 5200.0)).unwrap();
    assert_eq!((far.plan.stages.len(), far.plan.experts), (1, None));
    let reason = &far.summary.unused[0].reason;
    assert!(reason.contains("each of 8 layers would wait for a round trip of 5.20 ms"), "{reason}");

    let forced = LoadOptions { split: Split::Experts.into(), ..context(512) };
    let far = plan(&with_experts(&[2000, 2000], forced.clone(), 5200.0)).unwrap();
    assert_eq!(far.summary.expert_workers.len(), 1);
    assert!(plan(&input(&[2000, 2000], forced)).unwrap_err().message.contains("has no experts"));
}

#[test]
fn experts_that_do_not_fit_go_to_disk_with_the_heat_of_all_nodes() {
    let mut input = with_experts(&[300, 20], auto(), 1000.0);
    for (candidate, hot) in input.candidates.iter_mut().zip([3, 4]) {
        let first_half = (0..240).map(|expert| 500 * u64::from(expert == hot)).collect();
        candidate.profile.usage = Some(ExpertUsage { first_half, second_half: Vec::new() });
    }
    let planned = plan(&input).unwrap();
    assert!(
        input
            .candidates
            .iter()
            .all(|node| planned.bytes[&DeviceId::cpu(node.id)] <= node.free_bytes)
    );
    assert!(planned.summary.notes.iter().any(|note| note.contains("the rest from its disk")));
    let heat = &planned.plan.experts.unwrap().heat;
    assert!(heat[3] == heat[4] && heat[4] > 10.0 * heat[5]);
    let message = plan(&with_experts(&[100], auto(), 0.0)).unwrap_err().message;
    assert!(message.contains("80.0 MiB of weights that are not routed experts"), "{message}");
}
