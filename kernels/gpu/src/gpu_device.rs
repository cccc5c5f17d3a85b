//! A GPU as the runtime sees it: what it supports, and what a model costs on it.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use covey_backend::{KvType, WeightShape};
use covey_device::{
    Device, DeviceError, DeviceInfo, ExecutorRunner, Footprint, LayerFootprint, MemoryLimit,
    MemoryPool, ModelRunner, Unsupported, Waker, activation_bytes_per_token,
};
use covey_formats::BlockType;
use covey_model::spec::{BlockFormat, FeedForward, Layer, Matrix, Mtp};
use covey_model::{LOGIT_ROWS, Spec, Timing};

use crate::kernel::MAX_EXPERTS;
use crate::weight::Weight;
use crate::{Gpu, GpuError, Info, WgpuDevice, kv};

const F32_BYTES: u64 = size_of::<f32>() as u64;

/// This covers a step's tables, attention's partial results, and the rounding up of buffers.
const FIXED_SCRATCH_BYTES: u64 = 16 << 20;

/// This covers the host's buffers for loading weights and for recording commands.
const FIXED_HOST_BYTES: u64 = 16 << 20;

/// The host holds this many copies of the activations at a cut, those of waiting steps included.
const HOST_ACTIVATION_COPIES: u64 = 10;

/// The host holds this many copies of the results of a step's experts.
const HOST_EXPERT_RESULT_COPIES: u64 = 5;

/// The host holds this many rows of logits, over the read-back buffers and the sampler.
const HOST_LOGIT_ROWS: u64 = 72;

/// After its first and second refusal of memory, a GPU offers this many eighths of what it held at
/// the time. After a third it offers nothing.
const EIGHTHS_AFTER_REFUSALS: [u64; 2] = [7, 4];

/// This type stands in for one that has no kernels, so that the rest of a layer can be timed.
const STAND_IN_TYPE: BlockType = BlockType::Q4_0;

/// An open GPU as a [`Device`].
pub struct GpuDevice {
    wgpu: Arc<WgpuDevice>,
    info: DeviceInfo,
    memory_bytes: u64,
    wait_us: OnceLock<f64>,
}

impl GpuDevice {
    /// Offers `memory_bytes` of a GPU to all models together. A GPU that `is_forced` gets every
    /// layer that it can run and hold.
    pub fn new(wgpu: Arc<WgpuDevice>, memory_bytes: u64, is_forced: bool) -> Self {
        let Info { name, driver, features, .. } = wgpu.info();
        let info = DeviceInfo {
            kind: "gpu",
            name: name.clone(),
            fingerprint: format!("{name}, {driver}, {features:?}"),
            pool: if wgpu.info().is_shared() { MemoryPool::Host } else { MemoryPool::Dedicated },
            limit: Some(MemoryLimit { bytes: memory_bytes, flag: "--gpu-memory" }),
            is_forced,
            // A pool takes all of its memory when it is made.
            can_migrate_kv: false,
            is_approximate: true,
            can_be_rank: false,
        };
        Self { wgpu, info, memory_bytes, wait_us: OnceLock::new() }
    }

    fn fault(&self, error: GpuError) -> DeviceError {
        DeviceError::Fault(format!("the GPU {} failed: {error}", self.info.name).into())
    }
}

