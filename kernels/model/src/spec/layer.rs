//! One layer, composed of a choice for each of its parts.

use covey_backend::{Activation, Attention, KvShape, KvType, PAGE_TOKENS, Router};
use covey_formats::TensorInfo;

use super::{Matrix, RopeSpec};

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
}

/// How rows are normalised.
#[derive(Clone, Debug)]
pub enum Norm {
    /// By their root mean square.
    Rms {
        /// One factor a column.
        gain: TensorInfo,
        /// Added to the mean square.
        epsilon: f32,
    },
}

/// How a token sees the ones before it.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Causal attention in which groups of query heads share keys and values.
    GroupedQuery(GroupedQuery),
}

/// The parts of grouped-query attention.
#[derive(Clone, Debug)]
pub struct GroupedQuery {
    /// Hidden size to queries.
    pub query: Matrix,
    /// Hidden size to keys.
    pub key: Matrix,
    /// Hidden size to values.
    pub value: Matrix,
    /// The heads' results to hidden size.
    pub output: Matrix,
    /// The query heads, and the scale of their scores.
    pub attention: Attention,
    /// Divides the number of query heads.
    pub kv_heads: usize,
    /// Elements in a head of queries, keys or values.
    pub head_size: usize,
    /// Turns queries and keys.
    pub rope: RopeSpec,
}

/// What a mixer remembers of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Keys and values of every token, in pages.
    Paged(KvShape),
}

/// What is done to each token alone.
#[derive(Clone, Debug)]
pub enum FeedForward {
    /// One network for all tokens.
    Dense(Network),
    /// A few networks of many, chosen for each token.
    Experts(Experts),
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct Network {
    /// Hidden to inner size.
    pub gate: Matrix,
    /// Hidden to inner size.
    pub up: Matrix,
    /// Inner to hidden size.
    pub down: Matrix,
    /// Applied to the gate.
    pub activation: Activation,
}

/// Networks of one shape, and the router that chooses among them.
#[derive(Clone, Debug)]
pub struct Experts {
    /// Hidden size to one logit an expert.
    pub logits: Matrix,
    /// How logits become choices and weights.
    pub router: Router,
    /// Expert 0. Each of the others follows the one before it in the same tensors.
    pub first: Network,
}

/// How a part's result joins the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    /// `x + scale * part(norm(x))`.
    Add {
        /// 1 in most families.
        scale: f32,
    },
}

/// A matrix of a layer, standing for all that are like it.
#[derive(Clone, Copy, Debug)]
pub struct Usage<'a> {
    /// The first of them.
    pub matrix: &'a Matrix,
    /// How many the layer holds.
    pub held: usize,
    /// How many of them one token passes through.
    pub read: usize,
}

impl Layer {
    /// Every matrix. Sizes and costs derive from this list.
    pub fn matrices(&self) -> Vec<Usage<'_>> {
        let once = |matrix| Usage { matrix, held: 1, read: 1 };
        let mut all = match &self.mixer {
            Mixer::GroupedQuery(GroupedQuery { query, key, value, output, .. }) => {
                Vec::from([query, key, value, output].map(once))
            }
        };
        match &self.feed_forward {
            FeedForward::Dense(network) => all.extend(network.matrices().map(once)),
            FeedForward::Experts(experts) => {
                let (held, read) = (experts.count(), experts.router.chosen);
                all.push(once(&experts.logits));
                all.extend(experts.first.matrices().map(|matrix| Usage { matrix, held, read }));
            }
        }
        all
    }

    /// The size of its matrices in the file.
    pub fn file_bytes(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.held as u64).sum()
    }

    /// The size of its gains and other small parameters, once loaded.
    pub fn vector_bytes(&self) -> u64 {
        self.mixer_norm.resident_bytes() + self.feed_forward_norm.resident_bytes()
    }

    /// Drops the upper half of its experts, if the rest can still fill a token's choices.
    pub(crate) fn halve_experts(&mut self) -> bool {
        let FeedForward::Experts(experts) = &mut self.feed_forward else { return false };
        let possible = experts.count() / 2 >= experts.router.chosen;
        if possible {
            experts.logits.shape.rows /= 2;
        }
        possible
    }

    /// How much of its matrices one token reads.
    pub fn read_bytes_per_token(&self) -> u64 {
        self.matrices().iter().map(|usage| usage.matrix.file_bytes() * usage.read as u64).sum()
    }

    /// What it remembers of a sequence.
    pub fn state(&self, ty: KvType) -> State {
        match self.mixer {
            Mixer::GroupedQuery(GroupedQuery { kv_heads, head_size, .. }) => {
                let (key_size, value_size) = (head_size, head_size);
                State::Paged(KvShape { ty, heads: kv_heads, key_size, value_size })
            }
        }
    }

    /// How much its state grows with each token.
    pub fn kv_bytes_per_token(&self, ty: KvType) -> u64 {
        match self.state(ty) {
            State::Paged(shape) => shape.page_bytes() / PAGE_TOKENS as u64,
        }
    }
}

impl Norm {
    /// The size of its parameters once loaded.
    pub fn resident_bytes(&self) -> u64 {
        match self {
            Self::Rms { gain, .. } => gain.elements() * size_of::<f32>() as u64,
        }
    }
}

impl Network {
    /// Gate, up and down.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Experts {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.logits.shape.rows
    }

    /// Where one expert's weights are.
    pub fn expert(&self, index: usize) -> Network {
        let [gate, up, down] = self.first.matrices().map(|first| Matrix {
            first_row: first.first_row + index * first.shape.rows,
            ..first.clone()
        });
        Network { gate, up, down, activation: self.first.activation }
    }
}
