//! The profiler: what a device can run of a model, and what that costs it in memory and time.

use std::{ops::Range, ptr};

use covey_backend::KvType;
use covey_model::{
    LayerTime, Spec, Timing,
    spec::{Layer, Matrix, Mtp},
};

use crate::{Device, DeviceError, Footprint, Unsupported, footprint::expert_matrices};

/// What one model costs on one device.
///
/// A profile is made in two moves, because times are slow to measure and worth storing.
/// [`new`](Self::new) asks the device for its kernels and sizes. The caller then has the device time
/// [`supported_layers`](Self::supported_layers), or reads those times from a file, and passes them to
/// [`set_timing`](Self::set_timing).
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The model's sizes on the device.
    pub footprint: Footprint,
    /// What the device can run of each layer, and how fast.
    pub layers: Vec<LayerProfile>,
    /// Whether the device can run the head, which the last stage must.
    pub head: Result<(), Unsupported>,
    /// Whether the device can run the MTP head. This is absent if the model has none.
    pub mtp: Option<Result<(), Unsupported>>,
    /// The time to compute one row of logits and sample a token from it.
    pub head_us: f64,
}

/// What a device can run of one layer, and how fast.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerProfile {
    /// Whether the device can run the trunk, which is all of the layer but its routed experts.
    pub trunk: Result<(), Unsupported>,
    /// Whether the device can run the routed experts too. If not, another device may hold them.
    pub experts: Result<(), Unsupported>,
    /// The layer's times, which are zero until they are set and wherever the trunk is unsupported.
    pub time: LayerTime,
}

impl Profile {
    /// Asks a device what it supports of a model, and sizes the model for steps of up to `max_rows`
    /// tokens. This does not block.
    ///
    /// # Errors
    ///
    /// Fails as [`Device::footprint`] does.
    pub fn new(
        device: &dyn Device,
        spec: &Spec,
        kv_type: KvType,
        max_rows: usize,
    ) -> Result<Self, DeviceError> {
        let layer_profile = |layer| LayerProfile {
            trunk: supports_trunk(device, layer, kv_type),
            experts: supports_weights(device, expert_matrices(layer)),
            time: LayerTime::default(),
        };
        Ok(Self {
            footprint: device.footprint(spec, max_rows)?,
            layers: spec.layers.iter().map(layer_profile).collect(),
            head: device.supports_weight(spec.head.output.shape),
            mtp: spec.mtp.as_deref().map(|mtp| supports_mtp(device, mtp)),
            head_us: 0.0,
        })
    }

    /// Returns a model of only those layers of `spec` that the device can run, for
    /// [`Device::time`]. There is none if the device can run no layer.
    pub fn supported_layers(&self, spec: &Spec) -> Option<Spec> {
        let mut supported = spec.clone();
        let mut profiles = self.layers.iter();
        supported.layers.retain(|_| profiles.next().is_some_and(|layer| layer.trunk.is_ok()));
        (!supported.layers.is_empty()).then_some(supported)
    }

    /// Takes the times of the [`supported_layers`](Self::supported_layers).
    pub fn set_timing(&mut self, timing: &Timing) {
        let supported = self.layers.iter_mut().filter(|layer| layer.trunk.is_ok());
        for (layer, &time) in supported.zip(&timing.layers) {
            layer.time = time;
        }
        self.head_us = timing.head_us;
    }

    /// Checks that the device can run a stage of `layers`, which includes the head if it is the last.
    /// The routed experts count only if the stage holds them in its layers.
    ///
    /// # Errors
    ///
    /// Names the first thing that the device lacks.
    pub fn supports_stage(
        &self,
        layers: Range<usize>,
        with_mtp: bool,
        with_experts: bool,
    ) -> Result<(), Unsupported> {
        let is_last = !layers.is_empty() && layers.end == self.layers.len();
        for layer in self.layers.get(layers).unwrap_or_default() {
            layer.trunk?;
            if with_experts {
                layer.experts?;
            }
        }
        if is_last {
            self.head?;
            if with_mtp && let Some(mtp) = self.mtp {
                mtp?;
            }
        }
        Ok(())
    }

    /// Says whether the device could still run all of its layers if their KV had another type.
    pub fn supports_kv_type(&self, device: &dyn Device, spec: &Spec, kv_type: KvType) -> bool {
        spec.layers.iter().zip(&self.layers).all(|(layer, profile)| {
            profile.trunk.is_err() || device.supports_layer(layer, kv_type).is_ok()
        })
    }
}

fn supports_trunk(device: &dyn Device, layer: &Layer, kv_type: KvType) -> Result<(), Unsupported> {
    device.supports_layer(layer, kv_type)?;
    let is_expert = |matrix| expert_matrices(layer).any(|expert| ptr::eq(expert, matrix));
    let matrices = layer.matrices().into_iter().map(|usage| usage.matrix);
    supports_weights(device, matrices.filter(|&matrix| !is_expert(matrix)))
}

/// An MTP head always keeps its experts in its layer, and its KV in f16.
fn supports_mtp(device: &dyn Device, mtp: &Mtp) -> Result<(), Unsupported> {
    supports_trunk(device, &mtp.layer, KvType::F16)?;
    supports_weights(device, expert_matrices(&mtp.layer).chain([&mtp.eh_proj]))
}

fn supports_weights<'a>(
    device: &dyn Device,
    mut matrices: impl Iterator<Item = &'a Matrix>,
) -> Result<(), Unsupported> {
    matrices.try_for_each(|matrix| device.supports_weight(matrix.shape))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_is_refused_only_for_the_parts_that_it_would_hold() {
        let whole = LayerProfile { trunk: Ok(()), experts: Ok(()), time: LayerTime::default() };
        let mut profile = Profile {
            footprint: Footprint::default(),
            layers: vec![
                LayerProfile { trunk: Err(Unsupported::RecurrentLayers), ..whole },
                LayerProfile { experts: Err(Unsupported::ExpertCount), ..whole },
                whole,
            ],
            head: Ok(()),
            mtp: Some(Err(Unsupported::LatentAttention)),
            head_us: 0.0,
        };
        assert_eq!(profile.supports_stage(0..2, false, false), Err(Unsupported::RecurrentLayers));
        assert_eq!(profile.supports_stage(1..3, false, true), Err(Unsupported::ExpertCount));
        assert_eq!(profile.supports_stage(1..3, false, false), Ok(()));
        assert_eq!(profile.supports_stage(2..3, true, true), Err(Unsupported::LatentAttention));
        profile.head = Err(Unsupported::HeadSize);
        assert_eq!(profile.supports_stage(2..3, false, true), Err(Unsupported::HeadSize));
        assert_eq!(profile.supports_stage(1..2, true, false), Ok(()));
    }
}
