//! What a model is made of, as plain data: an embedding, a list of layers and a head.
//!
//! A spec comes from a header alone, and every tensor that it names has been found with the right
//! shape. It says where weights are and holds none.

mod error;
mod extent;
mod feed_forward;
mod layer;
mod matrix;
mod mixer;
mod reader;
mod rope;
mod state;

use std::collections::BTreeSet;
use std::ops::Range;

use covey_backend::{KvFloat, KvType};
use covey_cache::CacheKind;
use covey_formats::Header;
pub use error::SpecError;
pub use extent::{Extent, layer_of};
pub use feed_forward::{DenseAndExperts, Experts, FeedForward, Mlp};
pub use layer::{Layer, MatrixUse, Norm, PerLayerEmbedding, PostNorms, Residual};
pub use matrix::Matrix;
pub use mixer::{DeltaNet, GroupedQuery, KeyValues, KvProjections, Latent, Mixer};
pub(crate) use reader::{Invention, LayerReader, Reader};
pub use rope::{RopeScaling, RopeSpec, Yarn};
pub use state::{BlockFormat, State};

use crate::families::Family;

/// A whole model.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// The longest sequence that the model was trained on.
    pub trained_context: u32,
    /// Tokens to activations.
    pub embedding: Embedding,
    /// At least one.
    pub layers: Vec<Layer>,
    /// Activations to logits.
    pub head: Head,
    /// Drafts further tokens. The answer never depends on it.
    pub mtp: Option<Box<Mtp>>,
}

/// A table with one row a token.
#[derive(Clone, Debug)]
pub struct Embedding {
    /// Its rows are read from the source as they are needed.
    pub table: Matrix,
    /// Multiplies each row.
    pub scale: f32,
}

/// What follows the last layer.
#[derive(Clone, Debug)]
pub struct Head {
    /// Applied first.
    pub norm: Norm,
    /// One row a token. In a tied model this is the embedding's table.
    pub output: Matrix,
    /// Divides the logits.
    pub divisor: f32,
    /// The logits are then squeezed to within this.
    pub soft_cap: Option<f32>,
}

/// A multi-token prediction head. From one position's last state and the token that follows, it gives
/// a state from which the model's own output matrix predicts the token after that.
#[derive(Clone, Debug)]
pub struct Mtp {
    /// Applied to the token's embedding.
    pub embedding_norm: Norm,
    /// Applied to the state, which has had the final norm.
    pub hidden_norm: Norm,
    /// From those two, side by side, to the hidden size.
    pub eh_proj: Matrix,
    /// It attends over its own KV.
    pub layer: Layer,
    /// In place of the final norm.
    pub norm: Norm,
}

impl Mtp {
    /// What it remembers of a sequence. It is never packed, because it writes ahead of the tail.
    pub fn state(&self) -> State {
        let state = self.layer.mixer.exact_state(KvFloat::F16);
        // Its drafts run beyond the span, where only the full group has pages.
        State { kind: CacheKind::Full, ..state }
    }
}

impl Spec {
    /// Reads a header, and refuses by name whatever the executor could not run as its makers meant.
    pub fn from_header(header: &Header) -> Result<Self, SpecError> {
        if let Some(kind) = header.metadata.optional::<&str>("general.type")?
            && kind != "model"
        {
            return Err(SpecError::NotAModel(kind.to_owned()));
        }
        let family = Family::named(header.metadata.required("general.architecture")?)?;
        let reader = Reader::new(family, header);
        let spec = (family.spec)(&reader)?;
        reader.refuse_unused()?;
        Ok(spec)
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.embedding.table.shape.columns
    }

    /// The number of tokens, and of logits in a row.
    pub fn vocabulary_size(&self) -> usize {
        self.embedding.table.shape.rows
    }

    /// Each layer's routed experts, which are numbered through one layer and then the next.
    pub fn expert_counts(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.feed_forward.experts().map_or(0, Experts::count))
    }

    /// The bytes that a step of decoding must read: the weights as the file has them, and the cache
    /// of so many tokens.
    pub fn read_bytes_per_step(&self, cached_tokens: u64, ty: KvType) -> u64 {
        let states = self.states(0..self.layers.len(), ty);
        let kv: u64 = states.map(|(_, state)| cached_tokens * state.size().bytes_per_token()).sum();
        let weights: u64 = self.layers.iter().map(Layer::read_bytes_per_token).sum();
        kv + weights + self.head.output.file_bytes()
    }

    /// The earlier layers whose keys and values some of `layers` read.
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

    /// The same, and after the last layer's that of the MTP head, if the stage is to hold that.
    pub fn stage_states(
        &self,
        layers: Range<usize>,
        ty: KvType,
        with_mtp: bool,
    ) -> impl Iterator<Item = (usize, State)> {
        let mtp = self.mtp.as_deref().filter(|_| with_mtp && layers.end == self.layers.len());
        self.states(layers.clone(), ty).chain(mtp.map(|mtp| (layers.end, mtp.state())))
    }

    /// The layers whose keys and values cross the cut before `layer`, with the width of a row of
    /// either.
    pub(crate) fn crossing(&self, layer: usize) -> Vec<(usize, usize)> {
        let width = |kv_source: usize| match self.layers[kv_source]
            .mixer
            .exact_state(KvFloat::F16)
            .format
        {
            BlockFormat::Kv(shape) => (kv_source, shape.heads * shape.key_size),
            BlockFormat::Packed(_) | BlockFormat::Recurrent(_) => (kv_source, 0),
        };
        self.kv_sources_to(layer..self.layers.len()).into_iter().map(width).collect()
    }

    /// The f32 values of one token that cross the cut before `layer`.
    pub fn width_before(&self, layer: usize) -> usize {
        self.hidden_size() + self.crossing(layer).iter().map(|(_, width)| 2 * width).sum::<usize>()
    }

    /// The same, at the widest cut.
    pub fn cut_width(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.width_before(layer)).max().unwrap_or(0)
    }
}
