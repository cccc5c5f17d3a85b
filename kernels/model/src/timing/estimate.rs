//! Estimates a model's times on a CPU of which only the memory bandwidth and the int8 peak are known.
//! Each piece of work takes as long as its reading or its arithmetic, whichever is longer.

use covey_backend::{Backend, KvType, WeightLayout};

use super::rates::{self, BANDWIDTH_SHARE};
use super::runs::{CHUNK_ROWS, DepthTime, LayerTime};
use crate::spec::{BlockFormat, Layer, Matrix, Mixer};

/// The best rates that a CPU's cores reach together.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The memory bandwidth.
    pub read_bytes_per_second: f64,
    /// The rate of integer dot products. A multiply-add counts as two operations.
    pub int8_operations_per_second: f64,
}

/// Returns the operations that take one token through a matrix.
pub fn matrix_operations(matrix: &Matrix) -> f64 {
    2.0 * (matrix.shape.rows * matrix.shape.columns) as f64
}

/// Returns the operations with which one token attends to one earlier token.
pub fn attention_operations(mixer: &Mixer) -> f64 {
    match (mixer.attention(), mixer.exact_state(KvType::F16.float()).format) {
        (Some(attention), BlockFormat::Kv(shape)) => {
            2.0 * (attention.heads * (shape.key_size + shape.value_size)) as f64
        }
        _ => 0.0,
    }
}

pub(super) struct Estimator<'a, B> {
    pub backend: &'a B,
    pub layout: WeightLayout,
    pub kv_type: KvType,
    pub limits: Limits,
}

impl<B: Backend> Estimator<'_, B> {
    pub fn layer(&self, layer: &Layer) -> LayerTime {
        let mut time =
            LayerTime { per_cached_token: self.depth(&layer.mixer), ..Default::default() };
        for usage in layer.matrices() {
            let rate = rates::of_weights(usage.matrix.shape.ty, self.layout);
            let lone_us = self.decode_us(usage.matrix);
            let batched_us = self.compute_us(matrix_operations(usage.matrix), rate.prefill);
            // An expert gets few rows of a chunk, and the first of them pays for reading it.
            let rows = ((CHUNK_ROWS * usage.read) as f64 / usage.held as f64).max(1.0);
            time.decode_us += usage.read as f64 * lone_us.max(batched_us);
            time.prefill_us +=
                usage.read as f64 * (batched_us + (lone_us - batched_us).max(0.0) / rows);
        }
        time
    }

    pub fn decode_us(&self, matrix: &Matrix) -> f64 {
        let bytes = self.backend.weight_bytes(matrix.shape).unwrap_or(matrix.file_bytes());
        let rate = rates::of_weights(matrix.shape.ty, self.layout);
        self.read_us(bytes).max(self.compute_us(matrix_operations(matrix), rate.decode))
    }

    fn depth(&self, mixer: &Mixer) -> DepthTime {
        let operations = attention_operations(mixer);
        let bytes = mixer.states(self.kv_type).map(|state| state.size().bytes_per_token()).sum();
        let is_packed = matches!(mixer.packing(self.kv_type), Some(Ok(_)));
        let rate = if is_packed { rates::PACKED_ATTENTION } else { rates::FLOAT_ATTENTION };
        // The rate of decode is that of a few query heads for each KV head. Where there are many, as in
        // latent attention, they share the work of unpacking the KV as a batch's rows do.
        let sharing = match (mixer.attention(), mixer.exact_state(self.kv_type.float()).format) {
            (Some(attention), BlockFormat::Kv(shape)) => (attention.heads / shape.heads) as f64,
            _ => 1.0,
        };
        let prefill_us = self.compute_us(operations, rate.prefill);
        let unpacking_us = (self.compute_us(operations, rate.decode) - prefill_us).max(0.0);
        let decode_us = prefill_us + unpacking_us * rates::HEADS_FOR_A_KV_HEAD / sharing;
        DepthTime { decode_us: decode_us.max(self.read_us(bytes)), prefill_us }
    }

    fn read_us(&self, bytes: u64) -> f64 {
        1e6 * bytes as f64 / (BANDWIDTH_SHARE * self.limits.read_bytes_per_second)
    }

    fn compute_us(&self, operations: f64, share_of_peak: f64) -> f64 {
        1e6 * operations / (share_of_peak * self.limits.int8_operations_per_second)
    }
}