impl Device for GpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn new_runner(&self, waker: Waker) -> Box<dyn ModelRunner> {
        Box::new(ExecutorRunner::new(Arc::new(Gpu::new(&self.wgpu)), waker))
    }

    fn usable_bytes(&self) -> Result<Option<u64>, DeviceError> {
        let give_up = |why: String| {
            DeviceError::Fault(format!("{why}; restart the node to try it again").into())
        };
        self.wgpu.status().map_err(|error| give_up(error.to_string()))?;
        let Some(held_bytes) = self.wgpu.refused_at_bytes() else {
            return Ok(Some(self.memory_bytes));
        };
        let refusals = self.wgpu.counts().refusals as usize;
        match EIGHTHS_AFTER_REFUSALS.get(refusals.saturating_sub(1)) {
            Some(eighths) => Ok(Some(held_bytes.min(self.memory_bytes) / 8 * eighths)),
            None => Err(give_up(format!("it refused memory {refusals} times"))),
        }
    }

    fn supports_layer(&self, layer: &Layer, kv_type: KvType) -> Result<(), Unsupported> {
        let BlockFormat::Kv(shape) = layer.mixer.exact_state(kv_type.float()).format else {
            return Err(Unsupported::RecurrentLayers);
        };
        let packed = layer.mixer.packing(kv_type).and_then(Result::ok);
        if layer.feed_forward.experts().is_some_and(|experts| experts.count() > MAX_EXPERTS) {
            return Err(Unsupported::ExpertCount);
        }
        kv::supports_exact(shape)?;
        packed.map_or(Ok(()), kv::supports_packed)
    }

    fn supports_weight(&self, shape: WeightShape) -> Result<(), Unsupported> {
        Weight::resident_bytes(shape).map(drop).map_err(|_| Unsupported::WeightType(shape.ty))
    }

    fn footprint(&self, spec: &Spec, max_rows: usize) -> Result<Footprint, DeviceError> {
        let rows = max_rows as u64;
        let hidden_bytes = rows * spec.hidden_size() as u64 * F32_BYTES;
        let cut_bytes = rows * spec.cut_width() as u64 * F32_BYTES;
        let logit_row_bytes = spec.vocabulary_size() as u64 * F32_BYTES;
        let experts = spec.layers.iter().filter_map(|layer| layer.feed_forward.experts());
        let top_k = experts.map(|experts| experts.router.top_k).max().unwrap_or(0);
        let expert_result_bytes = top_k as u64 * hidden_bytes;
        // Buffers are rounded up as they grow, so a step is given half as much again.
        let step_bytes = 3 * rows * activation_bytes_per_token(spec) / 2;
        let mtp_bytes = |mtp: &Mtp| {
            layer_footprint(&mtp.layer).total_bytes()
                + matrix_bytes(&mtp.eh_proj)
                + 8 * hidden_bytes
        };
        Ok(Footprint {
            layers: spec.layers.iter().map(layer_footprint).collect(),
            head_bytes: matrix_bytes(&spec.head.output) + (LOGIT_ROWS as u64 + 1) * logit_row_bytes,
            mtp_bytes: spec.mtp.as_deref().map_or(0, mtp_bytes),
            // The last chunk of weights may be nearly empty.
            scratch_bytes: FIXED_SCRATCH_BYTES + self.wgpu.chunk_bytes() + step_bytes,
            expert_scratch_bytes: step_bytes + 2 * expert_result_bytes,
            host_bytes: FIXED_HOST_BYTES
                + HOST_ACTIVATION_COPIES * cut_bytes
                + HOST_EXPERT_RESULT_COPIES * expert_result_bytes
                + HOST_LOGIT_ROWS * logit_row_bytes,
            split: None,
        })
    }

    /// The products of each of the model's weight types are first compared with the reference's, so
    /// stored times also mean that this driver has passed for this model.
    fn time(&self, spec: &Spec, kv_type: KvType, budget_bytes: u64) -> Result<Timing, DeviceError> {
        let spec = with_stand_ins(spec);
        let in_layers = spec.layers.iter().flat_map(Layer::matrices).map(|usage| usage.matrix);
        let matrices = in_layers.chain([&spec.head.output]);
        for ty in matrices.map(|matrix| matrix.shape.ty).collect::<HashSet<_>>() {
            self.wgpu.check_type(ty).map_err(|error| self.fault(error))?;
        }
        let gpu = Gpu::new(&self.wgpu);
        let timing = Timing::measure(&gpu, &spec, kv_type, budget_bytes);
        gpu.finish().map_err(|error| self.fault(error))?;
        Ok(timing?)
    }

    fn wait_us(&self) -> Result<f64, DeviceError> {
        if let Some(&wait_us) = self.wait_us.get() {
            return Ok(wait_us);
        }
        let measured_us = self.wgpu.measure_wait_us().map_err(|error| self.fault(error))?;
        Ok(*self.wait_us.get_or_init(|| measured_us))
    }
}

/// A matrix that has no kernels is never loaded, and so takes no memory.
fn matrix_bytes(matrix: &Matrix) -> u64 {
    Weight::resident_bytes(matrix.shape).unwrap_or(0)
}

fn layer_footprint(layer: &Layer) -> LayerFootprint {
    let mut footprint = LayerFootprint::new(layer, matrix_bytes);
    // Each vector has a buffer of its own, which may be twice its size.
    footprint.trunk_bytes += layer.vector_bytes;
    footprint
}

/// Copies a spec, and gives the experts and the head a type that has kernels wherever theirs has not.
fn with_stand_ins(spec: &Spec) -> Spec {
    let mut spec = spec.clone();
    let experts = spec.layers.iter_mut().filter_map(|layer| match &mut layer.feed_forward {
        FeedForward::Dense(_) => None,
        FeedForward::Experts(experts) => Some(&mut experts.first),
        FeedForward::DenseAndExperts(both) => Some(&mut both.experts.first),
    });
    let matrices = experts.flat_map(|expert| [&mut expert.gate, &mut expert.up, &mut expert.down]);
    for matrix in matrices.chain([&mut spec.head.output]) {
        if Weight::resident_bytes(matrix.shape).is_err() {
            matrix.shape.ty = STAND_IN_TYPE;
            matrix.tensor.ty = STAND_IN_TYPE;
        }
    }
    spec
}
