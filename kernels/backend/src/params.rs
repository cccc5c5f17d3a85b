//! The shapes and settings that operations take.

use covey_formats::BlockType;

use crate::{BackendError, PAGE_TOKENS};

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

/// The function that a feed-forward network applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x / (1 + exp(-x))`.
    Silu,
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
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n`, where `n` is the number of frequencies.
    Halves,
}

/// A rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Elements in a head. Those beyond [`rotated_size`](Self::rotated_size) pass unchanged.
    pub head_size: usize,
    /// Which elements turn together.
    pub pairing: Pairing,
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

    /// Replaces `turns` with a row for each position: every pair's cosine, then every pair's sine.
    pub fn turns(&self, positions: impl IntoIterator<Item = usize>, turns: &mut Vec<f32>) {
        turns.clear();
        for position in positions {
            let angles = self.frequencies.iter().map(|frequency| position as f32 * frequency);
            turns.extend(angles.clone().map(|angle| libm::cosf(angle) * self.magnitude));
            turns.extend(angles.map(|angle| libm::sinf(angle) * self.magnitude));
        }
    }
}

/// How cached keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvType {
    /// Rounded to the nearest half-precision value.
    F16,
    /// Exact.
    F32,
}

impl KvType {
    /// The bytes of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// What one layer caches for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// The element type.
    pub ty: KvType,
    /// KV heads.
    pub heads: usize,
    /// Elements in a head of keys or queries.
    pub key_size: usize,
    /// Elements in a head of values.
    pub value_size: usize,
}

impl KvShape {
    /// The bytes of one page of one layer.
    pub fn page_bytes(&self) -> u64 {
        let head = (self.key_size as u64).saturating_add(self.value_size as u64);
        head.saturating_mul(self.heads as u64)
            .saturating_mul((PAGE_TOKENS * self.ty.bytes()) as u64)
    }
}

/// The settings of an attention layer, beyond its [`KvShape`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Query heads, a multiple of the KV heads. Neighbouring query heads share a KV head.
    pub heads: usize,
    /// Multiplies each score before the softmax.
    pub scale: f32,
}

/// How a router's logits become weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// A softmax over the chosen logits, which equals a renormalised softmax over all of them.
    SoftmaxOfChosen,
}

/// How experts are chosen: the largest logits win, and the lower index on a tie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    /// Experts for each row: at least one, and at most all.
    pub chosen: usize,
    /// How they are weighted.
    pub gating: Gating,
}

/// One expert chosen for one row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// The expert's index.
    pub expert: u32,
    /// Multiplies its result.
    pub weight: f32,
}
