//! One layer, composed of a choice for each of its parts.

use covey_backend::{Activation, KvType};
use covey_formats::TensorInfo;

use super::{Embedding, FeedForward, Matrix, Mixer, State};

/// A mixer, which looks at other tokens, and then a feed-forward part, which does not.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Applied to the mixer's input.
    pub mixer_norm: Norm,
    /// The only part that keeps state.
    pub mixer: Mixer,
    /// Applied to the feed-forward part's input.
    pub feed_forward_norm: Norm,
    /// Works on each token alone.
    pub feed_forward: FeedForward,
    /// How both results join the residual stream.
    pub residual: Residual,
    /// The size of its gains, biases and other small parameters, once loaded.
    pub vector_bytes: u64,
}

/// How rows, or the heads in them, are normalised.
#[derive(Clone, Debug)]
pub enum Norm {
    /// By their root mean square.
    Rms {
        /// The length of the runs that are normalised.
        size: usize,
        /// One factor a column of a run.
        gain: Option<TensorInfo>,
        /// Added to each gain, where the file stores them less this.
        offset: f32,
        /// One more factor for all.
        factor: f32,
        /// Added to the mean square.
        epsilon: f32,
    },
}

/// How a part's result joins the residual stream.
#[derive(Clone, Debug)]
pub enum Residual {
    /// `x + scale * part(norm(x))`.
    Add {
        /// 1 in most families.
        scale: f32,
    },
    /// `x + norm(part(norm(x)))`.
    PostNorm(Box<PostNorms>),
}

/// What follows each part of a layer with norms on both sides.
#[derive(Clone, Debug)]
pub struct PostNorms {
    /// Applied to the mixer's result.
    pub mixer: Norm,
    /// Applied to the feed-forward part's result.
    pub feed_forward: Norm,
    /// A third part.
    pub per_layer_embedding: Option<PerLayerEmbedding>,
    /// One value, which multiplies the stream at the end of the layer.
    pub scale: Option<TensorInfo>,
}

/// A layer's own embedding of the token, gated by the residual stream. Any stage can work it out from
/// the token's id, so nothing more crosses a cut.
#[derive(Clone, Debug)]
pub struct PerLayerEmbedding {
    /// The layer's part of a second table.
    pub embedding: Embedding,
    /// From the model's main embedding to the same size.
    pub projection: Matrix,
    /// Applied to that. The two are then added, and divided by the root of 2.
    pub projection_norm: Norm,
    /// Hidden size to the gate.
    pub gate: Matrix,
    /// How it acts.
    pub activation: Activation,
    /// Back to hidden size.
    pub output: Matrix,
    /// Applied to the result.
    pub norm: Norm,
}

/// A matrix of a layer, standing for all that are like it.
#[derive(Clone, Copy, Debug)]
pub struct MatrixUse<'a> {
    /// The first of them.
    pub matrix: &'a Matrix,
    /// How many the layer holds.
    pub held: usize,
    /// How many of them one token passes through.
    pub read: usize,
}

impl<'a> MatrixUse<'a> {
    pub(super) fn once(matrix: &'a Matrix) -> Self {
        Self { matrix, held: 1, read: 1 }
    }
}

impl Layer {
    /// Its own embedding of the token, if it has one.
    pub fn per_layer_embedding(&self) -> Option<&PerLayerEmbedding> {
        match &self.residual {
            Residual::Add { .. } => None,
            Residual::PostNorm(normed) => normed.per_layer_embedding.as_ref(),
        }
    }

    /// Every matrix. Sizes and costs derive from this list.
    pub fn matrices(&self) -> Vec<MatrixUse<'_>> {
        let mut all = [self.mixer.matrices(), self.feed_forward.matrices()].concat();
        if let Some(PerLayerEmbedding { projection, gate, output, .. }) = self.per_layer_embedding()
        {
            all.extend([projection, gate, output].map(MatrixUse::once));
        }
        all
    }

    /// The size of its matrices in the file.
    pub fn file_bytes(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.held as u64).sum()
    }

    /// How much of its matrices one token reads.
    pub fn read_bytes_per_token(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.read as u64).sum()
    }

    /// What the layer remembers of a sequence. That is nothing if it reads another layer's KV.
    pub fn own_states(&self, ty: KvType) -> impl Iterator<Item = State> + use<> {
        let is_own = self.mixer.kv_source().is_none();
        is_own.then(|| self.mixer.states(ty)).into_iter().flatten()
    }
}

impl Norm {
    /// The size of its parameters once loaded.
    pub fn resident_bytes(&self) -> u64 {
        match self {
            Self::Rms { size, .. } => (size * size_of::<f32>()) as u64,
        }
    }
}
