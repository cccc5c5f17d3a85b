//! Which bytes of a file each part of a model reads.

use std::collections::HashSet;
use std::ops::Range;

use covey_formats::{Header, TensorInfo};

use super::{Matrix, Spec};

/// Some bytes of the tensor at this place in the header.
pub type Extent = (usize, Range<u64>);

impl Spec {
    /// All that a stage of these layers reads, but for their routed experts.
    pub fn stage_extents(&self, header: &Header, layers: Range<usize>) -> Vec<Extent> {
        if layers.is_empty() {
            return Vec::new();
        }
        let own = &self.layers[layers.clone()];
        let has_per_layer_embedding = own.iter().any(|layer| layer.per_layer_embedding().is_some());
        let has_mtp = self.mtp.is_some() && layers.end == self.layers.len();
        let is_of = |tensor: &TensorInfo, matrix: &Matrix| tensor.name == matrix.tensor.name;
        let is_read = |tensor: &TensorInfo| {
            if tensor.is_outside_text_model() {
                return false;
            }
            if let Some(layer) = layer_of(tensor) {
                if layer >= self.layers.len() {
                    // A file may repeat the two tables there.
                    let is_copy = ["embed_tokens", "shared_head_head"]
                        .iter()
                        .any(|it| tensor.name.contains(it));
                    return has_mtp && layer == self.layers.len() && !is_copy;
                }
                let experts = || self.layers[layer].feed_forward.experts();
                let is_routed =
                    |it: &super::Experts| it.first.matrices().iter().any(|it| is_of(tensor, it));
                return layers.contains(&layer) && !experts().is_some_and(is_routed);
            }
            let is_table = is_of(tensor, &self.embedding.table);
            let is_head = is_of(tensor, &self.head.output);
            // What belongs to no one layer, and is neither of these, is read by any that needs it.
            !(is_table || is_head)
                || is_table && (layers.start == 0 || has_per_layer_embedding || has_mtp)
                || is_head && layers.end == self.layers.len()
        };
        let read = header.tensors.iter().enumerate().filter(|(_, tensor)| is_read(tensor));
        read.map(|(index, tensor)| (index, 0..tensor.bytes())).collect()
    }

    /// The same with routed experts: those of the stage's layers, or else those with these numbers.
    pub fn shard_extents(
        &self,
        header: &Header,
        layers: Range<usize>,
        experts: Option<&[u32]>,
    ) -> Vec<Extent> {
        let mut extents = self.stage_extents(header, layers.clone());
        let mut numbers = 0..0;
        let listed: Option<HashSet<_>> =
            experts.map(|it| it.iter().map(|&it| it as usize).collect());
        for (index, layer) in self.layers.iter().enumerate() {
            let Some(stack) = layer.feed_forward.experts() else { continue };
            numbers = numbers.end..numbers.end + stack.count();
            let is_held = |number: &usize| {
                listed.as_ref().map_or(layers.contains(&index), |it| it.contains(number))
            };
            for first in stack.first.matrices() {
                let Some(tensor) =
                    header.tensors.iter().position(|it| it.name == first.tensor.name)
                else {
                    continue;
                };
                for number in numbers.clone().filter(is_held) {
                    extents.extend(
                        first.nth(number - numbers.start).byte_runs().map(|bytes| (tensor, bytes)),
                    );
                }
            }
        }
        extents
    }
}

/// The layer that a tensor belongs to, which GGUF gives in its name.
pub fn layer_of(tensor: &TensorInfo) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
