//! How a model is split among the ranks of a tensor group.
//!
//! Every matrix is cut by output rows, so no sum crosses ranks and the split changes no bit. A
//! mixer's inputs are cut between heads, and all other matrices in blocks of 32 rows.

use std::fmt;
use std::iter;
use std::ops::Range;

use super::axis::Axis;
use super::shares::{MAX_RANKS, Rank, Units};
use super::{
    DeltaNet, FeedForward, GroupedQuery, Head, KeyValues, Latent, Layer, Matrix, Mixer, Mlp, Mtp,
    Residual, Spec,
};

/// Matrices that need a gather of their own are split only if they are at least one part in this
/// many of what a token reads of their layer. Repeating smaller ones costs less than the gather.
const GATHER_WORTH: u64 = 32;

/// The most ranks that a model can be split among.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankLimit {
    /// The number of ranks, which is at least 1.
    pub ranks: usize,
    /// Why there can be no more.
    pub reason: RankLimitReason,
}

/// What sets a [`RankLimit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankLimitReason {
    /// No group is larger than [`MAX_RANKS`].
    GroupSize,
    /// A further rank would own no row of any matrix.
    Rows,
    /// Layers that share KV have different numbers of query heads, and so would be cut apart.
    SharedKvHeads,
}

impl Default for RankLimit {
    fn default() -> Self {
        Self { ranks: MAX_RANKS, reason: RankLimitReason::GroupSize }
    }
}

impl fmt::Display for RankLimitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GroupSize => "no tensor group is larger",
            Self::Rows => "the model's matrices have too few rows for more",
            Self::SharedKvHeads => "layers that share KV have different numbers of heads",
        })
    }
}

/// How one of a layer's matrices, or a stack of them, is cut.
#[derive(Clone, Debug)]
pub struct MatrixCut {
    /// The whole matrix, or the first of the stack.
    pub matrix: Matrix,
    /// What is cut. A matrix that every rank repeats is one unit.
    pub units: Units,
    /// The most rows in one piece.
    pub piece_rows: usize,
    /// The number of matrices that a piece has those rows of.
    pub held: usize,
    /// The number of them that one token passes through.
    pub read: usize,
}

/// Which of a layer's small matrices are split, and not repeated on every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SmallSplits {
    pub latent_inputs: bool,
    pub router: bool,
    pub per_layer_inputs: bool,
    pub per_layer_output: bool,
}

/// What a rank holds of a matrix.
enum Cut {
    /// It holds some rows of each of `held` matrices, of which a token reads `read`.
    Rows { axis: Axis, held: usize, read: usize },
    /// It holds some whole matrices of a stack that has one for each head.
    Stack(Units),
}

impl From<Axis> for Cut {
    fn from(axis: Axis) -> Self {
        Self::Rows { axis, held: 1, read: 1 }
    }
}

type Visit<'a> = dyn FnMut(&mut Matrix, Cut) + 'a;

fn visit_rows(matrix: &mut Matrix, is_split: bool, visit: &mut Visit<'_>) {
    let axis = Axis::rows_if(is_split, matrix);
    visit(matrix, axis.into());
}

fn visit_mlp(mlp: &mut Mlp, held: usize, read: usize, visit: &mut Visit<'_>) {
    for matrix in [&mut mlp.gate, &mut mlp.up, &mut mlp.down] {
        let axis = Axis::rows(matrix);
        visit(matrix, Cut::Rows { axis, held, read });
    }
}

impl GroupedQuery {
    pub(crate) fn query_axis(&self) -> Axis {
        Axis::heads(Units::each(self.attention.heads), [self.head_size])
    }

    /// A rank holds the KV heads that its query heads read, so two ranks may both hold one.
    pub(crate) fn kv_axis(&self) -> Axis {
        let heads = self.attention.heads;
        let units = Units { count: heads as u32, group: (heads / self.kv_heads) as u32 };
        Axis::heads(units, [self.head_size])
    }

