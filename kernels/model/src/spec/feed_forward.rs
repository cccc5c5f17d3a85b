//! The feed-forward part of a layer: a dense MLP, or a mixture of experts.

use covey_backend::{Activation, Router, RouterVectors};
use covey_formats::TensorInfo;

use super::{Matrix, MatrixUse, Norm};

/// The part of a layer that works on each token alone.
#[derive(Clone, Debug)]
pub enum FeedForward {
    /// One MLP serves all tokens.
    Dense(Box<Mlp>),
    /// A mixture of experts (MoE): a router selects a few of many MLPs for each token.
    Experts(Box<Experts>),
    /// A dense MLP and a mixture of experts run side by side, each between norms of its own.
    DenseAndExperts(Box<DenseAndExperts>),
}

/// A gated MLP, which computes `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    /// `gate_proj`, from the hidden size to the intermediate size.
    pub gate: Matrix,
    /// `up_proj`, from the hidden size to the intermediate size.
    pub up: Matrix,
    /// `down_proj`, from the intermediate size back to the hidden size.
    pub down: Matrix,
    /// The activation that combines the outputs of `gate` and `up`.
    pub activation: Activation,
}

/// A mixture of experts: MLPs of one shape, and the router that selects among them.
#[derive(Clone, Debug)]
pub struct Experts {
    /// The router's matrix (`ffn_gate_inp`), from the hidden size to one logit for each expert.
    pub logits: Matrix,
    /// The number of routed experts.
    pub(crate) count: usize,
    /// How the logits select and weight the experts.
    pub router: Router,
    /// The router's bias and scale for each expert.
    pub rows: RouterVectors<TensorInfo>,
    /// Expert 0. The other experts follow it in the same stacked tensors.
    pub first: Mlp,
    /// The shared expert, which serves all tokens. Its output is added to that of the routed
    /// experts.
    pub shared: Option<Mlp>,
    /// The projection from the hidden size to one sigmoid gate on the shared expert's output.
    pub shared_gate: Option<Matrix>,
}

/// A dense MLP beside a mixture of experts, as in Gemma 4. The MLP takes the layer's normed input,
/// and the experts take the residual stream through norms of their own.
#[derive(Clone, Debug)]
pub struct DenseAndExperts {
    /// The MLP that serves all tokens.
    pub dense: Mlp,
    /// The norm of the dense MLP's output.
    pub dense_norm: Norm,
    /// The routed experts.
    pub experts: Experts,
    /// The norm of the router's input.
    pub router_norm: Norm,
    /// The norm of the experts' input.
    pub input_norm: Norm,
    /// The norm of the experts' output.
    pub output_norm: Norm,
}

impl FeedForward {
    /// The routed experts, if there are any.
    pub fn experts(&self) -> Option<&Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
            Self::DenseAndExperts(both) => Some(&both.experts),
        }
    }

    /// The MLP that every token passes: the dense one, or the shared expert.
    pub(crate) fn dense(&self) -> Option<&Mlp> {
        match self {
            Self::Dense(dense) => Some(dense),
            Self::Experts(experts) => experts.shared.as_ref(),
            Self::DenseAndExperts(both) => Some(&both.dense),
        }
    }

    /// Lists every matrix of this part.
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

    /// Drops the upper half of the experts if the rest can still fill a token's top-k, and returns
    /// whether it did.
    pub(crate) fn halve_experts(&mut self) -> bool {
        let experts = match self {
            Self::Dense(_) => return false,
            Self::Experts(experts) => &mut **experts,
            Self::DenseAndExperts(both) => &mut both.experts,
        };
        let possible = experts.count() / 2 >= experts.router.top_k.max(experts.router.groups);
        if possible {
            experts.count /= 2;
            experts.logits.shape.rows /= 2;
        }
        possible
    }
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(Box::new(mlp))
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(Box::new(experts))
    }
}

impl Mlp {
    /// The gate, up and down projections.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// The size of the three matrices in the file.
    pub fn file_bytes(&self) -> u64 {
        self.matrices().iter().map(|matrix| matrix.file_bytes()).sum()
    }
}

impl Experts {
    /// The number of routed experts.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Returns the matrices of one expert.
    pub fn expert(&self, index: usize) -> Mlp {
        let [gate, up, down] = self.first.matrices().map(|first| first.nth(index));
        Mlp { gate, up, down, activation: self.first.activation }
    }
}
