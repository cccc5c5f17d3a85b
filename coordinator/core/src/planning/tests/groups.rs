//! Tensor groups, from the flags and the profiles to the workers' message and the words.

use covey_proto::peer::{
    GatherSize, LayerSplit, LinkReport, LoadOptions, Split, SplitPart, SplitUnits, TensorSplit,
    tensor_split::LimitReason,
};

use super::{MIB, PlanInput, Planned, auto, by_hand, input, plan};
use crate::planning::{Recovery, Replanned, replan};

/// Returns nodes that can be ranks, of which the model's shapes allow four, a round trip of 1 ms apart.
fn ranks(count: usize, options: LoadOptions) -> PlanInput {
    let units = Some(SplitUnits { count: 100, group: 1 });
    let layer = LayerSplit {
        parts: vec![SplitPart { units, piece_bytes: MIB, piece_read_bytes: MIB }],
        state: units,
        gathers: vec![GatherSize { row_bytes: 4096, is_to_first: false }; 4],
        ..LayerSplit::default()
    };
    let head = vec![SplitPart { units, piece_bytes: 1, piece_read_bytes: 1 }];
    let split = TensorSplit {
        layers: vec![layer; 8],
        head: Some(LayerSplit { parts: head, ..LayerSplit::default() }),
        max_ranks: 4,
        limit_reason: LimitReason::Rows.into(),
        ..TensorSplit::default()
    };
    let mut input = input(&vec![2000; count], options);
    for node in &mut input.candidates {
        node.profile.devices[0].split = Some(split.clone());
    }
    input
}

fn tensor() -> LoadOptions {
    LoadOptions { split: Split::Tensor.into(), ..auto() }
}

/// Writes the workers' stages as `--layers` would.
fn written(planned: &Planned) -> String {
    let stages = planned.plan.stages.iter().map(|stage| {
        let names = stage.nodes().map(|node| char::from(node.key()[0]));
        let ranks: Vec<_> =
            names.zip(stage.shares()).map(|(name, share)| format!("{name}:{share}")).collect();
        format!("{}={}", ranks.join("+"), stage.layers().len())
    });
    stages.collect::<Vec<_>>().join(",")
}

#[test]
fn a_tensor_split_takes_the_nodes_that_the_shapes_allow_and_says_why_not_more() {
    let planned = plan(&ranks(5, tensor())).unwrap();
    assert_eq!(written(&planned), "a:1+b:1+c:1+d:1=8");
    let stage = &planned.summary.stages[0];
    assert_eq!((stage.node.as_str(), stage.ranks[3].node.as_str()), ("a", "d"));
    assert_eq!((stage.ranks[3].share, stage.ranks[3].weight_bytes / MIB), (0.25, 200));
    assert!(stage.weight_bytes / MIB == 800 && stage.gather_ms > 16.0);
    assert!(planned.summary.unused[0].reason.contains("between at most 4 nodes"));
}

#[test]
fn auto_goes_by_the_polled_round_trip_and_keeps_off_wi_fi() {
    let over = |change: fn(&mut LinkReport)| {
        let mut input = ranks(2, auto());
        input.links.values_mut().for_each(change);
        plan(&input).unwrap()
    };
    let slow = over(|_| {});
    assert_eq!(written(&slow), "a:1=8");
    let gain = slow.summary.faster_links.last().unwrap();
    assert!(gain.nodes == 2 && gain.predicted_tokens_per_second > 110.0, "{gain:?}");
    assert_eq!(written(&over(|link| link.polled_round_trip_us = 30.0)), "a:1+b:1=8");
    let unsteady = over(|link| (link.polled_round_trip_us, link.jitter_us) = (2000.0, 900.0));
    assert!(unsteady.summary.unused[0].reason.ends_with("its link to a is Wi-Fi"));
    let busy_loopback = over(|link| {
        (link.polled_round_trip_us, link.jitter_us) = (2000.0, 900.0);
        link.address = "127.0.0.1:7470".into();
    });
    assert!(!busy_loopback.summary.unused[0].reason.contains("Wi-Fi"));
}

#[test]
fn groups_by_hand_are_followed_or_refused_in_the_user_s_words() {
    let planned = plan(&ranks(5, by_hand(&[("c:3+a/cpu:2", 5), ("b + d", 2), ("e", 1)]))).unwrap();
    assert_eq!(written(&planned), "c:3+a:2=5,b:1+d:1=2,e:1=1");
    for (text, words) in [
        ("a+z", "names z, which is not a ready node"),
        ("a+", "lacks a node's name"),
        ("a:0+b:1", "a share is a whole number"),
        ("a:2+b", "give each of its nodes a share, or none"),
        ("a+a", "names a node of a+a twice"),
        ("a+b+c+d+e", "at most 4 nodes"),
    ] {
        let failure = plan(&ranks(5, by_hand(&[(text, 8)]))).unwrap_err();
        assert!(failure.message.contains(words), "{failure}");
    }
}

#[test]
fn a_node_whose_name_has_a_plus_is_no_group() {
    let mut input = ranks(3, by_hand(&[("a+b", 8)]));
    input.candidates[2].name = "a+b".into();
    assert_eq!(written(&plan(&input).unwrap()), "c:1=8");
}

#[test]
fn a_group_goes_on_with_its_survivors() {
    let options = LoadOptions { split: Split::Tensor.into(), ..by_hand(&[("a:3+b:2+c:1", 8)]) };
    let mut input = ranks(3, options);
    input.previous = Some(plan(&input).unwrap().plan);
    input.candidates.remove(1);
    let Ok(Replanned::Plan(planned)) = replan(&input, &Recovery::default()) else { panic!() };
    assert_eq!(written(&planned), "a:1+c:1=8");
}

#[test]
fn a_node_whose_split_makes_no_sense_is_no_rank() {
    let mut input = ranks(3, tensor());
    input.candidates[1].profile.devices[0].split.as_mut().unwrap().layers.pop();
    let planned = plan(&input).unwrap();
    assert_eq!(written(&planned), "a:1+c:1=8");
    assert!(planned.summary.unused[0].reason.contains("cannot be a rank"));
}
