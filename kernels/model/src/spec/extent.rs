//! Which bytes of a file each shard of a model reads.

use std::collections::HashSet;
use std::ops::Range;

use covey_formats::{Header, TensorInfo};

use super::{Matrix, Spec};

/// A range of one tensor's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The tensor's index in the header.
    pub tensor: usize,
    /// The range within the tensor.
    pub bytes: Range<u64>,
}

impl Spec {
    /// Lists everything that a stage of these layers reads, except their routed experts.
    pub fn stage_extents(&self, header: &Header, layers: Range<usize>) -> Vec<Extent> {
        if layers.is_empty() {
            return Vec::new();
        }
        let stage_layers = &self.layers[layers.clone()];
        let has_per_layer_embedding =
            stage_layers.iter().any(|layer| layer.per_layer_embedding().is_some());
        let has_mtp = self.mtp.is_some() && layers.end == self.layers.len();
        let is_of = |tensor: &TensorInfo, matrix: &Matrix| tensor.name == matrix.tensor.name;
        let is_read = |tensor: &TensorInfo| {
            if tensor.is_outside_text_model() {
                return false;
            }
            if let Some(layer) = layer_of(tensor) {
                if layer >= self.layers.len() {
                    // A file may repeat the embedding table and the LM head in its MTP block.
                    let is_copy = ["embed_tokens", "shared_head_head"]
                        .iter()
                        .any(|part| tensor.name.contains(part));
                    return has_mtp && layer == self.layers.len() && !is_copy;
                }
                let routed = self.layers[layer].feed_forward.experts();
                let is_routed = |experts: &super::Experts| {
                    experts.first.matrices().iter().any(|matrix| is_of(tensor, matrix))
                };
                return layers.contains(&layer) && !routed.is_some_and(is_routed);
            }
            let is_table = is_of(tensor, &self.embedding.table);
            let is_head = is_of(tensor, &self.head.output);
            // Every stage reads the other tensors that belong to no layer, since any may need them.
            !(is_table || is_head)
                || is_table && (layers.start == 0 || has_per_layer_embedding || has_mtp)
                || is_head && layers.end == self.layers.len()
        };
        let read = header.tensors.iter().enumerate().filter(|(_, tensor)| is_read(tensor));
        read.map(|(index, tensor)| Extent { tensor: index, bytes: 0..tensor.bytes() }).collect()
    }

    /// Lists what [`stage_extents`](Self::stage_extents) does, and routed experts too: those with
    /// the numbers in `experts`, or else all those of `layers`.
    pub fn shard_extents(
        &self,
        header: &Header,
        layers: Range<usize>,
        experts: Option<&[u32]>,
    ) -> Vec<Extent> {
        let mut extents = self.stage_extents(header, layers.clone());
        let mut numbers = 0..0;
        let listed: Option<HashSet<_>> =
            experts.map(|experts| experts.iter().map(|&expert| expert as usize).collect());
        for (index, layer) in self.layers.iter().enumerate() {
            let Some(stack) = layer.feed_forward.experts() else { continue };
            numbers = numbers.end..numbers.end + stack.count();
            let is_held = |number: &usize| {
                listed.as_ref().map_or(layers.contains(&index), |listed| listed.contains(number))
            };
            for first in stack.first.matrices() {
                let Some(tensor) =
                    header.tensors.iter().position(|tensor| tensor.name == first.tensor.name)
                else {
                    continue;
                };
                for number in numbers.clone().filter(is_held) {
                    extents.extend(
                        first
                            .nth(number - numbers.start)
                            .byte_runs()
                            .map(|bytes| Extent { tensor, bytes }),
                    );
                }
            }
        }
        extents
    }
}

/// Returns the layer that a tensor belongs to, which GGUF gives in its name.
pub fn layer_of(tensor: &TensorInfo) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