    /// Lists the query heads that a rank attends with. Attention takes equally many for each KV
    /// head, so where the rank has fewer for one, the last of them is repeated.
    pub(crate) fn attended_heads(&self, rank: &Rank) -> Vec<usize> {
        let own = self.query_axis().units.held(rank);
        let group = self.attention.heads / self.kv_heads;
        let own_of = |kv: usize| own.start.max(kv * group)..own.end.min((kv + 1) * group);
        let groups = self.kv_axis().units.held(rank).map(own_of);
        let most = groups.clone().map(|heads| heads.len()).max().unwrap_or(0);
        let padded = |heads: Range<usize>| heads.clone().chain(iter::repeat(heads.end - 1));
        groups.flat_map(|heads| padded(heads).take(most)).collect()
    }
}

impl Latent {
    /// The axis of a matrix that has equally many rows for each head.
    fn head_axis(&self, rows: usize) -> Axis {
        Axis::heads(Units::each(self.attention.heads), [rows / self.attention.heads])
    }

    /// The matrices that compress the layer's input for all heads together.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Matrix> {
        [&self.latent, &self.k_rope].into_iter().chain(self.q_lora_a.iter().map(|lora| &lora.down))
    }
}

impl DeltaNet {
    /// The axis of `size` values for each value head. Value heads cycle through the key heads, so
    /// a rank has a run of them in each cycle.
    pub(crate) fn value_axis(&self, size: usize) -> Axis {
        Axis::heads(Units::each(self.shape.key_heads), self.cycles(size))
    }

    pub(crate) fn channel_axis(&self) -> Axis {
        let sizes = [self.shape.key_size; 2].into_iter().chain(self.cycles(self.shape.value_size));
        Axis::heads(Units::each(self.shape.key_heads), sizes)
    }

    fn cycles(&self, size: usize) -> impl Iterator<Item = usize> {
        iter::repeat_n(size, self.shape.value_heads / self.shape.key_heads)
    }
}

impl Mixer {
    /// The projection from the heads' results to the hidden size.
    pub(crate) fn output(&self) -> &Matrix {
        match self {
            Self::GroupedQuery(mixer) => &mixer.output,
            Self::Latent(mixer) => &mixer.output,
            Self::DeltaNet(mixer) => &mixer.output,
        }
    }

    /// The axis of the heads' results.
    pub(crate) fn result_axis(&self) -> Axis {
        match self {
            Self::GroupedQuery(mixer) => mixer.query_axis(),
            Self::Latent(mixer) => mixer.head_axis(mixer.output.shape.columns),
            Self::DeltaNet(mixer) => mixer.value_axis(mixer.shape.value_size),
        }
    }

    /// How the heads of the mixer's state are cut: its KV heads, or a delta net's key heads.
    pub fn state_units(&self) -> Units {
        match self {
            Self::GroupedQuery(mixer) => mixer.kv_axis().units,
            Self::Latent(_) => Units::each(1),
            Self::DeltaNet(mixer) => Units::each(mixer.shape.key_heads),
        }
    }

