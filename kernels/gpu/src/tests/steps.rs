//! Tests of waits, submissions and faults.

use covey_backend::{
    Backend, BackendError, Combine, FeedForward, Gating, KvFloat, RopeStyle, Router, RouterVectors,
    WeightShape,
};
use covey_formats::BlockType;

use super::*;
use crate::cases::{Case, CaseRunner, LayerCase, error};
use crate::command::{Cost, Dispatch, params};
use crate::kernel::{ADD, Kernel};
use crate::recorder::Recorder;
use crate::submission::submission_work;

const SHAPE: WeightShape = WeightShape { ty: BlockType::Q8_0, rows: 64, columns: 32 };

/// Opens a device whose counts no other test adds to.
fn own_device(memory_bytes: u64) -> Arc<WgpuDevice> {
    let adapter = adapter();
    adapter.open(adapter.options(memory_bytes)).unwrap()
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_sound_device_passes_its_check_with_all_its_features_and_keeps_no_memory() {
    let adapter = adapter();
    let device = adapter.open_checked(MEMORY_BYTES).unwrap();
    assert_eq!((device.info().features, device.held_bytes()), (adapter.info.features, 0));
    assert!(matches!(adapter.open_checked(1000), Err(GpuError::OutOfMemory { .. })));
    assert!(open_all(false, |_| MEMORY_BYTES).iter().all(|(info, _)| info.kind != Kind::Software));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn experts_that_are_shared_with_the_host_take_one_wait_and_give_the_same_sum() {
    let gpu = Gpu::new(&own_device(MEMORY_BYTES));
    let mut runner = CaseRunner::new(&gpu);
    let mlps: Vec<FeedForward<_>> = (0..4).map(|_| runner.mlp(SHAPE).unwrap()).collect();
    let input = runner.buffer(3, 32);
    let logits = runner.buffer(3, 4);
    let mut routes = Default::default();
    let mut output = gpu.new_buffer();
    let mut choices = Vec::new();
    let run = |mlp| {
        let mut output = gpu.new_buffer();
        let mut rows = Vec::new();
        gpu.feed_forward(&input, mlp, Combine::Replace, &mut output);
        gpu.read(&output, &mut rows);
        rows
    };
    let each: Vec<_> = mlps.iter().map(run).collect();
    let waits = gpu.device().counts().waits;

    gpu.route(Router::plain(3, Gating::Softmax), RouterVectors::NONE, &logits, &mut routes);
    let [mut found, mut expected] = [Vec::new(), Vec::new()];
    let rows = gpu.request(&input);
    gpu.read_routes(&routes, &mut choices);
    gpu.collect(&rows, &mut found);
    let own = (0..).zip(&choices).filter(|(_, choice)| choice.expert % 2 == 1);
    let held = [None, Some(&mlps[1]), None, Some(&mlps[3])];
    let own: Vec<_> = own.map(|(slot, _)| slot).collect();
    gpu.start_experts(&input, &routes, &held);
    let results = choices.iter().enumerate().flat_map(|(slot, choice)| match choice.expert {
        1 | 3 => &[f32::NAN; 32],
        expert => &each[expert as usize][slot / 3 * 32..][..32],
    });
    gpu.combine_started_experts(
        &routes,
        &own,
        &results.copied().collect::<Vec<_>>(),
        Combine::Replace,
        &mut output,
    );
    gpu.read(&output, &mut found);
    assert_eq!(gpu.device().counts().waits - waits, 2);

    gpu.experts(&input, &routes, &mlps, Combine::Replace, &mut output);
    gpu.read(&output, &mut expected);
    assert!(error(&[found], &[expected]) < 1e-6);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_profile_shows_that_a_layer_takes_six_dispatches_before_its_feed_forward_network() {
    let gpu = Gpu::new(&own_device(MEMORY_BYTES));
    let style = RopeStyle::Neox;
    let case = LayerCase { rows: 1, head_size: 64, style, pairs: 32, kv: KvFloat::F16 };
    let kernels = gpu.profile(|| _ = Case::Layer(case).run(&gpu).unwrap()).unwrap();
    let counts: Vec<_> = kernels.iter().map(|kernel| (&*kernel.name, kernel.dispatches)).collect();
    let layer = [
        ("norm", 1),
        // The case ends with a third product, after the two kernels that follow here.
        ("Q8_0 product", 2 + 1),
        ("rope and KV append", 1),
        ("attention", 1),
        ("attention merge", 1),
        ("pointwise", 1),
        ("activation", 1),
    ];
    assert_eq!(counts, layer);
    assert_eq!(kernels[1].multiplications, (256 + 128 + 128 + 256 + 128) * 256);
    assert!(kernels.iter().all(|kernel| kernel.seconds > 0.0));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_long_dispatch_is_cut_into_short_submissions() {
    let device = own_device(MEMORY_BYTES);
    let mut recorder = Recorder::new(Arc::clone(&device));
    let [mut input, mut output] = Default::default();
    let values = [1.0, 2.0, 3.0, 4.0, 5.0];
    recorder.fill(&values, 1, &mut input);
    recorder.fill(&values, 1, &mut output);
    recorder.dispatch(Dispatch {
        kernel: Kernel::Pointwise,
        inputs: &[input.memory()],
        outputs: &[output.memory()],
        params: params![1_u32, 1_u32, ADD, 1.0, 1.0],
        workgroups: [1, values.len(), 1],
        cost: Cost {
            bytes: 0,
            multiplications: values.len() * submission_work(&device) as usize / 2,
        },
    });
    let pending = recorder.request(&output);
    assert_eq!(
        recorder.collect(&pending).unwrap(),
        values.map(|value: f32| (2.0 * value).to_bits())
    );
    assert_eq!((device.counts().submissions, device.counts().waits), (3, 1));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_refusal_of_memory_stops_one_backend_and_no_other() {
    let device = own_device(8 << 20);
    let [greedy, modest, heavy] = [(); 3].map(|()| Gpu::new(&device));
    let kept = CaseRunner::new(&modest).buffer(2, 2);
    let mut values = Vec::new();
    greedy.read(&CaseRunner::new(&greedy).buffer(3, 1 << 20), &mut values);
    assert!(values.len() == 3 << 20 && values.iter().all(|value| value.is_nan()));
    assert!(matches!(greedy.finish(), Err(GpuError::OutOfMemory { .. })));
    assert_eq!(device.refused_at_bytes(), Some(device.held_bytes()));

    let shape = WeightShape { ty: BlockType::F32, rows: 3 << 10, columns: 1 << 10 };
    let refusal = heavy.load_weight(shape, &mut |_, _| Ok(())).err();
    assert!(matches!(refusal, Some(BackendError::OutOfMemory { .. })) && heavy.finish().is_err());
    modest.read(&kept, &mut values);
    assert!(modest.finish().is_ok() && values.iter().all(|value| value.is_finite()));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_lost_device_fails_every_call_and_panics_in_none() {
    let gpu = Gpu::new(&own_device(MEMORY_BYTES));
    let mut runner = CaseRunner::new(&gpu);
    let mlp = runner.mlp(SHAPE).unwrap();
    let input = runner.buffer(2, 32);
    let mut output = gpu.new_buffer();
    let mut values = Vec::new();
    gpu.feed_forward(&input, &mlp, Combine::Replace, &mut output);
    gpu.finish().unwrap();

    gpu.device().destroy();
    gpu.feed_forward(&input, &mlp, Combine::Replace, &mut output);
    gpu.read(&output, &mut values);
    assert!(values.len() == 64 && values.iter().all(|value| value.is_nan()));
    assert!(matches!(gpu.finish(), Err(GpuError::Lost(_))));
    assert!(CaseRunner::new(&Gpu::new(gpu.device())).weight(SHAPE).is_err());
    assert!(matches!(gpu.device().check(), Err(GpuError::Lost(_))));
}
