//! The CPU as a device.

use std::sync::Arc;

use covey_backend::{Backend, KvType, WeightLayout, WeightShape};
use covey_cpu::Cpu;
use covey_model::{
    LOGIT_ROWS, LoadError, Sampler, Spec, Timing,
    spec::{Layer, Matrix, Mtp},
};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::{
    Device, DeviceError, DeviceInfo, ExecutorRunner, Footprint, LayerFootprint, MemoryPool,
    ModelRunner, Unsupported, Waker, activation_bytes_per_token,
    footprint::F32_BYTES,
    split::{PassBytes, Split},
};

/// This covers the rows that are read at once while loading, partial results, and the unused rest
/// of a huge page.
const FIXED_SCRATCH_BYTES: u64 = 8 << 20;

/// The largest size of one compute thread's own buffers, apart from its packed inputs.
const THREAD_BYTES: u64 = 2 << 20;

/// For a batch, each compute thread packs at most this much of the input for each column of a matrix.
const PACKED_INPUT_BYTES_PER_COLUMN: u64 = 288;

/// A stage may hold this many full steps outside its executor, waiting or on their way out.
const STEPS_IN_TRANSIT: u64 = 6;

/// A machine's CPU. It supports every model, so it runs whatever other devices cannot.
pub struct CpuDevice {
    cpu: Arc<Cpu>,
    info: DeviceInfo,
}

/// Returns the CPU's brand as the system gives it, which may be empty or padded with spaces.
pub fn cpu_brand() -> String {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted);
    system.cpus().first().map_or("", |core| core.brand()).into()
}

impl CpuDevice {
    /// Makes a device of the CPU backend. Every model on the device shares the backend's threads.
    pub fn new(cpu: Cpu) -> Self {
        let info = DeviceInfo {
            kind: "cpu",
            name: "cpu".into(),
            fingerprint: format!("{}, {}, {} threads", cpu_brand(), cpu.isa(), cpu.threads()),
            pool: MemoryPool::Host,
            limit: None,
            is_forced: false,
            can_migrate_kv: true,
            is_approximate: false,
            can_be_rank: true,
        };
        Self { cpu: Arc::new(cpu), info }
    }

    /// Returns the backend that the device computes with.
    pub fn backend(&self) -> &Arc<Cpu> {
        &self.cpu
    }