    fn visit_cuts(&mut self, small: SmallSplits, visit: &mut Visit<'_>) {
        match self {
            Self::GroupedQuery(mixer) => {
                let queries = mixer.query_axis();
                let keys = mixer.kv_axis();
                for matrix in iter::once(&mut mixer.query).chain(&mut mixer.gate) {
                    visit(matrix, queries.clone().into());
                }
                if let KeyValues::Own(own) = &mut mixer.keys {
                    for matrix in iter::once(&mut own.key).chain(&mut own.value) {
                        visit(matrix, keys.clone().into());
                    }
                }
                visit_rows(&mut mixer.output, true, visit);
            }
            Self::Latent(mixer) => {
                let query = mixer.head_axis(mixer.query.shape.rows);
                let q_rope = mixer.head_axis(mixer.q_rope.shape.rows);
                visit(&mut mixer.w_uk, Cut::Stack(query.units));
                visit(&mut mixer.w_uv, Cut::Stack(query.units));
                visit(&mut mixer.query, query.into());
                visit(&mut mixer.q_rope, q_rope.into());
                let lora = mixer.q_lora_a.iter_mut().map(|lora| &mut lora.down);
                for matrix in lora.chain([&mut mixer.latent, &mut mixer.k_rope]) {
                    visit_rows(matrix, small.latent_inputs, visit);
                }
                visit_rows(&mut mixer.output, true, visit);
            }
            Self::DeltaNet(mixer) => {
                let channels = mixer.channel_axis();
                let values = mixer.value_axis(mixer.shape.value_size);
                let heads = mixer.value_axis(1);
                visit(&mut mixer.qkv, channels.into());
                visit(&mut mixer.gate, values.into());
                visit(&mut mixer.beta, heads.clone().into());
                visit(&mut mixer.alpha, heads.into());
                visit_rows(&mut mixer.output, true, visit);
            }
        }
    }

    /// Leaves the mixer with the numbers of heads that a rank has.
    fn keep_heads(&mut self, rank: &Rank) {
        let state_heads = self.state_units().held(rank).len();
        match self {
            Self::GroupedQuery(mixer) => {
                mixer.attention.heads = mixer.attended_heads(rank).len();
                mixer.kv_heads = state_heads;
            }
            Self::Latent(mixer) => {
                mixer.attention.heads = Units::each(mixer.attention.heads).held(rank).len();
            }
            Self::DeltaNet(mixer) => {
                mixer.shape.value_heads = mixer.value_axis(1).held(rank).count();
                mixer.shape.key_heads = state_heads;
            }
        }
    }
}

impl Layer {
    pub(crate) fn small_splits(&self) -> SmallSplits {
        let is_worth = |bytes: Option<u64>| {
            bytes.is_some_and(|bytes| bytes >= self.read_bytes_per_token() / GATHER_WORTH)
        };
        let latent_bytes = match &self.mixer {
            Mixer::Latent(mixer) => Some(mixer.inputs().map(Matrix::file_bytes).sum()),
            Mixer::GroupedQuery(_) | Mixer::DeltaNet(_) => None,
        };
        let embedding = self.per_layer_embedding();
        let input_bytes = embedding.map(|own| own.projection.file_bytes() + own.gate.file_bytes());
        SmallSplits {
            latent_inputs: is_worth(latent_bytes),
            router: is_worth(self.feed_forward.experts().map(|all| all.logits.file_bytes())),
            per_layer_inputs: is_worth(input_bytes),
            per_layer_output: is_worth(embedding.map(|own| own.output.file_bytes())),
        }
    }

    /// Visits every matrix of the layer with its cut.
    fn visit_cuts(&mut self, visit: &mut Visit<'_>) {
        let small = self.small_splits();
        self.mixer.visit_cuts(small, visit);
        let (dense, experts) = match &mut self.feed_forward {
            FeedForward::Dense(dense) => (Some(&mut **dense), None),
            FeedForward::Experts(experts) => (None, Some(&mut **experts)),
            FeedForward::DenseAndExperts(both) => (Some(&mut both.dense), Some(&mut both.experts)),
        };
        if let Some(dense) = dense {
            visit_mlp(dense, 1, 1, visit);
        }
        if let Some(experts) = experts {
            visit_rows(&mut experts.logits, small.router, visit);
            visit_mlp(&mut experts.first, experts.count, experts.router.top_k, visit);
            if let Some(shared) = &mut experts.shared {
                visit_mlp(shared, 1, 1, visit);
            }
            if let Some(gate) = &mut experts.shared_gate {
                visit_rows(gate, false, visit);
            }
        }
        if let Residual::PostNorm(norms) = &mut self.residual
            && let Some(embedding) = &mut norms.per_layer_embedding
        {
            visit_rows(&mut embedding.projection, small.per_layer_inputs, visit);
            visit_rows(&mut embedding.gate, small.per_layer_inputs, visit);
            visit_rows(&mut embedding.output, small.per_layer_output, visit);
        }
    }

