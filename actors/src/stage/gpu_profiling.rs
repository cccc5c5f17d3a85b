//! What a GPU can run of a model, and what that would cost.

use std::{collections::HashSet, ptr, sync::Arc};

use covey_backend::{Backend, KvType};
use covey_formats::BlockType;
use covey_gpu::{Gpu, MAX_EXPERTS};
use covey_model::{
    LOGIT_ROWS, LayerTime, Spec, Timing,
    spec::{FeedForward, Layer, Matrix, MatrixUse, State},
};
use covey_proto::{
    Failure, FailureKind, MAX_STEP_ROWS,
    peer::{GpuCosts, GpuLayer},
};

use super::{
    compute::crashed,
    engine::Engine,
    gpu::{GpuSite, failure},
    load_failure,
    profiling::Sizes,
};
use crate::weights::Digest;

/// The tables of a step, attention's parts, and what buffers are rounded up by.
const FIXED_SCRATCH_BYTES: u64 = 16 << 20;

/// The host's buffers for loading and for commands.
const FIXED_HOST_BYTES: u64 = 16 << 20;

/// The host has this many copies of what crosses a cut, those of steps that wait included; of the
/// results of experts; and of a token's logit.
const CUT_COPIES: u64 = 10;
const RESULT_COPIES: u64 = 5;
const LOGIT_COPIES: u64 = 72;

/// After each refusal of memory, a GPU offers this many eighths of what it held then.
const EIGHTHS_AFTER_REFUSALS: [u64; 2] = [7, 4];

/// It stands in for a type that the GPU lacks, so that the rest of a layer can be timed.
const STAND_IN: BlockType = BlockType::Q4_0;

/// A model's sizes on a GPU. What it has no kernels for takes nothing.
pub(super) fn sizes(gpu: &Gpu, on_cpu: Sizes, spec: &Spec) -> Sizes {
    let bytes = |matrix: &Matrix| gpu.weight_bytes(matrix.shape).unwrap_or(0);
    // A vector has a buffer of its own, which may be twice its size.
    let layer_bytes = |layer: &Layer| {
        let each = layer.matrices().into_iter().map(|it| bytes(it.matrix) * it.held as u64);
        2 * layer.vector_bytes + each.sum::<u64>()
    };
    let expert_bytes = |layer: &Layer| expert_matrices(layer).map(bytes).sum();
    let rows = u64::from(MAX_STEP_ROWS);
    let f32_bytes = size_of::<f32>() as u64;
    let experts = spec.layers.iter().filter_map(|layer| layer.feed_forward.experts());
    let chosen = experts.map(|it| it.router.top_k).max().unwrap_or(0);
    let result_bytes = rows * (chosen * spec.hidden_size()) as u64 * f32_bytes;
    let logit_bytes = spec.vocabulary_size() as u64 * f32_bytes;

    let mut sizes = on_cpu;
    let footprint = &mut sizes.footprint;
    footprint.layer_bytes = spec.layers.iter().map(layer_bytes).collect();
    footprint.expert_bytes = spec.layers.iter().map(expert_bytes).collect();
    footprint.head_bytes = bytes(&spec.head.output) + (LOGIT_ROWS as u64 + 1) * logit_bytes;
    footprint.mtp_bytes = spec.mtp.as_deref().map_or(0, |mtp| {
        layer_bytes(&mtp.layer)
            + bytes(&mtp.eh_proj)
            + 8 * rows * spec.hidden_size() as u64 * f32_bytes
    });
    footprint.embedding_bytes = 0;
    footprint.scratch_bytes =
        FIXED_SCRATCH_BYTES + gpu.device().chunk_bytes() + 3 * rows * footprint.row_bytes / 2;
    sizes.expert_scratch_bytes = 3 * sizes.expert_scratch_bytes / 2 + 2 * result_bytes;
    sizes.host_bytes = FIXED_HOST_BYTES
        + CUT_COPIES * rows * sizes.cut_bytes_per_token
        + RESULT_COPIES * result_bytes
        + LOGIT_COPIES * logit_bytes;
    Sizes { text_bytes: 0, ..sizes }
}

