//! The shapes and settings that operations take.

use std::ops::Range;

use covey_formats::BlockType;

use crate::{BackendError, MAX_UNDOABLE};

/// The type and size of a weight matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightShape {
    /// How the file stores it.
    pub ty: BlockType,
    /// Outputs.
    pub rows: usize,
    /// Inputs: the length of a row.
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
    /// [`BackendError::ImpossibleShape`] otherwise.
    pub fn check(&self) -> Result<(), BackendError> {
        let Self { ty, rows, columns } = *self;
        // Leaves room for padding and for the widest type, so that no later product overflows.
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
    /// `output = result * scale + output`, rounded once. The output already has the result's shape.
    Add {
        /// The residual scale, which is 1 in most families.
        scale: f32,
    },
}

impl Combine {
    /// The new value of one element.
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
    /// The weight.
    pub weight: &'a W,
    /// How the product reaches `output`.
    pub combine: Combine,
    /// One row an input row, one column a row of the weight.
    pub output: &'a mut B,
}

impl<'a, W, B> Projection<'a, W, B> {
    /// The product replaces `output`.
    pub fn new(weight: &'a W, output: &'a mut B) -> Self {
        Self { weight, combine: Combine::Replace, output }
    }

    /// The product, times `scale`, is added to `output`.
    pub fn residual(weight: &'a W, scale: f32, output: &'a mut B) -> Self {
        Self { weight, combine: Combine::Add { scale }, output }
    }
}

/// How a gate `g` acts on a value `v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `g * sigmoid(g) * v`.
    Silu,
    /// `gelu(g) * v`, by the tanh approximation.
    Gelu,
    /// `sigmoid(g) * v`.
    Sigmoid,
    /// `g * sigmoid(alpha * g) * (v + 1)`, with `g` at most `limit` and `v` within it.
    ClampedSwish {
        /// Above 0.
        limit: f32,
        /// Steepens the sigmoid.
        alpha: f32,
    },
}

/// A gated feed-forward network: a dense layer's, or one expert.
#[derive(Debug)]
pub struct FeedForward<W> {
    /// Hidden to inner size, before the activation.
    pub gate: W,
    /// Hidden to inner size.
    pub up: W,
    /// Inner to hidden size.
    pub down: W,
    /// Applied to the gate.
    pub activation: Activation,
}

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// `2i` and `2i + 1`.
    Interleaved,
    /// `i` and `i + n`, where `n` is the number of frequencies.
    Neox,
}

/// A rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Elements in a head. Those beyond [`rotated_size`](Self::rotated_size) pass unchanged.
    pub head_size: usize,
    /// Which elements turn together.
    pub style: RopeStyle,
    /// Radians a position for each pair, with any scaling already applied.
    pub frequencies: Vec<f32>,
    /// Multiplies every cosine and sine.
    pub magnitude: f32,
}

impl Rope {
    /// The leading elements of a head that turn.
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
    /// Query heads, a multiple of the KV heads. Neighbouring query heads share a KV head.
    pub heads: usize,
    /// Multiplies each score before the softmax.
    pub scale: f32,
    /// A token sees only this many, itself included. At least 1.
    pub window: Option<usize>,
    /// Scaled scores are squeezed to within this.
    pub soft_cap: Option<f32>,
}

impl Attention {
    /// Over all earlier tokens, with no cap.
    pub fn plain(heads: usize, scale: f32) -> Self {
        Self { heads, scale, window: None, soft_cap: None }
    }

    /// The positions that the token at `position` sees.
    #[inline]
    pub fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

/// The sizes of a gated delta-net layer, which keeps a fixed state for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    /// Heads of queries and keys. Value head `j` uses head `j % key_heads`.
    pub key_heads: usize,
    /// Heads of values.
    pub value_heads: usize,
    /// Elements in a head of queries or keys.
    pub key_size: usize,
    /// Elements in a head of values.
    pub value_size: usize,
    /// The tokens that the convolution spans. At least 1.
    pub taps: usize,
}

impl DeltaShape {
    /// The columns of a row of queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }

    /// The values of one sequence's state.
    pub fn state_len(&self) -> usize {
        self.value_heads * self.value_size * self.key_size
            + (self.taps - 1) * self.channels()
            + MAX_UNDOABLE * self.logged_len()
    }

    /// The values that are kept of an undoable token.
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
    /// For each token: queries, keys and values.
    pub qkv: &'a B,
    /// For each token and value head, the logit of how much it writes.
    pub betas: &'a B,
    /// For each token and value head, the input of how much it forgets.
    pub alphas: &'a B,
    /// A row of channels for each tap, the oldest token's first.
    pub convolution: &'a B,
    /// Two rows of value heads: the negative rate of decay, and the bias of the alphas.
    pub decay: &'a B,
}

/// How a router's logits become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// A softmax over the chosen logits, which equals a renormalised softmax over all of them.
    SoftmaxOfTopK,
    /// A softmax over all logits.
    Softmax,
    /// Each logit's sigmoid.
    Sigmoid {
        /// Whether the chosen weights are divided by their sum.
        normalised: bool,
    },
}

/// How experts are chosen: the largest scores win, and the lower index on a tie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// Experts for each row: at least one, and at most those of the kept groups.
    pub top_k: usize,
    /// How they are weighted.
    pub gating: Gating,
    /// Multiplies every weight.
    pub scale: f32,
    /// The experts form this many equal runs, each scored by the sum of its best two.
    pub groups: usize,
    /// Only this many of the best groups are chosen from.
    pub kept_groups: usize,
}

impl Router {
    /// With one group and no scale.
    pub fn plain(top_k: usize, gating: Gating) -> Self {
        Self { top_k, gating, scale: 1.0, groups: 1, kept_groups: 1 }
    }
}

/// A router's optional rows of one value an expert.
#[derive(Clone, Copy, Debug)]
pub struct RouterVectors<T> {
    /// Added to the scores for choosing, and not to the weights.
    pub bias: Option<T>,
    /// Multiplies the weights.
    pub scales: Option<T>,
}

impl<T> RouterVectors<T> {
    /// Neither.
    pub const NONE: Self = Self { bias: None, scales: None };

    /// The same rows in another form.
    pub fn map<'a, U>(&'a self, form: impl Fn(&'a T) -> U) -> RouterVectors<U> {
        RouterVectors {
            bias: self.bias.as_ref().map(&form),
            scales: self.scales.as_ref().map(&form),
        }
    }
}

/// One expert chosen for one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// The expert's index.
    pub expert: u32,
    /// Multiplies its result.
    pub weight: f32,
}
