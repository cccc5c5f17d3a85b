//! The shapes and settings that operations take.

use std::ops::Range;

use covey_formats::BlockType;

use crate::{BackendError, MAX_UNDOABLE};

/// How weights lie in memory, where a backend has a choice. The layout changes no bit of an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    /// Every weight takes about as much memory as it does in the file.
    #[default]
    Compact,
    /// The types whose codes index a grid (IQ1 to IQ3) take more memory, and decode faster.
    Wide,
}

/// The type and size of a weight matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightShape {
    /// The ggml type in which the file stores the matrix.
    pub ty: BlockType,
    /// The number of output features.
    pub rows: usize,
    /// The number of input features, which is the length of a row.
    pub columns: usize,
}

impl WeightShape {
    /// The bytes of one row in the file.
    pub fn row_bytes(&self) -> usize {
        self.columns / self.ty.block_len() * self.ty.block_bytes()
    }

    /// Checks that the matrix is not empty, has whole blocks and can be addressed.
    ///
    /// # Errors
    ///
    /// Returns [`BackendError::ImpossibleShape`] if the matrix fails any of these checks.
    pub fn check(&self) -> Result<(), BackendError> {
        let Self { ty, rows, columns } = *self;
        // The bound leaves room for padding and for the widest type, so that no later product
        // overflows.
        let addressable = rows.checked_mul(columns).is_some_and(|n| n > 0 && n < usize::MAX >> 8);
        if addressable && columns.is_multiple_of(ty.block_len()) {
            Ok(())
        } else {
            Err(BackendError::ImpossibleShape { ty, rows, columns })
        }
    }
}

/// How a result reaches its output buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    /// `output = result`.
    Replace,
    /// `output = result * scale + output`, rounded once. The output must already have the result's
    /// shape.
    Add {
        /// The residual scale, which is 1 in most families.
        scale: f32,
    },
}

impl Combine {
    /// Returns the new value of one element of the output.
    #[inline]
    pub fn apply(self, result: f32, output: f32) -> f32 {
        match self {
            Self::Replace => result,
            Self::Add { scale } => result.mul_add(scale, output),
        }
    }
}

/// One weight of a [`matmul`](crate::Backend::matmul), and where its product goes.
#[derive(Debug)]
pub struct Projection<'a, W, B> {
    /// The matrix that multiplies the input.
    pub weight: &'a W,
    /// How the product reaches `output`.
    pub combine: Combine,
    /// The product, with a row for each row of the input and a column for each row of the weight.
    pub output: &'a mut B,
}

impl<'a, W, B> Projection<'a, W, B> {
    /// Makes a projection whose product replaces `output`.
    pub fn new(weight: &'a W, output: &'a mut B) -> Self {
        Self { weight, combine: Combine::Replace, output }
    }

    /// Makes a projection whose product, times `scale`, is added to `output`.
    pub fn residual(weight: &'a W, scale: f32, output: &'a mut B) -> Self {
        Self { weight, combine: Combine::Add { scale }, output }
    }
}

/// The rows of a [`matmul_groups`](crate::Backend::matmul_groups), and the weights that they take.
pub struct GroupedRows<'a, W> {
    /// The input row behind each output row. Without this, the input has a row for each.
    pub sources: Option<&'a [u32]>,
    /// The output's rows, group after group. There is at least one group.
    pub groups: &'a [RowGroup],
    /// Gives the weight with some index. All have one type and shape.
    pub weight: &'a (dyn Fn(usize) -> &'a W + Sync),
}

/// Consecutive rows that one weight multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowGroup {
    /// The index of the weight.
    pub weight: usize,
    /// The number of rows, which is at least 1.
    pub rows: usize,
}

/// The activation of a gated linear unit, which combines a gate `g` with a value `v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// SwiGLU: `g * sigmoid(g) * v`.
    Silu,
    /// GeGLU: `gelu(g) * v`, with the tanh approximation of GELU.
    Gelu,
    /// A plain GLU: `sigmoid(g) * v`.
    Sigmoid,
    /// The clamped SwiGLU of gpt-oss: `g * sigmoid(alpha * g) * (v + 1)`, where `g` is at most
    /// `limit` and `v` is within `-limit..=limit`.
    ClampedSwish {
        /// The bound of the clamp, which is positive.
        limit: f32,
        /// The factor on the sigmoid's argument.
        alpha: f32,
    },
}

/// The weights of a gated MLP, which is a dense layer's feed-forward part or one expert.
#[derive(Debug)]
pub struct FeedForward<W> {
    /// `gate_proj`, from the hidden size to the intermediate size.
    pub gate: W,
    /// `up_proj`, from the hidden size to the intermediate size.
    pub up: W,
    /// `down_proj`, from the intermediate size back to the hidden size.
    pub down: W,
    /// The activation that combines the outputs of `gate` and `up`.
    pub activation: Activation,
}

/// Which two elements of a head RoPE rotates as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Elements `2i` and `2i + 1` form a pair, as in GPT-J and in ggml's "normal" mode.
    Interleaved,
    /// Elements `i` and `i + n` form a pair, where `n` is the number of frequencies, as in GPT-NeoX
    /// and in transformers' `rotate_half`.
    Neox,
}

/// A rotary position embedding (RoPE).
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The number of elements in a head. Those beyond [`rotated_size`](Self::rotated_size) pass
    /// through unchanged.
    pub head_size: usize,
    /// Which elements are rotated as a pair.
    pub style: RopeStyle,
    /// Each pair's angle per position in radians (`inv_freq`), with any scaling already applied.
    pub frequencies: Vec<f32>,
    /// The factor on every cosine and sine (YaRN's `mscale`).
    pub magnitude: f32,
}

