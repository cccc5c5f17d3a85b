//! Which bytes of a file each shard of a model reads.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use covey_formats::{Header, TensorInfo};

use super::{Layer, Matrix, MatrixUse, Rank, Spec};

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
        let reads_table = self.reads_embedding_table(layers.clone());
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
                || is_table && reads_table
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

    /// Lists everything that one rank of a stage of these layers reads: its own rows of each matrix,
    /// and all of the vectors and embedding tables.
    pub fn rank_extents(&self, header: &Header, layers: Range<usize>, rank: &Rank) -> Vec<Extent> {
        if rank.is_alone() || layers.is_empty() {
            return self.shard_extents(header, layers, None);
        }
        let own = self.shard(rank);
        let mut matrices: Vec<_> =
            own.layers[layers.clone()].iter().flat_map(Layer::matrices).collect();
        if layers.end == own.layers.len() {
            let is_tied = own.head.output.tensor.name == own.embedding.table.tensor.name;
            if !(is_tied && self.reads_embedding_table(layers.clone())) {
                matrices.push(MatrixUse::once(&own.head.output));
            }
            if let Some(mtp) = &own.mtp {
                matrices.extend(mtp.layer.matrices());
                matrices.push(MatrixUse::once(&mtp.eh_proj));
            }
        }
        let names = header.tensors.iter().map(|tensor| &tensor.name);
        let indices: HashMap<_, _> = names.zip(0..).collect();
        let mut split = HashSet::new();
        let mut rows = Vec::new();
        for MatrixUse { matrix, held, .. } in matrices {
            let Some(&tensor) = indices.get(&matrix.tensor.name) else { continue };
            split.insert(tensor);
            for index in 0..held {
                rows.extend(matrix.nth(index).byte_runs().map(|bytes| Extent { tensor, bytes }));
            }
        }
        let mut extents = self.stage_extents(header, layers);
        extents.retain(|extent| !split.contains(&extent.tensor));
        extents.append(&mut rows);
        extents
    }

    /// Whether a stage of these layers looks tokens up in the main embedding table.
    fn reads_embedding_table(&self, layers: Range<usize>) -> bool {
        layers.start == 0
            || self.mtp.is_some() && layers.end == self.layers.len()
            || self.layers[layers].iter().any(|layer| layer.per_layer_embedding().is_some())
    }
}

/// Returns the layer that a tensor belongs to, which GGUF gives in its name.
pub fn layer_of(tensor: &TensorInfo) -> Option<usize> {
    tensor.name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