fn expert_matrices(layer: &Layer) -> impl Iterator<Item = &Matrix> {
    layer.feed_forward.experts().into_iter().flat_map(|it| it.first.matrices())
}

fn type_lack<'a>(gpu: &Gpu, mut matrices: impl Iterator<Item = &'a Matrix>) -> Option<String> {
    let lacking = matrices.find(|matrix| gpu.weight_bytes(matrix.shape).is_err());
    lacking.map(|matrix| format!("{} weights", matrix.shape.ty))
}

/// What it has no kernels for in a layer, apart from its routed experts.
fn lack(gpu: &Gpu, layer: &Layer, ty: KvType) -> Option<String> {
    let is_trunk =
        |it: &MatrixUse| expert_matrices(layer).all(|expert| !ptr::eq(expert, it.matrix));
    let count = layer.feed_forward.experts().map_or(0, |it| it.count());
    let own = match layer.mixer.state(ty) {
        State::Recurrent(_) => Some("recurrent layers"),
        _ if count > MAX_EXPERTS => Some("so many experts"),
        State::Paged { shape, packed, .. } => Gpu::lack(shape, packed),
    };
    let trunk = layer.matrices().into_iter().filter(is_trunk).map(|it| it.matrix);
    own.map(String::from).or_else(|| type_lack(gpu, trunk))
}

/// It never fails: a GPU that cannot be used says why, and its node's CPU serves.
pub(super) async fn costs(
    own: &GpuSite,
    (digest, spec): (&Digest, &Spec),
    on_cpu: &Sizes,
    ty: KvType,
) -> GpuCosts {
    let info = own.config.device.info();
    let is_forced = own.config.is_forced;
    let costs = measured(own, (digest, spec), on_cpu, ty).await;
    let costs = costs.unwrap_or_else(|it| GpuCosts { refusal: it.message, ..GpuCosts::default() });
    GpuCosts { name: info.name.clone(), is_shared: info.is_shared(), is_forced, ..costs }
}

async fn measured(
    own: &GpuSite,
    (digest, spec): (&Digest, &Spec),
    on_cpu: &Sizes,
    ty: KvType,
) -> Result<GpuCosts, Failure> {
    let gpu = &*own.site.backend;
    let free_bytes = offered_bytes(own)?;
    let sizes = sizes(gpu, on_cpu.clone(), spec);
    let Sizes { footprint, expert_scratch_bytes, host_bytes, .. } = &sizes;
    let layer = |(index, (layer, count)): (usize, (&Layer, usize))| GpuLayer {
        trunk_bytes: footprint.layer_bytes[index] - footprint.expert_bytes[index] * count as u64,
        expert_bytes: footprint.expert_bytes[index],
        lack: lack(gpu, layer, ty).unwrap_or_default(),
        expert_lack: type_lack(gpu, expert_matrices(layer)).unwrap_or_default(),
        ..GpuLayer::default()
    };
    let mut layers: Vec<_> =
        spec.layers.iter().zip(spec.expert_counts()).enumerate().map(layer).collect();
    let head_lack = type_lack(gpu, [&spec.head.output].into_iter());
    if let Some((last, lack)) = layers.last_mut().filter(|it| it.lack.is_empty()).zip(head_lack) {
        last.lack = format!("the head's {lack}");
    }
    if layers.iter().all(|layer| !layer.lack.is_empty()) {
        let message = format!("it has no kernels for {}", layers[0].lack);
        return Err(Failure::new(FailureKind::Unavailable, message));
    }

    let runnable = runnable(gpu, spec, &layers);
    let timing = match own.profiles.load(digest, ty, runnable.layers.len()) {
        Some(timing) => timing,
        None => time(own, runnable, ty, footprint.scratch_bytes)
            .await
            .inspect(|timing| own.profiles.store(digest, ty, timing))?,
    };
    let timed = layers.iter_mut().filter(|layer| layer.lack.is_empty()).zip(timing.layers);
    for (layer, LayerTime { decode_us, prefill_us }) in timed {
        layer.decode_us = decode_us;
        layer.prefill_us = prefill_us;
    }
    let mtp = spec.mtp.as_deref().map(|mtp| GpuLayer {
        trunk_bytes: footprint.mtp_bytes,
        lack: lack(gpu, &mtp.layer, KvType::F16)
            .or_else(|| type_lack(gpu, expert_matrices(&mtp.layer).chain([&mtp.eh_proj])))
            .unwrap_or_default(),
        ..GpuLayer::default()
    });
    Ok(GpuCosts {
        free_bytes,
        layers,
        mtp,
        head_bytes: footprint.head_bytes,
        head_us: timing.head_us,
        scratch_bytes: footprint.scratch_bytes,
        expert_scratch_bytes: *expert_scratch_bytes,
        host_bytes: *host_bytes,
        wait_us: own.wait_us().await?,
        ..GpuCosts::default()
    })
}