    /// Says how each of the layer's matrices is cut.
    pub fn cuts(&self) -> Vec<MatrixCut> {
        let mut cuts = Vec::new();
        self.clone().visit_cuts(&mut |matrix, cut| {
            let (units, piece_rows, held, read) = match cut {
                Cut::Rows { axis, held, read } => (axis.units, axis.piece_len(), held, read),
                Cut::Stack(units) => (units, matrix.shape.rows, 1, 1),
            };
            cuts.push(MatrixCut { matrix: matrix.clone(), units, piece_rows, held, read });
        });
        cuts
    }

    /// Returns the layer with only a rank's rows and heads. Its vectors stay whole.
    pub(crate) fn shard(&self, rank: &Rank) -> Self {
        let mut own = self.clone();
        own.visit_cuts(&mut |matrix, cut| {
            *matrix = match cut {
                Cut::Rows { axis, .. } => matrix.pick(axis.held(rank).runs),
                Cut::Stack(units) => matrix.nth(units.held(rank).start),
            };
        });
        own.mixer.keep_heads(rank);
        own
    }
}

impl Matrix {
    /// Says how the matrix is cut if it belongs to no mixer.
    pub fn cut(&self) -> MatrixCut {
        let axis = Axis::rows(self);
        let piece_rows = axis.piece_len();
        MatrixCut { matrix: self.clone(), units: axis.units, piece_rows, held: 1, read: 1 }
    }

    /// Returns a rank's rows of a matrix that belongs to no mixer.
    pub(crate) fn shard(&self, rank: &Rank) -> Self {
        self.pick(Axis::rows(self).held(rank).runs)
    }
}

impl Spec {
    /// The most ranks that the model can be split among. KV heads never set the limit.
    pub fn max_ranks(&self) -> RankLimit {
        let is_cut_apart = |layer: &Layer| {
            let source = layer.mixer.kv_source().map(|source| &self.layers[source].mixer);
            source.is_some_and(|source| source.state_units() != layer.mixer.state_units())
        };
        if self.layers.iter().any(is_cut_apart) {
            return RankLimit { ranks: 1, reason: RankLimitReason::SharedKvHeads };
        }
        let cuts = self.layers.iter().flat_map(Layer::cuts).chain([self.head.output.cut()]);
        match cuts.map(|cut| cut.units.count as usize).max() {
            Some(ranks) if ranks < MAX_RANKS => RankLimit { ranks, reason: RankLimitReason::Rows },
            _ => RankLimit::default(),
        }
    }

    /// Returns the model with only a rank's rows and heads, whose matrices and states are what the
    /// rank holds. It is not a model that could run alone.
    pub fn shard(&self, rank: &Rank) -> Self {
        let shard_mtp = |mtp: &Mtp| Mtp {
            eh_proj: mtp.eh_proj.shard(rank),
            layer: mtp.layer.shard(rank),
            ..mtp.clone()
        };
        Self {
            layers: self.layers.iter().map(|layer| layer.shard(rank)).collect(),
            head: Head { output: self.head.output.shard(rank), ..self.head.clone() },
            mtp: self.mtp.as_deref().map(shard_mtp).map(Box::new),
            embedding: self.embedding.clone(),
            ..*self
        }
    }

    /// How the heads of a layer's state are cut. The MTP head counts as the layer after the last.
    pub fn state_units(&self, layer: usize) -> Units {
        let layer = self.layers.get(layer).or(self.mtp.as_deref().map(|mtp| &mtp.layer));
        layer.map_or(Units::each(1), |layer| layer.mixer.state_units())
    }
}
