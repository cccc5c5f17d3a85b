//! Runs stages on the first GPU adapter, which in CI is lavapipe.

use std::collections::BTreeSet;

use covey_formats::BlockType;
use covey_gpu::{GpuDevice, WgpuDevice};
use covey_proto::peer::{ExpertGroupMember, ExpertShare};

use super::*;

/// The lab's number for the first node's GPU.
const GPU: usize = 2;

/// The median error of a scored token's log-probability must stay below this. A few tokens differ
/// more, where rounding flips an int8 code or a route.
const TOLERANCE: f32 = 0.02;

async fn lab() -> (Lab, Arc<WgpuDevice>) {
    let adapter = &covey_gpu::adapters()[0];
    let device = adapter.open(adapter.options(PLENTY / 8)).unwrap();
    let gpu = GpuDevice::new(Arc::clone(&device), PLENTY / 8, false);
    (Lab::with_gpu(PLENTY, Some(Arc::new(gpu))).await, device)
}

/// Generates along a cut that has the GPU in it, and gives the waits that a step takes.
async fn waits_per_step(
    lab: &mut Lab,
    device: &WgpuDevice,
    profile: &ModelProfile,
    cut: &[(usize, Range<u32>)],
    expected: &[Token],
) -> u64 {
    let epoch = lab.place("m", profile, cut).await.unwrap();
    let before = device.counts();
    let found = lab.generate(epoch, cut[0].0).await;
    let scored = found.iter().zip(expected).take(153);
    let mut errors: Vec<_> = scored.map(|(a, b)| (a.logprob - b.logprob).abs()).collect();
    errors.sort_by(f32::total_cmp);
    assert!(errors[errors.len() / 2] < TOLERANCE, "{cut:?}: {errors:?}");

    let waits = device.counts().waits;
    let mut long = step(epoch, 0, &[5; 256]);
    long.spans[0].readout = None;
    for step in [long, step(epoch, 0, &[1, 2, 3, 4, 5, 6]), step(epoch, 6, &[7])] {
        lab.send(cut[0].0, step);
        assert_eq!(lab.result().await.failure, None);
    }
    let after = device.counts();
    assert_eq!((after.buffers, after.pipelines), (before.buffers, before.pipelines), "{cut:?}");
    let gpu = &profile.devices[1];
    assert!(device.held_bytes() < gpu.scratch_bytes + gpu.expert_scratch_bytes, "{cut:?}");
    (after.waits - waits).div_ceil(3)
}

async fn on_cpu(lab: &mut Lab, recipe: &Synthetic) -> (ModelProfile, Vec<Token>) {
    let profile = lab.profile(0, &lab.model(recipe)).await.unwrap();
    lab.experts = None;
    let epoch = lab.place("m", &profile, &[(0, 0..profile.layers.len() as u32)]).await.unwrap();
    (profile, lab.generate(epoch, 0).await)
}

#[actix::test]
#[ignore = "needs a GPU or lavapipe"]
async fn a_step_of_any_family_waits_once_and_makes_no_buffer_or_pipeline() {
    let (mut lab, device) = lab().await;
    let mut unsupported_features = BTreeSet::new();
    for recipe in Synthetic::every_family() {
        println!("{}", recipe.family.model_type);
        let (profile, expected) = on_cpu(&mut lab, &recipe).await;
        let gpu = &profile.devices[1];
        let layers = profile.layers.len() as u32;
        assert_eq!(gpu.failure, None);
        let unsupported = gpu.layers.iter().find_map(|layer| layer.unsupported.as_ref());
        if let Some(unsupported) = unsupported {
            unsupported_features.insert(unsupported.to_string());
        } else {
            let cut = [(GPU, 0..layers)];
            assert_eq!(waits_per_step(&mut lab, &device, &profile, &cut, &expected).await, 1);
        }
    }
    assert_eq!(Vec::from_iter(unsupported_features), ["latent attention", "recurrent layers"]);
}

#[actix::test]
#[ignore = "needs a GPU or lavapipe"]
async fn a_gpu_hands_steps_to_its_own_cpu_and_to_another_node() {
    let (mut lab, device) = lab().await;
    let (profile, expected) = on_cpu(&mut lab, &Synthetic::dense()).await;
    for cut in [[(GPU, 0..1), (0, 1..2), (1, 2..4)], [(0, 0..1), (1, 1..3), (GPU, 3..4)]] {
        assert_eq!(waits_per_step(&mut lab, &device, &profile, &cut, &expected).await, 1);
    }
    lab.place("m", &profile, &[]).await.unwrap();
    let freed = async {
        while device.held_bytes() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    patiently(freed).await;
}

#[actix::test]
#[ignore = "needs a GPU or lavapipe"]
async fn experts_elsewhere_take_one_more_wait_a_layer() {
    let (mut lab, device) = lab().await;
    let (profile, expected) = on_cpu(&mut lab, &Synthetic::moe()).await;
    for every in [Some(2), None] {
        lab.hold_apart(&profile, &[0], &[0, 1], 1.0);
        let plan = lab.experts.as_mut().unwrap();
        let node = Some(lab.nodes[0].id());
        let mut own = ExpertShare { device: 1, ..plan.shares[0].clone() };
        own.experts.retain(|expert| every.is_some_and(|every| expert % every == 0));
        plan.shares.push(own);
        plan.expert_groups[0]
            .members
            .insert(0, ExpertGroupMember { node, device: 1, ..Default::default() });
        lab.stats = StepStats::default();
        assert_eq!(waits_per_step(&mut lab, &device, &profile, &[(GPU, 0..4)], &expected).await, 5);
        let busy = lab.stats.hits.iter().filter(|hits| hits.selections() > 0);
        assert_eq!(busy.count(), 2 + usize::from(every.is_some()));
    }

    let lacking = Synthetic { weights: BlockType::Q3K, ..Synthetic::moe() };
    let profile = lab.profile(0, &lab.model(&lacking)).await.unwrap();
    for layer in &profile.devices[1].layers {
        assert_eq!(layer.unsupported.as_ref().unwrap().to_string(), "Q3_K weights");
    }
    lab.experts = None;
    let refusal = lab.place("m", &profile, &[(GPU, 0..4)]).await.unwrap_err();
    assert!(refusal.message.ends_with("has no kernels for Q3_K weights"), "{refusal}");
}