fn offered_bytes(GpuSite { config, .. }: &GpuSite) -> Result<u64, Failure> {
    let device = &config.device;
    let refusals = config.device.counts().refusals as usize;
    let refuse = |why: String| {
        Failure::new(FailureKind::Unavailable, format!("{why}; restart the node to try it again"))
    };
    device.status().map_err(|error| refuse(error.to_string()))?;
    let Some(held_bytes) = device.refused_at_bytes() else { return Ok(config.memory_bytes) };
    let eighths = EIGHTHS_AFTER_REFUSALS.get(refusals.saturating_sub(1));
    let eighths = eighths.ok_or_else(|| refuse(format!("it refused memory {refusals} times")))?;
    Ok(held_bytes.min(config.memory_bytes) / 8 * eighths)
}

/// A model of only the layers that it can run.
fn runnable(gpu: &Gpu, spec: &Spec, layers: &[GpuLayer]) -> Spec {
    let mut spec = spec.clone();
    let mut layers = layers.iter();
    spec.layers.retain(|_| layers.next().is_some_and(|layer| layer.lack.is_empty()));
    let experts = spec.layers.iter_mut().filter_map(|layer| match &mut layer.feed_forward {
        FeedForward::Dense(_) => None,
        FeedForward::Experts(experts) => Some(&mut experts.first),
        FeedForward::DenseAndExperts(both) => Some(&mut both.experts.first),
    });
    let matrices = experts.flat_map(|it| [&mut it.gate, &mut it.up, &mut it.down]);
    for matrix in matrices.chain([&mut spec.head.output]) {
        if gpu.weight_bytes(matrix.shape).is_err() {
            matrix.shape.ty = STAND_IN;
            matrix.tensor.ty = STAND_IN;
        }
    }
    spec
}

/// Compares the products of each of the model's types with the CPU's, and then measures, in memory
/// that is spare. A stored profile thus means that this driver has passed.
async fn time(
    GpuSite { site, .. }: &GpuSite,
    spec: Spec,
    ty: KvType,
    scratch_bytes: u64,
) -> Result<Timing, Failure> {
    let spare = site.budget.reserve_up_to(u64::MAX);
    let gpu = site.backend.for_model();
    let Some(weight_bytes) = spare.bytes().checked_sub(scratch_bytes) else {
        return Err(site.budget.shortfall(scratch_bytes, spare.bytes()));
    };
    let measure = site.compute.call(move |_| {
        let _held = spare;
        let gpu = gpu;
        let matrices = spec.layers.iter().flat_map(Layer::matrices).map(|it| it.matrix);
        let types: HashSet<_> = matrices.chain([&spec.head.output]).map(|it| it.shape.ty).collect();
        let checked = types.into_iter().try_for_each(|ty| gpu.device().check_type(ty));
        checked.map_err(|error| failure(gpu.device(), &error))?;
        let timing = Timing::measure(&*gpu, &spec, ty, weight_bytes);
        gpu.check().and(timing.map_err(load_failure))
    });
    measure.await?
}

impl GpuSite {
    async fn wait_us(&self) -> Result<f64, Failure> {
        let device = Arc::clone(&self.config.device);
        let measure = async || {
            let measured = tokio::task::spawn_blocking(move || {
                device.measure_wait_us().map_err(|error| failure(&device, &error))
            });
            measured.await.map_err(|_| crashed())?
        };
        self.wait_us.get_or_try_init(measure).await.copied()
    }
}
