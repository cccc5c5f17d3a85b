//! One decoder layer, composed of a choice for each of its parts.

use covey_backend::{Activation, KvType};
use covey_formats::TensorInfo;

use super::{Embedding, FeedForward, Matrix, MatrixUse, Mixer, Norm, State};

/// A decoder layer: a token mixer, which looks at other tokens, and then a feed-forward part, which
/// does not.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The norm of the mixer's input (`input_layernorm`).
    pub mixer_norm: Norm,
    /// The attention or recurrence, which is the only part that keeps state.
    pub mixer: Mixer,
    /// The norm of the feed-forward part's input.
    pub feed_forward_norm: Norm,
    /// The MLP or mixture of experts.
    pub feed_forward: FeedForward,
    /// How the two parts' outputs join the residual stream.
    pub residual: Residual,
    /// The size of the layer's gains, biases and other small parameters, once they are loaded.
    pub vector_bytes: u64,
}

/// How a part's output joins the residual stream.
#[derive(Clone, Debug)]
pub enum Residual {
    /// The pre-norm form, `x + scale * part(norm(x))`.
    Add {
        /// The residual scale, which is 1 in most families.
        scale: f32,
    },
    /// Gemma's sandwich form, `x + norm(part(norm(x)))`.
    PostNorm(Box<PostNorms>),
}

/// What follows the parts of a layer that has norms on both sides of them.
#[derive(Clone, Debug)]
pub struct PostNorms {
    /// The norm of the mixer's output.
    pub mixer: Norm,
    /// The norm of the feed-forward part's output.
    pub feed_forward: Norm,
    /// The per-layer embedding, which is a third part of the layer.
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    /// A single learned value, which multiplies the residual stream at the end of the layer.
    pub scale: Option<TensorInfo>,
}

/// A per-layer embedding (PLE) of the token, gated by the residual stream. Any stage can compute it
/// from the token's id, so it adds nothing to what crosses a pipeline cut.
#[derive(Clone, Debug)]
pub struct PerLayerEmbedding {
    /// This layer's columns of the per-layer embedding table.
    pub embedding: Embedding,
    /// The projection from the model's main embedding to the same size.
    pub projection: Matrix,
    /// The norm of that projection. Its output is added to the table's row, and the sum is divided
    /// by the square root of 2.
    pub projection_norm: Norm,
    /// The projection from the hidden size to the gate.
    pub gate: Matrix,
    /// The gate's activation.
    pub activation: Activation,
    /// The projection back to the hidden size.
    pub output: Matrix,
    /// The norm of the output.
    pub norm: Norm,
}

impl Layer {
    /// The layer's per-layer embedding, if it has one.
    pub fn per_layer_embedding(&self) -> Option<&PerLayerEmbedding> {
        match &self.residual {
            Residual::Add { .. } => None,
            Residual::PostNorm(post_norms) => post_norms.per_layer_embedding.as_ref(),
        }
    }

    /// Lists every matrix of the layer. Sizes and costs derive from this list.
    pub fn matrices(&self) -> Vec<MatrixUse<'_>> {
        let mut all = [self.mixer.matrices(), self.feed_forward.matrices()].concat();
        if let Some(PerLayerEmbedding { projection, gate, output, .. }) = self.per_layer_embedding()
        {
            all.extend([projection, gate, output].map(MatrixUse::once));
        }
        all
    }

    /// The size of the layer's matrices in the file.
    pub fn file_bytes(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.held as u64).sum()
    }

    /// The bytes of the layer's matrices that one token reads.
    pub fn read_bytes_per_token(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.read as u64).sum()
    }

    /// What the layer remembers of a sequence. That is nothing if it reads another layer's KV.
    pub fn own_states(&self, ty: KvType) -> impl Iterator<Item = State> + use<> {
        let is_own = self.mixer.kv_source().is_none();
        is_own.then(|| self.mixer.states(ty)).into_iter().flatten()
    }
}
