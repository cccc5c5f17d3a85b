//! What a model is made of, as plain data: an embedding, a list of layers and a head.
//!
//! A spec is built from a GGUF header alone, and every tensor that it names has been found there
//! with the right shape. It says where the weights are, and holds none of them.

mod axis;
mod error;
mod extent;
mod feed_forward;
mod layer;
mod matrix;
mod mixer;
mod norm;
mod rope;
mod shares;
mod split;
mod state;

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) use axis::{Axis, Columns};
use covey_backend::{KvFloat, KvType};
use covey_cache::CacheKind;
pub use error::SpecError;
pub use extent::{Extent, layer_of};
pub use feed_forward::{DenseAndExperts, Experts, FeedForward, Mlp};
pub use layer::{Layer, PerLayerEmbedding, PostNorms, Residual};
pub use matrix::{Matrix, MatrixUse};
pub use mixer::{DeltaNet, GroupedQuery, KeyValues, KvProjections, Latent, Mixer, QueryLora};
pub use norm::Norm;
pub use rope::{LongDivisors, RopeScaling, RopeSpec, Yarn};
pub use shares::{InvalidShares, MAX_RANKS, Rank, Shares, Units};
pub use split::{MatrixCut, RankLimit, RankLimitReason};
pub use state::{BlockFormat, State};

/// The structure of a whole decoder-only model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// The longest sequence that the model was trained on.
    pub trained_context: u32,
    /// The token embedding.
    pub embedding: Embedding,
    /// The decoder layers, of which there is at least one.
    pub layers: Vec<Layer>,
    /// The final norm and the LM head.
    pub head: Head,
    /// The multi-token prediction (MTP) head, if the file has one. It only makes drafts, so the
    /// answer never depends on it.
    pub mtp: Option<Box<Mtp>>,
}

/// An embedding table, with one row for each token.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// The table. It is never loaded: its rows are read from the source as they are needed.
    pub table: Matrix,
    /// The factor on each row.
    pub scale: f32,
}

/// The final norm and the LM head, which turn the last layer's output into logits.
#[derive(Clone, Debug)]
pub struct Head {
    /// The final norm.
    pub norm: Norm,
    /// The LM head, with one row for each token. In a model with tied embeddings, this is the
    /// embedding table.
    pub output: Matrix,
    /// The divisor of the logits.
    pub divisor: f32,
    /// The soft cap that is applied to the logits after the divisor.
    pub soft_cap: Option<f32>,
}

/// A multi-token prediction (MTP) head. From one position's final hidden state and the token that
/// follows it, the head computes a hidden state from which the model's own LM head predicts the
/// token after that.
#[derive(Clone, Debug)]
pub struct Mtp {
    /// The norm of the token's embedding (`enorm`).
    pub embedding_norm: Norm,
    /// The norm of the hidden state, which has already been through the final norm (`hnorm`).
    pub hidden_norm: Norm,
    /// The projection from those two norms' outputs, side by side, to the hidden size.
    pub eh_proj: Matrix,
    /// The head's decoder layer, which has a KV cache of its own.
    pub layer: Layer,
    /// The norm that takes the place of the model's final norm.
    pub norm: Norm,
}

impl Mtp {
    /// The state that the head keeps of a sequence. It is never packed, because the head writes
    /// ahead of the exact tail.
    pub fn state(&self) -> State {
        let state = self.layer.mixer.exact_state(KvFloat::F16);
        // The head's drafts run beyond the span, where only the full group has pages.
        State { kind: CacheKind::Full, ..state }
    }
}

/// One layer's keys and values, which cross a pipeline cut because later layers share them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CrossingKv {
    pub layer: usize,
    /// The number of values in one token's keys, and likewise in its values.
    pub width: usize,
}

impl Spec {
    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.embedding.table.shape.columns
    }

    /// The number of tokens in the vocabulary, which is also the number of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.embedding.table.shape.rows
    }

    /// The number of routed experts in each layer. Across a model, experts are numbered through the
    /// first layer, then through the next, and so on.
    pub fn expert_counts(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.feed_forward.experts().map_or(0, Experts::count))
    }

    /// The bytes that one decode step must read: the weights at their size in the file, and the KV
    /// cache of `cached_tokens` tokens.
    pub fn read_bytes_per_step(&self, cached_tokens: u64, ty: KvType) -> u64 {
        let states = self.states(0..self.layers.len(), ty);
        let kv: u64 = states.map(|(_, state)| cached_tokens * state.size().bytes_per_token()).sum();
        let weights: u64 = self.layers.iter().map(Layer::read_bytes_per_token).sum();
        kv + weights + self.head.output.file_bytes()
    }

    /// The earlier layers whose KV is shared with some of `layers`.
    pub fn kv_sources_to(&self, layers: Range<usize>) -> BTreeSet<usize> {
        let kv_sources =
            self.layers[layers.clone()].iter().filter_map(|layer| layer.mixer.kv_source());
        kv_sources.filter(|&kv_source| kv_source < layers.start).collect()
    }

    /// The states that a stage of `layers` keeps, by layer: its own, and copies of its KV sources'.
    pub fn states(&self, layers: Range<usize>, ty: KvType) -> impl Iterator<Item = (usize, State)> {
        let held = self.kv_sources_to(layers.clone()).into_iter().chain(layers);
        held.flat_map(move |index| {
            self.layers[index].own_states(ty).map(move |state| (index, state))
        })
    }

    /// The [`states`](Self::states) of a stage, followed by that of the MTP head if the stage has
    /// the last layer and `with_mtp` is set. The head counts as one more layer.
    pub fn stage_states(
        &self,
        layers: Range<usize>,
        ty: KvType,
        with_mtp: bool,
    ) -> impl Iterator<Item = (usize, State)> {
        let has_mtp = with_mtp && layers.end == self.layers.len();
        let mtp = if has_mtp { self.mtp.as_deref() } else { None };
        self.states(layers.clone(), ty).chain(mtp.map(|mtp| (layers.end, mtp.state())))
    }

    /// The layers whose shared KV crosses a pipeline cut before `layer`.
    pub(crate) fn crossing(&self, layer: usize) -> Vec<CrossingKv> {
        let crossing = |layer: usize| {
            let width = match self.layers[layer].mixer.exact_state(KvFloat::F16).format {
                BlockFormat::Kv(shape) => shape.heads * shape.key_size,
                BlockFormat::Packed(_) | BlockFormat::Recurrent(_) => 0,
            };
            CrossingKv { layer, width }
        };
        self.kv_sources_to(layer..self.layers.len()).into_iter().map(crossing).collect()
    }

    /// The number of f32 values for each token that cross a pipeline cut before `layer`: the
    /// residual stream and any shared KV.
    pub fn width_before(&self, layer: usize) -> usize {
        self.hidden_size() + self.crossing(layer).iter().map(|kv| 2 * kv.width).sum::<usize>()
    }

    /// The largest [`width_before`](Self::width_before) of any layer.
    pub fn cut_width(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.width_before(layer)).max().unwrap_or(0)
    }
}
