//! Nodes that have GPUs.

use covey_proto::{
    Failure,
    peer::{Unsupported, unsupported::Feature},
};

use super::*;

/// Gives node "a" a GPU of this size, on which a layer takes this long.
fn with_gpu(mut input: PlanInput, memory_mib: u64, decode_us: f64) -> PlanInput {
    let profile = &mut input.candidates[0].profile;
    let expert_bytes = profile.layers[0].experts.map_or(0, |experts| experts.bytes);
    let layer = LayerCost {
        trunk_bytes: 100 * MIB - 30 * expert_bytes,
        expert_bytes,
        decode_us,
        prefill_us: decode_us / 10.0,
        ..Default::default()
    };
    profile.devices.push(DeviceProfile {
        kind: "gpu".into(),
        label: "gpu".into(),
        name: "Card".into(),
        memory_pool: 1,
        limit_bytes: Some(memory_mib * MIB),
        limit_flag: "--gpu-memory".into(),
        layers: vec![layer; 8],
        head: Some(HeadCost { us: decode_us, ..Default::default() }),
        scratch_bytes: 10 * MIB,
        host_bytes: 5 * MIB,
        ..Default::default()
    });
    input
}

fn gpu(input: &mut PlanInput) -> &mut DeviceProfile {
    &mut input.candidates[0].profile.devices[1]
}

fn no_kernels_for(weight_type: &str) -> Option<Unsupported> {
    Some(Unsupported { feature: Feature::WeightType.into(), weight_type: weight_type.into() })
}

/// Returns each stage's node, device and layers, in no order.
fn devices(input: &PlanInput) -> Vec<String> {
    let stages = plan(input).unwrap().summary.stages.into_iter();
    let each = stages.map(|stage| {
        format!("{} {} {}", stage.node, stage.device, stage.end_layer - stage.first_layer)
    });
    let mut all: Vec<_> = each.collect();
    all.sort();
    all
}

#[test]
fn a_default_context_does_not_push_layers_off_a_small_gpu() {
    let input = with_gpu(input(&[4000], auto()), 550, 100.0);
    assert_eq!(devices(&input), ["a Card 5", "a cpu 3"]);
    let Planned { plan, summary, bytes, .. } = plan(&input).unwrap();
    assert!(plan.context > 4096 && summary.notes[0].contains("takes a slower plan"));
    let node = input.candidates[0].id;
    assert!(bytes[&DeviceId { node, number: 1 }] <= 550 * MIB && summary.unused.is_empty());
}

#[test]
fn a_pool_that_is_small_for_a_gpus_sake_does_not_blame_the_memory() {
    let mut input = with_gpu(with_experts(&[4000], context(8192), 0.0), 300, 100.0);
    gpu(&mut input).is_forced = true;
    let summary = plan(&input).unwrap().summary;
    assert_eq!((devices(&input), summary.expert_workers.len()), (vec!["a Card 8".into()], 1));
    assert!(summary.notes[0].contains("takes a slower plan"), "{:?}", summary.notes);
}

#[test]
fn a_shared_gpu_counts_in_its_nodes_memory() {
    let mut input = with_gpu(input(&[550, 2000], context(512)), 2000, 100.0);
    gpu(&mut input).memory_pool = 0;
    assert_eq!(devices(&input), ["a Card 5", "b cpu 3"]);
    let bytes = plan(&input).unwrap().bytes[&DeviceId::cpu(input.candidates[0].id)];
    assert!((525 * MIB..=550 * MIB).contains(&bytes), "{bytes}");
}

#[test]
fn a_gpu_that_is_slow_lost_or_unsound_is_unused_and_the_plan_says_why() {
    let mut input = with_gpu(input(&[2000], context(512)), 2000, 3000.0);
    let reason = |input: &PlanInput| {
        assert_eq!(devices(input), ["a cpu 8"]);
        let [unused] = &plan(input).unwrap().summary.unused[..] else { panic!("not one") };
        format!("{}: {}", unused.node, unused.reason)
    };
    assert!(reason(&input).starts_with("a/gpu: a plan with it would be"));
    gpu(&mut input).is_forced = true;
    assert_eq!(devices(&input), ["a Card 8"]);
    gpu(&mut input).layers.pop();
    assert!(reason(&input).contains("not usable"));
    gpu(&mut input).failure = Some(Failure::new(FailureKind::Unavailable, "it was lost"));
    assert_eq!(reason(&input), "a/gpu: it was lost");
}

#[test]
fn what_a_gpu_lacks_goes_to_a_cpu_and_the_plan_says_so() {
    let mut dense = with_gpu(input(&[2000], context(512)), 2000, 100.0);
    [0, 1, 3]
        .iter()
        .for_each(|&at| gpu(&mut dense).layers[at].unsupported = no_kernels_for("Q3_K"));
    assert_eq!(devices(&dense), ["a Card 4", "a cpu 4"]);
    let note = "a/gpu has no kernels for Q3_K weights, so a CPU runs layers 0-1, 3";
    assert_eq!(plan(&dense).unwrap().summary.notes, [note]);
    dense.options = by_hand(&[("a/gpu", 4), ("a/cpu", 4)]);
    assert!(plan(&dense).unwrap_err().message.contains("layer 0, and it has no kernels for Q3_K"));

    let mut moe = with_gpu(with_experts(&[2000], context(512), 0.0), 2000, 100.0);
    for layer in &mut gpu(&mut moe).layers {
        layer.experts_unsupported = no_kernels_for("IQ2_S");
    }
    let summary = plan(&moe).unwrap().summary;
    assert_eq!((devices(&moe), summary.expert_workers[0].experts), (vec!["a Card 8".into()], 240));
    assert!(summary.notes[0].ends_with("a CPU runs the experts of layers 0-7"));
}

#[test]
fn a_cut_by_hand_names_a_device_or_leaves_that_to_the_planner() {
    let cut = |counts| devices(&with_gpu(input(&[2000; 2], by_hand(counts)), 450, 100.0));
    assert_eq!(cut(&[("a", 3), ("b", 5)]), ["a Card 3", "b cpu 5"]);
    assert_eq!(cut(&[("a", 7), ("b", 1)]), ["a Card 4", "a cpu 3", "b cpu 1"]);
    assert_eq!(cut(&[("a/cpu", 3), ("b", 4), ("a/gpu", 1)]), ["a Card 1", "a cpu 3", "b cpu 4"]);
}
