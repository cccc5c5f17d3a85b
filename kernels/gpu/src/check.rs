//! The comparison with the scalar reference that a device must pass before it is trusted.

use std::sync::Arc;

use covey_backend::{
    Attention, Backend, Codec, Gating, KvFloat, KvType, RopeStyle, Router, Scalar, WeightShape,
};
use covey_formats::BlockType;

use crate::cases::{AttentionCase, Case, LayerCase, error};
use crate::{Adapter, Features, Gpu, GpuError, Info, Kind, Options, WgpuDevice, adapters};

/// The largest error allowed, as a share of the largest value. A sound GPU may round a few
/// activations to another int8 code, which stays far below this, and a wrong kernel is far above
/// it.
const TOLERANCE: f32 = 0.01;

/// The check's chunks are so small that some of its weights are split.
const CHUNK_BYTES: u64 = 32 << 10;

/// Opens and checks every GPU, within the memory that `memory_bytes` gives it, or says why it is
/// left out. A software renderer is listed only if it is accepted and nothing else works.
pub fn open_all(
    accepts_software: bool,
    memory_bytes: impl Fn(&Info) -> u64,
) -> Vec<(Info, Result<Arc<WgpuDevice>, GpuError>)> {
    let mut all = Vec::<(Info, Result<_, _>)>::new();
    for adapter in adapters() {
        let is_needed = accepts_software && all.iter().all(|(_, device)| device.is_err());
        if adapter.info.kind != Kind::Software || is_needed {
            let device = adapter.open_checked(memory_bytes(&adapter.info));
            all.push((adapter.info, device));
        }
    }
    all
}

impl Adapter {
    /// Opens the adapter and checks its results. An adapter that fails with its optional features
    /// is tried again without them.
    ///
    /// # Errors
    ///
    /// Fails with the reason why the adapter must be left out.
    pub fn open_checked(&self, memory_bytes: u64) -> Result<Arc<WgpuDevice>, GpuError> {
        let open = |options| self.open(options).and_then(|device| device.check().map(|()| device));
        let options = self.options(memory_bytes);
        open(options).or_else(|error| {
            let plain = open(Options { features: Features::default(), ..options })?;
            tracing::warn!(
                "{} runs without subgroups, f16 and int8 dot products, because with them {error}",
                self.info.name
            );
            Ok(plain)
        })
    }
}

impl WgpuDevice {
    /// Compares each kind of kernel with the CPU's on a small case.
    ///
    /// # Errors
    ///
    /// Fails at the first kernel that differs or cannot run.
    pub fn check(self: &Arc<Self>) -> Result<(), GpuError> {
        let shape = WeightShape { ty: BlockType::Q8_0, rows: 96, columns: 64 };
        let router = Router::plain(2, Gating::Softmax);
        let attention = AttentionCase {
            attention: Attention {
                window: Some(300),
                soft_cap: Some(5.0),
                ..Attention::plain(4, 0.5)
            },
            kv_heads: 2,
            head_size: 64,
            ty: KvType::Packed([Codec::Q8_0; 2]),
            has_sinks: true,
            spans: vec![(382, 5), (7, 1)],
        };
        self.compare("norm, rope or activation", &Case::Rows(3, 132))?;
        self.check_type(shape.ty)?;
        self.compare("routing", &Case::Experts { router, experts: 4, shape, rows: 12 })?;
        self.compare("attention", &Case::Attention(attention))?;
        let style = RopeStyle::Neox;
        let layer = LayerCase { rows: 2, head_size: 64, style, pairs: 32, kv: KvFloat::F16 };
        self.compare("whole layer", &Case::Layer(layer))
    }

    /// Checks the matrix products of one weight type, since each type has kernels of its own.
    ///
    /// # Errors
    ///
    /// Fails as [`check`](Self::check) does.
    pub fn check_type(self: &Arc<Self>, ty: BlockType) -> Result<(), GpuError> {
        let name = format!("{ty} product");
        let shape = WeightShape { ty, rows: 70, columns: 256 };
        [1, 9, 17]
            .into_iter()
            .try_for_each(|tokens| self.compare(&name, &Case::Product(shape, tokens)))
    }

    fn compare(self: &Arc<Self>, kernel: &str, case: &Case) -> Result<(), GpuError> {
        let gpu = Gpu::with_chunks(self, CHUNK_BYTES);
        let found = results(case, &gpu);
        gpu.finish()?;
        judge(kernel, &found?, &results(case, &Scalar)?)
    }
}

fn results(case: &Case, backend: &impl Backend) -> Result<Vec<Vec<f32>>, GpuError> {
    case.run(backend).map_err(|error| GpuError::Unusable(error.to_string()))
}

fn judge(kernel: &str, found: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<(), GpuError> {
    match error(found, expected) {
        ..=TOLERANCE => Ok(()),
        error => Err(GpuError::Disagrees { kernel: kernel.into(), error }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_value_or_a_nan_is_a_disagreement_and_rounding_is_not() {
        let expected = Case::Rows(3, 132).run(&Scalar).unwrap();
        let with = |change: fn(f32) -> f32| {
            let mut found = expected.clone();
            found[4][7] = change(found[4][7]);
            judge("norm", &found, &expected)
        };
        assert_eq!(with(|value| value * 1.0001), Ok(()));
        for change in [|value| value + 0.1, |_| f32::NAN, |_| f32::NEG_INFINITY] {
            assert!(matches!(with(change), Err(GpuError::Disagrees { .. })));
        }
    }
}