    /// No other device could take over a weight that the CPU cannot hold, so such a weight makes the
    /// whole model an error.
    fn check_weights(&self, spec: &Spec) -> Result<(), LoadError> {
        let mtp = spec.mtp.as_deref();
        let layers = spec.layers.iter().chain(mtp.map(|mtp| &mtp.layer));
        let in_layers = layers.flat_map(Layer::matrices).map(|usage| usage.matrix);
        for matrix in in_layers.chain([&spec.head.output]).chain(mtp.map(|mtp| &mtp.eh_proj)) {
            if let Err(error) = self.cpu.weight_bytes(matrix.shape) {
                return Err(LoadError::Weight { name: matrix.tensor.name.clone(), error });
            }
        }
        Ok(())
    }
}

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn keep_awake(&self) {
        self.cpu.keep_awake();
    }

    fn supports_layer(&self, _: &Layer, _: KvType) -> Result<(), Unsupported> {
        Ok(())
    }

    fn supports_weight(&self, shape: WeightShape) -> Result<(), Unsupported> {
        self.cpu.weight_bytes(shape).map(drop).map_err(|_| Unsupported::WeightType(shape.ty))
    }

    fn footprint(&self, spec: &Spec, max_rows: usize) -> Result<Footprint, DeviceError> {
        self.check_weights(spec)?;
        let weight_bytes = |shape| self.cpu.weight_bytes(shape).unwrap_or(0);
        let matrix_bytes = |matrix: &Matrix| weight_bytes(matrix.shape);
        let layer_footprint = |layer| LayerFootprint::new(layer, matrix_bytes);
        let mtp_bytes = |mtp: &Mtp| {
            let layer_bytes = LayerFootprint::new(&mtp.layer, matrix_bytes).total_bytes();
            layer_bytes + matrix_bytes(&mtp.eh_proj)
        };
        // Logits exist twice: in the backend's buffer, and in the sampler's copy.
        let logit_bytes =
            2 * (LOGIT_ROWS.min(max_rows) * spec.vocabulary_size()) as u64 * F32_BYTES;
        let pass = PassBytes {
            max_rows,
            layers: max_rows as u64 * activation_bytes_per_token(spec),
            head: spec.head.norm.resident_bytes()
                + logit_bytes
                + Sampler::resident_bytes(spec.vocabulary_size()),
            mtp: ((4 * max_rows + 3) * spec.hidden_size()) as u64 * F32_BYTES,
        };
        let transit_bytes = STEPS_IN_TRANSIT * (max_rows * spec.cut_width()) as u64 * F32_BYTES;
        let matrices = spec.layers.iter().flat_map(Layer::matrices);
        let max_columns = matrices.map(|usage| usage.matrix.shape.columns).max().unwrap_or(0);
        let thread_bytes = THREAD_BYTES + max_columns as u64 * PACKED_INPUT_BYTES_PER_COLUMN;
        Ok(Footprint {
            layers: spec.layers.iter().map(layer_footprint).collect(),
            head_bytes: matrix_bytes(&spec.head.output) + pass.head,
            mtp_bytes: spec.mtp.as_deref().map_or(0, |mtp| mtp_bytes(mtp) + pass.mtp),
            scratch_bytes: FIXED_SCRATCH_BYTES
                + self.cpu.threads() as u64 * thread_bytes
                + pass.layers
                + transit_bytes,
            expert_scratch_bytes: pass.layers,
            host_bytes: 0,
            split: Some(Split::new(spec, pass, &weight_bytes)),
        })
    }

    fn time(&self, spec: &Spec, kv_type: KvType, budget_bytes: u64) -> Result<Timing, DeviceError> {
        Ok(Timing::measure(&*self.cpu, spec, kv_type, budget_bytes)?)
    }

    fn wide(&self) -> Option<Arc<dyn Device>> {
        let fingerprint = format!("{}, wide", self.info.fingerprint);
        let info = DeviceInfo { fingerprint, ..self.info.clone() };
        Some(Arc::new(Self { cpu: Arc::new(self.cpu.with_layout(WeightLayout::Wide)), info }))
    }

    fn new_runner(&self, waker: Waker) -> Box<dyn ModelRunner> {
        Box::new(ExecutorRunner::new(Arc::clone(&self.cpu), waker))
    }
}

#[cfg(test)]
mod tests {
    use covey_cpu::Isa;
    use covey_model::Synthetic;

    use super::*;
    use crate::Profile;

    fn cpu() -> CpuDevice {
        CpuDevice::new(Cpu::new(1, Isa::best()).unwrap())
    }

    fn spec(recipe: &Synthetic) -> Spec {
        Spec::from_header(&recipe.header().unwrap()).unwrap()
    }

    #[test]
    fn every_family_is_supported_sized_and_timed_from_its_header_alone() {
        let cpu = cpu();
        for recipe in Synthetic::every_family() {
            let name = recipe.family.model_type;
            let spec = spec(&recipe);
            let mut profile = Profile::new(&cpu, &spec, KvType::F16, 64).unwrap();
            for (layer, footprint) in spec.layers.iter().zip(&profile.footprint.layers) {
                // Each weight is rounded up to whole panels and pages.
                let weights: usize = layer.matrices().iter().map(|usage| usage.held).sum();
                let most = layer.file_bytes() + layer.vector_bytes + weights as u64 * (16 << 10);
                assert!((layer.file_bytes()..most).contains(&footprint.total_bytes()), "{name}");
            }
            let supported = profile.supported_layers(&spec).unwrap();
            profile.set_timing(&cpu.time(&supported, KvType::F16, 4 << 20).unwrap());
            let layers = profile.layers.iter().map(|layer| layer.time);
            let times = layers.flat_map(|time| [time.decode_us, time.prefill_us]);
            assert!(times.chain([profile.head_us]).all(|us| us > 0.0 && us.is_finite()), "{name}");
        }
    }

    #[test]
    fn a_layer_beyond_the_budget_is_timed_with_fewer_experts_or_refused() {
        let cpu = cpu();
        let spec = spec(&Synthetic::moe());
        let whole = cpu.footprint(&spec, 1).unwrap().layers[0].total_bytes();
        assert!(cpu.time(&spec, KvType::F16, whole * 2 / 3).is_ok());
        let refused = cpu.time(&spec, KvType::F16, whole / 10);
        assert!(matches!(
            refused,
            Err(DeviceError::Load(LoadError::Budget { needed, .. })) if needed < whole
        ));
    }
}
