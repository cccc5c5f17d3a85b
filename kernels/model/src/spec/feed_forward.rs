//! What a layer does to each token alone.

use covey_backend::{Activation, Router, RouterVectors};
use covey_formats::TensorInfo;

use super::{Matrix, MatrixUse, Norm};

/// What is done to each token alone.
#[derive(Clone, Debug)]
pub enum FeedForward {
    /// One network for all tokens.
    Dense(Box<Mlp>),
    /// A few networks of many, chosen for each token.
    Experts(Box<Experts>),
    /// Both side by side, each between norms of its own.
    DenseAndExperts(Box<DenseAndExperts>),
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    /// Hidden to inner size.
    pub gate: Matrix,
    /// Hidden to inner size.
    pub up: Matrix,
    /// Inner to hidden size.
    pub down: Matrix,
    /// How the gate acts.
    pub activation: Activation,
}

/// Networks of one shape, and the router that chooses among them.
#[derive(Clone, Debug)]
pub struct Experts {
    /// Hidden size to one logit an expert.
    pub logits: Matrix,
    /// How logits become choices and weights.
    pub router: Router,
    /// The router's values for each expert.
    pub rows: RouterVectors<TensorInfo>,
    /// Expert 0. The others follow it in the same stacks.
    pub first: Mlp,
    /// One more network, for all tokens, whose result is added.
    pub shared: Option<Mlp>,
    /// Hidden size to one sigmoid gate on the shared network's result.
    pub shared_gate: Option<Matrix>,
}

/// A dense network, which takes the layer's normed input, beside experts, which take the residual
/// stream through other norms.
#[derive(Clone, Debug)]
pub struct DenseAndExperts {
    /// For all tokens.
    pub dense: Mlp,
    /// Applied to its result.
    pub dense_norm: Norm,
    /// Chosen for each token.
    pub experts: Experts,
    /// Applied to the router's input.
    pub router_norm: Norm,
    /// Applied to the experts' input.
    pub input_norm: Norm,
    /// Applied to their result.
    pub output_norm: Norm,
}

impl FeedForward {
    /// Its routed experts, if it has any.
    pub fn experts(&self) -> Option<&Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
            Self::DenseAndExperts(both) => Some(&both.experts),
        }
    }

    /// Every matrix.
    pub fn matrices(&self) -> Vec<MatrixUse<'_>> {
        let dense = match self {
            Self::Dense(dense) => Some(&**dense),
            Self::Experts(_) => None,
            Self::DenseAndExperts(both) => Some(&both.dense),
        };
        let mut all: Vec<_> =
            dense.into_iter().flat_map(Mlp::matrices).map(MatrixUse::once).collect();
        if let Some(experts) = self.experts() {
            let held = experts.count();
            let read = experts.router.top_k;
            let shared = experts.shared.iter().flat_map(Mlp::matrices);
            all.extend(
                shared.chain(&experts.shared_gate).chain([&experts.logits]).map(MatrixUse::once),
            );
            all.extend(experts.first.matrices().map(|matrix| MatrixUse { matrix, held, read }));
        }
        all
    }

    /// Drops the upper half of its experts, if the rest can still fill a token's choices.
    pub(crate) fn halve_experts(&mut self) -> bool {
        let experts = match self {
            Self::Dense(_) => return false,
            Self::Experts(experts) => &mut **experts,
            Self::DenseAndExperts(both) => &mut both.experts,
        };
        let possible = experts.count() / 2 >= experts.router.top_k.max(experts.router.groups);
        if possible {
            experts.logits.shape.rows /= 2;
        }
        possible
    }
}

impl From<Mlp> for FeedForward {
    fn from(network: Mlp) -> Self {
        Self::Dense(Box::new(network))
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(Box::new(experts))
    }
}

impl Mlp {
    /// Gate, up and down.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Its size in the file.
    pub fn file_bytes(&self) -> u64 {
        self.matrices().iter().map(|matrix| matrix.file_bytes()).sum()
    }
}

impl Experts {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.logits.shape.rows
    }

    /// Where one expert's weights are.
    pub fn expert(&self, index: usize) -> Mlp {
        let [gate, up, down] = self.first.matrices().map(|first| first.nth(index));
        Mlp { gate, up, down, activation: self.first.activation }
    }
}