impl Rope {
    /// The number of leading elements of a head that are rotated (`rotary_dim`).
    pub fn rotated_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Replaces `cos_sin` with a row for each position: every pair's cosine, then every pair's sine.
    pub fn cos_sin(&self, positions: impl IntoIterator<Item = usize>, cos_sin: &mut Vec<f32>) {
        cos_sin.clear();
        for position in positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            cos_sin.extend(angles.clone().map(|angle| libm::cosf(angle) * self.magnitude));
            cos_sin.extend(angles.map(|angle| libm::sinf(angle) * self.magnitude));
        }
    }
}

/// The settings of an attention layer, beyond its [`KvShape`](crate::KvShape).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The number of query heads, which is a multiple of the KV heads. In grouped-query attention
    /// (GQA), neighbouring query heads share a KV head.
    pub heads: usize,
    /// The factor on each score before the softmax.
    pub scale: f32,
    /// The sliding window: a token attends to this many tokens, itself included. It is at least 1.
    pub window: Option<usize>,
    /// The soft cap on the scaled scores, which become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
}

impl Attention {
    /// Returns the settings of full causal attention, with no window and no soft cap.
    pub fn plain(heads: usize, scale: f32) -> Self {
        Self { heads, scale, window: None, soft_cap: None }
    }

    /// Returns the positions to which the token at `position` attends.
    #[inline]
    pub fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

/// The sizes of a Gated DeltaNet layer, which keeps a state of fixed size for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    /// The number of query heads, and of key heads. Value head `j` uses key head `j % key_heads`.
    pub key_heads: usize,
    /// The number of value heads.
    pub value_heads: usize,
    /// The number of elements in a query or key head.
    pub key_size: usize,
    /// The number of elements in a value head.
    pub value_size: usize,
    /// The kernel size of the causal convolution, in tokens. It is at least 1.
    pub taps: usize,
}

impl DeltaShape {
    /// The number of columns in a row of queries, keys and values, which are the convolution's
    /// channels.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }

    /// The number of values in one sequence's state: the recurrent matrices, the convolution's
    /// history and the undo log.
    pub fn state_len(&self) -> usize {
        self.value_heads * self.value_size * self.key_size
            + (self.taps - 1) * self.channels()
            + MAX_UNDOABLE * self.logged_len()
    }

    /// The number of values that the undo log keeps for a token: its inputs, betas and alphas.
    pub fn logged_len(&self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    /// The most bytes that one sequence's state takes, with room for padding.
    pub fn slot_bytes(&self) -> u64 {
        let matrices = self.value_heads * self.key_size * self.value_size.next_multiple_of(32);
        let history = ((self.taps - 1) * self.channels() + MAX_UNDOABLE * self.logged_len())
            .next_multiple_of(16);
        ((matrices + history) * size_of::<f32>()) as u64
    }
}

/// The buffers that a [`delta_net`](crate::Backend::delta_net) reads.
#[derive(Debug)]
pub struct DeltaInputs<'a, B> {
    /// Each token's queries, keys and values, before the convolution.
    pub qkv: &'a B,
    /// For each token and value head, the logit of how strongly the token writes to the state.
    pub betas: &'a B,
    /// For each token and value head, the input to the gate that decays the state.
    pub alphas: &'a B,
    /// The convolution's weights, with a row of channels for each tap. The first row multiplies the
    /// oldest token.
    pub convolution: &'a B,
    /// Two rows with a column for each value head: the negative decay rate (`-exp(A_log)`), and the
    /// bias of the alphas (`dt_bias`).
    pub decay: &'a B,
}

/// How a router's logits become the weights of the selected experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// The weights are a softmax over the top-k logits, which equals a renormalised softmax over
    /// all logits (`norm_topk_prob`).
    SoftmaxOfTopK,
    /// The weights come from a softmax over all logits, and are not renormalised.
    Softmax,
    /// Each weight is the sigmoid of its logit.
    Sigmoid {
        /// Whether the top-k weights are divided by their sum.
        normalised: bool,
    },
}

/// How an MoE layer selects experts. The largest scores win, and the lower index wins a tie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// The number of experts for each token. It is at least 1, and at most the number in the kept
    /// groups.
    pub top_k: usize,
    /// How the selected experts are weighted.
    pub gating: Gating,
    /// The factor on every weight (`routed_scaling_factor`).
    pub scale: f32,
    /// The number of equal groups that the experts form (`n_group`). A group's score is the sum of
    /// its two best scores.
    pub groups: usize,
    /// The number of best groups from which experts are selected (`topk_group`).
    pub kept_groups: usize,
}

impl Router {
    /// Returns a router with one group and a scale of 1.
    pub fn plain(top_k: usize, gating: Gating) -> Self {
        Self { top_k, gating, scale: 1.0, groups: 1, kept_groups: 1 }
    }
}

/// A router's optional vectors, each of which has one value for each expert.
#[derive(Clone, Copy, Debug)]
pub struct RouterVectors<T> {
    /// A bias on the scores that affects which experts are selected, but not their weights
    /// (`e_score_correction_bias`).
    pub bias: Option<T>,
    /// A factor on each expert's weight.
    pub scales: Option<T>,
}

impl<T> RouterVectors<T> {
    /// The vectors of a router that has neither.
    pub const NONE: Self = Self { bias: None, scales: None };

    /// Converts each vector that is present.
    pub fn map<'a, U>(&'a self, convert: impl Fn(&'a T) -> U) -> RouterVectors<U> {
        RouterVectors {
            bias: self.bias.as_ref().map(&convert),
            scales: self.scales.as_ref().map(&convert),
        }
    }
}

/// One expert that the router selected for one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// The expert's index in its layer.
    pub expert: u32,
    /// The factor on the expert's output.
    pub weight: f32,
}
