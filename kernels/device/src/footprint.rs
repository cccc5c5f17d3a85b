//! The memory that a model takes on a device, and the one sum that gives a stage's size.

use std::ops::Range;

use covey_model::{
    Rank, Spec,
    spec::{Layer, Matrix},
};

use crate::split::{LayerSplit, Split};

pub(crate) const F32_BYTES: u64 = size_of::<f32>() as u64;

/// The bytes that a model keeps resident on one device, apart from its KV.
///
/// The planner and the loader both size a stage with [`stage_bytes`](Self::stage_bytes), so a
/// stage that was planned always finds its memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The weights of each layer.
    pub layers: Vec<LayerFootprint>,
    /// What the last stage holds beside its layers: the head, its logits and the sampler.
    pub head_bytes: u64,
    /// What the last stage also holds if it drafts with the model's MTP head.
    pub mtp_bytes: u64,
    /// The buffers that any stage needs for loading and for its largest step.
    pub scratch_bytes: u64,
    /// The further buffers that a stage needs when experts are held apart from their layers. It
    /// then works on two steps at once, or on one of twice the rows.
    pub expert_scratch_bytes: u64,
    /// What a stage also takes of the machine's main memory, for values on their way to and from
    /// the device. It is not part of [`stage_bytes`](Self::stage_bytes).
    pub host_bytes: u64,
    /// How the model divides among ranks, if the device can be one.
    pub split: Option<Split>,
}

/// The bytes of one layer's weights on one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerFootprint {
    /// The size of the trunk, which is all of the layer but its routed experts.
    pub trunk_bytes: u64,
    /// The size of one routed expert.
    pub expert_bytes: u64,
    /// The number of routed experts, which is 0 in a dense layer.
    pub experts: u64,
}

impl Footprint {
    /// Returns what one rank of a tensor group keeps resident, or nothing if the device cannot be
    /// such a rank. A rank's experts are counted in its layers' trunks.
    pub fn of_rank(&self, rank: &Rank) -> Option<Self> {
        if rank.is_alone() {
            return Some(self.clone());
        }
        let split = self.split.as_ref()?;
        let layer = |layer: &LayerSplit| LayerFootprint {
            trunk_bytes: layer.bytes(rank),
            ..LayerFootprint::default()
        };
        Some(Self {
            layers: split.layers.iter().map(layer).collect(),
            head_bytes: split.head.bytes(rank),
            mtp_bytes: split.mtp.bytes(rank),
            scratch_bytes: self.scratch_bytes.saturating_add(split.scratch_bytes),
            expert_scratch_bytes: 0,
            host_bytes: self.host_bytes,
            split: None,
        })
    }

    /// Returns the size of a stage of `layers`, without its KV.
    ///
    /// With `expert_cache_bytes`, the routed experts are held apart from their layers, in that much
    /// memory. An expert worker is sized as such a stage with no layers. The sum saturates, because
    /// its terms may come from a peer.
    pub fn stage_bytes(
        &self,
        layers: Range<usize>,
        with_mtp: bool,
        expert_cache_bytes: Option<u64>,
    ) -> u64 {
        let mut bytes = self.scratch_bytes;
        let mut add = |more: u64| bytes = bytes.saturating_add(more);
        if !layers.is_empty() && layers.end == self.layers.len() {
            add(self.head_bytes);
            if with_mtp {
                add(self.mtp_bytes);
            }
        }
        let held = self.layers.get(layers).unwrap_or_default();
        match expert_cache_bytes {
            Some(cache_bytes) => {
                held.iter().for_each(|layer| add(layer.trunk_bytes));
                add(cache_bytes);
                add(self.expert_scratch_bytes);
            }
            None => held.iter().for_each(|layer| add(layer.total_bytes())),
        }
        bytes
    }
}

impl LayerFootprint {
    /// Sizes a layer on a device that keeps each matrix in `matrix_bytes`.
    pub fn new(layer: &Layer, matrix_bytes: impl Fn(&Matrix) -> u64) -> Self {
        let matrices = layer.matrices();
        let each = matrices.iter().map(|usage| matrix_bytes(usage.matrix) * usage.held as u64);
        let total_bytes = layer.vector_bytes + each.sum::<u64>();
        let expert_bytes = expert_matrices(layer).map(&matrix_bytes).sum();
        let experts = layer.feed_forward.experts().map_or(0, |experts| experts.count() as u64);
        Self { trunk_bytes: total_bytes - expert_bytes * experts, expert_bytes, experts }
    }

    /// Returns the size of the layer with all of its experts.
    pub fn total_bytes(&self) -> u64 {
        self.trunk_bytes.saturating_add(self.expert_bytes.saturating_mul(self.experts))
    }
}

/// Returns an upper bound on the bytes that each token of a step takes in the generic executor's
/// buffers.
pub fn activation_bytes_per_token(spec: &Spec) -> u64 {
    let widest_layer = spec.layers.iter().map(activation_columns).max().unwrap_or(0);
    // The residual stream has normed, gathered and spare forms, and there is a cut on either side.
    (6 * spec.hidden_size() + 2 * spec.cut_width() + widest_layer) as u64 * F32_BYTES
}

/// Counts one token's values inside a layer: every product, the mixer's products again after a norm
/// or RoPE, and a quantized copy of the widest input.
fn activation_columns(layer: &Layer) -> usize {
    let matrices = [layer.matrices(), layer.mixer.matrices()].concat();
    let products = matrices.iter().map(|usage| usage.matrix.shape.rows * usage.read);
    let inputs = matrices.iter().map(|usage| usage.matrix.shape.columns * usage.read);
    products.sum::<usize>() + inputs.max().unwrap_or(0)
}

/// Lists the matrices of a layer's first routed expert. The other experts have the same shapes.
pub(crate) fn expert_matrices(layer: &Layer) -> impl Iterator<Item = &Matrix> {
    layer.feed_forward.experts().into_iter().flat_map(|experts| experts.first.matrices())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_holds_its_layers_and_the_head_only_if_it_is_the_last() {
        let footprint = Footprint {
            layers: vec![LayerFootprint { trunk_bytes: 1, expert_bytes: 5, experts: 2 }; 3],
            head_bytes: 100,
            mtp_bytes: 1000,
            scratch_bytes: 10_000,
            expert_scratch_bytes: 20_000,
            host_bytes: 7,
            split: None,
        };
        assert_eq!(footprint.stage_bytes(0..2, true, None), 10_022);
        assert_eq!(footprint.stage_bytes(2..3, false, None), 10_111);
        assert_eq!(footprint.stage_bytes(2..3, true, None), 11_111);
        assert_eq!(footprint.stage_bytes(0..2, false, Some(50)), 30_052);
        assert_eq!(footprint.stage_bytes(0..0, true, Some(50)), 30_050);
        assert_eq!(footprint.stage_bytes(0..3, true, Some(u64::MAX)), u64::MAX);
    }
}
